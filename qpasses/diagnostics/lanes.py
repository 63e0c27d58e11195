"""Runs a quantized graph four ways in step, to tell apart the errors that each layer makes.

    quantized   the graph as it is
    clipped     within this layer, each Q/DQ only clamps
    unrounded   within this layer, each Q/DQ does nothing
    clean       no activation is quantized anywhere, and autograd is on

The first three start alike at each layer and share a tensor until they differ, so a convolution runs twice.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from qpasses.analysis.dataflow import is_quantize
from qpasses.calibration.graphs import stored
from qpasses.diagnostics.layers import Call, Layers
from qpasses.ir import aten_op, bind

aten = torch.ops.aten


class Lanes(NamedTuple):
    quantized: Any
    clipped: Any
    unrounded: Any
    clean: Any
    weighted: Call | None = None
    """The last layer whose weights went into `clean` since that was known to be the float model's value."""

    @classmethod
    def of(cls, quantized: Any, clean: Any, weighted: Call | None = None) -> "Lanes":
        return cls(quantized, quantized, quantized, clean, weighted)


QUANTIZED, CLIPPED, UNROUNDED, CLEAN = range(4)


class Runner:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.program = layers, layers.flow.program
        self.node: Node | None = None
        """The one being run."""
        graph, running = self.program.graph, {*layers.nodes, self.program.graph.output_node()}
        read = [n for n in graph.nodes if n.op != "placeholder" and n not in running]
        self._constants = {n: _held(self._constant(n)) for n in read if not running.isdisjoint(n.users)}
        self._state = {n.target: v for n, v in self._constants.items() if not self.program.is_constant(n)}
        self._weights = {
            n: v.clean.numel()
            for n, v in self._constants.items()
            if isinstance(v.clean, Tensor) and v.clean.is_floating_point() and self.program.is_constant(n)
        }
        self._last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        self._pair_qs = {self.program.input_of(dq) for dq in layers.rounded}
        # The other lanes read a Q's input when they reach its DQ.
        for dq, source in layers.rounded.items():
            self._last_use[source] = max(dq, self._last_use[source])
        self._values: dict[Any, Lanes] = {}

    def _constant(self, node: Node) -> Any:
        return stored(node) if node.op == "get_attr" else self.program.constant(node)

    def run(self, inputs: list[Any], leave: Callable[[Node, Lanes], Lanes]) -> list[Any]:
        """The lanes of each output. `leave` sees each value that leaves a layer, and says what goes on."""
        placeholders = self.program.graph.find_nodes(op="placeholder")
        self._values = self._state | dict(zip(placeholders, map(_held, inputs), strict=True))
        for self.node in self.layers.nodes:
            node = self.node
            lanes = self._round(node) if node in self.layers.rounded else self._call(node)
            self._values[node] = leave(node, lanes) if node in self.layers.exits else lanes
            for source in (*node.all_input_nodes, self.layers.rounded.get(node), node):
                if self._last_use.get(source, node) is node:  # type: ignore[arg-type]
                    self._values.pop(source, None)
        outputs = [self._read(n) if isinstance(n, Node) else Lanes.of(n, n) for n in self.program.outputs()]
        for key in self._state:
            lanes = self._values[key]
            self._state[key] = Lanes.of(lanes.quantized, pytree.tree_map_only(Tensor, Tensor.detach, lanes.clean))
        self._values = {}
        return outputs

    def _read(self, node: Node) -> Lanes:
        return self._values.get(node) or self._values.get(node.target) or self._constants[node]

    def _call(self, node: Node) -> Lanes:
        operands = {source: self._read(source) for source in node.all_input_nodes}
        quantized = self._apply(node, QUANTIZED)
        if node in self._pair_qs or node.op == "call_module":
            return Lanes.of(quantized, None)
        results = [quantized]
        for lane in CLIPPED, UNROUNDED:
            same = node not in self.layers.owner or all(v[lane] is v[lane - 1] for v in operands.values())
            results.append(results[-1] if same else self._apply(node, lane))
        weighted = next((v.weighted for v in operands.values() if v.weighted), None)
        # A lone number is a weaker suspect than the weights that came before it.
        if any(self._weights.get(source, 0) > bool(weighted) for source in operands) or _has_body(node):
            weighted = self.layers.owner.get(node, weighted)
        return Lanes(*results, self._apply(node, CLEAN), weighted)  # type: ignore[call-arg]

    def _apply(self, node: Node, lane: int) -> Any:
        op = aten_op(node.target)
        if op in (aten.detach.default, aten.detach_.default):
            return self._read(self.program.input_of(node))[lane]
        for target in _written(node):
            self._copy_before_write(self._read(target)[lane], lane)
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: self._read(source)[lane])
        if op is torch.ops.higher_order.cond:  # The op itself would compile its branches to differentiate them.
            return args[1 if args[0] else 2](*args[3])
        return (self.program.module.get_submodule(op) if node.op == "call_module" else op)(*args, **kwargs)

    def _copy_before_write(self, target: Tensor, lane: int) -> None:
        """Moves a tensor and its views to new memory, in one lane. Lanes and autograd share the old."""
        storage = target.untyped_storage()
        # Slicing the base keeps the gradient's way open.
        base = target if target._base is None else target._base
        whole = base.as_strided((storage.nbytes() // base.element_size(),), (1,), 0).clone()
        for key, lanes in self._values.items():
            view = lanes[lane]
            if isinstance(view, Tensor) and view.untyped_storage() is storage:
                moved = whole.as_strided(view.shape, view.stride(), view.storage_offset())
                self._values[key] = lanes._replace(**{lanes._fields[lane]: moved})

    def _round(self, dq: Node) -> Lanes:
        source = self._read(self.layers.rounded[dq])
        quantized = self._apply(dq, QUANTIZED)
        lanes = (self._clamp(source.clipped, self.program.input_of(dq)), source.unrounded, source.clean)
        clipped, unrounded, clean = (x if x.dtype == quantized.dtype else x.to(quantized.dtype) for x in lanes)
        return Lanes(quantized, clipped, unrounded, clean, source.weighted)

    def _clamp(self, x: Tensor, q: Node) -> Tensor:
        """`x` itself if nothing clips. Parameters that are chosen at run time never do."""
        assert is_quantize(q)
        encoding = self.layers.flow.encoding(q)
        if encoding is None or not x.numel():
            return x
        ends = encoding.quant_min, encoding.quant_max
        low, high = ((end - encoding.zero_point * 1.0) * encoding.scale for end in ends)
        if isinstance(low, Tensor) and isinstance(high, Tensor):
            for dim, size in enumerate(encoding.block):
                low, high = (bound.repeat_interleave(size or 1, dim) for bound in (low, high))
            return x.clamp(low.to(x.dtype), high.to(x.dtype))
        least, greatest = map(float, torch.aminmax(x))
        limit = torch.finfo(x.dtype).max
        return x if low <= least and greatest <= high else x.clamp(max(low, -limit), min(high, limit))


def _held(value: Any) -> Lanes:
    if isinstance(value, Tensor):
        value = value.clone() if value.is_inference() else value.detach()
    return Lanes.of(value, value)


def _has_body(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def _written(node: Node) -> Iterator[Node]:
    op = aten_op(node.target)
    if isinstance(op, OpOverload) and op._schema.is_mutable:
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                yield from filter(None, pytree.tree_leaves(bind(node)[argument.name]))
