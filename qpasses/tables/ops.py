"""Op names: how a table spells them, and which spellings are the same op."""

import importlib
from functools import cache
from operator import attrgetter
from typing import Any

from qpasses.errors import suggest

# Importing these registers the ops of a namespace.
_DEFINED_IN = {
    "quantized_decomposed": "executorch.exir.passes._quant_patterns_and_replacements",
    "torchao": "torchao.quantization.quant_primitives",
    "dim_order_ops": "executorch.exir.passes.dim_order_ops_registry",
}

# One op under several names, beyond its in-place and `_copy` forms. A rule for one is a rule for all.
_SYNONYMS = {
    "aten.abs": "absolute",
    "aten.alias": "detach lift_fresh",
    "aten.batch_norm": "native_batch_norm _native_batch_norm_legit_no_training",
    "aten.cat": "concat concatenate",
    "aten.clamp": "clip",
    "aten.div": "divide true_divide",
    "aten.group_norm": "native_group_norm",
    "aten.layer_norm": "native_layer_norm",
    "aten.log_softmax": "_log_softmax",
    "aten.max_pool2d": "max_pool2d_with_indices",
    "aten.max_pool3d": "max_pool3d_with_indices",
    "aten.mul": "multiply",
    "aten.neg": "negative",
    "aten.rms_norm": "_fused_rms_norm",
    "aten.softmax": "_softmax",
    "aten.sub": "subtract",
    "aten.to": "_to_copy type_as dim_order_ops._to_dim_order_copy",
    "aten.clone": "dim_order_ops._clone_dim_order",
    "aten.view": "_unsafe_view",
}

# Special cases of a more general op. They follow its rule unless the table gives them their own.
_SPECIAL_CASES = {
    "aten._adaptive_avg_pool2d": "adaptive_avg_pool2d adaptive_avg_pool1d",
    "aten.avg_pool2d": "avg_pool1d",
    "aten.bmm": "matmul",
    "aten.cat": "stack hstack vstack",
    "aten.clamp": "clamp_min clamp_max",
    "aten.clone": "contiguous dropout feature_dropout",
    "aten.constant_pad_nd": "pad",
    "aten.convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "aten.expand": "expand_as broadcast_to",
    "aten.full": "zeros ones new_full new_zeros new_ones",
    "aten.full_like": "zeros_like ones_like fill",
    "aten.hardtanh": "relu6",
    "aten.max_pool2d": "max_pool1d",
    "aten.permute": "transpose t numpy_T mT movedim moveaxis swapaxes swapdims",
    "aten.pow": "square",
    "aten.repeat": "tile",
    "aten.slice": "narrow",
    "aten.split_with_sizes": "split chunk unbind",
    "aten.sub": "rsub",
    "aten.view": "reshape reshape_as view_as flatten unflatten",
}

# Synonyms whose overloads have different names, so that a rule covers them all.
_OVERLOADS_DIFFER = {"aten.batch_norm", "aten.log_softmax", "aten.softmax", "aten.to"}

# Edge ops that people know by another name. A table that lists only that name means these too.
USUAL_SOURCE = {"aten.convolution": "aten.conv2d", "aten._adaptive_avg_pool2d": "aten.adaptive_avg_pool2d"}


def _invert(groups: dict[str, str]) -> dict[str, str]:
    return {n if "." in n else f"aten.{n}": head for head, names in groups.items() for n in names.split()}


_SYNONYM_OF, _SPECIAL_CASE_OF = _invert(_SYNONYMS), _invert(_SPECIAL_CASES)


def op_name(op: Any) -> str:
    """`aten.add.Tensor` for an ATen or edge overload, and `aten.add` for a packet."""
    if isinstance(op, str):
        return op
    if packet := getattr(op, "_qualified_op_name", None):
        return str(packet).replace("::", ".")
    if schema := getattr(op, "_schema", None):
        return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
    return f"{getattr(op, 'namespace', 'operator')}.{getattr(op, '__name__', op)}"


