import os

import pytest
import torch

from qpasses import kernels
from qpasses.kernels import _native


@pytest.fixture(params=_native.isas())
def isa(request):
    """Runs a test on each instruction set that this machine has."""
    _native.use_isa(request.param)
    yield
    _native.use_isa(_native.isas()[0])


@pytest.fixture
def vulkan():
    if "vulkan:0" not in kernels.devices() and os.environ.get("CI") != "true":
        pytest.skip("no Vulkan device")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
