"""Native kernels that quantize, dequantize and pack tensors in ExecuTorch's Vulkan layouts."""

from qpasses.kernels.api import dequantize, pack, quantize, unpack
from qpasses.kernels.tensors import Packed

__all__ = ["Packed", "dequantize", "pack", "quantize", "unpack"]
