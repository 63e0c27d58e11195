"""A graph as the Q/DQ passes see it: ops joined by uses, each through a chain of conversions.

Each step of a chain is either shown, as a node, or folded into the `meta` of the node that reads it.
Folding, inserting IO and unfolding all leave the chains as they are, and change only which steps are shown.
"""

from collections.abc import Callable, Iterable
from itertools import compress, count, pairwise
from typing import NamedTuple

import torch
from torch.fx import Node

from qpasses.errors import QPassesError
from qpasses.ir.annotations import FOLDED, Chain, Step
from qpasses.ir.arithmetic import same_bits
from qpasses.ir.builder import Builder
from qpasses.ir.encoding import Encoding
from qpasses.ir.families import Conversion, qdq_row
from qpasses.ir.ops import edge_op, operands, set_operands
from qpasses.ir.program import Program

_aten = torch.ops.aten
_SHAPE_OPS = (
    _aten.sym_size.int,
    _aten.sym_stride.int,
    _aten.sym_numel.default,
    _aten._assert_tensor_metadata.default,
)
READS_SHAPE = frozenset([*_SHAPE_OPS, *map(edge_op, _SHAPE_OPS), "_guards_fn"])

Mask = tuple[bool, ...]
"""For each step of a chain, whether it is shown."""


class Use(NamedTuple):
    """One operand of one consumer."""

    source: Node
    consumer: Node
    chain: Chain = ()
    nodes: tuple[Node | None, ...] = ()
    """For each step, its node, or None if it is folded."""

    @property
    def shown(self) -> Mask:
        return tuple([node is not None for node in self.nodes])

    @property
    def reads_values(self) -> bool:
        return self.consumer.target not in READS_SHAPE

    @property
    def dequantized(self) -> Encoding | None:
        """The encoding in which the consumer reads it, if the chain ends in a DQ."""
        last = self.chain[-1].conversion if self.chain else None
        return last.encoding if last and not last.quantizes else None

    @property
    def reinterprets(self) -> bool:
        """Whether a DQ reads integers in another encoding than the Q before it wrote."""
        steps = pairwise(step.conversion for step in self.chain)
        return any(a.quantizes and a.encoding != b.encoding for a, b in steps)

    @property
    def stages(self) -> list[Step]:
        """The first step, and each later one that changes the encoding."""
        changes = (b for a, b in pairwise(self.chain) if a.conversion.encoding != b.conversion.encoding)
        return [*self.chain[:1], *changes]


Uses = dict[Node, list[Use]]
"""Every node that is not a step of some chain, in graph order, with a use for each operand."""


def why_explicit(program: Program, node: Node) -> str | None:
    """Why a Q or DQ cannot be a step of a chain, which may move and be shared anew."""
    if program.conversion(node) is None:
        return "its parameters are not constants of the program"
    stale = program.overwritten(node.graph)
    if program.input_of(node) in stale or (node in stale and len(node.users) > 1):
        return "an in-place op overwrites its input or its result"
    return None


def trace(program: Program) -> Uses:
    if "uses" in program.facts:
        return program.facts["uses"]  # type: ignore[no-any-return]
    uses: Uses = {}
    steps: dict[Node, tuple[Node, Chain, Step]] = {}
    for node in program.nodes():
        if qdq_row(node.target) and not why_explicit(program, node):
            conversion = program.conversion(node)
            assert conversion
            folded = node.meta.get(FOLDED, [()])[0]
            steps[node] = program.input_of(node), folded, Step(node.name, conversion)
            continue
        read = operands(node)
        chains = node.meta.get(FOLDED, ())
        if qdq_row(node.target) or not any(chains) or not read:
            # A partition's placeholder has the meta of the op that it stands for.
            chains = [*chains, *[()] * len(read)][: len(read)]
        if len(chains) != len(read):
            raise QPassesError(
                f"Node {node.name!r} has other operands than when it was folded. "
                "Run the pass that changed it before FoldQDQ."
            )
        uses[node] = [
            _follow(operand, node, chain, steps) for operand, chain in zip(read, chains, strict=True)
        ]
    program.facts["uses"] = uses
    return uses


def _follow(source: Node, consumer: Node, folded: Chain, steps: dict[Node, tuple[Node, Chain, Step]]) -> Use:
    chain: list[Step] = [*reversed(folded)]
    nodes: list[Node | None] = [None] * len(folded)
    while source in steps:
        nodes.append(source)
        source, folded, step = steps[source]
        chain += step, *reversed(folded)
        nodes += [None] * len(folded)
    return Use(source, consumer, tuple(reversed(chain)), tuple(reversed(nodes)))


def each(uses: Uses) -> Iterable[Use]:
    return (use for operands in uses.values() for use in operands)


def agreed_conversion(uses: list[Use]) -> Conversion | None:
    """The conversion with which all these uses of one value begin, if there is one."""
    first = uses[0].chain[0].conversion if uses and uses[0].chain else None
    return first if first and all(u.chain and same_bits(first, u.chain[0].conversion) for u in uses) else None


def changes(uses: Uses, shown: Callable[[Use], Mask]) -> dict[Node, list[Mask]]:
    """The consumers for which other steps are to be shown than are now, with a mask for each operand."""
    masks = {consumer: [shown(use) if use.chain else () for use in read] for consumer, read in uses.items()}
    return {consumer: mask for consumer, mask in masks.items() if mask != [u.shown for u in uses[consumer]]}


def render(program: Program, uses: Uses, masks: dict[Node, list[Mask]]) -> dict[Node, Conversion]:
    """Edits the graph until just the chosen steps are nodes. Gives the nodes that it added."""
    added = {}
    order = {node: position for position, node in enumerate(program.nodes())}
    built = {key: node for use in each(uses) if any(use.nodes) for key, node in _keyed_nodes(use)}
    for consumer, wanted in masks.items():
        read, folded = [], []
        for use, mask in zip(uses[consumer], wanted, strict=True):
            value, start = use.source, 0
            for position in compress(count(), mask):
                key = _, pending, step = value, use.chain[start:position], use.chain[position]
                if key not in built or order.get(built[key], -1) > order[consumer]:
                    built[key] = node = Builder(program, consumer).convert(value, step.conversion, step.name)
                    node.meta[FOLDED], added[node] = (pending,), step.conversion
                value, start = built[key], position + 1
            read.append(value)
            folded.append(use.chain[start:])
        set_operands(consumer, read)
        consumer.meta[FOLDED] = tuple(folded)
    for node in reversed(order):
        if node not in uses:
            program.erase(node)
    program.touch()
    return added


def _keyed_nodes(use: Use) -> Iterable[tuple[tuple[Node, Chain, Step], Node]]:
    value, start = use.source, 0
    for position, node in enumerate(use.nodes):
        if node is not None:
            yield (value, use.chain[start:position], use.chain[position]), node
            value, start = node, position + 1
