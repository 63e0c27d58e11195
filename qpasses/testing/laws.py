"""What holds of every right pass. A law takes a `Trial`, and raises if the pass broke it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from qpasses.diagnostics.hosting import apply
from qpasses.errors import QPassesError
from qpasses.ir import Program, qdq_row
from qpasses.ir.annotations import ANNOTATION
from qpasses.passes.insert_io_qdq import InsertIOQDQ
from qpasses.passes.pipeline import Pipeline
from qpasses.testing.fingerprint import fingerprint
from qpasses.testing.readback import BACKENDS, Annotated, Backend
from qpasses.testing.running import Machine, NoisyMachine, bits, describe, difference
from qpasses.testing.trial import Trial

Law = Callable[[Trial], object]

TOLERANCE = 1e-5


def require(condition: object, message: str) -> None:
    """`assert`, which `python -O` cannot switch off."""
    if not condition:
        raise AssertionError(message)


def runs(trial: Trial) -> None:
    """The pass does not raise, except to refuse a program that it leaves as it was."""
    if trial.error and not trial.refused:
        refusal = isinstance(trial.error, trial.subject.refusals)
        damage = f" It refused, but by then {trial.damage}." if refusal else ""
        raise AssertionError(f"{type(trial.error).__name__}: {trial.error}{damage}") from trial.error


def valid(trial: Trial) -> None:
    """The graph is well formed, and fits its signature."""
    for target in dict.fromkeys([trial.after, trial.unfolded]):
        program = Program(target)
        for graph in program.graphs:
            graph.lint()
        if program.exported:
            program.exported.validate()
        taken, given = len(program.user_inputs()), len(trial.inputs)
        require(
            taken == given, f"It takes {taken} inputs in place of {given}, as its host reads the signature."
        )
        if trial.subject.ours:  # Other passes may leave this to their host.
            code = program.graph.python_code("self").src
            require(program.module.code == code, "The module was not recompiled after its graph changed.")
            folded = trial.folded and target is trial.after
            require(
                (QPassesError.__name__ in code) == folded, "A graph refuses to run just when it is folded."
            )


def meta(trial: Trial) -> None:
    """Each node's `meta["val"]` has the shape and dtype of its real value, at every dynamic size."""
    if _foreign_fold(trial):
        return  # Whether a folded node's value counts as float or integer is its backend's business.
    for machine, _ in trial.runs:
        _require_true_meta(trial, machine)


def _require_true_meta(trial: Trial, machine: Machine) -> None:
    # A backend's op with several outputs gives integers. Here its getitems do.
    env = {n: v for n, v in machine.env.items() if isinstance(v, Tensor) or not isinstance(machine, Backend)}
    pairs = [(node, pair) for node, value in env.items() for pair in _pairs(trial, node, value)]
    sizes = {
        size.node.expr: real_size  # type: ignore[attr-defined]
        for node, (fake, real) in pairs
        for size, real_size in zip(fake.shape, real.shape, strict=False)
        if node.op == "placeholder" and isinstance(size, torch.SymInt)
    }
    for node, (fake, real) in pairs:
        shape = [
            size.node.expr.xreplace(sizes) if isinstance(size, torch.SymInt) else size for size in fake.shape
        ]
        known = [pair for pair in zip(shape, real.shape, strict=False) if str(pair[0]).isdigit()]
        if fake.dtype != real.dtype or fake.dim() != real.dim() or any(a != b for a, b in known):
            raise AssertionError(
                f"Node {node.name!r} gives {describe(real)}, but its meta says {describe(fake)}."
            )


