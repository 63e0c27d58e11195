"""Runs every benchmark, or those named, and rewrites its section and its plot in docs/benchmarks.md."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import matplotlib.pyplot as plt
from tabulate import tabulate

from benchmarks.harness import COLUMNS, measure

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def plot(name, figures):
    """Draws the time ratios, if there are enough to need a picture, and gives the Markdown that shows it."""
    timed = [figure for figure in figures if figure.theirs and figure.unit in ("s", "ms", "µs")]
    if len(timed) < 8:
        return ""
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 8}):
        _, axes = plt.subplots(figsize=(5, 0.2 * len(timed) + 0.5))
        axes.barh(range(len(timed)), [figure.theirs / figure.ours for figure in timed])
        axes.set_yticks(range(len(timed)), [figure.case for figure in timed])
        axes.set(xlabel="The peer's time over ours", ylim=(len(timed) - 0.5, -0.5), xscale="log")
        axes.axvline(1, color="black", linewidth=0.8)
        (PAGE.parent / "plots").mkdir(exist_ok=True)
        plt.savefig(PAGE.parent / "plots" / f"{name}.svg", bbox_inches="tight", metadata={"Date": None})
    return f"![The time ratios in the table below](plots/{name}.svg)\n\n"


def update(name):
    # In a process of its own, so that one benchmark's threads, caches and memory do not weigh on the next.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        figures = pool.submit(measure, name).result()
    if not figures:  # This machine cannot run it, so the last figures stand.
        return
    table = tabulate([figure.cells() for figure in figures], COLUMNS, "github", disable_numparse=True)
    print(f"\n{name}\n{table}")
    section = f"{plot(name, figures)}{table}\n"
    page = SECTION.sub(lambda old: old[1] + section + old[3] if old[2] == name else old[0], PAGE.read_text())
    PAGE.write_text(page)


if __name__ == "__main__":
    known = [name for _, name, _ in SECTION.findall(PAGE.read_text())]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No benchmark {', '.join(unknown)}. Choose from {', '.join(known)}.")
    for chosen in sys.argv[1:] or known:
        update(chosen)
