"""The shaders on a GPU: their bytes against the CPU kernel's, and their bandwidth. Needs glslc."""

import statistics
from collections.abc import Iterator

import torch

from benchmarks.harness import Figure, main, race
from benchmarks.kernels_vulkan import SCALE, ZERO_POINT, beside_plain_shaders, our_shader, plain_shader
from qpasses import kernels
from qpasses.kernels import vulkan
from qpasses.kernels.device import Device, find_device

LARGE = {
    "float32": ((16, 256, 128, 128), torch.float32),
    "float16": ((16, 256, 128, 128), torch.float16),
    "float32 of odd sizes": ((13, 250, 141, 147), torch.float32),
}


def bandwidth(device: Device, case: str, x: torch.Tensor) -> Iterator[Figure]:
    """The bytes that a shader moves in a second as a share of a copy's, over the six layouts."""
    copy, bytes_over_copys = plain_shader(device, "copy", x), (x.itemsize + 1) / (2 * x.itemsize)
    for storage in vulkan.STORAGES:
        source, shares = kernels.upload(x, storage), {"quantize": {}, "dequantize": {}}
        for layout in vulkan.ACTIVATION_LAYOUTS:
            on_cpu = kernels.quantize(x, SCALE, ZERO_POINT, layout)
            assert torch.equal(kernels.quantize(source, SCALE, ZERO_POINT, layout).data, on_cpu.data)
            back = kernels.dequantize(on_cpu, SCALE, ZERO_POINT, device.name, dtype=x.dtype, storage=storage)
            assert torch.equal(back.cpu(), kernels.dequantize(on_cpu, SCALE, ZERO_POINT, dtype=x.dtype))
            runners = {name: our_shader(device, name, back, layout) for name in shares}
            times = race(runners | {"copy": copy}, rounds=5)
            for name in shares:
                shares[name][layout] = 100 * bytes_over_copys * times["copy"] / times[name]
        for name, share in shares.items():
            worst = min(share, key=share.get)
            label = f"{name} 64M {case}, {storage}: median bandwidth (worst: {worst}, {share[worst]:.0f}%)"
            yield Figure(label, "%", statistics.median(share.values()))


def run() -> list[Figure]:
    device = find_device("vulkan")
    if not device.limits.sectors:
        print("The best Vulkan device is no GPU, so there is nothing to measure.")
        return []
    figures = beside_plain_shaders(device)
    for case, (shape, dtype) in LARGE.items():
        figures += bandwidth(device, case, torch.randn(shape, dtype=dtype))
    return figures


if __name__ == "__main__":
    main(run)
