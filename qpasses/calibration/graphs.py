"""What the steps of quantization ask of an unlifted ATen graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from qpasses.ir import bind
from qpasses.ir.ops import output_channel_axis
from qpasses.tables import ops

FROZEN = "qpasses_frozen"
"""In the meta of a weight that arrived quantized, whose values must not change."""
MOVES = (
    "aten.alias", "aten.cat", "aten.clone", "aten.expand", "aten.masked_fill", "aten.permute", "aten.select",
    "aten.slice", "aten.squeeze", "aten.to", "aten.unsqueeze", "aten.view", "aten.where",
)  # fmt: skip
"""Ops whose results hold only values of their operands."""


def is_a(node: Any, *names: str) -> bool:
    """Whether a node calls one of these ops, under any spelling that tables know."""
    return isinstance(node, Node) and node.op == "call_function" and ops.is_a(node.target, *names)


def is_float(node: Any) -> bool:
    """Whether a node gives a float tensor, or a list of them."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(v, torch.Tensor) and v.is_floating_point() for v in values)


def argument(node: Node, name: str) -> Any:
    """An argument by its name in the op's schema; None if the op has no such argument."""
    return bind(node).get(name)


def stored(node: Node) -> Any:
    """What a `get_attr` node reads."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def count_readers(module: GraphModule) -> Counter[Any]:
    """How many nodes read each attribute, through any of its `get_attr` nodes."""
    return Counter(node.target for node in module.graph.find_nodes(op="get_attr") for _ in node.users)


def store(node: Node, tensor: torch.Tensor) -> None:
    """Makes a `get_attr` node read another tensor of the same shape and dtype."""
    owner, _, name = str(node.target).rpartition(".")
    if isinstance(stored(node), torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    assert node.graph.owning_module is not None
    setattr(node.graph.owning_module.get_submodule(owner), name, tensor)


def add_constant(user: Node, role: str, tensor: torch.Tensor) -> Node:
    """A new `get_attr` node just before `user`, and named after it."""
    module = user.graph.owning_module
    assert module is not None
    name = f"{user.name}_{role}"
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, tensor)
    with user.graph.inserting_before(user):
        node = user.graph.get_attr(name)
    fake_mode = detect_fake_mode(user.meta["val"])
    assert fake_mode is not None
    node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
    node.meta["nn_module_stack"] = user.meta.get("nn_module_stack", {})
    return node


def writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


@dataclass(frozen=True)
class Layer:
    """A convolution or linear."""

    node: Node
    input: Node
    weight: Node
    bias: Node | None

    @property
    def is_linear(self) -> bool:
        return is_a(self.node, "aten.linear")

    @property
    def axis(self) -> int:
        """The weight's axis of output channels."""
        return output_channel_axis(self.node)

    @property
    def groups(self) -> int:
        return argument(self.node, "groups") or 1


def as_layer(node: Any) -> Layer | None:
    if is_a(node, "aten.linear", "aten.convolution") and is_float(node):
        return Layer(node, node.args[0], node.args[1], argument(node, "bias"))
    return None


def layers(module: GraphModule) -> Iterator[Layer]:
    return filter(None, map(as_layer, list(module.graph.nodes)))


def set_bias(layer: Layer, bias: torch.Tensor) -> None:
    node = layer.node
    node.args = (*node.args[:2], add_constant(node, "bias", bias), *node.args[3:])
    node.kwargs = {key: value for key, value in node.kwargs.items() if key != "bias"}
