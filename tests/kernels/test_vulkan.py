import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qpasses import kernels
from qpasses.kernels import device
from qpasses.kernels.dispatches import Limits
from qpasses.kernels.vulkan import STORAGES
from tests.kernels import reference
from tests.kernels.reference import ACTIVATIONS, assert_same_bits

pytestmark = pytest.mark.usefixtures("vulkan")


def check(x, layout, storage=None, scale=0.1, zero_point=-3):
    """Both shaders and both CPU kernels against torch."""
    q = reference.quantize(x, scale, zero_point)
    source = kernels.upload(x, storage) if storage else x
    for name, floats, kept in (("cpu", x, None), ("vulkan", source, storage)):
        packed = kernels.quantize(floats, scale, zero_point, layout, name)
        back = kernels.dequantize(packed, scale, zero_point, dtype=x.dtype, storage=kept)
        assert_same_bits(packed.data, reference.pack(q, layout, zero_point))
        assert_same_bits(back.cpu(), reference.dequantize(q, scale, zero_point, dtype=x.dtype))


@pytest.fixture
def small_gpu(monkeypatch):
    """The device, with no shared memory like a discrete GPU, and with limits that small tensors pass."""
    index = int(device.find_device("vulkan").name.removeprefix("vulkan:"))
    small = device.open_device(index, share_memory=False)
    small.limits = Limits(window_bytes=2048, groups=1, sectors=True)
    monkeypatch.setitem(device._opened, index, small)


def test_activations_are_executorchs_bytes():
    for case in reference.vectors("activations"):
        arguments = (case["scale"], case["zero_point"], case["layout"], "vulkan")
        assert_same_bits(kernels.quantize(case["input"].float(), *arguments).data, case["packed"])


@pytest.mark.parametrize("sectors", [False, True], ids=["in streams", "in bricks"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("layout", ACTIVATIONS)
def test_every_layout_storage_and_tail(layout, storage, sectors, monkeypatch):
    opened = device.find_device("vulkan")
    monkeypatch.setattr(opened, "limits", opened.limits._replace(sectors=sectors))
    half = (ACTIVATIONS.index(layout) + list(STORAGES).index(storage)) % 2
    whole, ragged = (torch.float32, torch.float16) if half else (torch.float16, torch.float32)
    check(reference.hard_floats((2, 8, 8, 16), 0.1, whole), layout, storage)
    for shape in [(2, 5, 6, 7), (3, 6, 7, 9), (2, 7, 5, 10)]:
        check(reference.hard_floats(shape, 0.1, ragged), layout, storage)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    shape=st.lists(st.integers(0, 9), max_size=5),
    layout=st.sampled_from(ACTIVATIONS),
    storage=st.sampled_from([None, *STORAGES]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    scale=st.floats(1e-8, 1e4),
    zero_point=st.integers(-128, 127),
)
def test_both_devices_equal_torch(shape, layout, storage, dtype, scale, zero_point):
    shape = shape[:4] if storage and "texture" in storage else shape
    check(reference.hard_floats(shape, scale, dtype), layout, storage, scale, zero_point)


@pytest.mark.parametrize("storage", ["width-buffer", "width-texture"])
@pytest.mark.parametrize("scale", [3e-9, 2.0**-25, 1e-6, 516.0])
def test_float16_underflows_and_overflows_as_torch_does(storage, scale):
    q = torch.arange(-128, 128, dtype=torch.int8).view(4, 64)
    ours = kernels.dequantize(
        kernels.pack(q, "4H4W"), scale, 1, "vulkan", dtype=torch.float16, storage=storage
    )
    assert_same_bits(ours.cpu(), reference.dequantize(q, scale, 1, dtype=torch.float16))


def test_host_tensors_large_enough_to_be_borrowed():
    memory = reference.hard_floats((2 * 32 * 40 * 40 + 4,), 0.1)
    for start in (0, 1, 4):
        x = memory[start:][: 2 * 32 * 40 * 40].view(2, 32, 40, 40)
        check(x, "4W4C")
    check(x.contiguous(memory_format=torch.channels_last), "4W4C")
    check(x[:, ::2], "4W4C")
    packed = kernels.quantize(x, 0.1, 0)
    assert_same_bits(kernels.dequantize(packed, 0.1, device="vulkan"), kernels.dequantize(packed, 0.1))


def test_a_narrower_range():
    x, limits = reference.hard_floats((2, 8, 12, 16), 0.1), {"quant_min": -8, "quant_max": 7}
    packed = kernels.quantize(x, 0.1, 2, "4W", "vulkan", **limits)
    assert_same_bits(kernels.unpack(packed), reference.quantize(x, 0.1, 2, **limits))


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize("storage", [None, "channels-buffer", "height-texture"])
def test_work_is_split_to_fit_the_limits(storage):
    for layout in ("4C", "4W4C", "4H4W"):
        check(reference.hard_floats((2, 31, 6, 29), 0.1), layout, storage)


def test_rows_further_apart_than_a_descriptor_reaches():
    limit = device.find_device("vulkan").native.max_window
    x = torch.zeros(1, 4, 1, min(limit, 2**27) // 12 + 4)
    x[..., :9], x[..., -9:] = torch.randn(4, 1, 9), torch.randn(4, 1, 9)
    assert torch.equal(
        kernels.quantize(x, 0.1, 0, "4C", "vulkan").data, kernels.quantize(x, 0.1, 0, "4C").data
    )


def test_a_round_trip_uploads_once_and_downloads_once(monkeypatch):
    x = torch.randn(2, 8, 12, 16)
    source = kernels.upload(x, "channels-texture")
    with monkeypatch.context() as patch:
        for transfer in ("view_of", "fetch", "fill"):
            patch.setattr(device.Device, transfer, lambda *_: pytest.fail("data left the device"))
        packed = kernels.quantize(source, 0.1, 3)
        back = kernels.dequantize(packed, 0.1, 3, storage="width-buffer")
    assert source.device == packed.device == back.device != "cpu"
    assert_same_bits(back.cpu(), kernels.dequantize(kernels.quantize(source, 0.1, 3, device="cpu"), 0.1, 3))


def test_packed_bytes_behave_as_on_the_cpu():
    def made():
        return kernels.quantize(torch.ones(4, 4), 0.5, 0, "4W", "vulkan")

    for twin in (pickle.loads(pickle.dumps(made())), copy.deepcopy(made()), dataclasses.replace(made())):
        assert kernels.dequantize(twin, 0.5).eq(1).all()
    edited = made()
    edited.data[0] = 6
    assert kernels.dequantize(edited, 0.5)[0].tolist() == [3, 1, 1, 1]


def test_calls_from_several_threads():
    inputs = [torch.randn(2, 8, 12, 16 * (1 + i % 8)) for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x: check(x, "4W4C", "channels-texture"), inputs))
