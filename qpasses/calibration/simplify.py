"""Exact rewrites that bring convolutions and linears into the one form that the later steps expect."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpasses.calibration.graphs import (
    FROZEN,
    Layer,
    add_constant,
    argument,
    as_layer,
    count_readers,
    is_a,
    is_float,
    layers,
    set_bias,
    store,
    stored,
)
from qpasses.calibration.overrides import Choices
from qpasses.errors import QPassesError
from qpasses.ir import Builder, Program, operands, qdq_row
from qpasses.tables import FLOAT, Table

aten = torch.ops.aten

_MOST_FOLDED = 2**16
"""Elements in a folded constant. A larger one costs more to store than to compute."""


def fold_constants(module: GraphModule) -> None:
    """Stores the masks and position tables that a model would build on every call."""
    program, foldable = Program(module), dict[Node, None]()
    for node in module.graph.nodes:
        rounded = qdq_row(node.target) or FROZEN in node.meta
        if not rounded and all(n in foldable for n in node.all_input_nodes) and program.is_constant(node):
            foldable[node] = None
    returned = module.graph.output_node().all_input_nodes
    for node in reversed(foldable):
        value = node.meta.get("val")
        if (
            node.op != "call_function"
            or not node.users
            or node in returned
            or not isinstance(value, torch.Tensor)
        ):
            continue
        # Integers stay ops, which Arm narrows to 32 bits along with the model's inputs.
        if (value.is_floating_point() or value.dtype == torch.bool) and value.numel() <= _MOST_FOLDED:
            node.replace_all_uses_with(add_constant(node, "value", program.constant(node).clone()))
            program.erase(node)


def products_to_linears(module: GraphModule, choices: Choices) -> None:
    """`x @ constant` is a layer too, and deserves a scale per channel."""
    program = Program(module)
    for node in list(module.graph.nodes):
        if node.target not in (aten.matmul.default, aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, source, weight = operands(node)
        shape, scheme = program.val(weight).shape, choices(node)
        if not (is_float(node) and choices.table.runs("aten.linear", scheme) and len(shape) == 2):
            continue
        if _has_wide_products(choices.table, scheme) and not _is_learned(weight):
            continue  # A fixed transform, such as a filter bank, keeps the activations' precision.
        stored_floats = all(program.is_constant(n) and not qdq_row(n.target) for n in (weight, *bias))
        if stored_floats and all(program.val(b).shape == shape[1:] for b in bias):
            node.target = aten.linear.default
            node.args = source, add_constant(node, "weight", program.constant(weight).T.contiguous()), *bias


def _has_wide_products(table: Table, scheme: str) -> bool:
    activation = table.scheme(scheme).activation if scheme != FLOAT else None
    return activation is not None and activation.bits > 8 and table.runs("aten.bmm", scheme)


def _is_learned(node: Node) -> bool:
    while node.op == "call_function" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.op == "get_attr" and isinstance(stored(node), torch.nn.Parameter)


def store_parameters(module: GraphModule) -> None:
    """Gives each layer a stored weight and bias of its own.

    Two calls of one module need two bias scales, and may be followed by two batch norms.
    """
    program, readers = Program(module), count_readers(module)
    for layer in layers(module):
        for role, operand in (("weight", layer.weight), ("bias", layer.bias)):
            if (
                operand
                and program.is_constant(operand)
                and (operand.op != "get_attr" or readers[operand.target] > 1)
            ):
                own = add_constant(layer.node, role, program.constant(operand).clone().contiguous())
                layer.node.replace_input_with(operand, own)
                program.erase(operand)


def simplify_layers(module: GraphModule, choices: Choices) -> None:
    """Also refuses weights that are not finite."""
    store_parameters(module)
    program = Program(module)
    for node in list(module.graph.nodes):
        if is_a(node, "aten.batch_norm"):
            _rewrite_batch_norm(node, program, choices)
        elif is_a(node, "aten.max_pool2d") and len(node.args) == 2 and "stride" not in node.kwargs:
            node.args = (*node.args, node.args[1])  # Partitioners crash on the default stride.
        elif is_a(node, "aten.scaled_dot_product_attention") and program.val(node).dim() == 3:
            _add_head_axis(node, program)
    module.graph.eliminate_dead_code()
    module.recompile()
    for layer in layers(module):
        tensors = [stored(n) for n in (layer.weight, layer.bias) if n and n.op == "get_attr"]
        if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors):
            raise QPassesError(f"The weights of {layer.node.name!r} hold NaN or infinity. Repair the model.")


def _rewrite_batch_norm(norm: Node, program: Program, choices: Choices) -> None:
    """torchao would fold it into a layer too, but even where the layer's output has other users."""
    operands = [argument(norm, name) for name in ("running_mean", "running_var", "weight", "bias")]
    if operands[0] is None or not all(map(program.is_constant, filter(None, operands))):
        return
    mean, variance, gamma, beta = (operand and program.constant(operand) for operand in operands)
    gain = torch.rsqrt(variance + argument(norm, "eps")) * (1 if gamma is None else gamma)
    offset = (0 if beta is None else beta) - mean * gain
    layer, scheme = as_layer(program.input_of(norm)), choices(norm)
    if layer and _can_rescale(layer):
        result = _rescale(layer, gain, offset)
    elif layer or (choices.table.runs("aten.add", scheme) and not choices.table.runs(norm.target, scheme)):
        result = _scale_channels(norm, program, gain, offset)
    else:
        return
    for output in [norm] if isinstance(norm.meta["val"], torch.Tensor) else list(norm.users):
        output.replace_all_uses_with(result)


