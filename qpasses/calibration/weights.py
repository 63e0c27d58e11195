"""Settles each layer's weight scales and bias, once the range and mean of its input are known."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg

from qpasses import kernels
from qpasses.calibration.graphs import Layer, store, stored
from qpasses.calibration.observers import Probe, QParams, RangeObserver, WeightObserver, symmetric_scales
from qpasses.errors import QPassesError

BIAS_LIMIT = 2.0**30
"""Half of int32, so that the accumulator has room for the products too."""


class InputMean(Probe):
    """The mean of each input channel of a layer."""

    def __init__(self, spatial_rank: int) -> None:
        super().__init__()
        self.spatial = tuple(range(-spatial_rank, 0))
        self.extent: tuple[int, ...] = ()
        self.totals: dict[str, Any] = {"rows": 0, "sum": 0.0, "squares": 0.0}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            self.extent = x.shape[x.dim() - len(self.spatial) :]
            rows = x.mean(self.spatial, dtype=torch.float32) if self.spatial else x.float()
            rows = rows.reshape(-1, rows.shape[-1])
            self.totals["rows"] += len(rows)
            self.totals["sum"] += rows.sum(0)
            self.totals["squares"] += float(rows.norm()) ** 2
        return x

    def estimate(self) -> torch.Tensor | None:
        """A constant input at the mean, shrunk towards zero as far as it may be chance (James-Stein)."""
        count = self.totals["rows"]
        if count < 2:
            return None
        mean: torch.Tensor = self.totals["sum"] / count
        power = float(mean.square().sum())
        noise = (self.totals["squares"] / count - power) / (count - 1)
        if not power > 2 * noise:
            return None
        mean *= 1 - noise / power
        return mean.reshape(1, -1, *[1] * len(self.extent)).expand(1, -1, *self.extent)


@dataclass(frozen=True)
class LayerFit:
    layer: Layer
    input: Any
    """The observer of the input, if it has calibrated parameters."""
    weight: WeightObserver
    mean: InputMean | None
    bias_limit: float

    def choose_scales(self) -> None:
        weight, observer = stored(self.layer.weight), self.weight
        rows = weight.reshape(1, -1) if observer.ch_axis is None else weight.movedim(observer.ch_axis, 0)
        scale = symmetric_scales(rows.reshape(len(rows), -1), observer.quant_min, observer.quant_max)
        # Requantization has a limited range of multipliers, which a dead channel would leave.
        least = min(float(observer.eps), float(scale.max()) / 1024) or float(observer.eps)
        observer.scale = scale.clamp(min=least)
        if isinstance(self.input, RangeObserver) and self.layer.bias:
            # A 16-bit input can spare a few bits for the bias more easily than the weights can.
            wanted = float((self._bias_products() / observer.scale).median())
            self.input.coarsen(min(wanted, self.input.vendor_floor))

    def fit_bias(self) -> None:
        """Widens the scales until the bias fits its integers, and takes the mean rounding error out of it."""
        if self.layer.bias is None:
            return
        if self.input is not None:
            input_scale, _ = self.input.calculate_qparams()
            self.weight.scale = torch.maximum(self.weight.scale, self._bias_products() / input_scale)
        if self.mean and self.weight.dtype == torch.int8 and (mean := self.mean.estimate()) is not None:
            bias = stored(self.layer.bias)
            store(self.layer.bias, (bias - self._mean_error(mean)).to(bias.dtype))

    def _bias_products(self) -> torch.Tensor:
        """The least product of input scale and weight scale that holds the bias."""
        assert self.layer.bias is not None
        products: torch.Tensor = stored(self.layer.bias).float().abs() / self.bias_limit
        return products if products.shape == self.weight.scale.shape else products.max()

    def _mean_error(self, mean: torch.Tensor) -> torch.Tensor:
        weight, observer, node = stored(self.layer.weight).float(), self.weight, self.layer.node
        scale = observer.scale if observer.ch_axis is not None else float(observer.scale)
        layout: Any = {
            "granularity": "tensor" if observer.ch_axis is None else "channel",
            "axis": observer.ch_axis or 0,
        }
        limits: Any = {"quant_min": observer.quant_min, "quant_max": observer.quant_max}
        integers = kernels.quantize(weight, scale, layout="plain", **layout, **limits)
        error = kernels.dequantize(integers, scale, **layout).sub_(weight)
        options, keywords = map_arg((node.args[3:], node.kwargs), lambda _: None)
        output: torch.Tensor = node.target(mean, error, None, *options, **keywords)  # type: ignore[operator]
        return output.reshape(output.shape[1], -1).mean(1)


class FrozenWeight(Probe):
    """Stands for the observer of a weight that is not to be rounded, and tells the bias its scales."""

    def __init__(self, scale: torch.Tensor | None) -> None:
        super().__init__()
        self.scale = scale

    def calculate_qparams(self) -> QParams:
        assert self.scale is not None
        return self.scale, torch.zeros_like(self.scale, dtype=torch.int64)

    def fit_bias(self, layer: Layer, source: Any) -> None:
        """These scales cannot widen, so the input's must, by at most the bits that it can spare."""
        if self.scale is None or layer.bias is None or not isinstance(source, RangeObserver):
            return
        needed = float((stored(layer.bias).abs() / self.scale).max()) / BIAS_LIMIT
        if needed > float(source.calculate_qparams()[0]) * max(source.levels / 255, 2):
            raise QPassesError(
                f"The bias of {layer.node.name!r} overflows 32 bits at its weight's given scales. "
                f"Keep it in float with overrides={{{layer.node.name!r}: 'float'}}, or give the float model."
            )
        source.coarsen(needed)
