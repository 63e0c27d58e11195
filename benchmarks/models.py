"""Pretrained models through `qp.quantize` and through each vendor's stock flow, judged by the backend.

Images are crops of scikit-image's sample photographs, text is Python's own help topics, and speech is the
LibriVox reading in Debian's pocketsphinx-testdata. No batch is used both to calibrate and to judge.
"""

import copy
import logging
import math
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

import qpasses as qp
from benchmarks.harness import Figure, main
from qpasses.ir import Program, qdq_row
from tests.calibration.nets import First, photos, resnet18
from tests.calibration.stock import Xnnpack, count_ops, delegated_share, outputs, stock, to_edge
from tests.oracles import Tosa, as_inputs, sqnr, vela

SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
WORDS = " ".join(topics.values()).split()


@dataclass
class Lowered:
    """What computes the outputs, and what else the backend reports, by (name, unit)."""

    run: Callable
    facts: dict[tuple[str, str], float] = field(default_factory=dict)


def same_top(expected, actual):
    return 100 * float(
        torch.cat([(a.argmax(-1) == b.argmax(-1)).flatten() for a, b in zip(expected, actual, strict=True)])
        .float()
        .mean()
    )


def beside_stock(
    case, model, batches, fresh, table, lower, scheme="a8w8", agreement=same_top, theirs=stock, **options
):
    expected = outputs(model, fresh)

    def measure(quantize):
        private, start = copy.deepcopy(model), time.perf_counter()
        quantized = quantize(private, batches, table, scheme=scheme)
        middle = time.perf_counter()
        lowered = lower(quantized, batches[0])
        facts = {("quantizing", "s"): middle - start, ("whole export", "s"): time.perf_counter() - start}
        actual = outputs(lowered.run, fresh)
        return {
            ("SQNR", "dB"): sqnr(expected, actual),
            ("agreement", "%"): agreement(expected, actual),
            **facts,
            **lowered.facts,
        }

    ours, peer = measure(partial(qp.quantize, **options)), "stock"
    try:
        others = measure(theirs)
    except Exception as error:  # That is a result too.
        others, peer = {}, f"stock raises {type(error).__name__}"
    return [
        Figure(f"{case}: {name}", unit, value, peer, others.get((name, unit)))
        for (name, unit), value in ours.items()
    ]


def in_xnnpack(quantized, example):
    runtime = Xnnpack(quantized, example)
    return Lowered(runtime, {("delegated", "%"): runtime.share, ("left to the CPU", "ops"): runtime.host_ops})


def in_xnnpack_with_integer_io(quantized, example):
    encodings = qp.io_encodings(torch.export.export(quantized, (example,)))
    (source,), (result,) = encodings.inputs.values(), encodings.outputs.values()
    runtime = Xnnpack(quantized, example, [qp.QuantizeIO()])

    def run(x):
        integers = ((x / source.scale).round() + source.zero_point).clamp(-128, 127).to(torch.int8)
        return (runtime(integers).float() - result.zero_point) * result.scale

    return Lowered(run, {("delegated", "%"): runtime.share})


def in_tosa(quantized, example):
    reference = Tosa(quantized, example)
    share, left = delegated_share(reference.program), count_ops(reference.program.graph_module)
    return Lowered(reference, {("delegated", "%"): share, ("left to the CPU", "ops"): left})


def in_vela(target):
    def lower(quantized, example):
        report = vela(quantized, example, target)
        total = report.npu_operators + report.cpu_operators + len(report.host_ops)
        facts = {
            ("on the NPU", "%"): 100 * report.npu_operators / total,
            ("estimate", "cycles"): report.cycles,
        }
        return Lowered(quantized, facts)

    return lower


def in_vulkan(quantized, example):
    program = to_edge(quantized, example, VulkanPartitioner()).exported_program()
    return Lowered(quantized, {("delegated", "%"): delegated_share(program)})


def in_samsung_passes(quantized, example):
    from executorch.backends.samsung._passes.annotate_qparams import AnnotateQparamsPass
    from executorch.backends.samsung._passes.fold_qdq import FoldQDQPass
    from executorch.exir import to_edge as to_plain_edge

    program = to_plain_edge(torch.export.export(quantized, (example,))).exported_program()
    graph = FoldQDQPass()(AnnotateQparamsPass(program)(program.graph_module).graph_module).graph_module.graph
    layers = [node for node in graph.nodes if "convolution" in str(node.target)]
    share = 100 * sum("quantize_attrs" in node.args[0].meta for node in layers) / len(layers)
    return Lowered(quantized, {("convolutions with an integer input", "%"): share})


def images():
    model, batches, fresh = resnet18(), photos(16, seed=0), photos(32, seed=1)
    backends = [
        ("XNNPACK runtime, int8 IO", "xnnpack", in_xnnpack_with_integer_io),
        ("Ethos-U55, Vela and the Q/DQ graph", "ethos-u55", in_vela("ethos-u55-128")),
        ("Vulkan's partitioner and the Q/DQ graph", "vulkan", in_vulkan),
        ("Samsung's passes and the Q/DQ graph", "exynos", in_samsung_passes),
    ]
    for _, table, lower in backends:  # Whichever flow is timed first would pay for the imports.
        lower(qp.quantize(torch.nn.Conv2d(3, 4, 3, 2), batches[:1], table), batches[0])
    return [
        f
        for name, *flow in backends
        for f in beside_stock(f"ResNet-18, {name}", model, batches, fresh, *flow)
    ]


