"""Rewrites the norms that a backend lacks in ops that it has. `norms/forms.py` has the algebra."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.passes.base import Edit, TablePass
from qpasses.passes.norms.builder import NormBuilder
from qpasses.passes.norms.forms import require_ops, without_statistics
from qpasses.passes.norms.reading import Kind, Norm, kind_of, read_norm
from qpasses.tables import Table


@dataclass(frozen=True, eq=False)
class DecomposeNorms(TablePass):
    """Decomposes each group, layer, RMS and instance norm that the table does not keep whole.

    Values change by float rounding only. Symbolic sizes stay symbolic, and half-precision norms are
    computed in float32. Run it before `prepare_pt2e`: a norm that already reads a DQ stays in float.
    """

    kinds: ClassVar[tuple[Kind, ...]] = get_args(Kind)

    def plan(self, program: Program) -> Edit | None:
        if not any("val" in node.meta for node in program.graph.nodes):  # Its norms would go unseen.
            raise QPassesError(
                "This graph has no meta['val']. Make it with torch.export, not symbolic_trace."
            )
        table = self.backend
        norms = norms_to_decompose(program, table, self.kinds)

        def edit() -> None:
            # Last first, as one norm may be the input of the next.
            for norm in reversed(norms):
                build = NormBuilder(program, norm, table)
                build.replace(without_statistics(build))

        return edit if norms else None


@dataclass(frozen=True, eq=False)
class DecomposeGroupNorm(DecomposeNorms):
    """`DecomposeNorms`, for group norms only."""

    kinds: ClassVar[tuple[Kind, ...]] = ("group_norm",)


def norms_to_decompose(
    program: Program, table: Table, kinds: tuple[Kind, ...] = get_args(Kind)
) -> list[Norm]:
    lacking = {kind for kind in kinds if not table.keeps(f"aten.{kind}")}
    found = ((node, kind_of(program, node)) for node in program.nodes())
    norms = [read_norm(program, node, kind) for node, kind in found if kind in lacking]
    for norm in norms:
        require_ops(norm, table)
    return norms
