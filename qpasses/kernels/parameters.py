"""Checks scales and zero points, and works out the arithmetic that torch's op would do with them."""

import math
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from qpasses.errors import QPassesError, suggest
from qpasses.kernels import _native
from qpasses.kernels.layouts import Layout
from qpasses.kernels.tensors import readable, to_dlpack

GRANULARITIES = ("tensor", "channel", "token", "group")
SCALE_TYPES = {
    torch.float16: _native.Type.FLOAT16,
    torch.bfloat16: _native.Type.BFLOAT16,
    torch.float32: _native.Type.FLOAT32,
    torch.float64: _native.Type.FLOAT64,
}
ZERO_POINT_TYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, *SCALE_TYPES)


class Affine(NamedTuple):
    """The map between floats and integers, as the caller gave it."""

    scale: float | Tensor
    zero_point: int | Tensor
    granularity: str
    axis: int
    low: int
    high: int


def integer_range(layout: Layout, quant_min: int | None, quant_max: int | None) -> tuple[int, int]:
    least, most = layout.range
    low = least if quant_min is None else quant_min
    high = most if quant_max is None else quant_max
    if not (isinstance(low, int) and isinstance(high, int) and least <= low < high <= most):
        raise QPassesError(
            f"quant_min and quant_max must be increasing integers from {least} to {most} in layout "
            f"{layout.name!r}, not {low!r} and {high!r}."
        )
    return low, high


def per_tensor(affine: Affine) -> tuple[float, int]:
    """The one scale and zero point."""
    scale, zero_point = number(affine.scale, "scale"), number(affine.zero_point, "zero_point")
    _check_scale(scale)
    _check_zero_point(zero_point, affine)
    return float(scale), int(zero_point)


def per_block(affine: Affine, shape: Sequence[int], source: Tensor | None) -> _native.Parameters:
    """Parameters to quantize `source`, or to dequantize if that is None."""
    blocks = _block_counts(affine, shape)
    scale = _shaped(affine.scale, "scale", blocks, tuple(SCALE_TYPES))
    if isinstance(affine.zero_point, Tensor):
        zero_point = _shaped(affine.zero_point, "zero_point", blocks, ZERO_POINT_TYPES)
    else:
        zero_point = torch.full(
            blocks, per_tensor(affine._replace(scale=1.0))[1], dtype=torch.int8, device=scale.device
        )
    zero_bytes = zero_point.to(torch.int8)
    if scale.numel():
        for extreme in torch.aminmax(scale):
            _check_scale(extreme.item())
        for extreme in torch.aminmax(zero_point):
            _check_zero_point(extreme.item(), affine)
        if zero_point.is_floating_point() and not torch.equal(zero_bytes.to(zero_point.dtype), zero_point):
            _check_zero_point(zero_point[zero_bytes != zero_point][0].item(), affine)

    shift = _native.Shift.AFTER_ROUNDING
    if source is None:
        product = torch.promote_types(zero_point.dtype, scale.dtype)
    elif affine.granularity == "channel":
        product = torch.promote_types(torch.float32, scale.dtype)
    else:
        product = torch.promote_types(source.dtype, scale.dtype)
        # A sum in a wider type than the product is exact wherever that could matter.
        widened = torch.promote_types(product, zero_point.dtype) != product
        shift = _native.Shift.EXACTLY if widened else _native.Shift.BEFORE_ROUNDING
    multiplier = scale if source is None else scale.reciprocal()
    multiplier = multiplier.to(torch.promote_types(product, torch.float32))
    if source is not None and not source.is_contiguous():
        multiplier, zero_bytes = _in_order_of(source, multiplier), _in_order_of(source, zero_bytes)
    return _native.per_block(
        to_dlpack(multiplier), to_dlpack(zero_bytes), affine.low, affine.high, SCALE_TYPES[product], shift
    )


def _block_counts(affine: Affine, shape: Sequence[int]) -> list[int]:
    """How many scales lie along each dimension."""
    granularity, axis, rank = affine.granularity, affine.axis, len(shape)
    if granularity not in GRANULARITIES:
        raise QPassesError(f"Unknown granularity {granularity!r}. {suggest(str(granularity), GRANULARITIES)}")
    if not isinstance(affine.scale, Tensor):
        raise QPassesError(f"granularity={granularity!r} takes a tensor as its scale, not {affine.scale!r}.")
    if rank == 0:
        raise QPassesError(f"A tensor of rank 0 has no {granularity}s. Use granularity='tensor'.")
    if granularity == "channel":
        if not (isinstance(axis, int) and -rank <= axis < rank):
            raise QPassesError(
                f"axis must be from {-rank} to {rank - 1} for shape {list(shape)}, not {axis!r}."
            )
        return [size if dim == axis % rank else 1 for dim, size in enumerate(shape)]
    *rows, length = shape
    if granularity == "token" or math.prod(rows) == 0:
        return [*rows, 1]
    groups, spare = divmod(affine.scale.numel(), math.prod(rows))
    if spare or (length % groups if groups else length):
        raise QPassesError(
            f"A scale of shape {list(affine.scale.shape)} does not split the rows of shape {list(shape)} "
            f"into equal groups. Give it the shape {[*rows, 'groups']}, where groups divides {length}."
        )
    return [*rows, groups]


def _shaped(value: object, name: str, blocks: list[int], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    tensor = readable(value, name, dtypes).detach()
    sizes = [size for size in tensor.shape if size != 1]
    # Flat will do, but any other shape of the right size is most likely transposed.
    if tensor.numel() != math.prod(blocks) or (len(sizes) > 1 and sizes != [n for n in blocks if n != 1]):
        raise QPassesError(f"{name} has shape {list(tensor.shape)}, but this granularity needs {blocks}.")
    return tensor.contiguous().view(blocks)


def _in_order_of(source: Tensor, values: Tensor) -> Tensor:
    """`values`, laid out so that the kernel's walk through `source` meets them one after another."""
    order = sorted(range(source.dim()), key=source.stride, reverse=True)
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)


def number(value: object, name: str) -> float:
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise QPassesError(
                f"{name} has {value.numel()} values, but granularity='tensor' takes one. Pass "
                "granularity='channel', 'token' or 'group'."
            )
        return readable(value, name, ZERO_POINT_TYPES).item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise QPassesError(f"{name} must be a number or a tensor, not {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def _check_scale(scale: float) -> None:
    if not 0 < scale <= sys.float_info.max:
        raise QPassesError(f"scale must be positive and finite, not {scale}.")


def _check_zero_point(zero_point: float, affine: Affine) -> None:
    if not affine.low <= zero_point <= affine.high or zero_point % 1:
        raise QPassesError(
            f"zero_point must be an integer from {affine.low} to {affine.high}, not {zero_point}."
        )
