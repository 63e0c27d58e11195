"""What every pass builds on: encodings, the Q/DQ op registry, and one view of any graph."""

from qpasses.ir.builder import Builder
from qpasses.ir.encoding import Encoding
from qpasses.ir.families import FAMILIES, Conversion, Family, is_dequantize, is_quantize, qdq_row
from qpasses.ir.ops import aten_op, bind, edge_op, operands
from qpasses.ir.program import Program, ProgramLike

__all__ = [
    "FAMILIES",
    "Builder",
    "Conversion",
    "Encoding",
    "Family",
    "Program",
    "ProgramLike",
    "aten_op",
    "bind",
    "edge_op",
    "is_dequantize",
    "is_quantize",
    "operands",
    "qdq_row",
]
