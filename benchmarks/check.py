"""How often `check` agrees with the real partitioners, op by op, and its speed beside a lowering."""

import functools

import torch
import transformers
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

import qpasses as qp
from benchmarks.harness import Figure, main, race
from tests.cases import Fn
from tests.diagnostics.partitioners import GRAPHS, build, compare_with_partitioner, partitioner, quantized

TABLES = ("xnnpack", "ethos-u55")
# QNN's own passes raise on these, before its partitioner has decided.
QNN_FAILS = ("computed_weight", "masked", "odd_convolutions")
NAMES = [*GRAPHS]
# A share for each keeps the run short. Between them, the first two cover all.
SHARES = {
    "xnnpack": NAMES[-30:],
    "ethos-u55": NAMES[:30],
    "vulkan": NAMES[-30:],
    "qnn-htp": [name for name in NAMES[::3] if name not in QNN_FAILS],
}


def resnet():
    net = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Fn(lambda m, x: m.net(x).logits, net=net), (torch.randn(1, 3, 224, 224),)


def wav2vec2():
    net = transformers.AutoModel.from_pretrained("facebook/wav2vec2-base-960h")
    return net.feature_extractor, (torch.randn(1, 8000),)


def minilm():
    net = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=2
    )
    inputs = torch.randint(1000, 9000, (1, 16)), torch.tensor([[1] * 12 + [0] * 4])
    return Fn(lambda m, ids, mask: m.net(ids, mask).last_hidden_state, net=net), inputs


MODELS = {"ResNet-50": resnet, "wav2vec2's feature extractor": wav2vec2, "MiniLM, 2 layers": minilm}


def agreement(case, table, programs):
    ops = wrong = 0
    for program in programs:
        report = qp.check(program, table)
        count, mistaken, any_delegated = compare_with_partitioner(program, report)
        assert any_delegated or not report.ok, "A program that lowers to no delegate was called clean."
        ops, wrong = ops + count, wrong + len(mistaken)
    return Figure(f"Agreement with the {table} partitioner: {case} ({ops} ops)", "%", 100 * (1 - wrong / ops))


def speed(table, program):
    config = EdgeCompileConfig(_check_ir_validity=False)
    lower = functools.partial(
        to_edge_transform_and_lower, program, partitioner=[partitioner(table)], compile_config=config
    )
    times = race({"check": lambda: qp.check(program, table), "lower": lower}, rounds=1)
    return Figure(f"check ResNet-50 for {table}", "ms", times["check"], "lowering it", times["lower"])


def run() -> list[Figure]:
    torch.manual_seed(0)
    figures = []
    for table, names in SHARES.items():
        graphs = (quantized(*build(name), table) for name in names)
        figures.append(agreement(f"{len(names)} small graphs", table, graphs))
    for name, load in MODELS.items():
        model, inputs = load()
        for table in SHARES if load is resnet else TABLES:
            program = torch.export.export(qp.quantize(model.eval(), [inputs], table), inputs)
            if load is resnet and table == "xnnpack":  # The quicker lowering, and so the harder one to beat.
                figures.append(speed(table, program))
            figures.append(agreement(name, table, [program]))
    return figures


if __name__ == "__main__":
    main(run)
