"""Accuracy in integer execution, on the TOSA reference model, and cost by Vela."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpasses as qp
from qpasses.calibration.norms import NormQuantizer
from tests.cases import Fn
from tests.norm_models import LlamaRMSNorm, conv_norm, noise, voiced, wav2vec2_first_layer, with_affine
from tests.oracles import Tosa, arm_quantizer, float_graph, pt2e, sqnr, stock_arm, vela


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def accuracy(model, quantized, tests):
    return sqnr([model(x) for x in tests], [quantized(x) for x in tests])


def in_integers(model, quantized, *test_sets):
    """The accuracy on each set. The Q/DQ graph must tell the truth, and nothing may stay in float."""
    lowered = Tosa(quantized, test_sets[0][0])
    assert (lowered.delegates, lowered.host_ops) == (1, [])
    figures = [accuracy(model, lowered, tests) for tests in test_sets]
    assert figures == pytest.approx([accuracy(model, quantized, tests) for tests in test_sets], abs=1)
    return figures


@pytest.mark.parametrize(
    ("channels", "groups", "spread", "trained", "shape"),
    [
        (32, 8, 1, False, (1, 8, 16, 16)),
        (24, 6, 16, True, (2, 8, 14, 18)),
        (16, 16, 16, False, (1, 8, 21, 13)),
    ],
)
def test_conv_and_group_norm(channels, groups, spread, trained, shape):
    model, tests = conv_norm(8, channels, groups, spread, trained), noise(4, *shape)
    quantized = qp.quantize(model, noise(16, *shape), "tosa")
    full, quarter = in_integers(model, quantized, tests, [x / 4 for x in tests])
    assert full >= 33
    assert quarter >= 23


@pytest.mark.parametrize(("scheme", "least"), [("a8w8", 20), ("a16w8", 38)])
def test_wav2vec2s_first_layer(scheme, least):
    model = wav2vec2_first_layer()
    torch.manual_seed(0)
    quantized = qp.quantize(model, voiced(16, 2000), "tosa", scheme=scheme)
    assert in_integers(model, quantized, voiced(4, 2000))[0] >= least


def test_the_step_for_prepare_pt2e_on_a_mix_of_norms():
    class Mix(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(
                [with_affine(nn.LayerNorm(48)), LlamaRMSNorm(48), nn.InstanceNorm1d(7)]
            )

        def forward(self, x):
            return torch.cat([norm(x) for norm in self.norms])

    model, batches = Mix().eval(), noise(8, 1, 7, 48)
    quantized = pt2e(float_graph(model, batches[0]), NormQuantizer(arm_quantizer(), "tosa", batches), batches)
    assert in_integers(model, quantized, noise(8, 1, 7, 48))[0] >= 33


def test_16_bit_tokens_three_hundred_times_quieter_than_others():
    loudness = torch.tensor([300.0, 1, 1, 3, 1, 10])[:, None]
    model, data = with_affine(nn.LayerNorm(64)), [x * loudness for x in noise(12, 1, 6, 64)]
    quantized = qp.quantize(model, data[:8], "tosa", scheme="a16w8")
    assert in_integers(model, quantized, data[8:])[0] >= 30


def test_a_sum_too_long_for_its_accumulator():
    model, (x, *batches) = nn.GroupNorm(1, 2), [torch.rand(1, 2, 150_000) + 2 for _ in range(3)]
    assert accuracy(model, Tosa(qp.quantize(model, batches, "tosa", scheme="a16w8"), x), [x]) >= 60


def test_cycles_and_sram_stay_near_stocks_on_ethos_u55():
    model, batches = conv_norm(5, 24, 6, trained=True), noise(4, 1, 5, 14, 18)
    ours = vela(qp.quantize(model, batches, "ethos-u55"), batches[0])
    stock = vela(stock_arm(model, batches, "ethos-u55-128"), batches[0])
    assert ours.wholly_on_npu
    assert ours.cycles <= 1.25 * stock.cycles
    assert ours.sram_kib <= 1.25 * stock.sram_kib


@pytest.mark.parametrize("one_line", [False, True])
def test_queries_and_keys_with_norms_of_one_shape_stay_apart(one_line):
    def forward(m, q, k):
        return F.scaled_dot_product_attention(F.layer_norm(q, [16]), F.layer_norm(k, [16]), k)

    model, batches = Fn(forward), [tuple(torch.randn(2, 1, 2, 8, 16)) for _ in range(8)]
    if one_line:
        graph = qp.DecomposeNorms("tosa")(float_graph(model, batches[0])).graph_module
        quantized = pt2e(graph, arm_quantizer(), batches)
    else:
        quantized = qp.quantize(model, batches, "tosa")
    assert sqnr(model(*batches[0]), quantized(*batches[0])) > 20
