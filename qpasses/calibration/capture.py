"""Exports a model, and makes of it a private graph that is safe to quantize."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpasses.calibration.batches import Batch
from qpasses.calibration.graphs import (
    FROZEN,
    add_constant,
    argument,
    as_layer,
    is_a,
    layers,
    set_bias,
    store,
    stored,
    writes,
)
from qpasses.errors import QPassesError
from qpasses.ir import Builder, Program

aten = torch.ops.aten


def export(model: Any, sample: Sequence[Batch], dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise QPassesError("The model is already exported. Give `dynamic_shapes` to torch.export.export.")
        return model
    if not isinstance(model, torch.nn.Module):
        raise QPassesError(f"The model must be a Module or an ExportedProgram, not {type(model).__name__}.")
    # Export takes a size of 1 for a constant, and one tensor passed twice for one input.
    index = 0 if dynamic_shapes is None else min(range(len(sample)), key=lambda i: _ones(sample[i]))
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(sample[index]))
    oblivious = dynamic_shapes is not None and any(
        isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (1,)
        for leaf in pytree.tree_leaves(sample[index])
    )
    try:
        with evaluating(model), torch.fx.experimental._config.patch(backed_size_oblivious=oblivious):
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise QPassesError(
            f"torch.export failed on calibration batch {index}. A batch must hold the model's arguments and "
            f"no labels, with the shapes and dtypes that it takes. {type(error).__name__}: {error}"
        ) from error


def _ones(batch: Batch) -> int:
    return sum(leaf.shape.count(1) for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor))


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Sets the flags alone, since some modules rewrite their weights in `train()`."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def float_graph(program: ExportedProgram) -> GraphModule:
    """The program's function, with no in-place op, and with tensors that nobody else holds."""
    _refuse_training(program.graph_module)
    module = _unlift(program)
    if not _make_functional(module):
        module = _unlift(program.run_decompositions({}))
    for node in list(module.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif is_a(node, "export.access_subclass_inner_tensor") and type(_inner_tensor(node)) is torch.Tensor:
            node.replace_all_uses_with(add_constant(node, "value", _inner_tensor(node)))
        if "custom" in node.meta:  # Quantizers write into it, and it is the program's.
            node.meta["custom"] = dict(node.meta["custom"])
    module.graph.eliminate_dead_code()
    # Vendors' passes write into constants, and calibration into mutable buffers.
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := stored(node), torch.Tensor):
            store(node, tensor.detach().clone())
    return module


def _inner_tensor(node: Any) -> Any:
    """A part of a tensor subclass, such as the scales of a weight that torchao has quantized."""
    return stored(node) if node.op == "get_attr" else getattr(_inner_tensor(node.args[0]), node.args[1])


def _unlift(program: ExportedProgram) -> GraphModule:
    unlifted = program.module(check_guards=False)
    module = GraphModule(unlifted, unlifted.graph)  # The same, less the hooks that check every call.
    module.meta.update(unlifted.meta)
    return module


def _refuse_training(module: GraphModule) -> None:
    graphs = (child.graph for child in module.modules() if isinstance(child, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        drops = argument(node, "train") and (argument(node, "p") or argument(node, "dropout"))
        updates = argument(node, "training") and argument(node, "running_mean") is not None
        if drops or updates or argument(node, "dropout_p"):
            raise QPassesError(
                f"Node {node.name!r} ({node.target}) is in training mode. Call `model.eval()` before export, "
                "and make functional dropout and batch norm follow `self.training`."
            )


def _make_functional(module: GraphModule) -> bool:
    """Respells the in-place ops whose writes nothing else sees. False if the graph needs retracing.

    Q/DQ copy their tensor, so a write through an alias would be lost without a sign.
    """
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    for node in order:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and "wrap_with" in node.target.name():
            return False  # Quantizers do not look inside no_grad and autocast blocks.
        if not writes(node):
            continue
        target: Any = node.args[0]
        packet, _, overload = node.target.__name__.partition(".")
        pure = getattr(getattr(aten, packet.removesuffix("_"), None), overload, None)
        if pure in (None, node.target) or target.op != "call_function" or _aliases(target):
            return False
        if any(order[user] > order[node] or _aliases(user) for user in target.users if user is not node):
            return False
        dtypes = {
            n.meta["val"].dtype for n in node.all_input_nodes if isinstance(n.meta["val"], torch.Tensor)
        }
        if len(dtypes) > 1:
            return False  # Only the pure op would promote its result.
        node.target = pure
    return True


def _aliases(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is None or any(result.alias_info for result in schema.returns) or is_a(node, "aten.clone")


def simplify_layers(module: GraphModule) -> None:
    """Gives each layer a stored weight and bias of its own, with its batch norm folded in.

    Two calls of one module need two bias scales, and may be followed by two batch norms.
    """
    program = Program(module)
    readers = Counter(node.target for node in module.graph.find_nodes(op="get_attr") for _ in node.users)
    for layer in layers(module):
        for role, operand in (("weight", layer.weight), ("bias", layer.bias)):
            if (
                operand
                and program.is_constant(operand)
                and (operand.op != "get_attr" or readers[operand.target] > 1)
            ):
                own = add_constant(layer.node, role, program.constant(operand).clone().contiguous())
                layer.node.replace_input_with(operand, own)
    for node in list(module.graph.nodes):
        if is_a(node, "aten.batch_norm") and as_layer(node.args[0]):
            _fold_batch_norm(node, program)
    module.graph.eliminate_dead_code()
    module.recompile()


def _fold_batch_norm(norm: Node, program: Program) -> None:
    """torchao would fold it too, but even where the layer's output has other users."""
    layer = as_layer(norm.args[0])
    operands = [argument(norm, name) for name in ("running_mean", "running_var", "weight", "bias")]
    if layer is None or operands[0] is None or not all(map(program.is_constant, filter(None, operands))):
        return
    mean, variance, gamma, beta = (operand and program.constant(operand) for operand in operands)
    gain = torch.rsqrt(variance + argument(norm, "eps")) * (1 if gamma is None else gamma)
    offset = (0 if beta is None else beta) - mean * gain
    value = layer.node.meta["val"]
    if (
        len(layer.node.users) == 1
        and all(n.op == "get_attr" and FROZEN not in n.meta for n in (layer.weight, layer.bias) if n)
        and value.dim() == stored(layer.weight).dim()
    ):
        weight = stored(layer.weight)
        # As [groups, a, b, taps], where a or b counts the output channels of a group.
        grouped = weight.reshape(layer.groups, weight.shape[0] // layer.groups, weight.shape[1], -1)
        gains = gain.reshape(layer.groups, -1, 1, 1).transpose(1, 1 + layer.axis)
        store(layer.weight, (grouped * gains).reshape(weight.shape).to(weight.dtype))
        bias = offset if layer.bias is None else offset + stored(layer.bias) * gain
        set_bias(layer, bias.to(weight.dtype))
        result = layer.node
    else:
        result = layer.node
        for op, role, operand in ((aten.mul.Tensor, "gain", gain), (aten.add.Tensor, "offset", offset)):
            constant = add_constant(norm, role, operand.reshape(-1, *[1] * (value.dim() - 2)).to(value.dtype))
            result = Builder(program, norm).call(op, result, constant)
            result.meta = norm.meta | {"val": value}
    for output in [norm] if isinstance(norm.meta["val"], torch.Tensor) else list(norm.users):
        output.replace_all_uses_with(result)
