"""Each function adds one op to a draft, spelled as `torch.export` or `to_edge` would spell it."""

import math
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch

from qpasses.testing.sketch import Value
from qpasses.testing.strategies.draft import Draft
from qpasses.testing.strategies.numbers import Shape, divisors

aten = torch.ops.aten
Layer = Callable[[Draft], None]

LAYERS: list[tuple[Layer, Any]] = []
"""Each layer as often as it should be drawn, the plainest first, with an op that it needs."""


def _layer(needs: Any, weight: int = 1) -> Callable[[Layer], Layer]:
    def register(layer: Layer) -> Layer:
        LAYERS.extend([(layer, needs)] * weight)
        return layer

    return register


def _op(draft: Draft, *ops: Any) -> Any:
    return draft.choose(*filter(draft.limits.runs, ops))


def _static(*dims: int) -> Callable[[Shape], bool]:
    return lambda shape: all(isinstance(shape[dim], int) for dim in dims)


def _static_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if isinstance(size, int)]


def _pick_with_dim(draft: Draft) -> tuple[Value, int]:
    x = draft.pick(lambda shape: bool(_static_dims(shape)))
    return draft.read(x), draft.choose(*_static_dims(x.shape))


def _view_op(draft: Draft, op: Any) -> Any:
    name, overload = op.__name__.split(".")
    return getattr(getattr(aten, f"{name}_copy"), overload) if draft.edge else op


def _flatten(draft: Draft, x: Value, op: Any = aten.reshape.default) -> Value:
    first = x.shape[0] if isinstance(x.shape[0], int) else draft.call(aten.sym_size.int, x, 0)
    return draft.call(aten.view_copy.default if draft.edge else op, x, [first, -1])


def _finish(draft: Draft, result: Value, operand: Value) -> None:
    """Quantizers put no Q between an op and its activation, nor always before a reshape or a float op."""
    op, table = result.args[0], draft.limits.table
    tail = draft.choose("", "", "", "", "", "relu", "flatten", "tanh")
    if tail == "relu" and (table is None or table.rule(op).fuses_with(aten.relu)):
        in_place = not draft.edge and draft.one_in(3)
        result = draft.call(aten.relu_.default if in_place else aten.relu.default, result)
    elif tail == "flatten" and table is None:
        result = _flatten(draft, result)
    elif tail == "tanh" and table is None:
        result = draft.call(aten.tanh.default, result)
    _keep(draft, result, op, operand)


def _keep(draft: Draft, result: Value, op: Any, operand: Value) -> None:
    shares = draft.limits.table.rule(op).shares_encoding if draft.limits.table else draft.one_in(4)
    draft.keep(result, operand if shares else None)


def _partner(draft: Draft, x: Value) -> Value:
    """Another operand of the same shape. It may be `x` again, as in a square."""
    alike = [value for value in draft.activations if str(value.shape) == str(x.shape)]
    new = len(_static_dims(x.shape)) == len(x.shape) and draft.one_in(4)
    return draft.input(x.shape) if new else draft.choose(x, *reversed(alike))


@_layer(aten.relu, 3)
def unary(draft: Draft) -> None:
    op = _op(draft, *(f.default for f in (aten.relu, aten.tanh, aten.sigmoid, aten.neg, aten.hardtanh)))
    x = draft.read(draft.pick())
    _finish(draft, draft.call(op, x), x)


@_layer(aten.add, 4)
def binary(draft: Draft) -> None:
    op, source = _op(draft, aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor), draft.pick()
    x, last = draft.read(source), source.shape[-1]
    if draft.one_in(4):
        other = draft.weight([last if isinstance(last, int) else 1], draft.limits.activations)
    else:
        other = draft.read(_partner(draft, source))
    _finish(draft, draft.call(op, x, other), x)


@_layer(aten.linear, 3)
def linear(draft: Draft) -> None:
    x = draft.read(draft.pick(_static(-1), (2, 3)))
    features = draft.choose(x.shape[-1], 1, 2, 4) if x.shape[-1] <= 8 else 2
    weight, bias = draft.weight([features, x.shape[-1]]), draft.bias(features)
    if draft.edge and len(x.shape) == 2 and draft.limits.table is None and not draft.one_in(3):
        weight = draft.call(aten.permute_copy.default, weight, [1, 0])
        call = (aten.addmm.default, bias) if bias else (aten.mm.default,)
        result = draft.call(*call, x, weight)
    else:
        result = draft.call(aten.linear.default, x, weight, *[bias] * bool(bias))
    _finish(draft, result, x)


