"""Calibration data: whatever the user iterates over, as checked argument tuples."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx._pytree import tree_flatten_spec

from qpasses.errors import QPassesError


class Batch(NamedTuple):
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def read_batches(data: Iterable[Any]) -> Iterator[Batch]:
    if isinstance(data, torch.Tensor | Mapping | str) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise QPassesError(
            f"The data is one {type(data).__name__}, not an iterable of batches. "
            "Put a single batch in a list, or split a tensor with `.split(batch_size)`."
        )
    for index, batch in enumerate(data):
        if isinstance(batch, torch.Tensor):
            yield Batch((batch,), {})
        elif isinstance(batch, tuple | list):
            yield Batch(tuple(batch), {})
        elif isinstance(batch, Mapping):
            yield Batch((), dict(batch))
        else:
            raise QPassesError(
                f"In the data, batch {index} is of type {type(batch).__name__}. "
                "Give a tensor, a tuple of arguments or a dict of keyword arguments."
            )


def flatten(batch: Batch, module: GraphModule, index: int) -> tuple[tuple[Any, ...], list[Any]]:
    """A batch as positional arguments of an unlifted module, and as the values of its placeholders."""
    signature, spec = inspect.signature(module.forward), cast(Any, module._in_spec)
    keywords = spec.child(1).context
    try:
        args = signature.bind(*batch.args, **batch.kwargs).args
        split = len(args) - len(keywords)
        return args, tree_flatten_spec((args[:split], dict(zip(keywords, args[split:], strict=True))), spec)
    except (TypeError, LookupError, RuntimeError) as error:
        raise QPassesError(
            f"The arguments of batch {index} do not fit the model's {signature}: {error}. "
            "Give every batch the same arguments."
        ) from None


def checked(
    batches: Iterable[Batch], program: ExportedProgram, module: GraphModule, start: int = 0
) -> Iterator[tuple[Any, ...]]:
    """Each batch as positional arguments of `module`, once it is known to fit `program`."""
    inputs = [(node.name, node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")]

    def check(index: int, batch: Batch) -> tuple[Any, ...]:
        args, leaves = flatten(batch, module, index)
        sizes: dict[Any, int] = {}
        for (name, expected), given in zip(inputs, leaves, strict=True):
            if fault := _fault(given, expected, sizes, program.range_constraints):
                raise QPassesError(f"In calibration batch {index}, input {name!r} {fault}")
        return args

    return (check(index, batch) for index, batch in enumerate(batches, start))


def _fault(given: Any, expected: Any, sizes: dict[Any, int], ranges: Mapping[Any, Any]) -> str | None:
    if not isinstance(expected, torch.Tensor):
        if isinstance(expected, torch.SymInt) or (not isinstance(given, torch.Tensor) and given == expected):
            return None
        return f"is {given!r:.40}, but export fixed it at {expected!r}. Give every batch that value."
    if not isinstance(given, torch.Tensor):
        return f"is of type {type(given).__name__}. Give a tensor."
    if given.dtype != expected.dtype:
        return f"has dtype {given.dtype}, but the model takes {expected.dtype}. Convert it with `.to()`."
    if given.dim() != expected.dim() or not all(
        _fits(size, wanted, sizes, ranges) for size, wanted in zip(given.shape, expected.shape, strict=True)
    ):
        return (
            f"has shape {tuple(given.shape)}, but the model was exported for {tuple(expected.shape)}. "
            "Give batches of one shape (`drop_last=True`), or allow this one with `dynamic_shapes`."
        )
    if given.is_floating_point() and given.isnan().any():
        return "holds NaN. Remove or repair that batch."
    return None


def _fits(size: int, wanted: int | torch.SymInt, sizes: dict[Any, int], ranges: Mapping[Any, Any]) -> bool:
    if not isinstance(wanted, torch.SymInt) or wanted.node.expr.is_number:
        return size == int(wanted)
    symbol = wanted.node.expr
    limits = ranges.get(symbol)
    # Export records a lower limit of 2 for sizes that may well be 1.
    within = limits is None or limits.lower <= max(size, 2) <= limits.upper
    return bool(within and sizes.setdefault(symbol, size) == size)
