"""Quantization graph passes for torch.export and ExecuTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qpasses.calibration.quantize import quantize as quantize
    from qpasses.errors import QPassesError as QPassesError

_HOMES = {
    "QPassesError": "errors",
    "Encoding": "ir",
    "Table": "tables",
    "load_table": "tables",
    "AnnotateQuantAttrs": "passes.annotate_quant_attrs",
    "DecomposeGroupNorm": "passes.decompose_norms",
    "DecomposeNorms": "passes.decompose_norms",
    "FoldQDQ": "passes.fold_qdq",
    "InsertIOQDQ": "passes.insert_io_qdq",
    "LegalizeQDQ": "passes.legalize_qdq",
    "NormQuantizer": "calibration.norms",
    "Pipeline": "passes.pipeline",
    "QuantizeIO": "passes.quantize_io",
    "UnfoldQDQ": "passes.unfold_qdq",
    "io_encodings": "analysis.io",
    "qnn_passes": "passes.qnn_passes",
    "quantize": "calibration.quantize",
    "benchmark": "diagnostics.benchmark",
    "check": "diagnostics.check",
    "compare": "diagnostics.compare",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Imports a public name at its first use, so that `import qpasses` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'qpasses' has no attribute {name!r}")
    return getattr(import_module(f"qpasses.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