@_layer(aten.convolution)
def convolution(draft: Draft) -> None:
    x = draft.read(draft.pick(_static(1), (3, 4)))
    positions, channels, kernel = len(x.shape) - 2, draft.choose(1, 2, 4), draft.choose(1, 3)
    weight, bias = draft.weight([channels, x.shape[1], *[kernel] * positions]), draft.bias(channels)
    ones, padding = [1] * positions, [kernel // 2] * positions
    if draft.edge:
        rest = ones, padding, ones, False, [0] * positions, 1
        result = draft.call(aten.convolution.default, x, weight, bias, *rest)
    else:
        result = draft.call((aten.conv1d, aten.conv2d)[positions - 1].default, x, weight, bias, ones, padding)
    _finish(draft, result, x)


@_layer(aten.permute, 3)
def move(draft: Draft) -> None:
    x, dim = _pick_with_dim(draft)
    op = _op(draft, aten.permute.default, aten.view.default, aten.slice.Tensor, aten.clone.default)
    if op is aten.permute.default:
        order = list(range(len(x.shape)))
        result = draft.call(_view_op(draft, op), x, order[dim + 1 :] + order[: dim + 1])
    elif op is aten.slice.Tensor:
        result = draft.call(_view_op(draft, op), x, dim, x.shape[dim] // 2, x.shape[dim])
    else:
        result = _flatten(draft, x) if op is aten.view.default else draft.call(op, x)
    _finish(draft, result, x)


@_layer(aten.cat, 2)
def concatenate(draft: Draft) -> None:
    source = draft.pick(lambda shape: bool(_static_dims(shape)))
    parts = [draft.read(source)]
    for _ in range(draft.choose(1, 2)):
        alike = draft.limits.table and draft.limits.table.rule(aten.cat).shares_encoding
        parts.append(parts[0] if alike else draft.read(_partner(draft, source)))
    result = draft.call(aten.cat.default, parts, draft.choose(*_static_dims(source.shape)))
    _keep(draft, result, aten.cat, parts[0])


@_layer(aten.split_with_sizes, 2)
def several_outputs(draft: Draft) -> None:
    x, dim = _pick_with_dim(draft)
    op, size = _op(draft, aten.split_with_sizes.default, aten.topk.default, aten.max.dim), x.shape[dim]
    if op is aten.split_with_sizes.default:
        sizes = [n for n in (size // 2, size - size // 2) if n]
        parts = draft.call(_view_op(draft, op), x, sizes, dim)
    elif op is aten.max.dim:
        parts = draft.call(op, x, dim, True)
    else:
        parts = draft.call(op, x, (size + 1) // 2, dim)
    for index, part in enumerate(parts.real):
        if part.is_floating_point():
            _keep(draft, draft.call(getitem, parts, index), op, x)
        elif draft.one_in(2):
            draft.unread[draft.call(getitem, parts, index)] = None


@_layer(aten.mean)
def reduce(draft: Draft) -> None:
    x = draft.read(draft.pick())
    op = _op(draft, aten.mean.dim, aten.sum.dim_IntList, aten.softmax.int)
    dim = draft.choose(*range(len(x.shape)))
    if op is aten.softmax.int:
        result = draft.call(aten._softmax.default, x, dim, False) if draft.edge else draft.call(op, x, dim)
    else:
        result = draft.call(op, x, [dim], True)
    _finish(draft, result, x)


@_layer(aten.add)
def state(draft: Draft) -> None:
    """A buffer that each run adds to."""
    source = draft.pick(lambda shape: len(_static_dims(shape)) == len(shape))
    buffer = draft.sketch.buffer(draft.tensor(source.shape))
    total = draft.call(aten.add.Tensor, draft.read(buffer), draft.read(source))
    draft.keep(total)
    draft.writes[buffer] = draft.read(total)


@_layer(aten.neg)
def overwrite(draft: Draft) -> None:
    """An in-place op on a value that is read both before and after it, perhaps through a view."""
    x = draft.read(draft.pick())
    if draft.edge or draft.limits.table:
        return _finish(draft, draft.call(aten.neg.default, x), x)
    value = draft.call(aten.neg.default, x)
    earlier = draft.read(value)
    written = draft.choose(value, earlier)
    draft.call(aten.relu_.default, draft.call(aten.alias.default, written) if draft.one_in(2) else written)
    return draft.keep(draft.call(aten.add.Tensor, earlier, draft.read(value)))


# Norms


def _eps(draft: Draft) -> float:
    return draft.choose(1e-5, 0.25, 1e-3, 1.0, 1e-12)


def _affine(draft: Draft, shape: Sequence[int]) -> list[Value | None]:
    """A weight and a bias, either of which may be absent."""
    given = draft.choose((False, False), (True, True), (True, True), (True, False), (False, True))
    return [draft.weight(shape, draft.limits.activations) if present else None for present in given]


def _finish_norm(draft: Draft, result: Value, x: Value) -> None:
    if isinstance(result.real, torch.Tensor):
        # A view is right only for the strides that it was traced with.
        if result.real.is_contiguous() and draft.limits.table is None and draft.one_in(4):
            return draft.keep(_flatten(draft, result, aten.view.default))
        return _finish(draft, result, x)
    draft.keep(draft.call(getitem, result, 0))
    if index := draft.choose(0, 0, 0, 1, 2) if draft.dtype == torch.float32 else 0:
        draft.keep(draft.call(getitem, result, index))
    return None


@_layer(aten.group_norm, 2)
def group_norm(draft: Draft) -> None:
    x = draft.read(draft.pick(_static(1), (3, 4)))
    (batch, channels, *positions), groups = x.shape, draft.choose(*divisors(x.shape[1]))
    affine, eps = _affine(draft, [channels]), _eps(draft)
    if not draft.edge and x.real[:, ::groups].numel() > 1:
        return _finish_norm(draft, draft.call(aten.group_norm.default, x, groups, *affine, eps), x)
    if not (_static(*range(2, len(x.shape)))(x.shape) and x.real.is_contiguous()):
        x = draft.call(aten.mean.dim, x, list(range(2, len(x.shape))), True)
        x, positions = draft.call(aten.clone.default, x, memory_format=torch.contiguous_format), []
    batch = batch if isinstance(batch, int) else draft.call(aten.sym_size.int, x, 0)
    sizes = batch, channels, math.prod(positions)
    return _finish_norm(draft, draft.call(aten.native_group_norm.default, x, *affine, *sizes, groups, eps), x)


def _trailing(draft: Draft) -> tuple[Value, list[int]]:
    x = draft.read(draft.pick(_static(-1), (2, 4)))
    return x, list(x.shape[-draft.choose(1, 1, 2 if _static(-2)(x.shape) else 1) :])


@_layer(aten.layer_norm, 2)
def layer_norm(draft: Draft) -> None:
    x, shape = _trailing(draft)
    op = aten.native_layer_norm.default if draft.edge else aten.layer_norm.default
    _finish_norm(draft, draft.call(op, x, shape, *_affine(draft, shape), _eps(draft)), x)


@_layer(aten.rms_norm)
def rms_norm(draft: Draft) -> None:
    x, shape = _trailing(draft)
    weight = draft.weight(shape, draft.limits.activations) if draft.one_in(2) else None
    eps = draft.choose(_eps(draft), None)
    _finish_norm(draft, draft.call(aten.rms_norm.default, x, shape, weight, eps), x)


@_layer(aten.instance_norm)
def instance_norm(draft: Draft) -> None:
    x = draft.read(draft.pick(_static(1), (3, 4)))
    affine, running = _affine(draft, [x.shape[1]]), [None, None]
    if stored := draft.one_in(3):
        mean = draft.tensor([x.shape[1]])
        running = [draft.sketch.buffer(mean), draft.sketch.buffer(mean.abs() + 0.125)]  # type: ignore[list-item]
    result = draft.call(aten.instance_norm.default, x, *affine, *running, not stored, 0.1, _eps(draft), False)
    _finish_norm(draft, result, x)
