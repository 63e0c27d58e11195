"""Which Q/DQ of a graph its annotations can stand for."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

from torch.fx import Node

from qpasses.analysis.integer_ops import Scope, annotate
from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.ir.annotations import Annotation
from qpasses.ir.uses import Mask, Use, Uses, each, trace
from qpasses.tables import Table


@dataclass(frozen=True)
class Folding:
    program: Program
    uses: Uses
    annotations: dict[Node, Annotation]
    scope: Scope

    def is_weight(self, use: Use) -> bool:
        """Whether a use reads stored integers through one DQ."""
        return len(use.chain) == 1 and use.dequantized is not None and self.program.is_constant(use.source)

    @cached_property
    def folded_uses(self) -> Uses:
        """The uses as they will stand once folded."""
        return {
            consumer: [u if self.obstacle(u) else Use(*u[:3], (None,) * len(u.chain)) for u in uses]
            for consumer, uses in self.uses.items()
        }

    def shown(self, use: Use) -> Mask:
        return use.shown if self.obstacle(use) else (False,) * len(use.chain)

    def obstacle(self, use: Use) -> str | None:
        """Why a use's Q/DQ must stay explicit."""
        if not use.chain or not use.reads_values:
            return None
        consumer = self.annotations[use.consumer]
        if use.consumer.op != "output":
            if not consumer.integer:
                return f"{use.consumer.name!r} stays in float: {consumer.reason}"
            if use.dequantized is None:
                return f"{use.consumer.name!r} reads the integers themselves"
        return self._node_format_obstacle(use) if self.scope == "node" else None

    @cached_property
    def _read_two_ways(self) -> set[tuple[Node, Node]]:
        ways: dict[tuple[Node, Node], set[object]] = defaultdict(set)
        for use in each(self.uses):
            ways[use.source, use.consumer].add(tuple(step.conversion.encoding for step in use.stages))
        return {pair for pair, stages in ways.items() if len(stages) > 1}

    def _node_format_obstacle(self, use: Use) -> str | None:
        """Such meta holds one encoding for a value, and one requantization for each consumer."""
        source, stages = self.annotations[use.source], use.stages
        first = stages[0].conversion
        if source.output is None:
            return f"{use.source.name!r} is read in more than one way, and the backend's meta holds one"
        if use.consumer.op == "output" and not (source.integer and use.dequantized):
            return "no integer op on the backend is there to take it over"
        if not first.quantizes and (len(stages) > 1 or not self.program.is_constant(use.source)):
            return "the backend's meta has no integer inputs, and no requantized weights"
        if len(stages) > 2 or use.reinterprets or any(s.conversion.encoding.block for s in stages[1:]):
            return "the backend's meta holds one requantization, per tensor"
        if (use.source, use.consumer) in self._read_two_ways:
            return f"{use.consumer.name!r} reads {use.source.name!r} in two encodings"
        return None


def plan_folding(program: Program, table: Table, scope: Scope) -> Folding:
    """Refuses a graph that holds an encoding which the backend lacks."""
    if (key := ("folding", table, scope)) not in program.facts:
        uses = trace(program)
        if not table.any_encoding:
            _check_encodings(program, uses, table)
        program.facts[key] = Folding(program, uses, annotate(program, uses, table, scope), scope)
    return program.facts[key]  # type: ignore[no-any-return]


def _check_encodings(program: Program, uses: Uses, table: Table) -> None:
    accepts = cache(table.accepts)
    for use in each(uses):
        for name, conversion in use.chain:
            encoding = conversion.encoding
            if accepts(encoding, False):
                continue
            constant = program.is_constant(use.source)
            if not (constant and accepts(encoding, True)):
                kinds = "; ".join(dict.fromkeys(map(str, table.specs(constant))))
                raise QPassesError(
                    f"Node {name!r} is {encoding}, which table {table.name!r} does not take on "
                    f"{'a constant' if constant else 'an activation'}. Quantize it as one of: {kinds}."
                )
