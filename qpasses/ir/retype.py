"""Keeps `meta["val"]` true when integer ops absorb their Q, and when they give it back."""

from operator import getitem

from qpasses.ir.annotations import ANNOTATION, is_integer_op
from qpasses.ir.program import Program


def retype(program: Program, integers: bool) -> None:
    for node in filter(is_integer_op, program.nodes()):
        output = node.meta[ANNOTATION].output
        if output and output.quantizes:
            dtype = output.encoding.dtype if integers else output.encoding.float_dtype
            node.meta["val"] = value = program.faker.cast(program.val(node), dtype)
            if node.target is getitem:
                op, position = program.input_of(node), node.args[1]
                values = program.val(op)
                op.meta["val"] = type(values)(value if i == position else v for i, v in enumerate(values))
