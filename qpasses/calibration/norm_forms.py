"""Norms with 16-bit insides, and the range of every tensor in them. Sums are over a group's n values.

8-bit input    m = sum(x) / n
               a = rsqrt(sum(x * x) - sum(x) * m + n * eps) * sqrt(n) * weight
               y = x * a + (bias - m * a)

16-bit input   d = x - m,   g = 1 / (max|d| + sqrt(eps)),   u = d * g
               a = rsqrt(sum(u * u) + n * eps * g * g) * sqrt(n) * weight
               y = u * a + bias

Sixteen bits hold the square of an 8-bit value, so the first form can skip centering, and needs only three
full-size ops. They do not hold the square of a 16-bit value, so the second first scales each group to a
peak of 1. Nearly all ranges follow from the input's by algebra, so a quiet input clips nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.calibration.ranges import MARK, Fixed, Given, Mark, Observed, Range
from qpasses.passes.norms.builder import NormBuilder, Result
from qpasses.tables import Spec, Table

aten = torch.ops.aten

_OPS = ("view", "sum", "add", "sub", "mul", "relu", "abs", "amax", "reciprocal", "rsqrt")

_LEVELS = 2**15
_SEGMENTS = 256
"""A 16-bit table interpolates between this many positive inputs, so it is far off below the first."""
_LONGEST_SUM = 2**16
"""How many 16-bit values an int32 accumulator holds."""
_NEAR_ONE = 1.25
"""The peak of what would be at most 1, but for a table's error."""
_HEADROOM = 2.0
"""How much louder than in calibration a tensor may be."""
_MEAN_HEADROOM = 8.0
"""The same for `m * a`, which grows as a signal fades under a steady offset."""


def wide_spec(table: Table) -> Spec | None:
    """The 16-bit activations in which a backend can run these forms, if it has any."""
    for name, scheme in table.schemes.items():
        wide = scheme.static and scheme.activation and scheme.activation.bits == 16
        if wide and all(table.runs(f"aten.{op}", name) for op in _OPS):
            return scheme.activation
    return None


def fits(build: NormBuilder) -> bool:
    norm = build.norm
    constant = all(build.program.is_constant(p) for p in (norm.weight, norm.bias) if p)
    static = norm.count is not None and isinstance(norm.groups, int | None)
    return constant and static and not norm.running and not norm.returns_statistics


@dataclass(frozen=True)
class Value:
    node: Node
    range: Range


