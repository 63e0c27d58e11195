"""One op in two dialects, and its arguments by name."""

from functools import cache
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg


def is_edge(op: Any) -> bool:
    return isinstance(op, EdgeOpOverload)


def aten_op(op: Any) -> Any:
    """The ATen overload behind an edge op. Any other target is returned as it is."""
    return op._op if isinstance(op, EdgeOpOverload) else op


@cache
def edge_op(op: Any) -> Any:
    """The edge op for an ATen overload. Any other target is returned as it is."""
    if not isinstance(op, OpOverload):
        return op
    packet = getattr(getattr(exir_ops.edge, op.namespace), op._opname)
    return getattr(packet, op._overloadname)


@cache
def defaults(op: Any) -> dict[str, Any]:
    """An op's argument names in schema order, each with its default or None."""
    return {argument.name: _default(argument) for argument in op._schema.arguments}


def _default(argument: Any) -> Any:
    if argument.default_value is not None and "ScalarType" in str(argument.real_type):
        # A schema gives a dtype as its number in C++.
        return torch.ops.aten.empty([], dtype=argument.default_value, device="meta").dtype
    return argument.default_value


def bind(node: Node) -> dict[str, Any]:
    """Every argument of an op's node by its schema name, however it was passed or left out."""
    names = defaults(node.target)
    arguments = names.copy()
    arguments.update(zip(names, node.args, strict=False), **node.kwargs)
    return arguments


def output_channel_axis(node: Node) -> int:
    """The axis of a convolution's or a linear's weight along which its output channels lie."""
    return int("transpose" in aten_op(node.target).name() or bool(bind(node).get("transposed")))


def operands(node: Node) -> list[Node]:
    """The nodes that a node reads, once per mention: `x * x` has two operands."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def set_operands(node: Node, replacements: list[Node]) -> None:
    """The inverse of `operands`."""
    remaining = iter(replacements)
    node._update_args_kwargs(*map_arg((node.args, node.kwargs), lambda _: next(remaining)))
