"""What `compare` reports. Figures are signal-to-noise ratios in dB, infinite where there is no noise."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal

from qpasses.diagnostics.blocks import Block, Column, Listing, Plot, RegionMap, count
from qpasses.diagnostics.report import Report
from qpasses.errors import QPassesError, suggest

Cause = Literal["weights", "clipping", "rounding"]

_ADVICE = {
    "weights": "Its weights are the main cause: override it with finer weight scales, more bits or float.",
    "clipping": "Clipping is the main cause: calibrate on data that reaches the same range.",
    "rounding": "Rounding is the main cause: override it with 16-bit activations or float.",
}
_DB = "{:.1f}"
_COLUMNS = (
    Column("Layer"),
    Column("Harm", "{:.1%}", "Its share of the error at the outputs"),
    Column("Cause", help="The largest of its own errors"),
    Column("SQNR", _DB, "At its output, against the float model"),
    Column("Added", _DB, "From its own error alone: weights, clipping and rounding together"),
    Column("Weights", _DB, "From its quantized weights alone"),
    Column("Clipping", _DB, "From activations outside their range alone"),
    Column("Rounding", _DB, "From rounding activations alone"),
)


@dataclass(frozen=True)
class Layer:
    name: str
    """As `named_modules` spells it. An op that the root module runs itself has its node's name."""
    harm: float
    """Its share of the error at the outputs, from 0 to 1."""
    cause: Cause | None
    sqnr: float
    """At its output, with all the error that it inherits."""
    added: float
    """From its own error alone, which the next three split."""
    weights: float
    clipping: float
    rounding: float


@dataclass(frozen=True, repr=False)
class CompareReport(Report):
    model: str
    batches: int
    outputs: Mapping[str, float]
    layers: tuple[Layer, ...]
    """In the order in which they run."""
    traced: bool
    """False if an op has no derivative. `harm` is then each layer's share of the error added."""
    regions: RegionMap = field(compare=False)

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(self.outputs.values(), default=math.inf)

    def worst(self, n: int = 5) -> list[Layer]:
        """The `n` layers that most harm the outputs, worst first."""
        if not isinstance(n, int) or n < 0:
            raise QPassesError(f"`n` is how many layers to return, so it cannot be {n!r}. Give 0 or more.")
        return sorted(self.layers, key=lambda layer: (-layer.harm, layer.added))[:n]

    def __getitem__(self, name: str) -> Layer:
        layers = {layer.name: layer for layer in self.layers}
        if name not in layers:
            raise QPassesError(
                f"There is no layer {name!r}. A folded batch norm or a fused activation is part of the layer "
                f"before it. {suggest(str(name), layers)}"
            )
        return layers[name]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @property
    def title(self) -> str:
        return f"{self.model}: {self.sqnr:.1f} dB against float"

    def to_dict(self) -> dict[str, Any]:
        summary = {"model": self.model, "batches": self.batches, "sqnr": self.sqnr}
        return summary | {"outputs": dict(self.outputs), "layers": [asdict(layer) for layer in self.layers]}

    def blocks(self) -> Iterator[Block]:
        ranked = self.worst(len(self.layers))
        harmful = [layer for layer in ranked[:3] if layer.harm > 0]
        layers, batches = count(len(self.layers), "layer"), count(self.batches, "batch", "batches")
        yield f"{layers}, over {batches}. Figures are SQNR in dB: higher is better."
        for layer in harmful[:1]:
            advice = _ADVICE[layer.cause] if layer.cause else ""
            yield f"Layer {layer.name} causes {layer.harm:.0%} of the error. {advice}"
        if not self.traced:
            yield "An op has no derivative, so layers are ranked by their own error, not by its effect."
        if len(self.outputs) > 1:
            yield Listing("Outputs", [Column("Output"), Column("SQNR", _DB)], list(self.outputs.items()), 10)
        series: dict[str, list[float | None]] = {
            "At each layer's output": [layer.sqnr for layer in self.layers],
            "From its own error alone": [layer.added if layer.cause else None for layer in self.layers],
        }
        names = [layer.name for layer in self.layers]
        yield Plot("SQNR along the network", "dB", names, series, [names.index(x.name) for x in harmful])
        rows = [astuple(layer) for layer in ranked]
        yield Listing("Layers, most harmful first", _COLUMNS, rows, limit=10)
        yield self.regions
