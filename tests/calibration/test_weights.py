import pytest
import torch
from torch import nn

import qpasses as qp
from tests.calibration.nets import noise
from tests.calibration.stock import Xnnpack, accuracy, outputs
from tests.oracles import Tosa


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("table", "scheme", "runner"),
    [
        ("generic", "a8w8", None),
        ("generic", "a16w8", None),
        ("qnn-htp", "a16w8", None),
        ("tosa", "a8w8", Tosa),
        ("tosa", "a16w8", Tosa),
        ("xnnpack", "a8w8", Xnnpack),
    ],
)
def test_a_large_bias_beside_tiny_weights_does_not_saturate(table, scheme, runner):
    model, batches = nn.Conv2d(3, 4, 3), noise(4, 1, 3, 8, 8)
    model.weight.data[:2] *= 1e-6
    model.bias.data[:2] = torch.tensor([5.0, -5.0])
    quantized = qp.quantize(model, batches, table, scheme=scheme)
    result = (runner(quantized, batches[0]) if runner else quantized)(batches[0])
    torch.testing.assert_close(result, model(batches[0]), atol=0.06, rtol=0)


@pytest.mark.parametrize("scheme", ["a8w8", "a8w4"])
def test_weights_of_zero(scheme):
    model = nn.Linear(4, 4)
    model.weight.data.zero_()
    assert accuracy(model, qp.quantize(model, noise(2, 3, 4), "generic", scheme=scheme), noise(1, 3, 4)) > 35


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(32, 6), (16, 32)),
        (lambda: nn.Conv2d(8, 6, 3, padding=1, groups=2), (16, 8, 2, 2)),
        (lambda: nn.ConvTranspose1d(8, 6, 3, stride=2), (16, 8, 5)),
    ],
)
def test_rounding_the_weights_does_not_shift_the_mean_output(layer, shape):
    model, batches = layer(), [1 + x / 4 for x in noise(8, *shape)]
    quantized = qp.quantize(model, batches, "generic", scheme="a8w4")
    error = (torch.cat(outputs(quantized, batches)) - torch.cat(outputs(model, batches))).transpose(0, 1)
    assert error.flatten(1).mean(1).abs().max() < 0.004
