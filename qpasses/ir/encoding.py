"""How integers stand for real numbers: `x = (q - zero_point) * scale`, block by block."""

import math
from dataclasses import dataclass, field
from functools import cache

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
    _summary: tuple[object, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        least, greatest = dtype_range(self.dtype)
        if not least <= self.quant_min < self.quant_max <= greatest:
            raise QPassesError(
                f"The range [{self.quant_min}, {self.quant_max}] is empty or exceeds {self.dtype}. "
                f"Choose one within [{least}, {greatest}]."
            )
        scales, zero_points = _extremes(self.scale), _extremes(self.zero_point)
        for scale in scales:
            if not 0 < scale < math.inf:
                raise QPassesError(f"A scale is {scale}. Use positive, finite scales; calibrate again.")
        for zero_point in zero_points:
            if not least <= zero_point <= greatest:
                raise QPassesError(
                    f"A zero point is {zero_point}, outside {self.dtype}. Use one in [{least}, {greatest}]."
                )
        fields = vars(self)  # The way to write to a frozen instance.
        if len(zero_points) < 2:
            (shared,) = zero_points or [0]
            fields["zero_point"] = int(shared) if shared == int(shared) else shared
        if isinstance(self.scale, Tensor) or len(zero_points) > 1:
            fields["block"] = self._canonical_block()
        else:
            fields["block"] = ()
        if not self.block:
            fields["scale"] = float(*scales)
        fields["_summary"] = (
            self.dtype,
            self.quant_min,
            self.quant_max,
            self.block,
            self.float_dtype,
            scales,
            zero_points,
        )

    def _canonical_block(self) -> Block:
        grid = self.scale.shape if isinstance(self.scale, Tensor) else ()
        if isinstance(self.zero_point, Tensor) and self.zero_point.shape != grid:
            raise QPassesError(
                f"Zero points of shape {list(self.zero_point.shape)} do not fit scales of shape "
                f"{list(grid)}. Give one for each scale."
            )
        if math.prod(grid) == 1:
            return ()
        if len(grid) != len(self.block):
            raise QPassesError(
                f"Scales of shape {list(grid)} do not fit the block {self.block}. Give both the same rank."
            )
        return tuple(None if count == 1 else size for count, size in zip(grid, self.block, strict=True))

    @property
    def bits(self) -> int:
        if self.dtype.is_floating_point:
            return 8 * self.dtype.itemsize
        return (self.quant_max - self.quant_min).bit_length()

    @property
    def symmetric(self) -> bool:
        return not isinstance(self.zero_point, Tensor) and self.zero_point == 0

    @property
    def granularity(self) -> str:
        """The simplest of "tensor", "channel", "token", "group" and "block" that describes the block."""
        if not self.block:
            return "tensor"
        sizes = [size for size in self.block if size is not None]
        if sizes == [1]:
            return "channel"
        if set(sizes) == {1} and self.block[-1] is None:
            return "token"
        return "group" if sum(size > 1 for size in sizes) == 1 else "block"

    @property
    def axis(self) -> int:
        """The first dimension along which the scales vary."""
        return next((dim for dim, size in enumerate(self.block) if size is not None), 0)

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Encoding) or self._summary != other._summary:
            return False
        if self is other or not self.block:
            return True
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return all(torch.equal(torch.as_tensor(a).double(), torch.as_tensor(b).double()) for a, b in pairs)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        return f"{symmetry} {dtype} [{self.quant_min}, {self.quant_max}] per {self.granularity}"


def _extremes(parameter: float | Tensor) -> tuple[float, ...]:
    """The least and the greatest value, or the only one."""
    if not isinstance(parameter, Tensor):
        return (parameter,)
    if not parameter.numel():
        return ()
    least, greatest = (extreme.item() for extreme in torch.aminmax(parameter))
    return (least,) if least == greatest else (least, greatest)