def _can_rescale(layer: Layer) -> bool:
    return (
        len(layer.node.users) == 1
        and all(n.op == "get_attr" and FROZEN not in n.meta for n in (layer.weight, layer.bias) if n)
        and layer.node.meta["val"].dim() == stored(layer.weight).dim()
    )


def _rescale(layer: Layer, gain: torch.Tensor, offset: torch.Tensor) -> Node:
    weight = stored(layer.weight)
    # As [groups, a, b, taps], where a or b counts the output channels of a group.
    grouped = weight.reshape(layer.groups, weight.shape[0] // layer.groups, weight.shape[1], -1)
    gains = gain.reshape(layer.groups, -1, 1, 1).transpose(1, 1 + layer.axis)
    store(layer.weight, (grouped * gains).reshape(weight.shape).to(weight.dtype))
    bias = offset if layer.bias is None else offset + stored(layer.bias) * gain
    set_bias(layer, bias.to(weight.dtype))
    return layer.node


def _scale_channels(norm: Node, program: Program, gain: torch.Tensor, offset: torch.Tensor) -> Node:
    """A depthwise convolution where there is one: it rounds once, and has a scale for each gain."""
    result = program.input_of(norm)
    value = program.val(result)
    ones = [1] * (value.dim() - 2)

    def call(op: Any, *args: Any) -> Node:
        node = Builder(program, norm).call(op, result, *args)
        node.meta = norm.meta | {"val": node.meta["val"]}
        return node

    def constant(role: str, tensor: torch.Tensor, *shape: int) -> Node:
        return add_constant(norm, role, tensor.reshape(-1, *shape).to(value.dtype))

    if conv := {3: aten.conv1d.default, 4: aten.conv2d.default}.get(value.dim()):
        parameters = constant("gain", gain, 1, *ones), constant("offset", offset)
        return call(conv, *parameters, ones, [0] * len(ones), ones, len(gain))
    result = call(aten.mul.Tensor, constant("gain", gain, *ones))
    return call(aten.add.Tensor, constant("offset", offset, *ones))


def _add_head_axis(attention: Node, program: Program) -> None:
    """Vendors' decompositions take the second axis for heads, and refuse keys of another length."""
    for operand in attention.all_input_nodes:
        if program.val(operand).dim() == 3:
            attention.replace_input_with(
                operand, Builder(program, attention).call(aten.unsqueeze.default, operand, 1)
            )
    attention.meta["val"] = program.faker.call(aten.unsqueeze.default, (attention.meta["val"], 1), {})
    result = Builder(program, attention.next).call(aten.squeeze.dim, attention, 1)
    result.meta = attention.meta | {"val": result.meta["val"]}
    attention.replace_all_uses_with(result, lambda user: user is not result)
