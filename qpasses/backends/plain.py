"""A conversion in the two spellings that every backend's meta is modelled on."""

from typing import Any

import torch

from qpasses.ir import FAMILIES, Conversion, edge_op

_PER_TENSOR, _PER_CHANNEL = FAMILIES["per_tensor"], FAMILIES["per_channel"]


def plain_arguments(conversion: Conversion) -> tuple[Any, dict[str, Any]]:
    """An edge op and its arguments by name: per tensor or per channel if it can be, else as spelled."""
    encoding = conversion.encoding
    named: dict[str, Any]
    # A single channel is one block, but its builder still expects lists.
    if conversion.family is _PER_CHANNEL or encoding.granularity == "channel":
        family, roles = _PER_CHANNEL, conversion.roles
        scales, zero_points = roles["scale"].flatten(), roles.get("zero_point")
        zero_points = (
            torch.zeros_like(scales, dtype=torch.int64) if zero_points is None else zero_points.flatten()
        )
        axis = encoding.axis if encoding.block else roles["axis"]
        named = {"scales": scales, "zero_points": zero_points, "axis": axis}
    elif encoding.block:
        return edge_op(conversion.op), dict(conversion.arguments)
    else:
        family, named = _PER_TENSOR, {"scale": encoding.scale, "zero_point": encoding.zero_point}
    named.update(quant_min=encoding.quant_min, quant_max=encoding.quant_max, dtype=encoding.dtype)
    if conversion.quantizes:
        return edge_op(family.quantize), named
    named["out_dtype"] = conversion.arguments.get("out_dtype")
    return edge_op(family.dequantize), named
