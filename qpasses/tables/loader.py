"""Reads a table file, and lays it over the table that it extends."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from qpasses.errors import QPassesError, suggest
from qpasses.tables.fields import Many, Named, OpName, Section, fold
from qpasses.tables.ops import argument_names, filed_name, lookup_names
from qpasses.tables.schema import FLOAT, MEASURES, QUANTIZED, Backend, Rule, Scheme, Table

TableLike: TypeAlias = str | os.PathLike[str] | Table

SCHEMA = 1
MAX_BYTES = 4 << 20
MAX_EXTENDS = 32
_Section = TypeVar("_Section", bound=Section)
_BUILTIN = Path(__file__).parent / "builtin"


class _Group(Rule):
    """One rule for many ops."""

    ops: Many[OpName]


_RemovableScheme = Annotated[Scheme | None, BeforeValidator(lambda value: None if value is False else value)]


class _File(Backend):
    """One file, as written."""

    version: int = Field(alias="schema")
    extends: str | None = None
    schemes: Named[_RemovableScheme] = Field(default_factory=dict)
    groups: Named[_Group] = Field(default_factory=dict)
    ops: dict[OpName, Rule] = Field(default_factory=dict)
    defaults: Rule = Field(default_factory=Rule)

    @field_validator("ops", mode="before")
    @classmethod
    def _each_op_once(cls, ops: Any) -> Any:
        spellings: dict[str, str] = {}
        for text in ops if isinstance(ops, dict) else ():
            if fold(text) in ("aten", "torch"):  # TOML took the dots for nesting.
                raise ValueError('Put an op\'s name in quotes, as in [ops."aten.add"].')
            if (first := spellings.setdefault(filed_name(text), text)) != text:
                raise ValueError(f"{first!r} and {text!r} are the same op. Merge their sections.")
        return ops

    def rules(self) -> Iterator[tuple[str, tuple[str, ...], Rule]]:
        """Each rule with its key and its ops. Later ones win."""
        yield from ((f"groups.{name}", group.ops, group) for name, group in self.groups.items())
        yield from ((f'ops."{op}"', (op,), rule) for op, rule in self.ops.items())


@cache
def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _BUILTIN.glob("*.toml")))


def builtin_descriptions() -> dict[str, str]:
    """Read without validating, which would import torch."""
    texts = {name: (_BUILTIN / f"{name}.toml").read_text(encoding="utf-8") for name in builtin_names()}
    return {name: tomllib.loads(text)["description"] for name, text in texts.items()}


def load_table(table: TableLike) -> Table:
    """A table from a built-in name or a path to a TOML file. A `Table` is returned as it is."""
    if isinstance(table, Table):
        return table
    if not isinstance(table, str | os.PathLike):
        raise QPassesError(f"A table is a built-in name, a path or a Table, not {type(table).__name__}.")
    if isinstance(table, str) and table in builtin_names():
        return _load_builtin(table)
    return _merge(_lineage(_locate(table, Path())))


@cache
def _load_builtin(name: str) -> Table:
    return _merge(_lineage(_BUILTIN / f"{name}.toml"))


def _locate(reference: str | os.PathLike[str], folder: Path, context: str = "") -> Path:
    text = os.fspath(reference)
    if isinstance(reference, str) and (name := fold(text).replace("_", "-")) in builtin_names():
        return _BUILTIN / f"{name}.toml"
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if isinstance(reference, str) and path.name == text and not path.suffix and not os.path.isfile(path):  # noqa: PTH113
        raise QPassesError(
            f"{context}Unknown table {text!r}. {suggest(fold(text), builtin_names())} Or give a path."
        )
    return path


def _lineage(path: Path) -> list[tuple[Path, _File]]:
    """A file and those that it extends, the base first."""
    files = [(path, _read(path))]
    while (reference := files[0][1].extends) is not None:
        child = files[0][0]
        parent = _locate(reference, child.parent, f"{child}: extends: ")
        try:
            file = _read(parent)
        except QPassesError as error:
            raise QPassesError(f"{child}: extends: {error}") from None
        if any(parent.samefile(seen) for seen, _ in files):
            chain = " -> ".join(str(p) for p, _ in reversed([(parent, file), *files]))
            raise QPassesError(f"{child}: extends: the tables form a cycle: {chain}. Remove one `extends`.")
        if len(files) > MAX_EXTENDS:
            raise QPassesError(f"{path}: extends: more than {MAX_EXTENDS} tables deep. Merge some of them.")
        files.insert(0, (parent, file))
    return files


def _read(path: Path) -> _File:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise QPassesError(f"{path}: cannot read the table: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise QPassesError(f"{path}: a table may be at most {MAX_BYTES >> 20} MiB. Is this the right file?")
    try:
        document = tomllib.loads(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise QPassesError(f"{path}: not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        # The line's repr shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        line = f", in {lines[int(place[1]) - 1]!r:.120}" if place else ""
        raise QPassesError(f"{path}: not valid TOML: {error}{line}.") from None
    # Before anything else, as a newer schema's keys would be reported as mistakes.
    version = next((value for key, value in document.items() if fold(key) == "schema"), None)
    if isinstance(version, int) and version > SCHEMA:
        raise QPassesError(f"{path}: schema: {version} is newer than this qpasses reads. Upgrade it.")
    if str(version) != str(SCHEMA):
        raise QPassesError(f"{path}: schema: start the file with `schema = {SCHEMA}`.")
    return _validate(_File, document, path)


def _validate(model: type[_Section], data: dict[str, Any], path: Path) -> _Section:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        steps = [step for step in error["loc"] if isinstance(step, str) and step != "[key]"]
        key = ".".join(step if step.isidentifier() else json.dumps(step) for step in steps)
        if error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
        elif error["type"] == "missing":
            problem = "this key is required."
        else:
            expected = {"tuple_type": "Expected a list", "model_type": "Expected a table of keys"}
            problem = f"{expected.get(error['type'], error['msg'])}, got {error['input']!r:.80}."
        raise QPassesError(": ".join(filter(None, [str(path), key, problem]))) from None


def _given(section: Section, model: type[Section]) -> dict[str, Any]:
    """The keys of `model` that a file spells out. The rest are inherited."""
    return {key: getattr(section, key) for key in section.model_fields_set & model.model_fields.keys()}


def _merge(files: list[tuple[Path, _File]]) -> Table:
    facts: dict[str, Any] = {}
    schemes: dict[str, Scheme] = {}
    defaults: dict[str, Any] = {}
    rules: dict[str, dict[str, Any]] = {}
    for source, file in files:
        if file.schemes and facts.pop("any_encoding", False):
            schemes = {}  # A table that takes any encoding only suggests schemes. These are the real ones.
        facts |= _given(file, Backend) | {"name": file.name or source.stem, "description": file.description}
        schemes = _merge_schemes(schemes, file, source)
        defaults |= _given(file.defaults, Rule)
        for key, ops, rule in file.rules():
            _check_argument_names(rule, ops, f"{source}: {key}")
            for op in ops:
                rules.setdefault(op, {}).update(_given(rule, Rule))

    def overlay(*layers: dict[str, Any]) -> Rule:
        keys = {key: value for layer in layers for key, value in layer.items()}
        native = keys.get("native", ())
        quantized = tuple(name for name in schemes if name in native or QUANTIZED in native)
        keys["native"] = (*quantized, FLOAT) if FLOAT in native else quantized
        return Rule.model_construct(**keys)

    layers = {op: [rules.get(name, {}) for name in reversed(lookup_names(op))] for op in rules}
    facts["ops"] = {op: overlay(defaults, *layers[op]) for op in rules}
    return _validate(Table, facts | {"schemes": schemes, "defaults": overlay(defaults)}, files[-1][0])


def _check_argument_names(rule: Rule, ops: tuple[str, ...], place: str) -> None:
    """A limit on a misspelled argument would never bite."""
    for key in ("constant", "arguments", "at_most"):
        for name in getattr(rule, key):
            valid = {*(MEASURES if key == "at_most" else ())}.union(*map(argument_names, ops))
            if name not in valid:
                raise QPassesError(f"{place}.{key}: unknown argument {name!r}. {suggest(name, valid)}")


def _merge_schemes(inherited: dict[str, Scheme], file: _File, path: Path) -> dict[str, Scheme]:
    for name, scheme in file.schemes.items():
        if name in (FLOAT, QUANTIZED):
            raise QPassesError(f"{path}: schemes.{name}: the name {name!r} is reserved. Choose another.")
        if scheme is None and name not in inherited:
            raise QPassesError(
                f"{path}: schemes.{name}: no such scheme to remove. {suggest(name, inherited)}"
            )
    schemes = {name: scheme for name, scheme in (inherited | file.schemes).items() if scheme}
    valid = [*schemes, FLOAT, QUANTIZED]
    for key, _, rule in [*file.rules(), ("defaults", (), file.defaults)]:
        for name in rule.native:
            if name not in valid:
                raise QPassesError(f"{path}: {key}.native: unknown scheme {name!r}. {suggest(name, valid)}")
    return schemes
