"""Read-only views of a quantized graph: what computes in integers, and which encodings are tied."""

from qpasses.analysis.dataflow import Dataflow, tensors
from qpasses.analysis.regions import Region, regions
from qpasses.analysis.sharing import SharedEncoding, shared_encodings
from qpasses.analysis.source import module_path, source_line

__all__ = [
    "Dataflow",
    "Region",
    "SharedEncoding",
    "module_path",
    "regions",
    "shared_encodings",
    "source_line",
    "tensors",
]
