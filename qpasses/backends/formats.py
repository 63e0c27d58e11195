"""The meta formats that a table can ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from qpasses.analysis.folding import Folding
from qpasses.analysis.integer_ops import Scope
from qpasses.backends import arm, qnn, samsung
from qpasses.ir import Conversion
from qpasses.tables import Table

Meta = dict[Node, dict[str, Any]]


@dataclass(frozen=True)
class Format:
    scope: Scope
    keys: tuple[str, ...]
    describe: Callable[[Folding], Meta]
    """The entries of each node's `meta`."""
    describe_quantize: Callable[[Conversion], dict[str, Any]] = lambda conversion: {}
    """The entries of a Q that is put back at a boundary."""


FORMATS = {
    None: Format("use", (), lambda folding: {}),
    "arm": Format("argument", arm.KEYS, arm.describe),
    "qnn": Format("node", qnn.KEYS, qnn.describe, qnn.describe_quantize),
    "samsung": Format("node", samsung.KEYS, samsung.describe, samsung.describe_quantize),
}


def format_of(table: Table) -> Format:
    return FORMATS[table.meta]
