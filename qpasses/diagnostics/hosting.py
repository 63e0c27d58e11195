"""Runs anything that people call a pass, as its usual host would, one pass at a time."""

import copy
import inspect
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from executorch.exir import EdgeProgramManager
from executorch.exir.pass_base import ExportedProgramPassBase
from executorch.exir.program._program import _get_updated_graph_signature
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase
from torch.nn import Module

from qpasses.diagnostics.costs import Gauge
from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike
from qpasses.passes.base import Pass, collector_paused


class NotAPassError(QPassesError):
    """The fault is in what was given as a pass, whatever the program."""


class Applied(NamedTuple):
    name: str
    program: ProgramLike
    modified: bool | None
    """What the pass said, or None if it did not say."""
    cost: float
    needs_program: bool
    """Whether it, or a pass before it, would be lost with a GraphModule alone."""


def apply(passes: Any, program: ProgramLike, gauge: Gauge = lambda call: (call(), 0.0)) -> Iterator[Applied]:
    """Runs a pass, a list or manager of them, or a class or function that makes either from the program."""
    pending, needs_program = [passes], False
    while pending:
        pass_ = pending.pop()
        if (members := _members(pass_)) is not None:
            pending += reversed(members)
        elif isinstance(pass_, type):
            pending.append(_construct(pass_, program))
        else:
            argument, (result, cost) = _call(pass_, program, gauge)
            needs_program |= not isinstance(pass_, Pass) and (argument is program or bool(_held(pass_)))
            if _is_pass(result):
                pending.append(result)
            else:
                program, modified = _adopt(program, result, pass_)
                yield Applied(name_of(pass_), program, modified, cost, needs_program)


def unwrapped(program: Any) -> Any:
    """The program of an edge manager that has one method. Anything else is returned as it is."""
    methods = program.methods if isinstance(program, EdgeProgramManager) else ()
    return program.exported_program(*methods) if len(methods) == 1 else program


def each_program(programs: Any) -> list[Any]:
    """One program or several, as a list."""
    several = isinstance(programs, Iterable) and not isinstance(programs, Module | str)
    return [*map(unwrapped, programs if several else [programs])]


def result_of(passes: Any, program: ProgramLike) -> ProgramLike:
    for applied in apply(passes, program):
        program = applied.program
    return program


@collector_paused()
def fresh_copy(program: ProgramLike) -> ProgramLike:
    """A copy that no pass can reach the original through."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of torch's own pytree specs.
        fresh = copy.deepcopy(program)
    for node in Program(fresh).nodes():  # A copied node shares the dicts in its meta, which passes add to.
        node.meta.update({key: dict(value) for key, value in node.meta.items() if type(value) is dict})
    return fresh


def name_of(pass_: Any) -> str:
    if (members := _members(pass_)) is not None:
        return " + ".join(map(name_of, members))
    return str(getattr(getattr(pass_, "func", pass_), "__name__", type(pass_).__name__))


def require_passes(passes: Any) -> None:
    if (members := _members(passes)) is not None:
        if not members:
            raise NotAPassError("There are no passes to run. Give at least one.")
        for member in members:
            require_passes(member)
    elif not isinstance(passes, type) and not (_is_pass(passes) and _takes_one(passes)):
        name = name_of(passes) if callable(passes) else reprlib.repr(passes)
        raise NotAPassError(
            f"{name} is not a pass. Give a pass, its class, a list of them, or a function of one argument "
            "that edits a GraphModule or makes a pass from an ExportedProgram."
        )


def _members(passes: Any) -> list[Any] | None:
    if not isinstance(passes, Pass | type):  # A Pipeline is one pass.
        passes = getattr(passes, "passes", passes)
    return list(passes) if isinstance(passes, list | tuple) and not hasattr(passes, "_fields") else None


def _is_pass(value: Any) -> bool:
    if members := _members(value):
        return all(map(_is_pass, members))
    return callable(value) and not isinstance(value, Module | ExportedProgram)


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _asks_for_program(parameter: inspect.Parameter) -> bool:
    if "GraphModule" in (annotation := str(parameter.annotation)):
        return False
    return "ExportedProgram" in annotation or "program" in parameter.name or parameter.name == "ep"


def _construct(kind: type, program: ProgramLike) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if _asks_for_program(parameter) and isinstance(program, ExportedProgram):
            arguments[name] = program
        elif parameter.default is parameter.empty and not str(parameter).startswith("*"):
            raise NotAPassError(
                f"{kind.__name__} needs the argument {name!r}. Give an instance, or a function such as "
                f"`lambda program: {kind.__name__}(...)`."
            )
    require_passes(made := kind(**arguments))
    return made


def _call(pass_: Callable[..., Any], program: ProgramLike, gauge: Gauge) -> tuple[ProgramLike, Any]:
    """Gives what the pass took, the program or its module, and the gauge's answer."""
    if not isinstance(program, ExportedProgram):
        if isinstance(pass_, ExportedProgramPassBase) and not isinstance(pass_, Pass):
            raise NotAPassError(f"{name_of(pass_)} needs an ExportedProgram, not a GraphModule. Give it one.")
        return program, gauge(partial(pass_, program))
    module = program.graph_module
    with _lent(pass_, program):
        if isinstance(pass_, PassBase):
            return module, gauge(partial(pass_, module))
        parameter = next(iter(inspect.signature(pass_).parameters.values()))
        if not isinstance(pass_, ExportedProgramPassBase) and not _asks_for_program(parameter):
            try:
                reading = gauge(partial(pass_, module))
                if not _is_pass(reading[0]):
                    return module, reading
            except AttributeError as error:  # Perhaps it took the module for the program.
                if error.obj is not module or not hasattr(program, str(error.name)):
                    raise
        return program, gauge(partial(pass_, program))


def _held(pass_: Any) -> dict[str, ExportedProgram]:
    attributes = getattr(pass_, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, ExportedProgram)}


@contextmanager
def _lent(pass_: Any, program: ExportedProgram) -> Iterator[None]:
    """A pass that was built around one program works on this one for the length of a call."""
    attributes, held = getattr(pass_, "__dict__", {}), _held(pass_)
    attributes |= dict.fromkeys(held, program)
    try:
        yield
    finally:
        attributes |= held


def _adopt(program: ProgramLike, result: Any, pass_: Any) -> tuple[ProgramLike, bool | None]:
    modified = result if isinstance(result, bool) else getattr(result, "modified", None)
    new = result if isinstance(result, ProgramLike) else getattr(result, "exported_program", None)
    new = getattr(result, "graph_module", None) if new is None else new
    if new is None and not isinstance(result, bool | None):
        raise NotAPassError(
            f"{name_of(pass_)} returned a value of type {type(result).__name__}. "
            "A pass returns a PassResult, a GraphModule, an ExportedProgram, a bool or None."
        )
    if isinstance(new, ExportedProgram) or not isinstance(program, ExportedProgram):
        return program if new is None else new, modified
    # A pass on the module alone leaves the signature to its host.
    module = new if isinstance(new, GraphModule) else program.graph_module
    program._graph_signature = _get_updated_graph_signature(program.graph_signature, module)
    program._graph_module = module
    return program, modified
