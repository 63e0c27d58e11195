"""Ops in the middle of a program that split its delegate, or that drop out of integers."""

from collections.abc import Sequence

from torch.fx import Node

from qpasses.analysis import Dataflow, Region, module_path
from qpasses.diagnostics.rules.numerics import Problems
from qpasses.diagnostics.rules.placement import HOST, INTEGER
from qpasses.diagnostics.rules.problem import Problem
from qpasses.tables.ops import op_name


def float_islands(flow: Dataflow, regions: Sequence[Region]) -> Problems:
    for region in regions:
        if region.kind == INTEGER:
            continue
        before, after = (
            [regions[i] for i in side if region.kind == HOST or _is_static_integer(flow, regions[i])]
            for side in (region.before, region.after)
        )
        if not before or not after:
            continue
        names = list(dict.fromkeys(op_name(node.target).split(".")[1] for node in region.ops))
        island = f"An island of {', '.join(names[:4])}{' and more' * (len(names) > 4)}"
        if region.kind == HOST:
            message = f"{island} runs on the CPU, and splits the delegate in two."
            remedy = "Mend the errors on these ops, and the two sides join."
        else:
            message = f"{island} runs in float between integer ops, at the cost of a DQ and a Q."
            remedy = "Quantize these ops where the backend allows it, or accept the cost."
        sides = f"between {_label(before[-1].ops[-1])} and {_label(after[0].ops[0])}"
        yield region.ops[0], Problem("float-island", message, remedy, f"{len(region.ops)} op(s) {sides}")


def _is_static_integer(flow: Dataflow, region: Region) -> bool:
    """Dynamic quantization leaves everything around its ops in float by design."""
    return region.kind == INTEGER and any(flow.dequantizers(n) and not flow.is_dynamic(n) for n in region.ops)


def _label(node: Node) -> str:
    return f"{path} ({node.name})" if (path := module_path(node)) else node.name
