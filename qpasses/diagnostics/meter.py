"""Sums each layer's signal and errors over the batches. Where a value leaves its layer:

    weights    clean - float          the layer's quantized weights, on exact inputs
    clipping   clipped - unrounded
    rounding   quantized - clipped

`clean` is then set back to the float model's value, so that no layer answers for another's weights. To first
order the output's error is d = sum(J e) over the layers' errors e, so a layer's part of |d|^2 is (J^T d) . e.
One backward pass from d gives that for every layer.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.diagnostics.lanes import Lanes
from qpasses.diagnostics.layers import Exit, Layers
from qpasses.diagnostics.reference import Snapshot, Snapshots
from qpasses.errors import QPassesError

UNLIKE = 0.5
"""The noise-to-signal ratio, 3 dB, past which two tensors have little in common."""
_HUGE = 1e30


@dataclass
class Tally:
    """Sums of squares."""

    signal: float = 0
    noise: float = 0
    inherited: float = 0
    clipping: float = 0
    rounding: float = 0
    weights: float = 0
    weighted_signal: float = 0
    """The signal where `weights` was measured."""
    harm: float = 0


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.dot(a.reshape(-1).float(), b.reshape(-1).float()))


def energy(x: Tensor | None) -> float:
    if x is None:
        return 0.0
    flat = x.reshape(-1).float()
    if not math.isfinite(total := float(torch.dot(flat, flat))):
        total = float(flat.nan_to_num(_HUGE, _HUGE, -_HUGE).double().square().sum())
    return total


def difference(a: Tensor, b: Tensor) -> Tensor | None:
    """None for no difference, and where shapes that depend on the data have parted."""
    return None if a is b or a.shape != b.shape else a - b


class _Tap(torch.autograd.Function):
    """Goes on with `replacement`, and shows `listener` the gradient. `root` makes autograd come by."""

    @staticmethod
    def forward(ctx: Any, root: Tensor, value: Tensor, replacement: Tensor, listener: Any) -> Tensor:
        ctx.listener = listener
        return replacement.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, ctx.listener(*gradients), None, None


class Meter:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.outputs: dict[int, Tally] = defaultdict(Tally)
        self._root = torch.zeros((), requires_grad=True)
        self._snapshots: Snapshots = {}
        self._expected: Sequence[Any] = ()
        self._last: list[tuple[Tensor, Tensor]] = []

    def start(self, snapshots: Snapshots, expected: Sequence[Any]) -> None:
        self._snapshots, self._expected = snapshots, expected

    def leave(self, node: Node, lanes: Lanes) -> Lanes:
        quantized, clipped, unrounded, clean, weighted = lanes
        if not (isinstance(clean, Tensor) and clean.is_floating_point() and clean.numel()):
            return Lanes.of(quantized, clean, weighted)
        name = self.layers.name(self.layers.owner[node])
        tally, errors = self.tallies[name], []
        reference = clean.detach()
        signal = energy(reference)
        if match := self._match(self.layers.exits[node], reference, signal, weighted is not None, name):
            reference, residual, noise = match
            if weighted:
                signal = energy(reference)
                suspect = self.tallies[self.layers.name(weighted)]
                suspect.weights += noise
                suspect.weighted_signal += signal
                errors.append((suspect, residual))
            weighted = None
        if signal > _HUGE and quantized.shape == clipped.shape == unrounded.shape == reference.shape:
            seen = reference.abs() < _HUGE  # The rest is a mask, which any large number will do for.
            exact, actual, clipped, unrounded = (x.where(seen, 0) for x in (reference, *lanes[:3]))
            signal = energy(exact)
        else:
            exact, actual = reference, quantized
        added = difference(actual, unrounded)
        tally.signal += signal
        tally.noise += energy(difference(actual, exact))
        tally.clipping += energy(difference(clipped, unrounded))
        tally.rounding += energy(added if clipped is unrounded else difference(actual, clipped))
        if added is not None and added.shape == reference.shape:
            if errors and errors[0][0] is tally:
                added += errors.pop()[1]
            errors.append((tally, added))
        tapped = _Tap.apply(self._root, clean, reference, lambda gradient: _blame(gradient, errors))
        self._last = [(tapped, quantized)]
        return Lanes.of(quantized, tapped, weighted)

    def _match(
        self, exit: Exit, clean: Tensor, signal: float, weighted: bool, name: str
    ) -> tuple[Tensor, Tensor, float] | None:
        """The float model's value for `clean`, their difference and its energy."""
        found = [(self._snapshots.get(place, ()), place.side != "function") for place in exit.places]
        if exit.output is not None:
            found = [([Snapshot(self._expected[exit.output])], True)]
        candidates: dict[Snapshot, bool] = {}
        for snapshots, reliable in found:
            fitting = dict.fromkeys(s for s in snapshots if s.tensor.shape == clean.shape)
            for snapshot in fitting:
                sure = reliable and len(fitting) == 1
                for candidate in filter(None, [snapshot, snapshot.folded] if candidates else [snapshot.folded, snapshot]):
                    candidates[candidate] = sure or candidates.get(candidate, False)
        if not candidates:
            shapes = [tuple(s.tensor.shape) for snapshots, reliable in found if reliable for s in snapshots]
            if shapes and exit.places[-1].side == "out":
                raise QPassesError(
                    f"The models part at {name!r}: it gives shape {shapes[-1]} in the float one, and "
                    f"{tuple(clean.shape)} in the quantized one. Pass the model that was quantized."
                )
            return None
        matches = {}
        for snapshot in candidates:
            reference = _like(snapshot, clean, rescaled=weighted and len(exit.readers) == 1)
            residual = clean - reference
            if (noise := energy(residual)) > UNLIKE * signal or signal > _HUGE:
                # Quantizers shrink masks, to the same effect.
                masked = ~(reference.abs() < _HUGE) | (reference.abs() >= (10 * clean.abs()).clamp(min=1e4))
                reference, residual = clean.where(masked, reference), residual.masked_fill(masked, 0)
                noise = energy(residual)
            matches[snapshot] = reference, residual, noise
        best = min(matches.values(), key=lambda match: match[2])
        if best[2] <= (UNLIKE if weighted else 1e-3) * signal:
            return best
        sure = next((matches[snapshot] for snapshot in candidates if candidates[snapshot]), None)
        if sure and not weighted:
            raise QPassesError(
                f"The models part at {name!r}: it has no weights, and computes something else in the "
                "quantized one. Pass the model that was quantized, and keep random ops out of it."
            )
        return sure

    def finish(self, outputs: Sequence[Lanes]) -> None:
        """Measures the outputs, and traces their error back to the layers."""
        seeds = []
        for position, (lanes, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            if isinstance(expected, Tensor):
                wide = torch.promote_types(expected.dtype, torch.float32)
                seen = ~(expected.to(wide).abs() >= _HUGE)
                actual, expected = (x.to(wide).where(seen, 0) for x in (lanes.quantized, expected))
                tally = self.outputs[position]
                tally.signal += energy(expected)
                tally.noise += energy(error := actual - expected)
                if lanes.clean.requires_grad:
                    seeds.append((lanes.clean, error, tally.signal))
        if not seeds:  # The outputs are classes or indices: go by the last floats before them.
            seeds = [(x, q - x.detach(), 1.0) for x, q in self._last if x.shape == q.shape]
        # Each output counts by its own noise-to-signal ratio, however small its values.
        total = sum(signal for _, _, signal in seeds)
        gradients = [(error.nan_to_num(0, 0, 0) * (total / s if s else 1)).to(x.dtype) for x, error, s in seeds]
        self._snapshots, self._expected, self._last = {}, (), []
        if seeds:
            torch.autograd.backward([x for x, _, _ in seeds], gradients, inputs=[self._root])


def _blame(gradient: Tensor, errors: list[tuple[Tally, Tensor]]) -> Tensor:
    while errors:
        tally, error = errors.pop()
        if not math.isfinite(harm := dot(gradient, error)):
            gradient = gradient.nan_to_num(0, 0, 0)
            harm = float((gradient.double() * error.nan_to_num(_HUGE, _HUGE, -_HUGE)).sum())
        tally.harm += harm
    return gradient


def _like(snapshot: Snapshot, clean: Tensor, rescaled: bool) -> Tensor:
    """The float model's tensor as the quantized graph should have it.

    A norm ignores the size and mean of each group, and so a quantizer may change them in the layer before.
    """
    reference = snapshot.tensor.to(clean.dtype)
    if rescaled and snapshot.rows:
        ours, theirs = clean.reshape(snapshot.rows).float(), reference.reshape(snapshot.rows).float()
        mean = ours.mean(1, keepdim=True) if snapshot.centered else torch.zeros(())
        theirs = theirs - theirs.mean(1, keepdim=True) if snapshot.centered else theirs
        gain = (ours - mean).norm(dim=1, keepdim=True) / theirs.norm(dim=1, keepdim=True)
        gain = gain.where(gain.isfinite() & (gain > 0), 1)
        reference = torch.addcmul(mean, theirs, gain).reshape(clean.shape).to(clean.dtype)
    return reference if reference.stride() == clean.stride() else torch.empty_like(clean).copy_(reference)
