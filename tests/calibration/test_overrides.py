import pytest
import torch
from torch import nn

import qpasses as qp
from tests.calibration.nets import ConvNet, noise
from tests.calibration.stock import Xnnpack, accuracy, read_encodings
from tests.cases import Fn
from tests.oracles import Tosa

aten = torch.ops.aten
SHAPE = 2, 3, 8, 8


def run(table, overrides, scheme=None):
    torch.manual_seed(0)
    model = ConvNet().eval()
    return model, qp.quantize(model, noise(4, *SHAPE), table, scheme=scheme, overrides=overrides)


def precisions(quantized):
    """The bits of each layer's input, or None for a layer with float weights."""
    layers = read_encodings(quantized, aten.conv2d.default) + read_encodings(quantized, aten.linear.default)
    return [activation.bits if weight else None for activation, weight, _ in layers]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"blocks.1": "a16w8"}, [8, 8, 16, 8]),
        ({"blocks": "float"}, [8, None, None, 8]),
        ({"blocks.*": "A16W8", "blocks.0": None}, [8, None, 16, 8]),
        ({"stem": "float"}, [None, 8, 8, 8]),
        ({"stem.1": "a16w8"}, [16, 8, 8, 8]),
        ({"": "a16w8", "head": "a8w8"}, [16, 16, 16, 8]),
        ({nn.Conv2d: "a16w8"}, [16, 16, 16, 8]),
        ({"aten.linear": "float"}, [8, 8, 8, None]),
        ({aten.convolution: "float", aten.linear.default: "a16w8"}, [None, None, None, 16]),
    ],
)
def test_keys(overrides, expected):
    assert precisions(run("generic", overrides)[1]) == expected


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "xnnpack", "exynos"])
def test_float_with_each_vendor(table):
    model, quantized = run(table, {"stem.0": "float", "blocks.1": "float", "aten.cat": "float"})
    assert precisions(quantized) == [None, 8, None, 8]
    assert accuracy(model, quantized, noise(4, *SHAPE)) > 28


@pytest.mark.parametrize("table", ["tosa", "qnn-htp"])
def test_another_scheme_with_each_vendor(table):
    model, quantized = run(table, {"stem.0": "a16w8", "head": "a16w8"})
    assert precisions(quantized) == [16, 8, 8, 16]
    runner = Tosa(quantized, torch.randn(SHAPE)) if table == "tosa" else quantized
    assert accuracy(model, runner, noise(4, *SHAPE)) > 28


def test_static_dynamic_and_float_layers_run_together_in_xnnpack():
    _, quantized = run("xnnpack", {"head": "a8w4-dynamic", "blocks.0": "float", "stem.2": "float"})
    assert [weight and weight.bits for _, weight, _ in read_encodings(quantized, aten.conv2d.default)] == [
        8,
        None,
        8,
    ]
    assert read_encodings(quantized, aten.linear.default)[0][1].granularity == "group"
    assert accuracy(quantized, Xnnpack(quantized, torch.randn(SHAPE)), noise(4, *SHAPE)) > 30


def test_an_override_follows_an_op_through_the_vendors_decomposition():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))
    quantized = qp.quantize(model, noise(2, 3, 4), "tosa", overrides={"aten.softmax": "a16w8"})
    assert read_encodings(quantized, aten.exp.default)[0][0].bits == 16
    assert read_encodings(quantized, aten.linear.default)[0][0].bits == 8


def test_a_name_is_matched_as_typed_before_it_is_a_pattern():
    model = nn.Sequential()
    for name in ("[ab]", "a"):
        model.add_module(name, nn.Linear(4, 4))
    assert precisions(qp.quantize(model, noise(1, 3, 4), "generic", overrides={"[ab]": "float"})) == [None, 8]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"block.1": "float"}, "'block.1' matches nothing.*'blocks.1'"),
        ({"tail.*": "float"}, "matches nothing.*'head'"),
        ({nn.Conv1d: "float"}, "matches nothing.*'Conv2d'"),
        ({"aten.softmax": "float"}, "matches nothing"),
        ({"aten.linaer": "float"}, "unknown op.*aten.linear"),
        ({"head": "a16w7"}, "no scheme 'a16w7'.*a16w8"),
        ({3: "float"}, "not a module name"),
    ],
)
def test_an_override_that_means_nothing(overrides, message):
    with pytest.raises(qp.QPassesError, match=message):
        run("generic", overrides)


def test_a_star_also_selects_the_models_own_ops():
    model = Fn(lambda m, x: m.linear(x + x).tanh(), linear=nn.Linear(4, 4))
    quantized = qp.quantize(model, noise(2, 8, 4), "generic", overrides={"*": "float", "linear": "a8w8"})
    assert read_encodings(quantized, aten.add.Tensor) == [[None]]
    assert None not in read_encodings(quantized, aten.linear.default)[0]


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "generic"])
def test_the_models_ends_follow_the_ops_next_to_them(table):
    model, batches = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), noise(4, 16, 8)
    quantized = qp.quantize(model, batches, table, overrides={"*": "a16w8"})
    encodings = qp.io_encodings(torch.export.export(quantized, (batches[0],)))
    assert [encoding.bits for encoding in encodings.values()] == [16, 16]
