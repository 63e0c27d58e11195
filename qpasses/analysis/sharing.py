"""Values that must all have one encoding, because the ops between them cannot requantize."""

from dataclasses import dataclass

import networkx as nx
from torch.fx import Node

from qpasses.analysis.dataflow import Dataflow
from qpasses.ir import Encoding


@dataclass(frozen=True)
class SharedEncoding:
    ops: tuple[Node, ...]
    """Integer ops that share an encoding, and that are joined by the values between them."""
    conflicts: tuple[Node, ...]
    """Those of them whose operands and results differ in encoding."""


def shared_encodings(flow: Dataflow) -> list[SharedEncoding]:
    ties = nx.utils.UnionFind()
    agrees: dict[Node, bool] = {}
    for node in flow.ops:
        if flow.table.rule(node.target).shares_encoding and flow.head(node) is node and flow.is_integer(node):
            inputs, outputs = flow.dequantizers(node), flow.quantizers(node)
            ties.union(node, *map(flow.program.input_of, inputs), *outputs)
            encodings = [encoding for encoding in map(flow.encoding, inputs + outputs) if encoding]
            agrees[node] = all(_same_meaning(encoding, encodings[0]) for encoding in encodings)
    groups: dict[Node, list[Node]] = {}
    for node in agrees:
        groups.setdefault(ties[node], []).append(node)
    return [SharedEncoding(tuple(ops), tuple(n for n in ops if not agrees[n])) for ops in groups.values()]


def _same_meaning(a: Encoding, b: Encoding) -> bool:
    """Whether the same integers mean the same. Scales that move with a permutation cannot be compared."""
    if a.block or b.block:
        return a.dtype == b.dtype
    return (a.dtype, a.scale, a.zero_point) == (b.dtype, b.scale, b.zero_point)
