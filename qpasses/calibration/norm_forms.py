"""Norms with 16-bit insides, and the range of every tensor in them.

Over a group of n values, with `m = sum(x) / n`, `d = x - m` and `a = rsqrt(s) * sqrt(n) * weight`:

uncentered   s = sum(x * x) - sum(x) * m + n * eps       y = d * a + bias
direct       s = sum(d * d) + n * eps                    y = d * a + bias
prescaled    s = sum(u * u) + n * eps * g * g            y = u * a + bias
             where g = 1 / (max|d| + sqrt(eps)) and u = d * g

Sixteen bits hold the square of an 8-bit value, so such an input is squared as it comes, which saves
memory. They do not hold the square of a 16-bit value: where some groups are far below the input's peak,
each is first scaled to a peak of 1. Nearly all ranges follow from others by algebra, so an input quieter
than those of calibration clips nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.calibration.ranges import MARK, Fixed, Given, Mark, Observed, Range
from qpasses.calibration.sampling import Extents
from qpasses.passes.norms.builder import NormBuilder, Result
from qpasses.passes.norms.reading import Norm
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
_DIRECT_RANGE = 32.0
"""Up to this dynamic range, squares still count on an input four times as quiet."""


def wide_spec(table: Table) -> Spec | None:
    """The 16-bit activations in which a backend can run these forms, if it has any."""
    for name, scheme in table.schemes.items():
        wide = scheme.static and scheme.activation and scheme.activation.bits == 16
        if wide and all(table.runs(f"aten.{op}", name) for op in _OPS):
            return scheme.activation
    return None


def is_static(norm: Norm) -> bool:
    """Whether the groups' number and size are known. The batch may still be symbolic."""
    return norm.count is not None and isinstance(norm.groups, int | None)


def fits(build: NormBuilder) -> bool:
    norm = build.norm
    constant = all(build.program.is_constant(p) for p in (norm.weight, norm.bias) if p)
    return constant and is_static(norm) and not norm.running and not norm.returns_statistics


@dataclass(frozen=True)
class Value:
    node: Node
    range: Range


class WideForm:
    """Builds one norm that `fits`."""

    def __init__(self, build: NormBuilder, spec: Spec, narrow: bool) -> None:
        """`spec` is the backend's 16-bit encoding. `narrow` says that the norm's ends have 8 bits."""
        self.build, self.norm, self.spec, self.narrow = build, build.norm, spec, narrow
        self.x = Value(build.grouped(), Given())
        self.count = self.norm.count or 1
        self.eps = torch.as_tensor(self.norm.eps, dtype=torch.float32)

    def best(self, seen: Extents | None) -> Result:
        x = self.x
        if self.narrow:
            return self.uncentered() if self.norm.centers else self.direct(x, self.sum(self.square(x)))
        if self.norm.centers:
            x = self.op(aten.sub.Tensor, x, self.mean(self.sum(x)), to=Observed(_HEADROOM))
        if seen and seen.dynamic_range <= _DIRECT_RANGE:
            return self.direct(x, self.sum(self.square(x), Observed(_HEADROOM**2)))
        return self.prescaled(x)

    def uncentered(self) -> Result:
        x, variance = self.x, Observed(_HEADROOM**2)
        total, squares = self.sum(x), self.sum(self.square(x))
        mean = self.mean(total)
        difference = self.op(aten.sub.Tensor, squares, self.mul(total, mean, squares.range), to=variance)
        deviations = self.op(aten.relu.default, difference, to=variance)  # Rounding can pass zero.
        padded = self.add(deviations, self.constant(self.count * self.eps, variance))
        # Vela needs one op, not five, where both operands have one type and, for a sum, one scale.
        d = self.op(aten.sub.Tensor, Value(x.node, mean.range), mean, to=x.range.times(2))
        return self.finish(d, padded)

    def direct(self, d: Value, squares: Value) -> Result:
        # `squares` keeps a range of its own: Arm merges equal sums of two norms, whatever their encodings.
        variance = Observed(_HEADROOM**2)
        padded = self.op(
            aten.add.Tensor, squares, self.constant(self.count * self.eps, variance), to=variance
        )
        return self.finish(d, padded)

    def prescaled(self, d: Value) -> Result:
        root_eps, root_count = self.eps.sqrt(), math.sqrt(self.count)
        peak = self.op(aten.abs.default, d, to=d.range.times(1))
        for dim in reversed(self.build.dims(d.node)):  # The innermost is the slowest, so it comes last.
            peak = self.op(aten.amax.default, peak, [dim], True, to=peak.range)
        most_eps = float(root_eps.max())
        padded = d.range.then(lambda top: top + most_eps)
        peak = self.op(aten.add.Tensor, peak, self.constant(root_eps, padded), to=padded)
        gain = self.op(aten.reciprocal.default, peak, to=padded.then(lambda top: _SEGMENTS / top))
        unit = self.mul(d, gain, Fixed(_NEAR_ONE))
        squares = self.sum(self.square(unit))
        unit_eps = self.mul(gain, self.constant(root_eps * root_count), Fixed(_NEAR_ONE * root_count))
        return self.finish(unit, self.add(squares, self.mul(unit_eps, unit_eps, squares.range)))

    def rsqrt(self, value: Value) -> Value:
        """`r * rsqrt(value * r * r)` for a rough `r`: the second table sees about 1, and mends the first."""

        def down_to(share: float, limits: Range) -> Range:
            return limits.then(lambda peak: (peak * share) ** -0.5)

        rough = self.op(aten.rsqrt.default, value, to=down_to(1 / _SEGMENTS, value.range))
        root = self.mul(value, rough, value.range.then(lambda peak: _NEAR_ONE * peak**0.5))
        ratio = self.mul(root, rough, Fixed(_NEAR_ONE))
        mend = self.op(aten.rsqrt.default, ratio, to=Fixed((_NEAR_ONE / _SEGMENTS) ** -0.5))
        return self.mul(rough, mend, down_to(1 / _LEVELS, value.range))

    def finish(self, d: Value, squares: Value) -> Result:
        scale = self.rsqrt(squares)
        weight = self.parameter(self.norm.weight, 1.0) * math.sqrt(self.count)
        bias = self.parameter(self.norm.bias, 0.0)
        if self.norm.weight and self.norm.groups is None:  # Times `scale`, this weight would be full size.
            d, scale = self.mul(d, scale, Observed(_HEADROOM)), self.constant(weight)
        else:
            scale = self.mul(scale, self.constant(weight), scale.range.times(float(weight.abs().max())))
        if not bias.any():
            return Result(self.build.ungrouped(self.mul(d, scale, Given()).node))
        y = self.mul(d, scale, Observed(_HEADROOM))
        # A sum that also narrows is slow on Vela, so that is left to the view, if there is one.
        output = y.range if self.narrow and self.norm.groups else Given()
        y = self.op(aten.add.Tensor, y, self.constant(bias, y.range), to=output)
        return Result(self.build.ungrouped(y.node))

    def square(self, x: Value) -> Value:
        return self.mul(x, x, x.range.then(lambda peak: peak**2))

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
