"""Exact rewrites that bring a float graph into the form that quantizers and backends handle best."""

import torch
from torch.fx import GraphModule, Node

from qpasses.calibration.batch_norms import rewrite_batch_norm
from qpasses.calibration.graphs import (
    FROZEN,
    add_constant,
    count_readers,
    is_a,
    is_float,
    layers,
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
        if node.op == "call_function" and node.users and node not in returned and _is_worth_storing(node):
            node.replace_all_uses_with(add_constant(node, "value", program.constant(node).clone()))
            program.erase(node)


def _is_worth_storing(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.numel() > _MOST_FOLDED:
        return False
    # Integers stay ops, which Arm narrows to 32 bits along with the model's inputs.
    return value.is_floating_point() or value.dtype == torch.bool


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
    """Rewrites the ops that vendors mishandle, and refuses weights that are not finite."""
    store_parameters(module)
    program = Program(module)
    for node in list(module.graph.nodes):
        if is_a(node, "aten.batch_norm"):
            rewrite_batch_norm(node, program, choices)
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


def _add_head_axis(attention: Node, program: Program) -> None:
    """Vendors' decompositions take the second axis for heads, and refuse keys of another length."""
    for operand in attention.all_input_nodes:
        if program.val(operand).dim() == 3:
            with_head = Builder(program, attention).call(aten.unsqueeze.default, operand, 1)
            attention.replace_input_with(operand, with_head)
    attention.meta["val"] = program.faker.call(aten.unsqueeze.default, (attention.meta["val"], 1), {})
    result = Builder(program, attention.next).call(aten.squeeze.dim, attention, 1)
    result.meta = attention.meta | {"val": result.meta["val"]}
    attention.replace_all_uses_with(result, lambda user: user is not result)
