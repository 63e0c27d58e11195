"""Observers that choose the range with the least squared error, in one vectorised read per tensor.

Rounding costs step**2 / 12 per value however the values are spread, so only the tails matter.
An observer therefore keeps each side's most extreme values, and no histogram.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.observer import ObserverBase, UniformQuantizationObserverBase

Array = npt.NDArray[Any]
QParams = tuple[torch.Tensor, torch.Tensor]

SYMMETRIC = torch.per_tensor_symmetric, torch.per_channel_symmetric
TAIL_SIZE = 4096
HUGE = 1e30
"""Values past this stand for infinity. They saturate, and do not count towards a range."""
RECTIFIED_CLIPPING = 0.5
"""The weight of clipping error in a tensor with no negative values. After a ReLU the extremes belong to a
few channels, and trained networks bear their loss better than noise in all the others."""
TABLE_LEVELS = 4096
"""Backends interpolate 16-bit functions from small tables, so the input of one has fewer useful levels."""


class NotFiniteError(ArithmeticError):
    """An observer saw NaN."""


class Tail:
    """The largest values seen."""

    def __init__(self) -> None:
        self.values: Array = np.empty(0, np.float32)
        self._least = 0.0

    def add(self, values: Array) -> None:
        if (fresh := values[values > self._least]).size:
            self.values = np.concatenate([self.values, fresh])
        if self.values.size > 2 * TAIL_SIZE:
            self.values = np.partition(self.values, -TAIL_SIZE)[-TAIL_SIZE:].copy()
            self._least = self.values[0]

    @property
    def peak(self) -> float:
        return float(self.values.max(initial=0))

    def limits(self, copies: int, caution: float, headroom: float, bound: float) -> tuple[Array, Array]:
        """Places to clip, and the squared error that each gives on as much fresh data as was seen.

        Each value was seen `copies` times. No limit passes the peak by more than `headroom` times the peak.
        Clipping at `bound` costs nothing.
        """
        values = np.sort(self.values)[::-1].astype(np.float64)
        if values.size < 2:
            return np.array([min(self.peak, max(bound, 0))]), np.zeros(1)
        # The spacing of the top values says how far the tail reaches past them, if it decays exponentially.
        # A bounded distribution has no spacing at the top, so it gets no headroom.
        top = min(values.size - 1, 8 * copies)
        decay = max(values[:top].mean() - values[top], 1e-30) * caution
        inside = np.linspace(values[-1] if self._least else 0, values[0], 96)
        above = np.searchsorted(-values, -inside)
        sums, squares = (np.concatenate([[0], np.cumsum(values**power)])[above] for power in (1, 2))
        seen = squares - 2 * inside * sums + above * inside**2
        beyond = np.minimum(np.linspace(0, 12, 49), headroom * values[0] / decay)
        unseen = np.concatenate(
            [(values[0] - inside + decay) ** 2 + decay**2, 2 * decay**2 * np.exp(-beyond)]
        )
        limits = np.concatenate([inside, values[0] + decay * beyond])
        errors = np.pad(seen, (0, beyond.size)) + copies * unseen
        return np.minimum(limits, max(bound, 0)), np.where(limits < bound, errors, 0)


@dataclass
class _Rows:
    """How far the ordinary rows of a tensor reach, and how much louder the loudest are."""

    below: float = 0
    above: float = 0
    typical_power: float = 0
    loudest_power: float = 0

    def add(self, x: torch.Tensor) -> None:
        powers = torch.linalg.vector_norm(x, dim=-1).square()
        median = float(powers.median())
        ordinary = powers <= 4 * median
        self.below = max(self.below, -float(x.amin(-1)[ordinary].min()))
        self.above = max(self.above, float(x.amax(-1)[ordinary].max()))
        self.typical_power += median
        self.loudest_power += float(powers.max())

    def weights(self, limits: Array, reach: float) -> Array:
        """A norm scales each row's error down by its power, so clipping only loud rows costs less."""
        ratio = self.typical_power / self.loudest_power if 0 < self.loudest_power < math.inf else 0
        return np.where(limits >= reach, min(1, 2 * ratio) or 1, 1)


class _Observer(UniformQuantizationObserverBase):  # type: ignore[misc]
    @classmethod
    def replacing(cls, other: Any, **changes: Any) -> Any:
        """An observer of this kind for the same encoding as `other`."""
        same = {name: getattr(other, name) for name in ("dtype", "qscheme", "quant_min", "quant_max")}
        return cls(**same | {"eps": float(other.eps)} | changes)

    @property
    def levels(self) -> int:
        return int(self.quant_max - self.quant_min)

    @property
    def symmetric(self) -> bool:
        return self.qscheme in SYMMETRIC


