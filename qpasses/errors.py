"""The one exception that the library raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class QPassesError(Exception):
    """Bad input. The message names what is at fault and how to mend it."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names nearest to a mistyped one."""
    choices = sorted(valid)
    if near := get_close_matches(name, choices, n=3, cutoff=0.6 if len(choices) <= 12 else 0.0):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, choices))}." if choices else "There are none to choose from."
