import pytest
import torch
from torch import nn

from qpasses.analysis import Dataflow
from qpasses.diagnostics.rounding import Rounding
from qpasses.ir import Program, is_dequantize

qd = torch.ops.quantized_decomposed


def read(function, x):
    module = nn.Module()
    module.forward = function
    flow = Dataflow(Program(torch.export.export(module, (x,))))
    return Rounding.of(flow, next(filter(is_dequantize, flow.program.nodes())))


@pytest.mark.parametrize(
    "arguments",
    [
        (0.0173, -9, -128, 127, torch.int8),
        (1 / 3, 131, 0, 255, torch.uint8),
        (3e-5, 0, -32767, 32767, torch.int16),
        (7e-4, 30001, 0, 65535, torch.int32),
    ],
)
def test_the_short_way_gives_the_ops_own_bits(arguments):
    def pair(x):
        return qd.dequantize_per_tensor(qd.quantize_per_tensor(x, *arguments), *arguments)

    ties = torch.arange(-70000, 70000, 0.5) * arguments[0]
    x = torch.cat(
        [ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), torch.tensor([1e38, -torch.inf])]
    )
    rounding = read(pair, x)
    assert rounding.is_plain
    assert torch.equal(rounding.round(x), pair(x))


def test_a_dq_that_disagrees_with_its_q_is_left_to_the_ops():
    def pair(x):
        q = qd.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8)
        return qd.dequantize_per_tensor(q, 0.1, 5, -128, 127, torch.int8)

    assert not read(pair, torch.ones(2)).is_plain


def test_clamping_per_channel_spares_what_the_clean_value_reaches_too():
    arguments = torch.tensor([1.0, 10.0]), torch.tensor([0, 0]), 0, -2, 2, torch.int8
    x = torch.tensor([[5.0, -5.0, 1.0], [5.0, 50.0, 50.0]])
    rounding = read(
        lambda x: qd.dequantize_per_channel(qd.quantize_per_channel(x, *arguments), *arguments), x
    )
    clamped, lenient = rounding.clamp(x, x, torch.tensor([[4.0, 0.0, 9.0], [0.0, 60.0, 0.0]]))
    assert clamped.tolist() == [[2, -2, 1], [5, 20, 20]]
    assert lenient.tolist() == [[4, -2, 1], [5, 50, 20]]
