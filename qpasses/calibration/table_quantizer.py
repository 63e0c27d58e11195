"""A torchao Quantizer that knows nothing but a table."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import (
    HistogramObserver,
    MinMaxObserver,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
)
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qpasses.backends.quantizers import lift_scalars
from qpasses.calibration.annotations import output_spec
from qpasses.calibration.graphs import MOVES, Layer, argument, as_layer, is_a, is_float, writes
from qpasses.errors import QPassesError
from qpasses.tables import FLOAT, Scheme, Spec, Table

_LEAST_SCALE = 2.0**-16


@dataclass(frozen=True)
class TableQuantizer(Quantizer):  # type: ignore[misc]
    """Quantizes each op that the table runs under that node's scheme."""

    table: Table
    scheme_of: Callable[[Node], str]

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        return lift_scalars(model, lambda node: (scheme := self._scheme(node)) is not None and scheme.static)

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if Q_ANNOTATION_KEY in node.meta:
                continue
            if node.target is getitem:
                self._annotate_element(node)
            elif (scheme := self._scheme(node)) is None:
                continue
            elif (layer := as_layer(node)) and layer.weight.op == "get_attr":
                if scheme.activation and scheme.activation.dynamic and not layer.is_linear:
                    continue
                # Backends that read explicit Q/DQ want a float bias, and derive its scale themselves.
                self._finish(node, _layer_inputs(layer, scheme, not self.table.float_bias), scheme)
            elif scheme.static:
                self._annotate_op(node, scheme)
        return model

    def validate(self, model: GraphModule) -> None:
        pass

    def _scheme(self, node: Node) -> Scheme | None:
        # torchao cannot observe keyword operands.
        if not isinstance(node.target, torch._ops.OpOverload) or writes(node) or _has_keyword_operand(node):
            return None
        name = self.scheme_of(node)
        return self.table.scheme(name) if name != FLOAT and self.table.runs(node.target, name) else None

    def _annotate_op(self, node: Node, scheme: Scheme) -> None:
        statistics = argument(node, "running_mean"), argument(node, "running_var")
        sources = [source for source in node.all_input_nodes if is_float(source) and source not in statistics]
        if not sources or not isinstance(node.meta["val"], torch.Tensor | tuple | list):
            return
        spec = _activation(scheme)
        if not (self.table.rule(node.target).shares_encoding or (len(sources) == 1 and is_a(node, *MOVES))):
            self._finish(node, dict.fromkeys(sources, spec), scheme)
        # Rounding floats only to move them gains nothing.
        elif any(map(output_spec, sources)) or not self.table.runs(node.target, FLOAT):
            shared = SharedQuantizationSpec((sources[0], node))
            _annotate(node, dict.fromkeys(sources, shared) | {sources[0]: spec}, shared)

    def _annotate_element(self, node: Node) -> None:
        """An op with several results is observed at each `getitem`."""
        whole: Any = node.args[0]
        if Q_ANNOTATION_KEY in whole.meta and (scheme := self._scheme(whole)):
            shares = self.table.rule(whole.target).shares_encoding
            source = next(iter(whole.meta[Q_ANNOTATION_KEY].input_qspec_map))
            _annotate(node, {}, SharedQuantizationSpec((source, whole)) if shares else _activation(scheme))

    def _finish(self, node: Node, inputs: dict[Node, Any], scheme: Scheme) -> None:
        """Rounds the result, after the activation that follows if the backend fuses it."""
        output = _activation(scheme) if scheme.static else None
        user = next(iter(node.users)) if len(node.users) == 1 else None
        if (
            output
            and user
            and user.op == "call_function"
            and user.all_input_nodes == [node]
            and self.table.rule(node.target).fuses_with(user.target)
            and self.scheme_of(user) == self.scheme_of(node)
        ):
            _annotate(user, {}, output)
            output = None
        _annotate(node, inputs, output)


def _has_keyword_operand(node: Node) -> bool:
    return any(isinstance(value, Node) for value in node.kwargs.values())


def _annotate(node: Node, inputs: dict[Node, Any], output: Any) -> None:
    gives_floats = isinstance(node.meta["val"], torch.Tensor) and is_float(node)
    node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
        inputs, output if gives_floats else None, _annotated=True
    )


def _layer_inputs(layer: Layer, scheme: Scheme, with_bias: bool) -> dict[Node, Any]:
    # The output channels of a grouped, transposed convolution lie along no single axis of its weight.
    per_channel = scheme.weight.granularity != ("tensor",) and not (layer.axis and layer.groups > 1)
    weight = _spec(scheme.weight, axis=layer.axis if per_channel else None)
    inputs = {layer.weight: weight}
    if scheme.activation:
        inputs = {layer.input: _activation(scheme)} | inputs
    if with_bias and scheme.static and layer.bias and layer.bias.op == "get_attr":
        limit = min(scheme.bias.quant_max, torch.iinfo(scheme.bias.storage).max)
        inputs[layer.bias] = DerivedQuantizationSpec(
            [(layer.input, layer.node), (layer.weight, layer.node)],
            _bias_qparams,
            scheme.bias.storage,
            -limit,
            limit,
            torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
            ch_axis=0 if per_channel else None,
        )
    return inputs


def _bias_qparams(observers: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    (input_scale, _), (weight_scale, _) = (observer.calculate_qparams() for observer in observers)
    return input_scale * weight_scale, torch.zeros_like(weight_scale, dtype=torch.int64)


def _activation(scheme: Scheme) -> QuantizationSpec:
    assert scheme.activation is not None
    return _spec(scheme.activation, observer=HistogramObserver)


def _spec(spec: Spec, axis: int | None = None, observer: Any = MinMaxObserver) -> Any:
    if spec.dtype.startswith("float8"):
        raise QPassesError(f"`quantize` makes integer encodings, not {spec.dtype}. Choose another scheme.")
    if spec.symmetric and spec.quant_min == 0:
        raise QPassesError(
            f"Symmetric {spec.dtype} has a zero point of 0, and so no negative values. "
            "Give the scheme a signed dtype, or leave out `symmetric`."
        )
    if axis is None:
        qscheme = torch.per_tensor_symmetric if spec.symmetric else torch.per_tensor_affine
    else:
        qscheme = torch.per_channel_symmetric if spec.symmetric else torch.per_channel_affine
        observer = PerChannelMinMaxObserver
    # Without its lowest value a symmetric range has two equal halves, so that neither end is clipped.
    least = spec.quant_min + (spec.symmetric and spec.quant_min < 0 and spec.bits >= 8)
    observer = (PlaceholderObserver if spec.dynamic else observer).with_args(eps=_LEAST_SCALE)
    return QuantizationSpec(spec.storage, observer, least, spec.quant_max, qscheme, axis, spec.dynamic)
