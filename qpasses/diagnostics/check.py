"""`check`: what a backend will not run, and why, from its table alone."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from qpasses.analysis import Dataflow, Region, module_path, regions, source_line
from qpasses.diagnostics.blocks import Block, Column, Listing, RegionMap, count, label
from qpasses.diagnostics.hosting import unwrapped
from qpasses.diagnostics.report import Report
from qpasses.diagnostics.rules.islands import float_islands
from qpasses.diagnostics.rules.masks import ruined_by_masks
from qpasses.diagnostics.rules.numerics import (
    odd_rows,
    overflowing_biases,
    rounded_block_scales,
    unshared_encodings,
    wrapped_constants,
)
from qpasses.diagnostics.rules.placement import HOST, kinds, place
from qpasses.diagnostics.rules.problem import RULES, Problem, Problems, Severity
from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike
from qpasses.ir.annotations import is_folded
from qpasses.passes.base import collector_paused
from qpasses.tables import TableLike
from qpasses.tables.ops import op_name


@dataclass(frozen=True)
class Location:
    node: str
    module: str
    source: str
    """`file:line`, or "" if the graph does not say."""
    detail: str


@dataclass(frozen=True)
class Finding:
    """One rule that one op breaks, at each place where it does."""

    severity: Severity
    rule: str
    op: str
    message: str
    remedy: str
    locations: tuple[Location, ...]

    @property
    def module(self) -> str:
        return self.locations[0].module if self.locations else ""

    @property
    def source(self) -> str:
        return self.locations[0].source if self.locations else ""


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    table: str
    findings: tuple[Finding, ...]
    """Worst first."""
    regions: tuple[Region, ...]
    """Each is "integer" or "float" on the backend, or "cpu"."""

    @property
    def ok(self) -> bool:
        """Whether every op will be delegated and compute what the graph does. Warnings do not count."""
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def ops(self) -> int:
        return sum(len(region.ops) for region in self.regions)

    @property
    def delegated(self) -> int:
        return sum(len(region.ops) for region in self.regions if region.kind != HOST)

    def to_dict(self) -> dict[str, Any]:
        summary = {"table": self.table, "ok": self.ok, "ops": self.ops, "delegated": self.delegated}
        return summary | {"findings": [asdict(finding) for finding in self.findings]}

    @property
    def title(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        tally = f"{count(errors, 'error')}, {count(len(self.findings) - errors, 'warning')}"
        return f"Check for {self.table}: {tally if self.findings else 'ok'}"

    def blocks(self) -> Iterator[Block]:
        yield f"{self.delegated:,} of {count(self.ops, 'op')} will be delegated."
        columns = [Column("Rule"), Column("Count", "{:,}"), Column("Where"), Column("Problem and remedy")]
        yield Listing("Findings, worst first", columns, [_row(f) for f in self.findings], limit=25)
        yield RegionMap.of(self.regions)


def _row(finding: Finding) -> list[str | int]:
    where, problem = [finding.op], finding.message
    if finding.locations:
        first, *others = finding.locations
        where += [label(first.module, first.node), Path(first.source).name]
        if others:
            where.append(f"and {len(others):,} more")
        if first.detail:
            problem += f" Here: {first.detail}."
    rule = f"{finding.rule}\n({finding.severity})"
    return [rule, len(finding.locations), "\n".join(filter(None, where)), f"{problem}\n-> {finding.remedy}"]


@collector_paused()
def check(program: ProgramLike, table: TableLike) -> CheckReport:
    """What in a program the table's backend will not run, or will get wrong. The program is only read."""
    flow = Dataflow(Program(unwrapped(program)), table)
    require_qdq_form(flow.program)
    verdicts = place(flow)
    placed = kinds(verdicts)
    all_regions = regions(flow, placed)
    problems = chain(
        ((node, verdict) for node, verdict in verdicts.items() if isinstance(verdict, Problem)),
        overflowing_biases(flow),
        odd_rows(flow),
        wrapped_constants(flow),
        ruined_by_masks(flow),
        unshared_encodings(flow, placed),
        rounded_block_scales(flow),
        float_islands(flow, all_regions),
    )
    findings = _group(problems)
    if all(region.kind == HOST for region in all_regions):
        remedy = "Mend the findings that follow." if findings else "Export a model that computes something."
        findings.insert(0, Finding("error", "nothing-delegated", "", "No op will be delegated.", remedy, ()))
    return CheckReport(flow.table.name, tuple(findings), tuple(all_regions))


def require_qdq_form(program: Program) -> None:
    """Refuses a program that is prepared but not converted, folded, or lowered."""
    for node in program.nodes():
        if is_folded(node):
            raise QPassesError(f"Node {node.name!r} is folded. Apply UnfoldQDQ() first.")
        if node.op == "call_function" and "executorch_call_delegate" in op_name(node.target):
            raise QPassesError(f"Node {node.name!r} is a delegate. Pass the program from before lowering.")
        if node.op == "call_module" and node.users:
            raise QPassesError(
                f"Node {node.name!r} calls a module. Run convert_pt2e if it is an observer, or export again."
            )


def _group(problems: Problems) -> list[Finding]:
    places: dict[tuple[str, Problem], list[Location]] = {}
    for node, problem in problems:
        location = Location(node.name, module_path(node), source_line(node), problem.detail)
        places.setdefault((op_name(node.target), replace(problem, detail="")), []).append(location)
    findings = [
        Finding(RULES[problem.rule], problem.rule, op, problem.message, problem.remedy, tuple(locations))
        for (op, problem), locations in places.items()
    ]
    return sorted(findings, key=lambda finding: (list(RULES).index(finding.rule), -len(finding.locations)))
