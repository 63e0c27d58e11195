"""Which ops of a Q/DQ graph can compute on integers alone.

An op can if every float that it reads comes from a DQ, and every float that it gives goes to one Q. A float
may also pass unconverted between two ops where storing it as integers would lose nothing:

    DQ -> permute -> mm         after an op that only moves quantized values
    conv -> relu -> view -> Q   before a fused activation or a move, on the way to a Q
    topk -> getitem -> Q        between an op and its outputs

Ops joined in these ways stand or fall together.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from operator import getitem
from typing import Any, Literal

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

from qpasses.ir import FAMILIES, Conversion, Encoding, Program, aten_op, bind, qdq_row
from qpasses.ir.annotations import Annotation
from qpasses.ir.ops import edge_op
from qpasses.ir.uses import READS_SHAPE, Use, Uses, agreed_conversion, each, why_explicit
from qpasses.tables import FLOAT, Table
from qpasses.tables.ops import lookup_names

Scope = Literal["use", "argument", "node"]
"""What a backend's meta gives one encoding to."""

_MOVES = {
    f"aten.{name}"
    for name in ("alias", "clone", "expand", "permute", "select", "slice", "squeeze", "unsqueeze", "view")
}
# Backends quantize these themselves, from the other operands' scales.
_FLOAT_CONSTANTS = ("bias", "running_mean", "running_var")


def annotate(program: Program, uses: Uses, table: Table, scope: Scope) -> dict[Node, Annotation]:
    """An annotation for each node next to a Q or DQ, or joined to one that is."""
    return _Analysis(program, uses, table, scope).annotations()


