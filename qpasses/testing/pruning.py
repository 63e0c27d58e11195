"""Shrinks a failing program as a graph.

Hypothesis shrinks the choices that drew it. That makes shapes and numbers plain, but it can seldom drop an
early op, since every later choice then means something else.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx.node import map_aggregate

from qpasses.ir import qdq_row
from qpasses.testing.sketch import Example, Outline, Sketch, Value


def smaller(example: Example, keep_quantized: bool) -> Iterator[Example]:
    """Programs with fewer nodes, the boldest cuts first. With `keep_quantized`, only a DQ replaces a DQ."""
    if (outline := example.outline) is None:
        return
    seen = {example.script}
    for cut, substitutes in _cuts(outline, keep_quantized):
        try:
            candidate = _replay(cut, substitutes)
        except (RuntimeError, AssertionError, ValueError):  # An op may not take its new operand.
            continue
        assert candidate.outline
        if _size(candidate.outline) < _size(outline) and candidate.script not in seen:
            seen.add(candidate.script)
            yield candidate


def _size(outline: Outline) -> int:
    return len(outline.values) + len(outline.outputs) + len(outline.writes)


def _cuts(outline: Outline, keep_quantized: bool) -> Iterator[tuple[Outline, Mapping[Value, Value | None]]]:
    """Each outline comes with values to replace: by another, or by an input that holds the same."""

    def alike(a: Value, b: Value | None) -> bool:
        return not keep_quantized or _is_dequantize(a) == (b is not None and _is_dequantize(b))

    tensors = [value for value in outline.values if isinstance(value.real, Tensor)]
    computed = [value for value in tensors if value.method == "call" and value.real.is_floating_point()]
    for value in computed:
        if alike(outline.outputs[0], value):
            yield replace(outline, outputs=[value], writes={}), {}
    for position in range(len(outline.outputs) if len(outline.outputs) > 1 else 0):
        yield replace(outline, outputs=[v for i, v in enumerate(outline.outputs) if i != position]), {}
        output, outputs = outline.outputs[position], list(outline.outputs)
        for earlier in filter(computed.__contains__, _needed([output])[:-1]):
            if alike(output, earlier):
                yield replace(outline, outputs=[*outputs[:position], earlier, *outputs[position + 1 :]]), {}
    for buffer in outline.writes:
        yield replace(outline, writes={b: new for b, new in outline.writes.items() if b is not buffer}), {}
    for value in reversed(computed):
        if alike(value, None) and len(_dynamic_dims(value)) < 2:
            yield outline, {value: None}
    for value in reversed([value for value in tensors if value.method == "call"]):
        for earlier in _needed([value])[:-1]:
            if _type(earlier) == _type(value) and alike(value, earlier):
                yield outline, {value: earlier}
    for value in filter(_writes, outline.values):
        yield replace(outline, values=[other for other in outline.values if other is not value]), {}


def _replay(outline: Outline, substitutes: Mapping[Value, Value | None]) -> Example:
    ends = [*outline.outputs, *outline.writes, *outline.writes.values()]
    needed = set(_needed(ends, substitutes))
    for value in filter(_writes, outline.values):
        if needed & set(_needed([value], substitutes)):
            needed.update(_needed([value], substitutes))
    sketch, new = Sketch(outline.form, outline.custom), dict[Value, Value]()
    for value in filter(needed.__contains__, outline.values):
        if value not in substitutes:
            args, kwargs = map_aggregate(
                (value.args, value.kwargs), lambda v: new[v] if isinstance(v, Value) else v
            )
            new[value] = getattr(sketch, value.method)(*args, **kwargs)
        elif earlier := substitutes[value]:
            new[value] = new[earlier]
        else:
            new[value] = sketch.input(value.real.contiguous().clone(), *_dynamic_dims(value))
    writes = {new[buffer]: new[value] for buffer, value in outline.writes.items()}
    return sketch.finish(*(new[value] for value in outline.outputs), writes=writes)


def _needed(ends: Sequence[Value], substitutes: Mapping[Value, Value | None] = {}) -> list[Value]:
    """The values, and all that they are computed from, operands first."""
    found: dict[Value, None] = {}

    def visit(value: object) -> None:
        if isinstance(value, Value) and value not in found:
            map_aggregate(substitutes.get(value, (value.args, value.kwargs)), visit)  # type: ignore[type-var]
            found[value] = None

    map_aggregate(list(ends), visit)  # type: ignore[type-var]
    return list(found)


def _type(value: Value) -> str:
    return str((value.real.dtype, value.shape)) if isinstance(value.real, Tensor) else ""


def _dynamic_dims(value: Value) -> list[int]:
    """Where the dynamic size is. A size that is computed from it counts twice, as no input can have one."""
    sizes = [(dim, size) for dim, size in enumerate(value.shape) if not isinstance(size, int)]
    return [dim for dim, size in sizes for _ in range(1 if size.node.expr.is_symbol else 2)]


def _is_dequantize(value: Value) -> bool:
    row = qdq_row(value.args[0]) if value.method == "call" else None
    return bool(row and not row[1])


def _writes(value: Value) -> bool:
    schema = getattr(value.args[0], "_schema", None)
    return bool(schema and schema.is_mutable)
