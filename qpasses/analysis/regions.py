"""Runs of ops of one kind: integer regions, and the float islands between them."""

from collections.abc import Mapping
from dataclasses import dataclass

import networkx as nx
from torch.fx import Node

from qpasses.analysis.dataflow import Dataflow


@dataclass(frozen=True)
class Region:
    """Connected ops of one kind that can run in one go: no path leaves them and comes back."""

    kind: str
    ops: tuple[Node, ...]
    before: tuple[Node, ...]
    """The ops of other regions that feed this one."""
    after: tuple[Node, ...]


def regions(flow: Dataflow, kinds: Mapping[Node, str] | None = None) -> list[Region]:
    """The regions of a program, each after those that feed it.

    `kinds` labels the ops that count, and the rest are seen through. By default, every op is "integer" or
    "float".
    """
    if kinds is None:
        kinds = {node: "integer" if flow.is_integer(node) else "float" for node in flow.ops}
    feeders = _feeders(flow, kinds)
    # A residual edge can pass an island by. Counting the changes of kind so far keeps its two ends apart.
    stage: dict[Node, int] = {}
    for node, sources in feeders.items():
        stage[node] = max((stage[n] + (kinds[n] != kinds[node]) for n in sources), default=0)
    # An op that reads no other op, such as one on weights, goes with its first reader.
    earliest: dict[Node, int] = {}
    for node, sources in feeders.items():
        for source in sources:
            if not feeders[source]:
                due = stage[node] - (kinds[source] != kinds[node])
                earliest[source] = min(due, earliest.get(source, due))
    stage |= earliest

    joined = nx.utils.UnionFind(feeders)
    for node, sources in feeders.items():
        joined.union(node, *(n for n in sources if stage[n] == stage[node]))
    members: dict[Node, list[Node]] = {}
    for node in sorted(feeders, key=stage.__getitem__):
        members.setdefault(joined[node], []).append(node)
    links = nx.DiGraph(
        [(n, node) for node, sources in feeders.items() for n in sources if joined[n] != joined[node]]
    )
    links.add_nodes_from(feeders)
    return [
        Region(
            kinds[ops[0]],
            tuple(ops),
            before=tuple(dict.fromkeys(n for node in ops for n in links.predecessors(node))),
            after=tuple(dict.fromkeys(n for node in ops for n in links.successors(node))),
        )
        for ops in members.values()
    ]


def _feeders(flow: Dataflow, kinds: Mapping[Node, str]) -> dict[Node, list[Node]]:
    """For each labelled op, the nearest labelled ops upstream."""
    feeders: dict[Node, list[Node]] = {}
    origins: dict[Node, list[Node]] = {}
    for node in flow.program.nodes():
        sources = list(dict.fromkeys(origin for n in node.all_input_nodes for origin in origins[n]))
        origins[node] = [node] if node in kinds else sources
        if node in kinds:
            feeders[node] = sources
    return feeders
