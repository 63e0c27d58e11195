"""What each backend can do, as plain data. Importing this package does not import torch."""

from qpasses.tables.loader import TableLike, builtin_names, load_table
from qpasses.tables.schema import FLOAT, Rule, Scheme, Spec, Table

__all__ = ["FLOAT", "Rule", "Scheme", "Spec", "Table", "TableLike", "builtin_names", "load_table"]
