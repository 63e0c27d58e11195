"""What QNN's and Samsung's meta have in common: one encoding for a value, and requantizations by consumer."""

from collections.abc import Iterator
from operator import getitem

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.ir import FAMILIES, Conversion
from qpasses.ir.uses import Use, each


def stored_values(folding: Folding) -> dict[Node, Conversion]:
    """Each node that the backend should take for a quantized tensor, and how it is stored."""
    stored = {}
    for node, annotation in folding.annotations.items():
        output = annotation.output
        if output and (output.quantizes or folding.program.is_constant(node)):
            stored[node] = output
            if node.target is getitem and annotation.integer:  # The backend builds the op, not the getitem.
                # A Q with one channel names an axis that the op's other outputs may lack.
                per_tensor = Conversion.spell(FAMILIES["per_tensor"].quantize, output.encoding, ())
                stored[folding.program.input_of(node)] = per_tensor or output
    for use in folding.explicit:
        last = use.nodes[-1]
        integer = use.dequantized and folding.annotations[use.consumer].integer
        if last and integer and not (folding.is_weight(use) and use.source in stored):
            # The explicit Q/DQ run elsewhere. Quantizing their result again loses nothing.
            stored[last] = use.chain[-1].conversion.inverse()
    return stored


def requantized(folding: Folding) -> Iterator[Use]:
    return (
        use for use in each(folding.uses) if use.recoded and use.reads_values and use not in folding.explicit
    )
