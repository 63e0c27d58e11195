"""Whether the backend reads the Q/DQ around an op, and which of its schemes they spell."""

from torch.fx import Node

from qpasses.analysis import Dataflow
from qpasses.diagnostics.rules.problem import Problem
from qpasses.ir import Encoding, bind, qdq_row
from qpasses.tables import Scheme
from qpasses.tables.ops import lookup_names


def weight_of(node: Node) -> Node | None:
    """The weight of a convolution or a linear layer."""
    weighted = any(name in ("aten.convolution", "aten.linear") for name in lookup_names(node.target))
    return bind(node)["weight"] if weighted else None


def unreadable_encoding(flow: Dataflow, node: Node) -> Problem | None:
    """The first Q or DQ around an op that the backend cannot take."""
    table = flow.table
    for qdq in flow.dequantizers(node) + flow.quantizers(node):
        encoding, row = flow.encoding(qdq), qdq_row(qdq.target)
        assert row
        if qdq in flow.faults:
            message, _, remedy = flow.faults[qdq].partition(". ")
            return Problem("invalid-encoding", f"{message}.", remedy, f"in {qdq.name}")
        if encoding is None:
            if not table.any_encoding and not any(map(_is_dynamic, table.schemes.values())):
                return _unsupported("It is quantized dynamically, and the backend needs fixed scales.", flow)
        elif not table.accepts(encoding, constant := flow.program.is_constant(qdq)):
            role = "constants" if constant else "activations"
            taken = "; ".join(map(str, table.specs(constant))) or "no fixed encoding"
            return _unsupported(f"It uses {encoding}, and on {role} the backend takes {taken}.", flow)
        if row[0].name not in table.families:
            return Problem(
                "unsupported-encoding",
                f"Its Q/DQ are {row[0].name} ops, and the backend reads {', '.join(table.families)}.",
                f"Apply qp.LegalizeQDQ({table.name!r}).",
            )
    return None


def _unsupported(message: str, flow: Dataflow) -> Problem:
    remedy = f"Quantize again under one of the table's schemes: {', '.join(flow.table.schemes)}."
    return Problem("unsupported-encoding", message, remedy)


def _is_dynamic(scheme: Scheme) -> bool:
    return scheme.activation is not None and scheme.activation.dynamic


def matching_schemes(flow: Dataflow, node: Node) -> list[str]:
    """The schemes that an op's Q/DQ are an instance of."""
    table, node = flow.table, flow.head(node)
    weight, inputs = weight_of(node), flow.dequantizers(node)
    weights = flow.encoding(weight) if weight in inputs and weight else None
    if not flow.is_integer(node):
        weight_only = weights and all(map(flow.program.is_constant, inputs))
        return [
            n
            for n, s in table.schemes.items()
            if weights and weight_only and not s.activation and s.weight.matches(weights)
        ]
    if table.any_encoding:
        return list(table.schemes)
    dynamic = flow.is_dynamic(node)
    # An op goes by the encodings that it reads. One that only makes a constant goes by what it writes.
    edges = [dq for dq in inputs if not flow.program.is_constant(dq)] or flow.quantizers(node)
    activations = [encoding for encoding in map(flow.encoding, edges) if encoding]

    def takes(scheme: Scheme, encoding: Encoding) -> bool:
        return any(spec and spec.holds(encoding) for spec in (scheme.activation, *table.extra_activations))

    def fits(scheme: Scheme) -> bool:
        if scheme.activation is None or scheme.activation.dynamic != dynamic:
            return False
        if weights and flow.program.is_constant(weight) and not _takes_weight(scheme, weight, weights):
            return False
        return not activations or any(takes(scheme, encoding) for encoding in activations)

    return [name for name, scheme in table.schemes.items() if fits(scheme)]


def _takes_weight(scheme: Scheme, dq: Node, encoding: Encoding) -> bool:
    """One scale can stand for a single channel's, but not when it is spelled per tensor."""
    row = qdq_row(dq.target)
    per_tensor = row is not None and row[0].granularities == ("tensor",)
    return scheme.weight.matches(encoding) and (not per_tensor or "tensor" in scheme.weight.granularity)
