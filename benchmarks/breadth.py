"""Every public function and command on a small model, a large one and one ten times larger.

A time that grows as the job does shows a growth near 10.
"""

import contextlib
import copy
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import qpasses as qp
from benchmarks.harness import Figure, main, race
from qpasses import cli

TABLE = "ethos-u85"
SMALL, LARGE = 1, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(12, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.GELU())
        self.mix = nn.Sequential(nn.LayerNorm(20), nn.Linear(20, 20))

    def forward(self, x):
        return x + self.mix(self.conv(x))


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main([*map(str, arguments)]) == cli.BAD_INPUT:
            raise RuntimeError(f"qpasses {arguments} failed")


def times(blocks, folder):
    model = nn.Sequential(*(Block() for _ in range(blocks))).eval()
    batches = [torch.randn(2, 12, 20) for _ in range(4)]
    floats = torch.export.export(model, (batches[0],))
    quantized = qp.quantize(model, batches, TABLE)
    program = torch.export.export(quantized, (batches[0],))
    torch.export.save(program, saved := folder / "model.pt2")
    report = qp.compare(model, quantized, batches)
    folding = [qp.AnnotateQuantAttrs(TABLE), qp.FoldQDQ(TABLE), qp.InsertIOQDQ(TABLE), qp.UnfoldQDQ()]

    calls = {
        "quantize": lambda: qp.quantize(model, batches, TABLE),
        "compare": lambda: qp.compare(model, quantized, batches),
        "report.save": lambda: report.save(folder / "report.html"),
        "check": lambda: qp.check(program, TABLE),
        "io_encodings": lambda: qp.io_encodings(program),
        "benchmark": lambda: qp.benchmark(folding[:1], program, runs=1),
        "qpasses check": lambda: command("check", saved, "--table", TABLE),
        "qpasses benchmark": lambda: command("benchmark", saved, "--table", TABLE, "--runs", 1),
    }
    found = {}
    for name, call in calls.items():  # A race each, so that none pays for collecting another's garbage.
        found |= race({name: call}, rounds=1 if blocks > LARGE else 2)
    for source, passes in [
        (floats, [qp.DecomposeGroupNorm(TABLE)]),
        (floats, [qp.DecomposeNorms(TABLE)]),
        (program, [qp.LegalizeQDQ(TABLE), *folding, qp.QuantizeIO()]),
    ]:
        fresh = copy.deepcopy(source)
        for pass_ in passes:
            found |= race({pass_.__name__: pass_}, rounds=1, setup=lambda fresh=fresh: (fresh,))
    return found


def start_up():
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    dependencies = "import executorch.exir, torchao.quantization.pt2e.quantize_pt2e, networkx, rich.console"
    timed = f"{dependencies}, time; t = time.time(); import qpasses as qp; {{}}; print(time.time() - t)"
    for name, use in {
        "import qpasses": "0",
        "and a pass": "qp.FoldQDQ",
        "and all": "from qpasses import *",
    }.items():
        seconds = min(float(python("-c", timed.format(use))().stdout) for _ in range(2))
        yield Figure(f"Start-up beyond the dependencies: {name}", "ms", seconds * 1000)
    script = "from qpasses.cli import main; main()"
    commands = {
        f"qpasses {words}": python("-c", script, *words.split()) for words in ("--help", "tables list")
    }
    yield from (Figure(f"{name}, whole process", "ms", time) for name, time in race(commands, 3).items())


def run():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        _, small, large, larger = (times(n, Path(folder)) for n in (SMALL, SMALL, LARGE, 10 * LARGE))
    rows = [
        Figure(
            f"{name}: {small[name]:,.1f} ms, {large[name]:,.1f} ms, {larger[name]:,.0f} ms",
            "fold",
            larger[name] / large[name],
        )
        for name in small
    ]
    return [*rows, *start_up()]


if __name__ == "__main__":
    main(run)
