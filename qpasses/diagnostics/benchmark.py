"""`benchmark`: what each pass costs in time and memory, and how that grows with the graph."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from qpasses.diagnostics.blocks import Block, Cell, Column, Listing, count
from qpasses.diagnostics.costs import Gauge, peak_bytes, seconds
from qpasses.diagnostics.hosting import apply, each_program, fresh_copy, require_passes
from qpasses.diagnostics.report import Report
from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike


@dataclass(frozen=True)
class Timing:
    """One pass, or a whole list. With several programs, all but `growth` is for the largest."""

    name: str
    seconds: tuple[float, ...]
    """One for each run."""
    peak_bytes: int | None
    """The peak of Python's allocations plus that of tensors', over what was held before."""
    nodes_before: int
    nodes_after: int
    curve: tuple[tuple[int, float], ...]
    """For each program, its nodes and the best time."""

    @property
    def best(self) -> float:
        return min(self.seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def growth(self) -> float | None:
        """The exponent `k` that best fits `time = c * nodes ** k`."""
        if len({nodes for nodes, _ in self.curve}) < 2:
            return None
        sizes, times = ([math.log(value) for value in column] for column in zip(*self.curve, strict=True))
        return statistics.linear_regression(sizes, times).slope

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"best": self.best, "median": self.median, "growth": self.growth}


@dataclass(frozen=True, repr=False)
class BenchmarkReport(Report):
    passes: tuple[Timing, ...]
    total: Timing
    baseline: "BenchmarkReport | None" = None

    @property
    def speedup(self) -> float | None:
        """The baseline's best time over ours."""
        return self.baseline.total.best / self.total.best if self.baseline else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "passes": [timing.to_dict() for timing in self.passes],
            "total": self.total.to_dict(),
            "baseline": self.baseline and self.baseline.to_dict(),
            "speedup": self.speedup,
        }

    @property
    def title(self) -> str:
        passes, runs = count(len(self.passes), "pass", "passes"), count(len(self.total.seconds), "run")
        return f"{passes} on {count(self.total.nodes_before, 'node')}, {runs}"

    def blocks(self) -> Iterator[Block]:
        yield self._listing("Passes")
        if self.baseline and (speedup := self.speedup):
            yield self.baseline._listing("Baseline")
            yield f"\nThe passes run at {speedup:.2f} times the baseline's speed, best time against best."

    def _listing(self, title: str) -> Listing:
        timings = [*self.passes, self.total] if len(self.passes) > 1 else self.passes
        rows = [_cells(timing) for timing in timings]
        shown = [i for i, cell in enumerate(rows[0]) if cell is not None]
        return Listing(title, [_COLUMNS[i] for i in shown], [[row[i] for i in shown] for row in rows])


_COLUMNS = (
    Column("Pass"),
    Column("Median", "{:,.2f} ms"),
    Column("Best", "{:,.2f} ms"),
    Column("Worst", "{:,.2f} ms"),
    Column("Peak memory", "{:,.0f} KiB", "Python's and tensors', over what was held before"),
    Column("Nodes before", "{:,}"),
    Column("Nodes after", "{:,}"),
    Column("Growth", "n^{:.2f}", "How the time grows with the program's nodes"),
)


def _cells(timing: Timing) -> list[Cell]:
    times = (1e3 * time for time in (timing.median, timing.best, max(timing.seconds)))
    memory = None if timing.peak_bytes is None else timing.peak_bytes / 1024
    return [timing.name, *times, memory, timing.nodes_before, timing.nodes_after, timing.growth]


class _Sample(NamedTuple):
    name: str
    cost: float
    nodes_before: int
    nodes_after: int


_Run = list[_Sample]
"""A sample for each pass."""


def benchmark(
    passes: Any,
    program: ProgramLike | Iterable[ProgramLike],
    *,
    baseline: Any = None,
    runs: int = 5,
    memory: bool = True,
) -> BenchmarkReport:
    """Times `passes` in order, each on what the one before it left. The program stays as it is.

    Every run starts from a fresh copy, made outside the timing, after one run to warm up. `baseline` is
    other passes to race, in turns with these. Programs of several sizes give each pass's growth exponent.
    Memory takes one more, slower, run.
    """
    rivals = [passes] if baseline is None else [passes, baseline]
    require_passes(rivals)
    if not isinstance(runs, int) or runs < 1:
        raise QPassesError(f"`runs` is {runs!r}. Give a whole number, 1 or more.")
    programs = sorted(each_program(program), key=_count_nodes)
    if not programs:
        raise QPassesError("There is no program to run the passes on. Give at least one.")

    for rival in rivals:
        _run(rival, programs[0], seconds)
    timed: list[list[list[_Run]]] = [[[] for _ in programs] for _ in rivals]
    for _ in range(runs):
        for index, target in enumerate(programs):
            for rival, by_program in zip(rivals, timed, strict=True):
                by_program[index].append(_run(rival, target, seconds))
    ours, *theirs = (
        _report(by_program, _run(rival, programs[-1], peak_bytes) if memory else None)
        for rival, by_program in zip(rivals, timed, strict=True)
    )
    return BenchmarkReport(ours.passes, ours.total, *theirs)


def _count_nodes(program: ProgramLike) -> int:
    return sum(len(graph.nodes) for graph in Program(program).graphs)


def _run(passes: Any, program: ProgramLike, gauge: Gauge) -> _Run:
    samples, before = [], _count_nodes(program)
    for applied in apply(passes, fresh_copy(program), gauge):
        after = _count_nodes(applied.program)
        samples.append(_Sample(applied.name, applied.cost, before, after))
        before = after
    return samples


def _report(by_program: Sequence[Sequence[_Run]], peaks: _Run | None) -> BenchmarkReport:
    last = by_program[-1][-1]
    if len({tuple(sample.name for sample in run) for runs in by_program for run in runs}) > 1:
        raise QPassesError("The list of passes differs between runs. Benchmark one program at a time.")
    sizes = [runs[0][0].nodes_before for runs in by_program]

    def timing(name: str, span: slice) -> Timing:
        times = [[sum(sample.cost for sample in run[span]) for run in runs] for runs in by_program]
        curve = tuple(zip(sizes, map(min, times), strict=True))
        peak = int(max(sample.cost for sample in peaks[span])) if peaks else None
        before, after = last[span][0].nodes_before, last[span][-1].nodes_after
        return Timing(name, tuple(times[-1]), peak, before, after, curve)

    each = (timing(sample.name, slice(i, i + 1)) for i, sample in enumerate(last))
    return BenchmarkReport(tuple(each), timing("Total", slice(None)))
