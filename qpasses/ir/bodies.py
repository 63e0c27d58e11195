"""Control flow: the graphs inside `cond`, `while_loop`, `map`, `scan` and the like."""

from dataclasses import dataclass

from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node


@dataclass(frozen=True)
class Call:
    """A higher-order op and its bodies. The values that they capture are their last placeholders."""

    node: Node
    bodies: tuple[GraphModule, ...]

    @property
    def _packed(self) -> bool:
        return isinstance(self.node.args[-1], tuple | list)

    def captured(self, placeholder: Node) -> Node | None:
        """The outer value that a body's placeholder always holds. Loop-carried values have none."""
        operands = self.node.args[-1] if self._packed else self.node.args
        assert isinstance(operands, tuple | list)
        inputs = placeholder.graph.find_nodes(op="placeholder")
        outer = dict(zip(inputs[::-1], operands[::-1], strict=False)).get(placeholder)
        return outer if isinstance(outer, Node) else None

    def capture(self, outer: Node) -> dict[Graph, Node]:
        """Passes one more outer value to every body, and gives its placeholder in each."""
        *rest, last = self.node.args
        if isinstance(last, tuple | list):
            self.node.args = (*rest, (*last, outer) if isinstance(last, tuple) else [*last, outer])
        else:
            self.node.args = (*rest, last, outer)
        inner = {}
        for body in self.bodies:
            graph = body.graph
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                inner[graph] = add_placeholder(graph, outer.name, outer.meta["val"])
        return inner


def add_placeholder(graph: Graph, name: str, value: object) -> Node:
    node = graph.placeholder(name)
    node.target = node.name  # The generated signature uses the target, which is not made unique.
    node.meta["val"] = value
    return node


def calls_in(module: GraphModule) -> list[Call]:
    found: dict[Node, list[GraphModule]] = {}
    if any(isinstance(child, GraphModule) for child in module.children()):
        for attribute in module.graph.find_nodes(op="get_attr"):
            body = module._modules.get(str(attribute.target))
            for user in attribute.users:
                if isinstance(body, GraphModule) and isinstance(user.target, HigherOrderOperator):
                    found.setdefault(user, []).append(body)
    return [Call(node, tuple(bodies)) for node, bodies in found.items()]
