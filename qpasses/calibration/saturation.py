"""Spends no levels on values that the next function flattens anyway.

A layer before a GELU may reach -500 and +50, yet all that lies below -5 gives one result. The function is
found by running it, so it may be any op, or be spelled out as `x * sigmoid(x)` is.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qpasses.analysis.integer_ops import only_moves
from qpasses.calibration.annotations import Site, tensor_at
from qpasses.calibration.graphs import is_a, is_float
from qpasses.calibration.observers import RangeObserver
from qpasses.ir import Program

Bounds = tuple[float, float]

_MOST_OPS = 16
_FLAT = 1 / 64
"""A change in a result that is not worth any range, in steps of that result."""
_SIDE = 2 ** (torch.arange(-448, 33, dtype=torch.float64) / 32)
"""Where to try each side of the input, in peaks. No observer gives that much headroom."""


@dataclass(frozen=True)
class _Function:
    """The pointwise ops that read nothing but one tensor and numbers."""

    input: Node
    numbers: dict[Node, Tensor]
    calls: dict[Node, Any]
    """Each op's arguments, as they are before observers come between the nodes."""
    results: list[Node]

    @classmethod
    def of(cls, source: Node, program: Program) -> Self | None:
        """None if anything else reads the tensor."""
        numbers, calls, pending = dict[Node, Tensor](), dict[Node, Any](), [source]
        while pending and len(calls) < _MOST_OPS:
            for user in pending.pop().users:
                others = [n for n in user.all_input_nodes if n is not source and n not in calls]
                if user not in calls and _is_pointwise(user) and all(_is_number(n, program) for n in others):
                    numbers |= {node: program.constant(node).reshape(()) for node in others}
                    calls[user] = user.args, user.kwargs
                    pending.append(user)
        results = [node for node in (source, *calls) if not all(user in calls for user in node.users)]
        return cls(source, numbers, calls, results) if results and source not in results else None

    def bounds(self, seen: RangeObserver) -> dict[Node, Bounds]:
        """The range that matters of the input, and of the values on the way to the results."""
        x = torch.cat([-seen.below.peak * _SIDE.flip(0), torch.zeros(1), seen.above.peak * _SIDE])
        values = {self.input: x, **self.numbers}
        for node, arguments in self.calls.items():
            args, kwargs = map_arg(arguments, values.__getitem__)
            values[node] = args[0] if only_moves(node.target) else node.target(*args, **kwargs)  # type: ignore[operator]
        if not all(value.isfinite().all() for value in values.values()):
            return {}
        y = torch.stack([values[node].double() for node in self.results])
        # Only the peaks are known to occur. Elsewhere the function may be far larger, as 1 / x is.
        peaks = ((x == -seen.below.peak) | (x == seen.above.peak)) & (x != 0)
        tolerance = _FLAT / seen.levels * (y * peaks).abs().amax(1, keepdim=True)
        moving = [((y - end).abs() > tolerance).any(0) for end in (y[:, :1], y[:, -1:])]
        if not all(side.any() for side in moving):
            return {}
        low, high = x[max(int(moving[0].nonzero()[0]) - 1, 0)], x[int(moving[1].nonzero()[-1]) + 1]
        # Rounding the zero point moves the ends of a range, which must not leave the flat part.
        margin = 2 * (high - low) / seen.levels
        kept = (low - margin <= x) & (x <= high + margin)
        inner = {node: values[node] for node in self.calls if node not in self.results and is_float(node)}
        return {node: _narrowed(value, value[kept]) for node, value in inner.items()} | {
            self.input: _narrowed(x, torch.stack([low - margin, high + margin]))
        }


class Saturation:
    """Made before calibration. `narrow` comes after."""

    def __init__(self, module: GraphModule, observers: dict[Site, Any]) -> None:
        self._tensors: dict[RangeObserver, set[Node]] = defaultdict(set)
        for site, observer in observers.items():
            if isinstance(observer, RangeObserver) and not observer.constant:
                self._tensors[observer].add(tensor_at(site))
        watchers = {tensor: observer for observer, tensors in self._tensors.items() for tensor in tensors}
        program = Program(module)
        self._functions = [
            (function, observer)
            for tensor, observer in watchers.items()
            if (function := _Function.of(tensor, program))
        ]

    def narrow(self) -> None:
        floors = defaultdict[Node, float](lambda: -math.inf)
        ceilings = defaultdict[Node, float](lambda: math.inf)
        for function, seen in self._functions:
            for node, (low, high) in function.bounds(seen).items():
                floors[node], ceilings[node] = max(floors[node], low), min(ceilings[node], high)
        for observer, tensors in self._tensors.items():
            observer.floor = max(observer.floor, min(floors[tensor] for tensor in tensors))
            observer.ceiling = min(observer.ceiling, max(ceilings[tensor] for tensor in tensors))


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return tagged or only_moves(node.target) or is_a(node, "aten.hardswish", "aten.log_sigmoid")


def _is_number(node: Node, program: Program) -> bool:
    value = program.val(node)
    return isinstance(value, Tensor) and program.is_constant(node) and value.numel() == 1


def _narrowed(everything: Tensor, kept: Tensor) -> Bounds:
    """The range of `kept`, open on a side where nothing was left out."""
    low, high = map(float, kept.aminmax())
    return low if low > everything.min() else -math.inf, high if high < everything.max() else math.inf
