"""Whether the backend reads the Q/DQ around an op, and which of its schemes they spell."""

from torch.fx import Node

from qpasses.analysis import Dataflow
from qpasses.diagnostics.rules.problem import Problem
from qpasses.ir import Family, bind, qdq_row
from qpasses.tables import Scheme, Table
from qpasses.tables.ops import is_a


def weight_of(node: Node) -> Node | None:
    """The weight of a convolution or a linear layer."""
    return bind(node)["weight"] if is_a(node.target, "aten.convolution", "aten.linear") else None


def unreadable_encoding(flow: Dataflow, node: Node) -> Problem | None:
    """The first Q or DQ around an op that the backend cannot take."""
    table = flow.table
    if table.float_bias and weight_of(node) and bind(node)["bias"] in flow.dequantizers(node):
        return _unsupported(table, "Its bias is quantized, and the backend wants to do that itself.")
    for qdq in flow.dequantizers(node) + flow.quantizers(node):
        encoding = flow.encoding(qdq)
        if qdq in flow.faults:
            message, _, remedy = flow.faults[qdq].partition(". ")
            return Problem("invalid-encoding", f"{message}.", remedy, f"in {qdq.name}")
        if encoding is None:
            if not table.any_encoding and not any(map(_is_dynamic, table.schemes.values())):
                return _unsupported(table, "It is quantized dynamically, and the backend needs fixed scales.")
        elif not table.accepts(encoding, constant := flow.program.is_constant(qdq)):
            role = "constants" if constant else "activations"
            taken = "; ".join(map(str, table.specs(constant))) or "no fixed encoding"
            return _unsupported(table, f"It uses {encoding}, and on {role} the backend takes {taken}.")
        if (family := _family(qdq).name) not in table.families:
            return Problem(
                "unsupported-encoding",
                f"Its Q/DQ are {family} ops, and the backend reads {', '.join(table.families)}.",
                f"Apply qp.LegalizeQDQ({table.name!r}).",
            )
    return None


def _unsupported(table: Table, message: str) -> Problem:
    remedy = f"Quantize again under one of the table's schemes: {', '.join(table.schemes)}."
    return Problem("unsupported-encoding", message, remedy)


def _family(qdq: Node) -> Family:
    row = qdq_row(qdq.target)
    assert row
    return row[0]


def _is_dynamic(scheme: Scheme) -> bool:
    return scheme.activation is not None and scheme.activation.dynamic


def matching_schemes(flow: Dataflow, node: Node) -> list[str]:
    """The schemes that an op's Q/DQ are an instance of."""
    table, node = flow.table, flow.head(node)
    inputs, weight = flow.dequantizers(node), weight_of(node)
    quantized_weight = weight if weight in inputs and flow.program.is_constant(weight) else None
    varying = [dq for dq in inputs if not flow.program.is_constant(dq)]
    # An op goes by the encodings that it reads. One that only makes a constant goes by what it writes.
    activations = [encoding for encoding in map(flow.encoding, varying or flow.quantizers(node)) if encoding]
    integer, dynamic = flow.is_integer(node), flow.is_dynamic(node)

    def fits(scheme: Scheme) -> bool:
        if table.any_encoding:
            return integer
        if quantized_weight and not _takes_weight(flow, scheme, quantized_weight):
            return False
        if scheme.activation is None:
            return quantized_weight is not None and not varying
        specs = (scheme.activation, *table.extra_activations)
        held = not activations or any(spec.holds(encoding) for spec in specs for encoding in activations)
        return integer and held and scheme.activation.dynamic == dynamic

    return [name for name, scheme in table.schemes.items() if fits(scheme)]


def _takes_weight(flow: Dataflow, scheme: Scheme, dq: Node) -> bool:
    """One scale can stand for a single channel's, but not when it is spelled per tensor."""
    if (encoding := flow.encoding(dq)) is None:
        return False
    per_tensor = _family(dq).granularities == ("tensor",)
    specs = (scheme.weight, *flow.table.extra_constants)
    return any(spec.matches(encoding) and (not per_tensor or "tensor" in spec.granularity) for spec in specs)
