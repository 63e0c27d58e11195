import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import qpasses as qp
from tests.calibration.nets import ConvNet, noise
from tests.calibration.stock import accuracy, stock_quantizer
from tests.cases import Fn

GOOD = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "no batches"),
        (GOOD, "one Tensor, not an iterable"),
        ({"input": GOOD}, "one dict"),
        (None, "one NoneType"),
        ([GOOD, GOOD.numpy()], "batch 1 is of type ndarray"),
        (
            [GOOD, GOOD, torch.ones(1, 4)],
            r"batch 2, input 'input.*' has shape \(1, 4\).*\(2, 4\).*dynamic_shapes",
        ),
        ([GOOD] * 30 + [torch.ones(2, 4, 1)], "batch 30.*has shape"),
        ([GOOD, GOOD.double()], "batch 1.*torch.float64.*torch.float32"),
        ([GOOD.double()], "batch 0"),
        ([torch.ones(2, 5)], "batch 0"),
        ([GOOD, GOOD * torch.nan], "batch 1.*NaN"),
        ([GOOD, (GOOD, GOOD)], "batch 1 do not fit"),
        ([GOOD, (1.0,)], "batch 1.*of type float"),
        ([(GOOD, torch.zeros(2))], "batch 0.*no labels"),
    ],
)
def test_bad_data(calibration, message):
    with pytest.raises(qp.QPassesError, match=message):
        qp.quantize(nn.Linear(4, 4), calibration, "generic")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "a16w4"}, "no scheme 'a16w4'.*a16w8"),
        ({"scheme": 8}, "given by name"),
        ({"quantizer": "xnnpack"}, "instance of torchao's Quantizer"),
        ({"dynamic_shapes": ({0: Dim("batch", max=3)},)}, "batch 1.*has shape"),
        ({"overrides": ["0"]}, "must be a dict"),
        ({"quantizer": stock_quantizer("xnnpack"), "overrides": {"0": "a16w8"}}, "can only be 'float'"),
    ],
)
def test_bad_arguments(arguments, message):
    batches = [GOOD, torch.ones(5, 4) if "dynamic_shapes" in arguments else GOOD]
    with pytest.raises(qp.QPassesError, match=message):
        qp.quantize(nn.Sequential(nn.Linear(4, 4)), batches, "generic", **arguments)


def test_bad_models():
    with pytest.raises(qp.QPassesError, match="Module or an ExportedProgram, not function"):
        qp.quantize(lambda x: x, [GOOD], "generic")
    with pytest.raises(qp.QPassesError, match="already exported"):
        qp.quantize(torch.export.export(nn.ReLU(), (GOOD,)), [GOOD], "generic", dynamic_shapes=({},))
    with pytest.raises(qp.QPassesError, match="already quantized"):
        qp.quantize(qp.quantize(nn.Linear(4, 4), [GOOD], "generic"), [GOOD], "generic")
    with pytest.raises(qp.QPassesError, match=r"batch 1, the model computes NaN at or before node 'log'"):
        qp.quantize(Fn(lambda m, x: x.log()), [GOOD, -GOOD], "generic")
    with pytest.raises(qp.QPassesError, match="fails on calibration batch 1: index out of range"):
        qp.quantize(nn.Embedding(3, 4), [torch.tensor([1]), torch.tensor([7])], "generic")


