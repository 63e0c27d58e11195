"""`qp.quantize` beside stock's export, prepare, calibrate and convert."""

import copy
import logging
import tracemalloc

import torch
from torch import nn

import qpasses as qp
from benchmarks.harness import Figure, main, race
from tests.calibration.nets import noise, photos, resnet18, resnet50
from tests.calibration.stock import Xnnpack, accuracy, stock, stock_quantizer, without_vendor
from tests.oracles import float_graph, pt2e, vela


def group_norm_network(widths):
    layers, channels = [], 3
    for width in widths:
        stride = 1 if width == channels else 2
        layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(8, width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers).eval()


def times(case, model, batches, table, lower=lambda quantized, example: None, rounds=3):
    def theirs(model):
        lower(pt2e(float_graph(model, batches[0]), stock_quantizer(table), batches), batches[0])

    def ours(model):
        lower(qp.quantize(model, batches, table), batches[0])

    best = race({"ours": ours, "stock": theirs}, rounds, setup=lambda: (copy.deepcopy(model),))
    return Figure(case, "ms", best["ours"], "stock", best["stock"])


def peak_memory(model, count):
    """In KiB of what Python and NumPy allocate, which is where the observers keep their statistics."""
    tracemalloc.start()
    qp.quantize(model, (torch.randn(1, 3, 64, 64) for _ in range(count)), "generic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def from_the_table_alone():
    model, batches, fresh = resnet18(), photos(16, seed=0), photos(32, seed=1)
    ours = Xnnpack(qp.quantize(model, batches, without_vendor("xnnpack")), batches[0])
    theirs = Xnnpack(stock(model, batches, "xnnpack"), batches[0])
    case, peer = "ResNet-18, XNNPACK's table alone", "XNNPACKQuantizer"
    return [
        Figure(f"{case}: delegated", "%", ours.share, peer, theirs.share),
        Figure(f"{case}: SQNR", "dB", accuracy(model, ours, fresh), peer, accuracy(model, theirs, fresh)),
    ]


def run() -> list[Figure]:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    small, large = group_norm_network([16, 16, 32, 32]), group_norm_network([32, 32, 64, 64, 128, 128] * 2)
    few, many, images = noise(16, 1, 3, 64, 64), noise(128, 1, 3, 128, 128), photos(32, seed=0)
    resnet, alone = resnet50(), from_the_table_alone()  # This also loads XNNPACK, outside the timings.
    return [
        times("4 GroupNorm layers, 16 batches, Ethos-U55", small, few, "ethos-u55"),
        times("12 GroupNorm layers, 128 batches, Ethos-U55", large, many, "ethos-u55", rounds=2),
        times("4 GroupNorm layers, with lowering and Vela", small, few, "ethos-u55", vela, rounds=2),
        times("ResNet-50, 32 batches, XNNPACK", resnet, images, "xnnpack", rounds=2),
        times("ResNet-50, with lowering", resnet, images, "xnnpack", Xnnpack, rounds=1),
        Figure(
            "Heap, 1,000 batches", "KiB", peak_memory(small, 1000), "100 batches", peak_memory(small, 100)
        ),
        *alone,
    ]


if __name__ == "__main__":
    main(run)
