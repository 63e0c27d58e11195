"""Quantization graph passes for torch.export and ExecuTorch."""

import lazy_loader

# Each name is imported at its first use, so that `import qpasses` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
