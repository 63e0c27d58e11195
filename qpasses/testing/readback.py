"""Runs a folded graph as its backend would: on integers, by what the backend's meta says.

This shares no logic with the passes that write the meta, so it judges ours and stock ones alike.
"""

from collections.abc import Mapping
from itertools import count
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from qpasses.analysis.integer_ops import holds_floats, only_moves
from qpasses.ir import Encoding, Program, ProgramLike, is_dequantize, operands, qdq_row
from qpasses.ir.annotations import ANNOTATION, is_integer_op
from qpasses.ir.ops import defaults
from qpasses.ir.uses import READS_SHAPE
from qpasses.testing.running import Machine
from qpasses.testing.strategies.numbers import per_element


class Grid(NamedTuple):
    """The real numbers that a tensor's integers stand for."""

    scale: Any
    zero_point: Any
    quant_min: int
    quant_max: int
    dtype: torch.dtype

    def quantize(self, x: Tensor) -> Tensor:
        steps = x.double() / per_element(self.scale, x.shape)
        if not self.dtype.is_floating_point:
            steps = steps.round() + per_element(self.zero_point, x.shape)
        return steps.clamp(self.quant_min, self.quant_max).to(self.dtype)

    def dequantize(self, q: Tensor, dtype: torch.dtype) -> Tensor:
        assert q.dtype == self.dtype, f"It reads {q.dtype} where the meta says {self.dtype}."
        steps = q.double() - per_element(self.zero_point, q.shape)
        return (steps * per_element(self.scale, q.shape)).to(dtype)


class Quantized:
    """Integers with their grid, made from either real numbers or the integers themselves."""

    def __init__(self, grid: Grid, tensor: Tensor) -> None:
        self.grid, self.integers = grid, grid.quantize(tensor) if holds_floats(tensor) else tensor


def _from_encoding(encoding: Encoding | None) -> Grid | None:
    return Grid(*(getattr(encoding, name) for name in Grid._fields)) if encoding else None


