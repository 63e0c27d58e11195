"""What every pass shares: it plans, then edits in place, and answers each host in that host's terms."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, overload

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike
from qpasses.ir.annotations import is_folded
from qpasses.tables import Table, TableLike, load_table

Edit = Callable[[], None]


@contextmanager
def collector_paused() -> Iterator[None]:
    """A pass makes many small objects and no garbage to speak of, yet each collection walks all of torch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True, eq=False)
class Pass(ExportedProgramPassBase):  # type: ignore[misc]
    edge_program: ExportedProgram | None = field(default=None, kw_only=True, repr=False)
    """For hosts that pass only `program.graph_module`: the program that holds its weights."""

    edits_folded: ClassVar[bool] = False
    """Whether the pass understands a folded graph."""
    edits_nodes: ClassVar[bool] = True
    """False if it writes only `meta`, so that the generated code stays true."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", type(self).__name__)  # Pass managers log it.

    def plan(self, program: Program) -> Edit | None:
        """Reads only. Raises to refuse, or gives an edit that cannot fail, or None if there is none."""
        raise NotImplementedError

    def run(self, program: Program) -> bool:
        """Applies the pass, leaving `program.commit` to the caller. True if anything changed."""
        edit = self.plan(program)
        if edit is None:
            return False
        if not self.edits_folded and (node := next(filter(is_folded, program.nodes()), None)):
            raise QPassesError(
                f"{type(self).__name__} cannot edit a folded graph, and node {node.name!r} is folded. "
                "Run it before FoldQDQ, or after UnfoldQDQ."
            )
        edit()
        if self.edits_nodes:
            program.touch()
        return True

    @overload
    def __call__(self, target: ExportedProgram) -> ExportedProgramPassResult: ...
    @overload
    def __call__(self, target: GraphModule) -> PassResult: ...
    def __call__(self, target: ProgramLike) -> ExportedProgramPassResult | PassResult:
        program = Program(target, self.edge_program)
        with collector_paused():
            modified = self.run(program)
            program.commit()
        if isinstance(target, ExportedProgram):
            return ExportedProgramPassResult(target, modified)
        return PassResult(target, modified)

    call = __call__


@dataclass(frozen=True, eq=False)
class TablePass(Pass):
    """A pass for one backend."""

    table: TableLike

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "table", load_table(self.table))

    @property
    def backend(self) -> Table:
        return load_table(self.table)
