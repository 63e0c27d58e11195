"""Checks a call on real tensors, and sends it to the CPU or a Vulkan device."""

import torch
from torch import Tensor

from qpasses.errors import QPassesError
from qpasses.kernels import cpu, vulkan
from qpasses.kernels.device import find_device
from qpasses.kernels.layouts import Layout
from qpasses.kernels.parameters import Affine
from qpasses.kernels.tensors import FLOATS, Packed, packed_bytes, readable
from qpasses.kernels.vulkan import DeviceTensor


def quantize(x: Tensor | DeviceTensor, affine: Affine, layout: Layout, device: str) -> Packed:
    if not isinstance(x, DeviceTensor):
        x = readable(x, "x", FLOATS)
    if device != "cpu":
        return vulkan.quantize(find_device(device), x, affine, layout)
    host = x.cpu() if isinstance(x, DeviceTensor) else x
    return Packed(cpu.quantize(host, affine, layout), x.shape, layout.name)


def dequantize(
    packed: Packed,
    affine: Affine,
    layout: Layout,
    device: str,
    dtype: torch.dtype,
    storage: str | None = None,
) -> Tensor | DeviceTensor:
    if device != "cpu":
        return vulkan.dequantize(find_device(device), packed, affine, layout, dtype, storage)
    if storage is not None:
        raise QPassesError(f"storage={storage!r} leaves the result on a Vulkan device. Pass device='vulkan'.")
    return cpu.dequantize(packed_bytes(packed), tuple(packed.shape), affine, layout, dtype)
