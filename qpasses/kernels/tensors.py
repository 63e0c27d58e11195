"""Checks on the tensors that the kernels take, and the packed bytes that they give."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qpasses.errors import QPassesError
from qpasses.kernels.layouts import geometry

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Far cheaper for each call than the __dlpack__ protocol.
to_dlpack = torch.to_dlpack  # type: ignore[attr-defined]
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Packed:
    """The integers of a tensor of `shape`, in `layout`. `data` is their bytes, as a flat int8 tensor."""

    data: Tensor = field(repr=False)
    shape: tuple[int, ...]
    layout: str

    @property
    def device(self) -> str:
        """Where `dequantize` runs unless it is told otherwise."""
        return "cpu"


def packed_bytes(packed: Packed) -> Tensor:
    """`packed.data`, checked against its layout and shape."""
    data = readable(packed.data, "packed.data", (torch.int8, torch.uint8))
    shape = packed.shape
    if not isinstance(shape, tuple | list) or not all(type(size) is int and size >= 0 for size in shape):
        raise QPassesError(f"packed.shape must be a tuple of sizes, not {shape!r}.")
    _, nbytes = geometry(packed.layout, tuple(shape))
    if data.shape != (nbytes,):
        raise QPassesError(
            f"Shape {list(shape)} takes a flat tensor of {nbytes} bytes in layout {packed.layout!r}, but "
            f"packed.data has shape {list(data.shape)}."
        )
    return data.contiguous()


def readable(value: object, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """`value`, if it is a tensor whose elements native code can reach through its strides."""
    if not isinstance(value, Tensor):
        raise QPassesError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.dtype not in dtypes:
        raise QPassesError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}.")
    if not value.is_cpu:
        raise QPassesError(f"{name} is on device '{value.device}'. Move it to the CPU.")
    try:
        dense = not value.is_nested and (not value.numel() or _is_backed(value))
    except RuntimeError:
        dense = False
    if not dense:
        raise QPassesError(f"{name} has no dense memory of its own. Pass an ordinary strided tensor.")
    return value.resolve_neg() if value.is_neg() else value


def _is_backed(x: Tensor) -> bool:
    """False if the storage is absent, or was freed or shrunk behind the tensor, as sharding does."""
    storage = x.untyped_storage()
    span = (
        x.numel()
        if x.is_contiguous()
        else 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    )
    return storage.data_ptr() != 0 and (x.storage_offset() + span) * x.itemsize <= storage.nbytes()


def empty(shape: tuple[int, ...] | int, dtype: torch.dtype) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    except RuntimeError as error:
        raise QPassesError(f"There is no memory for a {dtype} result of size {shape}.") from error
