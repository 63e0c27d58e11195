"""In eval mode a batch norm is `x * gain + offset`, per channel, and needs no op of its own."""

from typing import Any

import torch
from torch.fx import Node

from qpasses.calibration.graphs import (
    FROZEN,
    Layer,
    add_constant,
    argument,
    as_layer,
    set_bias,
    store,
    stored,
)
from qpasses.calibration.overrides import Choices
from qpasses.ir import Builder, Program

aten = torch.ops.aten


def rewrite_batch_norm(norm: Node, program: Program, choices: Choices) -> None:
    """None stays after a layer: torchao would fold it even where the layer's output has other users."""
    operands = [argument(norm, name) for name in ("running_mean", "running_var", "weight", "bias")]
    if operands[0] is None or not all(map(program.is_constant, filter(None, operands))):
        return
    mean, variance, gamma, beta = (operand and program.constant(operand) for operand in operands)
    gain = torch.rsqrt(variance + argument(norm, "eps")) * (1 if gamma is None else gamma)
    offset = (0 if beta is None else beta) - mean * gain
    layer, scheme = as_layer(program.input_of(norm)), choices(norm)
    if layer and _can_rescale(layer):
        result = _rescale(layer, gain, offset)
    elif layer or (choices.table.runs("aten.add", scheme) and not choices.table.runs(norm.target, scheme)):
        result = _scale_channels(norm, program, gain, offset)
    else:
        return
    for output in [norm] if isinstance(norm.meta["val"], torch.Tensor) else list(norm.users):
        output.replace_all_uses_with(result)


def _can_rescale(layer: Layer) -> bool:
    return (
        len(layer.node.users) == 1
        and all(n.op == "get_attr" and FROZEN not in n.meta for n in (layer.weight, layer.bias) if n)
        and layer.node.meta["val"].dim() == stored(layer.weight).dim()
    )


def _rescale(layer: Layer, gain: torch.Tensor, offset: torch.Tensor) -> Node:
    weight = stored(layer.weight)
    # As [groups, a, b, taps], where a or b counts the output channels of a group.
    grouped = weight.reshape(layer.groups, weight.shape[0] // layer.groups, weight.shape[1], -1)
    gains = gain.reshape(layer.groups, -1, 1, 1).transpose(1, 1 + layer.axis)
    store(layer.weight, (grouped * gains).reshape(weight.shape).to(weight.dtype))
    bias = offset if layer.bias is None else offset + stored(layer.bias) * gain
    set_bias(layer, bias.to(weight.dtype))
    return layer.node


def _scale_channels(norm: Node, program: Program, gain: torch.Tensor, offset: torch.Tensor) -> Node:
    """A depthwise convolution where there is one: it rounds once, and has a scale for each gain."""
    result = program.input_of(norm)
    value = program.val(result)
    ones = [1] * (value.dim() - 2)

    def call(op: Any, *args: Any) -> Node:
        node = Builder(program, norm).call(op, result, *args)
        node.meta = norm.meta | {"val": node.meta["val"]}
        return node

    def constant(role: str, tensor: torch.Tensor, *shape: int) -> Node:
        return add_constant(norm, role, tensor.reshape(-1, *shape).to(value.dtype))

    if conv := {3: aten.conv1d.default, 4: aten.conv2d.default}.get(value.dim()):
        parameters = constant("gain", gain, 1, *ones), constant("offset", offset)
        return call(conv, *parameters, ones, [0] * len(ones), ones, len(gain))
    result = call(aten.mul.Tensor, constant("gain", gain, *ones))
    return call(aten.add.Tensor, constant("offset", offset, *ones))
