"""What every benchmark shares: the figure it reports and a timer that is fair on a noisy machine."""

import gc
import importlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Without this, importing the Qualcomm backend downloads an SDK.
os.environ["EXECUTORCH_BUILDING_WHEEL"] = "1"


@dataclass(frozen=True)
class Figure:
    """One measurement of ours, beside a peer's from the same run."""

    case: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None

    @property
    def margin(self) -> str:
        """A difference where more is better (dB, %), and the peer's cost over ours otherwise."""
        if self.theirs is None or not self.unit:
            return ""
        if self.unit in ("dB", "%"):
            return f"{self.ours - self.theirs:+.1f} {self.unit}"
        return f"{self.theirs / self.ours:.2f}x" if self.ours and self.theirs else ""

    def cells(self) -> list[str]:
        def show(value: float | None) -> str:
            if value is None:
                return ""
            return f"{value:,.0f} {self.unit}" if abs(value) >= 100 else f"{value:.3g} {self.unit}"

        return [self.case, show(self.ours), self.peer, show(self.theirs), self.margin]


COLUMNS = ["Case", "qpasses", "Peer", "Peer's figure", "Margin"]


def race(
    runners: Mapping[str, Callable[..., object]],
    rounds: int = 5,
    setup: Callable[[], tuple] = tuple,
) -> dict[str, float]:
    """Each runner's best time in milliseconds. They take turns, so that noise falls on all alike.

    `setup` makes the arguments of each call, outside the timing.
    """
    best = dict.fromkeys(runners, float("inf"))
    gc.collect()
    for _ in range(rounds):
        for name, runner in runners.items():
            if arguments := setup():
                gc.collect()
            start = time.perf_counter()
            runner(*arguments)
            best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
    return best


def measure(name: str) -> list[Figure]:
    return importlib.import_module(f"benchmarks.{name}").run()


def main(run: Callable[[], list[Figure]]) -> None:
    table = Table(*COLUMNS)
    for figure in run():
        table.add_row(*map(Text, figure.cells()))
    Console(width=160).print(table)
