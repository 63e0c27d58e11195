"""`compare`: where a quantized model loses accuracy."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from qpasses.analysis import Dataflow, regions
from qpasses.analysis.io import named_outputs
from qpasses.calibration.batches import Batch, flatten, read_batches
from qpasses.diagnostics.blocks import RegionMap
from qpasses.diagnostics.check import require_qdq_form
from qpasses.diagnostics.compare_report import Cause, CompareReport, Layer
from qpasses.diagnostics.lanes import Runner
from qpasses.diagnostics.layers import Layers
from qpasses.diagnostics.matching import HUGE, UNLIKE
from qpasses.diagnostics.meter import Meter, Tally
from qpasses.diagnostics.reference import Reference, parting
from qpasses.errors import QPassesError
from qpasses.ir import Program, ProgramLike

_FLOAT_NOISE = 1e-12
"""At 120 dB, the rounding of float32 itself is all that is left."""


def compare(
    model: torch.nn.Module | ExportedProgram, quantized: ProgramLike, batches: Iterable[Any]
) -> CompareReport:
    """How far a quantized model is from the float one, at each output and layer, and which layers are why.

    Args:
        model: The float model, which runs as in eval mode. Neither model is changed.
        quantized: What `quantize` or `convert_pt2e` made of it, or an export of that.
        batches: Tensors, tuples of arguments or dicts of keyword arguments. They are read once.
    """
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise QPassesError(f"`model` must be a Module or an ExportedProgram, not {type(model).__name__}.")
    if not isinstance(quantized, ProgramLike):
        raise QPassesError(
            f"`quantized` must be what qp.quantize or convert_pt2e returns, not {type(quantized).__name__}. "
            "The float model comes first."
        )
    require_qdq_form(Program(quantized))
    if isinstance(quantized, GraphModule) and not hasattr(quantized, "_in_spec"):
        raise QPassesError("`quantized` did not come from torch.export. Pass a program, or its `.module()`.")
    with torch.inference_mode(False), torch.enable_grad():
        flow = Dataflow(Program(_module(quantized)))
        reference = Reference(_module(model))
        layers = Layers(flow, reference.canonical)
        runner, meter = Runner(layers), Meter(layers)
        count = 0
        with reference.watching(layers.calls.counts):
            for batch in read_batches(batches):
                _measure(batch, count, reference, runner, meter)
                count += 1
    if not count:
        raise QPassesError(
            "There are no batches to compare on. If they come from a generator, it may be used up."
        )
    _require_same_weights(meter.tallies)
    outputs = {
        name: _decibels(_ratio(meter.outputs[position].noise, meter.outputs[position].signal))
        for position, name in enumerate(named_outputs(flow.program))
        if position in meter.outputs
    }
    title = "Model" if isinstance(model, ProgramLike) else type(model).__name__
    picture = RegionMap.of(regions(flow, {op: layers.kind(op) for op in flow.ops}))
    return CompareReport(title, count, outputs, _layers(meter), meter.traced, picture)


def _module(model: Any) -> Any:
    return model.module(check_guards=False) if isinstance(model, ExportedProgram) else model


def _measure(batch: Batch, index: int, reference: Reference, runner: Runner, meter: Meter) -> None:
    layers, program = runner.layers, runner.program
    _, inputs = flatten(batch, program.module, index)
    if any(map(_has_nan, inputs)):
        raise QPassesError(f"In the data, batch {index} holds NaN. Remove or repair it.")
    try:
        expected, snapshots, calls = reference.run(batch, inputs, meter.places)
    except Exception as error:
        raise _failure("The float model", index, inputs, program, error) from error
    if any(map(_has_nan, expected)):
        raise QPassesError(
            f"The float model gives NaN on batch {index}. Check that batch and the model's weights."
        )
    for name, count in layers.calls.counts.items():
        if calls[name] < count:
            raise parting(
                name, f"the float one calls it {calls[name]} times on batch {index}, and the other {count}"
            )
    # A call that left no op in the graph would shift the numbers of the others.
    shown = layers.calls.counts + layers.calls.functions
    for place in [p for p in snapshots if calls[p.call.name] != shown[p.call.name]]:
        del snapshots[place]
    try:
        outputs = runner.run(inputs, partial(meter.leave, snapshots))
    except QPassesError:
        raise
    except Exception as error:
        raise _failure(
            f"The quantized model's node {str(runner.node)!r}", index, inputs, program, error
        ) from error
    shapes = _shapes(expected), _shapes(lanes.quantized for lanes in outputs)
    if shapes[0] != shapes[1]:
        raise parting("output", "the float one gives {}, and the other {}".format(*shapes))
    meter.finish(outputs, expected)


def _has_nan(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool(value.isnan().any())


def _shapes(values: Iterable[Any]) -> list[Any]:
    return [tuple(value.shape) if isinstance(value, Tensor) else "no tensor" for value in values]


def _failure(subject: str, index: int, inputs: list[Any], program: Program, error: Exception) -> QPassesError:
    def describe(values: Iterable[Any]) -> str:
        return ", ".join(
            f"{v.dtype} {tuple(v.shape)}" if isinstance(v, Tensor) else f"{v!r:.20}" for v in values
        )

    given, exported = describe(inputs), describe(node.meta.get("val") for node in program.user_inputs())
    mismatch = f" The batch is {given}. Give batches like those at export: {exported}."
    remedy = mismatch if given != exported else ""
    return QPassesError(f"{subject} fails on batch {index}.{remedy} {type(error).__name__}: {error}")


def _require_same_weights(tallies: dict[str, Tally]) -> None:
    """One layer that is nothing like its float self is damaged. If most are, this is another model."""
    weighted = {name: tally for name, tally in tallies.items() if tally.weighted_signal}
    unlike = [name for name, tally in weighted.items() if tally.weights > UNLIKE * tally.weighted_signal]
    if len(unlike) > max(1, len(weighted) / 2):
        others = f"{len(unlike) - 1} of the other {len(weighted) - 1} layers"
        raise parting(unlike[0], f"its weights are nothing like the float one's, nor are those of {others}")


def _ratio(noise: float, signal: float) -> float:
    if not signal:
        return math.inf if noise else 0.0
    return noise / signal


def _decibels(ratio: float) -> float:
    return -10 * math.log10(ratio) if ratio > _FLOAT_NOISE else math.inf


def _causes(tally: Tally) -> dict[Cause, float]:
    ratios: dict[Cause, float] = {
        "weights": _ratio(tally.weights, tally.weighted_signal),
        "clipping": _ratio(tally.clipping, tally.signal),
        "rounding": _ratio(tally.rounding, tally.signal),
    }
    return {cause: ratio if ratio > _FLOAT_NOISE else 0.0 for cause, ratio in ratios.items()}


def _layers(meter: Meter) -> tuple[Layer, ...]:
    causes = {name: _causes(tally) for name, tally in meter.tallies.items()}
    added = {name: sum(ratios.values()) for name, ratios in causes.items()}
    # An error that happens to cancel a larger one is no less a fault, so the sign is dropped.
    harms = {
        name: abs(tally.harm) if meter.traced and added[name] else min(added[name], HUGE)
        for name, tally in meter.tallies.items()
    }
    total = sum(harms.values())
    return tuple(
        Layer(
            name,
            _ratio(harms[name], total),
            max(causes[name], key=causes[name].__getitem__) if added[name] else None,
            _decibels(_ratio(tally.noise, tally.signal)),
            *map(_decibels, (added[name], *causes[name].values())),
        )
        for name, tally in meter.tallies.items()
    )