def canonical(name: str) -> str:
    """The name under which a table files an op: `aten.permute` for `aten.permute_copy`, and so on."""
    namespace, packet, *overload = name.split(".")
    if namespace == "aten" and not packet.endswith("__"):
        packet = packet.removesuffix("_")
        if packet not in ("_to_copy", "index_copy"):
            packet = packet.removesuffix("_copy")
    name = _SYNONYM_OF.get(f"{namespace}.{packet}", f"{namespace}.{packet}")
    return name if name in _OVERLOADS_DIFFER else ".".join([name, *overload])


@cache
def own_names(op: Any) -> tuple[str, ...]:
    """An op's canonical names: its overload's, if it is one, and its packet's."""
    name = canonical(op_name(op))
    return tuple(dict.fromkeys([name, ".".join(name.split(".")[:2])]))


@cache
def lookup_names(op: Any) -> tuple[str, ...]:
    """The names whose rule an op may follow, the most specific first."""
    names = own_names(op)
    return (*names, _SPECIAL_CASE_OF[names[-1]]) if names[-1] in _SPECIAL_CASE_OF else names


def is_a(op: Any, *names: str) -> bool:
    """Whether an op is one of these canonical ops, or a special case of one."""
    return any(name in names for name in lookup_names(op))


def register_quantization_ops() -> None:
    for module in _DEFINED_IN.values():
        importlib.import_module(module)


def find_op(text: str) -> Any:
    """The overload or packet that a user named, in any letter case and with any usual prefix."""
    name = text.strip().lower().replace("::", ".")
    for prefix in ("torch.ops.", "executorch.exir.dialects.edge._ops.", "exir_ops.edge."):
        name = name.removeprefix(prefix)
    namespace, _, rest = name.partition(".")
    packet_name, _, overload = rest.partition(".")
    if namespace in _DEFINED_IN:
        importlib.import_module(_DEFINED_IN[namespace])
    if (packet := _find_packet(namespace, packet_name)) is None:
        advice = suggest(name if rest else f"aten.{name}", _packet_names())
        if rest and namespace != "aten":
            advice += " Register a custom op before loading its table."
        raise ValueError(f"unknown op {text!r}. {advice}")
    if not overload:
        return packet
    if match := next((o for o in packet.overloads() if o.lower() == overload), None):
        return getattr(packet, match)
    raise ValueError(
        f"unknown overload {text!r}. {suggest(text, (f'{packet}.{o}' for o in packet.overloads()))}"
    )


def _find_packet(namespace: str, name: str) -> Any:
    import torch

    if namespace.isidentifier() and name.isidentifier() and f"{namespace}{name}".isascii():
        packet = getattr(getattr(torch.ops, namespace, None), name, None)
        if isinstance(packet, torch._ops.OpOverloadPacket):
            return packet
    capitalized = (known for known in _packet_names() if known.lower() == f"{namespace}.{name}")
    return next((attrgetter(known)(torch.ops) for known in capitalized), None)


def _packet_names() -> set[str]:
    import torch

    return {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


def filed_name(text: str) -> str:
    """The canonical name of the op that a user named."""
    return canonical(op_name(find_op(text)))


def _overloads(name: str) -> list[Any]:
    try:
        op = find_op(name)
    except ValueError:  # An in-place op need not have the functional form that it is filed under.
        return []
    return [getattr(op, overload) for overload in op.overloads()] if name.count(".") == 1 else [op]


def argument_names(name: str) -> set[str]:
    """The arguments of any overload of an op."""
    return {argument.name for op in _overloads(name) for argument in op._schema.arguments}


def preservable(name: str) -> list[Any]:
    """The overloads of an op that `to_edge` can keep whole: those on tensors that neither write nor alias."""
    return [
        op
        for op in _overloads(name)
        if not any(a.alias_info for a in op._schema.arguments)
        and any(str(result.type) in ("Tensor", "List[Tensor]") for result in op._schema.returns)
    ]
