import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qpasses import kernels
from tests.kernels import reference
from tests.kernels.cases import FLOATS, GRANULARITIES, random_case
from tests.kernels.reference import ACTIVATIONS, SPELLINGS, assert_same_bits

pytestmark = pytest.mark.usefixtures("isa")


def test_activations_are_executorchs_bytes():
    for case in reference.vectors("activations"):
        packed = kernels.quantize(case["input"].float(), case["scale"], case["zero_point"], case["layout"])
        assert_same_bits(packed.data, case["packed"])


def test_weights_are_executorchs_bytes():
    for case in reference.vectors("weights"):
        q = (case["input"] - 8 * (case["kind"] == "q4_linear")).to(torch.int8)
        assert_same_bits(kernels.pack(q, case["kind"]).data, case["packed"])
        assert_same_bits(kernels.quantize((q - 1.0) / 4, 0.25, 1, case["kind"]).data, case["packed"])
        assert_same_bits(kernels.unpack(kernels.Packed(case["packed"], q.shape, case["kind"])), q)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_call_equals_torch(granularity):
    for seed, layout in enumerate([*SPELLINGS] * 12):
        random_case(seed, layout, granularity).check()


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_tensors_of_many_boxes_equal_torch(granularity):
    for seed, layout in enumerate(SPELLINGS):
        random_case(1000 + seed, layout, granularity, elements=150_000).check()


@pytest.mark.parametrize("layout", ["plain", *ACTIVATIONS, "q8_conv2d"])
def test_every_tail_from_every_memory_order(layout):
    for sizes in itertools.product([1, 2, 5, 8, 21], repeat=3):
        q = torch.randint(-128, 128, (2, *sizes), dtype=torch.int8)
        expected = reference.pack(q, layout)
        assert_same_bits(kernels.unpack(kernels.Packed(expected, q.shape, layout)), q)
        for order in [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)]:
            stored = torch.empty_permuted(q.shape, order, dtype=torch.int8).copy_(q)
            assert torch.equal(kernels.pack(stored, layout).data, expected), (sizes, order)


def test_every_row_length():
    for length in range(1, 135):
        x = torch.randn(9, length)
        q = reference.quantize(x, 0.02, -5)
        packed = kernels.quantize(x, 0.02, -5, "4W")
        assert_same_bits(packed.data, reference.pack(q, "4W", -5))
        assert_same_bits(kernels.dequantize(packed, 0.02, -5), reference.dequantize(q, 0.02, -5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for scale in (2e-7, 0.03, 500.0):
        assert_same_bits(kernels.quantize(x, scale, 3, "plain").data, reference.quantize(x, scale, 3))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantize_underflows_and_overflows_as_torch_does(dtype):
    q = torch.arange(-128, 128, dtype=torch.int8)
    for scale in (1e-44, 3e-9, 2.0**-25, 1e-6, 257.95, 516.0, 1e37):
        ours = kernels.dequantize(kernels.pack(q, "plain"), scale, 1, dtype=dtype)
        assert_same_bits(ours, reference.dequantize(q, scale, 1, dtype=dtype))


def test_nan_gives_the_zero_point_and_infinities_saturate():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38])
    assert kernels.quantize(x, 0.1, 7, "plain").data.tolist() == [7, 127, -128, 127, -128]


def test_families_differ_on_ties():
    x, one = torch.tensor([[0.5, 1.5, 2.5]]), torch.ones(1)
    found = [kernels.quantize(x, one, 1, "plain", granularity=name).data.tolist() for name in GRANULARITIES]
    assert found == [[1, 3, 3], [1, 3, 3], [2, 2, 4], [2, 2, 4]]


def test_an_int8_zero_point_does_not_wrap():
    packed = kernels.pack(torch.tensor([[127]], dtype=torch.int8), "plain")
    zero_point = torch.tensor([-3], dtype=torch.int8)
    assert kernels.dequantize(packed, torch.ones(1), zero_point, granularity="channel").item() == 130


@pytest.mark.parametrize("layout", ACTIVATIONS)
def test_views_give_the_values_of_their_copies(layout):
    x = torch.randn(2, 6, 5, 40)
    views = [
        torch.randn(1, 2, 1, 2).contiguous(memory_format=torch.channels_last),
        x[:, :1].expand(2, 6, 5, 40),
        x[..., :1].expand(2, 6, 5, 40),
        torch.tensor(1.0).expand(3, 4, 5),
        x.unfold(3, 19, 3),
        torch.complex(x, x).conj().imag,
        torch.nn.Parameter(x),
    ]
    for view in views:
        expected = reference.pack(reference.quantize(view.detach().clone(), 0.02, 3), layout, 3)
        assert_same_bits(kernels.quantize(view, 0.02, 3, layout).data, expected)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0, 4, 5), (0, 1, 2, 3, 4)])
def test_empty_tensors(shape):
    packed = kernels.quantize(torch.empty(shape), 0.1, 0, "4W4C")
    assert packed.data.shape == (0,)
    assert kernels.dequantize(packed, 0.1, 0).shape == kernels.unpack(packed).shape == shape
    scale = torch.ones(*shape[:-1], 1)
    assert kernels.quantize(torch.empty(shape), scale, granularity="token").data.shape == (0,)


def test_large_tensors_on_several_threads_and_from_several_callers():
    torch.set_num_threads(3)
    x = torch.randn(2, 128, 128, 130)  # enough to be written past the caches
    q = reference.quantize(x, 0.03, 2)

    def check(layout):
        packed = kernels.quantize(x, 0.03, 2, layout)
        assert torch.equal(packed.data, reference.pack(q, layout, 2))
        assert torch.equal(kernels.unpack(packed), q)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, ["4W", "4C", "4W4C"]))
