"""Keeps attention masks from ruining the ranges around a softmax.

Softmax gives no weight to a score far below its row's best. So a mask need only be large, not infinite,
and every tensor on its way to the softmax may saturate at a floor a little below the lowest best score.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpasses.calibration.annotations import Site, tensor_at
from qpasses.calibration.graphs import MOVES, argument, is_a, is_float, store, stored
from qpasses.calibration.observers import Probe, RangeObserver
from qpasses.ir import Program

MASK = 512.0
"""What a mask's magnitude becomes. Far larger, and backends cannot rescale it to the scores' encoding."""

_FILLS = "aten.clamp", "aten.full", "aten.full_like", "aten.masked_fill", "aten.scalar_tensor", "aten.where"
_BUILDS_MASKS = (
    *MOVES, "aten.add", "aten.clamp", "aten.div", "aten.full", "aten.full_like", "aten.maximum", "aten.mul",
    "aten.repeat", "aten.scalar_tensor", "aten.sub", "aten.tril", "aten.triu",
)  # fmt: skip


class _LowestPeak(Probe):
    """The least of the rows' best scores, short of rows that are wholly masked."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.value, self.length = dim, math.inf, 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() and x.dim():
            peaks = x.amax(self.dim)
            self.value = min(self.value, float(peaks.masked_fill(peaks < -0.4 * MASK, math.inf).min()))
            self.length = max(self.length, x.shape[self.dim])
        return x


class SoftmaxRanges:
    """Made before calibration, which it prepares for. `narrow` comes after."""

    def __init__(self, module: GraphModule, observers: dict[Site, Any]) -> None:
        self._observers = {site: o for site, o in observers.items() if isinstance(o, RangeObserver)}
        # The graph as it is now, before observers come between its nodes.
        self._users = {node: list(node.users) for node in module.graph.nodes}
        self._operands = {node: node.args for node in module.graph.nodes}
        self._program = Program(module)
        self._peaks: dict[Node, _LowestPeak] = {}
        self._factors = {
            node: self._factor(node) for node in self._users if is_a(node, "aten.mul", "aten.div")
        }
        quantized = {tensor_at(site) for site, observer in observers.items() if observer is not None}
        masked: set[Node] = set()
        for node in self._users:
            scores, dim = _scores(node)
            if scores is not None and not quantized.isdisjoint(cone := _cone(scores)):
                masked |= cone | (set(node.users) if is_a(node, "aten.amax") else set())
                if dim is not None:
                    self._peaks[node] = _LowestPeak(dim).attach(scores, node)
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
            # All the saturated scores of a row together weigh less than one step of the result.
            margin = math.log(levels * peak.length)
            if is_a(node, "aten.amax"):
                (shift,) = self._users[node]
                floors[shift, self._users[shift][0]] = -math.log(4 * levels)
                floors[scores, shift] = floors[node, shift] = peak.value - margin
            floors[scores, node] = peak.value - margin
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

    def _passed_up(self, node: Node, floor: float) -> list[tuple[Any, float]]:
        """The operands that may saturate, given that the result may."""
        operands = self._operands[node]
        if is_a(node, *MOVES):
            return [
                (source, floor) for source in torch.utils._pytree.tree_leaves(operands) if is_float(source)
            ]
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


def _scores(node: Node) -> tuple[Any, int | None]:
    """The masked tensor that a softmax reads, be it whole, decomposed or inside attention, and its axis."""
    if is_a(node, "aten.softmax", "aten._safe_softmax"):
        return node.args[0], argument(node, "dim")
    if is_a(node, "aten.scaled_dot_product_attention") and is_float(argument(node, "attn_mask")):
        return argument(node, "attn_mask"), None
    if is_a(node, "aten.amax") and len(node.users) == 1:
        (shift,), dims = node.users, torch.utils._pytree.tree_leaves(argument(node, "dim"))
        subtracts = is_a(shift, "aten.sub") and shift.args[:2] == (node.args[0], node)
        if subtracts and len(dims) == 1 and [is_a(user, "aten.exp") for user in shift.users] == [True]:
            return node.args[0], dims[0]
    return None, None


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


def _tame(node: Node) -> None:
    """-10,000 is the least that models use as a mask. A positive one is subtracted, and is larger."""

    def tame(value: Any) -> Any:
        return torch.where(value <= -1e4, -MASK, torch.where(value >= 1e6, MASK, value))

    if node.op == "get_attr":
        store(node, tame(stored(node)))
    elif is_a(node, "aten.add", "aten.sub", "aten.mul", *_FILLS) and not _is_temperature(node):
        scalars = (int, float)
        node.args = tuple(
            math.copysign(MASK, a) if isinstance(a, scalars) and not -1e4 < a < 1e6 else a for a in node.args
        )
