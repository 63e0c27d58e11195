"""Undoes the earlier passes of a pipeline when a later one refuses. No tensor is copied."""

import copy
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from qpasses.ir.program import Program


def snapshot(program: Program) -> Callable[[], None]:
    """A function that puts the program back as it is now."""
    graphs = [
        (module, graph._codegen, _members(module), [_state(n) for n in graph.nodes])
        for graph, module in program.modules.items()
    ]
    exported = program.exported
    if exported:
        attributes, kind, constants = dict(vars(exported)), type(exported), dict(exported.constants)
        signature = exported.graph_signature
        inputs, outputs = list(signature.input_specs), list(map(copy.copy, signature.output_specs))

    def restore() -> None:
        for module, codegen, members, nodes in graphs:
            graph, copies = Graph(), dict[Node, Node]()
            for node, target, arguments, node_meta in nodes:
                args, kwargs = map_arg(arguments, copies.__getitem__)
                copies[node] = graph.create_node(node.op, target, args, kwargs, node.name, node.type)
                copies[node].meta = node_meta
            graph.set_codegen(codegen)
            vars(module).update(members)
            module.graph = graph
        if exported:
            vars(exported).update(attributes)
            exported.__class__ = kind
            signature.input_specs[:], signature.output_specs[:] = inputs, outputs
            exported.constants.clear()
            exported.constants.update(constants)

    return restore


def _members(module: GraphModule) -> dict[str, Any]:
    return {name: dict(getattr(module, name)) for name in ("meta", "_parameters", "_buffers", "_modules")}


def _state(node: Node) -> tuple[Node, Any, Any, dict[str, Any]]:
    return node, node.target, (node.args, node.kwargs), node.meta.copy()
