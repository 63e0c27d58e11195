"""Calls into the CPU kernels."""

import torch
from torch import Tensor

from qpasses.errors import QPassesError
from qpasses.kernels import _native
from qpasses.kernels.layouts import Layout, geometry
from qpasses.kernels.parameters import Affine, per_block, per_tensor
from qpasses.kernels.tensors import empty, to_dlpack

_AS_THEY_ARE = _native.per_tensor(1.0, 0, -128, 127, 0)


def quantize(x: Tensor, affine: Affine, layout: Layout) -> Tensor:
    if affine.granularity != "tensor":
        return _pack(x, layout, per_block(affine, x.shape, x))
    scale, zero_point = per_tensor(affine)
    padding = 0 if layout.weight_dims else zero_point
    return _pack(x, layout, _native.per_tensor(1 / scale, zero_point, affine.low, affine.high, padding))


def dequantize(
    data: Tensor, shape: tuple[int, ...], affine: Affine, layout: Layout, dtype: torch.dtype
) -> Tensor:
    if affine.granularity != "tensor":
        return _unpack(data, shape, layout, dtype, per_block(affine, shape, None))
    return _unpack(
        data, shape, layout, dtype, _native.per_tensor(*per_tensor(affine), affine.low, affine.high, 0)
    )


def pack(q: Tensor, layout: Layout) -> Tensor:
    if layout.bits < 8 and q.numel():
        low, high = layout.range
        for extreme in torch.aminmax(q):
            if not low <= extreme.item() <= high:
                raise QPassesError(
                    f"Layout {layout.name!r} holds values from {low} to {high}, but q has {extreme}."
                )
    return _pack(q, layout, _AS_THEY_ARE)


def unpack(data: Tensor, shape: tuple[int, ...], layout: Layout) -> Tensor:
    return _unpack(data, shape, layout, torch.int8, _AS_THEY_ARE)


def _pack(x: Tensor, layout: Layout, parameters: _native.Parameters) -> Tensor:
    axes, nbytes = geometry(layout.name, x.shape)
    data = empty(nbytes, torch.int8)
    _native.pack(axes, to_dlpack(x), to_dlpack(data), parameters, torch.get_num_threads())
    return data


def _unpack(
    data: Tensor, shape: tuple[int, ...], layout: Layout, dtype: torch.dtype, parameters: _native.Parameters
) -> Tensor:
    axes, _ = geometry(layout.name, shape)
    x = empty(shape, dtype)
    _native.unpack(axes, to_dlpack(x), to_dlpack(data), parameters, torch.get_num_threads())
    return x
