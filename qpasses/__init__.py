"""Quantization graph passes for torch.export and ExecuTorch."""
