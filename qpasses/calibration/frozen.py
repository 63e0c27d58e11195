"""Weights whose integers are settled before calibration: they arrived quantized, or are rounded in groups.

Quantizers see a plain float weight in their place, so that they annotate the layer as usual.
The integers and their DQ go back in once the graph is converted.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from qpasses import kernels
from qpasses.calibration.graphs import FROZEN, add_constant, layers, stored
from qpasses.calibration.observers import symmetric_scales
from qpasses.calibration.overrides import Choices, leave_alone
from qpasses.errors import QPassesError
from qpasses.ir import FAMILIES, Builder, Conversion, Encoding, Program, is_dequantize, is_quantize
from qpasses.tables import FLOAT, Spec, Table


@dataclass(frozen=True, eq=False)
class Frozen:
    integers: torch.Tensor
    conversion: Conversion

    def __deepcopy__(self, memo: object) -> "Frozen":
        return self


def hide_quantized_weights(module: GraphModule, table: Table) -> list[Encoding]:
    """Marks each layer's weight that is a DQ of stored integers, and returns their encodings."""
    program, encodings = Program(module), []
    for layer in layers(module):
        conversion = program.conversion(layer.weight)
        if conversion is None or conversion.quantizes or not program.is_constant(layer.weight):
            continue
        shape = list(program.val(layer.weight).shape)
        if not table.accepts(conversion.encoding, constant=True) or table.misreads(
            conversion.encoding.bits, shape[-1]
        ):
            raise QPassesError(
                f"The weight of {layer.node.name!r} arrives as {conversion.encoding} in shape {shape}, which "
                f"table {table.name!r} does not take. Give the float model, or one quantized for it."
            )
        stand_in = add_constant(layer.node, "weight", program.constant(layer.weight))
        if conversion.family.name not in table.families:
            ops = (FAMILIES[name].dequantize for name in table.families)
            spellings = (Conversion.spell(op, conversion.encoding, shape) for op in ops)
            conversion = next(filter(None, spellings), conversion)
        stand_in.meta[FROZEN] = Frozen(program.constant(program.input_of(layer.weight)), conversion)
        layer.node.replace_input_with(layer.weight, stand_in)
        encodings.append(conversion.encoding)
    return encodings


def settle_dynamic_inputs(module: GraphModule, table: Table) -> None:
    """A layer that quantizes its own input at run time is complete, if the backend can do that."""
    supported = table.any_encoding or any(s.activation and not s.static for s in table.schemes.values())
    for layer in layers(module):
        quantize = layer.input.all_input_nodes[0] if is_dequantize(layer.input) else None
        if quantize is None or not is_quantize(quantize):
            continue
        if supported:
            leave_alone(layer.node)
        else:
            layer.node.replace_input_with(layer.input, quantize.all_input_nodes[0])


def round_in_groups(module: GraphModule, choices: Choices) -> None:
    """Freezes the linears of group-wise schemes. Other layers, and uneven rows, get a scale per channel."""
    for layer in layers(module):
        name = choices(layer.node)
        if (
            name == FLOAT
            or not layer.is_linear
            or layer.weight.op != "get_attr"
            or FROZEN in layer.weight.meta
        ):
            continue
        spec, weight = choices.table.scheme(name).weight, stored(layer.weight)
        groups, rest = divmod(weight.shape[-1], spec.group_size)
        grouped = "group" in spec.granularity and spec.symmetric and spec.storage == torch.int8
        if grouped and weight.dim() == 2 and groups > 1 and not rest:
            layer.weight.meta[FROZEN] = _round(weight, spec, choices.table)


def _round(weight: torch.Tensor, spec: Spec, table: Table) -> Frozen:
    groups = weight.float().reshape(-1, spec.group_size)
    scale = (
        symmetric_scales(groups, spec.quant_min, spec.quant_max).reshape(len(weight), -1).clamp(min=2.0**-24)
    )
    # The integers are chosen for the scales that the backend will really use.
    if table.block_scale_bits:
        unit = scale.amax(1, keepdim=True) / 2**table.block_scale_bits
        scale = (scale / unit).round().clamp(min=1) * unit
    else:
        scale = scale.bfloat16().float()
    limits: Any = {"quant_min": spec.quant_min, "quant_max": spec.quant_max}
    integers = kernels.quantize(weight.float(), scale, layout="plain", granularity="group", **limits).data
    encoding = Encoding(
        spec.storage,
        spec.quant_min,
        spec.quant_max,
        scale.to(weight.dtype),
        0,
        (1, spec.group_size),
        weight.dtype,
    )
    family = FAMILIES["affine" if "affine" in table.families else "per_channel_group"]
    conversion = Conversion.spell(family.dequantize, encoding, weight.shape)
    assert conversion is not None
    return Frozen(integers.view(torch.int8).reshape(weight.shape), conversion)


def restore_weights(module: GraphModule) -> None:
    stand_ins = [node for node in module.graph.find_nodes(op="get_attr") if FROZEN in node.meta]
    program = Program(module)
    for stand_in in stand_ins:
        frozen, user = stand_in.meta.pop(FROZEN), next(iter(stand_in.users))
        integers = add_constant(user, "integers", frozen.integers)
        stand_in.replace_all_uses_with(Builder(program, user).convert(integers, frozen.conversion))
        owner, _, name = str(stand_in.target).rpartition(".")
        module.graph.erase_node(stand_in)
        delattr(module.get_submodule(owner), name)
    if stand_ins:
        module.recompile()
