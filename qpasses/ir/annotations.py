"""What the Q/DQ passes keep in `node.meta`."""

from typing import NamedTuple

from torch.fx import Node

from qpasses.ir.encoding import Encoding
from qpasses.ir.families import Conversion

ANNOTATION = "qpasses"
"""The key of a node's `Annotation`."""
FOLDED = "qpasses_folded"
"""The key of the Q/DQ folded into a node: one `Chain` for each of its operands."""


class Step(NamedTuple):
    name: str
    """Uses that shared one Q or DQ node share this name, and so share a node again when unfolded."""
    conversion: Conversion


Chain = tuple[Step, ...]


class Annotation(NamedTuple):
    table: str
    inputs: tuple[Encoding | None, ...]
    """The encoding in which the node reads each operand, list elements included."""
    output: Conversion | None
    """How the node's value is stored as integers, if all its uses agree."""
    integer: bool
    """Whether the node is an op that computes on integers, and so absorbs the Q/DQ next to it."""
    reason: str | None = None
    """Why an op next to Q/DQ stays in float, or why a Q or DQ stays explicit."""


def is_integer_op(node: Node) -> bool:
    # A partition's placeholder has the annotation of the op that it stands for.
    return node.op == "call_function" and ANNOTATION in node.meta and node.meta[ANNOTATION].integer


def is_folded(node: Node) -> bool:
    return FOLDED in node.meta
