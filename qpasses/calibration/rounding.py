"""Rounds a small layer's weights so that the errors cancel on the inputs that it really gets.

A filter on raw audio or pixels may reject nearly all of its input. The norm after it amplifies what is left,
and with it whatever the rounding of the filter's weights lets through. So each weight's error is passed on
to the weights not yet rounded, along the input's correlations (Babai's nearest plane, as in GPTQ).
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qpasses.calibration.graphs import Layer, stored

_MOST_TAPS = 64
"""The work grows with the square of a filter's size."""
_DAMPING = 1e-4
"""The share of white noise assumed in the input, for what calibration did not show."""
_TRIALS = 32


@dataclass(frozen=True)
class InputMoments:
    """The second moments of the patches that a layer's filters read."""

    layer: Layer
    quant_max: int
    total: Tensor

    @classmethod
    def if_useful(cls, layer: Layer, spec: Any) -> Self | None:
        taps = stored(layer.weight)[0].numel()
        # Only on this grid will any observer find the same scale again: the peak over `quant_max`.
        known_grid = spec.qscheme == torch.per_channel_symmetric and spec.quant_max == 127 == -spec.quant_min
        if known_grid and 1 < taps <= _MOST_TAPS and layer.groups == 1 and not layer.axis:
            return cls(layer, spec.quant_max, torch.zeros(taps, taps, dtype=torch.float64))
        return None

    def observe(self, x: Tensor) -> None:
        node, taps = self.layer.node, len(self.total)
        identity = torch.eye(taps).reshape(taps, *stored(self.layer.weight).shape[1:])
        options = {key: value for key, value in node.kwargs.items() if key != "bias"}
        patches = node.target(x, identity, None, *node.args[3:], **options)  # type: ignore[operator]
        patches = patches.reshape(len(x), taps, -1)
        moments = (patches @ patches.mT).double()
        # The norm makes every sample equally loud.
        power = moments.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)
        self.total.add_((moments / power[:, None, None]).sum(0))

    def rounded(self, weight: Tensor) -> Tensor:
        """The weight on its own grid, no further from it on the observed inputs than plain rounding is."""
        if not 0 < self.total.trace() < torch.inf:
            return weight
        taps = len(self.total)
        moments = self.total * (taps / self.total.trace()) + _DAMPING * torch.eye(taps)
        carry = torch.linalg.cholesky(torch.linalg.inv(moments), upper=True).float()
        rows = weight.reshape(len(weight), taps)
        step = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / self.quant_max

        # Slightly different steps give unrelated roundings to choose from. The first trial is plain rounding.
        steps = step * torch.cat([torch.ones(1), torch.linspace(0.992, 1.008, _TRIALS)])[:, None, None]
        trials = rows / steps
        trials[0].round_()
        for tap in range(taps):
            nearest = trials[..., tap].round().clamp(-self.quant_max, self.quant_max)
            trials[..., tap + 1 :] -= ((trials[..., tap] - nearest) / carry[tap, tap])[..., None] * carry[
                tap, tap + 1 :
            ]
            trials[..., tap] = nearest
        errors = (trials * steps - rows) / step
        costs = ((errors @ moments.float()) * errors).sum(2)
        costs[1:][trials[1:].abs().amax(2) != self.quant_max] = torch.inf
        return (trials * steps)[costs.argmin(0), torch.arange(len(rows))].reshape(weight.shape)
