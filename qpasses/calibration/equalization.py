"""Brings the groups of a norm's input to one size, so that one scale serves them all.

    norm(x, eps) == norm((x - shift) * gain, eps * gain ** 2)    for any shift and positive gain per group

Both go into the layer that computes `x`. With a weight scale per channel, that costs nothing at run time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpasses.calibration.graphs import FROZEN, Layer, as_layer, count_readers, is_a, store, stored
from qpasses.calibration.rounding import InputMoments
from qpasses.calibration.sampling import Extents
from qpasses.passes.norms.reading import Norm

_LEAST_WIDE_PEAK = 16.0
"""Arm's 16-bit observers give no range below 8."""
_NARROW_PEAK = 3.0
"""Samsung's quantizer gives a value, its square and its reciprocal one encoding, so they must be alike."""
_CREST = 4.0
"""A usual group's peak, in deviations."""


@dataclass(frozen=True)
class Producer:
    """A layer that can be rescaled: nothing but one norm depends on its output or its weights."""

    layer: Layer
    moments: InputMoments | None

    def equalize(self, norm: Norm, seen: Extents, wide: bool) -> tuple[Norm, Extents]:
        """Rescales the layer. Gives the norm that then computes what the old one did, and its input.

        `wide` says that the backend has 16-bit activations.
        """
        layer = self.layer
        shift = seen.mean.mean(0) * bool(layer.bias and norm.input is layer.node)
        # Loud samples set the range, but the loudest alone would be a noisy guide.
        peak = torch.maximum(seen.high - shift, shift - seen.low).pow(4).mean(0).pow(1 / 4)
        size = (peak**2 + _CREST**2 * norm.eps).sqrt()
        # A group that never moved may yet wake up, as loud as any.
        movement = seen.high.std(0) + seen.low.std(0) if len(seen.high) > 1 else (seen.high - seen.low)[0]
        silent = movement <= 1e-6 * peak
        target = max(float(size.max()), _LEAST_WIDE_PEAK) if wide else _NARROW_PEAK
        gain = (target / torch.where(silent, size.max(), size)).nan_to_num(1, posinf=1)

        weight = stored(layer.weight).detach()
        weight = self.moments.rounded(weight) if self.moments else weight
        gains, shifts = (v.repeat_interleave(weight.shape[layer.axis] // len(gain)) for v in (gain, shift))
        store(layer.weight, weight * gains.float().reshape(-1, *[1] * (weight.dim() - 1 - layer.axis)))
        if layer.bias:
            store(layer.bias, ((stored(layer.bias).detach() - shifts) * gains).float())
        return replace(norm, eps=(norm.eps * gain**2).float().reshape(1, -1, 1, 1)), seen.mapped(shift, gain)


def find_producers(
    module: GraphModule, norms: Iterable[Norm], weight_specs: dict[Node, Any]
) -> dict[Node, Producer]:
    """The producer of each norm that has one."""
    readers = count_readers(module)
    producers = {}
    for norm in norms:
        source = norm.input
        while is_a(source, "aten.relu", "aten.leaky_relu") and len(source.users) == 1:
            source = source.all_input_nodes[0]
        layer, spec = as_layer(source), weight_specs.get(source)
        if not isinstance(norm.groups, int) or norm.running or norm.returns_statistics or layer is None:
            continue
        parameters = [node for node in (layer.weight, layer.bias) if node]
        if (
            all(n.op == "get_attr" and readers[n.target] == 1 and FROZEN not in n.meta for n in parameters)
            and len(source.users) == 1
            and stored(layer.weight).dim() == len(norm.shape)  # Otherwise its channels are not the norm's.
            and not (layer.axis and layer.groups > 1)
            and getattr(spec, "qscheme", None) in (torch.per_channel_symmetric, torch.per_channel_affine)
            and getattr(spec, "ch_axis", None) == layer.axis
        ):
            producers[norm.node] = Producer(layer, InputMoments.if_useful(layer, spec))
    return producers
