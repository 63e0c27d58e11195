"""Two ways to compute a norm, equal in exact arithmetic. With `d = x - mean(x)`:

plain     r = rsqrt(mean(d * d) + eps)

guarded   g = 1 / (mean(|d|) + sqrt(eps))
          r = g * rsqrt(mean((d * g) ** 2) + eps * g * g)

and the output is `d * r * weight + bias`. The plain form is for graphs that stay in float. The guarded
form is for a quantizer that knows nothing of norms. Any `g` gives the same `r`, so its rounding cancels,
while the squares and the input of `rsqrt` stay near 1 however loud or quiet a group is.
"""

import math

import torch
from torch.fx import Node

from qpasses.errors import QPassesError
from qpasses.ir import qdq_row
from qpasses.passes.norms.builder import NormBuilder, Result
from qpasses.passes.norms.reading import Norm
from qpasses.tables import Table

aten = torch.ops.aten

# An observer gives a tensor the range that it saw, so the reciprocal deviation would clip on any input
# quieter than those of calibration. The guarded form therefore carries each statistic in two lanes: the
# true one, and one as if the statistic were smaller by these factors, which only widens the range.
_QUIETER_DEVIATION = 1 / 3
_QUIETER_VARIANCE = 1 / 2
# Arm's 16-bit observers give no scale below 2 ** -12. That would round a constant such as 1 / 5000 away,
# and leave a deviation of 0.02 in the first, useless segment of the reciprocal's table.
_LONGEST_SHIFT = 12
_LIFT = 8.0

_PLAIN_OPS = ("aten.sub", "aten.mul", "aten.add", "aten.rsqrt", "aten.view")
_GUARDED_OPS = ("aten.abs", "aten.reciprocal", "aten.slice")


def require_ops(norm: Norm, table: Table) -> None:
    """Refuses a norm that no form can express for a backend."""
    reduction = "aten.sum" if norm.count and table.runs("aten.sum") else "aten.mean"
    if missing := [op for op in (*_PLAIN_OPS, reduction) if not table.runs(op)]:
        raise QPassesError(
            f"Cannot decompose {norm.node.name!r}: table {table.name!r} lacks {', '.join(missing)}. "
            f'List them there, or set `keep = true` under [ops."aten.{norm.kind}"] to leave the norm whole.'
        )


def may_be_quantized(build: NormBuilder) -> bool:
    """Whether `prepare_pt2e` could still come. It takes float32 ATen graphs."""
    norm = build.norm
    return norm.dtype == torch.float32 and not build.program.is_edge and not qdq_row(norm.input.target)


def without_statistics(build: NormBuilder) -> Result:
    """The best form that needs no calibration data."""
    if build.norm.running:
        return _stored(build, *build.norm.running)
    if may_be_quantized(build) and all(map(build.table.runs, _GUARDED_OPS)):
        return _guarded(build)
    return plain(build)


def plain(build: NormBuilder) -> Result:
    def mean_of(x: Node) -> Node:
        if build.table.runs("aten.mean"):
            return build(aten.mean.dim, x, build.dims(x), True)
        return _mean(build, x)

    x = build.grouped()
    mean = mean_of(x) if build.norm.centers else None
    d = build.sub(x, mean) if mean else x
    rstd = build(aten.rsqrt.default, build.add(mean_of(build.mul(d, d)), build.norm.eps))
    return Result(build.affine(build.ungrouped(build.mul(d, rstd))), mean, rstd)


def _guarded(build: NormBuilder) -> Result:
    def true_lane(lanes: Node) -> Node:
        return build(aten.slice.Tensor, lanes, -1, 0, 1)

    x = build.grouped()
    mean = _mean(build, x) if build.norm.centers else None
    d = build.sub(x, mean) if mean else x
    root_eps = build.norm.eps**0.5
    spread = _mean(build, build(aten.abs.default, d), (_LIFT, _LIFT * _QUIETER_DEVIATION))
    gain = build.mul(build(aten.reciprocal.default, build.add(spread, _LIFT * root_eps)), _LIFT)
    unit, unit_eps = build.mul(d, true_lane(gain)), build.mul(gain, root_eps)
    variance = _mean(build, build.mul(unit, unit), (1, _QUIETER_VARIANCE))
    variance = build.add(variance, build.mul(unit_eps, unit_eps))
    rstd = true_lane(build.mul(gain, build(aten.rsqrt.default, variance)))
    return Result(_affine_in_one_step(build, build.ungrouped(build.mul(d, rstd))), mean, rstd)


def _stored(build: NormBuilder, mean: Node, variance: Node) -> Result:
    """With stored statistics, all but one product and one sum is constant."""
    norm = build.norm
    scale = build(aten.rsqrt.default, build.add(build.per_channel(variance), norm.eps))
    if norm.weight:
        scale = build.mul(scale, build.per_channel(norm.weight))
    offset = build.mul(build.per_channel(mean), scale)
    if norm.bias:
        offset = build.sub(offset, build.per_channel(norm.bias))
    return Result(build.sub(build.mul(build.cast(norm.input, norm.compute_dtype), scale), offset))


def _mean(build: NormBuilder, x: Node, lanes: tuple[float, ...] = ()) -> Node:
    """A sum times constants where that can be: Arm's own rewrite of `mean` fails on a dynamic batch."""
    count, factor = build.norm.count, 1.0
    if count and build.table.runs("aten.sum"):
        shift = 2.0 ** -min(int(math.log2(count)), _LONGEST_SHIFT)
        factor = 1 / (count * shift)
        x = build.mul(build(aten.sum.dim_IntList, x, build.dims(x), True), shift)
    else:
        x = build(aten.mean.dim, x, build.dims(x), True)
    if lanes:
        return build.mul(x, torch.tensor([factor * lane for lane in lanes], dtype=torch.float32))
    return x if factor == 1 else build.mul(x, factor)


def _affine_in_one_step(build: NormBuilder, x: Node) -> Node:
    """A depthwise convolution rounds once, and its per-channel scales hold the weight exactly."""
    norm, program = build.norm, build.program
    conv = {3: aten.conv1d.default, 4: aten.conv2d.default}.get(len(norm.shape))
    parameters = [parameter for parameter in (norm.weight, norm.bias) if parameter]
    if not (conv and norm.groups and norm.weight and build.table.runs(conv)):
        return build.affine(x)
    if not all(program.is_constant(p) and program.val(p).dtype == norm.dtype for p in parameters):
        return build.affine(x)
    channels, ones = program.val(norm.weight).shape[0], [1] * (len(norm.shape) - 2)
    kernel = build.view(norm.weight, [channels, 1, *ones])
    return build(conv, x, kernel, norm.bias, ones, [0] * len(ones), ones, channels)
