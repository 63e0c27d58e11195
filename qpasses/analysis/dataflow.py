"""A Q/DQ graph as a backend sees it: ops, each with the Q and DQ at its edges."""

from functools import cache, cached_property
from operator import getitem
from typing import Any

from torch import Tensor
from torch.fx import Node

from qpasses.analysis.integer_ops import annotate
from qpasses.errors import QPassesError
from qpasses.ir import Encoding, Program, bind, is_dequantize, is_quantize, qdq_row
from qpasses.ir.uses import trace
from qpasses.tables import TableLike, load_table
from qpasses.tables.ops import op_name

# These return tensors, but belong to a Q or leave no op behind when the program is lowered.
_UNWRAP = "export.access_subclass_inner_tensor"
_NOT_OPS = (_UNWRAP, "choose_qparams", "wrap_with_", "aten._assert", "aten.sym_")


def tensors(value: Any) -> list[Tensor]:
    """The tensors in a node's value, or in one argument."""
    return [
        item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, Tensor)
    ]


@cache
def _computes(target: Any) -> bool:
    plumbing = target is getitem or qdq_row(target) is not None
    return not plumbing and not any(part in op_name(target) for part in _NOT_OPS)


class Dataflow:
    """The table says which activations fuse into the op before them."""

    def __init__(self, program: Program, table: TableLike = "generic") -> None:
        self.program = program
        self.table = load_table(table)
        self.faults: dict[Node, str] = {}
        """The Q/DQ whose parameters are invalid, among those that `encoding` has read."""
        self._encodings: dict[Node, Encoding | None] = {}

    @cached_property
    def ops(self) -> list[Node]:
        """The nodes that compute a tensor, in order, those of control-flow bodies included."""
        calls = (
            node for node in self.program.nodes() if node.op == "call_function" and _computes(node.target)
        )
        return [node for node in calls if tensors(self.program.val(node))]

    def encoding(self, qdq: Node) -> Encoding | None:
        """None if the parameters come at run time, or are invalid."""
        if qdq not in self._encodings:
            try:
                conversion = self.program.conversion(qdq)
            except QPassesError as error:
                conversion, self.faults[qdq] = None, str(error).removeprefix(f"Node {qdq.name!r}: ")
            self._encodings[qdq] = conversion.encoding if conversion else None
        return self._encodings[qdq]

    def is_float(self, node: Node) -> bool:
        return any(tensor.dtype.is_floating_point for tensor in tensors(self.program.val(node)))

    def is_stored(self, node: Node) -> bool:
        """Whether a node is a weight as it lies in the program, or the DQ of one."""
        node = self.program.input_of(node) if is_dequantize(node) else node
        while node.op == "call_function" and op_name(node.target).startswith(_UNWRAP):
            node = self.program.input_of(node)  # A weight that torchao's `quantize_` wrapped.
        return node.op != "call_function" and self.program.is_constant(node)

    def readers(self, node: Node) -> list[Node]:
        """The nodes that read an op's float results, rather than their shape."""
        results = [user for user in node.users if user.target is getitem] or [node]
        users = (user for result in results if self.is_float(result) for user in result.users)
        return [user for user in users if user.op == "output" or tensors(self.program.val(user))]

    def fused_activation(self, node: Node) -> Node | None:
        """The activation that follows an op with no Q/DQ in between, and that the op absorbs."""
        rule = self.table.rule(node.target) if node.op == "call_function" else None
        if rule and rule.fuses and len(readers := self.readers(node)) == 1:
            return (
                readers[0]
                if readers[0].op == "call_function" and rule.fuses_with(readers[0].target)
                else None
            )
        return None

    def head(self, node: Node) -> Node:
        """The op that a fused activation belongs to. Any other op is its own head."""
        inputs = node.all_input_nodes
        return inputs[0] if len(inputs) == 1 and self.fused_activation(inputs[0]) is node else node

    def dequantizers(self, node: Node) -> list[Node]:
        return [operand for operand in node.all_input_nodes if is_dequantize(operand)]

    def quantizers(self, node: Node) -> list[Node]:
        """The Q nodes that read an op's results, after its fused activation if it has one."""
        return [reader for reader in self.readers(self.fused_activation(node) or node) if is_quantize(reader)]

    def is_dynamic(self, node: Node) -> bool:
        """Whether an op reads a DQ whose parameters come at run time."""
        return any(self.encoding(dq) is None and dq not in self.faults for dq in self.dequantizers(node))

    def float_operands(self, node: Node) -> list[Node]:
        """What an op reads unquantized. A constant bias does not count: backends quantize it themselves."""
        found = [n for n in node.all_input_nodes if not is_dequantize(n) and self.is_float(n)]
        if found and hasattr(node.target, "_schema") and (bias := bind(node).get("bias")) in found:
            return [n for n in found if n is not bias or not self.is_stored(n)]
        return found

    def is_integer(self, node: Node) -> bool:
        """Whether an op can run without floats. A dynamically quantized op may return them."""
        head = self.head(node)
        readers = self.readers(self.fused_activation(head) or head)
        if not self.float_operands(head) and (self.is_dynamic(head) or all(map(is_quantize, readers))):
            return True
        return node in self._foldable

    @cached_property
    def _foldable(self) -> set[Node]:
        """A backend that folds Q/DQ also sees past the moves between an op and them."""
        if self.table.explicit_qdq:
            return set()
        try:
            annotations = annotate(self.program, trace(self.program), self.table, "use")
        except QPassesError:  # An invalid encoding, which `faults` records.
            return set()
        return {node for node, annotation in annotations.items() if annotation.integer}
