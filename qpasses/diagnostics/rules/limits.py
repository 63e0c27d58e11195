"""The limits that a table can put on an op: dtypes, rank, arguments, and named conditions."""

import math
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from qpasses.analysis import tensors
from qpasses.diagnostics.rules.call import Call
from qpasses.diagnostics.rules.problem import Problem
from qpasses.ir import is_dequantize, qdq_row
from qpasses.tables import Rule
from qpasses.tables.fields import ConditionName


def broken_limit(call: Call, rule: Rule) -> Problem | None:
    """The first limit of a rule that a call breaks."""
    if rule.tensor_dtypes and (dtype := _foreign_dtype(call, rule)):
        return Problem(
            "unsupported-dtype",
            f"It works on {dtype}, and the backend takes only {', '.join(rule.tensor_dtypes)} here.",
            "Cast to one of those before export, or compute this outside the model.",
        )
    if rule.max_rank and (rank := max(tensor.dim() for tensor in call.tensors)) > rule.max_rank:
        return _needs(f"at most {rule.max_rank} dimensions", f"it has {rank}")
    for name in rule.constant:
        if isinstance(operand := call.operands.get(name), Node) and not call.is_stored(operand):
            return _needs(f"`{name}` to be a stored weight", "it is computed or passed in")
    for name, required in rule.arguments.items():
        if any(value != required for value in _values(call, name)):
            return _needs(f"{name}={required}", f"it is {call.arguments[name]}")
    for name, most in rule.at_most.items():
        if (found := max(_values(call, name), default=0)) > most:
            return _needs(f"{name} to be at most {most}", f"it is {found}")
    for condition in rule.requires:
        wanted, holds = CONDITIONS[condition]
        if not holds(call):
            return _needs(wanted)
    return None


def _needs(wanted: str, detail: str = "") -> Problem:
    remedy = "Change the layer to fit, or accept that it runs on the CPU."
    return Problem("op-limit", f"The backend needs {wanted}.", remedy, detail)


def _foreign_dtype(call: Call, rule: Rule) -> str | None:
    checked = call.tensors
    if isinstance(call.result, tuple | list) and _indices_unused(call):  # They are then never computed.
        checked = call.inputs + tensors(call.result[0])
    if "int32" in rule.tensor_dtypes:  # Such a backend narrows int64 weights.
        nodes = {name: operand for name, operand in call.operands.items() if isinstance(operand, Node)}
        stored = [call.arguments[name] for name, node in nodes.items() if call.is_stored(node)]
        checked = [t for t in checked if t.dtype != torch.int64 or not any(t is s for s in stored)]
    names = (str(tensor.dtype).removeprefix("torch.") for tensor in checked)
    return next((name for name in names if name not in rule.tensor_dtypes), None)


def _values(call: Call, name: str) -> list[Any]:
    """The known numbers in an argument or a measure. Symbolic ones are left out."""
    value = _MEASURES[name](call) if name in _MEASURES else call.arguments.get(name)
    if name == "stride" and not value:  # A pool's stride defaults to its kernel.
        value = call.arguments.get("kernel_size")
    return [v for v in (value if isinstance(value, tuple | list) else [value]) if isinstance(v, int | float)]


def _pair(values: list[Any]) -> list[Any]:
    return values * 2 if len(values) == 1 else values


def _kernel(call: Call) -> list[int]:
    """Its height and width. A one-dimensional convolution runs as a column."""
    if "kernel_size" in call.arguments:
        return _pair(_values(call, "kernel_size"))
    weight = call.arguments.get("weight")
    return [*(weight.shape[2:] if weight is not None else ()), 1, 1][:2]


_MEASURES: dict[str, Callable[[Call], Any]] = {
    "kernel_width": lambda call: _kernel(call)[1],
    "kernel_area": lambda call: math.prod(_kernel(call)),
    "batch": lambda call: call.tensors[0].shape[:1],
    "dimension": lambda call: call.tensors[0].shape[1:],
}


def _dims(call: Call) -> set[int]:
    rank = max(1, *(tensor.dim() for tensor in call.tensors))
    return {dim % rank - rank for dim in _values(call, "dim")}


def _constant_sizes(call: Call) -> bool:
    """A single dynamic size is fine where the model wrote it as -1."""
    sizes = call.arguments.get("size", call.arguments.get("shape"))
    if sizes is None or call.whole:
        return not call.dynamic_shape
    return all(isinstance(size, int) for size in sizes)


def _equal_windows(call: Call) -> bool:
    sizes = zip(reversed(call.tensors[0].shape), reversed(_values(call, "output_size")), strict=False)
    return all(isinstance(whole, int) and part > 0 and whole % part == 0 for whole, part in sizes)


