"""Native kernels that quantize, dequantize and pack tensors in ExecuTorch's Vulkan layouts."""

from qpasses.kernels.api import dequantize, pack, quantize, unpack, upload
from qpasses.kernels.device import devices
from qpasses.kernels.tensors import Packed
from qpasses.kernels.vulkan import DeviceTensor

__all__ = ["DeviceTensor", "Packed", "dequantize", "devices", "pack", "quantize", "unpack", "upload"]
