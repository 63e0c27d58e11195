"""Export, annotate, calibrate and convert, in one call."""

import warnings
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from qpasses.backends.quantizers import vendor_quantizer
from qpasses.calibration import capture, frozen
from qpasses.calibration.batches import checked, read_batches
from qpasses.calibration.norms import SAMPLE_BATCHES, NormQuantizer
from qpasses.calibration.observers import NotFiniteError
from qpasses.calibration.overrides import Choices, Overrides, choose_schemes, scheme_name
from qpasses.calibration.refine import Refined, mark_normalized
from qpasses.calibration.simplify import fold_constants, products_to_linears, simplify_layers
from qpasses.calibration.table_quantizer import TableQuantizer
from qpasses.errors import QPassesError
from qpasses.ir import Encoding, qdq_row
from qpasses.tables import Table, TableLike, load_table


def quantize(
    model: torch.nn.Module | ExportedProgram,
    calibration: Iterable[Any],
    table: TableLike,
    scheme: str | None = None,
    *,
    quantizer: Quantizer | None = None,
    dynamic_shapes: Any = None,
    overrides: Overrides | None = None,
) -> GraphModule:
    """Quantizes a model for a backend, and returns what `convert_pt2e` would. The model is not changed.

    Args:
        model: A Module, which is exported as in eval mode, or an ExportedProgram.
        calibration: Tensors, tuples of arguments or dicts of keyword arguments. It is read once.
        table: A built-in table's name, a path to one, or a `Table`.
        scheme: One of the table's schemes. By default the first that takes the model's quantized weights.
        quantizer: A torchao Quantizer to use instead of the one that the scheme names.
        dynamic_shapes: As for `torch.export.export`.
        overrides: A scheme or "float" for each module name or pattern, module type or op. Later ones win.
    """
    table = load_table(table)
    scheme_name(table, scheme)
    if not isinstance(quantizer, Quantizer | None):
        raise QPassesError(f"`quantizer` must be an instance of torchao's Quantizer, not {quantizer!r:.60}.")
    batches = read_batches(calibration)
    # A loader may reuse its buffers, so the batches that are held back are copied.
    sample = [pytree.tree_map_only(torch.Tensor, torch.clone, b) for b in islice(batches, SAMPLE_BATCHES)]
    if not sample:
        raise QPassesError("The calibration data has no batches. If it is a generator, it may be used up.")

    with torch.no_grad():
        program = capture.export(model, sample, dynamic_shapes)
        module = capture.float_graph(program)
        first, rest = list(checked(sample, program, module)), checked(batches, program, module, len(sample))
        arrived = frozen.hide_quantized_weights(module, table)
        choices = choose_schemes(module, model, table, _default(table, scheme, arrived), overrides)
        frozen.settle_dynamic_inputs(module, table)
        if quantizer is None:
            products_to_linears(module, choices)
        fold_constants(module)
        simplify_layers(module, choices)
        if quantizer is None:
            frozen.round_in_groups(module, choices)
        mark_normalized(module)
        refined = Refined(_quantizer(choices, quantizer), choices, keep_observers=quantizer is not None)
        with _explained(table, dynamic=bool(program.range_constraints)):
            prepared = prepare_pt2e(module, NormQuantizer(refined, table, first))
        with capture.keeping_state(prepared):
            _calibrate(
                prepared, chain(first, rest), len(calibration) if isinstance(calibration, Sized) else None
            )
        refined.finish()
        with _explained(table):
            quantized: GraphModule = convert_pt2e(prepared)
        frozen.restore_weights(quantized)
    if not overrides and not any(qdq_row(node.target) for node in quantized.graph.nodes):
        warnings.warn(
            f"Nothing was quantized: the model has no op for scheme {choices.default!r}.", stacklevel=2
        )
    return quantized


@contextmanager
def _explained(table: Table, dynamic: bool = False) -> Iterator[None]:
    try:
        yield
    except QPassesError:
        raise
    except Exception as error:
        cause = error.__cause__ or error  # Pass managers wrap the error that says what went wrong.
        suspects = "on any but float32 models" + " of static shapes" * (dynamic and not table.dynamic_shapes)
        raise QPassesError(
            f"The quantizer for {table.name!r} fails on this model, as it may {suspects}. Keep the op at "
            f"fault in float with `overrides`, or rewrite it. {type(cause).__name__}: {cause}"
        ) from error


def _default(table: Table, scheme: str | None, arrived: list[Encoding]) -> str:
    if scheme is None and arrived:
        fitting = (name for name, s in table.schemes.items() if all(map(s.weight.matches, arrived)))
        scheme = next(fitting, None)
    return scheme_name(table, scheme)


def _quantizer(choices: Choices, given: Quantizer | None) -> Quantizer:
    schemes = {name: choices.table.schemes[name] for name in choices.names}
    if given is not None and len(schemes) > 1:
        raise QPassesError(
            "With your own `quantizer`, overrides can only be 'float'. Set other schemes on the quantizer."
        )
    if given is not None:
        return given
    if all(scheme.quantizer for scheme in schemes.values()):
        return vendor_quantizer(schemes, choices)
    return TableQuantizer(choices.table, choices)


def _calibrate(prepared: GraphModule, batches: Iterable[tuple[Any, ...]], total: int | None) -> None:
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        batches = track(batches, "Calibrating", total=total, console=console, transient=True)
    for index, batch in enumerate(batches):
        try:
            prepared(*batch)
        except NotFiniteError as error:
            nodes = prepared.graph.find_nodes(op="call_module")
            source = next(n.args[0] for n in nodes if prepared.get_submodule(n.target) is error.args[0])
            raise QPassesError(
                f"On calibration batch {index}, the model computes NaN at or before node {source.name!r}. "
                "Check that batch and the model's weights."
            ) from None
        except (RuntimeError, IndexError) as error:
            raise QPassesError(f"The model fails on calibration batch {index}: {error}") from error
