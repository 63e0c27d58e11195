"""Hypothesis strategies for encodings, tensors and whole programs."""

from qpasses.testing.strategies.graphs import programs
from qpasses.testing.strategies.numbers import encodings, tensors

__all__ = ["encodings", "programs", "tensors"]
