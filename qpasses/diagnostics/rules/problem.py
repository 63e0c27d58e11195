"""What a rule reports about one op."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

Severity = Literal["error", "warning"]

RULES: dict[str, Severity] = {
    "nothing-delegated": "error",
    "invalid-encoding": "error",
    "odd-rows": "error",
    "bias-overflow": "error",
    "mask-range": "error",
    "shared-encoding": "error",
    "dynamic-shape": "error",
    "unsupported-op": "error",
    "unsupported-encoding": "error",
    "unsupported-scheme": "error",
    "unsupported-dtype": "error",
    "op-limit": "error",
    "not-quantized": "error",
    "trivial-delegate": "error",
    "block-scales": "warning",
    "float-island": "warning",
}
"""Worst first: what loses the backend, what gives wrong values, then what leaves an op on the CPU."""


@dataclass(frozen=True)
class Problem:
    rule: str
    message: str
    remedy: str
    detail: str = ""
    """What is particular to this node. Problems that differ only in this are grouped."""


Problems = Iterator[tuple[Node, Problem]]
