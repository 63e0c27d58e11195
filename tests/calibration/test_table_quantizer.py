import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpasses as qp
from tests.calibration.nets import ConvNet, noise, photos, resnet18
from tests.calibration.stock import Xnnpack, accuracy, read_encodings, stock, without_vendor
from tests.cases import Fn

aten = torch.ops.aten

NPU = """
schema = 1
[schemes.mine]
activation = { dtype = "uint8" }
weight = { dtype = "uint8", granularity = "tensor" }
[ops."aten.convolution"]
native = ["mine"]
fuses = ["aten.relu"]
[ops."aten.max_pool2d"]
native = ["mine"]
shares_encoding = true
"""


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_new_backend_needs_only_a_table(tmp_path):
    (tmp_path / "npu.toml").write_text(NPU)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.Linear(3, 3))
    quantized = qp.quantize(model, noise(4, 2, 3, 8, 8), tmp_path / "npu.toml")
    (activation, weight, bias), (pooled, _, _) = read_encodings(quantized, aten.conv2d.default)
    assert (activation.dtype, weight.dtype, weight.granularity) == (torch.uint8, torch.uint8, "tensor")
    assert (bias.dtype, bias.scale) == (torch.int32, pytest.approx(activation.scale * weight.scale))
    assert read_encodings(quantized, aten.relu.default) == [[None]]
    assert read_encodings(quantized, aten.max_pool2d.default) == [[pooled]]
    assert read_encodings(quantized, aten.linear.default)[0][1] is None
    assert accuracy(model, quantized, noise(2, 2, 3, 8, 8)) > 30


def test_the_parts_of_a_split_and_of_a_concatenation_share_an_encoding():
    model = Fn(lambda m, x: torch.cat([*x.tanh().chunk(2), x * 3]).sigmoid())
    quantized = qp.quantize(model, noise(2, 4, 4), "generic")
    (parts,), ((whole,),) = (read_encodings(quantized, op) for op in (aten.cat.default, aten.sigmoid.default))
    assert parts == [whole] * 3


@pytest.mark.parametrize(
    "product", [lambda m, x: x @ m.w, lambda m, x: torch.addmm(m.w[0], x, m.w), lambda m, x: x.mm(m.w.t())]
)
def test_a_product_with_a_constant_is_a_layer(product):
    model = Fn(product, w=torch.randn(8, 8) * torch.logspace(-1, 0, 8))
    quantized = qp.quantize(model, noise(4, 256, 8), "generic")
    assert read_encodings(quantized, aten.linear.default)[0][1].granularity == "channel"
    assert accuracy(model, quantized, noise(2, 16, 8)) > 30


def test_headroom_stops_at_a_fused_clamp():
    model = Fn(lambda m, x: F.relu6(m.linear(x)).tanh(), linear=nn.Linear(4, 4))
    x = torch.randn(4, 4)
    model.linear.weight.data *= 5.9 / (x @ model.linear.weight.data.T).max()
    model.linear.bias.data.zero_()
    ((encoding,),) = read_encodings(qp.quantize(model, [x], "generic"), aten.tanh.default)
    assert encoding.scale * 255 <= 6.0001


@pytest.mark.parametrize("scheme", ["a8w8", "a8w8-dynamic", "a8w4-dynamic"])
def test_xnnpacks_table_alone_runs_in_xnnpack(scheme):
    model, batches = ConvNet().eval(), noise(4, 2, 3, 8, 8)
    quantized = qp.quantize(model, batches, without_vendor("xnnpack"), scheme=scheme)
    assert accuracy(quantized, Xnnpack(quantized, batches[0]), batches) > 30


def test_resnet18_from_xnnpacks_table_alone_matches_stock():
    model, batches, fresh = resnet18(), photos(8, seed=0, size=96), photos(16, seed=1, size=96)
    ours = Xnnpack(qp.quantize(model, batches, without_vendor("xnnpack")), batches[0])
    theirs = Xnnpack(stock(model, batches, "xnnpack"), batches[0])
    assert ours.share >= theirs.share
    assert accuracy(model, ours, fresh) > accuracy(model, theirs, fresh) - 0.5


@pytest.mark.parametrize(
    "scheme",
    [
        'activation = { dtype = "int8" }',
        'activation = { dtype = "uint16" }',
        'activation = { dtype = "int8" }\nbias = { dtype = "int16", granularity = ["channel"] }',
    ],
    ids=["8 bits alone", "unsigned 16 bits", "a narrow bias"],
)
def test_a_group_norm_is_quantized_as_the_table_says(scheme, tmp_path):
    weight = 'weight = { dtype = "int8", granularity = ["channel"], symmetric = true }'
    table = tmp_path / "npu.toml"
    rules = '[defaults]\nnative = ["mine"]\n[ops."aten.group_norm"]\nnative = []'
    table.write_text(f"schema = 1\n[schemes.mine]\n{scheme}\n{weight}\n{rules}")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1))
    batches = noise(8, 2, 3, 8, 8)
    model[2].bias.data[0] = 4
    quantized = qp.quantize(model, batches, table)
    assert qp.check(torch.export.export(quantized, (batches[0],)), table).ok
    assert accuracy(model, quantized, batches) > 28


def test_a_scheme_with_no_negative_values_is_refused(tmp_path):
    (tmp_path / "npu.toml").write_text(NPU.replace('"uint8" }', '"uint8", symmetric = true }'))
    with pytest.raises(qp.QPassesError, match=r"Symmetric uint8 .* signed dtype"):
        qp.quantize(nn.Conv2d(3, 4, 3), noise(2, 2, 3, 8, 8), tmp_path / "npu.toml")
