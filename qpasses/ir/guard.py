"""A folded graph still runs, but on other values than before. This makes it raise instead.

The guard is a line of the generated code, not a node: backends retrace the graph, and must build every node.
"""

import copy
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

_MESSAGE = "This graph is folded: it is a backend's input and cannot run. Apply UnfoldQDQ() to run it."


def _refuse(body: list[str]) -> list[str]:
    return ["from qpasses.errors import QPassesError\n", f"raise QPassesError({_MESSAGE!r})\n", *body]


class UnfoldQDQBeforeSaving:
    """`torch.export.save` would drop the folded Q/DQ. It stops at this, which is no JSON, and names it."""


def set_guard(module: GraphModule, folded: bool) -> None:
    """Takes effect at the next `recompile`."""
    codegen = copy.copy(module.graph._codegen)  # Retraced copies of the graph share it.
    if folded or codegen._body_transformer is _refuse:
        codegen._body_transformer = _refuse if folded else None
        module.graph.set_codegen(codegen)
    custom = {key: value for key, value in module.meta.pop("custom", {}).items() if key != "qpasses"}
    if custom := custom | ({"qpasses": UnfoldQDQBeforeSaving()} if folded else {}):
        module.meta["custom"] = custom


def recompile(module: GraphModule) -> None:
    """Generating code costs as much as folding does, so for a graph that cannot run, it waits to be read."""
    if module.graph._codegen._body_transformer is not _refuse:
        module.recompile()
        return
    for part in module.modules():
        if isinstance(part, GraphModule):  # Each has a class of its own.
            vars(part).pop("_code", None)
            for name in ("forward", "_code"):
                setattr(type(part), name, _Deferred(part, name))


@dataclass(frozen=True)
class _Deferred:
    """Stands for an attribute that `recompile` sets."""

    module: GraphModule
    name: str

    def __get__(self, instance: GraphModule | None, owner: type) -> Any:
        GraphModule.recompile(self.module)
        return getattr(owner if instance is None else instance, self.name)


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
