"""One way for every report to print in a terminal and a notebook, and to save as a page or as JSON."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text
from torch.utils import _pytree as pytree

from qpasses.diagnostics.blocks import Block, Listing, RegionMap
from qpasses.errors import QPassesError

# Controls would drive the terminal, direction overrides reorder the line, and lone surrogates have no UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Report(ABC):
    """A subclass says what it shows. As a dataclass, it passes `repr=False` to keep this repr."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def blocks(self) -> Iterable[Block]: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def to_json(self) -> str:
        """`to_dict` as strict JSON, in which an infinite number is the string "inf" or "-inf"."""
        finite = pytree.tree_map_only(float, lambda x: x if math.isfinite(x) else str(x), self.to_dict())
        return json.dumps(finite, indent=2)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one HTML page that needs no network, or JSON if the name ends in `.json`."""
        path = Path(path).expanduser()
        text = self.to_json() if path.suffix.lower() == ".json" else self._html("page.html")
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise QPassesError(
                f"Cannot write {str(path)!r}: {error.strerror}. Choose another path."
            ) from None

    def _html(self, template: str) -> str:
        return _templates().get_template(template).render(title=self.title, blocks=self.blocks())

    def _repr_html_(self) -> str:
        return self._html("report.html")

    def __rich__(self) -> Group:
        parts = (part for block in self.blocks() for part in _in_terminal(block))
        return Group(_text(self.title, "bold"), *parts)

    def __repr__(self) -> str:
        console = Console(file=(text := StringIO()), color_system=None, force_jupyter=False)
        console.width = console.width if Console().is_terminal else 120
        console.print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _printable(value: Any) -> Any:
    if type(value) is not str:
        return value
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], value)


def _text(text: str, style: str = "") -> Text:
    return Text(_printable(text), style)


def _in_terminal(block: Block) -> Iterator[RenderableType]:
    match block:
        case str():
            yield _text(block)
        case RegionMap() if block.tiles:
            totals = "; ".join(f"{kind}: {total}" for kind, total in block.totals.items())
            yield _text(f"\n{block.title}. {totals}.")
        case Listing() if block.rows:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for column in block.columns:
                justify: Any = "right" if column.format else "left"
                table.add_column(_text(column.title), justify=justify, overflow="fold")
            for row in block.rows[: block.limit]:
                table.add_row(*(_text(c.show(cell)) for c, cell in zip(block.columns, row, strict=True)))
            yield _text(f"\n{block.title}", "bold")
            yield table
            if hidden := len(block.rows) - table.row_count:
                yield _text(f"And {hidden:,} more. Save the report as HTML to see them all.", "dim")


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("qpasses.diagnostics"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
