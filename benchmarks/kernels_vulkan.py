"""The shaders on Mesa's lavapipe, beside plain shaders from the same run. Needs glslc."""

import struct
import subprocess
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Figure, main, race
from qpasses import kernels
from qpasses.kernels import vulkan
from qpasses.kernels.device import Device, find_device
from qpasses.kernels.dispatches import WORKGROUP
from qpasses.kernels.layouts import LAYOUTS

SCALE, ZERO_POINT = 0.03, 3
SHAPE = (8, 256, 56, 56)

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


def repeats(device: Device) -> int:
    """Dispatches in one submission: so many that submitting costs little of the time."""
    return 32 if device.limits.sectors else 2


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
                pipeline, floats, windows, others, windows, struct.pack("I", count), groups, repeats(device)
            )

    return dispatch


def our_shader(device: Device, name: str, x: vulkan.DeviceTensor, layout: str) -> Callable[[], None]:
    words = kernels.quantize(x, SCALE, ZERO_POINT, layout).memory
    multiplier = 1 / SCALE if name == "quantize" else SCALE
    arithmetic = (multiplier, ZERO_POINT, -128, 127)
    return lambda: vulkan.run(name, x, words, LAYOUTS[layout], *arithmetic, times=repeats(device))


def dispatch_only(device: Device, x: torch.Tensor) -> Iterator[Figure]:
    for name in ("quantize", "dequantize"):
        runners = {"plain": plain_shader(device, name, x)}
        for storage in ("width-buffer", "channels-texture"):
            source = kernels.upload(x, storage, device.name)
            runners |= {
                f"{storage}, {layout}": our_shader(device, name, source, layout)
                for layout in vulkan.ACTIVATION_LAYOUTS
            }
        times = {case: time / repeats(device) for case, time in race(runners, rounds=8).items()}
        plain = times.pop("plain")
        for case, time in times.items():
            yield Figure(f"{name} {list(SHAPE)}, {case}", "ms", time, "one element per invocation", plain)


def end_to_end(device: Device, x: torch.Tensor) -> Iterator[Figure]:
    packed = kernels.quantize(x, SCALE, ZERO_POINT)
    calls = {
        "quantize": lambda where: kernels.quantize(x, SCALE, ZERO_POINT, device=where).data,
        "dequantize": lambda where: kernels.dequantize(packed, SCALE, ZERO_POINT, device=where),
    }
    for name, call in calls.items():
        ours, cpu = race({where: partial(call, where) for where in (device.name, "cpu")}, rounds=10).values()
        yield Figure(f"{name} {list(SHAPE)}, 4W4C, host to host", "ms", ours, "our CPU kernel", cpu)


def beside_plain_shaders(device: Device) -> list[Figure]:
    x = torch.randn(SHAPE)
    return [*dispatch_only(device, x), *end_to_end(device, x)]


def run() -> list[Figure]:
    lavapipe = [name for name, description in kernels.devices().items() if "llvmpipe" in description]
    if not lavapipe:
        raise SystemExit("This runs on Mesa's lavapipe. On Debian, install mesa-vulkan-drivers.")
    return beside_plain_shaders(find_device(lavapipe[0]))


if __name__ == "__main__":
    main(run)
