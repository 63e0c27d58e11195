"""A small convnet with a GroupNorm, through quantization and every Q/DQ pass. Nothing is downloaded."""

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import qpasses as qp

TABLE = "ethos-u55"


def sqnr(expected, actual):
    return float(20 * torch.log10(expected.norm() / (expected - actual).norm()))


def run_passes(program, passes):
    """Applies each pass, and prints what it did."""

    def counts():
        ops = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
        qdq = sum("quantize_" in op for op in ops)
        return len(ops) - qdq, qdq, sum("qpasses" in node.meta for node in program.graph.nodes)

    report = Table("Pass", "Ops", "Q/DQ", "Annotated nodes")
    for pass_ in passes:
        before = counts()
        pass_(program)
        report.add_row(pass_.__name__, *(f"{a} → {b}" for a, b in zip(before, counts(), strict=True)))
    Console().print(report)


def fold_and_unfold(quantized, x, table):
    """Takes the exported model to the form that a backend reads, and back."""
    program = torch.export.export(quantized, (x,))
    passes = qp.LegalizeQDQ, qp.AnnotateQuantAttrs, qp.FoldQDQ, qp.InsertIOQDQ
    run_passes(program, [*(make(table) for make in passes), qp.UnfoldQDQ()])
    print("Unfolded, it gives the same bits:", torch.equal(program.module()(x), quantized(x)))
    return program


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    calibration, x = [torch.randn(1, 3, 16, 16) for _ in range(16)], torch.randn(1, 3, 16, 16)

    print(f"The float model, for {TABLE}:")
    run_passes(torch.export.export(model, (x,)), [qp.DecomposeGroupNorm(TABLE)])

    print("\nThe model quantized to int8 by qp.quantize:")
    quantized = qp.quantize(model, calibration, TABLE)
    program = fold_and_unfold(quantized, x, TABLE)
    print(f"\n{qp.check(program, TABLE)}")

    scale, zero_point = (getattr(qp.io_encodings(program)["input"], name) for name in ("scale", "zero_point"))
    packed = qp.kernels.quantize(x, scale, zero_point, layout="4W4C")
    print(f"The input, packed as {packed.layout} for Vulkan: {packed.data.numel()} bytes")
    print(f"Accuracy against the float model, on an unseen input: {sqnr(model(x), quantized(x)):.1f} dB SQNR")


if __name__ == "__main__":
    main()