def _pairs(trial: Trial, node: Node, value: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """A node's fake tensors, each with the real one."""
    real = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    if not real or node.op == "output":
        return
    if "val" not in node.meta:
        lacked = {node.name for node in Program(trial.before).nodes() if "val" not in node.meta}
        require(node.op == "get_attr" or node.name in lacked, f"Node {node.name!r} has no meta['val'].")
        return
    fake = [leaf for leaf in tree_leaves(node.meta["val"]) if isinstance(leaf, Tensor)]
    require(
        len(fake) == len(real), f"Node {node.name!r} gives {len(real)} tensors, but its meta has {len(fake)}."
    )
    yield from zip(fake, real, strict=True)


def values(trial: Trial) -> None:
    """Outputs and buffers get the values that they got before. A folded graph's meta says the same."""
    original = trial.example.program
    if backend := _foreign_fold(trial):
        _read_back(trial, Program(original), backend(trial.after, Program(original)))
        return
    for inputs, (_, results) in zip(trial.example.samples, trial.runs, strict=True):
        tolerance = trial.subject.tolerance
        rerun = partial(NoisyMachine(original, tolerance).results, inputs) if tolerance else None
        fault = difference(trial.restore(results), Machine(original).results(inputs), rerun)
        require(not fault, f"Once unfolded: {fault}" if trial.folded else str(fault))
    if trial.folded:
        _read_back_ours(trial)


def _foreign_fold(trial: Trial) -> type[Backend] | None:
    """The backend whose meta has taken the place of Q/DQ nodes, unless qpasses folded them."""
    if trial.folded:
        return None
    after, before = (
        sum(bool(qdq_row(node.target)) for node in Program(target).nodes())
        for target in (trial.after, trial.example.program)
    )
    return _backend(Program(trial.after)) if after < before else None


def _backend(program: Program) -> type[Backend] | None:
    keys = {key for node in program.nodes() for key in node.meta}
    return next((backend for key, backend in BACKENDS.items() if key in keys), None)


def _read_back_ours(trial: Trial) -> None:
    unfolded, folded = Program(trial.unfolded), Program(trial.after)
    name = next(node.meta[ANNOTATION].table for node in folded.nodes() if ANNOTATION in node.meta)
    (inserted,) = apply(InsertIOQDQ(trial.subject.tables.get(name, name)), trial.again())
    backend = _backend(folded)
    if backend and backend.complete_when_folded and inserted.modified:
        _read_back(trial, unfolded, backend(trial.after, unfolded))
    kinds: list[type[Backend]] = [Annotated, backend] if backend else [Annotated]
    for kind in kinds:
        machine = kind(inserted.program, unfolded)
        machine.requantizes = False
        if _read_back(trial, unfolded, machine) and kind is Annotated:
            _require_true_meta(trial, machine)


def _read_back(trial: Trial, unfolded: Program, machine: Backend) -> bool:
    """False for a program on which no backend could agree with torch."""
    if unfolded.overwritten(unfolded.graph) or any(_may_wrap(unfolded, node) for node in unfolded.nodes()):
        return False
    inputs, target = trial.feed(trial.inputs), unfolded.exported or unfolded.module
    try:
        results = machine.results(inputs)
    except Exception as error:
        raise AssertionError(
            f"It does not run by {machine.title}. {type(error).__name__}: {error}"
        ) from error
    # Meta says what an encoding is, and not how its op rounds.
    noisy = NoisyMachine(target, max(trial.subject.tolerance, TOLERANCE), everywhere=True)
    fault = difference(results, Machine(target).results(inputs), partial(noisy.results, inputs))
    require(not fault, f"Run by {machine.title}: {fault}")
    return True


def _may_wrap(program: Program, node: Node) -> bool:
    """Some DQ ops subtract narrow zero points in the integers' own dtype."""
    conversion = program.conversion(node)
    if conversion is None or conversion.encoding.symmetric:
        return False
    return getattr(conversion.roles["zero_point"], "itemsize", 4) < 4


def modified(trial: Trial) -> None:
    """`modified` is true if the program changed, and false if the same module came back unchanged."""
    for step in trial.steps:
        if step.modified is not None and not step.modified:
            require(not step.change, f"{step.name} said modified=False, but {step.change}.")
        elif step.modified:  # A host takes up a retraced module only if told that it is modified.
            require(step.change or step.retraced, f"{step.name} said modified=True, but nothing changed.")


def idempotent(trial: Trial) -> None:
    """A second run changes nothing."""
    program = trial.again()
    once = fingerprint(program)
    alone = trial.subject.ours and len(trial.steps) == 1 and not isinstance(trial.subject.passes, Pipeline)
    with suppress(*trial.subject.refusals):
        for applied in apply(trial.subject.passes, program):
            program = applied.program
            require(not (alone and applied.modified), "A second run said modified=True.")
    change = once.change_to(fingerprint(program))
    require(not change, f"In a second run, {change}.")


def untouched(trial: Trial) -> None:
    """The pass writes into none of the tensors that the program shares with the caller's model."""
    for name, (tensor, before) in trial.lent.items():
        require(hash(bits(tensor)) == before, f"The pass wrote into the caller's tensor {name!r}.")


LAWS: Mapping[str, Law] = {
    law.__name__: law for law in (runs, untouched, valid, values, meta, modified, idempotent)
}
ABOUT_CHANGES = (valid, values, meta, idempotent)
"""These have nothing to say of a program that stayed as it was."""
