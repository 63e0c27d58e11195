"""Dequantizing, packing and unpacking on one CPU thread, beside the faster of eager and compiled torch."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Figure, main
from benchmarks.kernels import SCALE, ZERO_POINT, against_fastest, compiled, one_thread, race_on
from qpasses import kernels
from tests.kernels import reference

CASES = [
    *(((8, 256, 56, 56), layout) for layout in reference.ACTIVATIONS),
    *(((3, 131, 57, 55), layout) for layout in ("4W", "4C", "4W4C")),
    ((4096, 4096), "q8_linear"),
    ((4096, 4096), "q4_linear"),
    ((512, 3, 3, 512), "q8_conv2d"),
]


def torch_unpack(data: torch.Tensor, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    """A view wherever the layout allows one, so that the caller pays for one pass."""
    tiles, order = reference.SPELLINGS[layout]
    sizes = (1,) * (4 - len(shape)) + shape
    counts = [-(-size // tile) for size, tile in zip(sizes, tiles, strict=True)]
    extents = dict(zip("BCHWbchw", (*counts, *tiles), strict=True))
    order = "".join(letter for letter in "bchw" if letter not in order) + order
    if layout == "q4_linear":
        data = torch.cat([data.view(-1, 16) & 15, data.view(-1, 16) >> 4 & 15], 1) - 8
    q = data.view([extents[letter] for letter in order]).permute(
        [order.index(letter) for letter in "BbCcHhWw"]
    )
    q = q.reshape([count * tile for count, tile in zip(counts, tiles, strict=True)])
    return q[tuple(slice(size) for size in sizes)].view(shape)


def contest(case: str, x: torch.Tensor, ours: Callable, theirs: Callable) -> Figure:
    assert torch.equal(ours(x), theirs(x))
    runners = {"ours": ours, "eager torch": theirs, "torch.compile": compiled(theirs, x)}
    return against_fastest(case, race_on(x, runners, rounds=10))


def figures(shape: tuple[int, ...], layout: str) -> Iterator[Figure]:
    q = torch.randint(-8, 8, shape, dtype=torch.int8)
    packed, case = kernels.pack(q, layout), f"{list(shape)}, {layout}"
    yield contest(
        f"dequantize {case}",
        packed.data,
        lambda _: kernels.dequantize(packed, SCALE, ZERO_POINT),
        lambda data: torch_unpack(data, shape, layout).contiguous().float().sub_(ZERO_POINT).mul_(SCALE),
    )
    if layout == "4W" and shape[-1] % 4 == 0:
        return  # these bytes are the tensor itself, so torch packs them with a view
    yield contest(
        f"pack {case}", q, lambda q: kernels.pack(q, layout).data, lambda q: reference.pack(q, layout)
    )
    yield contest(
        f"unpack {case}",
        packed.data,
        lambda _: kernels.unpack(packed),
        lambda data: torch_unpack(data, shape, layout).contiguous(),
    )


@one_thread()
def run() -> list[Figure]:
    return [figure for case in CASES for figure in figures(*case)]


if __name__ == "__main__":
    main(run)
