"""Ops in the middle of a program that split its delegate, or that drop out of integers."""

from collections.abc import Sequence

from qpasses.analysis import Dataflow, Region, module_path
from qpasses.diagnostics.blocks import count, label, short_name
from qpasses.diagnostics.rules.placement import HOST, INTEGER
from qpasses.diagnostics.rules.problem import Problem, Problems


def float_islands(flow: Dataflow, regions: Sequence[Region]) -> Problems:
    # Dynamic quantization leaves everything around its ops in float by design, so those do not count.
    heads = {node: flow.head(node) for region in regions if region.kind == INTEGER for node in region.ops}
    static = {node for node, head in heads.items() if flow.dequantizers(head) and not flow.is_dynamic(head)}
    for region in regions:
        if region.kind == INTEGER:
            continue
        before, after = (
            [n for n in side if (region.kind == HOST or n in static) and not flow.program.is_constant(n)]
            for side in (region.before, region.after)
        )
        if not before or not after:
            continue
        names = list(dict.fromkeys(map(short_name, region.ops)))
        island = f"An island of {', '.join(names[:4])}{' and more' if len(names) > 4 else ''}"
        if region.kind == HOST:
            message = f"{island} runs on the CPU, and splits the delegate in two."
            remedy = "Mend the errors on these ops, and the two sides join."
        else:
            message = f"{island} runs in float between integer ops, at the cost of a DQ and a Q."
            remedy = "Quantize these ops where the backend allows it, or accept the cost."
        first, last = (label(module_path(side[0]), side[0].name) for side in (before, after))
        detail = f"{count(len(region.ops), 'op')} between {first} and {last}"
        yield region.ops[0], Problem("float-island", message, remedy, detail)
