"""One run of a pass on one example, and all that the laws may ask about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from qpasses.analysis.integer_ops import holds_floats
from qpasses.analysis.io import RECORD, IOEncodings, named_inputs, named_outputs
from qpasses.diagnostics.hosting import NotAPassError, apply, result_of
from qpasses.ir import Conversion, Encoding, Program, ProgramLike, aten_op
from qpasses.ir.annotations import is_folded
from qpasses.passes.unfold_qdq import UnfoldQDQ
from qpasses.tables import Table
from qpasses.testing.fingerprint import fingerprint, tensors_of
from qpasses.testing.running import Machine, Results, bits
from qpasses.testing.sketch import Example


@dataclass(frozen=True)
class Subject:
    """What is on trial, and on what terms."""

    passes: Any
    given: Any
    tolerance: float
    refusals: tuple[type[BaseException], ...]
    ours: bool
    """Whether all the passes are of qpasses, and so promise more."""
    tables: Mapping[str, Table]
    """Those of the passes, by name."""


class Step(NamedTuple):
    name: str
    modified: bool | None
    change: str | None
    retraced: bool


class Trial:
    """A law reads `before`, `after`, `inputs` and `modified`, and edits none of them."""

    def __init__(self, subject: Subject, example: Example) -> None:
        self.subject, self.example = subject, example
        self.inputs = example.inputs
        self.after = example.build()
        self.steps: list[Step] = []
        self.error: Exception | None = None
        self.damage: str | None = None
        """What the pass that raised had changed by then."""
        self.lent = {name: (tensor, hash(bits(tensor))) for name, tensor in tensors_of(self.after).items()}
        self.prepared = True
        try:
            self.after = result_of(subject.given, self.after)
        except Exception:
            self.prepared = False
        else:
            self._apply()

    def _apply(self) -> None:
        seen, graph = fingerprint(self.after), self.after.graph
        results = apply(self.subject.passes, self.after)
        while True:
            try:
                applied = next(results, None)
            except NotAPassError:
                raise
            except Exception as error:
                self.error, self.damage = error, seen.change_to(fingerprint(self.after))
                return
            if applied is None:
                return
            self.after = applied.program
            now, new = fingerprint(self.after), self.after.graph
            self.steps.append(Step(applied.name, applied.modified, seen.change_to(now), new is not graph))
            seen, graph = now, new

    @cached_property
    def before(self) -> ProgramLike:
        """The program as the pass got it."""
        return result_of(self.subject.given, self.example.build())

    @property
    def modified(self) -> bool | None:
        """What the pass said, or None if it did not say."""
        claims = [step.modified for step in self.steps if step.modified is not None]
        return any(claims) if claims else None

    @property
    def changed(self) -> bool:
        return any(step.change for step in self.steps)

    @property
    def refused(self) -> bool:
        return not self.prepared or (isinstance(self.error, self.subject.refusals) and not self.damage)

    def again(self, *more: Any) -> ProgramLike:
        """Another `after`, free to edit, with more passes applied to it. This is quicker than a copy."""
        return result_of([self.subject.given, self.subject.passes, *more], self.example.build())

    @cached_property
    def folded(self) -> bool:
        """Whether qpasses folded it."""
        return any(map(is_folded, Program(self.after).nodes()))

    @cached_property
    def unfolded(self) -> ProgramLike:
        return self.again(UnfoldQDQ()) if self.folded else self.after

    @cached_property
    def _integer_io(self) -> IOEncodings | None:
        """What `QuantizeIO` recorded, if it ran. It leaves those Q and DQ to the caller."""
        recorded: IOEncodings | None = self.after.graph.output_node().meta.get(RECORD)
        return recorded

    def feed(self, inputs: Sequence[Any]) -> list[Any]:
        """The example's inputs as `after` takes them."""
        fed = list(inputs)
        if self._integer_io is not None:
            nodes = Program(self.after).user_inputs()
            for position, (name, (_, uses)) in enumerate(named_inputs(Program(self.example.program)).items()):
                if holds_floats(fed[position]) and not holds_floats(nodes[position].meta["val"]):
                    quantize = uses[0].chain[0].conversion
                    fed[position] = _convert(fed[position], quantize, name, self._integer_io.inputs)
        return fed

    def restore(self, results: Results) -> Results:
        """`after`'s results as the example gives them."""
        restored = dict(results)
        if self._integer_io is not None:
            for position, (name, (_, use)) in enumerate(named_outputs(Program(self.example.program)).items()):
                value = results.get(key := f"output {position}")
                if use and use.dequantized and isinstance(value, Tensor) and not holds_floats(value):
                    restored[key] = _convert(value, use.chain[-1].conversion, name, self._integer_io.outputs)
        return restored

    @cached_property
    def runs(self) -> list[tuple[Machine, Results]]:
        """`unfolded`, run on each of the example's samples."""
        machines = ((Machine(self.unfolded), inputs) for inputs in self.example.samples)
        return [(machine, machine.results(self.feed(inputs))) for machine, inputs in machines]


def _convert(value: Tensor, conversion: Conversion, name: str, recorded: Mapping[str, Encoding]) -> Any:
    if recorded.get(name) != conversion.encoding:
        raise AssertionError(f"The caller is told the wrong encoding for {name!r}.")
    return aten_op(conversion.op)(value, **conversion.arguments)
