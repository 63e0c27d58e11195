"""How annotating grows with the graph, beside QNN's own pass, as `qp.benchmark` measures it."""

import torch

import qpasses as qp
from benchmarks.harness import Figure, main
from qpasses.testing import Sketch

aten, qd = torch.ops.aten, torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8
NODES_PER_LAYER = 7
SIZES = 1_000, 2_000, 4_000, 8_000


def linears(count):
    """Quantized linears in a row, each with a per-channel weight. Exporting as many would take minutes."""
    sketch = Sketch("edge")

    def rounded(x):
        scale = torch.rand(()).item() / 10 + 0.01
        integers = sketch.call(qd.quantize_per_tensor.default, x, scale, 3, *INT8)
        return sketch.call(qd.dequantize_per_tensor.default, integers, scale, 3, *INT8)

    x = rounded(sketch.input(torch.randn(2, 4)))
    for _ in range(count):
        stored = torch.randint(-127, 127, (4, 4), dtype=torch.int8), torch.rand(4) / 100 + 0.001
        buffers = map(sketch.buffer, (*stored, torch.zeros(4, dtype=torch.int64)))
        weight = sketch.call(qd.dequantize_per_channel.default, *buffers, 0, *INT8)
        x = rounded(sketch.call(aten.linear.default, x, weight))
    return sketch.finish(x).program


def run():
    from executorch.backends.qualcomm._passes import AnnotateQuantAttrs

    programs = [linears(nodes // NODES_PER_LAYER) for nodes in SIZES]
    ours = qp.AnnotateQuantAttrs("qnn-htp")
    report = qp.benchmark(ours, programs, baseline=AnnotateQuantAttrs, runs=3, memory=False)
    ours, stock, peer = report.total, report.baseline.total, "QNN's AnnotateQuantAttrs"
    figures = [
        Figure(f"AnnotateQuantAttrs, {nodes:,} nodes", "ms", time * 1e3, peer, theirs * 1e3)
        for (nodes, time), (_, theirs) in zip(ours.curve, stock.curve, strict=True)
    ]
    return [*figures, Figure("Growth exponent", "", ours.growth, peer, stock.growth)]


if __name__ == "__main__":
    main(run)
