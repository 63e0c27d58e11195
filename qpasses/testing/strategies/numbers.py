"""Encodings, their spellings, and tensors that are hard on them.

Elements come from a drawn seed and not one by one, which is many times faster. Every choice lists its
plainest option first, since Hypothesis shrinks towards that.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from torch import Tensor

from qpasses.ir import FAMILIES, Conversion, Encoding
from qpasses.ir.encoding import Block, dtype_range
from qpasses.tables import Spec, Table, TableLike, load_table

T = TypeVar("T")
Shape = Sequence[Any]

_ANY_SPEC = tuple(
    Spec(dtype=dtype, granularity=("tensor", "channel", "token", "group", "block"))
    for dtype in ("int8", "int8", "int8", "uint8", "uint8", "int16", "int4", "uint16", "int32")
)
_FLOAT8 = Spec(dtype="float8_e4m3fn", symmetric=True)
_SIZES = (1, 2, 4, 3, 6)


@cache
def _index(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


def choose(draw: st.DrawFn, options: Sequence[T]) -> T:
    """`sampled_from`, without the cost of a new strategy for each choice."""
    return options[draw(_index(len(options)))]


def one_in(draw: st.DrawFn, count: int) -> bool:
    return draw(_index(count)) == count - 1


@cache
def shapes(least_rank: int = 1, greatest_rank: int = 4) -> st.SearchStrategy[list[int]]:
    return st.lists(st.sampled_from(_SIZES), min_size=least_rank, max_size=greatest_rank)


def _random(draw: st.DrawFn) -> torch.Generator:
    # Hypothesis mixes larger constants from the user's source into its draws, so any edit would reseed them.
    return torch.Generator().manual_seed(draw(_index(100)))


def specs_of(table: Table | None, constant: bool) -> Sequence[Spec]:
    if table is None or table.any_encoding:
        return *_ANY_SPEC, _FLOAT8
    weights = [scheme.weight for scheme in table.schemes.values()]  # Twice, as most constants are weights.
    return *(weights if constant else ()), *table.specs(constant)


@st.composite
def encodings(
    draw: st.DrawFn,
    shape: Shape = (2, 4),
    table: TableLike | None = None,
    *,
    constant: bool = False,
    dtype: torch.dtype = torch.float32,
    reach: float = 1.0,
) -> Encoding:
    """Encodings for a tensor of this shape and float dtype, whose magnitudes go up to about `reach`.

    Given a table, they are those that its backend takes on an activation, or on a `constant`.
    """
    specs = specs_of(None if table is None else load_table(table), constant)
    return draw_encoding(draw, shape, specs, dtype, reach)


def draw_encoding(
    draw: st.DrawFn, shape: Shape, specs: Sequence[Spec], dtype: torch.dtype, reach: float
) -> Encoding:
    # A DQ casts its integers to the float dtype first, and half precision does not hold wide ones.
    spec = choose(draw, [s for s in specs if s.bits <= 8 or dtype.itemsize > 2] or specs)
    least, greatest = dtype_range(spec.storage)
    if not spec.storage.is_floating_point:
        least, greatest = max(least, spec.quant_min), min(greatest, spec.quant_max)
        least += choose(draw, (0, 1)) if least < 0 else 0
    granularity = choose(draw, spec.granularity[:1] * (len(spec.granularity) - 2) + spec.granularity)
    block = _block(draw, shape, granularity)
    grid = [1 if size is None else whole // size for size, whole in zip(block, shape, strict=False)]

    step = 2 * max(reach, 1e-3) / min(greatest - least, 1 << 16)
    exact = 2.0 ** math.ceil(math.log2(step))
    scale = choose(draw, (exact, torch.tensor(step * 1.1).item(), exact / 4, float(f"{step:.2g}")))
    middle = (least + greatest + 1) // 2
    points = [0]
    if not spec.symmetric and spec.bits < 32:
        points = [middle, middle + 1, max(middle - 3, least), least, greatest]
    zero_point = choose(draw, points)
    if not block:
        return Encoding(spec.storage, least, greatest, scale, zero_point, (), dtype)
    random = _random(draw)
    scales = scale * (1 + torch.randint(4, grid, generator=random) / 2)
    spread = torch.randint(choose(draw, (1, 3)) if len(points) > 1 else 1, grid, generator=random)
    zero_points = (zero_point - spread).clamp(min=least)
    return Encoding(spec.storage, least, greatest, scales, zero_points, block, dtype)


def _block(draw: st.DrawFn, shape: Shape, granularity: str) -> Block:
    """Scales vary along static dimensions only."""
    static = [dim for dim, size in enumerate(shape) if isinstance(size, int)]
    if granularity == "tensor" or not static:
        return ()
    if granularity == "channel" or len(static) < len(shape):
        axis = choose(draw, static)
        return tuple(1 if dim == axis else None for dim in range(len(shape)))
    if granularity == "token":
        return *[1] * (len(shape) - 1), None
    leading = [1 if granularity == "group" else choose(draw, divisors(size)) for size in shape[:-1]]
    return *leading, choose(draw, divisors(shape[-1])[1:] or [1])


def divisors(size: int) -> list[int]:
    return [n for n in range(1, size + 1) if size % n == 0]


def draw_quantize(
    draw: st.DrawFn, encoding: Encoding, shape: Shape, families: Sequence[str]
) -> Conversion | None:
    """A Q for the encoding in one of the families, with its arguments in any form that occurs."""
    if encoding.dtype.is_floating_point:
        arguments: dict[str, Any] = {"scale": torch.tensor(encoding.scale), "float8_dtype": encoding.dtype}
        return Conversion.read(FAMILIES["float8"].quantize, arguments, shape, encoding.float_dtype)
    ones = [dim for dim, size in enumerate(shape) if isinstance(size, int) and size == 1]
    if ones and not encoding.block and "per_channel" in families and one_in(draw, 8):
        scales = torch.tensor([encoding.scale], dtype=torch.float64)
        arguments = {"scales": scales, "zero_points": torch.tensor([encoding.zero_point]), "axis": ones[0]}
        arguments |= {name: getattr(encoding, name) for name in ("quant_min", "quant_max", "dtype")}
        return Conversion(FAMILIES["per_channel"].quantize, arguments, encoding)
    able = [FAMILIES[name] for name in families if encoding.granularity in FAMILIES[name].granularities]
    scale_dtype = choose(draw, (torch.float32, torch.float32, torch.float64))
    for family in (choose(draw, able[:1] * 2 + able), *able) if able else ():
        if conversion := Conversion.spell(family.quantize, encoding, shape, scale_dtype):
            return Conversion(conversion.op, _varied(draw, conversion, shape), encoding)
    return None


def _varied(draw: st.DrawFn, conversion: Conversion, shape: Shape) -> dict[str, Any]:
    arguments = dict(conversion.arguments)
    if "axis" in arguments:
        arguments["axis"] -= choose(draw, (0, 0, 0, len(shape)))
    for name in arguments.keys() & {"zero_point", "zero_points"}:
        if isinstance(arguments[name], Tensor):
            dtype = choose(draw, (*[torch.int32, torch.int64] * 2, conversion.encoding.dtype))
            arguments[name] = arguments[name].to(dtype)
    return arguments


def per_element(parameter: float | Tensor, shape: Shape) -> Tensor:
    """Scales or zero points in float64, repeated until they broadcast against a tensor."""
    spread = torch.as_tensor(parameter, dtype=torch.float64)
    for dim, count in enumerate(spread.shape):
        spread = spread.repeat_interleave(shape[dim] // count, dim) if count > 1 else spread
    return spread


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: Sequence[int] | None = None,
    encoding: Encoding | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Finite float tensors: ordinary, of tiny variance, or constant.

    Given an encoding, they also lie on and beside its rounding ties, and beyond its range.
    """
    if shape is None:
        blocks = zip(encoding.block, torch.as_tensor(encoding.scale).shape, strict=True) if encoding else ()
        shape = [count * (size or 2) for size, count in blocks] or draw(shapes())
    return draw_tensor(draw, shape, encoding, dtype or (encoding.float_dtype if encoding else torch.float32))


def draw_tensor(
    draw: st.DrawFn, shape: Sequence[int], encoding: Encoding | None, dtype: torch.dtype
) -> Tensor:
    kind = choose(draw, ("round", "normal", "ties", "ties", "saturating", "quiet", "offset", "constant"))
    random = _random(draw)
    noise = torch.randn(tuple(shape), generator=random)
    if kind == "ties" and encoding:
        scale = per_element(encoding.scale, shape)
        ties = ((noise / 3 / scale).floor() + 0.5).mul(scale).to(dtype)
        return ties.nextafter(ties + torch.randint(-1, 2, tuple(shape), generator=random) * ties)
    if kind == "saturating":
        span = min(encoding.quant_max - encoding.quant_min, 1 << 16) if encoding else 0
        return (noise * (per_element(encoding.scale, shape) * span * 2 if encoding else 30)).to(dtype)
    values = {
        "round": (noise * 4).round() / 8 + 0.0625,
        "quiet": noise / 1024,
        "offset": 4 + noise / 256,
        "constant": torch.full_like(noise, 0.75),
    }
    return values.get(kind, noise).to(dtype)
