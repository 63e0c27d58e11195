"""Qualcomm's meta, as its node builders and its preprocess step read it.

Importing that backend can start an SDK download, so the keys are spelled out here.
"""

from collections import defaultdict
from functools import cache
from typing import Any

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.backends.per_node import requantized, stored_values
from qpasses.backends.plain import plain_arguments
from qpasses.ir import Conversion, qdq_row
from qpasses.ir.uses import Use, Uses, each
from qpasses.ir.values import in_dependency_order
from qpasses.tables.ops import lookup_names

KEYS = ("quant_attrs", "requantize", "bypass_node", "fallback_node")
_WEIGHTED = ("aten.convolution", "aten.linear")  # These also take a quantized weight beside a float input.


def describe(folding: Folding, uses: Uses) -> dict[Node, dict[str, Any]]:
    meta: dict[Node, dict[str, Any]] = defaultdict(dict)
    attrs = cache(_attrs)
    for node, conversion in stored_values(folding, uses).items():
        meta[node]["quant_attrs"] = dict(attrs(conversion))
    for use in requantized(uses):
        encoding = attrs(use.chain[-2].conversion)["encoding"]
        by_consumer = meta[use.source].setdefault("requantize", {})
        by_consumer[use.consumer.name] = {**attrs(use.chain[-1].conversion), "encoding": encoding}
    # The preprocess step erases every Q/DQ inside a delegate. That is right for a weight's alone.
    explicit = [
        (node, _is_delegated_weight(folding, use)) for use in each(uses) for node in use.nodes if node
    ]
    outside = {node for node, inside in explicit if not inside}
    outside.update(node for node in uses if qdq_row(node.target))
    for node, _ in explicit:
        if node not in outside:
            for part in in_dependency_order(node, lambda n: n.op != "call_function"):
                meta[part]["bypass_node"] = True
    for node in outside:
        meta[node]["fallback_node"] = True
    return meta


def describe_quantize(conversion: Conversion) -> dict[str, Any]:
    return {"quant_attrs": _attrs(conversion)}


def _is_delegated_weight(folding: Folding, use: Use) -> bool:
    if not folding.is_weight(use) or folding.annotations[use.source].output is None:
        return False
    weighted = use.consumer.op == "call_function" and lookup_names(use.consumer.target)[-1] in _WEIGHTED
    return weighted or folding.annotations[use.consumer].integer


def _attrs(conversion: Conversion) -> dict[str, Any]:
    op, attrs = plain_arguments(conversion)
    if conversion.encoding.granularity not in ("tensor", "channel"):
        attrs |= {"scale": conversion.roles["scale"], "dtype": conversion.encoding.dtype}
        attrs |= {"quant_min": conversion.encoding.quant_min, "quant_max": conversion.encoding.quant_max}
    return {**attrs, "encoding": op}
