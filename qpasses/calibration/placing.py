"""Puts observers into a graph, where `prepare_pt2e` would.

torchao searches for each observer's name from zero, which takes longer than all else on a large graph.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qpasses.calibration.annotations import Site
from qpasses.ir.aliasing import written


def place_observers(module: GraphModule, observers: dict[Site, Any]) -> None:
    """Empties `observers`, so that torchao has none left to place."""
    placed: dict[tuple[Node, Any], Node] = {}
    outputs: dict[Node, Node] = {}

    def observed(value: Node, observer: Any) -> Node:
        if (value, observer) not in placed:
            module.add_module(name := f"observer_{len(placed)}", observer)
            with module.graph.inserting_after(value):
                placed[value, observer] = module.graph.call_module(name, (value,))
        return placed[value, observer]

    def operand(source: Node, user: Node) -> Node:
        value, observer = outputs.get(source, source), observers.get((source, user))
        settled = observer is None or observer is observers.get(source) or source in written(user)
        return value if settled else observed(value, observer)

    for node in list(module.graph.nodes):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda n: operand(n, node))  # noqa: B023
        if observers.get(node) is not None and isinstance(node.meta.get("val"), torch.Tensor):
            outputs[node] = observed(node, observers[node])
    observers.clear()
