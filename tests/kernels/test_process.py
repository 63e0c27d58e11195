"""What only a fresh process can show: validation layers, a missing or failing driver, memory growth."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRELUDE = """
import os, torch
from qpasses import kernels
from qpasses.errors import QPassesError

torch.set_num_threads(1)
x = torch.randn(2, 8, 12, 16)

def attempt(call):
    try:
        call()
        print("ran", flush=True)
    except QPassesError as error:
        print(error, flush=True)
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_without_a_driver_the_cpu_still_works(tmp_path):
    script = """
        print(list(kernels.devices()))
        attempt(lambda: kernels.quantize(x, 0.1))
        attempt(lambda: kernels.quantize(x, 0.1, device="vulkan"))
    """
    absent = str(tmp_path / "absent.json")
    devices, cpu, vulkan = run(script, VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent)
    assert (devices, cpu) == ("['cpu']", "ran")
    assert "No Vulkan 1.1 device was found" in vulkan


@pytest.mark.usefixtures("vulkan")
def test_the_validation_layers_report_nothing():
    script = """
        from qpasses.kernels import device, dispatches, vulkan

        def exercise(x):
            for storage in vulkan.STORAGES:
                for dtype in (torch.float32, torch.float16):
                    packed = kernels.quantize(kernels.upload(x.to(dtype), storage, "vulkan:0"), 0.1)
                    kernels.dequantize(packed, 0.1, dtype=dtype, storage=storage).cpu()
            kernels.dequantize(kernels.Packed(packed.data, x.shape, "4W4C"), 0.1, device="vulkan:0")
            kernels.quantize(x, 0.1, 0, "4C", "vulkan:0").data

        exercise(torch.randn(2, 31, 41, 43))
        device._opened[0] = device.open_device(0, share_memory=False)
        device._opened[0].limits = dispatches.Limits(window_bytes=2**16, groups=8, sectors=True)
        exercise(torch.randn(2, 31, 41, 43))
        device._opened.clear()
        print("libVkLayer_khronos_validation" in open("/proc/self/maps").read())
    """
    *reports, layers_were_loaded = run(
        script,
        VK_LOADER_LAYERS_ENABLE="VK_LAYER_KHRONOS_validation",
        VK_LAYER_ENABLES="VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    )
    assert reports == []
    if layers_were_loaded == "False" and os.environ.get("CI") != "true":
        pytest.skip("no validation layers")
    assert layers_were_loaded == "True"


@pytest.mark.usefixtures("vulkan")
def test_failed_allocation_a_lost_device_and_a_fork(tmp_path):
    loader = re.search(r"/\S+/libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0]
    source = HERE / "native" / "faulty_loader.c"
    build = ["cc", "-shared", "-fPIC", f'-DREAL_LOADER="{loader}"', source, "-o", tmp_path / "libvulkan.so.1"]
    subprocess.run(build, check=True)
    script = """
        resident = kernels.upload(x)
        for failing in ("vkAllocateMemory", "vkQueueSubmit", ""):
            os.environ["FAIL"] = failing
            attempt(lambda: kernels.quantize(x, 0.1, device="vulkan"))
        attempt(lambda: kernels.quantize(resident, 0.1))
        if os.fork() == 0:
            attempt(lambda: kernels.quantize(x, 0.1, device="vulkan"))
            os._exit(0)
        os.wait()
    """
    no_memory, lost, reopened, lost_data, forked = run(script, LD_LIBRARY_PATH=str(tmp_path))
    assert "out of memory" in no_memory
    assert "the device was lost" in lost
    assert reopened == "ran"
    assert "the device was lost" in lost_data
    assert "forked" in forked


@pytest.mark.usefixtures("vulkan")
def test_ten_thousand_calls_do_not_grow_memory():
    script = """
        def resident_bytes_after(calls):
            for _ in range(calls // 2):
                for device in ("cpu", "vulkan"):
                    kernels.dequantize(kernels.quantize(x, 0.1, device=device), 0.1)
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        before = resident_bytes_after(500)
        print(resident_bytes_after(10_000) - before)
    """
    assert int(*run(script)) < 10_000 * 16  # less than the smallest allocation a call could leak
