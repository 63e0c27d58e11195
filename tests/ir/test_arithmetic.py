"""`same_bits`, judged by running the ops."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qpasses.ir import FAMILIES, Conversion, Encoding
from qpasses.ir.arithmetic import same_bits

FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SHAPE = (4, 256)


@st.composite
def spellings(draw):
    """One encoding as a Q or as a DQ, in every family and parameter dtype that can hold it."""
    dtype = draw(st.sampled_from([torch.int8, torch.uint8, torch.int16, torch.int32]))
    block, grid = draw(st.sampled_from([((), ()), ((1, None), (4, 1)), ((1, 128), (4, 2))]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    scale = (torch.rand(grid, generator=generator, dtype=torch.float64) + 0.1).to(
        draw(FLOATS | st.just(torch.float64))
    )
    limits = max(torch.iinfo(dtype).min, -60_000), min(torch.iinfo(dtype).max, 60_000)  # Q clamps in float16.
    encoding = Encoding(dtype, *limits, scale, draw(st.sampled_from([0, 1, 100])), block, draw(FLOATS))
    verb, found = draw(st.sampled_from(["quantize", "dequantize"])), []
    for family in FAMILIES.values():
        for scale_dtype in {scale.dtype, torch.float32, torch.float64}:
            if spelled := Conversion.spell(getattr(family, verb), encoding, SHAPE, scale_dtype):
                narrow = {
                    k: v.to(torch.int8) if k.startswith("zero") and torch.is_tensor(v) else v
                    for k, v in spelled.arguments.items()
                }
                found += spelled, Conversion(spelled.op, narrow, encoding)
    if verb == "quantize":
        ties = torch.arange(-512, 512).view(SHAPE) % 256 - 127.5
        x = (ties * (scale.repeat_interleave(SHAPE[1] // grid[1], 1) if grid else scale)).to(
            encoding.float_dtype
        )
    else:
        x = torch.randint(*limits, SHAPE, generator=generator).to(dtype)
    return x, found


@settings(max_examples=150, deadline=None, derandomize=True)
@given(spellings())
def test_spellings_said_to_agree_do(drawn):
    x, conversions = drawn
    results = [
        c.op(
            x,
            *(v for k, v in c.arguments.items() if k != "out_dtype"),
            **{k: v for k, v in c.arguments.items() if k == "out_dtype"},
        )
        for c in conversions
    ]
    assert len(conversions) >= 2
    for a, first in zip(conversions, results, strict=True):
        for b, second in zip(conversions, results, strict=True):
            assert not same_bits(a, b) or torch.equal(first, second), (a, b)
