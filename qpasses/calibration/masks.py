"""Keeps masks from ruining the ranges around a softmax or a maximum.

Both give no weight to a score far below its row's best. So a mask need only be large, not infinite,
and every tensor on its way there may saturate at a floor a little below the lowest best score.
"""

import math
from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from qpasses.analysis.integer_ops import only_moves
from qpasses.calibration.annotations import Site, tensor_at
from qpasses.calibration.graphs import MOVES, argument, is_a, is_float, store, stored
from qpasses.calibration.observers import Probe, RangeObserver
from qpasses.ir import Program

MASK = 512.0
"""What a mask's magnitude becomes. Far larger, and backends cannot rescale it to the scores' encoding."""

_MAXIMA = "aten.amax", "aten.max.dim", "aten.max.default"
_FILLS = "aten.clamp", "aten.full", "aten.full_like", "aten.masked_fill", "aten.scalar_tensor", "aten.where"
_BUILDS_MASKS = (
    *MOVES, "aten.add", "aten.clamp", "aten.div", "aten.full", "aten.full_like", "aten.maximum", "aten.mul",
    "aten.repeat", "aten.scalar_tensor", "aten.sub", "aten.tril", "aten.triu",
)  # fmt: skip


class _Peaks(Probe):
    """The range of the rows' best scores, short of rows that are wholly masked."""

    def __init__(self, dims: list[int], masked: bool) -> None:
        super().__init__()
        self.dims, self.lowest = dims, -0.4 * MASK if masked else -math.inf
        self.low, self.high, self.length = math.inf, -math.inf, 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() and x.dim():
            peaks = x.amax(self.dims)
            self.high = max(self.high, float(peaks.max()))
            self.low = min(self.low, float(peaks.masked_fill(peaks < self.lowest, math.inf).min()))
            self.length = max(self.length, x.numel() // peaks.numel())
        return x


class MaskedRanges:
    """Made before calibration, which it prepares for. `narrow` comes after."""

    def __init__(self, module: GraphModule, observers: dict[Site, Any]) -> None:
        self._observers = {site: o for site, o in observers.items() if isinstance(o, RangeObserver)}
        # The graph as it is now, before observers come between its nodes.
        self._users = {node: list(node.users) for node in module.graph.nodes}
        self._operands = {node: node.args for node in module.graph.nodes}
        self._program = Program(module)
        self._peaks: dict[Node, _Peaks] = {}
        self._maxima: set[Node] = set()
        self._factors = {
            node: self._factor(node) for node in self._users if is_a(node, "aten.mul", "aten.div")
        }
        quantized = {tensor_at(site) for site, observer in observers.items() if observer is not None}
        masked: set[Node] = set()
        for node in self._users:
            scores = _scores(node)
            if scores is None or quantized.isdisjoint(cone := _cone(scores)):
                continue
            if _starts_softmax(node):
                cone |= set(node.users)
            elif is_a(node, *_MAXIMA):
                self._maxima.add(node)
                # Unlike scores, the values under a maximum may be of any size.
                cone = cone if any(map(_holds_mask, cone)) else set()
            masked |= cone
            if scores is node.args[0]:
                dims = [dim for dim in tree_leaves(argument(node, "dim")) if dim is not None]
                self._peaks[node] = _Peaks(dims, bool(cone)).attach(scores, node)
        for node in masked:
            _tame(node)
        for site, observer in self._observers.items():
            if tensor_at(site) in masked:
                observer.mask = MASK

    def _factor(self, node: Node) -> float | None:
        """The positive number that a node multiplies its first operand by."""
        number: Any = node.args[1]
        if isinstance(number, Node):
            single = getattr(number.meta.get("val"), "shape", None) in ((), (1,))
            number = self._program.constant(number) if single else None
        if number is None or not float(number) > 0:
            return None
        return float(number) if is_a(node, "aten.mul") else 1 / float(number)

    def narrow(self) -> None:
        floors: dict[Site, float] = {}
        for node, peak in self._peaks.items():
            scores = self._operands[node][0]
            levels = getattr(self._observers.get((scores, node)), "levels", 2**16)
            if node in self._maxima:
                # Fresh rows may peak lower.
                floors[scores, node] = floor = peak.low - (peak.high - peak.low) / 2
                floors |= dict.fromkeys(self._copies_of(node), floor)
                continue
            # All the saturated scores of a row together weigh less than one step of the result.
            margin = math.log(levels * peak.length)
            if is_a(node, "aten.amax"):
                (shift,) = self._users[node]
                floors[shift, self._users[shift][0]] = -math.log(4 * levels)
                floors[scores, shift] = floors[node, shift] = peak.low - margin
            floors[scores, node] = peak.low - margin
        for node in reversed(self._users):
            if is_a(node, "aten.full_like"):  # It reads only the shape.
                floors[self._operands[node][0], node] = math.inf
            uses = [floors.get((node, user), -math.inf) for user in self._users[node]]
            floors[node] = floor = min(uses, default=-math.inf)
            if math.isfinite(floor):
                floors |= {(source, node): limit for source, limit in self._passed_up(node, floor)}
        groups: dict[RangeObserver, list[float]] = {}
        for site, observer in self._observers.items():
            groups.setdefault(observer, []).append(floors.get(site, -math.inf))
        for observer, limits in groups.items():
            if math.isfinite(min(limits)) and not observer.constant:
                observer.floor = max(observer.floor, min(limits))

    def _copies_of(self, node: Node) -> Iterator[Site]:
        """The uses of a result and of its views, which may share their encoding with its operand."""
        pending = [node]
        while pending:
            for user in self._users[source := pending.pop()]:
                yield source, user
                if user.target is getitem or only_moves(user.target):
                    pending.append(user)

    def _passed_up(self, node: Node, floor: float) -> list[tuple[Any, float]]:
        """The operands that may saturate, given that the result may."""
        operands = self._operands[node]
        if is_a(node, *MOVES):
            return [(source, floor) for source in tree_leaves(operands) if is_float(source)]
        if factor := self._factors.get(node):
            return [(operands[0], floor / factor)]
        if is_a(node, "aten.add") and not node.kwargs:
            pairs = operands[:2], operands[1::-1]
            return [
                (scores, floor)
                for scores, mask in pairs
                if self._masks(mask, node) and not self._masks(scores, node)
            ]
        return []

    def _masks(self, source: Any, user: Node) -> bool:
        observer = self._observers.get((source, user))
        return observer is not None and observer.above.peak == 0


def _scores(node: Node) -> Any:
    """The tensor that may be masked, if this node ignores its low values."""
    if is_a(node, "aten.softmax", "aten._safe_softmax", *_MAXIMA):
        return node.args[0]
    if is_a(node, "aten.scaled_dot_product_attention") and is_float(argument(node, "attn_mask")):
        return argument(node, "attn_mask")
    return None


def _starts_softmax(node: Node) -> bool:
    """Whether this is the maximum in `exp(x - amax(x))`."""
    if not is_a(node, "aten.amax") or len(node.users) != 1:
        return False
    (shift,) = node.users
    subtracts = is_a(shift, "aten.sub") and shift.args[:2] == (node.args[0], node)
    return subtracts and [is_a(user, "aten.exp") for user in shift.users] == [True]


def _cone(scores: Node) -> set[Node]:
    """The nodes that may carry a mask to `scores`."""
    cone, pending = set(), [scores]
    while pending:
        node = pending.pop()
        builds = is_a(node, *_BUILDS_MASKS)
        if node not in cone and is_float(node) and (builds or node.op != "call_function"):
            cone.add(node)
            sources = node.all_input_nodes
            pending += [n for n in sources if n.op != "get_attr"] if _is_temperature(node) else sources
    return cone


def _is_temperature(node: Node) -> bool:
    """A product that makes a mask is then added to the scores. Any other scales them."""
    if not is_a(node, "aten.mul"):
        return is_a(node, "aten.div")
    users = list(node.users)
    while users and is_a(users[0], *MOVES):
        users = list(users[0].users)
    added = any(is_a(user, "aten.add", "aten.sub") for user in users)
    return not added or any(is_a(user, "aten.amax") for user in users)


def _is_mask(value: Any) -> Any:
    """-10,000 is the least that models use as a mask. A positive one is subtracted, and is larger."""
    return (value <= -1e4) | (value >= 1e6)


def _mask_arguments(node: Node) -> dict[int, float]:
    if not is_a(node, "aten.add", "aten.sub", "aten.mul", *_FILLS) or _is_temperature(node):
        return {}
    return {place: a for place, a in enumerate(node.args) if isinstance(a, int | float) and _is_mask(a)}


def _holds_mask(node: Node) -> bool:
    """A number that is added to every value is a shift, and no mask."""
    if node.op != "get_attr":
        return bool(_mask_arguments(node)) and not is_a(node, "aten.add", "aten.sub")
    shifts = stored(node).numel() == 1 and all(is_a(user, "aten.add", "aten.sub") for user in node.users)
    return not shifts and bool(_is_mask(stored(node)).any())


def _tame(node: Node) -> None:
    if node.op == "get_attr":
        store(node, torch.where(_is_mask(value := stored(node)), value.sign() * MASK, value))
    for place, value in _mask_arguments(node).items():
        node.update_arg(place, math.copysign(MASK, value))
