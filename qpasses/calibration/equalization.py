"""Brings the groups of a norm's input to one size, so that one scale serves them all.

    norm(x, eps) == norm((x - shift) * gain, eps * gain ** 2)    for any shift and positive gain per group

Both go into the layer that computes `x`. With a weight scale per channel, that costs nothing at run time.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_map_only

from qpasses.calibration.graphs import FROZEN, Layer, as_layer, is_a, store, stored
from qpasses.calibration.rounding import InputMoments
from qpasses.errors import QPassesError
from qpasses.passes.norms.reading import Norm

_ENOUGH_SAMPLES = 32
_LEAST_PEAK = 16.0
"""Arm's 16-bit observers give no range below 8."""
_CREST = 4.0
"""A usual group's peak, in deviations."""


@dataclass
class Producer:
    """The layer that feeds a norm, and what it was seen to give."""

    norm: Norm
    layer: Layer
    moments: InputMoments | None
    extents: list[Tensor] = field(default_factory=list)
    """Per batch, the least, mean and greatest value of each sample's groups."""

    def observe(self, x: Tensor) -> None:
        if x.numel():
            groups = x.reshape(len(x), int(self.norm.groups or 1), -1)
            self.extents.append(torch.stack([groups.amin(2), groups.mean(2), groups.amax(2)]))

    def equalize(self) -> Norm:
        """Rescales the layer, and gives the norm that then computes what the old one did."""
        norm, layer = self.norm, self.layer
        if not self.extents or not (extents := torch.cat(self.extents, 1).double()).isfinite().all():
            return norm
        low, mean, high = extents
        shift = mean.mean(0) * bool(norm.centers and layer.bias and norm.input is layer.node)
        # Loud samples set the range, but the loudest alone would be a noisy guide.
        peak = torch.maximum(high - shift, shift - low).pow(4).mean(0).pow(1 / 4)
        size = (peak**2 + _CREST**2 * norm.eps).sqrt()
        top = max(float(size.max()), _LEAST_PEAK)
        # A group that never moved may yet wake up, as loud as any.
        silent = (high.amax(0) - low.amin(0)) <= 1e-6 * peak.max()
        gain = (top / torch.where(silent, size.max(), size)).nan_to_num(1, posinf=1)

        weight = stored(layer.weight).detach()
        weight = self.moments.rounded(weight) if self.moments else weight
        per_group = weight.shape[layer.axis] // len(gain)
        gains, shifts = (values.repeat_interleave(per_group) for values in (gain, shift))
        store(layer.weight, weight * gains.float().reshape(-1, *[1] * (weight.dim() - 1 - layer.axis)))
        if layer.bias:
            store(layer.bias, ((stored(layer.bias).detach() - shifts) * gains).float())
        return replace(norm, eps=(norm.eps * gain**2).float().reshape(1, -1, 1, 1))


def find_producers(
    module: GraphModule, norms: Iterable[Norm], weight_specs: dict[Node, Any]
) -> list[Producer]:
    """The layers that can be rescaled: nothing but the norm depends on their output or their weights."""
    readers = Counter(node.target for node in module.graph.find_nodes(op="get_attr") for _ in node.users)
    producers = []
    for norm in norms:
        source = norm.input
        while is_a(source, "aten.relu", "aten.leaky_relu") and len(source.users) == 1:
            source = source.all_input_nodes[0]
        layer, spec = as_layer(source), weight_specs.get(source)
        if not isinstance(norm.groups, int) or norm.running or norm.returns_statistics or layer is None:
            continue
        parameters = [node for node in (layer.weight, layer.bias) if node]
        own = all(n.op == "get_attr" and readers[n.target] == 1 and FROZEN not in n.meta for n in parameters)
        if (
            own
            and len(source.users) == 1
            and stored(layer.weight).dim() == len(norm.shape)  # Otherwise its channels are not the norm's.
            and not (layer.axis and layer.groups > 1)
            and getattr(spec, "qscheme", None) in (torch.per_channel_symmetric, torch.per_channel_affine)
            and spec.ch_axis == layer.axis  # type: ignore[union-attr]
        ):
            producers.append(Producer(norm, layer, InputMoments.if_useful(layer, spec)))
    return producers


def observe(module: GraphModule, producers: list[Producer], batches: Iterable[Any]) -> None:
    """Runs the float graph on the batches, until it has seen enough."""
    watcher = _Watcher(module, producers)
    for index, batch in enumerate(batches):
        inputs = tree_map_only(Tensor, Tensor.clone, batch if isinstance(batch, tuple | list) else (batch,))
        try:
            with torch.no_grad():
                watcher.run(*inputs)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise QPassesError(f"The model fails on calibration batch {index}: {error}") from error
        if min(sum(seen.shape[1] for seen in p.extents) for p in producers) >= _ENOUGH_SAMPLES:
            return


class _Watcher(Interpreter):
    def __init__(self, module: GraphModule, producers: list[Producer]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._by_layer = {producer.layer.node: producer for producer in producers}
        self._by_norm = {producer.norm.node: producer for producer in producers}

    def run_node(self, node: Node) -> Any:
        if producer := self._by_norm.get(node):
            producer.observe(self.env[producer.norm.input])
        if (producer := self._by_layer.get(node)) and producer.moments:
            producer.moments.observe(self.env[producer.layer.input])
        return super().run_node(node)
