"""How integers stand for real numbers: `x = (q - zero_point) * scale`, block by block."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from qpasses.errors import QPassesError

Block = tuple[int | None, ...]


@cache
def dtype_range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and the greatest value of a storage dtype."""
    if dtype.is_floating_point:
        return int(torch.finfo(dtype).min), int(torch.finfo(dtype).max)
    # torch.iinfo knows nothing of the sub-byte dtypes.
    sign, _, bits = str(dtype).removeprefix("torch.").partition("int")
    if sign not in ("", "u") or not bits.isdigit():
        raise QPassesError(f"{dtype} cannot store quantized values. Use an integer or a float8 dtype.")
    least = 0 if sign else -(1 << int(bits) - 1)
    return least, least + (1 << int(bits)) - 1


@dataclass(frozen=True, eq=False)
class Encoding:
    """A validated, canonical encoding. Two that mean the same are equal.

    `block` gives, for each dimension, how many elements share a scale; None is all of them. `scale` then
    has one element per block and the tensor's rank, as does `zero_point` unless it is the same everywhere.
    With a single block, `block` is `()` and both are Python numbers.
    """

    dtype: torch.dtype
    quant_min: int
    quant_max: int
    scale: float | Tensor
    zero_point: float | Tensor = 0
    block: Block = ()
    float_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        least, greatest = dtype_range(self.dtype)
        if not least <= self.quant_min < self.quant_max <= greatest:
            raise QPassesError(
                f"The range [{self.quant_min}, {self.quant_max}] is empty or exceeds {self.dtype}. "
                f"Choose one within [{least}, {greatest}]."
            )
        for scale in _extremes(self.scale):
            if not 0 < scale < math.inf:
                raise QPassesError(f"A scale is {scale}. Use positive, finite scales; calibrate again.")
        zero_points = _extremes(self.zero_point)
        for zero_point in zero_points:
            if not least <= zero_point <= greatest:
                raise QPassesError(
                    f"A zero point is {zero_point}, outside {self.dtype}. Use one in [{least}, {greatest}]."
                )
        if isinstance(self.zero_point, Tensor) and len(set(zero_points)) < 2:
            shared = zero_points[0] if zero_points else 0
            object.__setattr__(self, "zero_point", int(shared) if shared == int(shared) else shared)
        self._make_blocks_canonical()

    def _make_blocks_canonical(self) -> None:
        scale, zero_point = self.scale, self.zero_point
        grid = scale.shape if isinstance(scale, Tensor) else ()
        if isinstance(zero_point, Tensor) and zero_point.shape != grid:
            raise QPassesError(
                f"Zero points of shape {list(zero_point.shape)} do not fit scales of shape {list(grid)}. "
                "Give one for each scale."
            )
        block: Block = ()
        if not isinstance(scale, Tensor) or scale.numel() == 1:
            object.__setattr__(self, "scale", float(scale))
        elif len(grid) == len(self.block):
            block = tuple(None if count == 1 else size for count, size in zip(grid, self.block, strict=True))
        else:
            raise QPassesError(
                f"Scales of shape {list(grid)} do not fit the block {self.block}. Give both the same rank."
            )
        object.__setattr__(self, "block", block)

    @property
    def bits(self) -> int:
        if self.dtype.is_floating_point:
            return 8 * self.dtype.itemsize
        return (self.quant_max - self.quant_min).bit_length()

    @property
    def symmetric(self) -> bool:
        return not isinstance(self.zero_point, Tensor) and self.zero_point == 0

    @cached_property
    def granularity(self) -> str:
        """The simplest of "tensor", "channel", "token", "group" and "block" that describes the block."""
        sizes = [size for size in self.block if size is not None]
        if not sizes:
            return "tensor"
        if sizes == [1]:
            return "channel"
        if set(sizes) == {1} and self.block[-1] is None:
            return "token"
        return "group" if sum(size > 1 for size in sizes) == 1 else "block"

    @property
    def axis(self) -> int:
        """The first dimension along which the scales vary."""
        return next((dim for dim, size in enumerate(self.block) if size is not None), 0)

    @cached_property
    def _numbers(self) -> tuple[object, ...]:
        parameters = (p.shape if isinstance(p, Tensor) else p for p in (self.scale, self.zero_point))
        return self.dtype, self.quant_min, self.quant_max, self.block, self.float_dtype, *parameters

    def __hash__(self) -> int:
        return hash(self._numbers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Encoding) or self._numbers != other._numbers:
            return False
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return self is other or all(bool((a == b).all()) for a, b in pairs if isinstance(a, Tensor))

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        return f"{symmetry} {dtype} [{self.quant_min}, {self.quant_max}] per {self.granularity}"


def _extremes(parameter: float | Tensor) -> list[float]:
    if not isinstance(parameter, Tensor):
        return [parameter]
    return [extreme.item() for extreme in torch.aminmax(parameter)] if parameter.numel() else []
