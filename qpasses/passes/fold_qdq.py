"""Removes the Q/DQ that the annotations express.

Before: the graph is annotated. After: it is a backend's input and no longer runs. Q/DQ remain beside ops
that stay in float, and wherever the backend's meta cannot stand for them; `explain` says why.
"""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from qpasses.analysis.folding import Folding, plan_folding
from qpasses.backends.formats import format_of
from qpasses.errors import QPassesError
from qpasses.ir import Builder, Program, ProgramLike, qdq_row
from qpasses.ir.uses import Use, render, why_explicit
from qpasses.passes.annotate_quant_attrs import is_folded_for, record, require_annotations
from qpasses.passes.base import Edit, TablePass
from qpasses.tables import Table


@dataclass(frozen=True, eq=False)
class FoldQDQ(TablePass):
    weights: bool = True
    """False keeps each weight's DQ, for pipelines that go on to retrace the graph."""

    edits_folded = True

    def plan(self, program: Program) -> Edit | None:
        refuse_explicit_backend(program, self.backend)
        if is_folded_for(program, self.backend):
            return None
        # Other passes may have run since the annotations were made, so they are made anew.
        folding = self._folding(program)
        require_annotations(folding, self.backend, "FoldQDQ")
        masks = folding.masks()
        if not masks:
            return None
        current = program.facts.get("recorded") is folding
        meta = {} if current else format_of(self.backend).describe(folding)
        if not self.weights and (shared := _shared_weights(folding)):  # `describe` has had its say.
            return partial(self._unshare_and_fold, program, shared)

        def edit() -> None:
            if not current:
                record(folding, meta)
            render(program, folding.uses, masks)
            program.set_folded(True)

        return edit

    def _unshare_and_fold(self, program: Program, shared: list[tuple[Use, Node]]) -> None:
        """Gives each reader of a weight its own DQ: one may end up in a delegate and another outside."""
        for use, dequantize in shared:
            if use.consumer in dequantize.users:
                own = Builder(program, use.consumer).convert(use.source, use.chain[0].conversion)
                use.consumer.replace_input_with(dequantize, own)
                program.erase(dequantize)
        program.touch()
        self.run(program)

    def _folding(self, program: Program) -> Folding:
        folding = plan_folding(program, self.backend, format_of(self.backend).scope)
        return folding if self.weights else folding.keeping_weights()

    def explain(self, target: ProgramLike) -> dict[str, str]:
        """The name of each Q/DQ node that folding leaves explicit, and why."""
        program = Program(target, self.edge_program)
        folding = self._folding(program)
        reasons = {node: why_explicit(program, node) for node in folding.uses if qdq_row(node.target)}
        reasons |= {node: reason for use, reason in folding.explicit.items() for node in use.nodes if node}
        return {node.name: reason for node, reason in reasons.items() if reason}


def refuse_explicit_backend(program: Program, table: Table) -> None:
    if table.explicit_qdq:
        node = next((node for node in program.nodes() if qdq_row(node.target)), None)
        raise QPassesError(
            f"Table {table.name!r} reads explicit Q/DQ nodes{f', such as {node.name!r}' if node else ''}, "
            "so they must not be folded. Leave out FoldQDQ and InsertIOQDQ for this backend."
        )


def _shared_weights(folding: Folding) -> list[tuple[Use, Node]]:
    weights = [(use, use.nodes[0]) for use in folding.explicit if folding.is_weight(use)]
    return [(use, node) for use, node in weights if node and sum(u in folding.uses for u in node.users) > 1]
