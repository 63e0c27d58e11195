"""Respells each Q/DQ in an op family that the backend reads, where the new op gives the same bits.

A symmetric `dequantize_per_channel_group` becomes torchao's `dequantize_affine` for QNN, say. An op with no
exact spelling stays as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qpasses.ir import FAMILIES, Builder, Conversion, Program, qdq_row
from qpasses.ir.arithmetic import same_bits
from qpasses.passes.base import Edit, TablePass


@dataclass(frozen=True, eq=False)
class LegalizeQDQ(TablePass):
    def plan(self, program: Program) -> Edit | None:
        readable = self.backend.families
        spellings: dict[Conversion, Conversion | None] = {}
        respelled = {}
        for node in program.nodes():
            row = qdq_row(node.target)
            if row and row[0].name not in readable and (old := program.conversion(node)):
                if old not in spellings:
                    spellings[old] = _respell(old, program.val(program.input_of(node)).shape, readable)
                if new := spellings[old]:
                    respelled[node] = new
        if not respelled:
            return None

        def edit() -> None:
            for node, conversion in respelled.items():
                replacement = Builder(program, node).convert(program.input_of(node), conversion)
                replacement.meta = {**node.meta, **replacement.meta}
                node.replace_all_uses_with(replacement)
                program.erase(node)

        return edit


def _respell(old: Conversion, shape: Sequence[Any], readable: Sequence[str]) -> Conversion | None:
    scale = old.roles["scale"]
    for family in FAMILIES.values():  # The plainest come first.
        if family.name in readable:
            op = old.in_dialect(family.quantize if old.quantizes else family.dequantize)
            new = Conversion.spell(
                op, old.encoding, shape, scale.dtype if isinstance(scale, Tensor) else None
            )
            if new and same_bits(old, new):
                return new
    return None
