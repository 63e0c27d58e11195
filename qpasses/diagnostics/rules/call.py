"""One call of an op, and the calls that it becomes when the program is lowered."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import getitem
from typing import Any, Self

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg

from qpasses.analysis import tensors
from qpasses.ir import bind
from qpasses.tables.ops import is_a, op_name

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Call:
    node: Node
    operands: Mapping[str, Any]
    """By schema name, as the graph has them. An op with no schema has none."""
    arguments: Mapping[str, Any]
    """The same, with fake tensors for nodes."""
    result: Any
    is_stored: Callable[[Node], bool]
    whole: "Call | None" = None
    """The call that this one is a part of. Parts have example sizes where it has symbolic ones."""

    @classmethod
    def of(cls, node: Node, value: Callable[[Node], Any], is_stored: Callable[[Node], bool]) -> Self:
        operands = bind(node) if hasattr(node.target, "_schema") else {}
        arguments = {name: map_arg(operand, value) for name, operand in operands.items()}
        return cls(node, operands, arguments, value(node), is_stored)

    @cached_property
    def op(self) -> Any:
        """What to look up in a table. Convolutions differ enough to go by their own names."""
        if "transposed" in self.arguments and op_name(self.node.target).startswith("aten.convolution"):
            kind = "conv_transpose" if self.arguments["transposed"] else "conv"
            return f"aten.{kind}{self.arguments['weight'].dim() - 2}d"
        return self.node.target

    def is_a(self, *names: str) -> bool:
        return is_a(self.op, *names)

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [tensor for argument in self.arguments.values() for tensor in tensors(argument)]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return self.inputs + tensors(self.result)

    @cached_property
    def has_floats(self) -> bool:
        return any(tensor.is_floating_point() for tensor in self.tensors)

    @cached_property
    def dynamic_shape(self) -> list[Any] | None:
        """The first shape with a symbolic size."""
        shapes = (list(tensor.shape) for tensor in self.tensors)
        symbolic = (shape for shape in shapes if not all(isinstance(size, int) for size in shape))
        return next(symbolic, self.whole.dynamic_shape if self.whole else None)


class Decomposer:
    """Traces PyTorch's own decompositions, once for each distinct call."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.fx.Graph | None] = {}

    def parts(self, call: Call) -> list[Call] | None:
        """The core ATen calls that `call` becomes, with each dynamic size at its example value."""
        key = call.node.target, repr(map_aggregate(dict(call.arguments), _describe))
        if key not in self._graphs:
            self._graphs[key] = _trace(call)
        if (graph := self._graphs[key]) is None:
            return None
        operands = [n for name, given in call.operands.items() for n in _nodes(given, call.arguments[name])]
        inputs = zip(graph.find_nodes(op="placeholder"), operands, strict=True)
        stored = {inner for inner, outer in inputs if call.is_stored(outer)}
        return [
            replace(Call.of(part, lambda n: n.meta.get("val"), stored.__contains__), whole=call)
            for part in graph.nodes
            if part.op == "call_function" and part.target is not getitem and tensors(part.meta.get("val"))
        ]


def _nodes(given: Any, value: Any) -> list[Node]:
    """The nodes in an argument that hold tensors."""
    pairs = zip(given, value, strict=True) if isinstance(given, tuple | list) else [(given, value)]
    return [node for node, item in pairs if isinstance(item, Tensor)]


def _example(size: Any) -> Any:
    """A symbolic number's example value, read without adding a guard to the caller's program."""
    if isinstance(size, _SYMBOLIC):
        return 2 if size.node.hint is None else size.node.hint
    return size


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, [*map(_example, value.shape)], [*map(_example, value.stride())]
    return _example(value)


@cache
def _decompositions() -> dict[Any, Any]:
    """ExecuTorch adds one to PyTorch's."""
    vector_norm = torch._decomp.get_decompositions([torch.ops.aten.linalg_vector_norm.default])
    return {**torch._decomp.core_aten_decompositions(), **vector_norm}


def _trace(call: Call) -> torch.fx.Graph | None:
    op: Any = call.node.target

    def run(*inputs: Tensor) -> Any:
        remaining = iter(inputs)
        arguments = map_aggregate(
            dict(call.arguments), lambda a: next(remaining) if isinstance(a, Tensor) else _example(a)
        )
        keywords = {a.name: arguments[a.name] for a in op._schema.arguments if a.kwarg_only}
        return op(*(value for name, value in arguments.items() if name not in keywords), **keywords)

    try:
        with FakeTensorMode(), torch.no_grad():
            inputs = [
                torch.empty_strided(shape, strides, dtype=dtype)
                for dtype, shape, strides in map(_describe, call.inputs)
            ]
            graph: torch.fx.Graph = make_fx(run, _decompositions())(*inputs).graph
    except Exception:  # An op that cannot be traced alone, as when sizes depend on data, is judged whole.
        return None
    graph.eliminate_dead_code()
    return graph
