"""A mask's huge negative values stretch the range of the scores, until few steps are left for them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Node

from qpasses.analysis import Dataflow
from qpasses.calibration.graphs import is_a
from qpasses.diagnostics.rules.problem import Problem, Problems
from qpasses.ir import qdq_row

# Softmax makes zeros of scores this far down, so only a mask asks for such a range.
_MASK_DEPTH = -100.0
# One step this long changes a softmax weight by a tenth.
_COARSE_STEP = 0.1
# How many nodes, Q/DQ included, are searched for the softmax after a mask and for the mask's origin.
_REACH = 40

_SOFTMAX = ("aten.softmax", "aten._safe_softmax", "aten.log_softmax", "aten.exp")
_MIXES = ("aten.bmm", "aten.mm", "aten.addmm", "aten.linear", "aten.convolution")


def ruined_by_masks(flow: Dataflow) -> Problems:
    for node in flow.ops:
        if not is_a(node, "aten.add", "aten.sub", "aten.where", "aten.masked_fill"):
            continue
        lowest, step = min((_range(flow, q) for q in flow.quantizers(node)), default=(0.0, 0.0))
        if lowest > _MASK_DEPTH or step < _COARSE_STEP:
            continue
        downstream = _near(node, lambda n: () if is_a(n, *_MIXES) else n.users)
        if any(is_a(n, *_SOFTMAX) for n in downstream) and (mask := _mask(flow, node)):
            message = f"The mask {mask} stretches the range of the scores, which spoils the softmax."
            remedy = "Mask with a moderate value such as -20, or keep this op and the softmax in float."
            detail = f"the range starts at {lowest:.3g}, in steps of {step:.3g}"
            yield node, Problem("mask-range", message, remedy, detail)


def _near(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The nodes nearest to `start`, itself first."""
    seen, pending = {start}, deque([start])
    for _ in range(_REACH):
        if pending:
            yield (node := pending.popleft())
            fresh = [n for n in neighbours(node) if n not in seen]
            seen.update(fresh)
            pending += fresh


def _upstream(start: Node) -> Iterator[Node]:
    return _near(start, lambda node: node.all_input_nodes)


def _range(flow: Dataflow, qdq: Node) -> tuple[float, float]:
    """The lowest value that a Q or DQ can hold, and its step. A mask of -inf gives an invalid scale."""
    if (encoding := flow.encoding(qdq)) is None:
        return (-math.inf, math.inf) if qdq in flow.faults else (0.0, 0.0)
    step, zero_point = (
        float(torch.as_tensor(p, dtype=torch.double).max()) for p in (encoding.scale, encoding.zero_point)
    )
    return (encoding.quant_min - zero_point) * step, step


def _mask(flow: Dataflow, node: Node) -> str | None:
    """Names the operand that masks the others, if one does."""
    operands = node.all_input_nodes
    if is_a(node, "aten.where", "aten.masked_fill"):
        # A choice between two constants makes a mask, and does no harm until it meets the scores.
        scores = [n for n in operands if flow.is_float(n) and not flow.program.is_constant(n)]
        return _origin(flow, next(n for n in operands if not flow.is_float(n))) if scores else None

    # Scores come from a product. Where both operands do, or neither, the mask is far the deeper one.
    unmixed = [n for n in operands if not any(is_a(source, *_MIXES) for source in _upstream(n))]
    depth = {dq: _range(flow, dq)[0] for dq in flow.dequantizers(node)}
    deep = [n for n in depth if depth[n] <= _MASK_DEPTH]
    dwarfing = [n for n in deep if all(depth[n] < 4 * depth[other] for other in depth if other is not n)]
    masks = dwarfing or ([n for n in deep if n in unmixed] if len(unmixed) < len(operands) else [])
    return _origin(flow, masks[0]) if masks and len(depth) > 1 else None


def _origin(flow: Dataflow, mask: Node) -> str:
    """The input that a mask is made from, or else the nearest op or constant that makes it."""
    sources = [n for n in _upstream(mask) if qdq_row(n.target) is None]
    inputs = (n for n in sources if n.op == "placeholder" and not flow.program.is_constant(n))
    return repr(next(inputs, sources[0] if sources else mask).name)
