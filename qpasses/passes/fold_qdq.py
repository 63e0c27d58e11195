"""Removes the Q/DQ that the annotations express.

Before: the graph is annotated. After: it is a backend's input and no longer runs. Q/DQ remain beside ops
that stay in float, and wherever the backend's meta cannot stand for them; `explain` says why.
"""

from dataclasses import dataclass

from qpasses.analysis.folding import plan_folding
from qpasses.backends.formats import format_of
from qpasses.errors import QPassesError
from qpasses.ir import Builder, Program, ProgramLike, qdq_row
from qpasses.ir.uses import Use, changes, each, render, trace, why_explicit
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
        form = format_of(self.backend)
        # Other passes may have run since the annotations were made, so they are made anew.
        folding = plan_folding(program, self.backend, form.scope)
        require_annotations(folding, self.backend, "FoldQDQ")
        kept = [] if self.weights else [use for use in each(folding.uses) if folding.is_weight(use)]
        masks = changes(
            folding.uses, lambda u: u.shown if kept and folding.is_weight(u) else folding.shown(u)
        )
        if not masks:
            return None

        def edit() -> None:
            render(program, folding.uses, masks)
            _unshare(program, kept)
            record(folding, form.describe(folding, trace(program)) if form.keys else {})
            program.set_folded(True)

        return edit

    def explain(self, target: ProgramLike) -> dict[str, str]:
        """The name of each Q/DQ node that folding leaves explicit, and why."""
        program = Program(target, self.edge_program)
        folding = plan_folding(program, self.backend, format_of(self.backend).scope)
        reasons = {node: why_explicit(program, node) for node in folding.uses if qdq_row(node.target)}
        for use in each(folding.uses):
            if obstacle := folding.obstacle(use):
                reasons |= dict.fromkeys(filter(None, use.nodes), obstacle)
        return {node.name: reason for node, reason in reasons.items() if reason}


def refuse_explicit_backend(program: Program, table: Table) -> None:
    if table.explicit_qdq:
        node = next((node for node in program.nodes() if qdq_row(node.target)), None)
        raise QPassesError(
            f"Table {table.name!r} reads explicit Q/DQ nodes{f', such as {node.name!r}' if node else ''}, "
            "so they must not be folded. Leave out FoldQDQ and InsertIOQDQ for this backend."
        )


def _unshare(program: Program, weights: list[Use]) -> None:
    """Gives each reader of a weight its own DQ, since one may end up in a delegate and another outside."""
    shared = [(use, use.nodes[0]) for use in weights if use.nodes[0] and len(use.nodes[0].users) > 1]
    for use, dequantize in shared:
        if use.consumer in dequantize.users:
            own = Builder(program, use.consumer).convert(use.source, use.chain[0].conversion)
            use.consumer.replace_input_with(dequantize, own)
            program.erase(dequantize)
    program.touch()
