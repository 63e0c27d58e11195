"""Puts Q and DQ back at each boundary between floats and integers, and requantizes where encodings change.

Before: the graph is folded, or is a region cut from a folded graph. After: an integer op reads and gives
integers, and its `meta["val"]` says so. The graph is still folded.

    x -> tanh -> sin -> out        becomes        x -> Q -> tanh -> DQ -> Q -> sin -> DQ -> out

The middle pair appears only if `sin` reads another encoding than `tanh` writes.
"""

from dataclasses import dataclass
from itertools import pairwise

from qpasses.analysis.folding import plan_folding
from qpasses.analysis.integer_ops import holds_floats
from qpasses.backends.formats import format_of
from qpasses.errors import QPassesError
from qpasses.ir import Program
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
        before = trace(program)
        uses = {consumer: [_mend_cut(program, use) for use in read] for consumer, read in before.items()}
        masks = changes(uses, _boundaries)
        if not masks:
            return None

        def edit() -> None:
            for node, conversion in render(program, uses, masks).items():
                if conversion.quantizes:
                    node.meta.update(format_of(self.backend).describe_quantize(conversion))
            retype(program, integers=True)
            program.set_folded(True)

        return edit

    def _require_nothing_to_fold(self, program: Program) -> None:
        folding = plan_folding(program, self.backend, format_of(self.backend).scope)
        require_annotations(folding, self.backend, "FoldQDQ and InsertIOQDQ")
        if node := next(iter(changes(folding.uses, folding.shown)), None):
            raise QPassesError(f"Node {node.name!r} is not folded yet. Run FoldQDQ before InsertIOQDQ.")


def _boundaries(use: Use) -> Mask:
    if not use.reads_values:
        return use.shown
    conversions = [step.conversion for step in use.chain]
    shown = [True] * len(conversions)
    for position, (a, b) in enumerate(pairwise(conversions)):
        if b.quantizes and a.encoding == b.encoding:  # The same integers again.
            shown[position] = shown[position + 1] = False
    if conversions[0].quantizes and is_integer_op(use.source):
        shown[0] = False
    if use.dequantized and is_integer_op(use.consumer):
        shown[-1] = False
    return tuple(shown)


def _mend_cut(program: Program, use: Use) -> Use:
    """Where a partitioner cut the graph, the Q/DQ were folded into a node on the other side."""
    annotation = use.source.meta.get(ANNOTATION)
    if use.chain or not (annotation and annotation.integer and use.reads_values):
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
