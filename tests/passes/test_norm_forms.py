"""The one-line pass before Arm's stock quantizer."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import qpasses as qp
from tests.norm_models import conv_norm, noise
from tests.oracles import U55, Tosa, arm_quantizer, float_graph, pt2e, sqnr, stock_arm, vela


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def one_line(model, batches, scheme="a8w8"):
    graph = qp.DecomposeNorms("tosa")(float_graph(model, batches[0])).graph_module
    return pt2e(graph, arm_quantizer("tosa", scheme), batches)


def test_a_dynamic_batch_calibrates_and_then_compiles_for_ethos_u55():
    model = nn.GroupNorm(3, 6, affine=False)
    graph = float_graph(model, torch.randn(2, 6, 10, 10), ({0: Dim("batch", min=1)},))
    qp.DecomposeGroupNorm("ethos-u55")(graph)
    quantized = pt2e(graph, arm_quantizer(U55), [torch.randn(20, 6, 10, 10)])

    for size in (1, 7, 50):
        x = torch.randn(size, 6, 10, 10)
        assert sqnr(model(x), quantized(x)) >= 34
    assert vela(quantized, torch.randn(2, 6, 10, 10)).wholly_on_npu


def test_a_quiet_input_does_not_clip_the_reciprocal_deviation():
    model, batches, x = conv_norm(trained=True), noise(2, 8, 8, 16, 16), torch.randn(8, 8, 16, 16)
    ours, stock = one_line(model, batches), stock_arm(model, batches)
    assert sqnr(model(x), ours(x)) > sqnr(model(x), stock(x))
    assert sqnr(model(x / 4), ours(x / 4)) >= 23


def test_16_bit_tables_stay_in_their_good_range_on_a_small_signal():
    model, (x, *batches) = nn.GroupNorm(3, 6), [x / 50 for x in noise(3, 4, 6, 5000)]
    quantized = one_line(model, batches, "a16w8")
    in_integers = sqnr(model(x), Tosa(quantized, x)(x))
    assert in_integers >= 40
    assert in_integers == pytest.approx(sqnr(model(x), quantized(x)), abs=1)
