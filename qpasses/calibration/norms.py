"""Makes any quantizer accurate on the norms that a backend lacks."""

from collections.abc import Iterable
from itertools import islice
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qpasses.calibration.equalization import find_producers
from qpasses.calibration.graphs import as_layer
from qpasses.calibration.norm_forms import WideForm, fits, is_static, wide_spec
from qpasses.calibration.ranges import apply_marks
from qpasses.calibration.sampling import sample
from qpasses.calibration.simplify import store_parameters
from qpasses.errors import QPassesError
from qpasses.ir import Program
from qpasses.passes.decompose_norms import norms_to_decompose
from qpasses.passes.norms import forms
from qpasses.passes.norms.builder import NormBuilder
from qpasses.passes.norms.reading import Norm
from qpasses.passes.norms.spelled_out import fuse_rms_norms
from qpasses.tables import FLOAT, TableLike, load_table

SAMPLE_BATCHES = 16


class NormQuantizer(Quantizer):  # type: ignore[misc]
    """Wraps a quantizer for `prepare_pt2e`, in place of `DecomposeNorms`.

    It equalizes the groups of each norm's input, and computes the norm in 16 bits where the table allows.
    The norm's input and output, and the rest of the graph, are quantized as `quantizer` says.

    Args:
        quantizer: Any torchao Quantizer, already configured.
        table: A built-in table's name, a path to one, or a `Table`.
        calibration: Tensors or tuples of positional arguments. Only the first few are read.
    """

    def __init__(self, quantizer: Quantizer, table: TableLike, calibration: Iterable[Any]) -> None:
        if not isinstance(quantizer, Quantizer):
            raise QPassesError(
                f"`quantizer` must be an instance of torchao's Quantizer, not {quantizer!r:.60}."
            )
        if isinstance(calibration, torch.Tensor) or not isinstance(calibration, Iterable):
            raise QPassesError("`calibration` must be an iterable of batches. For one batch, pass [batch].")
        self.quantizer, self.table = quantizer, load_table(table)
        self.batches = list(islice(calibration, SAMPLE_BATCHES))
        if not self.batches:
            raise QPassesError(
                "The calibration data has no batches. If it is a generator, it may be used up."
            )

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        program = Program(model)
        if not self.table.keeps("aten.rms_norm"):
            fuse_rms_norms(program)
        if norms := norms_to_decompose(program, self.table):
            self._rewrite(program, norms)
            store_parameters(model)
            program.touch()
            program.commit()
        transformed: GraphModule = self.quantizer.transform_for_annotation(model)
        return transformed

    def annotate(self, model: GraphModule) -> GraphModule:
        self.quantizer.annotate(model)
        apply_marks(model)
        return model

    def validate(self, model: GraphModule) -> None:
        self.quantizer.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        self.quantizer.prepare_obs_or_fq_callback(model, observers)

    def _rewrite(self, program: Program, norms: list[Norm]) -> None:
        specs = _rehearse(program.module, self.quantizer, {norm.node: norm.input for norm in norms})
        quantized = {
            n.node: n for n in norms if n.dtype == torch.float32 and _is_calibrated(specs.get(n.node))
        }
        precise = {node for node in quantized if specs[node].dtype.itemsize > 1}
        producers = find_producers(program.module, quantized.values(), specs)
        watched = [n for n in norms if n.node in producers or (n.node in precise and is_static(n))]
        probes = {p.layer.node: p.moments.observe for p in producers.values() if p.moments}
        seen = sample(program.module, watched, probes, self.batches)
        wide = wide_spec(self.table)
        for node in producers.keys() & seen.keys():
            quantized[node], seen[node] = producers[node].equalize(quantized[node], seen[node], bool(wide))

        for norm in reversed(norms):  # One norm may be the input of the next.
            node = norm.node
            build = NormBuilder(program, quantized.get(node, norm), self.table)
            if wide and node in quantized and fits(build):
                build.replace(WideForm(build, wide, narrow=node not in precise).best(seen.get(node)))
            elif node in quantized or node.graph is not program.graph:
                build.replace(forms.without_statistics(build))
            elif self.table.runs("aten.rsqrt", FLOAT) and not norm.running:
                build.replace(forms.plain(build))


def _is_calibrated(spec: Any) -> bool:
    return hasattr(spec, "dtype") and not spec.dtype.is_floating_point and not spec.is_dynamic


def _rehearse(module: GraphModule, quantizer: Quantizer, norms: dict[Node, Node]) -> dict[Node, Any]:
    """The spec that a quantizer would give each norm's input and each layer's weight.

    It annotates a copy of the graph in which each norm is an `rsqrt`, since quantizers know no norms.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    operands: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node.target is getitem and node.args[0] in norms:
            copies[node] = copies[node.args[0]]
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta["custom"] = dict(node.meta.get("custom", {}))  # Quantizers write into it.
        if source := norms.get(node):
            operands[node] = copies[source]
            copy.target, copy.args, copy.kwargs = torch.ops.aten.rsqrt.default, (copies[source],), {}
            copy.meta["val"] = source.meta.get("val")
        elif layer := as_layer(node):
            operands[node] = copies[layer.weight]
    quantizer.annotate(GraphModule(module, graph))
    annotations = {node: copies[node].meta.get(Q_ANNOTATION_KEY) for node in operands}
    return {node: found.input_qspec_map.get(operands[node]) for node, found in annotations.items() if found}
