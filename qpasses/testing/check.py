"""`check_pass`: looks for a program on which a pass breaks a law, and shrinks it."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from qpasses.diagnostics.blocks import count
from qpasses.diagnostics.hosting import (
    NotAPassError,
    apply,
    each_program,
    fresh_copy,
    name_of,
    require_passes,
)
from qpasses.errors import QPassesError, suggest
from qpasses.passes.annotate_quant_attrs import AnnotateQuantAttrs
from qpasses.passes.base import Pass, TablePass
from qpasses.passes.fold_qdq import FoldQDQ
from qpasses.passes.insert_io_qdq import InsertIOQDQ
from qpasses.passes.legalize_qdq import LegalizeQDQ
from qpasses.passes.pipeline import Pipeline
from qpasses.passes.quantize_io import QuantizeIO
from qpasses.passes.unfold_qdq import UnfoldQDQ
from qpasses.tables import TableLike
from qpasses.testing import strategies
from qpasses.testing.laws import ABOUT_CHANGES, LAWS, TOLERANCE, Law, runs
from qpasses.testing.pruning import smaller
from qpasses.testing.sketch import FORMS, Example, Sketch
from qpasses.testing.trial import Subject, Trial

_EXACT = (AnnotateQuantAttrs, FoldQDQ, InsertIOQDQ, LegalizeQDQ, QuantizeIO, UnfoldQDQ)
_SHRINKING_SECONDS = 10
_PRUNING_SECONDS = 5
# After this many examples Hypothesis mostly varies earlier ones. New programs find faults far sooner.
_BATCH = 10

_Given = Example | ExportedProgram
Laws = str | Law | Iterable[str | Law]


class BrokenLaw(AssertionError):
    def __init__(self, passes: str, law: str, fault: str, example: Example) -> None:
        self.law, self.fault, self.example, self.script = law, fault, example, example.script
        super().__init__(
            f"{passes} breaks the law {law!r}. {fault}\n\n"
            f"# The smallest program found. To try it again: check_pass(..., example)\n{self.script}"
        )


@dataclass(frozen=True)
class Summary:
    passes: str
    laws: tuple[str, ...]
    examples: int
    changed: int
    refused: int
    crashed: int
    """Above zero only if the law "runs" was skipped."""

    def __str__(self) -> str:
        crashes = f", and crashed on {self.crashed:,}" if self.crashed else ""
        return (
            f"{self.passes} holds {', '.join(self.laws)} on {count(self.examples, 'example')}. "
            f"It changed {self.changed:,} and refused {self.refused:,}{crashes}."
        )


def check_pass(
    pass_: Any,
    programs: st.SearchStrategy[Example] | _Given | Iterable[_Given] | None = None,
    *,
    table: TableLike | None = None,
    given: Any = None,
    laws: Laws = tuple(LAWS),
    skip: Laws = (),
    tolerance: float | None = None,
    refusals: type[Exception] | Iterable[type[Exception]] = (QPassesError, NotImplementedError),
    examples: int = 300,
    seed: int | None = 0,
) -> Summary:
    """Raises an AssertionError, with the smallest program found, if the pass breaks a law.

    `programs` replaces the generated ones, and `table` keeps those to what a backend takes. `given` is
    passes to run first. `laws` takes names from `LAWS` and functions of a `Trial`; "runs" holds unless it is
    in `skip`. `tolerance` is how far each op may be off, relative to its largest value: 0 is bit for bit.
    `refusals` are the errors by which the pass declines a program. A `seed` of None is new each time.
    """
    require_passes([pass_] if given is None else [given, pass_])
    if not isinstance(examples, int) or examples < 1:
        raise QPassesError(f"`examples` is {examples!r}. Give a whole number, 1 or more.")
    subject = _subject(pass_, given, table, tolerance, refusals)
    skipped = _laws(skip)
    chosen = [law for law in dict.fromkeys([runs, *_laws(laws)]) if law not in skipped]
    search = _Search(subject, chosen, examples)
    for strategy in _strategies(programs, subject, table):
        search.run(strategy, seed)
    if not search.counts:
        raise QPassesError("No program could be generated. Loosen `programs`, or list more ops in the table.")
    if programs is None:  # Pruning would take no notice of a strategy's own filters.
        search.prune(keep_quantized=table is not None)
    if search.failure:
        law, error, example = search.failure
        known = type(error) is AssertionError
        fault = str(error) if known else f"{type(error).__name__}: {error}"
        raise BrokenLaw(name_of(pass_), name_of(law), fault, example) from error.__cause__ if known else error

    counts = search.counts
    outcomes = counts["changed"], counts["refused"], counts["crashed"]
    summary = Summary(name_of(pass_), tuple(map(name_of, chosen)), counts.total(), *outcomes)
    print(summary)
    if not summary.changed:
        advice = "Give `programs` that it acts on, or the passes that it needs first as `given`."
        warnings.warn(f"{summary.passes} changed no example, so little was tested. {advice}", stacklevel=2)
    return summary


class _Stop(BaseException):
    """Ends a search. Hypothesis would take any `Exception` for a finding."""


class _Failure(NamedTuple):
    law: Law
    error: Exception
    example: Example


@dataclass
class _Search:
    subject: Subject
    laws: Sequence[Law]
    examples: int
    counts: Counter[str] = field(default_factory=Counter)
    failure: _Failure | None = None
    misuse: NotAPassError | None = None
    deadline: float = math.inf
    calls: int = 0
    passed: set[str] = field(default_factory=set)

    def run(self, programs: st.SearchStrategy[Example], seed: int | None) -> None:
        random, phases = Random(seed), (hypothesis.Phase.generate, hypothesis.Phase.shrink)
        settings = hypothesis.settings(max_examples=_BATCH, database=None, deadline=None, phases=phases)
        while not (self.failure or self.misuse) and (tried := self.counts.total()) < self.examples:
            self.calls = 0
            # A pass that keeps state between calls is flaky, but its first failure stands.
            with suppress(NoSuchExample, Unsatisfiable, Flaky, _Stop):
                hypothesis.find(programs, self._fails, settings=settings, random=Random(random.random()))
            if self.calls < _BATCH or self.counts.total() == tried:  # The strategy has no more to give.
                break
        if self.misuse:
            raise self.misuse

    def prune(self, keep_quantized: bool) -> None:
        self.deadline = time.monotonic() + _PRUNING_SECONDS
        with suppress(_Stop):
            while self.failure and any(map(self._fails, smaller(self.failure.example, keep_quantized))):
                pass

    def _fails(self, example: Example) -> bool:
        if time.monotonic() > self.deadline or (not self.failure and self.counts.total() == self.examples):
            raise _Stop
        self.calls += 1
        if example.outline and example.script in self.passed:
            return False
        try:
            trial = Trial(self.subject, example)
        except NotAPassError as misuse:
            self.misuse = misuse
            raise _Stop from None
        self.counts[_outcome(trial)] += 1
        for law in [self.failure.law] if self.failure else self.laws:
            error = _breach(law, trial)
            if error and (not self.failure or _kind(error) is _kind(self.failure.error)):
                self.failure = _Failure(law, error, example)
                self.deadline = min(self.deadline, time.monotonic() + _SHRINKING_SECONDS)
                return True
        self.passed.add(example.script)
        return False


def _outcome(trial: Trial) -> str:
    if trial.refused:
        return "refused"
    if trial.error:
        return "crashed"
    return "changed" if trial.changed else "unchanged"


def _kind(error: BaseException) -> type:
    """Shrinking keeps to one kind of failure, so as not to slip from one fault to another."""
    return type(error.__cause__ or error)


def _breach(law: Law, trial: Trial) -> Exception | None:
    if not trial.prepared or (trial.error and law not in (runs, LAWS["untouched"])):
        return None
    if law in ABOUT_CHANGES and not trial.changed:
        return None
    try:
        return AssertionError("It returned False.") if law(trial) is False else None
    except Exception as error:
        return error


def _laws(laws: Laws) -> list[Law]:
    found = []
    for law in [laws] if isinstance(laws, str) or not isinstance(laws, Iterable) else laws:
        if not callable(law) and str(law) not in LAWS:
            raise QPassesError(f"There is no law {law!r}. {suggest(str(law), LAWS)}")
        found.append(law if callable(law) else LAWS[law])
    return found


def _leaves(passes: Any) -> Iterator[Any]:
    if isinstance(passes, Pipeline | list | tuple):
        for member in getattr(passes, "passes", passes):
            yield from _leaves(member)
    elif passes is not None:
        yield passes


def _subject(
    passes: Any, given: Any, table: TableLike | None, tolerance: float | None, refusals: Any
) -> Subject:
    leaves = [*_leaves(given), *_leaves(passes)]
    if tolerance is None:
        tolerance = 0 if all(isinstance(leaf, _EXACT) for leaf in leaves) else TOLERANCE
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise QPassesError(
            f"`tolerance` is {tolerance!r}. Give a fraction such as 1e-5, or 0 for bit for bit."
        )
    refusals = tuple(refusals) if isinstance(refusals, Iterable) else (refusals,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in refusals):
        raise QPassesError("`refusals` takes exception classes, such as NotImplementedError.")
    if given is None:
        given = _prerequisites(leaves[0] if leaves else None, table)
    tables = {p.backend.name: p.backend for p in (*_leaves(given), *leaves) if isinstance(p, TablePass)}
    ours = all(isinstance(leaf, Pass) for leaf in leaves)
    return Subject(passes, given, tolerance, refusals, ours, tables)


def _prerequisites(first: Any, table: TableLike | None) -> list[Pass]:
    order = [AnnotateQuantAttrs, FoldQDQ, InsertIOQDQ, UnfoldQDQ]
    earlier = order[: order.index(type(first))] if type(first) in order else []
    return [kind(getattr(first, "backend", table or "generic")) for kind in earlier]


def _strategies(programs: Any, subject: Subject, table: TableLike | None) -> list[st.SearchStrategy[Example]]:
    if programs is None:
        forms = [form for form in FORMS if form != "module" or not _needs_program(subject)]
        # Annotating refuses a program with any encoding that the backend lacks.
        leaves = _leaves([subject.given, subject.passes])
        own = next((leaf.backend for leaf in leaves if isinstance(leaf, AnnotateQuantAttrs)), None)
        return [strategies.programs(table or own, forms=forms, strays=table is None)]
    if table is not None:
        raise QPassesError(
            "`table` shapes the generated programs, so it cannot go with `programs`. Leave one out."
        )
    if isinstance(programs, st.SearchStrategy):
        return [programs.map(_example)]
    return [st.just(_example(program)) for program in each_program(programs)]


def _example(program: Any) -> Example:
    if isinstance(program, Example):
        return program
    if not isinstance(program, ExportedProgram) or program.example_inputs is None:
        raise QPassesError(
            f"Cannot try a pass on a {type(program).__name__}. Give `programs` a strategy such as "
            "strategies.programs(), an Example, or an ExportedProgram that has its example inputs."
        )
    inputs = tuple(tree_leaves(program.example_inputs))
    return Example(partial(fresh_copy, program), [inputs])


def _needs_program(subject: Subject) -> bool:
    """A factory shows itself only when called."""
    sketch = Sketch("edge")
    probe = sketch.finish(sketch.call(torch.ops.aten.relu.default, sketch.input(torch.ones(2))))
    try:
        return any([step.needs_program for step in apply([subject.given, subject.passes], probe.program)])  # noqa: C419
    except Exception:  # The search will meet it again.
        return not subject.ours
