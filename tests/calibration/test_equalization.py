"""What NormQuantizer does to the float graph, and to graphs that it cannot help much."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import qpasses as qp
from qpasses.calibration.norms import NormQuantizer
from tests.cases import CASES, NORM_CASES, Fn
from tests.norm_models import conv_norm, noise, with_affine
from tests.oracles import arm_quantizer, float_graph, sqnr


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def uneven(layer, axis=0):
    """Makes the first half of a layer's eight output channels thirty times quieter."""
    layer.weight.data.movedim(axis, 0)[:4] /= 30
    if layer.bias is not None:
        layer.bias.data[:4] /= 30
    return layer


def offset(layer):
    layer.bias.data[:4] += 50
    return layer


PRODUCERS = {
    "conv1d without bias": (lambda: uneven(nn.Conv1d(12, 8, 9, bias=False)), (4, 12, 40)),
    "grouped conv": (lambda: uneven(nn.Conv2d(16, 8, 3, groups=2)), (4, 16, 9, 9)),
    "transposed conv": (lambda: uneven(nn.ConvTranspose2d(8, 8, 3), axis=1), (4, 8, 9, 9)),
    "through a relu": (lambda: nn.Sequential(uneven(nn.Conv2d(8, 8, 3)), nn.ReLU()), (4, 8, 9, 9)),
    "a large offset": (lambda: offset(nn.Conv2d(8, 8, 3)), (4, 8, 9, 9)),
    "linear": (lambda: uneven(nn.Linear(80, 8)), (64, 80)),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_equalizing_keeps_the_function_and_recovers_quiet_groups(name):
    make, shape = PRODUCERS[name]
    model = nn.Sequential(make(), with_affine(nn.GroupNorm(2, 8, eps=1e-4))).eval()
    state, (x, *batches) = copy.deepcopy(model.state_dict()), noise(5, *shape)

    prepared = prepare_pt2e(float_graph(model, x), NormQuantizer(arm_quantizer(), "tosa", batches))
    assert sqnr(model(x), prepared(x)) > 80
    assert sqnr(model(x), qp.quantize(model, batches, "tosa")(x)) > 30
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


LEFT_ALONE = {
    "another user": lambda m, x: (lambda y: F.group_norm(y, 2) + y)(m.conv(x)),
    "shared weights": lambda m, x: F.group_norm(m.conv(x), 2) + m.conv(x.sin()),
    "a linear along another axis": lambda m, x: F.group_norm(m.linear(x), 2),
    "a clamp between": lambda m, x: F.group_norm(F.relu6(m.conv(x * 8)), 2),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_layer_that_others_depend_on_is_not_rescaled(name):
    model = Fn(LEFT_ALONE[name], conv=uneven(nn.Conv2d(8, 8, 3)), linear=uneven(nn.Linear(8, 8)))
    x = torch.randn(2, 8, 8, 8)
    prepared = prepare_pt2e(float_graph(model, x), NormQuantizer(arm_quantizer(), "tosa", [x]))
    assert sqnr(model(x), prepared(x)) > 80


def test_weights_with_one_scale_are_not_rescaled():
    model, x = conv_norm(spread=16), torch.randn(2, 8, 8, 8)
    quantizer = arm_quantizer().set_global(get_symmetric_quantization_config(is_per_channel=False))
    prepared = prepare_pt2e(float_graph(model, x), NormQuantizer(quantizer, "tosa", [x]))
    assert any(torch.equal(tensor, model[0].weight) for tensor in prepared.state_dict().values())


def test_a_group_that_is_silent_in_the_first_batches_does_not_drown_the_rest():
    model = nn.Sequential(nn.Conv1d(2, 8, 3, groups=2), nn.GroupNorm(2, 8))
    first = [x * torch.tensor([[1], [0]]) for x in noise(16, 1, 2, 200)]
    x = torch.randn(1, 2, 200)
    assert sqnr(model(x), qp.quantize(model, first + noise(8, 1, 2, 200), "generic")(x)) > 30


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_dead_channels_and_constant_inputs(scheme):
    model = conv_norm(trained=True)
    model[0].weight.data[:4] = model[0].bias.data[:4] = model[1].weight.data[5] = 0
    batches = [torch.zeros(1, 8, 12, 12), torch.ones(1, 8, 12, 12), *noise(6, 1, 8, 12, 12)]
    quantized, x = qp.quantize(model, batches, "generic", scheme=scheme), torch.randn(1, 8, 12, 12)
    assert sqnr(model(x), quantized(x)) > 30


# Half precision is not quantized, and an offset of 1000 deviations leaves nothing in 8 bits.
@pytest.mark.parametrize("name", [n for n in NORM_CASES if "16" not in n and "large_mean" not in n])
def test_each_case_quantizes_from_the_table_alone(name):
    module, inputs, dynamic = CASES[name]()
    quantized = qp.quantize(module, [inputs], "generic", dynamic_shapes=dynamic)
    assert "_norm." not in str([node.target for node in quantized.graph.nodes if node.op == "call_function"])
    assert sqnr(module(*inputs), quantized(*inputs)) > 28


def test_a_dynamic_batch_is_one_call():
    model = nn.GroupNorm(3, 6, affine=False)
    shapes = ({0: Dim("batch", min=1)},)
    quantized = qp.quantize(model, [torch.randn(20, 6, 10, 10)], "ethos-u55", dynamic_shapes=shapes)
    for size in (1, 7):
        x = torch.randn(size, 6, 10, 10)
        assert sqnr(model(x), quantized(x)) >= 34


def dtypes(quantized):
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    return [node.args[5] for node in quantized.graph.find_nodes(op="call_function", target=quantize)]


@pytest.mark.parametrize("table", ["tosa", "generic"])
@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.GroupNorm(2, 8)])
def test_the_ends_of_a_norm_follow_the_scheme(norm, table):
    found = dtypes(qp.quantize(with_affine(norm), noise(2, 4, 8), table))
    assert found[0] == found[-1] == torch.int8
    assert set(found[2:-2]) == {torch.int16}


