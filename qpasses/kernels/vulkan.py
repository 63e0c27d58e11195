"""Quantizing and dequantizing on a Vulkan device, and the values that stay there between calls."""

import math
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qpasses.errors import QPassesError, suggest
from qpasses.kernels import _native
from qpasses.kernels.device import Device
from qpasses.kernels.dispatches import Floats, buffer_order, plan, texture_extent
from qpasses.kernels.layouts import LAYOUTS, C, H, Layout, W, at_least_4d, geometry
from qpasses.kernels.parameters import Affine, per_tensor
from qpasses.kernels.tensors import Packed, empty, packed_bytes, to_dlpack


class Storage(NamedTuple):
    packed_axis: int
    texture: bool


STORAGES = {
    f"{name}-{kind}": Storage(axis, kind == "texture")
    for kind in ("buffer", "texture")
    for name, axis in (("width", W), ("height", H), ("channels", C))
}
ACTIVATION_LAYOUTS = [name for name, layout in LAYOUTS.items() if layout.word and not layout.weight_dims]


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """Floats on a Vulkan device, in a buffer or a 3D texture."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    storage: str
    _device: Device = field(repr=False)
    _memory: _native.Memory = field(repr=False)

    @property
    def device(self) -> str:
        return self._device.name

    def cpu(self) -> Tensor:
        """A contiguous copy on the host."""
        axis, texture = STORAGES[self.storage]
        sizes = _fold(self.shape)
        if 0 in sizes:
            return empty(self.shape, self.dtype)
        if texture:
            tiles = [-(-size // 4) if a == axis else size for a, size in enumerate(sizes, -4)]
            texels = self._device.fetch(self._memory, (*tiles, 4), self.dtype)
            x = texels.movedim(-1, axis).flatten(axis - 1, axis).narrow(axis, 0, sizes[axis])
        else:
            stored = tuple(sizes[a] for a in buffer_order(axis))
            x = self._device.fetch(self._memory, stored, self.dtype).movedim(-1, axis)
        return x.contiguous().view(self.shape)


class DevicePacked(Packed):
    """Bytes that a shader wrote. They stay on its device until reading `data` moves them to the host."""

    home: Device | None = None
    memory: _native.Memory | None = None

    @classmethod
    def of(
        cls, device: Device, memory: _native.Memory, shape: tuple[int, ...], layout: str
    ) -> "DevicePacked":
        packed = cls.__new__(cls)
        vars(packed).update(shape=shape, layout=layout, home=device, memory=memory)
        return packed

    @property
    def device(self) -> str:
        return self.home.name if self.home else "cpu"

    @cached_property
    def data(self) -> Tensor:
        if self.home and (memory := self.memory):
            fetched = self.home.fetch(memory, (geometry(self.layout, self.shape)[1],), torch.int8)
            vars(self).setdefault("data", fetched)
            self.memory = None  # the caller may now change the bytes, so the device's are stale
        return vars(self)["data"]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[type[Packed], tuple[object, ...]]:
        return Packed, (self.data, self.shape, self.layout)


def upload(device: Device, x: Tensor, storage: str) -> DeviceTensor:
    result = _allocate(device, x.shape, x.dtype, storage)
    axis, texture = STORAGES[storage]
    if x.numel():
        x = x.detach().reshape(_fold(x.shape))
        if texture:
            x = pad(x, [0, 0] * (W - axis) + [0, -x.shape[axis] % 4]).unflatten(axis, (-1, 4))
        device.native.write(result._memory, to_dlpack(x.movedim(axis, -1).contiguous()))
    return result


def quantize(device: Device, x: Tensor | DeviceTensor, affine: Affine, layout: Layout) -> Packed:
    scale, zero_point = _check(affine, layout, x.dtype)
    words = device.native.buffer(geometry(layout.name, x.shape)[1])
    if isinstance(x, DeviceTensor) and x._device is device:
        floats = x
    else:
        x = x.cpu()
        host = x.detach().reshape(_fold(x.shape))
        # Channels-last memory is already a channels-packed buffer.
        storage = next(
            (name for name, (axis, _) in STORAGES.items() if host.movedim(axis, -1).is_contiguous()),
            "width-buffer",
        )
        host = host.movedim(STORAGES[storage].packed_axis, -1).contiguous()
        floats = DeviceTensor(x.shape, x.dtype, storage, device, device.view_of(host))
    run("quantize", floats, words, layout, 1 / scale, zero_point, affine.low, affine.high)
    return DevicePacked.of(device, words, x.shape, layout.name)


def dequantize(
    device: Device, packed: Packed, affine: Affine, layout: Layout, dtype: torch.dtype, storage: str | None
) -> Tensor | DeviceTensor:
    scale, zero_point = _check(affine, layout, dtype)
    words = packed.memory if isinstance(packed, DevicePacked) and packed.home is device else None
    if words is None:
        words = device.view_of(packed_bytes(packed))
    shape = tuple(packed.shape)

    def write(floats: DeviceTensor) -> None:
        run("dequantize", floats, words, layout, scale, zero_point, affine.low, affine.high)

    if storage is not None:
        write(floats := _allocate(device, shape, dtype, storage))
        return floats
    x = empty(shape, dtype)
    device.fill(x, lambda memory: write(DeviceTensor(shape, dtype, "width-buffer", device, memory)))
    return x


def run(
    shader: str, x: DeviceTensor, words: _native.Memory, layout: Layout, *arithmetic: float, times: int = 1
) -> None:
    """Runs a shader between floats and words. Benchmarks repeat it `times` times in one submission."""
    if 0 in x.shape:
        return
    device, (axis, texture) = x._device, STORAGES[x.storage]
    floats = Floats(_fold(x.shape), axis, x.dtype.itemsize, texture, x._memory.offset)
    constants, dispatches = plan(layout.name, floats, words.offset, device.limits)
    variant = f"rgba{8 * floats.itemsize}f" if texture else "buffer"
    pipeline = device.pipeline(f"{shader}_{variant}", constants)
    tail = struct.pack("f3i", *arithmetic)
    for float_windows, word_windows, push_constants, groups in dispatches:
        device.native.run(
            pipeline, x._memory, float_windows, words, word_windows, push_constants + tail, groups, times
        )


def _fold(shape: tuple[int, ...]) -> tuple[int, ...]:
    *batch, c, h, w = at_least_4d(shape)
    return math.prod(batch), c, h, w


def _allocate(device: Device, shape: tuple[int, ...], dtype: torch.dtype, storage: str) -> DeviceTensor:
    _check_dtype(dtype)
    if not isinstance(storage, str) or storage not in STORAGES:
        raise QPassesError(f"Unknown storage {storage!r}. {suggest(str(storage), STORAGES)}")
    axis, texture = STORAGES[storage]
    if texture and len(shape) > 4:
        raise QPassesError(f"A texture holds ranks up to 4, not shape {list(shape)}. Use a buffer.")
    if not texture or 0 in shape:
        memory = device.native.buffer(geometry("plain", shape)[1] * dtype.itemsize)
    elif max(extent := texture_extent(_fold(shape), axis)) <= device.native.max_extent:
        memory = device.native.image(extent, dtype == torch.float16)
    else:
        raise QPassesError(
            f"Shape {list(shape)} needs a {storage} of {list(extent)} texels, and {device.name} allows "
            f"{device.native.max_extent} each way. Use a buffer."
        )
    return DeviceTensor(shape, dtype, storage, device, memory)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float16):
        raise QPassesError(
            f"The shaders take torch.float32 or torch.float16, not {dtype}. Pass device='cpu'."
        )


def _check(affine: Affine, layout: Layout, dtype: torch.dtype) -> tuple[float, int]:
    _check_dtype(dtype)
    if layout.name not in ACTIVATION_LAYOUTS:
        raise QPassesError(
            f"The shaders have layouts {ACTIVATION_LAYOUTS}, not {layout.name!r}. Pass device='cpu'."
        )
    if affine.granularity != "tensor":
        raise QPassesError(
            f"The shaders have granularity 'tensor', not {affine.granularity!r}. Pass device='cpu'."
        )
    scale, zero_point = per_tensor(affine)
    if not 2.0**-120 <= scale <= 2.0**120:
        raise QPassesError(
            f"scale {scale} is outside 2**-120 to 2**120, so a device that flushes subnormal floats "
            "could give other values than torch. Pass device='cpu'."
        )
    return scale, zero_point
