"""What a Q/DQ pair does to an activation."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.analysis import Dataflow
from qpasses.ir import FAMILIES, Encoding, aten_op

_PLAIN = FAMILIES["per_tensor"]
_FAR = 100


@dataclass(frozen=True)
class Rounding:
    encoding: Encoding | None
    """None if it is chosen at run time, and so never clips."""
    bounds: tuple[Any, ...]
    """The least and the greatest real value that it holds."""
    is_plain: bool
    """Whether `round` gives the same bits as the pair, in under half of its passes over memory."""

    @classmethod
    def of(cls, flow: Dataflow, dq: Node) -> Self:
        q = flow.program.input_of(dq)
        if (encoding := flow.encoding(q)) is None:
            return cls(None, (), False)
        is_plain = (
            (aten_op(q.target), aten_op(dq.target)) == (_PLAIN.quantize, _PLAIN.dequantize)
            and encoding == flow.encoding(dq)
            and encoding.float_dtype == torch.float32
            and encoding.dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)
            and encoding.bits <= 16
        )
        bounds = _real(encoding.quant_min, encoding), _real(encoding.quant_max, encoding)
        return cls(encoding, bounds, is_plain)

    def round(self, x: Tensor) -> Tensor:
        assert self.encoding is not None
        scale, zero_point = self.encoding.scale, int(self.encoding.zero_point)
        low, high = self.encoding.quant_min - zero_point, self.encoding.quant_max - zero_point
        return x.mul(1 / scale).round_().clamp_(low, high).mul_(scale)

    def clamp(self, x: Tensor, lenient: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        """`x` within bounds, and `lenient` within bounds that stretch to `clean`."""
        if not self.bounds or not x.numel():
            return x, lenient
        low, high = self.bounds
        under, over = self._overshoots(x) if lenient is x else (True, True)
        if not (under or over):
            return x, x
        if lenient.shape == clean.shape:
            lenient = torch.maximum(lenient, clean.clamp(max=low)) if under else lenient
            lenient = torch.minimum(lenient, clean.clamp(min=high)) if over else lenient
        return x.clamp(low, high), lenient

    def cap(self, x: Tensor) -> Tensor:
        """`x`, with what lies far above the bounds brought down to them."""
        return x.where(x <= _FAR * self.bounds[1], self.bounds[1]) if self.bounds else x

    def _overshoots(self, x: Tensor) -> tuple[bool, bool]:
        low, high = self.bounds
        if isinstance(low, Tensor):
            return True, True
        least, greatest = torch.aminmax(x)
        return float(least) < low, float(greatest) > high


def _real(integer: int, encoding: Encoding) -> Any:
    """What an integer stands for: a number, or a tensor that broadcasts against the activation."""
    real: Any = (integer - encoding.zero_point * 1.0) * encoding.scale
    for dim, size in enumerate(encoding.block):
        real = real.repeat_interleave(size or 1, dim).to(encoding.float_dtype)
    limit = torch.finfo(encoding.float_dtype).max
    return real if encoding.block else min(max(real, -limit), limit)
