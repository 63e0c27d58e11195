"""Which values change after they are computed. Graphs keep their in-place ops until `to_edge`."""

from functools import cache
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from qpasses.ir.ops import bind


@cache
def _aliasing(op: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The arguments that an op may return a view of, and those that it writes."""
    schema = getattr(op, "_schema", None)
    aliased = [argument for argument in schema.arguments if argument.alias_info] if schema else []
    written = [] if op is torch.ops.aten.detach_.default else [a for a in aliased if a.alias_info.is_write]
    return tuple(a.name for a in aliased), tuple(a.name for a in written)


def written(node: Node) -> list[Node]:
    """The operands that an in-place op writes."""
    names = _aliasing(node.target)[1] if node.op == "call_function" else ()
    return [tensor for name in names for tensor in tree_leaves(bind(node)[name]) if isinstance(tensor, Node)]


def overwritten(graph: Graph) -> set[Node]:
    """The nodes whose memory a later in-place op writes, directly or through a view."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if not any(_aliasing(op)[1] for op in {node.target for node in calls}):
        return set()
    owner: dict[Node, Node] = {}
    views: dict[Node, list[Node]] = {}
    stale: set[Node] = set()
    for node in calls:
        for tensor in written(node):
            root = owner.get(tensor, tensor)
            stale.update([root, *views.pop(root, ())])
        aliased, _ = _aliasing(node.target)
        base = bind(node)[aliased[0]] if aliased else node.args[0] if node.target is getitem else None
        if isinstance(base, Node):
            owner[node] = owner.get(base, base)
            views.setdefault(owner[node], []).append(node)
    return stale
