"""Exports a model, and makes of it a private graph that is safe to quantize."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpasses.calibration.batches import Batch
from qpasses.calibration.graphs import (
    add_constant,
    is_a,
    store,
    stored,
    writes,
)
from qpasses.errors import QPassesError
from qpasses.ir import Program, bind

aten = torch.ops.aten
_BREAKS_CODE = re.compile(r'["\\\n\r]')
_FX_CONFIG: Any = torch.fx.experimental._config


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
        with evaluating(model), _FX_CONFIG.patch(backed_size_oblivious=oblivious):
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


@contextmanager
def keeping_state(module: GraphModule) -> Iterator[None]:
    """Undoes what running the module writes into its buffers."""
    written = Program(module).overwritten(module.graph)
    saved = {node: stored(node).clone() for node in written if node.op == "get_attr"}
    yield
    for node, tensor in saved.items():
        store(node, tensor)


def float_graph(program: ExportedProgram) -> GraphModule:
    """The program's function, with no in-place op, and with tensors that nobody else holds."""
    _refuse_training(program.graph_module)
    if name := next(filter(_BREAKS_CODE.search, [*program.state_dict, *program.constants]), None):
        raise QPassesError(f"torch.fx cannot write the name {name!r} in code. Rename that module or tensor.")
    module = _unlift(program)
    _refuse_quantized(Program(module))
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
        given = bind(node)
        training = given.get("train") or given.get("training") or given.get("use_input_stats")
        if given.get("dropout_p") or (
            training and any(map(given.get, ("p", "dropout", "upper", "running_mean")))
        ):
            raise QPassesError(
                f"Node {node.name!r} ({node.target}) is in training mode. Call `model.eval()` before export, "
                "and make functional dropout and batch norm follow `self.training`."
            )


def _refuse_quantized(program: Program) -> None:
    for node in program.nodes():
        conversion = program.conversion(node)
        if conversion and conversion.quantizes and not program.is_constant(node):
            raise QPassesError(
                f"The model's activations are already quantized (node {node.name!r}). Give the float model."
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
