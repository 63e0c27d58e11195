import pytest
import torch
import torch.nn.functional as F

import qpasses as qp
from tests.calibration.nets import noise
from tests.calibration.stock import accuracy
from tests.cases import Fn
from tests.oracles import Tosa

HIDDEN = torch.ones(8, 8).triu(1).bool()
LOWEST = torch.finfo(torch.float32).min


def additive(value):
    return torch.zeros(8, 8).masked_fill(HIDDEN, value)


MASKED = {
    "infinite": Fn(lambda m, x: (x + m.mask).softmax(-1), mask=additive(-torch.inf)),
    "lowest": Fn(lambda m, x: (x + m.mask).softmax(-1), mask=additive(LOWEST)),
    "filled": Fn(lambda m, x: x.masked_fill(m.hidden, -1e9).softmax(-1), hidden=HIDDEN),
    "scaled_after": Fn(
        lambda m, x: ((x * 8).masked_fill(m.hidden, -1e20) * 0.125).softmax(-1), hidden=HIDDEN
    ),
    "product": Fn(lambda m, x: (x + m.hidden * -10000.0).softmax(-1), hidden=HIDDEN.float()),
    "twice": Fn(lambda m, x: (x + m.mask + m.mask).softmax(-1), mask=additive(-1e9)),
    "attention": Fn(lambda m, x: F.scaled_dot_product_attention(x, x, x, m.mask), mask=additive(LOWEST)),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


SCHEMES = [("qnn-htp", "a16w8", 55), ("tosa", "a16w8", 55), ("generic", "a8w8", 26)]


@pytest.mark.filterwarnings("error:Nothing was quantized")
@pytest.mark.parametrize(
    ("kind", "table", "scheme", "decibels"),
    [
        *((kind, *scheme) for kind in MASKED for scheme in SCHEMES),
        # XNNPACK quantizes no op of the other two.
        *((kind, "xnnpack", "a8w8", 26) for kind in MASKED if kind not in ("filled", "attention")),
    ],
)
def test_a_mask_does_not_ruin_the_softmax(kind, table, scheme, decibels):
    quantized = qp.quantize(MASKED[kind], noise(4, 1, 8, 8, 8), table, scheme=scheme)
    assert accuracy(MASKED[kind], quantized, noise(2, 1, 8, 8, 8)) > decibels


@pytest.mark.parametrize("table", ["qnn-htp", "tosa", "generic"])
@pytest.mark.parametrize("value", [-torch.inf, LOWEST, -1e9])
def test_a_mask_that_is_an_input(table, value):
    model, batches = (
        Fn(lambda m, x, mask: (x + mask).softmax(-1)),
        [(x, additive(value)) for x in noise(6, 8, 8, 8)],
    )
    assert accuracy(model, qp.quantize(model, batches[:4], table, scheme="a16w8"), batches[4:]) > 55


@pytest.mark.parametrize(("scheme", "decibels"), [("a8w8", 24), ("a16w8", 45)])
def test_a_masked_softmax_in_tosa_integers(scheme, decibels):
    model, batches = MASKED["infinite"], noise(6, 1, 8, 8, 8)
    integers = Tosa(qp.quantize(model, batches[:4], "tosa", scheme=scheme), batches[0])
    assert integers.host_ops == []
    assert accuracy(model, integers, batches[4:]) > decibels


def test_scores_that_are_also_an_output_keep_their_range():
    model, x = Fn(lambda m, x: (scores := x * 20, scores.softmax(-1))), torch.randn(64, 8)
    scores, _ = qp.quantize(model, [x], "generic", scheme="a16w8")(x)
    torch.testing.assert_close(scores, x * 20, atol=0.01, rtol=0)


@pytest.mark.parametrize("table", ["generic", "tosa"])
def test_a_large_temperature_is_no_mask(table):
    model, batches = Fn(lambda m, x: (x * -2e4).softmax(-1)), [x / 2e4 for x in noise(4, 64, 8)]
    assert accuracy(model, qp.quantize(model, batches, table, scheme="a16w8"), batches) > 35


POOLED = {
    "filled": lambda x: x.masked_fill(HIDDEN, -1e9).amax(1),
    "infinite": lambda x: x.masked_fill(HIDDEN, -torch.inf).max(-1).values.flatten(),
    "added": lambda x: (x + HIDDEN * -1e4).amax((1, 2)),
    "chosen": lambda x: torch.where(HIDDEN, LOWEST, x).amax(-1),
}


@pytest.mark.parametrize(("table", "scheme"), [("tosa", "a8w8"), ("qnn-htp", "a16w8"), ("generic", "a8w8")])
@pytest.mark.parametrize("kind", POOLED)
def test_a_mask_does_not_ruin_a_maximum(kind, table, scheme):
    model = Fn(lambda m, x: POOLED[kind](x))
    assert accuracy(model, qp.quantize(model, noise(4, 16, 8, 8), table, scheme), noise(2, 16, 8, 8)) > 30


@pytest.mark.parametrize("table", ["tosa", "generic"])
@pytest.mark.parametrize("shift", [0, -5e4])
def test_large_values_under_a_maximum_are_no_mask(table, shift):
    model = Fn(lambda m, x: (x * 3000 + shift).amax(-1))
    assert accuracy(model, qp.quantize(model, noise(4, 256, 2), table), noise(2, 256, 2)) > 30