def holds_floats(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.element_size() > 1
    return isinstance(value, tuple | list) and any(map(holds_floats, value))


@cache
def only_moves(op: Any) -> bool:
    return isinstance(aten_op(op), OpOverload) and lookup_names(op)[-1] in _MOVES and "dropout" not in str(op)


@dataclass
class _Analysis:
    program: Program
    uses: Uses
    table: Table
    scope: Scope
    readers: dict[Node, list[Use]] = field(default_factory=lambda: defaultdict(list))
    stored: dict[Node, Conversion] = field(default_factory=dict)
    """The first conversion of each value, where all its uses agree."""
    unconverted: dict[Node, Encoding | None] = field(default_factory=dict)
    """Values that pass on as they are, with the encoding that they then have, if it is per tensor."""
    op_faults: dict[Any, str | None] = field(default_factory=dict)

    def annotations(self) -> dict[Node, Annotation]:
        for use in each(self.uses):
            if use.reads_values:
                self.readers[use.source].append(use)
        for source, readers in self.readers.items():
            if conversion := agreed_conversion(readers):
                self.stored[source] = conversion
        self._find_unconverted()
        chained = [use for use in each(self.uses) if use.chain]
        converted = {use.source for use in chained} | {use.consumer for use in chained}
        joined = {n for source in self.unconverted for n in (source, *source.users)} & self.uses.keys()
        nodes = [n for n in self.uses if n in converted or n in joined or qdq_row(n.target)]
        faults = {node: fault for node in nodes if (fault := self._fault(node))}
        self._spread(faults)
        return {node: self._annotation(node, faults.get(node)) for node in nodes}

    def _annotation(self, node: Node, fault: str | None) -> Annotation:
        output = self.stored.get(node)
        if not fault and (encoding := self.unconverted.get(node)):
            op = FAMILIES["per_tensor"].quantize
            output = Conversion.spell(edge_op(op) if self.program.is_edge else op, encoding, ())
        inputs = tuple([use.dequantized or self.unconverted.get(use.source) for use in self.uses[node]])
        return Annotation(self.table.name, inputs, output, not fault, fault)

    def _find_unconverted(self) -> None:
        for node, operands in self.uses.items():
            if node.op == "call_function" and only_moves(node.target) and self._is_read_as_is(node):
                data = operands[0]
                if data.dequantized or data.source in self.unconverted:
                    self._pass_on(node, data.dequantized or self.unconverted[data.source])
        for node in reversed(self.uses):
            if node.op != "call_function" or node in self.unconverted or not self._is_read_as_is(node):
                continue
            consumers = [use.consumer for use in self.readers[node]]
            ends = [c for c in consumers if c in self.stored or c in self.unconverted]
            if ends and all(consumer.target is getitem for consumer in consumers):
                self.unconverted[node] = None
            elif len(consumers) == 1 and ends and only_moves(ends[0].target):
                self._pass_on(node, self._encoding(ends[0]))
            elif len(consumers) == 1 and ends and self._fuses(node, ends[0]):
                self.unconverted[node] = None

    def _encoding(self, node: Node) -> Encoding | None:
        return self.stored[node].encoding if node in self.stored else self.unconverted.get(node)

    def _fuses(self, node: Node, activation: Node) -> bool:
        while node.op == "call_function" and only_moves(node.target):  # `to_edge` puts a view after a linear.
            node = self.program.input_of(node)
        return node.op == "call_function" and self.table.rule(node.target).fuses_with(activation.target)

    def _is_read_as_is(self, node: Node) -> bool:
        readers = () if node in self.stored else self.readers.get(node, ())
        return bool(readers) and not any(u.chain for u in readers) and holds_floats(self.program.val(node))

    def _pass_on(self, node: Node, encoding: Encoding | None) -> None:
        if encoding and encoding.granularity == "tensor":
            self.unconverted[node] = encoding
        elif self.scope == "use":  # A backend's meta would need the scales moved as well.
            self.unconverted[node] = None

    def _fault(self, node: Node) -> str | None:
        """Why a node cannot compute on integers, apart from the ops joined to it."""
        if node.op != "call_function":
            return "it is not an op"
        if qdq_row(node.target):
            return why_explicit(self.program, node)
        if node.target not in self.op_faults:
            self.op_faults[node.target] = self._op_fault(node.target)
        if fault := self.op_faults[node.target]:
            return fault
        for use in self.uses[node]:
            if not use.chain and use.source not in self.unconverted and self._is_float_operand(use):
                return f"its operand {use.source.name!r} is not quantized"
        quantized = node in self.stored or node in self.unconverted
        if not quantized and self.readers.get(node) and holds_floats(self.program.val(node)):
            return "its result is also read in float, or in more than one encoding"
        return self._format_fault(node) if self.scope != "use" else None

    def _op_fault(self, op: Any) -> str | None:
        if op is getitem or op in READS_SHAPE:
            return None
        if not isinstance(aten_op(op), OpOverload) or "choose_qparams" in str(op):
            return "it needs real floats"
        if set(self.table.rule(op).native) <= {FLOAT}:
            return f"table {self.table.name!r} does not run {aten_op(op)} on integers"
        return None

    def _is_float_operand(self, use: Use) -> bool:
        if not holds_floats(self.program.val(use.source)):
            return False
        arguments = bind(use.consumer) if use.consumer.target is not getitem else {}
        names = ("self",) if "addmm" in str(use.consumer.target) else _FLOAT_CONSTANTS
        derived = any(arguments.get(name) is use.source for name in names)
        return not (derived and self.program.is_constant(use.source))

    def _format_fault(self, node: Node) -> str | None:
        uses = self.uses[node]
        if self.scope == "argument":
            if only_moves(node.target) and node in self.stored and self.stored[node].quantizes:
                read = uses[0].dequantized or self.unconverted.get(uses[0].source)
                if read != self.stored[node].encoding:
                    return f"{self.table.name!r} cannot change the encoding in an op that only moves values"
            encodings = iter(use.dequantized or self.unconverted.get(use.source) for use in uses)
            for argument in (*node.args, *node.kwargs.values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                if len({next(encodings) for item in items if isinstance(item, Node)}) > 1:
                    return (
                        f"{self.table.name!r} gives a list of operands one encoding, and these have several"
                    )
            return None
        for use in uses:
            from_integers = use.chain and not use.chain[0].conversion.quantizes
            if use.reinterprets or (from_integers and use.source not in self.stored):
                return f"{self.table.name!r} cannot read the integers of {use.source.name!r} in two encodings"
        outputs = [user for user in node.users if user.target is getitem] if node in self.unconverted else []
        if outputs and len(set(filter(None, map(self._encoding, outputs)))) > 1:
            return f"{self.table.name!r} gives all outputs of an op one encoding, and these have several"
        return None

    def _spread(self, faults: dict[Node, str]) -> None:
        pending = list(faults) if self.unconverted else []
        while pending:
            node = pending.pop()
            joined = [
                use.source for use in self.uses[node] if use.source in self.unconverted and use.reads_values
            ]
            if node in self.unconverted:
                joined += [use.consumer for use in self.readers[node]]
            for other in joined:
                if other not in faults:
                    faults[other] = f"it shares an unquantized value with {node.name!r}"
                    pending.append(other)
