"""Faults to plant in one layer of a quantized graph."""

from contextlib import contextmanager

import torch

from qpasses.calibration.graphs import layers, store, stored
from qpasses.ir import is_dequantize, is_quantize

CAUSES = {
    "noisy": "weights",
    "shuffled": "weights",
    "zeroed": "weights",
    "coarse": "rounding",
    "narrow": "clipping",
}


def quantized_layers(quantized):
    return [layer.node for layer in layers(quantized) if is_dequantize(layer.weight)]


@contextmanager
def damaged(node, fault):
    """Spoils a convolution's or linear's integer weights, or the scale of its output, for a while."""
    weight, random = node.args[1].args[0], torch.Generator().manual_seed(0)
    whole, scaled = stored(weight), []
    if fault == "noisy":
        noise = torch.randn(whole.shape, generator=random) * whole.float().std()
        store(weight, (whole + noise).round().clamp(-127, 127).to(whole.dtype))
    elif fault == "shuffled":
        store(weight, whole.flatten()[torch.randperm(whole.numel(), generator=random)].view_as(whole))
    elif fault == "zeroed":
        store(weight, torch.zeros_like(whole))
    else:
        while not is_quantize(node):
            node = next(iter(node.users))
        scaled = [(qdq, qdq.args[1]) for qdq in (node, *node.users)]
        for qdq, scale in scaled:
            qdq.update_arg(1, scale * (48 if fault == "coarse" else 1 / 12))
    try:
        yield
    finally:
        store(weight, whole)
        for qdq, scale in scaled:
            qdq.update_arg(1, scale)
