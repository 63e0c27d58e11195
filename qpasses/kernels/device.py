"""Finding and opening Vulkan devices, and moving tensors to and from them."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files

import torch
from torch import Tensor

from qpasses.errors import QPassesError, suggest
from qpasses.kernels import _native
from qpasses.kernels.dispatches import Limits
from qpasses.kernels.tensors import empty, to_dlpack

_OTHER, _INTEGRATED, _DISCRETE, _VIRTUAL, _SOFTWARE = range(5)  # VkPhysicalDeviceType
_PREFERENCE = (_DISCRETE, _INTEGRATED, _VIRTUAL, _SOFTWARE, _OTHER)


@dataclass(eq=False)
class Device:
    name: str
    native: _native.Device
    limits: Limits
    pipelines: dict[tuple[str, tuple[int, ...]], _native.Pipeline] = field(default_factory=dict)

    def pipeline(self, shader: str, constants: tuple[int, ...]) -> _native.Pipeline:
        if (shader, constants) not in self.pipelines:
            spirv = files("qpasses.kernels").joinpath("shaders", f"{shader}.spv").read_bytes()
            self.pipelines[shader, constants] = self.native.pipeline(spirv, tuple(map(int, constants)))
        return self.pipelines[shader, constants]

    def copy_of(self, tensor: Tensor) -> _native.Memory:
        memory = self.native.buffer(tensor.nbytes)
        self.native.write(memory, to_dlpack(tensor))
        return memory

    def view_of(self, tensor: Tensor) -> _native.Memory:
        """A contiguous tensor, for a shader to read."""
        return self.native.borrow(to_dlpack(tensor)) or self.copy_of(tensor)

    def fetch(self, memory: _native.Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = empty(shape, dtype)
        self.native.read(memory, to_dlpack(tensor))
        return tensor

    def fill(self, tensor: Tensor, write: Callable[[_native.Memory], None]) -> None:
        """Has a shader write a contiguous tensor, in place if the device can."""
        borrowed = self.native.borrow(to_dlpack(tensor))
        memory = borrowed or self.native.buffer(tensor.nbytes)
        write(memory)
        if not borrowed:
            self.native.read(memory, to_dlpack(tensor))


_opened: dict[int, Device] = {}
_opening = threading.Lock()


def devices() -> dict[str, str]:
    """What `device` may be on this machine, each with a description."""
    found = {f"vulkan:{index}": name for index, (name, _) in enumerate(_native.vulkan_devices())}
    return {"cpu": _native.isas()[0], **found}


def find_device(name: object) -> Device:
    """The Vulkan device of this name. Plain 'vulkan' is the most capable one."""
    match = re.fullmatch(r"vulkan(?::(\d{1,9}))?", str(name))
    if not match:
        raise QPassesError(f"Unknown device {name!r}. {suggest(str(name), ['cpu', 'vulkan'])}")
    found = _native.vulkan_devices()
    if not found:
        raise QPassesError(
            "No Vulkan 1.1 device was found. Install your GPU's driver, or Mesa's software one (on Debian, "
            "mesa-vulkan-drivers), or pass device='cpu'."
        )
    index = (
        int(match[1]) if match[1] else min(range(len(found)), key=lambda i: _PREFERENCE.index(found[i][1]))
    )
    if index >= len(found):
        raise QPassesError(f"There is no device {name!r}. This machine has {devices()}.")
    with _opening:
        if index not in _opened or _opened[index].native.lost:
            _opened[index] = open_device(index)
        return _opened[index]


def open_device(index: int, share_memory: bool = True) -> Device:
    native = _native.open_device(index, share_memory)
    limits = Limits(
        # The shaders index in 32 bits, and divide exactly below 2**31.
        window_bytes=min(native.max_window, 2**31),
        groups=min(native.max_groups, 2**23),
        # A processor would rather follow a few long streams.
        sectors=_native.vulkan_devices()[index][1] != _SOFTWARE,
    )
    return Device(f"vulkan:{index}", native, limits)
