import numpy as np
import pytest
import torch

from qpasses import kernels
from qpasses.errors import QPassesError
from qpasses.kernels import Packed, _native, dequantize, pack, quantize, unpack, upload

X = torch.zeros(4, 8)
Q = X.to(torch.int8)
ONES = torch.ones(4)
BYTES = torch.zeros(32, dtype=torch.int8)
PACKED = Packed(BYTES, (4, 8), "4W")


def freed():
    x = torch.zeros(4)
    x.untyped_storage().resize_(0)
    return x


def shrunk():
    x = torch.zeros(4096)
    x.untyped_storage().resize_(16)
    return x


REFUSED = {
    "positive and finite, not 0": lambda: quantize(X, 0),
    "positive and finite, not -0.1": lambda: dequantize(PACKED, -0.1),
    "positive and finite, not inf": lambda: quantize(X, torch.inf),
    "positive and finite, not nan": lambda: quantize(
        X, torch.tensor([1, torch.nan, 1, 1]), granularity="token"
    ),
    "positive and finite, not 0.0": lambda: dequantize(PACKED, torch.arange(4.0), granularity="channel"),
    "scale must be a number or a tensor": lambda: quantize(X, "0.1"),
    "from -128 to 127, not 128": lambda: quantize(X, 0.1, 128),
    "from -128 to 127, not 0.5": lambda: quantize(X, 0.1, 0.5),
    "from -128 to 127, not 1.5": lambda: quantize(
        X, ONES, torch.tensor([0, 1.5, 2, 3]), granularity="channel"
    ),
    "from -128 to 127, not 259": lambda: quantize(
        X, ONES, torch.tensor([0, 259, 0, 0]), granularity="channel"
    ),
    "from -8 to 7, not 8": lambda: quantize(X, 0.1, 8, "q4_linear"),
    "increasing integers from -8 to 7": lambda: quantize(X, 0.1, 0, "q4_linear", quant_max=15),
    "increasing integers from -128 to 127": lambda: quantize(X, 0.1, quant_min=5, quant_max=5),
    "Unknown layout '4w4C'. Did you mean '4W4C'": lambda: quantize(X, 0.1, layout="4w4C"),
    "Unknown layout None": lambda: pack(Q, None),
    "Unknown granularity 'chanel'. Did you mean 'channel'": lambda: quantize(X, ONES, granularity="chanel"),
    "Unknown device 'vulcan'. Did you mean 'vulkan'": lambda: quantize(X, 0.1, device="vulcan"),
    "scale has 4 values, but granularity='tensor'": lambda: quantize(X, ONES),
    "takes a tensor as its scale": lambda: quantize(X, 0.1, granularity="channel"),
    "rank 0 has no channels": lambda: quantize(X[0, 0], ONES, granularity="channel"),
    "axis must be from -2 to 1": lambda: quantize(X, ONES, granularity="channel", axis=2),
    r"scale has shape \[4\], but .* needs \[1, 8\]": lambda: quantize(X, ONES, granularity="channel", axis=1),
    r"scale has shape \[2, 4\], but .* needs \[4, 2\]": lambda: quantize(
        X, torch.ones(2, 4), granularity="group"
    ),
    r"zero_point has shape \[3\]": lambda: quantize(X, ONES, torch.zeros(3), granularity="token"),
    "into equal groups": lambda: quantize(X, torch.ones(4, 3), granularity="group"),
    "K to be a multiple of 4": lambda: pack(Q[:, :6], "q8_linear"),
    "K to be a multiple of 8": lambda: quantize(X[:, :4], 0.1, layout="q4_linear"),
    r"shape \[OC, KH, KW, IC\]": lambda: pack(Q, "q8_conv2d"),
    "from -8 to 7, but q has 8": lambda: pack(Q + 8, "q4_linear"),
    "ranks up to 8, not 9": lambda: quantize(torch.zeros((1,) * 9), 0.1),
    "too large": lambda: quantize(X[0, 0].expand(2**30, 2**30), 0.1),
    "passes 2": lambda: unpack(Packed(BYTES, (2**70, 0), "4W")),
    "32 bytes .* has shape \\[31\\]": lambda: unpack(Packed(BYTES[1:], (4, 8), "4W")),
    "128 bytes .* has shape \\[32\\]": lambda: dequantize(Packed(BYTES, (4, 8), "4C"), 0.1),
    "packed.shape must be a tuple of sizes": lambda: unpack(Packed(BYTES, (-4, -8), "4W")),
    "packed.data must be a tensor": lambda: unpack(Packed(bytes(32), (4, 8), "4W")),
    "packed must be a Packed": lambda: dequantize(BYTES, 0.1),
    "x must be a tensor, not ndarray": lambda: quantize(np.zeros(4), 0.1),
    "x must be torch.float32 or .* not torch.float64": lambda: quantize(X.double(), 0.1),
    "q must be torch.int8": lambda: pack(X),
    "dtype must be": lambda: dequantize(PACKED, 0.1, dtype=torch.int32),
    "x is on device 'meta'": lambda: quantize(X.to("meta"), 0.1),
    "x has no dense memory": lambda: quantize(X.to_sparse(), 0.1),
    "x has no dense memory of": lambda: quantize(freed(), 0.1),
    "x has no dense memory of its own": lambda: quantize(shrunk(), 0.1),
    "Pass device='vulkan'": lambda: dequantize(PACKED, 0.1, storage="width-buffer"),
    "upload copies to a Vulkan device": lambda: upload(X, device="cpu"),
}
REFUSED_BY_VULKAN = {
    "There is no device 'vulkan:99'": lambda: quantize(X, 0.1, device="vulkan:99"),
    "Did you mean 'channels-texture'": lambda: upload(X, "channel-texture"),
    "ranks up to 4": lambda: upload(torch.zeros(1, 1, 1, 1, 1), "width-texture"),
    "texels, and vulkan:. allows": lambda: upload(torch.zeros(70_000), "height-texture"),
    "allocates at most": lambda: quantize(X[0, 0].expand(2**23, 2**23), 0.1, 0, "4W", "vulkan"),
    "not torch.bfloat16": lambda: quantize(X.bfloat16(), 0.1, device="vulkan"),
    "not 'q8_linear'": lambda: quantize(X, 0.1, 0, "q8_linear", "vulkan"),
    "not 'channel'": lambda: quantize(X, ONES, device="vulkan", granularity="channel"),
    "flushes subnormal floats": lambda: dequantize(PACKED, 1e-40, device="vulkan"),
    "positive and finite": lambda: quantize(X, 0.0, device="vulkan"),
    "takes a flat tensor of 32 bytes": lambda: dequantize(
        Packed(BYTES[1:], (4, 8), "4W"), 0.1, device="vulkan"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_is_refused_before_a_kernel_runs(message, monkeypatch):
    for kernel in ("pack", "unpack"):
        monkeypatch.setattr(_native, kernel, lambda *_: pytest.fail("a kernel ran"))
    with pytest.raises(QPassesError, match=message):
        REFUSED[message]()


@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize("message", REFUSED_BY_VULKAN)
def test_is_refused_by_vulkan(message):
    with pytest.raises(QPassesError, match=message):
        REFUSED_BY_VULKAN[message]()


def test_numbers_and_bytes_come_in_many_types():
    x = torch.randn(4, 8)
    expected = quantize(x, 0.5, 3, "4W")
    for scale, zero_point in [
        (np.float32(0.5), np.int8(3)),
        (torch.tensor([0.5]), torch.tensor(3)),
        (0.5, 3.0),
    ]:
        assert torch.equal(quantize(x, scale, zero_point, "4W", torch.device("cpu")).data, expected.data)
    assert torch.equal(
        unpack(kernels.Packed(expected.data.view(torch.uint8), [4, 8], "4W")), unpack(expected)
    )
