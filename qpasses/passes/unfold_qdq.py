"""Rebuilds a runnable Q/DQ graph from what folding left in `meta`.

After: the program gives the same bits as before it was folded, and carries no annotations.
"""

from dataclasses import dataclass

from qpasses.ir import Program
from qpasses.ir.annotations import ANNOTATION, is_folded
from qpasses.ir.retype import retype
from qpasses.ir.uses import changes, render, trace
from qpasses.passes.annotate_quant_attrs import forget
from qpasses.passes.base import Edit, Pass


@dataclass(frozen=True, eq=False)
class UnfoldQDQ(Pass):
    edits_folded = True

    def plan(self, program: Program) -> Edit | None:
        if not any(ANNOTATION in node.meta or is_folded(node) for node in program.nodes()):
            return None
        uses = trace(program)
        masks = changes(uses, lambda use: (True,) * len(use.chain))

        def edit() -> None:
            retype(program, integers=False)
            render(program, uses, masks)
            forget(program)
            program.set_folded(False)

        return edit
