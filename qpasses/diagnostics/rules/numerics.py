"""Programs that lower without complaint and then compute the wrong values."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.analysis import Dataflow, shared_encodings
from qpasses.diagnostics.blocks import count
from qpasses.diagnostics.rules.encodings import matching_schemes, weight_of
from qpasses.diagnostics.rules.placement import INTEGER
from qpasses.diagnostics.rules.problem import Problem, Problems
from qpasses.ir import Encoding, bind
from qpasses.ir.ops import output_channel_axis

# A block scale that moves by less adds less noise than 4-bit weights have already.
_HARMLESS_ROUNDING = 0.01


def unshared_encodings(flow: Dataflow, kinds: Mapping[Node, str]) -> Problems:
    for group in shared_encodings(flow):
        for node in (node for node in group.conflicts if kinds.get(node) == INTEGER):
            encodings = filter(None, map(flow.encoding, flow.dequantizers(node) + flow.quantizers(node)))
            found = dict.fromkeys(f"({e.scale:.6g}, {e.zero_point})" for e in encodings if not e.block)
            message = "Its operands and results must share one encoding, and they differ."
            remedy = "Tie them with a SharedQuantizationSpec, as qp.quantize does."
            detail = f"scales and zero points {', '.join(found)}, in a tie of {count(len(group.ops), 'op')}"
            yield node, Problem("shared-encoding", message, remedy, detail)


def overflowing_biases(flow: Dataflow) -> Problems:
    """A bias is added in steps of input scale times weight scale, so tiny weights push it out of range."""
    for node in flow.ops:
        weight = weight_of(node)
        bias = bind(node)["bias"] if weight else None
        if bias and flow.program.is_constant(bias) and (channels := _overflows(flow, node, bias)):
            message = "Its bias saturates the accumulator, whose step is input scale times weight scale."
            remedy = "Widen the weight scale of those channels until it fits, as qp.quantize does."
            yield node, Problem("bias-overflow", message, remedy, f"in {count(channels, 'channel')}")


def wrapped_constants(flow: Dataflow) -> Problems:
    """A Q clamps in float32, which rounds the greatest int32 up to 2**31. The cast makes that the least."""
    for node in flow.ops:
        for dq in flow.dequantizers(node) if not weight_of(node) else ():  # `overflowing_biases` has those.
            encoding = flow.encoding(dq)
            if not encoding or encoding.bits < 32 or not flow.program.is_constant(dq):
                continue
            if (flow.program.constant(flow.program.input_of(dq)) == torch.iinfo(torch.int32).min).any():
                message = "A 32-bit constant reaches the least int32, to which a large positive value wraps."
                remedy = "Widen its scale until it stays clear of both ends, as qp.quantize does."
                yield node, Problem("bias-overflow", message, remedy, f"in {dq.name}")


def _overflows(flow: Dataflow, node: Node, bias: Node) -> int:
    program, inputs = flow.program, flow.dequantizers(node)
    if bias in inputs and (stored := flow.encoding(bias)) and stored.bits >= 32:
        steps = program.constant(program.input_of(bias)).double()
        return int((steps.abs() >= stored.quant_max).sum())
    x, weight = (flow.encoding(n) if n in inputs else None for n in (program.input_of(node), weight_of(node)))
    if not x or not weight or x.block or weight.granularity not in ("tensor", "channel"):
        return 0
    if weight.block and weight.axis != output_channel_axis(node):  # No step belongs to an output channel.
        return 0
    if not (schemes := matching_schemes(flow, node)):
        return 0
    values: Tensor = program.constant(bias).detach().double()
    step = x.scale * torch.as_tensor(weight.scale).double().flatten()
    step = step.repeat(len(values) // len(step))  # A grouped transposed convolution repeats its scales.
    return int((values.abs() > step * flow.table.schemes[schemes[0]].bias.quant_max).sum())


def odd_rows(flow: Dataflow) -> Problems:
    for node in flow.ops:
        weight = weight_of(node)
        if weight in flow.dequantizers(node) and (encoding := flow.encoding(weight)):
            length = flow.program.val(weight).shape[-1]
            if flow.table.misreads(encoding.bits, length):
                message = "The backend misreads 4-bit weights whose rows have an odd length."
                remedy = "Give this layer 8-bit weights, as qp.quantize does."
                yield node, Problem("odd-rows", message, remedy, f"rows of {length}")


def rounded_block_scales(flow: Dataflow) -> Problems:
    if (bits := flow.table.block_scale_bits) is None:
        return
    for node in flow.ops:
        weight = weight_of(node)
        encoding = flow.encoding(weight) if weight and weight in flow.dequantizers(node) else None
        if encoding is None or encoding.granularity not in ("group", "block"):
            continue
        if (error := _rounding_error(encoding, bits)) > _HARMLESS_ROUNDING:
            message = f"The backend rounds block scales to {bits} bits, and will differ from the Q/DQ graph."
            remedy = f"Make each block's scale a multiple of 1/{1 << bits} of its channel's largest."
            yield node, Problem("block-scales", message, remedy, f"scales move by up to {error:.0%}")


def _rounding_error(encoding: Encoding, bits: int) -> float:
    scales = torch.as_tensor(encoding.scale).float().flatten(1)
    step = scales.amax(dim=1, keepdim=True) / (1 << bits)
    return float(((scales / step).round().clamp(min=1) * step / scales - 1).abs().max())