def _even_padding(call: Call) -> bool:
    """Uneven padding is lowered as a separate pad."""
    steps = zip(_kernel(call), _pair(_values(call, "dilation")), strict=False)
    return call.arguments.get("padding") != "same" or all((k - 1) * d % 2 == 0 for k, d in steps)


def _several_inputs(call: Call) -> bool:
    """Lowering merges the DQ nodes of one value."""
    return len({n.args[0] if qdq_row(n.target) else n for n in call.node.all_input_nodes}) > 1


def _indices_unused(call: Call) -> bool:
    return not any(user.target is getitem and user.args[1] and user.users for user in call.node.users)


def _indexed(call: Call) -> list[bool]:
    """For each dimension that an index names, whether it has a tensor rather than `:`."""
    return [index is not None for index in call.arguments.get("indices", ())]


def _plain_long_strides(call: Call) -> bool:
    padded = call.arguments.get("padding") == "same" or any(_values(call, "padding"))
    steps = zip(_pair(_values(call, "stride")), _pair(_values(call, "dilation")), strict=False)
    return all(stride <= 3 or (dilation == 1 and not padded) for stride, dilation in steps)


def _row_or_kept_dims(call: Call) -> bool:
    """A texture holds the batch and the channels on one axis."""
    dims, shape = _dims(call), call.tensors[0].shape
    if dims == {-1}:
        return True
    if len(shape) == 4 and (-4 in dims or (-3 in dims and not _is_one(shape[0]))):
        return False
    return bool(call.arguments.get("keepdim")) and len(dims) in (1, 2) and len(shape) <= 4


def _unbatched_floats(call: Call) -> bool:
    shape = call.tensors[0].shape
    return len(shape) < 4 or _is_one(shape[0]) or any(map(is_dequantize, call.node.all_input_nodes[:1]))


def _is_one(size: int | torch.SymInt) -> bool:
    """Comparing a symbolic size would add a guard to the caller's program."""
    return isinstance(size, int) and size == 1


def _stride_within_kernel(call: Call) -> bool:
    return all(s <= k for s, k in zip(_pair(_values(call, "stride")), _kernel(call), strict=False))


def _undilated_strides(call: Call) -> bool:
    return 1 in (max(_values(call, "stride"), default=1), max(_values(call, "dilation"), default=1))


def _ungrouped_per_channel(call: Call) -> bool:
    weight = call.operands.get("weight")
    row = qdq_row(weight.target) if isinstance(weight, Node) else None
    return call.arguments.get("groups", 1) == 1 or row is None or row[0].name != "per_channel"


CONDITIONS: dict[ConditionName, tuple[str, Callable[[Call], bool]]] = {
    "called_directly": ("the model to call this op itself", lambda call: call.whole is None),
    "constant_sizes": ("fixed target sizes, or -1", _constant_sizes),
    "equal_windows": ("an output size that divides the input's", _equal_windows),
    "even_padding": ('an odd kernel with padding="same"', _even_padding),
    "final_index": ("no `:` after the index tensor", lambda call: all(_indexed(call)[-1:])),
    "four_dims": ("an input of four dimensions", lambda call: call.tensors[0].dim() == 4),
    "global_pool": ("a 1x1 output", lambda call: _values(call, "output_size") == [1, 1]),
    "indices_unused": ("the indices to go unused", _indices_unused),
    "last_dim": ("`dim` to be the last dimension", lambda call: _dims(call) == {-1}),
    "leading_indices": ("the indices to start at the first dimension", lambda call: all(_indexed(call))),
    "no_cropping": ("padding that is not negative", lambda call: min(_values(call, "pad"), default=0) >= 0),
    "one_normalized_dim": (
        "to normalize one dimension",
        lambda call: len(_values(call, "normalized_shape")) < 2,
    ),
    "plain_long_strides": ("no padding or dilation with a stride above 3", _plain_long_strides),
    "row_or_kept_dims": (
        "to reduce the last dimension, or one or two others with keepdim",
        _row_or_kept_dims,
    ),
    "same_dtype": ("the dtype to stay the same", lambda call: len({t.dtype for t in call.tensors}) == 1),
    "several_inputs": ("at least two different inputs", _several_inputs),
    "spatial_dims": ("to reduce the last two dimensions", lambda call: _dims(call) == {-1, -2}),
    "static_shapes": ("static shapes for this op", lambda call: not call.dynamic_shape),
    "stride_within_kernel": ("a stride no longer than the kernel", _stride_within_kernel),
    "unbatched_floats": ("a batch of one, or a quantized input", _unbatched_floats),
    "undilated_strides": ("a stride of 1 with dilation", _undilated_strides),
    "ungrouped_per_channel": ("per-tensor weights when groups > 1", _ungrouped_per_channel),
}
