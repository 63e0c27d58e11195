"""Adds nodes to a program, in its dialect and with true `meta["val"]`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from qpasses.ir.families import Conversion
from qpasses.ir.ops import edge_op
from qpasses.ir.program import Program

_PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "from_node", "debug_handle")


@dataclass(frozen=True)
class Builder:
    """Inserts before one node. New nodes name the same module and source line as that one."""

    program: Program
    before: Node

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Calls an ATen overload, or a Python operator on sizes."""
        value = self.program.faker.call(op, *map_arg((args, kwargs), self.program.val))
        return self._add(edge_op(op) if self.program.is_edge else op, args, kwargs, value)

    def constant(self, tensor: Tensor, name: str = "constant") -> Node:
        return self.program.add_constant(tensor, name, self.before)

    def size(self, tensor: Node, dim: int) -> int | Node:
        """A dimension's size: a number, or a node if it is symbolic."""
        size = self.program.val(tensor).shape[dim]
        return size if isinstance(size, int) else self.call(torch.ops.aten.sym_size.int, tensor, dim)

    def convert(self, tensor: Node, conversion: Conversion, name: str | None = None) -> Node:
        """Quantizes or dequantizes."""
        arguments = {
            key: self.constant(value, key) if isinstance(value, Tensor) else value
            for key, value in conversion.arguments.items()
        }
        keywords = {key: arguments.pop(key) for key in _keyword_only(conversion.op)}
        keywords = {key: value for key, value in keywords.items() if value is not None}
        encoding = conversion.encoding
        dtype = encoding.dtype if conversion.quantizes else encoding.float_dtype
        value = self.program.faker.cast(self.program.val(tensor), dtype)
        return self._add(conversion.op, (tensor, *arguments.values()), keywords, value, name)

    def _add(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any, name: str | None = None
    ) -> Node:
        graph = self.before.graph
        with graph.inserting_before(self.before):
            # Given arguments, `create_node` spends most of its time searching them for raw symbols.
            node = graph.create_node("call_function", op, name=name or _stem(op))
        node._update_args_kwargs(args, kwargs)
        origin = self.before.meta if self.before.op != "output" else args[0].meta
        node.meta = {key: origin[key] for key in _PROVENANCE if key in origin}
        node.meta["val"] = value
        return node


@cache
def _keyword_only(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.kwarg_only)


@cache
def _stem(op: Any) -> str:
    return str(op.__name__).removesuffix(".default").replace(".", "_").lower()
