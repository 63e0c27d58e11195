"""A table with all that it inherits, laid out for reading."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qpasses.diagnostics.blocks import Block, Column, Listing
from qpasses.diagnostics.report import Report
from qpasses.tables import Rule, Table

_SHOWN_APART = ("name", "description", "schemes", "ops", "defaults")


@dataclass(frozen=True, repr=False)
class TableReport(Report):
    table: Table

    @property
    def title(self) -> str:
        return ": ".join(filter(None, [self.table.name, self.table.description]))

    def to_dict(self) -> dict[str, Any]:
        return self.table.model_dump(mode="json")

    def blocks(self) -> Iterator[Block]:
        table = self.table
        facts = [[key, _show(value)] for key, value in table if key not in _SHOWN_APART]
        yield Listing("Backend", [Column("Key"), Column("Value")], facts)
        schemes = [
            [name, str(s.activation or "float"), str(s.weight), s.quantizer or "from the table"]
            for name, s in table.schemes.items()
        ]
        yield Listing("Schemes", [*map(Column, ["Name", "Activations", "Weights", "Quantizer"])], schemes)
        alike: dict[tuple[str, str], list[str]] = {}
        for name, rule in sorted(table.ops.items()):
            alike.setdefault(_describe(rule, table.defaults), []).append(name.removeprefix("aten."))
        rows = [[", ".join(ops), *rule] for rule, ops in alike.items()]
        rows.append(["(defaults)", *_describe(table.defaults, Rule())])
        yield Listing("Ops", [*map(Column, ["Op", "Runs as", "Rule"])], rows)


def _describe(rule: Rule, defaults: Rule) -> tuple[str, str]:
    changed = [(key, value) for key, value in rule if key != "native" and value != getattr(defaults, key)]
    lines = (key if value is True else f"{key}: {_show(value)}" for key, value in changed)
    return _show(rule.native), "\n".join(lines)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        value = tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        value = ", ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "none" if value in ("", None) else str(value)
