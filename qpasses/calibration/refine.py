"""What `quantize` adds to any quantizer, through torchao's hooks."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torchao.quantization.pt2e import (
    DerivedObserverOrFakeQuantize,
    HistogramObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import Quantizer

from qpasses.calibration.annotations import Site, owner_of, pass_encodings_on, remove_specs, tensor_at
from qpasses.calibration.graphs import FROZEN, MOVES, Layer, argument, as_layer, is_a, layers, stored
from qpasses.calibration.masks import MaskedRanges
from qpasses.calibration.observers import SYMMETRIC, RangeObserver, WeightObserver
from qpasses.calibration.overrides import Choices
from qpasses.calibration.placing import place_observers
from qpasses.calibration.saturation import Saturation
from qpasses.calibration.weights import BIAS_LIMIT, FrozenWeight, InputMean, LayerFit
from qpasses.errors import QPassesError
from qpasses.ir import Builder, Program, is_dequantize, qdq_row
from qpasses.tables import FLOAT

_STOCK_OBSERVERS = (HistogramObserver, MinMaxObserver, MovingAverageMinMaxObserver)
_NORMALIZED = "qpasses_normalized"


def mark_normalized(module: GraphModule) -> None:
    """Notes the tensors that reach nothing but a norm over their last axis, while norms are whole."""

    def normalizes(user: Node, node: Node) -> bool:
        if is_a(user, "aten.layer_norm", "aten.rms_norm"):
            return user.args[0] is node and len(argument(user, "normalized_shape")) == 1
        return _NORMALIZED in user.meta and is_a(user, "aten.add", "aten.clone")

    for node in reversed(module.graph.nodes):
        if node.users and all(normalizes(user, node) for user in node.users):
            node.meta[_NORMALIZED] = True


class Refined(Quantizer):  # type: ignore[misc]
    """Call `finish` between calibration and `convert_pt2e`.

    With `keep_observers`, only the default histogram observer is exchanged: any other was chosen on purpose.
    """

    def __init__(self, inner: Quantizer, choices: Choices, keep_observers: bool) -> None:
        self.inner, self.choices, self.keep_observers = inner, choices, keep_observers
        self._fits: list[LayerFit] = []
        self._frozen: list[tuple[FrozenWeight, Layer, Any]] = []
        self._ranges: list[MaskedRanges | Saturation] = []

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        frozen = {
            node.target: (node.meta[FROZEN], stored(node)._version)
            for node in model.graph.find_nodes(op="get_attr")
            if FROZEN in node.meta
        }
        # Arm's passes would generate the graph's code a hundred times, and never run it.
        lazy = _LazyGraphModule(model, model.graph)
        lazy.meta.update(model.meta)
        model = self.inner.transform_for_annotation(lazy)
        for node in model.graph.find_nodes(op="get_attr"):  # Retracing drops the meta of constants.
            if node.target in frozen:
                node.meta[FROZEN], version = frozen[node.target]
                if stored(node)._version > version:
                    raise QPassesError(
                        f"The quantizer folds a factor into {node.target!r}, which arrived quantized. Keep "
                        "it apart with overrides={'aten.mul': 'float'}, or give the float model."
                    )
        _match_index_types(model)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        self.inner.annotate(model)
        if self.choices.table.explicit_qdq:
            pass_encodings_on(model, self._shares_encoding)
        remove_specs(model, self._unwanted)
        return model

    def _shares_encoding(self, node: Node) -> bool:
        return node.op == "call_function" and self.choices.table.rule(node.target).shares_encoding

    def _unwanted(self, site: Site) -> bool:
        owner, tensor = owner_of(site), tensor_at(site)
        if is_dequantize(tensor) or qdq_row(owner.target):
            return True
        if owner.op == "call_function" and self.choices(owner) == FLOAT:
            return True
        layer = as_layer(owner)
        return bool(
            layer
            and tensor is layer.bias
            and FROZEN in layer.weight.meta
            and self._channel_scales(layer) is None
        )

    def _channel_scales(self, layer: Layer) -> torch.Tensor | None:
        """The scales of a frozen weight's accumulators. Blocks have none unless the backend rounds them."""
        encoding, bits = layer.weight.meta[FROZEN].conversion.encoding, self.choices.table.block_scale_bits
        channels = stored(layer.weight).shape[layer.axis]
        scale = torch.as_tensor(encoding.scale).float()
        name = self.choices(layer.node)
        if name != FLOAT and self.choices.table.scheme(name).weight.granularity == ("tensor",):
            channels = scale.numel()
        if encoding.granularity in ("tensor", "channel"):
            return scale.flatten().expand(channels).contiguous()
        return scale.reshape(len(scale), -1).amax(1) / 2**bits if bits and len(scale) == channels else None

    def validate(self, model: GraphModule) -> None:
        self.inner.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Site, Any]) -> None:
        self.inner.prepare_obs_or_fq_callback(model, observers)
        sites: dict[Any, list[Site]] = {}
        for site, observer in observers.items():
            if observer is not None:
                sites.setdefault(observer, []).append(site)
        weights: dict[Site, Layer] = {
            (layer.weight, layer.node): layer for layer in layers(model) if layer.weight.op == "get_attr"
        }
        program, exchanged = Program(model), {}
        for observer, group in sites.items():
            if layer := next(filter(None, map(weights.get, group)), None):
                exchanged[observer] = self._for_weight(observer, layer)
            elif type(observer) in _STOCK_OBSERVERS[: 1 if self.keep_observers else None]:
                exchanged[observer] = _for_activation(observer, group, program)
        for observer, group in sites.items():
            observers.update(dict.fromkeys(group, exchanged.get(observer, observer)))
            if isinstance(observer, DerivedObserverOrFakeQuantize):
                observer.obs_or_fqs = [exchanged.get(source, source) for source in observer.obs_or_fqs]
        for site, layer in weights.items():
            weight, source = observers.get(site), observers.get((layer.input, layer.node))
            if layer.bias and (layer.bias.op != "get_attr" or len(layer.bias.users) > 1):
                layer = replace(layer, bias=None)
            if isinstance(weight, WeightObserver):
                bias = layer.bias and observers.get((layer.bias, layer.node))
                self._fits.append(_fit(layer, source, weight, bias))
            elif isinstance(weight, FrozenWeight):
                self._frozen.append((weight, layer, source))
        self._ranges += [Saturation(model, observers), MaskedRanges(model, observers)]
        place_observers(model, observers)

    def _for_weight(self, observer: Any, layer: Layer) -> Any:
        if FROZEN in layer.weight.meta:
            return FrozenWeight(self._channel_scales(layer))
        per_channel = isinstance(observer, PerChannelMinMaxObserver)
        stock = type(observer) in (MinMaxObserver, PerChannelMinMaxObserver) or not self.keep_observers
        if stock and getattr(observer, "qscheme", None) in SYMMETRIC and observer.quant_min < 0:
            return WeightObserver.replacing(observer, ch_axis=observer.ch_axis if per_channel else None)
        return observer

    def finish(self) -> None:
        for ranges in self._ranges:
            ranges.narrow()
        for weight, layer, source in self._frozen:
            weight.fit_bias(layer, source)
        for fit in self._fits:
            fit.choose_scales()
        for fit in self._fits:
            fit.fit_bias()


