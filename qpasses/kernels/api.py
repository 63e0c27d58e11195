"""The public calls."""

import torch
from torch import Tensor

from qpasses.kernels import cpu
from qpasses.kernels.layouts import find_layout
from qpasses.kernels.parameters import Affine, integer_range
from qpasses.kernels.tensors import FLOATS, Packed, packed_bytes, readable


def quantize(
    x: Tensor,
    scale: float | Tensor,
    zero_point: int | Tensor | None = None,
    layout: str = "4W4C",
    device: str | None = None,
    *,
    granularity: str = "tensor",
    axis: int = 0,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Packed:
    found = find_layout(layout)
    affine = Affine(scale, zero_point, granularity, axis, *integer_range(found, quant_min, quant_max))
    x = readable(x, "x", FLOATS)
    return Packed(cpu.quantize(x, affine, found), x.shape, layout)


def dequantize(
    packed: Packed,
    scale: float | Tensor,
    zero_point: int | Tensor | None = None,
    device: str | None = None,
    *,
    granularity: str = "tensor",
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    layout, shape = packed.describe()
    affine = Affine(scale, zero_point, granularity, axis, *layout.range)
    return cpu.dequantize(packed_bytes(packed, layout, shape), shape, affine, layout, dtype)


def pack(q: Tensor, layout: str = "4W4C") -> Packed:
    q = readable(q, "q", (torch.int8,))
    return Packed(cpu.pack(q, find_layout(layout)), q.shape, layout)


def unpack(packed: Packed) -> Tensor:
    layout, shape = packed.describe()
    return cpu.unpack(packed_bytes(packed, layout, shape), shape, layout)
