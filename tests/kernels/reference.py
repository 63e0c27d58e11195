"""What the kernels must equal: torch's own ops, and each layout spelled out as a pad and a permute."""

import json
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed
from torch.nn.functional import pad

qd = torch.ops.quantized_decomposed

ACTIVATIONS = ["4W", "4C", "4H", "4C1W", "4W4C", "4H4W"]
WEIGHTS = ["q8_linear", "q4_linear", "q8_conv2d"]

# The tile of B, C, H and W, and the order of the bytes. A lower-case letter runs within a tile.
SPELLINGS = {
    "plain": ((1, 1, 1, 1), "BCHW"),
    "4W": ((1, 1, 1, 4), "BCHWw"),
    "4C": ((1, 4, 1, 1), "BHWCc"),
    "4H": ((1, 1, 4, 1), "BCWHh"),
    "4C1W": ((1, 4, 1, 1), "BHCWc"),
    "4W4C": ((1, 4, 1, 4), "BHWCwc"),
    "4H4W": ((1, 1, 4, 4), "BCHWhw"),
    "q8_linear": ((1, 1, 4, 4), "BCWHhw"),
    "q4_linear": ((1, 1, 8, 4), "BCHWhw"),
    "q8_conv2d": ((4, 1, 1, 4), "CWBHbw"),
}


def pack(q, layout, padding=0):
    tiles, order = SPELLINGS[layout]
    q = q[(None,) * max(0, 4 - q.dim())].flatten(0, -4)
    gaps = [gap for size, tile in zip(q.shape, tiles, strict=True) for gap in (-size % tile, 0)]
    if any(gaps):
        q = pad(q, gaps[::-1], value=padding)
    q = q.reshape([n for size, tile in zip(q.shape, tiles, strict=True) for n in (size // tile, tile)])
    order = "".join(letter for letter in "bchw" if letter not in order) + order
    q = q.permute(["BbCcHhWw".index(letter) for letter in order])
    if layout == "q4_linear":
        q = (q[..., :4, :] + 8) | (q[..., 4:, :] + 8) << 4
    return q.contiguous().view(-1)


def quantize(x, scale, zero_point, granularity="tensor", axis=0, quant_min=-128, quant_max=127):
    limits = (quant_min, quant_max, torch.int8)
    x = x.masked_fill(x.isnan(), 0)  # torch leaves NaN undefined
    if granularity == "tensor":
        return qd.quantize_per_tensor(x, scale, zero_point, *limits)
    if granularity == "channel":
        return qd.quantize_per_channel(x, scale, zero_point, axis, *limits)
    if granularity == "token":
        return qd.quantize_per_token(x, scale, zero_point, *limits)
    size = x.shape[-1] // scale.shape[-1]
    return qd.quantize_per_channel_group(x.flatten(0, -2), scale, zero_point, *limits, size).view(x.shape)


def dequantize(q, scale, zero_point, granularity="tensor", axis=0, dtype=torch.float32):
    limits = (-128, 127, torch.int8)
    if granularity == "tensor":
        return qd.dequantize_per_tensor(q, scale, zero_point, *limits, out_dtype=dtype)
    if granularity == "channel":
        return qd.dequantize_per_channel(q, scale, zero_point, axis, *limits, out_dtype=dtype)
    if granularity == "token":
        return qd.dequantize_per_token(q, scale, zero_point, *limits, dtype)
    size = q.shape[-1] // scale.shape[-1]
    return qd.dequantize_per_channel_group(q.flatten(0, -2), scale, zero_point, *limits, size, dtype).view(
        q.shape
    )


def hard_floats(shape, scale, dtype=torch.float32):
    """Mostly ties and their neighbours at this scale, with the special values strewn among them."""
    steps = (
        torch.randint(-280, 280, shape) / 2 // torch.randint(1, 3, shape) ** 4 + torch.randint(2, shape) / 2
    )
    x = (steps.double() * scale).to(dtype)
    nudged = torch.nextafter(x, torch.randn(shape).to(dtype) * torch.inf)
    x = torch.where(torch.rand(shape) < 0.5, x, nudged)
    info = torch.finfo(dtype)
    special = [
        torch.inf,
        -torch.inf,
        torch.nan,
        -torch.nan,
        -0.0,
        info.max,
        info.min,
        info.tiny / 4,
        3e9,
        -3e9,
    ]
    special = torch.tensor(special).to(dtype)[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.05, special, x)


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[ours.itemsize]
    wrong = ours.view(bits) != theirs.view(bits)
    assert not wrong.any(), (
        f"{ours[wrong][:5]} should be {theirs[wrong][:5]}, at {wrong.nonzero()[:5].tolist()}"
    )


def vectors(name):
    """Each case that ExecuTorch's runtime wrote, with `input` and `packed` as tensors."""
    for case in json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text()):
        packed = torch.frombuffer(bytearray.fromhex(case["packed_hex"]), dtype=torch.int8)
        yield case | {"input": torch.tensor(case["input"]).view(case["shape"]), "packed": packed}
