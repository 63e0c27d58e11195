"""What a program is, as a value that two programs can be compared by. Node names do not count."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.nn import Module

from qpasses.ir import Program, ProgramLike
from qpasses.testing.running import bits, describe

# What tracing adds and renews by itself.
_BOOKKEEPING = frozenset(
    {"debug_handle", "from_node", "nn_module_stack", "original_aten", "seq_nr", "source_fn_stack"}
    | {"stack_trace", "tensor_meta", "torch_fn", "unbacked_bindings", "eager_input_vals"}
)


class Fingerprint(NamedTuple):
    names: list[str]
    nodes: list[Any]
    tensors: dict[str, Any]

    def change_to(self, other: "Fingerprint") -> str | None:
        """The first thing that differs in a later fingerprint."""
        if len(self.nodes) != len(other.nodes):
            return f"{len(self.nodes)} nodes became {len(other.nodes)}"
        for name, old, new in zip(other.names, self.nodes, other.nodes, strict=True):
            if old != new:
                only_meta = old[:-1] == new[:-1]
                return f"the meta of node {name!r} changed" if only_meta else f"node {name!r} changed"
        changed = (n for n in (*self.tensors, *other.tensors) if self.tensors.get(n) != other.tensors.get(n))
        return next((f"tensor {name!r} changed" for name in changed), None)


def fingerprint(target: ProgramLike) -> Fingerprint:
    program = Program(target)
    # Retracing renames, repeats and moves attributes, so each counts as a part of the nodes that read it.
    positions = {node: i for i, node in enumerate(n for n in program.nodes() if n.op != "get_attr")}

    def freeze(value: Any) -> Any:
        if isinstance(value, Module):
            return type(value).__name__  # A body's nodes are among the program's.
        if isinstance(value, str | int | float | None) or callable(value):
            return value
        if isinstance(value, Node):
            return state(value) if value.op == "get_attr" else ("node", positions.get(value))
        if isinstance(value, Tensor):
            return describe(value), None if isinstance(value, FakeTensor) else hash(bits(value))
        if isinstance(value, list | tuple):
            return [freeze(item) for item in value]
        if isinstance(value, Mapping):
            return {key: freeze(item) for key, item in value.items()}
        if is_dataclass(value):
            return [freeze(getattr(value, field.name)) for field in fields(value)]
        return re.sub(r" at 0x\w+", "", repr(value))

    def state(node: Node) -> Any:
        ignored = _BOOKKEEPING | {"val"} if node.op in ("output", "get_attr") else _BOOKKEEPING
        meta = {key: value for key, value in node.meta.items() if key not in ignored}
        target = None if node.op == "placeholder" else node.target
        if node.op == "get_attr":
            target = attrgetter(str(target))(program.modules[node.graph])
        return freeze((node.op, target, node.args, node.kwargs, meta))

    lifted = freeze(tensors_of(target)) if program.exported else {}
    return Fingerprint([node.name for node in positions], [state(node) for node in positions], lifted)


def tensors_of(target: ProgramLike) -> dict[str, Tensor]:
    """The weights that the program holds, which are also its caller's."""
    program = Program(target)
    held = {**program.exported.state_dict, **program.exported.constants} if program.exported else {}
    held.update([*program.module.named_parameters(), *program.module.named_buffers()])
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}