def _from_attrs(attrs: Mapping[str, Any], tensor: Tensor) -> Grid:
    """The backends' dicts are keyed by a Q or DQ's argument names, give or take."""

    def first(*names: str) -> Any:
        return next((attrs[name] for name in names if attrs.get(name) is not None), None)

    scale, zero_point = first("scales", "scale"), first("zero_points", "zero_point")
    parameters = [torch.as_tensor(0 if p is None else p, dtype=torch.float64) for p in (scale, zero_point)]
    if block := first("block_size"):
        grid = [whole // size for whole, size in zip(tensor.shape, block, strict=True)]
    elif first("axis") is not None:
        grid = [1] * tensor.dim()
        grid[attrs["axis"]] = -1
    else:
        grid = [*tensor.shape[:-1], -1]
    scale, zero_point = (p.reshape(grid if p.numel() > 1 else ()) for p in parameters)
    dtype = first("dtype", "quant_dtype", "input_dtype", "output_dtype")
    return Grid(scale, zero_point, first("quant_min"), first("quant_max"), dtype)


def _from_quant_args(args: Any, tensor: Tensor) -> Grid:
    attrs = {"scale": args.scale, "zero_point": args.zp, "axis": args.axis, "dtype": args.dtype}
    return _from_attrs(attrs | {"quant_min": args.qmin, "quant_max": args.qmax}, tensor)


class Backend(Machine):
    """An op dequantizes its operands, computes in float, and quantizes its result."""

    title: str
    complete_when_folded = False
    """Whether the meta says all there is to say before the Q/DQ at the boundaries are put back."""
    requantizes = True
    """Whether to act on requests for requantization. False once those are nodes."""

    def __init__(self, program: ProgramLike, unfolded: Program) -> None:
        """`unfolded` is asked only for the dtypes that the caller sees."""
        super().__init__(program)
        values = (unfolded.val(node) for node in unfolded.nodes() if qdq_row(node.target))
        self.float_dtype = next((value.dtype for value in values if holds_floats(value)), torch.float32)
        self.returns_floats = [
            holds_floats(unfolded.val(node)) for node in operands(unfolded.graph.output_node())
        ]

    def read(self, node: Node, argument: int, operand: int, source: Node) -> Any:
        """`argument` is the position in the schema, and `operand` counts list elements too."""
        raise NotImplementedError

    def write(self, node: Node, value: Any) -> Any:
        raise NotImplementedError

    def keywords(self, node: Node) -> Mapping[str, Any]:
        return node.kwargs

    def run_node(self, node: Node) -> Any:
        if node.op not in ("call_function", "output"):
            return self.write(node, super().run_node(node))
        counter = count()

        def read(argument: int, value: Any) -> Any:
            return map_arg(value, lambda source: self.read(node, argument, next(counter), source))

        try:
            args = [read(position, value) for position, value in enumerate(node.args)]
            if node.op == "output":
                return args[0]
            names = list(defaults(node.target)) if node.kwargs else []
            kwargs = {name: read(names.index(name), value) for name, value in self.keywords(node).items()}
            return self.write(node, self.call_function(node.target, tuple(args), kwargs))
        except AssertionError as error:
            raise AssertionError(f"Node {node.name!r}: {error}") from None


class Annotated(Backend):
    """The annotations that qpasses writes for every table."""

    title = "the annotations"

    def read(self, node: Node, argument: int, operand: int, source: Node) -> Any:
        reads = is_integer_op(node) and node.target not in READS_SHAPE
        grid = _from_encoding(node.meta[ANNOTATION].inputs[operand]) if reads else None
        return grid.dequantize(self.env[source], self.float_dtype) if grid else self.env[source]

    def write(self, node: Node, value: Any) -> Any:
        output = node.meta[ANNOTATION].output if is_integer_op(node) else None
        grid = _from_encoding(output.encoding) if output and output.quantizes else None
        return grid.quantize(value) if grid else value


class Arm(Backend):
    """Encodings belong to an op: one for each argument, and one for its result."""

    title = "Arm's meta"

    def read(self, node: Node, argument: int, operand: int, source: Node) -> Any:
        value: Any = self.env[source]
        args = node.meta.get("input_qparams", {}).get(argument)
        moves_integers = only_moves(node.target) and not node.meta.get("output_qparams")
        if args is None or moves_integers or node.target in READS_SHAPE:
            return value
        return _from_quant_args(args, value).dequantize(value, self.float_dtype)

    def keywords(self, node: Node) -> Mapping[str, Any]:
        # The stock pass sets a sum's `dtype` to that of its integers.
        return {
            k: v for k, v in node.kwargs.items() if not (k == "dtype" and node.meta.get("output_qparams"))
        }

    def write(self, node: Node, value: Any) -> Any:
        args = next(iter(node.meta.get("output_qparams", {}).values()), None)
        return _from_quant_args(args, value).quantize(value) if args and holds_floats(value) else value


class Qnn(Backend):
    """Encodings belong to a tensor, and a consumer may ask for another."""

    title = "QNN's meta"
    key = "quant_attrs"
    complete_when_folded = True

    def request(self, source: Node, consumer: Node) -> Any:
        return consumer.name

    def skips(self, node: Node, value: Any) -> bool:
        """QNN builds an op with all its outputs and not their getitems, unless it leaves the op out."""
        if node.target is getitem:
            return not self.program.input_of(node).meta.get("fallback_node")
        return bool(node.meta.get("fallback_node")) and not isinstance(value, Tensor)

    def read(self, node: Node, argument: int, operand: int, source: Node) -> Any:
        value: Any = self.env[source]
        if not isinstance(value, Quantized):
            return value
        if is_dequantize(node):
            return value.integers
        real = value.grid.dequantize(value.integers, self.float_dtype)
        if self.requantizes and (attrs := source.meta.get("requantize", {}).get(self.request(source, node))):
            value = Quantized(_from_attrs(attrs, real), real)
            real = value.grid.dequantize(value.integers, self.float_dtype)
        return value.integers if node.op == "output" and not self.returns_floats[operand] else real

    def write(self, node: Node, value: Any) -> Any:
        def store(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            grid = _from_attrs(node.meta[self.key], tensor)
            return Quantized(grid, tensor) if holds_floats(tensor) or tensor.dtype == grid.dtype else tensor

        if self.skips(node, value):
            return value
        return map_aggregate(value, store) if node.meta.get(self.key) else value


class Samsung(Qnn):
    title = "Samsung's meta"
    key = "quantize_attrs"

    def request(self, source: Node, consumer: Node) -> Any:
        return list(source.users).index(consumer)

    def skips(self, node: Node, value: Any) -> bool:
        return False


BACKENDS: Mapping[str, type[Backend]] = {
    "quant_attrs": Qnn,
    "quantize_attrs": Samsung,
    "input_qparams": Arm,
}
"""By the key in `meta` that gives each away."""
