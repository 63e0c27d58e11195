"""Puts Q and DQ back at each boundary between floats and integers, and requantizes where encodings change.

Before: the graph is folded, or is a region cut from a folded graph. After: an integer op reads and gives
integers, and its `meta["val"]` says so. The graph is still folded.

    x -> tanh -> sin -> out        becomes        x -> Q -> tanh -> DQ -> Q -> sin -> DQ -> out

The middle pair appears only if `sin` reads another encoding than `tanh` writes.
"""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from qpasses.analysis.folding import plan_folding
from qpasses.analysis.integer_ops import holds_floats
from qpasses.backends.formats import format_of
from qpasses.errors import QPassesError
from qpasses.ir import Program, operands
from qpasses.ir.annotations import ANNOTATION, Step, is_integer_op
from qpasses.ir.retype import retype
from qpasses.ir.uses import Mask, Use, changes, render, trace
from qpasses.passes.annotate_quant_attrs import is_folded_for, require_annotations
from qpasses.passes.base import Edit, TablePass
from qpasses.passes.fold_qdq import refuse_explicit_backend


@dataclass(frozen=True, eq=False)
class InsertIOQDQ(TablePass):
    edits_folded = True

    def plan(self, program: Program) -> Edit | None:
        refuse_explicit_backend(program, self.backend)
        if not is_folded_for(program, self.backend):
            self._require_nothing_to_fold(program)
        integer = set(filter(is_integer_op, program.nodes()))
        uses = {
            consumer: [use if use.chain else _mend_cut(program, use) for use in read]
            for consumer, read in trace(program).items()
        }
        masks = changes(uses, partial(_boundaries, integer))
        if not masks:
            return None

        def edit() -> None:
            describe = format_of(self.backend).describe_integers
            for node, conversion in render(program, uses, masks).items():
                if conversion.quantizes:
                    node.meta.update(describe(node, conversion))
            for consumer in {use.consumer for use in masks} & integer:
                # The op may now read a Q that was explicit before, or integers whose meta was on their DQ.
                for node, use in zip(operands(consumer), uses[consumer], strict=True):
                    absorbed = any(use.shown) and not program.is_constant(node)
                    if use.dequantized and (node is not use.source or absorbed):
                        node.meta = describe(node, use.chain[-1].conversion.inverse()) | node.meta
            retype(program, integers=True)
            program.set_folded(True)

        return edit

    def _require_nothing_to_fold(self, program: Program) -> None:
        folding = plan_folding(program, self.backend, format_of(self.backend).scope)
        require_annotations(folding, self.backend, "FoldQDQ and InsertIOQDQ")
        if use := next(iter(folding.masks()), None):
            raise QPassesError(
                f"Node {use.consumer.name!r} is not folded yet. Run FoldQDQ before InsertIOQDQ."
            )


def _boundaries(integer: set[Node], use: Use) -> Mask:
    if not use.reads_values:
        return use.shown
    chain, recoded = use.chain, set(use.recoded)
    shown = [True] * len(chain)
    for position in range(1, len(chain)):
        if chain[position].conversion.quantizes and chain[position] not in recoded:
            shown[position - 1] = shown[position] = False  # A DQ and a Q that give the same integers again.
    if use.source in integer and chain[0].conversion.quantizes:
        shown[0] = False
    if use.consumer in integer and use.dequantized:
        shown[-1] = False
    return tuple(shown)


def _mend_cut(program: Program, use: Use) -> Use:
    """Where a partitioner cut the graph, the Q/DQ were folded into a node on the other side."""
    annotation = use.source.meta.get(ANNOTATION)
    if not (annotation and annotation.integer and use.reads_values):
        return use
    if (is_integer_op(use.source) and is_integer_op(use.consumer)) or not holds_floats(
        program.val(use.source)
    ):
        return use
    if annotation.output is None:
        raise QPassesError(
            f"Node {use.source.name!r} has no encoding of its own, but {use.consumer.name!r} reads it across "
            "a boundary. Keep it in one region with the op that it is fused to."
        )
    name, output = use.source.name, annotation.output
    chain = Step(f"{name}_q", output), Step(f"{name}_dq", output.inverse())
    return Use(use.source, use.consumer, chain, (None, None))
