"""Norms beside Arm's stock flow: accuracy on the TOSA reference model, cost by Vela, and time."""

import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from executorch.backends.arm._passes import DecomposeGroupNormPass
from torch import nn
from transformers import AutoModel, AutoTokenizer

import qpasses as qp
from benchmarks.harness import Figure, main, race
from tests.norm_models import conv_norm, noise, voiced, wav2vec2_first_layer
from tests.oracles import U55, Tosa, arm_quantizer, float_graph, pt2e, sqnr, stock_arm, vela

STOCK = "stock Arm"
# Input channels, output channels, groups, height and width. Each has a seed of its own.
SHAPES = [(8, 32, 8, 16, 16), (5, 24, 6, 14, 18), (8, 16, 4, 20, 12)]


def one_line(model: nn.Module, batches: list, scheme: str) -> nn.Module:
    graph = qp.DecomposeNorms("tosa")(float_graph(model, batches[0])).graph_module
    return pt2e(graph, arm_quantizer("tosa", scheme), batches)


def accuracy(model: nn.Module, run: nn.Module, tests: list, amplitude: float = 1) -> float:
    return sqnr([model(x * amplitude) for x in tests], [run(x * amplitude) for x in tests])


def group_norms() -> Iterator[Figure]:
    rows: dict[str, list[list[float]]] = {}
    for seed, (inputs, channels, groups, *size) in enumerate(SHAPES):
        for spread, cases in (
            (1, {"Conv + GroupNorm": 1, "Input at a quarter of the calibration amplitude": 1 / 4}),
            (16, {"Groups spread 16 to 1": 1}),
        ):
            torch.manual_seed(seed)
            model = conv_norm(inputs, channels, groups, spread)
            batches, tests = noise(16, 1, inputs, *size), noise(16, 1, inputs, *size)
            runs = [
                Tosa(q, tests[0]) for q in (qp.quantize(model, batches, "tosa"), stock_arm(model, batches))
            ]
            for case, amplitude in cases.items():
                rows.setdefault(case, []).append([accuracy(model, run, tests, amplitude) for run in runs])
    for case, figures in rows.items():
        ours, stock = map(statistics.mean, zip(*figures, strict=True))
        yield Figure(f"{case}, a8w8, mean of {len(SHAPES)} shapes", "dB", ours, STOCK, stock)


def wav2vec2() -> Iterator[Figure]:
    model = wav2vec2_first_layer()
    torch.manual_seed(0)
    batches, tests = voiced(16), voiced(4)
    for scheme in ("a8w8", "a16w8"):
        quantized = qp.quantize(model, batches, "tosa", scheme=scheme)
        stock = stock_arm(model, batches, scheme=scheme)
        ours, passed, theirs = (
            accuracy(model, Tosa(q, tests[0]), tests)
            for q in (quantized, one_line(model, batches, scheme), stock)
        )
        case = f"wav2vec2's first conv + GroupNorm, {scheme}"
        yield Figure(case, "dB", ours, STOCK, theirs)
        yield Figure(f"{case}, by the one-line pass", "dB", passed, STOCK, theirs)
        yield from costs(case, quantized, stock, tests[0])


def costs(case: str, quantized: nn.Module, stock: nn.Module, x: torch.Tensor) -> Iterator[Figure]:
    ours, theirs = vela(quantized, x), vela(stock, x)
    assert ours.wholly_on_npu
    yield Figure(f"{case}, on Ethos-U55", "cycles", ours.cycles, STOCK, theirs.cycles)
    yield Figure(f"{case}, SRAM on Ethos-U55", "KiB", ours.sram_kib, STOCK, theirs.sram_kib)


def small_costs() -> Iterator[Figure]:
    torch.manual_seed(0)
    model, batches = conv_norm(5, 24, 6, trained=True), noise(16, 1, 5, 14, 18)
    quantized = qp.quantize(model, batches, "ethos-u55")
    yield from costs("Conv + GroupNorm, a8w8", quantized, stock_arm(model, batches, U55), batches[0])


class Block(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self.layer(x)
        return output[0] if isinstance(output, tuple) else output


def transformer_block() -> Iterator[Figure]:
    """MiniLM's second block, on what the first makes of two pages of Python's manual."""
    name, length = "sentence-transformers/all-MiniLM-L6-v2", 32
    model = AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    words = tokenizer(topics["objects"] + topics["execmodel"], add_special_tokens=False).input_ids
    chunks = torch.tensor(words[: 20 * length]).reshape(20, 1, length)
    hidden = [model(chunk, output_hidden_states=True).hidden_states[1] for chunk in chunks]
    block, batches, tests = Block(model.encoder.layer[1]), hidden[:16], hidden[16:]
    for scheme in ("a8w8", "a16w8"):
        ours = Tosa(qp.quantize(block, batches, "tosa", scheme=scheme), tests[0])
        stock = Tosa(stock_arm(block, batches, scheme=scheme), tests[0])
        assert not ours.host_ops
        case = f"A MiniLM block with two LayerNorms, {scheme}"
        yield Figure(case, "dB", accuracy(block, ours, tests), STOCK, accuracy(block, stock, tests))


def pass_speed() -> Iterator[Figure]:
    def fresh(count: int) -> Callable[[], tuple]:
        layers = [layer for _ in range(count) for layer in (nn.Conv2d(8, 8, 1), nn.GroupNorm(4, 8))]
        program = torch.export.export(nn.Sequential(*layers).eval(), (torch.randn(1, 8, 8, 8),))
        return lambda: (program.module(check_guards=False),)

    ours = qp.DecomposeGroupNorm("ethos-u55")
    times = race({"ours": ours, STOCK: DecomposeGroupNormPass()}, rounds=3, setup=fresh(150))
    yield Figure("DecomposeGroupNorm, 150 norms", "ms", times["ours"], STOCK, times[STOCK])
    yield Figure("DecomposeGroupNorm, 1,500 norms", "ms", race({"ours": ours}, 1, fresh(1500))["ours"])


def run() -> list[Figure]:
    with torch.no_grad():
        return [*group_norms(), *wav2vec2(), *small_costs(), *transformer_block(), *pass_speed()]


if __name__ == "__main__":
    main(run)
