"""Seeded random kernel calls, with torch's answers."""

import random
from dataclasses import dataclass

import torch

from qpasses import kernels
from tests.kernels import reference
from tests.kernels.reference import assert_same_bits

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
GRANULARITIES = ["tensor", "channel", "token", "group"]


def restride(x, rng):
    """The same values, in memory that may be permuted, offset and gappy."""
    if rng.random() < 0.4 or x.dim() == 0:
        return x
    order = rng.sample(range(x.dim()), x.dim())
    steps = [rng.choice([1, 1, 1, 1, 2]) for _ in order]
    starts = [rng.choice([0, 0, 0, 1]) for _ in order]
    memory = x.new_zeros([starts[d] + x.shape[d] * steps[d] for d in order])
    view = memory.permute([order.index(d) for d in range(x.dim())])
    return view[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))].copy_(x)


def random_shape(rng, layout, elements, least_rank=0):
    rank = {"q8_linear": 2, "q4_linear": 2, "q8_conv2d": 4}.get(layout)
    shape = []
    for _ in range(rank or max(least_rank, rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5, 8]))):
        size = rng.choice(
            [rng.randint(1, 5), rng.randint(1, 40), 4 * rng.randint(1, 16), rng.randint(1, elements)]
        )
        shape.append(min(size, elements))
        elements //= shape[-1]
    rng.shuffle(shape)
    if layout.endswith("linear"):
        shape[-1] += -shape[-1] % (8 if layout == "q4_linear" else 4)
    return shape


@dataclass
class Case:
    x: torch.Tensor
    scale: object
    zero_point: object
    layout: str
    blocks: dict
    limits: dict
    out_dtype: torch.dtype

    def check(self):
        x, affine = self.x, (self.scale, self.zero_point)
        q = reference.quantize(x, *affine, **self.blocks, **self.limits)
        padding = self.zero_point if not self.blocks and self.layout not in reference.WEIGHTS else 0

        packed = kernels.quantize(x, *affine, self.layout, **self.blocks, **self.limits)
        assert (packed.shape, packed.layout) == (x.shape, self.layout)
        assert_same_bits(packed.data, reference.pack(q, self.layout, padding))
        assert_same_bits(kernels.unpack(packed), q)
        assert_same_bits(
            kernels.dequantize(packed, *affine, **self.blocks, dtype=self.out_dtype),
            reference.dequantize(q, *affine, **self.blocks, dtype=self.out_dtype),
        )
        strided = torch.empty_strided(x.shape, x.stride(), dtype=torch.int8).copy_(q)
        assert_same_bits(kernels.pack(strided, self.layout).data, reference.pack(q, self.layout))


def random_case(seed, layout, granularity, elements=3000):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = random_shape(rng, layout, elements, least_rank={"tensor": 0, "group": 2}.get(granularity, 1))
    dtype = rng.choice(FLOATS)
    low, high = rng.choice(
        [(-8, 7), (-7, 7)] if layout == "q4_linear" else [(-128, 127)] * 3 + [(-127, 127), (-8, 7)]
    )
    size = rng.choice([1.0, 0.1, 3e-4, 400.0])
    if granularity == "tensor":
        scale, zero_point, blocks = size * rng.choice([1, rng.uniform(1, 2)]), rng.randint(low, high), {}
        spread = scale
    else:
        axis = rng.randrange(len(shape))
        if granularity == "group":
            shape[-1] += shape[-1] == 1
            group = rng.choice([n for n in range(2, shape[-1] + 1) if shape[-1] % n == 0])
            counts = [*shape[:-1], shape[-1] // group]
        else:
            group = 1
            counts = (
                [*shape[:-1], 1] if granularity == "token" else [shape[axis]] + [1] * (len(shape) - axis - 1)
            )
        scale = size * (1 + torch.rand(counts, dtype=torch.float64) * torch.randint(2, counts))
        scale = scale.to(rng.choice([dtype, torch.float64, *FLOATS]))
        spread = scale.double().repeat_interleave(group, -1)
        zero_point = torch.randint(low, high + 1, counts)
        zero_point = zero_point.to(
            rng.choice([torch.int64, torch.int32, scale.dtype, torch.float32, torch.float64])
        )
        if granularity == "channel":
            scale, zero_point = scale.view(-1), zero_point.view(-1)
        blocks = {"granularity": granularity, "axis": axis}
    x = restride(reference.hard_floats(shape, spread, dtype), rng)
    return Case(
        x, scale, zero_point, layout, blocks, {"quant_min": low, "quant_max": high}, rng.choice(FLOATS)
    )