class RangeObserver(_Observer):
    """For activations. What the graph says of the tensor can be set on the observer after it is made."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vendor_floor = float(self.eps)
        if self.levels > 255:  # Some vendors' least 16-bit scale wastes most bits of a small tensor.
            self.eps.clamp_(max=2.0**-20)
        self.below, self.above = Tail(), Tail()
        self.count = 0
        self.constant = False
        """It sees the same values for every batch, so their exact range will do."""
        self.copies = 1
        """How many tensors share it. Most are views of one another."""
        self.indexes_table = False
        self.normalized = False
        """Only a norm over its last axis reads the tensor, so an error counts relative to its row."""
        self._rows = _Rows()
        self.integral = False
        """It holds whole numbers, which a power of two as the scale keeps exact."""
        self.once = False
        """It sees a single constant."""
        self.mask: float | None = None
        """The tensor may hold an attention mask, which counts as no lower than minus this."""
        self.floor, self.ceiling = -math.inf, math.inf
        """Values past these cannot occur, or make no difference."""
        self._qparams: QParams | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() and not (self.once and self.count):
            self._add(x.detach().float().cpu().numpy().ravel("K"))
            if self.normalized and x.dim() > 1:
                self._rows.add(x.detach().float())
        return x

    def _add(self, values: Array) -> None:
        # Extremes are rare, so those of interleaved blocks stand for those of the whole tensor.
        depth = min(values.size // 512, 127) or 1
        whole = values.size - values.size % depth
        blocks = values[:whole].reshape(depth, -1)
        lows, highs = (np.concatenate([ends, values[whole:]]) for ends in (blocks.min(0), blocks.max(0)))
        low, high = lows.min(), highs.max()
        if math.isnan(high):
            raise NotFiniteError(self)
        if self.mask and low < -16 * self.mask:
            self._add(np.maximum(values, -self.mask))
            return
        if max(-low, high) > HUGE:
            if (finite := values[abs(values) <= HUGE]).size:
                self._add(finite)
            return
        self.below.add(-lows)
        self.above.add(highs)
        self.count += values.size
        self._qparams = None

    def coarsen(self, scale: float) -> None:
        """Asks for at least this scale."""
        self.eps.clamp_(min=scale)
        self._qparams = None

    def bounds(self) -> tuple[float, float]:
        if self.constant:
            # float32 rounds the top of a 32-bit range up, so a value there would wrap.
            room = 2 if self.levels > 2**24 else 1
            return room * max(-self.below.peak, self.floor), room * self.above.peak
        # Most tails decay faster than exponentially. With levels to spare, though, headroom is almost free.
        levels = min(self.levels, TABLE_LEVELS) if self.indexes_table else self.levels
        caution = 0.55 if self.levels <= 255 else 1.0 if self.indexes_table else 3.0
        headroom = 0.3 if self.levels <= 255 else 0.5
        lows, low_errors = self.below.limits(self.copies, caution, headroom, -self.floor)
        highs, high_errors = self.above.limits(self.copies, caution, headroom, self.ceiling)
        width = 2 * np.maximum(lows[:, None], highs) if self.symmetric else lows[:, None] + highs
        rounding = self.count / 12 * (width / levels) ** 2
        weight = 1.0 if self.below.peak else RECTIFIED_CLIPPING
        low_errors = low_errors * self._rows.weights(lows, self._rows.below)
        high_errors = high_errors * self._rows.weights(highs, self._rows.above)
        errors = rounding + weight * (low_errors[:, None] + high_errors)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return -float(lows[low]), float(highs[high])

    def calculate_qparams(self) -> QParams:
        if self._qparams is None:
            bounds = torch.tensor(self.bounds())
            if self.integral:
                self.coarsen(2 ** math.ceil(math.log2(float(self._calculate_qparams(*bounds)[0]))))
            self._qparams = self._calculate_qparams(*bounds)
        return self._qparams


class WeightObserver(_Observer):
    """For a stored, symmetric weight. It has nothing to observe: the scales are set from the tensor."""

    def __init__(self, ch_axis: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ch_axis = ch_axis
        self.scale = torch.ones(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self) -> QParams:
        return self.scale, torch.zeros_like(self.scale, dtype=torch.int64)


def symmetric_scales(rows: torch.Tensor, quant_min: int, quant_max: int) -> torch.Tensor:
    """One scale per row, for the least squared error. A row of zeros gets 0."""
    peaks = torch.maximum(rows.amax(1), -rows.amin(1)).float()
    scales = peaks / ((quant_max - quant_min) / 2)
    if not (ratios := _trials(quant_max, *rows.shape)):
        return scales
    step = max(1, 2**17 // rows.shape[1])  # Small enough to stay in cache for every trial.
    for block, scale in zip(rows.split(step), scales.split(step), strict=True):
        unit = block.float() / scale.clamp(min=1e-30)[:, None]
        trials = [
            (unit / ratio).round_().clamp_(quant_min, quant_max).mul_(ratio).sub_(unit).norm(dim=1)
            for ratio in ratios
        ]
        scale *= torch.tensor(ratios)[torch.stack(trials, 1).argmin(1)]
    return scales


def _trials(quant_max: int, count: int, length: int) -> list[float]:
    """The scales worth trying, relative to the one that just holds the largest weight."""
    if quant_max >= 16:  # Clipping gains nothing, but a short row may happen to round well.
        return [1 + 0.006 * step for step in range(12)] if length <= 128 and count * length <= 2**15 else []
    # The longer the row and the fewer the levels, the more it pays to clip.
    shortest = 0.2 if quant_max == 1 else 0.45 if length > 128 else 0.85
    return [ratio for step in range(-1, 12) if (ratio := 1 - 0.07 * step) >= shortest]


class Probe(ObserverBase):  # type: ignore[misc]
    """Looks at a tensor during calibration, and leaves nothing in the converted graph."""

    def __init__(self) -> None:
        super().__init__(torch.float32)

    def attach(self, tensor: Node, before: Node) -> Self:
        module, name = before.graph.owning_module, f"probe_{before.name}"
        assert module is not None
        module.add_module(name, self)
        with before.graph.inserting_before(before):
            before.graph.call_module(name, (tensor,))
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def calculate_qparams(self) -> QParams:
        raise TypeError("A probe quantizes nothing.")

    def convert(self, module: GraphModule, node: Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