def test_a_backend_without_16_bits_gets_none(tmp_path):
    table = tmp_path / "npu.toml"
    table.write_text('schema = 1\nextends = "generic"\n[schemes.a8w8]\nactivation = { dtype = "int8" }\n'
                     'weight = { dtype = "int8", granularity = "channel", symmetric = true }\n')  # fmt: skip
    model, (x, *batches) = conv_norm(spread=16), noise(5, 4, 8, 16, 16)
    quantized = qp.quantize(model, batches, table)
    assert set(dtypes(quantized)) == {torch.int8}
    assert sqnr(model(x), quantized(x)) > 32
    assert sqnr(model(x / 3), quantized(x / 3)) > 23


def test_a_quantizer_that_gives_the_whole_norm_one_encoding():
    model, (x, *batches) = conv_norm(spread=16, trained=True), noise(5, 4, 8, 12, 12)
    # Six roundings on a grid wide enough for the squares allow about 24 dB.
    assert sqnr(model(x), qp.quantize(model, batches, "exynos")(x)) > 22


def test_a_norm_overridden_to_float_stays_whole():
    quantized = qp.quantize(conv_norm(), noise(2, 1, 8, 8, 8), "tosa", overrides={nn.GroupNorm: "float"})
    assert quantized.graph.find_nodes(op="call_function", target=torch.ops.aten.group_norm.default)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [([], "no batches"), (torch.ones(1, 8, 8, 8), r"pass \[batch\]"), ([torch.ones(1, 3, 8, 8)], "batch 0")],
)
def test_bad_calibration_data_is_refused(calibration, message):
    graph = float_graph(conv_norm(), torch.ones(1, 8, 8, 8))
    before = str(graph.graph)
    with pytest.raises(qp.QPassesError, match=message):
        prepare_pt2e(graph, NormQuantizer(arm_quantizer(), "tosa", calibration))
    assert str(graph.graph) == before
