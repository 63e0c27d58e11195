"""The public calls. Each runs at once, or becomes one of `torch.ops.qpasses` while torch is tracing."""

from typing import overload

import torch
from torch import Tensor

from qpasses.errors import QPassesError
from qpasses.kernels import cpu, eager, vulkan
from qpasses.kernels.device import find_device
from qpasses.kernels.layouts import Layout, find_layout
from qpasses.kernels.ops import ops
from qpasses.kernels.parameters import Affine, integer_range, number
from qpasses.kernels.tensors import FLOATS, Packed, packed_bytes, readable
from qpasses.kernels.vulkan import DevicePacked, DeviceTensor


def quantize(
    x: Tensor | DeviceTensor,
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
    """Quantizes floats and packs them, with the values of torch's `quantized_decomposed` ops.

    `granularity` is "tensor", "channel" (along `axis`), "token" or "group" (whose size follows from the
    scale's shape). NaN gives the zero point. `device` is by default where `x` is.
    """
    found = find_layout(layout)
    low, high = integer_range(found, quant_min, quant_max)
    zero_point = 0 if zero_point is None else zero_point
    device = str(device) if device is not None else x.device if isinstance(x, DeviceTensor) else "cpu"
    if _traced(x):
        data = ops.quantize(x, *_alike(scale, zero_point), layout, device, granularity, axis, low, high)
        return Packed(data, x.shape, layout)
    return eager.quantize(x, Affine(scale, zero_point, granularity, axis, low, high), found, device)


@overload
def dequantize(
    packed: Packed,
    scale: float | Tensor,
    zero_point: int | Tensor | None = ...,
    device: str | None = ...,
    *,
    granularity: str = ...,
    axis: int = ...,
    dtype: torch.dtype = ...,
) -> Tensor: ...
@overload
def dequantize(
    packed: Packed,
    scale: float | Tensor,
    zero_point: int | Tensor | None = ...,
    device: str | None = ...,
    *,
    dtype: torch.dtype = ...,
    storage: str,
) -> DeviceTensor: ...
def dequantize(
    packed: Packed,
    scale: float | Tensor,
    zero_point: int | Tensor | None = None,
    device: str | None = None,
    *,
    granularity: str = "tensor",
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
    storage: str | None = None,
) -> Tensor | DeviceTensor:
    """The contiguous floats that `packed` stands for. With a `storage`, they stay on the Vulkan device.

    `device` is by default where `packed` was made.
    """
    layout = _layout_of(packed)
    if dtype not in FLOATS:
        raise QPassesError(f"dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}.")
    zero_point = 0 if zero_point is None else zero_point
    device = packed.device if device is None else str(device)
    if storage is None and not isinstance(packed, DevicePacked) and _traced(packed.data):
        affine = _alike(scale, zero_point)
        x: Tensor = ops.dequantize(
            packed.data, packed.shape, dtype, *affine, layout.name, device, granularity, axis
        )
        return x
    return eager.dequantize(
        packed, Affine(scale, zero_point, granularity, axis, *layout.range), layout, device, dtype, storage
    )


def pack(q: Tensor, layout: str = "4W4C") -> Packed:
    """Lays out an int8 tensor, with 0 as padding."""
    found = find_layout(layout)
    data = ops.pack(q, layout) if _traced(q) else cpu.pack(readable(q, "q", (torch.int8,)), found)
    return Packed(data, q.shape, layout)


def unpack(packed: Packed) -> Tensor:
    """The contiguous int8 tensor that `packed` holds."""
    layout = _layout_of(packed)
    if _traced(packed.data):
        q: Tensor = ops.unpack(packed.data, packed.shape, layout.name)
        return q
    return cpu.unpack(packed_bytes(packed), tuple(packed.shape), layout)


def upload(x: Tensor, storage: str = "width-buffer", device: str = "vulkan") -> DeviceTensor:
    """Copies floats to a Vulkan device, as a "{width,height,channels}-{buffer,texture}"."""
    if str(device) == "cpu":
        raise QPassesError("upload copies to a Vulkan device. The CPU kernels take the tensor as it is.")
    return vulkan.upload(find_device(device), readable(x, "x", FLOATS), storage)


def _layout_of(packed: Packed) -> Layout:
    if not isinstance(packed, Packed):
        raise QPassesError(f"packed must be a Packed(data, shape, layout), not {type(packed).__name__}.")
    return find_layout(packed.layout)


def _traced(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    plain = type(value) is Tensor or type(value) is torch.nn.Parameter
    return (
        torch.compiler.is_compiling()
        or not plain
        or torch.overrides.has_torch_function_unary(value)
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _alike(scale: float | Tensor, zero_point: int | Tensor) -> tuple[float, int] | tuple[Tensor, Tensor]:
    """Two numbers or two tensors, as the ops' overloads take them."""
    if not isinstance(scale, Tensor | float | torch.SymFloat):
        scale = float(number(scale, "scale"))
    if not isinstance(zero_point, Tensor | int | torch.SymInt):
        zero_point = torch.scalar_tensor(number(zero_point, "zero_point"), dtype=torch.float64)
    if isinstance(scale, Tensor):
        if not isinstance(zero_point, Tensor):
            zero_point = torch.full_like(scale, zero_point, dtype=torch.int64)
        return scale, zero_point
    if isinstance(zero_point, Tensor):
        return torch.scalar_tensor(scale, dtype=torch.float64), zero_point
    return scale, zero_point
