"""Ops in the middle of a program that split its delegate, or that drop out of integers."""

from collections.abc import Sequence

from torch.fx import Node

from qpasses.analysis import Dataflow, Region, module_path
from qpasses.diagnostics.blocks import count
from qpasses.diagnostics.rules.numerics import Problems
from qpasses.diagnostics.rules.placement import HOST, INTEGER
from qpasses.diagnostics.rules.problem import Problem
from qpasses.tables.ops import op_name


def float_islands(flow: Dataflow, regions: Sequence[Region]) -> Problems:
    # Dynamic quantization leaves everything around its ops in float by design, so those do not count.
    integer = (node for region in regions if region.kind == INTEGER for node in region.ops)
    static = {
        node
        for node in integer
        if flow.dequantizers(flow.head(node)) and not flow.is_dynamic(flow.head(node))
    }
    for region in regions:
        if region.kind == INTEGER:
            continue
        before, after = (
            [n for n in side if (region.kind == HOST or n in static) and not flow.program.is_constant(n)]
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
        detail = f"{count(len(region.ops), 'op')} between {_label(before[0])} and {_label(after[0])}"
        yield region.ops[0], Problem("float-island", message, remedy, detail)


def _label(node: Node) -> str:
    return f"{path} ({node.name})" if (path := module_path(node)) else node.name
