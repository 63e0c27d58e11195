import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import qpasses as qp
from tests.calibration.nets import noise
from tests.calibration.stock import accuracy, read_encodings
from tests.cases import Fn

aten = torch.ops.aten


def norm(channels, kind=nn.BatchNorm1d, **options):
    module = kind(channels, **options)
    for tensor in (*module.parameters(), module.running_mean, module.running_var):
        tensor.data.uniform_(0.5, 2)
    return module


def conv():
    return nn.Conv1d(4, 4, 1)


def write_through_view(m, x):
    y = m.conv(x)
    y[:, :2].mul_(3)
    return y


def write_after_view(m, x):
    y = m.conv(x)
    flat = y.flatten()
    y.relu_()
    return flat


def without_gradients(m, x):
    with torch.autocast("cpu", enabled=False), torch.enable_grad():
        return m.conv(x)


MODELS = {
    "norm_beside_another_user": lambda: Fn(
        lambda m, x: m.norm(y := m.conv(x)) + y, conv=conv(), norm=norm(4)
    ),
    "one_layer_two_norms": lambda: Fn(
        lambda m, x: m.a(m.conv(m.b(m.conv(x)))), conv=conv(), a=norm(4), b=norm(4)
    ),
    "grouped_transposed": lambda: nn.Sequential(nn.ConvTranspose1d(4, 6, 2, groups=2), norm(6, affine=False)),
    "norm_over_another_axis": lambda: nn.Sequential(nn.Linear(4, 4), norm(4)),
    "linear_and_norm": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 5, bias=False), norm(5)),
    "weight_norm": lambda: weight_norm(conv()),
    "write_through_view": lambda: Fn(write_through_view, conv=conv()),
    "write_after_view": lambda: Fn(write_after_view, conv=conv()),
    "context_managers": lambda: Fn(without_gradients, conv=conv()),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_model_keeps_its_meaning(name):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    quantized = qp.quantize(model, noise(4, 16, 4, 4), "generic", scheme="a16w8")
    assert accuracy(model, quantized, noise(2, 16, 4, 4)) > 38
    ops = aten.conv1d.default, aten.conv_transpose1d.default, aten.linear.default
    assert {weight.bits for op in ops for _, weight, _ in read_encodings(quantized, op)} == {8}


def test_each_call_of_a_layer_gets_its_own_bias_scale():
    model = Fn(lambda m, x: m.conv(m.conv(x) * 10), conv=conv())
    calls = read_encodings(qp.quantize(model, noise(2, 2, 4, 4), "qnn-htp"), aten.conv1d.default)
    assert len(calls) == 2
    for activation, weight, bias in calls:
        torch.testing.assert_close(bias.scale, activation.scale * weight.scale.flatten())


def test_calibration_leaves_no_state_behind():
    model, x = Fn(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(4)), torch.ones(4)
    quantized = qp.quantize(model, [x] * 3, "generic", scheme="a16w8")
    assert not model.total.any()
    assert [round(float(quantized(x)[0]), 2) for _ in range(3)] == [2, 4, 6]
