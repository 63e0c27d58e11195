"""Whole programs."""

from collections.abc import Sequence

import torch
from hypothesis import assume
from hypothesis import strategies as st

from qpasses.diagnostics.check import check
from qpasses.errors import QPassesError
from qpasses.ir import FAMILIES
from qpasses.tables import FLOAT, Table, TableLike, load_table
from qpasses.tables.schema import usual_bias
from qpasses.testing.sketch import FORMS, Example, Form, Sketch
from qpasses.testing.strategies.draft import STYLES, Draft, Limits
from qpasses.testing.strategies.numbers import choose, one_in, specs_of
from qpasses.testing.strategies.ops import LAYERS, Layer


def programs(
    table: TableLike | None = None,
    *,
    forms: Form | Sequence[Form] = FORMS,
    max_ops: int = 5,
    strays: bool = False,
) -> st.SearchStrategy[Example]:
    """Examples, each with a `.program`, its `.inputs`, and a `.script` that makes it again.

    Given a table, the ops, encodings, Q/DQ families and shapes are those that its backend takes. With
    `strays` only the encodings are, and those in most programs: the rest is for its passes to mend or refuse.
    """
    chosen = [Sketch(form).form for form in ([forms] if isinstance(forms, str) else forms)]
    if not chosen or max_ops < 0:
        raise QPassesError(
            f"No program has forms={forms!r} and max_ops={max_ops}. Give a form and 0 or more ops."
        )
    return _programs(None if table is None else load_table(table), chosen, max_ops, strays)


@st.composite
def _programs(
    draw: st.DrawFn, table: Table | None, forms: Sequence[Form], max_ops: int, strays: bool
) -> Example:
    mark = table.quantizer_mark if table and not strays else None
    sketch = Sketch(choose(draw, forms), {mark: {"quantized": True}} if mark else None)
    ways = STYLES[choose(draw, ("float", "quantized", "quantized", "mixed", "mixed"))]
    dtype = choose(draw, (*[torch.float32] * 8, torch.float16, torch.bfloat16))
    dynamic = one_in(draw, 7)
    source = None if strays and one_in(draw, 10) else table
    limits = _any_scheme(source, list(FAMILIES), None)
    if table and not strays:
        limits, ways = _within(draw, table, ways)
        dtype, dynamic = dtype if table.any_encoding else torch.float32, dynamic and table.dynamic_shapes
    if not any(spec.bits <= 8 for spec in limits.activations):
        dtype = torch.float32
    draft = Draft(draw, sketch, limits, ways, dtype, dynamic)
    layers = [layer for layer, needs in LAYERS if limits.runs(needs)]
    if layers and max_ops:
        draw(st.lists(_step(draft, layers), min_size=1, max_size=max_ops))

    outputs = list(draft.unread) or [draft.pick()]
    outputs = [draft.read(value) if value.real.is_floating_point() else value for value in outputs]
    extra = draft.choose("", "", "", "activation", "activation", "activation", "weight", "integers")
    if extra == "activation":
        outputs.append(draft.read(draft.pick()))
    elif extra == "weight":
        outputs.append(draft.choose(*draft.weights) if draft.weights else draft.weight([2, 4]))
    elif extra == "integers" and outputs[-1] in draft.conversions:
        outputs.append(draft.conversions[outputs[-1]][0])
    example = sketch.finish(*outputs, writes=draft.writes)
    if table and not strays:  # An op may have limits of its own.
        errors = {f.rule for f in check(example.build(), table).findings if f.severity == "error"}
        assume(errors <= {"nothing-delegated"})
    return example


@st.composite
def _step(draw: st.DrawFn, draft: Draft, layers: Sequence[Layer]) -> None:
    choose(draw, layers)(draft)


def _any_scheme(encodings: Table | None, families: Sequence[str], ops: Table | None) -> Limits:
    activations, weights = specs_of(encodings, constant=False), specs_of(encodings, constant=True)
    return Limits(activations, weights, [usual_bias()], families, ops)


def _within(draw: st.DrawFn, table: Table, ways: Sequence[str]) -> tuple[Limits, Sequence[str]]:
    """A backend runs the encodings of one scheme together, and perhaps nothing in float."""
    if table.any_encoding:
        return _any_scheme(table, table.families, table), ways
    static = [scheme for scheme in table.schemes.values() if scheme.static]
    scheme = choose(draw, static or list(table.schemes.values()))
    if not static:
        ways = STYLES["float"]
    elif not (ways == STYLES["float"] and table.runs("aten.add", FLOAT)):
        ways = [way if way in ("duplicate", "requantize") else "usual" for way in ways]
    activation = scheme.activation or scheme.weight
    return Limits([activation], [scheme.weight], [scheme.bias], table.families, table), ways
