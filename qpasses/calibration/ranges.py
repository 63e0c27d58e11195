"""Gives tensors ranges that are worked out from one another, in place of what a quantizer would observe.

A rewrite leaves a `Mark` on each node that it makes. Marks refer to no node, so they survive the retracing
in vendors' `transform_for_annotation`, and `apply_marks` turns them into specs afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qpasses.calibration.annotations import Site, tensor_at, write_spec
from qpasses.calibration.observers import QParams
from qpasses.ir import operands
from qpasses.tables import Spec

MARK = "qpasses_ranges"


@dataclass(frozen=True, eq=False)
class Range:
    """The greatest magnitude that an encoding holds. Tensors with the same `Range` share their encoding."""

    def then(self, peak: Callable[[float], float]) -> "Range":
        return Derived(self, peak)

    def times(self, factor: float) -> "Range":
        return self.then(lambda peak: peak * factor)


@dataclass(frozen=True, eq=False)
class Given(Range):
    """Whatever encoding the quantizer chose."""


@dataclass(frozen=True, eq=False)
class Fixed(Range):
    peak: float

    def then(self, peak: Callable[[float], float]) -> Range:
        return Fixed(peak(self.peak))


@dataclass(frozen=True, eq=False)
class Observed(Range):
    headroom: float = 1.0


@dataclass(frozen=True, eq=False)
class Derived(Range):
    source: Range
    peak: Callable[[float], float]


@dataclass(frozen=True)
class Mark:
    spec: Spec
    operands: tuple[Range, ...]
    output: Range


def apply_marks(module: GraphModule) -> None:
    """Replaces the specs of the marked nodes, which the quantizer has annotated."""
    leaders: dict[Range, Site] = {}
    for node in module.graph.nodes:
        mark = node.meta.pop(MARK, None)
        if mark is None or Q_ANNOTATION_KEY not in node.meta:
            continue
        sites: list[Site] = [(operand, node) for operand in operands(node)]
        for site, limits in zip([*sites, node], [*mark.operands, mark.output], strict=True):
            if isinstance(limits, Given) and limits not in leaders and site is not node:
                _quantize_at_source(tensor_at(site))
            leader = leaders.setdefault(limits, site)
            if not isinstance(limits, Given):
                own = leader == site
                write_spec(site, _spec(limits, mark.spec, leaders) if own else SharedQuantizationSpec(leader))


def _quantize_at_source(tensor: Node) -> None:
    """If all its users quantize a float tensor alike, it is quantized once, and widened from there."""
    annotations = [user.meta.get(Q_ANNOTATION_KEY) for user in tensor.users]
    first, *others = [annotation and annotation.input_qspec_map.get(tensor) for annotation in annotations]
    if isinstance(first, QuantizationSpec) and all(getattr(s, "dtype", None) == first.dtype for s in others):
        annotation = tensor.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))
        annotation.output_qspec = annotation.output_qspec or first


def _spec(limits: Range, spec: Spec, leaders: dict[Range, Site]) -> Any:
    qscheme = torch.per_tensor_symmetric if spec.symmetric else torch.per_tensor_affine
    bounds = spec.quant_min + (spec.quant_min < 0), spec.quant_max
    encoding = *bounds, qscheme
    if isinstance(limits, Observed):
        return QuantizationSpec(spec.storage, _PeakObserver.with_args(headroom=limits.headroom), *encoding)
    if isinstance(limits, Fixed):
        return DerivedQuantizationSpec([], lambda _: _centered(limits.peak, *bounds), spec.storage, *encoding)
    assert isinstance(limits, Derived)

    def derive(sources: list[Any]) -> QParams:
        return _centered(limits.peak(_peak(*sources)), *bounds)

    return DerivedQuantizationSpec([leaders[limits.source]], derive, spec.storage, *encoding)


def _peak(observer: Any) -> float:
    scale, zero_point = (float(value) for value in observer.calculate_qparams())
    return scale * float(max(observer.quant_max - zero_point, zero_point - observer.quant_min))


def _centered(peak: float, quant_min: int, quant_max: int) -> QParams:
    steps = (quant_max - quant_min) // 2
    return torch.tensor([(peak or 1.0) / steps]), torch.tensor([quant_max - steps])


class _PeakObserver(MinMaxObserver):  # type: ignore[misc]
    def __init__(self, headroom: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.headroom = headroom

    def calculate_qparams(self) -> QParams:
        peak = max(-float(self.min_val), float(self.max_val), 0.0)
        return _centered(peak * self.headroom, self.quant_min, self.quant_max)
