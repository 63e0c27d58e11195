"""Runs passes in order, as one pass: they share their analyses, and the graph is recompiled once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase
from torch.fx import GraphModule

from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.ir.snapshot import snapshot
from qpasses.passes.base import Pass


@dataclass(frozen=True, eq=False)
class Pipeline(Pass):
    """Takes qpasses, ExecuTorch and `torch.fx` passes. If one raises, the graph is put back as it was."""

    passes: Iterable[Callable[..., Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.passes, Iterable):
            raise QPassesError(f"Pipeline takes a list of passes, not {self.passes!r}. Put it in brackets.")
        object.__setattr__(self, "passes", tuple(self.passes))
        for pass_ in self.passes:
            if isinstance(pass_, type) or not callable(pass_):
                raise QPassesError(f"{pass_!r} is not a pass. Give an instance, such as FoldQDQ('qnn-htp').")

    def run(self, program: Program) -> bool:
        restore = snapshot(program)
        modified = False
        try:
            for pass_ in self.passes:
                modified |= pass_.run(program) if isinstance(pass_, Pass) else _run_foreign(pass_, program)
        except Exception as error:
            if modified or not isinstance(error, QPassesError):
                restore()
            raise
        return modified


def _run_foreign(pass_: Callable[..., Any], program: Program) -> bool:
    """Such a pass may return a new module or program, which then moves into the caller's."""
    program.commit()
    module, exported = program.module, program.exported
    if not isinstance(pass_, ExportedProgramPassBase):
        result = pass_(module)
        new = getattr(result, "graph_module", result)
    elif exported:
        result = pass_(exported)
        new = result.exported_program.graph_module
        vars(exported).update(vars(result.exported_program), _graph_module=module)
    else:
        raise QPassesError(f"{type(pass_).__name__} needs an ExportedProgram. Give the pipeline one.")
    if isinstance(new, GraphModule) and new is not module:
        for name in {str(node.target).partition(".")[0] for node in new.graph.find_nodes(op="get_attr")}:
            for members in ("_parameters", "_buffers", "_modules", "__dict__"):
                if name in getattr(new, members):
                    getattr(module, members)[name] = getattr(new, members)[name]
        module.graph = new.graph
    program.reload()
    return bool(getattr(result, "modified", True))
