"""Which Q/DQ of a graph its annotations can stand for."""

from dataclasses import dataclass, replace

from torch.fx import Node

from qpasses.analysis.integer_ops import Scope, annotate
from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.ir.annotations import Annotation
from qpasses.ir.uses import Mask, Use, Uses, changes, each, trace
from qpasses.tables import Table


@dataclass(frozen=True)
class Folding:
    program: Program
    uses: Uses
    annotations: dict[Node, Annotation]
    explicit: dict[Use, str]
    """The uses whose Q/DQ must stay nodes, each with the reason."""

    def is_weight(self, use: Use) -> bool:
        """Whether a use reads stored integers through one DQ."""
        return len(use.chain) == 1 and use.dequantized is not None and self.program.is_constant(use.source)

    def keeping_weights(self) -> "Folding":
        weights = dict.fromkeys(filter(self.is_weight, each(self.uses)), "weights=False")
        return replace(self, explicit=weights | self.explicit)

    def masks(self) -> dict[Use, Mask]:
        return changes(
            self.uses, lambda use: use.shown if use in self.explicit else (False,) * len(use.chain)
        )


def plan_folding(program: Program, table: Table, scope: Scope) -> Folding:
    """Refuses a graph that holds an encoding which the backend lacks."""
    if (key := ("folding", table, scope)) not in program.facts:
        uses = trace(program)
        if not table.any_encoding:
            _check_encodings(program, uses, table)
        annotations = annotate(program, uses, table, scope)
        explicit = {}
        for use in each(uses):
            if use.chain and use.reads_values:
                obstacle = _consumer_obstacle(use, annotations[use.consumer])
                if not obstacle and scope == "node":
                    obstacle = _format_obstacle(program, use, annotations[use.source], uses[use.consumer])
                if obstacle:
                    explicit[use] = obstacle
        program.facts[key] = Folding(program, uses, annotations, explicit)
    return program.facts[key]  # type: ignore[no-any-return]


def _consumer_obstacle(use: Use, consumer: Annotation) -> str | None:
    if use.consumer.op == "output":
        return None
    if not consumer.integer:
        return f"{use.consumer.name!r} stays in float: {consumer.reason}"
    return None if use.dequantized else f"{use.consumer.name!r} reads the integers themselves"


def _format_obstacle(program: Program, use: Use, source: Annotation, operands: list[Use]) -> str | None:
    """For meta that holds one encoding for a value, and one requantization for each of its consumers."""
    if source.output is None:
        return f"{use.source.name!r} is read in more than one way, and the backend's meta holds one"
    if use.consumer.op == "output" and not (source.integer and use.dequantized):
        return "no integer op on the backend is there to take it over"
    if not source.output.quantizes and (use.recoded or not program.is_constant(use.source)):
        return "the backend's meta has no integer inputs, and no requantized weights"
    if use.recoded:
        if len(use.recoded) > 1 or use.reinterprets or use.recoded[0].conversion.encoding.block:
            return "the backend's meta holds one requantization, per tensor"
        if any(other.source is use.source and other.dequantized != use.dequantized for other in operands):
            return f"{use.consumer.name!r} reads {use.source.name!r} in two encodings"
    return None


def _check_encodings(program: Program, uses: Uses, table: Table) -> None:
    verdicts: dict[object, bool] = {}
    for use in each(uses):
        for name, conversion in use.chain[:1] + use.recoded:
            encoding = conversion.encoding
            kind = encoding.dtype, encoding.quant_min, encoding.quant_max, encoding.block, encoding.symmetric
            if kind not in verdicts:
                verdicts[kind] = table.accepts(encoding, constant=False)
            if verdicts[kind]:
                continue
            constant = program.is_constant(use.source)
            if constant and (kind, constant) not in verdicts:
                verdicts[kind, constant] = table.accepts(encoding, constant)
            if not verdicts.get((kind, constant)):
                kinds = "; ".join(dict.fromkeys(map(str, table.specs(constant))))
                raise QPassesError(
                    f"Node {name!r} is {encoding}, which table {table.name!r} does not take on "
                    f"{'a constant' if constant else 'an activation'}. Quantize it as one of: {kinds}."
                )
