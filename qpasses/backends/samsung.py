"""Samsung's meta, as its node builders and its Q/DQ insertion read it."""

from collections import defaultdict
from functools import cache
from typing import Any

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.backends.per_node import requantized, stored_values
from qpasses.backends.plain import plain_arguments
from qpasses.ir import Conversion
from qpasses.ir.uses import Uses, each

KEYS = ("quantize_attrs", "in_quantize_attrs", "requantize")
_RENAMED = {"scale": "scales", "zero_point": "zero_points", "dtype": "quant_dtype"}


def describe(folding: Folding, uses: Uses) -> dict[Node, dict[str, Any]]:
    meta: dict[Node, dict[str, Any]] = defaultdict(dict)
    attrs = cache(_attrs)
    for node, conversion in stored_values(folding, uses).items():
        meta[node] |= {"quantize_attrs": dict(attrs(conversion)), "requantize": {}}
    users: dict[Node, dict[Node, int]] = defaultdict(dict)
    for use in each(uses):
        users[use.source].setdefault(use.consumer, len(users[use.source]))
    for use in requantized(uses):
        folded = use.consumer in use.source.users
        position = list(use.source.users).index(use.consumer) if folded else users[use.source][use.consumer]
        meta[use.source]["requantize"][position] = dict(attrs(use.chain[-2].conversion))
    for node in folding.annotations:
        # The stock positions count each distinct operand once.
        distinct = {(use.source, use.chain): use for use in uses[node]}.values()
        read = [
            (position, dict(attrs(use.stages[-1].conversion)))
            for position, use in enumerate(distinct)
            if use.dequantized
        ]
        if read:
            meta[node]["in_quantize_attrs"] = read
    return meta


def describe_quantize(conversion: Conversion) -> dict[str, Any]:
    return {"quantize_attrs": _attrs(conversion)}


def _attrs(conversion: Conversion) -> dict[str, Any]:
    op, named = plain_arguments(conversion)
    return {"input": None, "target": op, **{_RENAMED.get(name, name): value for name, value in named.items()}}
