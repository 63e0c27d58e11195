"""The kernels as `torch.ops.qpasses`, which is how they appear in exported and compiled graphs.

Each op takes its scale and zero point as numbers, or as tensors in its `.tensor` overload.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qpasses.kernels import cpu, eager
from qpasses.kernels.layouts import find_layout
from qpasses.kernels.parameters import Affine, integer_range
from qpasses.kernels.tensors import Packed, packed_bytes, readable

_library = torch.library.Library("qpasses", "DEF")
ops = torch.ops.qpasses

_OPTIONS = 'str layout="4W4C", str device="cpu", str granularity="tensor", int axis=0'
_RANGE = "int? quant_min=None, int? quant_max=None"


def _define(name: str, arguments: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    overloads = {"": "float scale, int zero_point", ".tensor": "Tensor scale, Tensor zero_point"}
    for overload, affine in overloads.items() if "{}" in arguments else [("", "")]:
        _library.define(
            f"{name}{overload}({arguments.format(affine)}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
        )
        _library.impl(name + overload, real, "CompositeExplicitAutograd")
        # Rounding has no useful gradient, so results are constants, as they are from the plain calls.
        _library.impl(name + overload, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"qpasses::{name}{overload}", fake, lib=_library)


def _quantized(
    x: Tensor,
    scale: float | Tensor,
    zero_point: int | Tensor,
    layout: str = "4W4C",
    device: str = "cpu",
    granularity: str = "tensor",
    axis: int = 0,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> tuple[Packed, Affine, str]:
    found = find_layout(layout)
    affine = Affine(scale, zero_point, granularity, axis, *integer_range(found, quant_min, quant_max))
    return eager.quantize(x, affine, found, device), affine, device


def _round_trip(x: Tensor, *args: Any) -> Any:
    packed, affine, device = _quantized(x, *args)
    return eager.dequantize(packed, affine, find_layout(packed.layout), device, x.dtype)


def _dequantize(
    data: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    scale: float | Tensor,
    zero_point: int | Tensor,
    layout: str = "4W4C",
    device: str = "cpu",
    granularity: str = "tensor",
    axis: int = 0,
) -> Any:
    found = find_layout(layout)
    affine = Affine(scale, zero_point, granularity, axis, *found.range)
    return eager.dequantize(Packed(data, tuple(shape), layout), affine, found, device, dtype)


def _fake_pack(x: Tensor, layout: str = "4W4C", *_: object) -> Tensor:
    found = find_layout(layout)
    found.check(x.shape)
    return x.new_empty(found.strides(x.shape)[1], dtype=torch.int8)


_define(
    "quantize",
    f"Tensor x, {{}}, {_OPTIONS}, {_RANGE}",
    lambda *args: _quantized(*args)[0].data,
    lambda x, _scale, _zero_point, *args: _fake_pack(x, *args),
)
_define(
    "dequantize",
    f"Tensor data, SymInt[] shape, ScalarType dtype, {{}}, {_OPTIONS}",
    _dequantize,
    lambda data, shape, dtype, *_: data.new_empty(shape, dtype=dtype),
)
_define(
    "round_trip", f"Tensor x, {{}}, {_OPTIONS}, {_RANGE}", _round_trip, lambda x, *_: x.new_empty(x.shape)
)
_define(
    "pack",
    "Tensor q, str layout",
    lambda q, layout: cpu.pack(readable(q, "q", (torch.int8,)), find_layout(layout)),
    _fake_pack,
)
_define(
    "unpack",
    "Tensor data, SymInt[] shape, str layout",
    lambda data, shape, layout: cpu.unpack(
        packed_bytes(Packed(data, shape, layout)), tuple(shape), find_layout(layout)
    ),
    lambda data, shape, _: data.new_empty(shape, dtype=torch.int8),
)
