"""A program while it is drawn: its values, and the many ways in which Q/DQ can lie between two ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any, TypeVar

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import Tensor

from qpasses.ir import FAMILIES, Conversion, Encoding, aten_op
from qpasses.tables import Spec, Table
from qpasses.testing.sketch import Sketch, Value
from qpasses.testing.strategies.numbers import (
    Shape,
    choose,
    draw_encoding,
    draw_quantize,
    draw_tensor,
    one_in,
    shapes,
)

T = TypeVar("T")
aten, qd = torch.ops.aten, torch.ops.quantized_decomposed

_USUAL = ("usual",) * 8
_ODD = ("duplicate", "another", "requantize", "moved")
# The lists are equally long, so that a change of style leaves the other choices as they are.
STYLES: dict[str, Sequence[str]] = {
    "float": ("float",) * 20,
    "quantized": ("float", *_USUAL, *_ODD, "requantize", *_USUAL[:6]),
    "mixed": ("float", *_USUAL[:6], *_ODD, *_ODD, "float", "float", "reinterpret", "dynamic", "requantize"),
}


@dataclass(frozen=True)
class Limits:
    """What a program may hold."""

    activations: Sequence[Spec]
    weights: Sequence[Spec]
    biases: Sequence[Spec]
    families: Sequence[str]
    table: Table | None
    """The backend whose ops to keep to, if any."""

    def runs(self, op: Any, scheme: str | None = None) -> bool:
        return self.table is None or (self.table.runs(op, scheme) and not self.table.rule(op).rewritten)


@dataclass
class Draft:
    draw: st.DrawFn
    sketch: Sketch
    limits: Limits
    ways: Sequence[str]
    dtype: torch.dtype
    dynamic: bool
    activations: list[Value] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    unread: dict[Value, None] = field(default_factory=dict)
    writes: dict[Value, Value] = field(default_factory=dict)
    planned: dict[Value, Encoding] = field(default_factory=dict)
    """The encoding that a value will get at its first Q."""
    usual: dict[Value, Value] = field(default_factory=dict)
    """The DQ through which a value is usually read."""
    conversions: dict[Value, tuple[Value, Conversion]] = field(default_factory=dict)
    """Each Q or DQ, with its input."""
    _parameters: dict[Tensor, Value] = field(default_factory=dict)

    def choose(self, *options: T) -> T:
        return choose(self.draw, options)

    def one_in(self, count: int) -> bool:
        return one_in(self.draw, count)

    @property
    def edge(self) -> bool:
        return self.sketch.form == "edge"

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Value:
        value = self.sketch.call(op, *args, **kwargs)
        if isinstance(value.real, Tensor) and value.real.dtype == self.dtype:
            assume(_reach(value) < 1e4)  # Neither NaN nor near overflow.
        return value

    def keep(self, value: Value, like: Value | None = None) -> None:
        """Offers a result to later ops. `like` is the operand whose encoding it may have to share."""
        self.activations.append(value)
        self.unread[value] = None
        if like in self.conversions and not (encoding := self.conversions[like][1].encoding).block:
            self.planned[value] = encoding

    # Leaves

    def tensor(self, shape: Sequence[int], encoding: Encoding | None = None) -> Tensor:
        return draw_tensor(self.draw, shape, encoding, self.dtype)

    def pick(self, fits: Callable[[Shape], bool] = bool, ranks: tuple[int, int] = (1, 4)) -> Value:
        """A value to read, the latest being the plainest, or a new input if none fits."""
        fitting = [v for v in self.activations if ranks[0] <= len(v.shape) <= ranks[1] and fits(v.shape)]
        if fitting:
            return self.choose(fitting[-1], *reversed(fitting))
        shape: list[Any] = self.draw(shapes(*ranks))
        dims = [dim for dim in {0, len(shape) - 1} if fits([*shape[:dim], None, *shape[dim + 1 :]])]
        if self.dynamic and dims:
            shape[self.choose(*dims)] = None
        return self.input(shape)

    def input(self, shape: Shape) -> Value:
        """Any size that is not an int is the dynamic one."""
        dynamic = next((dim for dim, size in enumerate(shape) if not isinstance(size, int)), None)
        sizes = [size if isinstance(size, int) else 3 for size in shape]
        encoding = self.encoding(shape, self.limits.activations, 1.0)
        tensor = self.tensor(sizes, encoding)
        if len(shape) == 4 and dynamic is None and not self.edge and self.one_in(3):
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        if self.one_in(12) and "usual" in self.ways and dynamic is None:
            quantize = self.spelling(encoding, shape)
            integers = self.sketch.input(_integers(tensor.contiguous(), quantize))
            value = self.convert(integers, quantize.inverse())
            self.usual[value] = value
        else:
            self.planned[value := self.sketch.input(tensor, dynamic)] = encoding
        self.keep(value)
        return value

    def weight(self, shape: Sequence[int], specs: Sequence[Spec] = ()) -> Value:
        """A float parameter, stored integers behind a DQ, a parameter behind a Q and a DQ, or one again."""
        way = self.choose(*self.ways)
        tied = [weight for weight in self.weights if weight.shape == tuple(shape) and not specs]
        if tied and self.one_in(2):
            weight = self.choose(*tied)
            again = way in ("duplicate", "reinterpret")
            return self._dequantize_again(weight, way == "reinterpret") if again else weight
        if way == "float":
            weight = self.sketch.parameter(self.tensor(shape))
        else:
            specs_taken = specs or self.limits.weights
            encoding = self.encoding(shape, specs_taken, 1.0)
            if self.limits.table and encoding.axis:  # A backend scales a weight by output channel.
                encoding = self.encoding([shape[0], *[None] * (len(shape) - 1)], specs_taken, 1.0)
            quantize = self.spelling(encoding, shape)
            tensor = self.tensor(shape, quantize.encoding)
            if way in ("another", "moved"):
                integers = self.convert(self.sketch.parameter(tensor), quantize)
            else:
                integers = self.sketch.buffer(_integers(tensor, quantize))
            weight = self.convert(integers, quantize.inverse())
            weight = self._round(weight) if way == "requantize" and self.one_in(3) else weight
        if not specs:
            self.weights.append(weight)
        return weight

    def bias(self, size: int) -> Value | None:
        kind = self.choose("none", "float", "quantized")
        if kind == "quantized" and self.dtype == torch.float32:
            return self.weight([size], self.limits.biases)
        return None if kind == "none" else self.sketch.parameter(self.tensor([size]))

    # Q/DQ

    def read(self, value: Value) -> Value:
        """What an op gets when it asks for a value."""
        self.unread.pop(value, None)
        way = self.choose(*self.ways)
        if way == "float":
            return value
        if way == "dynamic":
            return self._round_dynamically(value)
        if value not in self.usual:
            self.usual[value] = self._round(value, self.planned.get(value))
        elif "another" in self.ways and self.one_in(3):
            way = "another"
        usual = self.usual[value]
        if way in ("duplicate", "reinterpret"):
            return self._dequantize_again(usual, way == "reinterpret")
        if way == "another":
            same = self.conversions[usual][1].encoding
            return self._round(value, self.choose(replace(same, scale=same.scale * 2), same, None))
        if way == "requantize":
            again = self._round(usual, self.choose(None, None, self.conversions[usual][1].encoding))
            return self._round(again) if self.one_in(2) else again
        if way == "moved" and self.limits.runs(aten.permute):
            op = aten.permute_copy.default if self.edge else aten.permute.default
            order = list(reversed(range(len(value.shape))))
            return self.call(op, self.call(op, usual, order), order)
        return usual

    def encoding(self, shape: Shape, specs: Sequence[Spec], reach: float) -> Encoding:
        return self.draw(_encodings(shape, specs, self.dtype, reach))

    def spelling(self, encoding: Encoding, shape: Shape) -> Conversion:
        """A Q for the encoding or, if no allowed family has one, for that of its first block."""
        if quantize := draw_quantize(self.draw, encoding, shape, self.limits.families):
            return quantize
        scale, zero_point = (
            torch.as_tensor(p).flatten()[0].item() for p in (encoding.scale, encoding.zero_point)
        )
        whole = replace(encoding, scale=scale, zero_point=zero_point, block=())
        quantize = Conversion.spell(FAMILIES["per_tensor"].quantize, whole, shape)
        assert quantize
        return quantize

    def convert(self, value: Value, conversion: Conversion) -> Value:
        named = {
            name: self._parameter(argument) if isinstance(argument, Tensor) else argument
            for name, argument in conversion.arguments.items()
        }
        if named.get("out_dtype") == torch.float32:
            del named["out_dtype"]
        if "zero_points" in named and not conversion.quantizes and conversion.encoding.symmetric:
            optional = conversion.family.name != "per_token"
            named["zero_points"] = self.choose(named["zero_points"], *[None] * optional)
        # `torch.export` makes keyword arguments positional, but graphs built by hand keep them.
        by_keyword = self.sketch.form == "module" and self.one_in(4)
        positional = [] if by_keyword else [name for name in named if name != "out_dtype"]
        args = [named.pop(name) for name in positional]
        result = self.sketch.call(conversion.op, value, *args, **named)
        self.conversions[result] = value, conversion
        return result

    def _parameter(self, tensor: Tensor) -> Value:
        if tensor not in self._parameters:
            kind = self.choose(*["buffer"] * 9, "constant", "constant", "cast")
            value = self.sketch.constant(tensor) if kind == "constant" else self.sketch.buffer(tensor)
            if kind == "cast" and self.limits.table is None:
                value = self.sketch.call(aten._to_copy.default, value, dtype=tensor.dtype)
            self._parameters[tensor] = value
        return self._parameters[tensor]

    def _round(self, value: Value, encoding: Encoding | None = None) -> Value:
        encoding = encoding or self.encoding(value.shape, self.limits.activations, _reach(value))
        quantize = self.spelling(encoding, value.shape)
        return self.convert(self.convert(value, quantize), quantize.inverse())

    def _dequantize_again(self, value: Value, differently: bool) -> Value:
        if value not in self.conversions:
            return value
        integers, dequantize = self.conversions[value]
        if differently:
            name = "scale" if "scale" in dequantize.arguments else "scales"
            arguments = {**dequantize.arguments, name: dequantize.arguments[name] * 2}
            dequantize = Conversion.read(dequantize.op, arguments, value.shape, integers.real.dtype)
        return self.convert(integers, dequantize)

    def _round_dynamically(self, value: Value) -> Value:
        if self.dtype != torch.float32 or self.dynamic:
            return value
        limits = -128, 127, torch.int8
        if per_token := self.one_in(2):
            quantize, dequantize = qd.quantize_per_token.default, qd.dequantize_per_token.default
            chosen = self.sketch.call(qd.choose_qparams_per_token_asymmetric.default, value, torch.int8)
        else:
            quantize, dequantize = qd.quantize_per_tensor.tensor, qd.dequantize_per_tensor.tensor
            chosen = self.sketch.call(qd.choose_qparams.tensor, value, -128, 127, 2.0**-12, torch.int8)
        parameters = [self.sketch.call(getitem, chosen, index) for index in (0, 1)]
        integers = self.sketch.call(quantize, value, *parameters, *limits)
        return self.sketch.call(dequantize, integers, *parameters, *limits, *[self.dtype] * per_token)


_encodings = st.composite(draw_encoding)  # A strategy of its own, so that shrinking can drop it whole.


def _reach(value: Value) -> float:
    return float(value.real.abs().max())


def _integers(tensor: Tensor, quantize: Conversion) -> Tensor:
    integers: Tensor = aten_op(quantize.op)(tensor, **quantize.arguments)
    return integers.contiguous()