def _match_index_types(module: GraphModule) -> None:
    """Arm narrows `arange` to int32, even where it is then put into an int64 tensor."""
    program = Program(module)
    for node in module.graph.nodes:
        if is_a(node, "aten.index_put"):
            target, values = (program.val(argument(node, name)) for name in ("self", "values"))
            if target.dtype != values.dtype:
                node.update_arg(
                    2, Builder(program, node).call(torch.ops.aten.to.dtype, node.args[2], target.dtype)
                )


def _for_activation(stock: Any, sites: list[Site], program: Program) -> Any:
    tensors = set(map(tensor_at, sites))
    constant = all(map(program.is_constant, tensors))
    if stock.is_dynamic or (stock.quant_max - stock.quant_min >= 2**16 and not constant):
        return stock
    observer = RangeObserver.replacing(stock)
    observer.copies, observer.constant = len(tensors), constant
    observer.once = observer.constant and len(tensors) == 1
    observer.indexes_table = any(_is_lookup(site[1]) for site in sites if isinstance(site, tuple))
    observer.normalized = observer.levels <= 255 and all(_NORMALIZED in t.meta for t in tensors)
    sources = [t for t in tensors if not is_a(t, *MOVES) or tensors.isdisjoint(t.all_input_nodes)]
    observer.integral = any(is_a(t, "aten.ceil", "aten.floor", "aten.round", "aten.trunc") for t in sources)
    lows, highs = zip(*(_known_range(source, program) for source in sources), strict=True)
    observer.floor, observer.ceiling = min(lows), max(highs)
    return observer


def _is_lookup(node: Node) -> bool:
    if is_a(node, *MOVES, "aten.add", "aten.clamp", "aten.hardtanh", "aten.mul", "aten.relu", "aten.sub"):
        return False
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_a(node, "aten.gelu", "aten.softmax")


def _known_range(node: Node, program: Program) -> tuple[float, float]:
    """Headroom past this is wasted, and is wrong where a backend leaves a clamp to the range."""
    if is_a(node, "aten.relu6"):
        return 0, 6
    if is_a(node, "aten.hardtanh"):
        return argument(node, "min_val"), argument(node, "max_val")
    if is_a(node, "aten.sigmoid", "aten.hardsigmoid", "aten.softmax", "aten.tanh", "aten.sin", "aten.cos"):
        return -1, 1
    table: Any = node.args[0] if is_a(node, "aten.embedding", "aten.index_select") else node
    if table.op == "get_attr" and program.is_constant(table) and stored(table).numel():
        low, high = stored(table).aminmax()
        return float(low), float(high)
    return -math.inf, math.inf


def _fit(layer: Layer, source: Any, weight: WeightObserver, bias: Any) -> LayerFit:
    rank = stored(layer.weight).dim()
    mean = InputMean(rank - 2).attach(layer.input, layer.node) if layer.bias and rank >= 2 else None
    limit = min(BIAS_LIMIT, getattr(bias, "quant_max", None) or BIAS_LIMIT)
    return LayerFit(layer, None if getattr(source, "is_dynamic", False) else source, weight, mean, limit)
