"""A graph as the Q/DQ passes see it: ops joined by uses, each through a chain of conversions.

Each step of a chain is either shown, as a node, or folded into the `meta` of the node that reads it.
Folding, inserting IO and unfolding all leave the chains as they are, and change only which steps are shown.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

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


@dataclass(slots=True, eq=False)
class Use:
    """One operand of one consumer."""

    source: Node
    consumer: Node
    chain: Chain
    nodes: tuple[Node | None, ...]
    """For each step, its node, or None if it is folded."""
    shown: Mask = field(init=False)
    reads_values: bool = field(init=False)
    """False if the consumer needs only the shape."""
    dequantized: Encoding | None = field(init=False, default=None)
    """The encoding in which the consumer reads it, if the chain ends in a DQ."""
    recoded: Chain = field(init=False)
    """The steps whose encoding differs from that of the step before."""

    def __post_init__(self) -> None:
        self.shown = tuple(map(bool, self.nodes))
        self.reads_values = self.consumer.target not in READS_SHAPE
        encoding = None
        recoded: list[Step] = []
        for step in self.chain:
            before, encoding = encoding, step.conversion.encoding
            if before is not None and before is not encoding and before != encoding:
                recoded.append(step)
        self.recoded = tuple(recoded)
        if self.chain and not self.chain[-1].conversion.quantizes:
            self.dequantized = encoding

    @property
    def reinterprets(self) -> bool:
        """Whether a DQ reads integers in another encoding than the Q before it wrote."""
        return bool(self.recoded) and not all(step.conversion.quantizes for step in self.recoded)


Uses = dict[Node, list[Use]]
"""Every node that is not a step of some chain, in graph order, with a use for each operand."""


_Link = tuple[Node, Chain, Step]
"""A shown step: the node that it reads, the steps folded in between, and itself."""


def why_explicit(program: Program, node: Node) -> str | None:
    """Why a Q or DQ cannot be a step of a chain, which may move and be shared anew."""
    if program.conversion(node) is None:
        return "its parameters are not constants of the program"
    stale = program.overwritten(node.graph)
    if program.input_of(node) in stale or (node in stale and len(node.users) > 1):
        return "an in-place op overwrites its input or its result"
    return None


def trace(program: Program) -> Uses:
    if "uses" not in program.facts:
        program.facts["uses"] = {
            node: read for graph in program.graphs for node, read in _trace(program, graph).items()
        }
    return program.facts["uses"]  # type: ignore[no-any-return]


def _trace(program: Program, graph: Graph) -> Uses:
    uses: Uses = {}
    steps: dict[Node, _Link] = {}
    anything_moves = not program.overwritten(graph)
    for node in graph.nodes:
        if not node._input_nodes:  # A partition's placeholder has the meta of the op that it stands for.
            uses[node] = []
            continue
        folded = node.meta.get(FOLDED, ())
        if (conversion := program.conversion(node)) and (anything_moves or not why_explicit(program, node)):
            steps[node] = program.input_of(node), folded[0] if folded else (), Step(node.name, conversion)
        else:
            uses[node] = [
                _follow(operand, node, chain, steps) for operand, chain in _with_folded(node, folded)
            ]
    return uses


def _follow(source: Node, consumer: Node, folded: Chain, steps: dict[Node, _Link]) -> Use:
    if source not in steps:
        return Use(source, consumer, folded, (None,) * len(folded))
    chain: list[Step] = [*folded[::-1]]
    nodes: list[Node | None] = [None] * len(folded)
    while source in steps:
        nodes.append(source)
        source, folded, step = steps[source]
        chain.append(step)
        if folded:
            chain += folded[::-1]
            nodes += [None] * len(folded)
    return Use(source, consumer, tuple(chain[::-1]), tuple(nodes[::-1]))


def _with_folded(node: Node, folded: tuple[Chain, ...]) -> Iterable[tuple[Node, Chain]]:
    read = operands(node)
    if len(folded) == len(read):
        return zip(read, folded, strict=True)
    if any(folded) and not qdq_row(node.target):
        raise QPassesError(
            f"Node {node.name!r} has other operands than when it was folded. "
            "Run the pass that changed it before FoldQDQ."
        )
    return zip(read, (*folded, *[()] * len(read)), strict=False)


def each(uses: Uses) -> Iterable[Use]:
    return itertools.chain.from_iterable(uses.values())


def agreed_conversion(uses: list[Use]) -> Conversion | None:
    """The conversion with which all these uses of one value begin, if there is one."""
    first = uses[0].chain[0].conversion if uses and uses[0].chain else None
    for use in uses[1:]:
        if not (first and use.chain and same_bits(first, use.chain[0].conversion)):
            return None
    return first


def changes(uses: Uses, shown: Callable[[Use], Mask]) -> dict[Use, Mask]:
    """The uses in which other steps are to be shown than are now, in graph order."""
    return {use: mask for use in each(uses) if use.chain and (mask := shown(use)) != use.shown}


def render(program: Program, uses: Uses, masks: dict[Use, Mask]) -> dict[Node, Conversion]:
    """Edits the graph until just the chosen steps are nodes. Gives the nodes that it added."""
    added = {}
    order = dict(zip(program.nodes(), itertools.count()))
    kept = (use for use in each(uses) if True in use.shown and True in masks.get(use, use.shown))
    built = {key: node for use in kept for key, node in _keyed_nodes(use)}
    for consumer in dict.fromkeys(use.consumer for use in masks):
        read, folded = [], []
        for use in uses[consumer]:
            value, start = use.source, 0
            for position in itertools.compress(itertools.count(), masks.get(use, use.shown)):
                key = _, pending, step = value, use.chain[start:position], use.chain[position]
                if key not in built or order.get(built[key], -1) > order[consumer]:
                    built[key] = node = Builder(program, consumer).convert(value, step.conversion, step.name)
                    node.meta[FOLDED], added[node] = (pending,), step.conversion
                value, start = built[key], position + 1
            read.append(value)
            folded.append(use.chain[start:])
        set_operands(consumer, read)
        consumer.meta[FOLDED] = tuple(folded)
    program.erase(*(node for node in order if node not in uses))
    program.touch()
    return added


def _keyed_nodes(use: Use) -> Iterable[tuple[tuple[Node, Chain, Step], Node]]:
    value, start = use.source, 0
    for position, node in enumerate(use.nodes):
        if node is not None:
            yield (value, use.chain[start:position], use.chain[position]), node
            value, start = node, position + 1
