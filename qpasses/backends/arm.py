"""Arm's meta, as its passes and its TOSA serializer read it."""

from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.analysis.integer_ops import only_moves
from qpasses.backends.plain import plain_arguments
from qpasses.errors import QPassesError
from qpasses.ir import Conversion
from qpasses.ir.ops import defaults
from qpasses.ir.uses import each

KEYS = ("input_qparams", "output_qparams", "tosa_special_dtype")


def describe(folding: Folding) -> dict[Node, dict[str, Any]]:
    try:
        from executorch.backends.arm._passes.quant_args import QuantArgs
        from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
    except ImportError as error:
        raise QPassesError(
            f"Arm's meta needs its backend ({error}). Install the extra qpasses[ethos-u]."
        ) from error

    @cache
    def quant_args(conversion: Conversion) -> Any:
        _, named = plain_arguments(conversion)
        limits = named["quant_min"], named["quant_max"], named["dtype"]
        if "axis" not in named:
            return QuantArgs(named["scale"], named["zero_point"], *limits)
        return QuantArgs(
            named["scales"].tolist(), named["zero_points"].tolist(), *limits, named["axis"], True
        )

    meta: dict[Node, dict[str, Any]] = defaultdict(dict)
    uses = folding.uses
    converted = {use.source for use in each(uses) if use.chain}
    for node, annotation in folding.annotations.items():
        if not annotation.integer:
            continue
        # Where no Q or DQ spells an encoding out, only an op that computes needs to be told of it.
        implied = not only_moves(node.target)
        inputs = {}
        for position, use in zip(_positions(node), uses[node], strict=True):
            source = folding.annotations.get(use.source)
            inherited = source.output if implied and source and source.integer and not use.chain else None
            if read := use.chain[-1].conversion if use.dequantized else inherited:
                inputs[position] = args = quant_args(read)
                if (args.dtype, args.qmin, args.qmax) == (torch.int8, -7, 7):
                    meta[use.source][TosaSpecialDtype.meta_key()] = TosaSpecialDtype.INT4
        output = annotation.output if implied or node in converted else None
        outputs = {0: quant_args(output)} if output and output.quantizes else {}
        meta[node] |= {"input_qparams": inputs, "output_qparams": outputs}
    return meta


def _positions(node: Node) -> list[int]:
    """The schema position of each operand. A list's elements share one."""
    arguments = dict(enumerate(node.args))
    if node.kwargs:
        names = list(defaults(node.target))
        arguments |= {names.index(name): value for name, value in node.kwargs.items()}
    positions: list[int] = []
    for position, argument in arguments.items():
        torch.fx.node.map_arg(argument, lambda _: positions.append(position))  # noqa: B023
    return positions
