"""Finds the float model's tensor for a value that leaves a layer, or says where the models part."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qpasses.diagnostics.layers import Exit
from qpasses.diagnostics.reference import Snapshot, Snapshots, parting

UNLIKE = 0.5
"""The noise-to-signal ratio, 3 dB, past which two tensors have little in common."""
_SAME = 1e-3
"""What two spellings of one float computation may differ by, in bfloat16 too."""
_UNSCALED = 1e-4
"""A layer this near its float self was not rescaled."""
_MASK = 1e4
"""The least that models use as a mask."""
HUGE = 1e30
"""Only a mask is as large."""


class Match(NamedTuple):
    reference: Tensor
    residual: Tensor
    signal: float
    noise: float

    @property
    def agrees(self) -> bool:
        return self.noise <= _SAME * self.signal


def energy(x: Tensor | None) -> float:
    """The sum of squares, in which NaN and infinity count as huge."""
    if x is None:
        return 0.0
    flat = x.reshape(-1).float()
    if not math.isfinite(total := float(torch.dot(flat, flat))):
        total = float(flat.nan_to_num(HUGE, HUGE, -HUGE).double().square().sum())
    return total


def find_match(name: str, exit: Exit, snapshots: Snapshots, clean: Tensor, weighted: bool) -> Match | None:
    """The tensor nearest to `clean`. If none is near, weights may be to blame, and its place decides."""
    candidates = _candidates(name, exit, snapshots, clean)
    if not candidates:
        return None
    matches = {}
    for snapshot, certain in candidates.items():
        matches[snapshot] = match = _match(snapshot, clean, len(exit.readers) == 1)
        if certain and match.agrees:
            break
    best = min(matches, key=lambda snapshot: matches[snapshot].noise)
    _, _, signal, noise = matches[best]
    sure = next((snapshot for snapshot, certain in candidates.items() if certain), None)
    if noise <= (UNLIKE if weighted else _SAME) * signal:
        if best.unmatched_reader and sure and matches[sure].noise > 4 * noise + _SAME * signal:
            raise parting(
                best.unmatched_reader, f"the float one runs it after {name!r}, and the other does not"
            )
        return matches[best]
    if sure is None or weighted:
        return matches[sure] if sure else None
    if exit.places[0].side == "function":  # A decomposition may stop short of its function's result.
        return None
    # A quantizer may change some values, such as those of a row that is wholly masked, but not all.
    reference, residual, _, _ = matches[sure]
    if (residual.abs() < _SAME * reference.abs()).sum() < 0.05 * reference.count_nonzero():
        raise parting(name, "it has no weights, yet the two give different results for the same input")
    return matches[sure]


def _candidates(name: str, exit: Exit, snapshots: Snapshots, clean: Tensor) -> dict[Snapshot, bool]:
    """The tensors of the right shape, each with whether it is the only one at its place."""
    candidates: dict[Snapshot, bool] = {}
    for place in exit.places:
        present = snapshots.get(place, [])
        fitting = dict.fromkeys(snapshot for snapshot in present if snapshot.tensor.shape == clean.shape)
        trusted = place.side != "out" or exit.is_result
        if trusted and len(present) == 1 and not fitting and place.side == "out" and not candidates:
            shapes = tuple(present[0].tensor.shape), tuple(clean.shape)
            raise parting(name, "it gives shape {} in the float one, and {} in the other".format(*shapes))
        for snapshot in fitting:
            folded = snapshot.folded if place.side != "in" else None
            for candidate in filter(None, (folded, snapshot)):
                candidates[candidate] = candidates.get(candidate, False) or (trusted and len(fitting) == 1)
    return candidates


def _match(snapshot: Snapshot, clean: Tensor, has_one_reader: bool) -> Match:
    match = _against(snapshot.tensor, clean)
    if snapshot.rows and has_one_reader and match.noise > _UNSCALED * match.signal:
        match = _against(_rescaled(match.reference, clean, snapshot.rows, snapshot.centered), clean)
    if match.noise > max(_SAME * match.signal, _MASK**2 / 2):
        # Quantizers shrink masks, to the same effect.
        limit = (10 * clean.float().abs()).clamp(_MASK, HUGE)
        match = _against(match.reference.where(match.reference.abs() < limit, clean), clean)
    return match


def _against(reference: Tensor, clean: Tensor) -> Match:
    # The views that follow may depend on the strides.
    if reference.dtype != clean.dtype or reference.stride() != clean.stride():
        reference = torch.empty_like(clean).copy_(reference)
    residual = clean - reference
    if (signal := energy(reference)) > HUGE:
        residual.masked_fill_(clean == reference, 0)  # Equal infinities.
    return Match(reference, residual, signal, energy(residual))


def _rescaled(reference: Tensor, clean: Tensor, rows: tuple[int, ...], centered: bool) -> Tensor:
    """A norm ignores each group's size and mean, so a quantizer may change them in the layer before."""
    ours, theirs = clean.reshape(rows).float(), reference.reshape(rows).float()
    mean = torch.zeros(())
    if centered:
        mean = ours.mean(1, keepdim=True)
        ours, theirs = ours - mean, theirs - theirs.mean(1, keepdim=True)
    gain = ours.norm(dim=1, keepdim=True) / theirs.norm(dim=1, keepdim=True)
    gain = gain.where(gain.isfinite() & (gain > 0), 1)
    return torch.mul(theirs, gain).add_(mean).reshape(clean.shape)
