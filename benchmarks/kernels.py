"""Quantizing on one CPU thread, through the Python call, beside torch's fastest ways to the same bytes."""

import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from benchmarks.harness import Figure, main, race
from qpasses import kernels
from qpasses.kernels import _native
from tests.kernels import reference

SCALE, ZERO_POINT = 0.03, 3
SHAPES = [(1, 64, 96, 96), (3, 131, 57, 55), (8, 256, 56, 56), (2, 77, 251, 259)]


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor")
        yield
    torch.set_num_threads(threads)


def compiled(function: Callable, *example: torch.Tensor) -> Callable:
    torch.compiler.reset()
    function = torch.compile(function, dynamic=False, fullgraph=True)
    function(*example)
    return function


def race_on(x: torch.Tensor, runners: dict[str, Callable], rounds: int = 20) -> dict[str, float]:
    """Each runner starts with as much of `x` in the cache as fits, whatever ran before it."""

    def warm() -> tuple:
        x.max()
        return ()

    return race({name: lambda runner=runner: runner(x) for name, runner in runners.items()}, rounds, warm)


def against_fastest(case: str, times: dict[str, float]) -> Figure:
    peer = min((name for name in times if name != "ours"), key=times.get)
    return Figure(case, "ms", times["ours"], peer, times[peer])


def unpadded(x: torch.Tensor) -> torch.Tensor:
    return torch.quantize_per_tensor(x, SCALE, ZERO_POINT, torch.qint8)


def activations(x: torch.Tensor, layout: str) -> Iterator[Figure]:
    def fused(x):
        q = (torch.round(x * (1 / SCALE)) + ZERO_POINT).clamp(-128, 127).to(torch.int8)
        return reference.pack(q, layout, ZERO_POINT)

    def ours(x):
        return kernels.quantize(x, SCALE, ZERO_POINT, layout).data

    peers = {"torch.quantize_per_tensor, unpadded": unpadded}
    if layout != "4W":
        peers = {
            "torch.compile": compiled(fused, x),
            "eager quantize and permute": lambda x: reference.pack(
                unpadded(x).int_repr(), layout, ZERO_POINT
            ),
        }
    assert torch.equal(ours(x), fused(x))
    times = race_on(x, {"read": torch.sum, "ours": ours, **peers})
    case, read = f"quantize {list(x.shape)} to {layout}", times.pop("read")
    yield against_fastest(case, times)
    if (
        layout in ("4C", "4W4C")
        and min(times, key=lambda name: (name == "ours", times[name])) != "torch.compile"
    ):
        yield Figure(case, "ms", times["ours"], "torch.compile", times["torch.compile"])
    yield Figure(case, "ms", times["ours"], "only reading the input", read)


def narrower_vectors(x: torch.Tensor) -> Iterator[Figure]:
    best = _native.isas()[0]

    def on(isa):
        def call(x):
            _native.use_isa(isa)
            kernels.quantize(x, SCALE, ZERO_POINT, "4W4C")

        return call

    times = race_on(x, {isa: on(isa) for isa in _native.isas()})
    _native.use_isa(best)
    for isa in _native.isas()[1:]:
        yield Figure(
            f"quantize {list(x.shape)} to 4W4C, held to {isa}", "ms", times[isa], f"ours, {best}", times[best]
        )


def int4_weight(dtype: torch.dtype, group: int) -> Figure:
    weight = torch.randn(4096, 4096).to(dtype)
    scale = weight.view(4096, -1, group).abs().amax(-1) / 7
    zero_point = torch.zeros_like(scale, dtype=torch.int64)

    def ours(weight):
        return kernels.quantize(weight, scale, zero_point, "q4_linear", granularity="group").data

    def theirs(weight):
        q = reference.qd.quantize_per_channel_group(weight, scale, zero_point, -8, 7, torch.int8, group)
        return reference.pack(q, "q4_linear")

    assert torch.equal(ours(weight), theirs(weight))
    times = race_on(weight, {"ours": ours, "torch's ops": theirs}, rounds=5)
    return against_fastest(f"quantize a {dtype} [4096, 4096] weight to q4_linear, groups of {group}", times)


def tiny() -> Iterator[Figure]:
    x = torch.randn(1, 4, 4, 4)
    packed = kernels.quantize(x, SCALE, ZERO_POINT)
    q, limits = kernels.unpack(packed), (-128, 127, torch.int8)
    scales, zero_points = torch.rand(4) + 1, torch.zeros(4, dtype=torch.int64)
    calls = {
        "quantize": (
            lambda: kernels.quantize(x, SCALE, ZERO_POINT),
            lambda: reference.qd.quantize_per_tensor(x, SCALE, ZERO_POINT, *limits),
        ),
        "dequantize": (
            lambda: kernels.dequantize(packed, SCALE, ZERO_POINT),
            lambda: reference.qd.dequantize_per_tensor(q, SCALE, ZERO_POINT, *limits),
        ),
        "quantize per channel": (
            lambda: kernels.quantize(x, scales, zero_points, granularity="channel", axis=1),
            lambda: reference.qd.quantize_per_channel(x, scales, zero_points, 1, *limits),
        ),
    }
    for name, pair in calls.items():
        ours, theirs = race(
            {i: lambda call=call: timeit.timeit(call, number=1000) for i, call in enumerate(pair)}
        ).values()
        yield Figure(f"{name} 64 elements", "µs", ours, "torch's op, unpacked", theirs)


@one_thread()
def run() -> list[Figure]:
    figures = []
    for shape in SHAPES:
        x = torch.randn(shape)
        for layout in reference.ACTIVATIONS:
            figures += activations(x, layout)
    figures += narrower_vectors(torch.randn(8, 256, 56, 56))
    figures += [
        int4_weight(torch.float32, 32),
        int4_weight(torch.float32, 128),
        int4_weight(torch.bfloat16, 32),
    ]
    return [*figures, *tiny()]


if __name__ == "__main__":
    main(run)
