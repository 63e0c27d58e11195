"""The shaders on the best Vulkan device, beside two plain shaders from the same run. Needs glslc."""

import struct
import subprocess
from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Figure, main, race
from qpasses import kernels
from qpasses.kernels import vulkan
from qpasses.kernels.device import Device, find_device
from qpasses.kernels.dispatches import WORKGROUP
from qpasses.kernels.layouts import LAYOUTS

SCALE, ZERO_POINT = 0.03, 3
SHAPE, LARGE_SHAPE = (8, 256, 56, 56), (16, 256, 128, 128)
TIMES = 4  # dispatches in one submission, so that submitting costs little of the time

PLAIN = f"""#version 450
#extension GL_EXT_shader_16bit_storage : require
layout(local_size_x = {WORKGROUP}) in;
layout(push_constant) uniform Count {{ uint count; }};
layout(binding = 0) buffer Floats {{ TYPE floats[]; }};
layout(binding = 1) buffer Others {{ OTHER others[]; }};
void main() {{
  uint i = gl_GlobalInvocationID.x;
  if (i < count) BODY;
}}
"""
# These do not permute, and keep each integer in 16 bits because the host enables no 8-bit storage.
BODIES = {
    "copy": ("vec4", "vec4", "others[i] = floats[i]"),
    "quantize": (
        "float",
        "int16_t",
        "others[i] = int16_t(int(clamp(roundEven(floats[i] * 33.3) + 3, -128, 127)))",
    ),
    "dequantize": ("float", "int16_t", "floats[i] = float(int(others[i]) - 3) * 0.03"),
}


def plain_shader(device: Device, name: str, x: torch.Tensor) -> Callable[[], None]:
    macros = [
        f"-D{macro}={text}" for macro, text in zip(("TYPE", "OTHER", "BODY"), BODIES[name], strict=True)
    ]
    command = ["glslc", "-O", "--target-env=vulkan1.1", "-fshader-stage=comp", *macros, "-", "-o", "-"]
    pipeline = device.native.pipeline(subprocess.check_output(command, input=PLAIN.encode()), ())
    floats, others = device.copy_of(x), device.copy_of(x)
    itemsize = 16 if name == "copy" else 4
    most = min(device.limits.window_bytes // 256 * 256, device.limits.groups * WORKGROUP * itemsize)

    def dispatch() -> None:
        for start in range(0, x.nbytes, most):
            size = min(most, x.nbytes - start)
            windows, count = ((start, size),) * 4, size // itemsize
            groups = -(-count // WORKGROUP)
            device.native.run(
                pipeline, floats, windows, others, windows, struct.pack("I", count), groups, TIMES
            )

    return dispatch


def our_shader(name: str, x: vulkan.DeviceTensor, layout: str) -> Callable[[], None]:
    words = kernels.quantize(x, SCALE, ZERO_POINT, layout).memory
    multiplier = 1 / SCALE if name == "quantize" else SCALE
    return lambda: vulkan.run(name, x, words, LAYOUTS[layout], multiplier, ZERO_POINT, -128, 127, times=TIMES)


def dispatch_only(device: Device, x: torch.Tensor) -> Iterator[Figure]:
    for name in ("quantize", "dequantize"):
        runners = {"plain": plain_shader(device, name, x), "copy": plain_shader(device, "copy", x)}
        for storage in ("width-buffer", "channels-texture"):
            source = kernels.upload(x, storage)
            runners |= {
                f"{storage}, {layout}": our_shader(name, source, layout)
                for layout in vulkan.ACTIVATION_LAYOUTS
            }
        times = {case: time / TIMES for case, time in race(runners, rounds=8).items()}
        plain, copy = times.pop("plain"), times.pop("copy")
        for case, time in times.items():
            yield Figure(f"{name} {list(SHAPE)}, {case}", "ms", time, "one element per invocation", plain)
        yield Figure(
            f"{name} {list(SHAPE)}, the slowest above", "ms", max(times.values()), "copying the floats", copy
        )


def end_to_end(x: torch.Tensor) -> Iterator[Figure]:
    packed = kernels.quantize(x, SCALE, ZERO_POINT)
    calls = {
        "quantize": lambda device: kernels.quantize(x, SCALE, ZERO_POINT, device=device).data,
        "dequantize": lambda device: kernels.dequantize(packed, SCALE, ZERO_POINT, device=device),
    }
    for name, call in calls.items():
        times = race(
            {device: lambda call=call, device=device: call(device) for device in ("vulkan", "cpu")}, rounds=10
        )
        yield Figure(
            f"{name} {list(SHAPE)}, 4W4C, host to host", "ms", times["vulkan"], "our CPU kernel", times["cpu"]
        )


def bandwidth(device: Device, x: torch.Tensor) -> Iterator[Figure]:
    """A copy moves 8 bytes an element, and the shaders 5."""
    source = kernels.upload(x)
    for layout in ("4W", "4C", "4W4C"):
        on_cpu = kernels.quantize(x, SCALE, ZERO_POINT, layout)
        assert torch.equal(kernels.quantize(source, SCALE, ZERO_POINT, layout).data, on_cpu.data)
        runners = {name: our_shader(name, source, layout) for name in ("quantize", "dequantize")}
        times = race(runners | {"copy": plain_shader(device, "copy", x)}, rounds=3)
        for name in runners:
            share = 100 * (5 / times[name]) / (8 / times["copy"])
            yield Figure(f"{name} 64M elements, {layout}: share of a copy's bandwidth", "%", share)


def run() -> list[Figure]:
    device, x = find_device("vulkan"), torch.randn(SHAPE)
    figures = [*dispatch_only(device, x), *end_to_end(x), *bandwidth(device, torch.randn(LARGE_SHAPE))]
    name = kernels.devices()[device.name].split(" (")[0]
    return [Figure(f"{name}: {f.case}", f.unit, f.ours, f.peer, f.theirs) for f in figures]


if __name__ == "__main__":
    main(run)
