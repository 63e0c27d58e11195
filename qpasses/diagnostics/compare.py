"""`compare`: where a quantized model loses accuracy."""

import inspect
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx._pytree import tree_flatten_spec

from qpasses.analysis import Dataflow, regions
from qpasses.analysis.io import named_outputs
from qpasses.calibration.batches import Batch, read_batches
from qpasses.diagnostics.accuracy import Cause, CompareReport, Layer
from qpasses.diagnostics.blocks import RegionMap
from qpasses.diagnostics.check import _require_qdq_form as require_qdq_form
from qpasses.diagnostics.lanes import Runner
from qpasses.diagnostics.layers import Layers
from qpasses.diagnostics.meter import UNLIKE, Meter, Tally
from qpasses.diagnostics.reference import Reference
from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike


def compare(model: torch.nn.Module | ExportedProgram, quantized: ProgramLike, batches: Iterable[Any]) -> CompareReport:
    """How far a quantized model is from the float one, at each output and layer, and which layers are why.

    Args:
        model: The float model, which runs as in eval mode. Neither model is changed.
        quantized: What `quantize` or `convert_pt2e` made of it, or an export of that.
        batches: Tensors, tuples of arguments or dicts of keyword arguments. They are read once, one at a time.
    """
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise QPassesError(f"`model` must be a Module or an ExportedProgram, not {type(model).__name__}.")
    if not isinstance(quantized, GraphModule | ExportedProgram):
        raise QPassesError(
            f"`quantized` must be what qp.quantize or convert_pt2e returns, not {type(quantized).__name__}. "
            "The float model comes first."
        )
    require_qdq_form(Program(quantized))
    with torch.inference_mode(False), torch.enable_grad():
        flow = Dataflow(Program(_module(quantized)))
        reference = Reference(_module(model))
        layers = Layers(flow, reference.canonical)
        runner, meter = Runner(layers), Meter(layers)
        count = 0
        with reference.watching(layers.calls.counts):
            for count, batch in enumerate(read_batches(batches), 1):
                _measure(batch, count - 1, reference, runner, meter)
    if not count:
        raise QPassesError("There are no batches to compare on. If they come from a generator, it may be used up.")
    _require_same_weights(meter.tallies)
    outputs = {
        name: _decibels(meter.outputs[position].noise, meter.outputs[position].signal)
        for position, name in enumerate(named_outputs(flow.program))
        if position in meter.outputs
    }
    harm = sum(abs(tally.harm) for tally in meter.tallies.values())
    found = tuple(_layer(name, tally, harm) for name, tally in meter.tallies.items())
    title = "Model" if isinstance(model, GraphModule | ExportedProgram) else type(model).__name__
    return CompareReport(title, count, outputs, found, RegionMap.of(regions(flow)))


def _module(model: Any) -> Any:
    return model.module(check_guards=False) if isinstance(model, ExportedProgram) else model


def _measure(batch: Batch, index: int, reference: Reference, runner: Runner, meter: Meter) -> None:
    layers = runner.layers
    inputs = _flatten(batch, runner.program.module, index)
    wanted = {place for exit in layers.exits.values() for place in exit.places}
    try:
        expected, snapshots, calls = reference.run(batch, inputs, wanted)
    except Exception as error:
        raise QPassesError(f"The float model fails on batch {index}. {type(error).__name__}: {error}") from error
    _require_same_calls(layers.calls.counts, calls)
    if len(expected) != len(runner.program.outputs()):
        raise QPassesError("The models part at their outputs.")
    # A call that left no op in the graph would shift the count of the others.
    counted = {p: s for p, s in snapshots.items() if calls[p.call.name] == layers.calls.counts[p.call.name]}
    meter.start(counted, expected)
    outputs = runner.run(inputs, meter.leave)
    meter.finish(outputs)


def _flatten(batch: Batch, module: Any, index: int) -> list[Any]:
    args = inspect.signature(module.forward).bind(*batch.args, **batch.kwargs).args
    keywords = module._in_spec.child(1).context
    split = len(args) - len(keywords)
    return tree_flatten_spec((args[:split], dict(zip(keywords, args[split:], strict=True))), module._in_spec)


def _require_same_calls(quantized: Counter[str], real: Counter[str]) -> None:
    for name, count in quantized.items():
        if real[name] < count:
            raise QPassesError(f"The models part at {name!r}.")


def _require_same_weights(tallies: dict[str, Tally]) -> None:
    """One layer that is nothing like its float self is damaged. Most of them are another model."""
    weighted = {name: tally for name, tally in tallies.items() if tally.weighted_signal}
    unlike = [name for name, tally in weighted.items() if tally.weights > UNLIKE * tally.weighted_signal]
    if len(unlike) > max(1, len(weighted) / 2):
        raise QPassesError(
            f"The models part at {unlike[0]!r}: its weights, and those of {len(unlike) - 1} of the other "
            f"{len(weighted) - 1} layers, are nothing like the float ones. Load the checkpoint that was quantized."
        )


def _decibels(noise: float, signal: float = 1) -> float:
    ratio = _ratio(noise, signal)
    return -10 * math.log10(ratio) if ratio else math.inf


def _ratio(noise: float, signal: float) -> float:
    return noise / signal if signal else math.inf if noise else 0.0


def _layer(name: str, tally: Tally, harm: float) -> Layer:
    causes: dict[Cause, float] = {
        "weights": _ratio(tally.weights, tally.weighted_signal),
        "clipping": _ratio(tally.clipping, tally.signal),
        "rounding": _ratio(tally.rounding, tally.signal),
    }
    return Layer(
        name,
        _ratio(abs(tally.harm), harm),
        max(causes, key=causes.__getitem__) if any(causes.values()) else None,
        _decibels(tally.noise, tally.signal),
        _decibels(sum(causes.values())),
        *map(_decibels, causes.values()),
    )
