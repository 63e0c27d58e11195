"""A folded graph still runs, but on other values than before. This makes it raise instead.

The guard is a line of the generated code, not a node: backends retrace the graph, and must build every node.
"""

import copy
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

_MESSAGE = "This graph is folded: it is a backend's input and cannot run. Apply UnfoldQDQ() to run it."


def _refuse(body: list[str]) -> list[str]:
    return ["from qpasses.errors import QPassesError\n", f"raise QPassesError({_MESSAGE!r})\n", *body]


def set_guard(module: GraphModule, folded: bool) -> None:
    """Takes effect at the next `recompile`."""
    codegen = copy.copy(module.graph._codegen)  # Retraced copies of the graph share it.
    if folded or codegen._body_transformer is _refuse:
        codegen._body_transformer = _refuse if folded else None
        module.graph.set_codegen(codegen)


class FoldedProgram(ExportedProgram):
    """What an ExportedProgram's class is between `FoldQDQ` and `UnfoldQDQ`."""

    def module(self, *args: Any, **kwargs: Any) -> GraphModule:
        module = super().module(*args, **kwargs)
        set_guard(module, folded=True)
        module.recompile()
        return module

    def _validate(self) -> None:  # type: ignore[misc]
        for make_verifier in self.verifiers:
            verifier = make_verifier()
            # The edge dialect's extra check runs the graph, with float ops on what are now integers.
            verifier.check_additional = lambda module: None
            verifier.check(self)
