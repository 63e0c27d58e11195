"""Qualcomm's meta, as its node builders and its preprocess step read it.

Importing that backend can start an SDK download, so the keys are spelled out here.
"""

from collections import defaultdict
from operator import getitem
from typing import Any

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.backends.per_node import requantized, stored_values
from qpasses.backends.plain import plain_arguments
from qpasses.errors import QPassesError
from qpasses.ir import Conversion, qdq_row
from qpasses.ir.uses import Use
from qpasses.ir.values import in_dependency_order
from qpasses.tables.ops import is_a

KEYS = ("quant_attrs", "requantize", "q_tensor_io", "bypass_node", "fallback_node")
_WEIGHTED = ("aten.convolution", "aten.linear")  # These also take a quantized weight beside a float input.


def describe(folding: Folding) -> dict[Node, dict[str, Any]]:
    meta: dict[Node, dict[str, Any]] = defaultdict(dict)
    uses = folding.uses
    program, stored = folding.program, stored_values(folding)
    for node, conversion in stored.items():
        if conversion.quantizes and conversion.encoding.block and program.is_constant(node):
            raise QPassesError(
                f"Node {node.name!r} is a float weight with a Q per {conversion.encoding.granularity}, which "
                "QNN's builders cannot apply. Use convert_pt2e(..., fold_quantize=True)."
            )
        meta[node]["quant_attrs"] = _attrs(conversion)
    for use in requantized(folding):
        encoding = _attrs(use.chain[-2].conversion)["encoding"]
        by_consumer = meta[use.source].setdefault("requantize", {})
        by_consumer[use.consumer.name] = {**_attrs(use.chain[-1].conversion), "encoding": encoding}

    # A float op whose result is quantized runs outside, and the next delegate quantizes its input.
    floats = [
        n for n in stored if n in uses and n.op == "call_function" and not folding.annotations[n].integer
    ]
    outside = {
        program.input_of(n) if n.target is getitem else n for n in floats if not program.is_constant(n)
    }
    # The preprocess step erases every Q/DQ inside a delegate, which is right for a weight's alone.
    outside.update(node for node in uses if qdq_row(node.target))
    explicit = [(node, use) for use in folding.explicit for node in use.nodes if node]
    outside.update(
        [n for n, use in explicit if use.consumer in outside or not _is_weight_of_op(folding, use)]
    )
    for node in outside:
        meta[node]["fallback_node"] = True
    for node in {node for node, _ in explicit} - outside:
        for part in in_dependency_order(node, lambda n: n.op != "call_function"):
            meta[part]["bypass_node"] = True
    return meta


def describe_integers(node: Node, conversion: Conversion) -> dict[str, Any]:
    passed_in = {"q_tensor_io": conversion.encoding.dtype} if node.op == "placeholder" else {}
    return {"quant_attrs": _attrs(conversion), **passed_in}


def _is_weight_of_op(folding: Folding, use: Use) -> bool:
    if not folding.is_weight(use) or folding.annotations[use.source].output is None:
        return False
    weighted = use.consumer.op == "call_function" and is_a(use.consumer.target, *_WEIGHTED)
    return weighted or folding.annotations[use.consumer].integer


def _attrs(conversion: Conversion) -> dict[str, Any]:
    op, attrs = plain_arguments(conversion)
    if conversion.encoding.block and conversion.encoding.granularity != "channel":
        attrs |= {"scale": conversion.roles["scale"], "dtype": conversion.encoding.dtype}
        attrs |= {"quant_min": conversion.encoding.quant_min, "quant_max": conversion.encoding.quant_max}
    attrs["encoding"] = op
    return attrs
