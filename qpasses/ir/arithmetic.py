"""When two spellings of one encoding give the same bits.

Every Q is `clamp(round(x * (1 / scale)) + zero_point)` and every DQ is `(q - zero_point) * scale`, but the
families differ in the dtype of each step, and in whether the zero point goes in before the rounding.
"""

import torch
from torch import Tensor

from qpasses.ir.encoding import dtype_range
from qpasses.ir.families import Conversion


def same_bits(a: Conversion, b: Conversion) -> bool:
    """Whether two conversions agree on every input. False where that is not certain."""
    return a is b or (a.quantizes == b.quantizes and a.encoding == b.encoding and _steps(a) == _steps(b))


def _is_scalar(conversion: Conversion) -> bool:
    """These ops turn tensor parameters into Python numbers first."""
    return conversion.family.granularities == ("tensor",)


def _steps(conversion: Conversion) -> tuple[object, ...]:
    """A description of the arithmetic. It names the family wherever the family has its own."""
    family, encoding, roles = conversion.family, conversion.encoding, conversion.roles
    scalar = _is_scalar(conversion)
    scale_dtype = torch.float32 if scalar else roles["scale"].dtype
    zero_point = roles.get("zero_point")
    zero_dtype = zero_point.dtype if isinstance(zero_point, Tensor) and not scalar else None
    own = "per_tensor" if scalar else family.name, scale_dtype, zero_dtype
    if encoding.dtype.is_floating_point or (zero_dtype and zero_dtype.is_floating_point):
        return own
    if scalar and torch.tensor(encoding.scale, dtype=torch.float32).item() != encoding.scale:
        return own
    if conversion.quantizes:
        if family.rounds_after_zero_point and not encoding.symmetric:
            return "zero point first", *own[1:]
        upcasts = scalar or family.name == "per_channel"
        return scale_dtype, torch.promote_types(
            torch.float32 if upcasts else encoding.float_dtype, scale_dtype
        )
    zero_points = torch.as_tensor(encoding.zero_point)
    least, greatest = encoding.quant_min - int(zero_points.max()), encoding.quant_max - int(zero_points.min())
    if scalar or family.name == "affine":  # These subtract in the output's dtype.
        exact = (
            max(-least, greatest, -encoding.quant_min, encoding.quant_max)
            <= 2 / torch.finfo(encoding.float_dtype).eps
        )
        product = torch.promote_types(encoding.float_dtype, scale_dtype)
    else:  # These subtract integers, which wrap.
        low, high = dtype_range(torch.promote_types(encoding.dtype, zero_dtype or encoding.dtype))
        exact = (
            low <= least and greatest <= high and max(-least, greatest) <= 2 / torch.finfo(scale_dtype).eps
        )
        product = scale_dtype
    return (product,) if exact else own
