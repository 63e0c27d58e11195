import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpasses as qp
from tests.calibration.nets import noise
from tests.calibration.stock import Xnnpack, accuracy, stock
from tests.cases import Fn
from tests.oracles import Tosa

FLATTENING = {
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish by hand": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu by hand": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x * x * x))),
    "gelu after a view": lambda x: F.gelu(x.reshape(-1, 4).t()),
}


def build(function):
    """A layer with one channel far below the others."""
    torch.manual_seed(0)
    model = Fn(lambda m, x: function(m.linear(x)), linear=nn.Linear(8, 8)).eval()
    model.linear.bias.data[0] = -200
    return model, noise(8, 64, 8), noise(2, 64, 8)


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "generic"])
@pytest.mark.parametrize("name", FLATTENING)
def test_values_that_the_function_flattens_cost_no_range(name, table):
    model, batches, fresh = build(FLATTENING[name])
    assert accuracy(model, qp.quantize(model, batches, table), fresh) > 24


@pytest.mark.parametrize(("table", "runtime"), [("tosa", Tosa), ("xnnpack", Xnnpack)])
@pytest.mark.parametrize("function", [F.gelu, F.silu])
def test_backends_saturate_as_the_graph_does(function, table, runtime):
    model, batches, fresh = build(function)
    ours = runtime(qp.quantize(model, batches, table), batches[0])
    assert accuracy(model, ours, fresh) > accuracy(model, stock(model, batches, table), fresh) + 15


@pytest.mark.parametrize(
    "function",
    [F.leaky_relu, torch.sin, torch.abs, lambda x: F.gelu(x) + x, lambda x: (F.gelu(x), x.sum(-1))],
    ids=["leaky", "periodic", "even", "residual", "another reader"],
)
def test_values_that_matter_keep_their_range(function):
    model, batches, _ = build(function)
    quantized = qp.quantize(model, batches, "generic")
    (linear,) = quantized.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    _, scale, zero_point, quant_min, *_ = next(iter(linear.users)).args
    assert (quant_min - zero_point) * scale < -199


def test_a_pole_that_the_data_avoids_does_not_make_the_rest_look_flat():
    model, batches = Fn(lambda m, x: (x + 1e-6).reciprocal()), [1 + 9 * torch.rand(256) for _ in range(4)]
    assert accuracy(model, qp.quantize(model, batches, "generic"), batches) > 30
