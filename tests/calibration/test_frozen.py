import pytest
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)

import qpasses as qp
from qpasses.ir import Program
from tests.calibration.nets import noise
from tests.calibration.stock import Xnnpack, accuracy, read_encodings
from tests.oracles import Tosa

aten = torch.ops.aten
GROUPS = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
DYNAMIC = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
CHANNELS = IntxWeightOnlyConfig(torch.int8, PerAxis(0))


def build(config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8, bias=False)).eval()
    quantize_(model, config)
    return model, noise(6, 4, 64)


def assert_unchanged(quantized, op, position, weights):
    program = Program(quantized)
    for node, weight in zip(quantized.graph.find_nodes(op="call_function", target=op), weights, strict=True):
        dequantize = node.args[position]
        assert torch.equal(program.constant(dequantize.args[0]), weight.qdata)
        assert torch.equal(program.conversion(dequantize).encoding.scale, weight.scale)


@pytest.mark.parametrize("table", ["qnn-htp", "xnnpack", "vulkan", "generic"])
@pytest.mark.parametrize("config", [GROUPS, DYNAMIC, CHANNELS], ids=["groups", "dynamic", "channels"])
def test_integers_and_scales_are_kept(table, config):
    model, batches = build(config)
    quantized = qp.quantize(model, batches, table)
    assert_unchanged(quantized, aten.linear.default, 1, [model[0].weight, model[2].weight])
    assert accuracy(model, quantized, batches) > 30
    torch.export.export(quantized, (batches[0],))


@pytest.mark.parametrize("table", ["qnn-htp", "generic"])
def test_a_quantized_embedding_is_kept(table):
    model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 4))
    quantize_(model, GROUPS, lambda module, _: isinstance(module, nn.Embedding))
    quantized = qp.quantize(model, [torch.arange(10)], table)
    assert_unchanged(quantized, aten.embedding.default, 0, [model[0].weight])
    assert accuracy(model, quantized, [torch.arange(10)]) > 30


@pytest.mark.parametrize("config", [GROUPS, DYNAMIC, CHANNELS], ids=["groups", "dynamic", "channels"])
def test_they_run_in_xnnpack(config):
    model, batches = build(config)
    runtime = Xnnpack(qp.quantize(model, batches, "xnnpack"), batches[0])
    assert runtime.share == 100
    assert accuracy(model, runtime, batches) > 30


def test_they_run_in_tosa():
    model, batches = build(CHANNELS)
    quantized = qp.quantize(model, batches, "tosa")
    assert_unchanged(quantized, aten.linear.default, 1, [model[0].weight, model[2].weight])
    integers = Tosa(quantized, batches[0])
    assert integers.host_ops == []
    assert accuracy(model, integers, batches) > 30


def test_qnn_builds_them_as_blocks():
    from tests.backends.qnn_lowering import lower

    model, batches = build(GROUPS)
    quantized = qp.quantize(model, batches, "qnn-htp")
    activation, weight, bias = read_encodings(quantized, aten.linear.default)[0]
    assert activation.bits == 16
    torch.testing.assert_close(bias.scale, activation.scale * weight.scale.amax(1) / 16)
    _, (ops,) = lower(quantized, (batches[0],), ours=False)
    encodings = [inputs[1][2][0] for kind, inputs, _ in ops if kind == "FullyConnected"]
    assert encodings == ["QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION"] * 2


def test_groups_for_qnn_have_scales_that_it_need_not_round():
    quantized = qp.quantize(nn.Linear(128, 8), noise(2, 4, 128), "qnn-htp", scheme="a16w4-group")
    scale = read_encodings(quantized, aten.linear.default)[0][1].scale
    steps = scale / scale.amax(1, keepdim=True) * 16
    assert scale.shape == (8, 4)
    torch.testing.assert_close(steps, steps.round())


def test_a_bias_that_is_large_for_the_scales_that_arrived():
    model, batches = build(CHANNELS)
    model[0].bias.data[0] = 2000
    quantized = qp.quantize(model, batches, "generic", scheme="a16w8")
    assert accuracy(model, quantized, batches) > 40
    model[0].bias.data[0] = 1e7
    with pytest.raises(qp.QPassesError, match=r"overflows 32 bits.*'linear': 'float'"):
        qp.quantize(model, batches, "generic")
    assert (
        accuracy(model, qp.quantize(model, batches, "generic", overrides={"linear": "float"}), batches) > 30
    )


def test_an_encoding_that_the_backend_lacks_is_refused():
    with pytest.raises(qp.QPassesError, match=r"'linear' arrives as .* per group.*'ethos-u55' does not take"):
        qp.quantize(*build(GROUPS), "ethos-u55")


@pytest.mark.parametrize("table", ["xnnpack", "vulkan"])
def test_a_layer_that_quantizes_its_own_input_keeps_its_values(table):
    model, batches = build(DYNAMIC)
    assert torch.equal(qp.quantize(model, batches, table)(batches[0]), model(batches[0]))


def test_4_bit_rows_of_odd_length_do_not_reach_xnnpack():
    model, batches = nn.Sequential(nn.Linear(33, 64), nn.Linear(64, 8)), noise(2, 4, 33)
    quantized = qp.quantize(model, batches, "xnnpack", "a8w4-dynamic")
    assert [weight.bits for _, weight, _ in read_encodings(quantized, aten.linear.default)] == [8, 4]
    assert accuracy(quantized, Xnnpack(quantized, batches[0]), batches) > 30
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerAxis(0)))
    with pytest.raises(qp.QPassesError, match=r"in shape \[64, 33\].*does not take"):
        qp.quantize(model, batches, "xnnpack")
