"""The `qpasses` command. Torch is imported only by the subcommands that need it."""

import argparse
import importlib
import json
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qpasses
from qpasses.errors import QPassesError, suggest

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from qpasses.diagnostics.report import Report

OK, FINDINGS, BAD_INPUT = 0, 1, 2

_FOLDING = ("AnnotateQuantAttrs", "FoldQDQ", "InsertIOQDQ")
_TABLE_PASSES = ("DecomposeGroupNorm", "DecomposeNorms", "LegalizeQDQ", *_FOLDING)
_PASSES = (*_TABLE_PASSES, "UnfoldQDQ", "QuantizeIO")
_TABLE_HELP = "a built-in table's name, or the path of a TOML file"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Torch and torchao log as they are imported.
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            for module in arguments.imports:
                _import(module)
            return int(arguments.run(arguments))
    except QPassesError as error:
        print(f"qpasses: {_one_line(error)}", file=sys.stderr)
        return BAD_INPUT
    finally:
        logging.disable(logging.NOTSET)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qpasses",
        description="Quantization graph passes for torch.export and ExecuTorch.",
        epilog="Exit status: 0 if all is well, 1 if `check` finds errors, 2 for bad input.",
    )

    def command(group: Any, name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = group.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run, html=None, imports=[])
        added.add_argument("--json", action="store_true", help="print JSON")
        if run is not _list:
            purpose = "one that registers custom ops or output classes"
            added.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=purpose)
        return added

    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    tables = command(commands, "tables", _list, "list, show and validate backend tables").add_subparsers()
    command(tables, "list", _list, "list the built-in tables")
    show = command(tables, "show", _show, "show a table, with all that it inherits")
    show.add_argument("table", help=_TABLE_HELP)
    validate = command(tables, "validate", _validate, "check table files for mistakes")
    validate.add_argument("tables", nargs="+", metavar="table", help=_TABLE_HELP)

    check = command(commands, "check", _check, "say what a backend will not run, and why")
    check.add_argument("program", help="a .pt2 file from torch.export.save")
    check.add_argument("--strict", action="store_true", help="exit with 1 on warnings too")
    benchmark = command(commands, "benchmark", _benchmark, "time passes on a program")
    benchmark.add_argument(
        "programs", nargs="+", metavar="program", help=".pt2 files; several show the growth"
    )
    benchmark.add_argument("--passes", metavar="A,B", help="by default, those that the table's backend needs")
    benchmark.add_argument("--runs", type=int, default=5, help="how many times to run them (default: 5)")
    for reporter in (check, benchmark):
        reporter.add_argument("-t", "--table", required=True, help=_TABLE_HELP)
        reporter.add_argument("--html", metavar="FILE", help="also save the report as an offline page")
    return parser


def _list(arguments: argparse.Namespace) -> int:
    from qpasses.tables.loader import builtin_descriptions

    tables = builtin_descriptions()
    lines = "\n".join(f"{name:12}{description}" for name, description in tables.items())
    print(json.dumps(tables, indent=2) if arguments.json else lines)
    return OK


def _show(arguments: argparse.Namespace) -> int:
    from qpasses.diagnostics.table_report import TableReport

    _print(TableReport(qpasses.load_table(arguments.table)), arguments)
    return OK


def _validate(arguments: argparse.Namespace) -> int:
    errors: dict[str, str | None] = dict.fromkeys(arguments.tables)
    for table in errors:
        try:
            qpasses.load_table(table)
        except QPassesError as error:
            errors[table] = _one_line(error)
    if arguments.json:
        print(json.dumps([{"table": t, "ok": not e, "error": e} for t, e in errors.items()], indent=2))
    else:
        for table, message in errors.items():
            if message:
                print(f"qpasses: {message}", file=sys.stderr)
            else:
                print(_one_line(f"{table}: ok"))
    return BAD_INPUT if any(errors.values()) else OK


def _check(arguments: argparse.Namespace) -> int:
    table = qpasses.load_table(arguments.table)  # First, since a large program takes long to load.
    report = qpasses.check(_load(arguments.program), table)
    _print(report, arguments)
    return FINDINGS if not report.ok or (arguments.strict and report.findings) else OK


def _benchmark(arguments: argparse.Namespace) -> int:
    names = [name.strip() for name in (arguments.passes or "").split(",") if name.strip()]
    for name in names:
        if name not in _PASSES:
            raise QPassesError(f"Unknown pass {name!r}. {suggest(name, _PASSES)}")
    table = qpasses.load_table(arguments.table)
    programs = [_load(path) for path in arguments.programs]
    names = names or ["DecomposeNorms", "LegalizeQDQ", *(() if table.explicit_qdq else _FOLDING)]
    passes = [getattr(qpasses, n)(table) if n in _TABLE_PASSES else getattr(qpasses, n)() for n in names]
    _print(qpasses.benchmark(passes, programs, runs=arguments.runs), arguments)
    return OK


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise QPassesError(f"Cannot import {module!r}: {error}. Is it on PYTHONPATH?") from None


def _load(name: str) -> "ExportedProgram":
    remedy = "Save the program with torch.export.save, before lowering it."
    try:
        with zipfile.ZipFile(path := Path(name)) as archive:
            members = archive.namelist()
    except OSError as error:
        raise QPassesError(f"{name}: {error.strerror}.") from None
    except zipfile.BadZipFile:
        raise QPassesError(f"{name}: not a .pt2 archive, or a truncated one. {remedy}") from None
    if not any(member.endswith("models/model.json") for member in members):
        raise QPassesError(f"{name}: this archive holds no exported program. {remedy}")

    import torch
    from torch.export.pt2_archive._package import load_pt2

    from qpasses.passes.base import collector_paused
    from qpasses.tables.ops import register_quantization_ops

    register_quantization_ops()
    try:
        with path.open("rb") as file, collector_paused():
            return load_pt2(file).exported_programs["model"]  # `torch.export.load` only logs why it fails.
    except Exception as error:  # A damaged archive can fail in any part of the deserializer.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        remedy = "Save it again with this torch, or register its custom ops with --import."
        if unknown := re.search(r"Deserializing (\S+)\.\w+ in pytree", cause):
            remedy = f"Add `--import {unknown[1]}`, or export a model that takes and returns plain tensors."
        raise QPassesError(f"{name}: torch {torch.__version__} cannot load it ({cause}). {remedy}") from None


def _print(report: "Report", arguments: argparse.Namespace) -> None:
    from rich.console import Console

    if arguments.html:
        report.save(arguments.html)
    if arguments.json:
        print(report.to_json())
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(report)


def _one_line(message: object) -> str:
    """Users' text can hold line breaks and terminal controls."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(message))


if __name__ == "__main__":
    sys.exit(main())
