"""A conversion in the two spellings that every backend's meta is modelled on."""

from typing import Any

import torch

from qpasses.ir import FAMILIES, Conversion, edge_op


def plain_arguments(conversion: Conversion) -> tuple[Any, dict[str, Any]]:
    """An edge op and its arguments by name: per tensor or per channel if it can be, else as spelled."""
    encoding = conversion.encoding
    named: dict[str, Any] = {"scale": encoding.scale, "zero_point": encoding.zero_point}
    family = FAMILIES["per_tensor"]
    # A single channel is one block, but its builder still expects lists.
    if encoding.granularity == "channel" or conversion.family.name == "per_channel":
        family = FAMILIES["per_channel"]
        scales = conversion.roles["scale"].detach().flatten()
        zero_points = torch.as_tensor(encoding.zero_point).flatten().expand(scales.shape).contiguous()
        axis = encoding.axis if encoding.block else conversion.arguments["axis"]
        named = {"scales": scales, "zero_points": zero_points, "axis": axis}
    elif encoding.block:
        return edge_op(conversion.op), dict(conversion.arguments)
    named |= {"quant_min": encoding.quant_min, "quant_max": encoding.quant_max, "dtype": encoding.dtype}
    if conversion.quantizes:
        return edge_op(family.quantize), named
    return edge_op(family.dequantize), {**named, "out_dtype": conversion.arguments.get("out_dtype")}
