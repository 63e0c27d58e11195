"""Records every encoding on the graph. Nodes, edges and values stay as they are.

Afterwards each node next to a Q or DQ has an `Annotation` in `meta["qpasses"]`, and the meta that the
table's backend reads.
"""

from dataclasses import dataclass

from torch.fx import Node

from qpasses.analysis.folding import Folding, plan_folding
from qpasses.backends.formats import FORMATS, Meta, format_of
from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.ir.annotations import ANNOTATION, FOLDED, Annotation, is_folded
from qpasses.passes.base import Edit, TablePass
from qpasses.tables import Table

_KEYS = {ANNOTATION, FOLDED, *(key for form in FORMATS.values() for key in form.keys)}


@dataclass(frozen=True, eq=False)
class AnnotateQuantAttrs(TablePass):
    edits_folded = True
    edits_nodes = False

    def plan(self, program: Program) -> Edit | None:
        if is_folded_for(program, self.backend):
            return None
        form = format_of(self.backend)
        folding = plan_folding(program, self.backend, form.scope)
        recorded = {node: node.meta[ANNOTATION] for node in program.nodes() if ANNOTATION in node.meta}
        if len(recorded) == len(folding.annotations) and _meaning(recorded) == _meaning(folding.annotations):
            return None
        meta = form.describe(folding)

        def edit() -> None:
            if recorded:
                forget(program)
            record(folding, meta)

        return edit


def record(folding: Folding, meta: Meta) -> None:
    for node, annotation in folding.annotations.items():
        node.meta[ANNOTATION] = annotation
    for node, entries in meta.items():
        node.meta.update(entries)
    folding.program.facts["recorded"] = folding


def forget(program: Program) -> None:
    for node in program.nodes():
        for key in _KEYS & node.meta.keys():
            del node.meta[key]


def is_folded_for(program: Program, table: Table) -> bool:
    """Whether the graph is folded. Refuses one that was folded for another backend."""
    node = next(filter(is_folded, program.nodes()), None)
    if node and ANNOTATION in node.meta and (name := node.meta[ANNOTATION].table) != table.name:
        raise QPassesError(
            f"Node {node.name!r} was folded for table {name!r}, not {table.name!r}. Run UnfoldQDQ first."
        )
    return node is not None


def require_annotations(folding: Folding, table: Table, asker: str) -> None:
    tables = {node.meta[ANNOTATION].table for node in folding.uses if ANNOTATION in node.meta}
    if folding.annotations and tables != {table.name}:
        node = next(
            (n for n in folding.annotations if n.op == "call_function"), next(iter(folding.annotations))
        )
        raise QPassesError(
            f"Node {node.name!r} has no annotations for table {table.name!r}. "
            f"Run AnnotateQuantAttrs with that table before {asker}."
        )


def _meaning(annotations: dict[Node, Annotation]) -> dict[Node, object]:
    return {
        node: (a.table, a.inputs, a.output and a.output.encoding, a.integer)
        for node, a in annotations.items()
    }
