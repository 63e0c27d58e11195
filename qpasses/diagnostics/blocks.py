"""What a report is made of. Blocks hold plain text and numbers, never markup."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch.fx import Node

from qpasses.analysis import Region, module_path
from qpasses.tables.ops import op_name

Cell = str | float | None


@dataclass(frozen=True)
class Column:
    title: str
    format: str = ""
    """How numbers are written, such as "{:.1f} dB". A column without it holds text."""
    help: str = ""

    def show(self, cell: Cell) -> str:
        return (cell or "") if isinstance(cell, str | None) else self.format.format(cell)


@dataclass(frozen=True)
class Listing:
    """A table, which the page can sort by any column."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    limit: int | None = None
    """How many rows a terminal shows. The page has them all."""


@dataclass(frozen=True)
class Plot:
    """Values along a sequence of named points: the first series as a line, the others as dots. Page only."""

    title: str
    unit: str
    names: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    marked: Sequence[int] = ()
    """The positions of the points to number, in order."""

    @cached_property
    def ticks(self) -> list[int]:
        values = [v for series in self.series.values() for v in series if v is not None and math.isfinite(v)]
        low, high = min(values, default=0), max(values, default=0)
        step = 10 * max(1, math.ceil((high - low) / 70))
        return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]

    def x(self, position: int) -> float:
        """In percent of the width."""
        return round(100 * (position + 0.5) / len(self.names), 3)

    def y(self, value: float) -> float:
        """In percent of the height, from the top. An infinite value lies on the edge."""
        return round(100 * min(max((self.ticks[-1] - value) / (self.ticks[-1] - self.ticks[0]), 0), 1), 2)


@dataclass(frozen=True)
class Tile:
    kind: str
    size: int
    ops: str
    modules: str


@dataclass(frozen=True)
class RegionMap:
    """Regions in the order in which they run, each as wide as it has ops."""

    tiles: Sequence[Tile]
    title: str = "Regions"

    @classmethod
    def of(cls, regions: Iterable[Region]) -> Self:
        return cls([*map(_tile, regions)])

    @property
    def totals(self) -> dict[str, str]:
        """For each kind of region, how much of the graph it holds."""
        regions = Counter(tile.kind for tile in self.tiles)
        ops = {kind: sum(tile.size for tile in self.tiles if tile.kind == kind) for kind in regions}
        return {kind: f"{count(ops[kind], 'op')} in {count(n, 'region')}" for kind, n in regions.items()}


Block = str | Listing | Plot | RegionMap
"""A string is a paragraph."""


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def label(module: str, node: str) -> str:
    return f"{module} ({node})" if module else node


def short_name(node: Node) -> str:
    """`add` for `aten.add.Tensor`."""
    return op_name(node.target).split(".")[1]


def _tile(region: Region) -> Tile:
    ops = Counter(map(short_name, region.ops))
    common = ", ".join(name for name, _ in ops.most_common(3)) + (", …" if len(ops) > 3 else "")
    paths = [path for path in map(module_path, region.ops) if path]
    ends = dict.fromkeys(paths[:1] + paths[-1:])
    return Tile(region.kind, len(region.ops), common, " to ".join(ends))
