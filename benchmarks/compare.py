"""What `compare` costs beside running both models, and how often it finds a planted fault."""

import subprocess
import sys
from itertools import cycle

import torch
import transformers

import qpasses as qp
from benchmarks.harness import Figure, main, race
from qpasses.analysis import module_path
from tests.calibration.nets import ConvNet, First, noise, photos, resnet18
from tests.calibration.stock import outputs, stock
from tests.diagnostics.damage import CAUSES, damaged, quantized_layers

BOTH = "running both models"
# Not getrusage, whose peak a child inherits from its parent.
PEAK_MEMORY = """
import re, torch, qpasses as qp
model = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(8)))
data = lambda count: (torch.randn(2, 16, 64, 64) for _ in range(count))
quantized = qp.quantize(model, data(1), "generic")
for count in 10, 100:
    qp.compare(model, quantized, data(count))
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def cost(case, model, quantized, batches) -> Figure:
    runners = {
        "ours": lambda: qp.compare(model, quantized, batches),
        BOTH: lambda: (outputs(model, batches), outputs(quantized, batches)),
    }
    times = race(runners, rounds=2)
    return Figure(f"compare, {case}, {len(batches)} batches", "ms", times["ours"], BOTH, times[BOTH])


def ranking(case, model, quantized, batches) -> Figure:
    """A fault in each layer in turn. One counts if it doubles the error, and so is plainly the worst."""
    healthy = qp.compare(model, quantized, batches).sqnr
    ours, by_drop = [], []
    for node, fault in zip(quantized_layers(quantized), cycle(CAUSES)):
        with damaged(node, fault):
            report = qp.compare(model, quantized, batches)
        if report.sqnr < healthy - 3:
            sqnrs = [healthy + 20, *(layer.sqnr for layer in report)]
            drops = {layer.name: before - layer.sqnr for before, layer in zip(sqnrs, report, strict=False)}
            ours.append(report.worst(1)[0].name == module_path(node))
            by_drop.append(max(drops, key=drops.get) == module_path(node))
    found, found_by_drop = (100 * sum(hits) / len(hits) for hits in (ours, by_drop))
    case = f"Planted fault ranks first, {case}, {len(ours)} faults"
    return Figure(case, "%", found, "largest drop in SQNR", found_by_drop)


def memory() -> Figure:
    printed = subprocess.run([sys.executable, "-c", PEAK_MEMORY], capture_output=True, check=True).stdout
    few, many = map(float, printed.split())
    return Figure("compare, peak memory over 100 batches", "MiB", many, "over 10 batches", few)


def run() -> list[Figure]:
    torch.manual_seed(0)
    figures = []
    resnet50 = First(transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))
    for case, model in ("ResNet-18", resnet18()), ("ResNet-50", resnet50):
        figures.append(cost(case, model, stock(model, photos(4, seed=0), "xnnpack"), photos(8, seed=1)))
        calibration, test = ([torch.cat(photos(n, seed, size=96))] for n, seed in ((16, 0), (4, 1)))
        quantized = qp.quantize(model, calibration[0].split(4), "xnnpack")
        figures.append(ranking(case, model, quantized, test))

    encoder = First(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    tokens = [torch.randint(1000, 20000, (1, 64)) for _ in range(8)]
    figures.append(cost("MiniLM", encoder, qp.quantize(encoder, tokens, "generic"), tokens))
    tiny, batches = ConvNet().eval(), noise(64, 2, 3, 8, 8)
    figures.append(cost("a tiny CNN", tiny, qp.quantize(tiny, batches, "generic"), batches))
    return [*figures, memory()]


if __name__ == "__main__":
    main(run)
