"""Samsung's meta, as its node builders and its Q/DQ insertion read it."""

from collections import defaultdict
from functools import cache
from typing import Any

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.backends.per_node import requantized, stored_values
from qpasses.backends.plain import plain_arguments
from qpasses.ir import Conversion
from qpasses.ir.uses import each

KEYS = ("quantize_attrs", "in_quantize_attrs", "requantize")
_RENAMED = {"scale": "scales", "zero_point": "zero_points", "dtype": "quant_dtype"}


def describe(folding: Folding) -> dict[Node, dict[str, Any]]:
    meta: dict[Node, dict[str, Any]] = defaultdict(dict)
    uses = folding.uses
    attrs = cache(_attrs)
    for node, conversion in stored_values(folding).items():
        meta[node] |= {"quantize_attrs": dict(attrs(conversion)), "requantize": {}}
    requantizations = list(requantized(folding))
    users = _users_once_folded(folding) if requantizations else {}
    for use in requantizations:
        position = users[use.source][use.consumer]
        meta[use.source]["requantize"][position] = dict(attrs(use.chain[-2].conversion))
    for node in folding.annotations:
        # The stock positions count each distinct operand once.
        distinct = {(use.source, use.chain): use for use in uses[node]}.values()
        read = [
            (position, dict(attrs((use.chain[:1] + use.recoded)[-1].conversion)))
            for position, use in enumerate(distinct)
            if use.dequantized
        ]
        if read:
            meta[node]["in_quantize_attrs"] = read
    return meta


def _users_once_folded(folding: Folding) -> dict[Node, dict[Node, int]]:
    """Each value's users, numbered. Those that it has now come first, then those that folding gives it."""
    staying = {*folding.uses, *(use.nodes[0] for use in folding.explicit)}
    users = {
        node: {user: i for i, user in enumerate(filter(staying.__contains__, node.users))}
        for node in folding.uses
    }
    for use in each(folding.uses):
        if use not in folding.explicit:
            users[use.source].setdefault(use.consumer, len(users[use.source]))
    return users


def describe_integers(node: Node, conversion: Conversion) -> dict[str, Any]:
    return {"quantize_attrs": _attrs(conversion)}


def _attrs(conversion: Conversion) -> dict[str, Any]:
    op, named = plain_arguments(conversion)
    return {"input": None, "target": op, **{_RENAMED.get(name, name): value for name, value in named.items()}}
