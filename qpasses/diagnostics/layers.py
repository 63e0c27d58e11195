"""A quantized graph cut into layers: the ops that one call of one module runs itself, and their Q/DQ."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import getitem
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from qpasses.analysis import Dataflow
from qpasses.ir import is_dequantize, is_quantize
from qpasses.ir.aliasing import written


class Call(NamedTuple):
    """A module's or a torch function's call, from 1. An op of the root module goes by its node's name."""

    name: str
    number: int = 0


class Place(NamedTuple):
    """Where the float model has a tensor: at a module's call, a torch function's result, or an output."""

    call: Call
    side: Literal["in", "out", "function", "output"]

    @classmethod
    def output(cls, position: int) -> "Place":
        return cls(Call("", position), "output")


class Calls:
    """The module calls that each op is inside, outermost first, without the root.

    `canonical` is given each module's path and type, and gives one name to a module that has several.
    """

    def __init__(
        self, nodes: Iterable[Node], canonical: Callable[[str, str], str] = lambda path, _: path
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.paths: dict[Call, str] = {}
        """The name by which each call reached its module, which is the one that `overrides` matches."""
        self.stacks: dict[Node, tuple[Call, ...]] = {}
        self.functions: Counter[str] = Counter()
        """How often the model called each torch function, as far as the graph shows."""
        known: dict[str, Call] = {}
        results: dict[Call, Node] = {}
        for node in nodes:
            label, function = node.meta.get("torch_fn") or ("", "")
            if (number := label.rpartition("_")[2]).isdigit():
                results[Call(function, int(number))] = node
                self.functions[function] = max(self.functions[function], int(number))
            stack = node.meta.get("nn_module_stack") or {}
            keys = [key for key, (path, _) in stack.items() if path and "_empty_nn_module_stack" not in path]
            for key in keys:
                if key not in known:
                    self.counts[name := canonical(*stack[key])] += 1
                    known[key] = Call(name, self.counts[name])
                    self.paths[known[key]] = stack[key][0]
            self.stacks[node] = tuple(known[key] for key in keys)
        self._results = {node: call for call, node in results.items()}

    def places(self, op: Node, readers: Iterable[Node]) -> list[Place]:
        """Where the float model may have an op's result, the surest first."""
        own, others = self.stacks.get(op, ()), [self.stacks.get(reader, ()) for reader in readers]
        places = [Place(stack[-1], "in") for stack in others if stack and stack[-1] not in own]
        if own and any(own[-1] not in stack for stack in others):
            places.append(Place(own[-1], "out"))
        if not places and op in self._results:
            places.append(Place(self._results[op], "function"))
        return list(dict.fromkeys(places))


@dataclass(frozen=True)
class Exit:
    """A value that leaves its layer."""

    places: list[Place]
    readers: set[Call]
    is_result: bool
    """Whether it is its module's last. An earlier one may be the input, after a cast that did nothing."""


class Layers:
    def __init__(self, flow: Dataflow, canonical: Callable[[str, str], str]) -> None:
        self.flow = flow
        program = flow.program
        self.nodes = [
            node
            for node in program.graph.nodes
            if node.op in ("call_function", "call_module") and not program.is_constant(node)
        ]
        """What has to run for each batch."""
        self.rounded = {
            dq: program.input_of(q)
            for q in self.nodes
            if is_quantize(q) and all(map(is_dequantize, q.users))
            for dq in q.users
        }
        """For the DQ of each Q/DQ pair on an activation, the Q's input."""
        self._ops = set(flow.ops)
        ops = [node for node in self.nodes if node in self._ops or node.target is getitem]
        self._annotated = set(filter(_is_annotated, self._ops))
        self.calls = Calls(ops, canonical)
        self.owner: dict[Node, Call] = {}
        """The layer of each op and of each rounding."""
        self._assign_ops(ops)
        self._assign_roundings()
        outputs = {
            node: [Place.output(i)] for i, node in enumerate(program.outputs()) if isinstance(node, Node)
        }
        self.exits: dict[Node, Exit] = {}
        last = {self.calls.stacks[op][-1:]: op for op in ops if op.users}
        for node in filter(self.owner.__contains__, self.nodes):
            call = self.owner[node]
            others = {self.owner.get(user, Call("")) for user in self._next(node)} - {call}
            # An exit gets new memory, which would cut a view off from the writes to come.
            if others and not (node in program.overwritten(program.graph) and _is_view(node)):
                op = self._op(node)
                places = outputs.get(node, []) + self.calls.places(op, self._readers(node))
                self.exits[node] = Exit(places, others, last.get(self.calls.stacks.get(op, ())[-1:]) is op)

    def name(self, call: Call) -> str:
        return self.calls.paths.get(call, call.name)

    def kind(self, op: Node) -> str:
        return "integer" if self.flow.is_integer(op) and self._is_chosen(self.flow.head(op)) else "float"

    def is_continued(self, op: Node) -> bool:
        """Whether more ops of an op's own layer read it."""
        return any(self.owner.get(reader) == self.owner.get(op) for reader in self._readers(op))

    def _assign_ops(self, ops: list[Node]) -> None:
        stacks = self.calls.stacks
        for node in reversed(ops):
            # Vendors' decompositions lose the module on some of their nodes.
            if not stacks[node] and _exported_name(node) is None:
                stacks[node] = next((stacks[n] for n in self._readers(node) if n in stacks), ())
        for node in ops:
            head = self.flow.program.input_of(node) if node.target is getitem else self.flow.head(node)
            if head in self.owner:
                self.owner[node] = self.owner[head]
            elif node.target is not getitem:
                self.owner[node] = (
                    stacks[node][-1] if stacks[node] else Call(_exported_name(node) or node.name)
                )

    def _assign_roundings(self) -> None:
        """A Q belongs to the quantized op that it follows. Any other is there for its reader's sake."""
        for dq, source in self.rounded.items():
            static = self.flow.encoding(dq) is not None
            producer = self.owner.get(self._op(dq))
            readers = (self.owner[reader] for reader in self._readers(dq) if reader in self.owner)
            own = producer if static and self._is_quantized(source) else next(readers, producer)
            if own:
                self.owner[dq] = own

    def _is_quantized(self, node: Any) -> bool:
        node = node.args[0] if node.target is getitem else node
        if node not in self._ops or node not in self.owner:
            return False
        head = self.flow.head(node)
        reads_integers = bool(self.flow.dequantizers(head)) and not self.flow.float_operands(head)
        return reads_integers and self._is_chosen(head)

    def _is_chosen(self, op: Node) -> bool:
        """Whether the quantizer took an op. By its Q/DQ, a float op between two others looks the same."""
        return not self._annotated or op in self._annotated or not self.flow.is_float(op)

    def _op(self, node: Node) -> Node:
        """The op whose result a node holds, rounded or not."""
        while node in self.rounded:
            node = self.rounded[node]
        return node

    def _next(self, node: Node) -> list[Node]:
        """The ops and roundings that read a node's values, and the output."""
        users = (n for user in node.users for n in (user.users if is_quantize(user) else [user]))
        return [
            n for n in users if n in self._ops or n in self.rounded or n.op == "output" or n.target is getitem
        ]

    def _readers(self, node: Node) -> list[Node]:
        return [
            n for user in self._next(node) for n in (self._readers(user) if user in self.rounded else [user])
        ]


def _is_annotated(node: Node) -> bool:
    annotation = node.meta.get("quantization_annotation")
    return annotation is not None and any(
        [annotation.output_qspec, *(annotation.input_qspec_map or {}).values()]
    )


def _is_view(node: Any) -> bool:
    while node.target is getitem or written(node):
        node = node.all_input_nodes[0]
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(result.alias_info for result in schema.returns)


def _exported_name(node: Node) -> str | None:
    """A node's name before the quantizer's passes rewrote it, which `overrides` accepts."""
    sources = node.meta.get("from_node")
    if not sources:
        return node.name
    while sources and sources[0].pass_name != "ExportedProgram.module()":
        sources = sources[0].from_node
    return sources[0].name if sources else None
