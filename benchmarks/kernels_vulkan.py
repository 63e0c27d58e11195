"""The shaders on the best Vulkan device, beside two plain shaders from the same run. Needs glslc."""

import statistics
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
SHAPE = (8, 256, 56, 56)
LARGE = {
    "float32": ((16, 256, 128, 128), torch.float32),
    "float16": ((16, 256, 128, 128), torch.float16),
    "float32 of odd sizes": ((13, 250, 141, 147), torch.float32),
}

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
            source = kernels.upload(x, storage)
            runners |= {
                f"{storage}, {layout}": our_shader(device, name, source, layout)
                for layout in vulkan.ACTIVATION_LAYOUTS
            }
        times = {case: time / repeats(device) for case, time in race(runners, rounds=8).items()}
        plain = times.pop("plain")
        for case, time in times.items():
            yield Figure(f"{name} {list(SHAPE)}, {case}", "ms", time, "one element per invocation", plain)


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


def bandwidth(device: Device, case: str, x: torch.Tensor) -> Iterator[Figure]:
    """The bytes that a shader moves in a second as a share of a copy's, over the six layouts."""
    copy, bytes_over_copys = plain_shader(device, "copy", x), (x.itemsize + 1) / (2 * x.itemsize)
    for storage in vulkan.STORAGES if device.limits.sectors else ["width-buffer"]:
        source, shares = kernels.upload(x, storage), {"quantize": {}, "dequantize": {}}
        for layout in vulkan.ACTIVATION_LAYOUTS:
            on_cpu = kernels.quantize(x, SCALE, ZERO_POINT, layout)
            assert torch.equal(kernels.quantize(source, SCALE, ZERO_POINT, layout).data, on_cpu.data)
            back = kernels.dequantize(on_cpu, SCALE, ZERO_POINT, device.name, dtype=x.dtype, storage=storage)
            assert torch.equal(back.cpu(), kernels.dequantize(on_cpu, SCALE, ZERO_POINT, dtype=x.dtype))
            runners = {name: our_shader(device, name, back, layout) for name in shares}
            times = race(runners | {"copy": copy}, rounds=5 if device.limits.sectors else 2)
            for name in shares:
                shares[name][layout] = 100 * bytes_over_copys * times["copy"] / times[name]
        for name, share in shares.items():
            worst = min(share, key=share.get)
            label = f"{name} 64M {case}, {storage}: median bandwidth (worst: {worst}, {share[worst]:.0f}%)"
            yield Figure(label, "%", statistics.median(share.values()))


def run() -> list[Figure]:
    device, x = find_device("vulkan"), torch.randn(SHAPE)
    figures = [*dispatch_only(device, x), *end_to_end(x)]
    for case, (shape, dtype) in LARGE.items():
        figures += bandwidth(device, case, torch.randn(shape, dtype=dtype))
    return figures


if __name__ == "__main__":
    main(run)