@pytest.mark.parametrize("scheme", ["a8w8", "a8w4-dynamic"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite(scheme, value):
    model = nn.Linear(64, 4)
    model.weight.data[0, 0] = value
    with pytest.raises(qp.QPassesError, match="NaN"):
        qp.quantize(model, noise(1, 2, 64), "xnnpack", scheme=scheme)


def test_a_model_in_training_mode_is_quantized_as_in_eval_mode():
    torch.manual_seed(0)
    model = nn.Sequential(ConvNet(), nn.Dropout())
    model[0].head.eval()
    modes, mean = [module.training for module in model.modules()], model[0].stem[1].running_mean.clone()
    quantized = qp.quantize(model, noise(8, 2, 3, 8, 8), "xnnpack")
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(model[0].stem[1].running_mean, mean)
    assert accuracy(model.eval(), quantized, noise(4, 2, 3, 8, 8)) > 28


@pytest.mark.parametrize(
    "model",
    [
        nn.Dropout(),
        nn.Dropout1d(),
        nn.BatchNorm1d(4),
        nn.RReLU(),
        nn.InstanceNorm1d(2, track_running_stats=True),
        Fn(lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
    ],
)
def test_a_program_exported_in_training_mode_is_refused(model):
    with pytest.raises(qp.QPassesError, match=r"training mode.*model\.eval"):
        qp.quantize(torch.export.export(model, (GOOD,)), [GOOD], "generic")


def test_an_op_that_lacks_the_scheme_is_named_before_calibration():
    model = Fn(lambda m, x: x @ x.transpose(1, 2))
    with pytest.raises(qp.QPassesError, match=r"aten.matmul.*'a16w8'.*overrides=.*'a8w8'"):
        qp.quantize(model, noise(1, 1, 4, 4), "ethos-u55", scheme="a16w8")
    qp.quantize(
        model, noise(1, 1, 4, 4), "ethos-u55", scheme="a16w8", overrides={"aten.matmul.default": "a8w8"}
    )


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch.backends.arm.ethosu", None)
    with pytest.raises(qp.QPassesError, match=r"pip install 'qpasses\[ethos-u\]'"):
        qp.quantize(nn.Linear(4, 4), [GOOD], "ethos-u55")


def test_the_qualcomm_backend_is_not_imported_unasked(monkeypatch):
    monkeypatch.delenv("EXECUTORCH_BUILDING_WHEEL")
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.delitem(sys.modules, "executorch.backends.qualcomm", raising=False)
    # Should the guard ever fail, the import fails too, and nothing is downloaded.
    monkeypatch.setitem(sys.modules, "executorch.backends.qualcomm.quantizer.quantizer", None)
    with pytest.raises(qp.QPassesError, match="may download an SDK"):
        qp.quantize(nn.Linear(4, 4), [GOOD], "qnn-htp")


@pytest.mark.parametrize(
    ("quantizer", "message"),
    [("xnnpak", "unknown quantizer.*'xnnpack'"), ("xnnpack", "not int16/int8"), ("ethos-u1", "ethos-u1")],
)
def test_a_table_that_asks_too_much_of_a_vendor(tmp_path, quantizer, message):
    path = tmp_path / "npu.toml"
    path.write_text(
        'schema = 1\nextends = "generic"\n[schemes.wide]\nactivation = { dtype = "int16" }\n'
        f'weight = {{ dtype = "int8" }}\nquantizer = "{quantizer}"\n'
    )
    with pytest.raises(qp.QPassesError, match=message):
        qp.quantize(nn.Linear(4, 4), [GOOD], path)


def test_a_quantizer_that_fails_or_finds_nothing(monkeypatch):
    with pytest.warns(UserWarning, match="Nothing was quantized"):
        qp.quantize(nn.Tanh(), [GOOD], "xnnpack")
    quantizer = stock_quantizer("xnnpack")
    monkeypatch.setattr(quantizer, "annotate", lambda model: {}["rule"])
    with pytest.raises(qp.QPassesError, match=r"fails on this model.*overrides.*KeyError: 'rule'"):
        qp.quantize(nn.Linear(4, 4), [GOOD], "xnnpack", quantizer=quantizer)


def test_a_name_that_would_break_the_generated_code():
    model = nn.ModuleDict({'say "a"': nn.Linear(4, 4)})
    model.forward = model['say "a"'].forward
    with pytest.raises(qp.QPassesError, match=r"cannot write the name 'say.*Rename"):
        qp.quantize(model, [torch.randn(2, 4)], "generic")