class WideForm:
    """Builds one norm that `fits`."""

    def __init__(self, build: NormBuilder, spec: Spec) -> None:
        self.build, self.norm, self.spec = build, build.norm, spec
        self.x = Value(build.grouped(), Given())
        self.count = self.norm.count or 1
        self.eps = torch.as_tensor(self.norm.eps, dtype=torch.float32)

    def for_8_bits(self) -> Result:
        x, variance = self.x, Observed(_HEADROOM**2)
        square = self.mul(x, x, x.range.then(lambda peak: peak**2))
        if self.norm.centers:
            total, squares = self.sum(x), self.sum(square)
            mean = self.mean(total)
            difference = self.op(aten.sub.Tensor, squares, self.mul(total, mean, squares.range), to=variance)
            deviations = self.op(aten.relu.default, difference, to=variance)  # Rounding can pass zero.
        else:
            mean, deviations = None, self.sum(square, variance)
        padded = self.add(deviations, self.constant(self.count * self.eps, variance))
        return self.scale_and_shift(x, mean, self.rsqrt(padded))

    def for_16_bits(self) -> Result:
        x, root_eps, root_count = self.x, self.eps.sqrt(), math.sqrt(self.count)
        most_eps = float(root_eps.max())
        centered = x.range.then(lambda peak: peak * (2 if self.norm.centers else 1) + most_eps)
        if self.norm.centers:
            x = self.op(aten.sub.Tensor, x, self.mean(self.sum(x)), to=centered)
        peak = self.op(aten.abs.default, x, to=centered)
        for dim in self.build.dims(x.node):
            peak = self.op(aten.amax.default, peak, [dim], True, to=centered)
        peak = self.add(peak, self.constant(root_eps, centered))
        gain = self.op(aten.reciprocal.default, peak, to=centered.then(lambda top: _SEGMENTS / top))
        unit = self.mul(x, gain, Fixed(_NEAR_ONE))
        squares = self.sum(self.mul(unit, unit, Fixed(_NEAR_ONE**2)))
        unit_eps = self.mul(gain, self.constant(root_eps * root_count), Fixed(_NEAR_ONE * root_count))
        padded = self.add(squares, self.mul(unit_eps, unit_eps, squares.range))
        return self.scale_and_shift(unit, None, self.rsqrt(padded))

    def rsqrt(self, value: Value) -> Value:
        """`r * rsqrt(value * r * r)` for a rough `r`: the second table sees about 1, and mends the first."""

        def down_to(share: float, limits: Range) -> Range:
            return limits.then(lambda peak: (peak * share) ** -0.5)

        rough = self.op(aten.rsqrt.default, value, to=down_to(1 / _SEGMENTS, value.range))
        root = self.mul(value, rough, value.range.then(lambda peak: _NEAR_ONE * peak**0.5))
        ratio = self.mul(root, rough, Fixed(_NEAR_ONE))
        mend = self.op(aten.rsqrt.default, ratio, to=Fixed((_NEAR_ONE / _SEGMENTS) ** -0.5))
        return self.mul(rough, mend, down_to(1 / _LEVELS, value.range))

    def scale_and_shift(self, x: Value, mean: Value | None, scale: Value) -> Result:
        """`(x - mean) * scale * weight + bias`, with all that can be done on small tensors done there."""
        weight = self.parameter(self.norm.weight, 1.0) * math.sqrt(self.count)
        if self.norm.weight and self.norm.groups is None:  # Times `scale`, this weight would be full size.
            x = self.mul(x, scale, Observed(_MEAN_HEADROOM if mean else _HEADROOM))
            if mean:
                x = self.op(aten.sub.Tensor, x, self.mul(mean, scale, x.range), to=x.range)
            mean, scale = None, self.constant(weight)
        else:
            scale = self.mul(scale, self.constant(weight), scale.range.times(float(weight.abs().max())))
        if not mean and not self.norm.bias:
            return Result(self.build.ungrouped(self.mul(x, scale, Given()).node))
        x = self.mul(x, scale, Observed(_MEAN_HEADROOM if mean else _HEADROOM))
        shift = self.constant(self.parameter(self.norm.bias, 0.0), x.range)
        if mean:
            shift = self.op(aten.sub.Tensor, shift, self.mul(mean, scale, x.range), to=x.range)
        return Result(self.build.ungrouped(self.op(aten.add.Tensor, x, shift, to=Given()).node))

    def mean(self, total: Value) -> Value:
        return self.mul(total, self.constant(torch.tensor(1 / self.count)), self.x.range.times(1))

    def sum(self, x: Value, to: Range | None = None) -> Value:
        """In steps, and from coarser terms, where one step could overflow."""
        shape, dims = self.build.program.val(x.node).shape, self.build.dims(x.node)
        steps = [dims] if self.count <= _LONGEST_SUM else [[dim] for dim in dims]
        for step in steps:
            terms, limits = math.prod(shape[dim] for dim in step), x.range
            if terms > _LONGEST_SUM:
                x = self.mul(x, self.constant(torch.ones(())), limits.times(terms / _LONGEST_SUM))
            total = to if to and step is steps[-1] else limits.times(terms)
            x = self.op(aten.sum.dim_IntList, x, step, True, to=total)
        return x

    def parameter(self, node: Node | None, default: float) -> Tensor:
        if node is None:
            return torch.tensor(default)
        value: Tensor = self.build.program.constant(node).detach().clone()
        return value.reshape(int(self.norm.groups), -1, 1) if self.norm.groups else value

    def constant(self, tensor: Tensor, limits: Range | None = None) -> Value:
        """At the rank of what it meets, which spares the backend a reshape."""
        missing = self.build.program.val(self.x.node).dim() - tensor.dim()
        tensor = tensor.reshape([1] * missing + [*tensor.shape]).float()
        return Value(self.build.constant(tensor), limits or Fixed(float(tensor.abs().max())))

    def mul(self, left: Value, right: Value, to: Range) -> Value:
        return self.op(aten.mul.Tensor, left, right, to=to)

    def add(self, left: Value, right: Value) -> Value:
        return self.op(aten.add.Tensor, left, right, to=left.range)

    def op(self, op: Any, *args: Any, to: Range) -> Value:
        node = self.build(op, *(arg.node if isinstance(arg, Value) else arg for arg in args))
        node.meta[MARK] = Mark(self.spec, tuple(arg.range for arg in args if isinstance(arg, Value)), to)
        return Value(node, to)
