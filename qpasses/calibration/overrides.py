"""Which scheme each node is quantized with."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpasses.calibration.graphs import as_layer, is_a, is_float
from qpasses.errors import QPassesError, suggest
from qpasses.tables import FLOAT, Table
from qpasses.tables.fields import fold
from qpasses.tables.ops import canonical, find_op, op_name

Overrides = Mapping[Any, str | None]

# The choice is kept on the node, since passes copy meta to the nodes that they rewrite it in.
_KEY = "qpasses_scheme"


def scheme_name(table: Table, name: Any) -> str:
    if name is not None and not isinstance(name, str):
        raise QPassesError(f"A scheme is given by name, not as {name!r}. {suggest('', table.schemes)}")
    table.scheme(name)
    return next(iter(table.schemes)) if name is None else fold(name)


@dataclass(frozen=True)
class Choices:
    """Maps a node to a scheme's name, or to "float"."""

    table: Table
    default: str
    names: tuple[str, ...]
    """The schemes in use, the default first."""
    by_module: dict[tuple[str, ...], str]

    def __call__(self, node: Node) -> str:
        return node.meta.get(_KEY) or self.by_module.get(_paths(node), self.default)


def leave_alone(node: Node) -> None:
    node.meta[_KEY] = FLOAT


def choose_schemes(
    module: GraphModule, model: Any, table: Table, default: str, overrides: Overrides | None
) -> Choices:
    """Applies the overrides in order, so that where several match a node the last one wins."""
    if not isinstance(overrides, Mapping | None):
        raise QPassesError(f"`overrides` must be a dict, such as {{'head': 'float'}}, not {overrides!r:.60}.")
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    chosen = dict.fromkeys(calls, default)
    for key, value in (overrides or {}).items():
        floating = value is None or (isinstance(value, str) and fold(value) == FLOAT)
        name = FLOAT if floating else scheme_name(table, value)
        matches, near = _selector(key, calls, model)
        if not (selected := list(filter(matches, calls))):
            raise QPassesError(f"The override {key!r} matches nothing that the model runs. {near()}")
        chosen.update({fused: name for node in selected for fused in _with_fused(node)})
    for node, name in chosen.items():
        _refuse_missing_scheme(node, name, table)
        node.meta[_KEY] = chosen[node] = _readable_scheme(node, name, table)
    votes = Counter((_paths(node), name) for node, name in chosen.items())
    by_module = dict(vote for vote, _ in reversed(votes.most_common()))
    names = tuple(name for name in dict.fromkeys([default, *chosen.values()]) if name != FLOAT)
    return Choices(table, default, names, by_module)


def _with_fused(node: Node) -> list[Node]:
    """A layer and its batch norm become one op, and its output is rounded only after its activation."""
    first: Any = node.args[0] if is_a(node, "aten.batch_norm") and as_layer(node.args[0]) else node
    chain = [first]
    for follower in (("aten.batch_norm",), ("aten.relu", "aten.hardtanh")) if as_layer(first) else ():
        users = list(chain[-1].users)
        if len(users) == 1 and is_a(users[0], *follower):
            chain += users
    return [node, *chain]


def _selector(key: Any, calls: list[Node], model: Any) -> tuple[Callable[[Node], bool], Callable[[], str]]:
    """A test for the nodes that a key means, and a hint for when it means none."""
    if isinstance(key, type):
        return _by_type(key, calls, model)
    known = {path for node in calls for path in _paths(node)}
    if isinstance(key, str) and (key in known or not key.startswith(("aten.", "aten::", "torch.ops."))):
        paths = {key} if key in known else {path for path in known if fnmatchcase(path, key)}
        # Containers such as ModuleList are never called, so only their members are on the stack.
        paths = paths or {path for path in known if fnmatchcase(path, f"{key}.*")}
        if not paths and any(node.name == key for node in calls):
            return lambda node: node.name == key, str
        return lambda node: not paths.isdisjoint(_paths(node)), lambda: suggest(key, known - {""})
    if not isinstance(key, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise QPassesError(
            f"The override {key!r} is not a module name, a module type or an op such as 'aten.softmax'."
        )
    try:
        op = canonical(op_name(find_op(key) if isinstance(key, str) else key))
    except ValueError as error:
        raise QPassesError(f"In `overrides`: {error}") from None
    return lambda node: is_a(node, op), lambda: suggest(op, {op_name(node.target) for node in calls})


def _by_type(kind: type, calls: list[Node], model: Any) -> tuple[Callable[[Node], bool], Callable[[], str]]:
    # The stack names each module's exact type, so subclasses have to be found elsewhere.
    members = model.modules() if isinstance(model, torch.nn.Module) else ()
    kinds = {kind, *type.__subclasses__(kind), *(type(m) for m in members if isinstance(m, kind))}
    names = {f"{k.__module__}.{k.__qualname__}" for k in kinds}

    def types(node: Node) -> set[str]:
        return {name for _, name in node.meta.get("nn_module_stack", {}).values()}

    def near() -> str:
        return suggest(kind.__name__, {name.rpartition(".")[2] for node in calls for name in types(node)})

    return lambda node: not names.isdisjoint(types(node)), near


def _paths(node: Node) -> tuple[str, ...]:
    return tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())


def _readable_scheme(node: Node, name: str, table: Table) -> str:
    """A scheme like this one, whose weights the backend does not misread."""
    layer = as_layer(node)
    if layer is None or name == FLOAT or not table.even_int4_rows:
        return name
    length, wanted = layer.weight.meta["val"].shape[-1], table.scheme(name)
    alike = {name: wanted} | {n: s for n, s in table.schemes.items() if s.activation == wanted.activation}
    return next((n for n, s in alike.items() if not table.misreads(s.weight.bits, length)), FLOAT)


def _refuse_missing_scheme(node: Node, name: str, table: Table) -> None:
    """An op that has integer kernels, but none for this scheme, would fail late in lowering."""
    if name == FLOAT or not table.scheme(name).static or table.runs(node.target, name) or not is_float(node):
        return
    if others := [
        other for other in table.schemes if table.runs(node.target, other) and table.scheme(other).static
    ]:
        op = op_name(node.target)
        raise QPassesError(
            f"Table {table.name!r} does not run {op} (node {node.name!r}) under scheme {name!r}. "
            f"Use another scheme for it: overrides={{{op!r}: {others[0]!r}}}."
        )
