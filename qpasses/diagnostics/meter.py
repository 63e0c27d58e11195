"""Sums each layer's signal and errors over the batches. Where a value leaves its layer:

    weights    clean - float
    clipping   clamped - lenient
    rounding   quantized - clamped

`clean` is then set back to the float model's value, so that no layer answers for another's weights.

The outputs' error is d = sum(J e) over the layers' errors e, with J the slope from a layer to the outputs.
A layer's part of |d|^2 is then (J^T d) . e, and one backward pass from d gives that for every layer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpasses.diagnostics.lanes import Lanes, graft
from qpasses.diagnostics.layers import Layers, Place
from qpasses.diagnostics.matching import HUGE, energy, find_match
from qpasses.diagnostics.reference import Snapshots

_FLAT = 1e-3
"""A slope below this share of a layer's mean slope leads nowhere."""


@dataclass
class Tally:
    """Sums of squares."""

    signal: float = 0
    noise: float = 0
    clipping: float = 0
    rounding: float = 0
    weights: float = 0
    weighted_signal: float = 0
    """The signal where `weights` was measured."""
    harm: float = 0


class Meter:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.outputs: dict[int, Tally] = defaultdict(Tally)
        self.traced = True
        """Whether `harm` is known."""
        self.places = _places(layers, layers.exits)
        """Where the next batch needs the float model's tensors, each with the last exit to need it."""
        self._weighted: set[Node] = set()
        self._last: Lanes | None = None

    def leave(self, snapshots: Snapshots, node: Node, lanes: Lanes) -> Lanes:
        """Measures a value that leaves its layer, and gives the lanes that the next layer starts from."""
        quantized, _, _, clean, stem, weighted = lanes
        if not (isinstance(clean, Tensor) and clean.is_floating_point() and clean.numel()):
            return Lanes.of(quantized, clean, clean if isinstance(clean, Tensor) else stem, weighted)
        name = self.layers.name(self.layers.owner[node])
        tally, errors = self.tallies[name], []
        exit = self.layers.exits[node]
        match = find_match(name, exit, snapshots, clean, weighted is not None)
        for place in exit.places:
            if self.places.get(place) is node:
                snapshots.pop(place, None)
        clean, signal = (match.reference, match.signal) if match else (clean, energy(clean))
        if match and not match.agrees:
            weighted = weighted or self.layers.owner[node]
        if weighted:
            self._weighted.add(node)
        if match and weighted:
            suspect = self.tallies[self.layers.name(weighted)]
            suspect.weights += match.noise
            suspect.weighted_signal += signal
            errors.append((suspect, match.residual))
        halfway = clean
        clipped: tuple[Tensor, ...] = ()
        if all(lane.shape == clean.shape for lane in lanes[:3]):  # Data-dependent shapes can part.
            halfway, clipped = _measure(tally, lanes, clean, signal, errors)
        halfway = graft(halfway, stem) if errors or stem.requires_grad else halfway
        if errors:
            halfway.register_hook(partial(_blame, errors))
        if clipped:
            halfway.register_hook(partial(_forgive_flattened, tally, *clipped))
        self._last = Lanes.of(quantized, clean, halfway, None if match else weighted)
        return self._last

    def finish(self, outputs: Sequence[Lanes], expected: Sequence[Any]) -> None:
        """Measures the outputs, and traces their error back to the layers."""
        # Layers without weights have now been seen to agree.
        self.places = _places(self.layers, self._weighted)
        seeds = []
        for position, (lanes, exact) in enumerate(zip(outputs, expected, strict=True)):
            if isinstance(exact, Tensor):
                exact, actual = exact.float(), lanes.quantized.float()
                if (signal := energy(exact)) > HUGE:
                    exact, actual = _unmasked(exact, actual)
                    signal = energy(exact)
                error, tally = actual - exact, self.outputs[position]
                tally.signal += signal
                tally.noise += energy(error)
                if lanes.halfway.requires_grad and lanes.halfway.shape == error.shape:
                    seeds.append((lanes.halfway, error, tally.signal))
        last, self._last = self._last, None
        if not seeds and last and last.halfway.requires_grad and last.quantized.shape == last.clean.shape:
            # The outputs are classes or indices, so go by the last floats before them.
            seeds = [(last.halfway, last.quantized - last.clean, 1.0)]
        # Each output counts by its own noise-to-signal ratio, however small its values.
        total = sum(signal for _, _, signal in seeds)
        gradients = [
            (e.nan_to_num(0, 0, 0) * (total / signal if signal else 1)).to(x.dtype) for x, e, signal in seeds
        ]
        try:
            torch.autograd.backward([x for x, _, _ in seeds], gradients)
        except RuntimeError:  # An op has no derivative.
            self.traced = False


def _places(layers: Layers, exits: Collection[Node]) -> dict[Place, Node]:
    return {place: node for node, exit in layers.exits.items() if node in exits for place in exit.places}


def _measure(
    tally: Tally, lanes: Lanes, clean: Tensor, signal: float, errors: list[tuple[Tally, Tensor]]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Adds the activations' errors to a tally and to `errors`.

    Gives the point halfway and, if clipping outweighs rounding, what `_forgive_flattened` needs.
    """
    exact, (quantized, clamped, lenient) = clean, lanes[:3]
    if signal > HUGE:
        exact, quantized, clamped, lenient = _unmasked(clean, *lanes[:3])
        signal = energy(exact)
    tally.signal += signal
    tally.noise += energy(drift := quantized - exact)
    clipped: tuple[Tensor, ...] = ()
    if quantized is not lenient:
        tally.rounding += (rounding := energy(added := quantized - clamped))
        if clamped is not lenient:
            tally.clipping += (lost := energy(clipping := clamped - lenient))
            added += clipping
            clipped = (exact, drift.clone(), clipping) if rounding < lost < HUGE else ()
        if errors and errors[0][0] is tally:  # One tensor less to keep until the backward pass.
            added += errors.pop()[1]
        errors.append((tally, added))
    return torch.add(clean, drift, alpha=0.5, out=drift), clipped


def _forgive_flattened(
    tally: Tally, exact: Tensor, drift: Tensor, clipping: Tensor, slope: Tensor | None
) -> None:
    """Takes out of a tally the clipped values that later ops flatten anyway, as a GELU does far below 0."""
    if slope is not None:
        flattened = (clipping != 0) & (slope.abs() < _FLAT * slope.abs().mean())
        tally.signal += energy(exact.masked_fill(flattened, 0)) - energy(exact)
        tally.noise += energy(drift.masked_fill(flattened, 0)) - energy(drift)
        tally.clipping += energy(clipping.masked_fill(flattened, 0)) - energy(clipping)


def _unmasked(reference: Tensor, *others: Tensor) -> list[Tensor]:
    """Zero wherever the reference is a mask, which any large number will do for."""
    seen = reference.float().abs() < HUGE
    return [x.where(seen, 0) for x in (reference, *others)]


def _blame(errors: list[tuple[Tally, Tensor]], gradient: Tensor | None) -> Tensor | None:
    while errors and gradient is not None:
        tally, error = errors.pop()
        if not math.isfinite(harm := float(gradient.reshape(-1).float() @ error.reshape(-1).float())):
            gradient = gradient.nan_to_num(0, 0, 0)
            harm = float((gradient.double() * error.float().nan_to_num(HUGE, HUGE, -HUGE)).sum())
        tally.harm += harm
    return gradient