def clips(samples):
    recordings = []
    for path in sorted(SPEECH.glob("*.wav")):
        with wave.open(str(path)) as file:
            recordings.append(
                torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
            )
    if not recordings:
        raise SystemExit("The speech comes from Debian's pocketsphinx-testdata. Install it.")
    pieces = torch.cat(recordings).float().split(samples)[:-1]
    return [((piece - piece.mean()) / piece.std())[None] for piece in pieces]


def speech():
    name = "facebook/wav2vec2-base-960h"
    whole, tokenizer = (
        transformers.AutoModelForCTC.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def transcript(features):
        with torch.no_grad():
            hidden = whole.wav2vec2.encoder(whole.wav2vec2.feature_projection(features.transpose(1, 2))[0])[0]
            return tokenizer.decode(whole.lm_head(hidden).argmax(-1)[0])

    def same_text(expected, actual):
        texts = (" ".join(map(transcript, side)) for side in (expected, actual))
        return 100 * SequenceMatcher(None, *texts, autojunk=False).ratio()

    # The reference model is slow, so it gets one short clip.
    model, short, long = whole.wav2vec2.feature_extractor, clips(8_000), clips(32_000)
    return [
        *beside_stock(
            "wav2vec2 features, TOSA reference model",
            model,
            short[4::3],
            short[2:3],
            "tosa",
            in_tosa,
            agreement=same_text,
        ),
        *beside_stock(
            "wav2vec2 features, Ethos-U85, Vela and the Q/DQ graph",
            model,
            long[3:],
            long[:3],
            "ethos-u85",
            in_vela("ethos-u85-128"),
            agreement=same_text,
        ),
    ]


def sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        First(transformers.AutoModel.from_pretrained(name)),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    texts = [" ".join(WORDS[200 * i :][: 6 + i % 8]) for i in range(19)]
    tokens = tokenizer(texts, padding="max_length", max_length=24, truncation=True, return_tensors="pt")
    batches = list(zip(tokens.input_ids.split(1), tokens.attention_mask.split(1), strict=True))

    def cosine(expected, actual):
        pairs = zip(expected, actual, batches[16:], strict=True)
        return (
            100
            * math.fsum(
                float(torch.cosine_similarity(m.float() @ a[0], m.float() @ b[0])) for a, b, (_, m) in pairs
            )
            / len(actual)
        )

    return [
        figure
        for scheme in ("a8w8", "a16w8")
        for figure in beside_stock(
            f"MiniLM, {scheme}, TOSA reference model",
            model,
            batches[:16],
            batches[16:],
            "tosa",
            in_tosa,
            scheme,
            cosine,
        )
    ]


def language():
    from tests.backends.qnn_lowering import lower

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(WORDS[:3000]), return_tensors="pt"
    ).input_ids
    batches = [piece.clone() for piece in tokens.split(32, 1)[:96:4]]

    def load(config):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        quantize_(model.model, config)
        return First(model, use_cache=False)

    def in_qnn(quantized, example):
        program = Program(quantized)
        stored = [program.constant(n.args[0]) for n in quantized.graph.nodes if qdq_row(n.target)]
        kept = sum(any(s is not None and torch.equal(s, w) for s in stored) for w in integers)
        edge, delegates = lower(quantized, as_inputs(example), ours=False)
        weights = [inputs[1][2] for ops in delegates for kind, inputs, _ in ops if kind == "FullyConnected"]
        blocks = sum(bool(weight and "BLOCKWISE" in weight[0]) for weight in weights)
        facts = {
            ("weights with their integers", "%"): 100 * kept / len(integers),
            ("linears built with block scales", "%"): 100 * blocks / len(weights),
        }
        return Lowered(quantized, facts | {("delegated", "%"): delegated_share(edge)})

    model = load(IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    integers = [p.qdata for p in model.parameters() if hasattr(p, "qdata")]
    case = "SmolLM2, int4 groups"
    figures = beside_stock(
        f"{case}, QNN's builders and the Q/DQ graph",
        model,
        batches[:8],
        batches[8:],
        "qnn-htp",
        in_qnn,
        "a16w4-group",
        theirs=lambda model, batches, table, scheme: stock(model, batches, table, "a16w4"),
    )
    model = load(Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    # Stock lowers such a model with no further quantization, so its head stays float here too.
    in_runtime = beside_stock(
        f"{case}, XNNPACK runtime",
        model,
        batches[:1],
        batches[8:],
        "xnnpack",
        in_xnnpack,
        "a8w4-dynamic",
        theirs=lambda model, *_, scheme: model,
        overrides={"model.lm_head": "float"},
    )
    return figures + [figure for figure in in_runtime if not figure.case.endswith("quantizing")]


def run() -> list[Figure]:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    return [*images(), *speech(), *sentences(), *language()]


if __name__ == "__main__":
    main(run)
