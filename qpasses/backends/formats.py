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
    describe_integers: Callable[[Node, Conversion], dict[str, Any]] = lambda node, conversion: {}
    """The entries of a node that gives integers to an integer op, once the boundaries are in place."""


FORMATS = {
    None: Format("use", (), lambda folding: {}),
    "arm": Format("argument", arm.KEYS, arm.describe),
    "qnn": Format("node", qnn.KEYS, qnn.describe, qnn.describe_integers),
    "samsung": Format("node", samsung.KEYS, samsung.describe, samsung.describe_integers),
}


def format_of(table: Table) -> Format:
    return FORMATS[table.meta]
