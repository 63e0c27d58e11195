"""What QNN's and Samsung's meta have in common: one encoding for a value, and requantizations by consumer."""

from collections.abc import Iterator
from operator import getitem

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.ir import Conversion
from qpasses.ir.uses import Use, Uses, each


def stored_values(folding: Folding, uses: Uses) -> dict[Node, Conversion]:
    """Each node that the backend should take for a quantized tensor, and how it is stored."""
    stored = {}
    for node, annotation in folding.annotations.items():
        output = annotation.output
        if output and output.quantizes:
            stored[node] = output
            if node.target is getitem:  # The backend builds the op, and skips the getitem.
                stored[folding.program.input_of(node)] = output
    for use in each(uses):
        if not use.chain or not use.reads_values:
            continue
        output, last = folding.annotations[use.source].output, use.nodes[-1]
        if output and (last is None or folding.is_weight(use)):
            stored[use.source] = output
        elif last and use.dequantized and folding.annotations[use.consumer].integer:
            # The explicit Q/DQ run elsewhere. Quantizing their result again loses nothing.
            stored[last] = use.chain[-1].conversion.inverse()
    return stored


def requantized(uses: Uses) -> Iterator[Use]:
    return (use for use in each(uses) if len(use.chain) > 2 and not any(use.nodes) and len(use.stages) > 1)
