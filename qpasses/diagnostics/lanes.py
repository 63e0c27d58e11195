"""Runs a quantized graph five ways in step, to tell apart the errors that each layer makes.

    quantized   the graph as it is
    clamped     within this layer, each Q/DQ only clamps
    lenient     the same, but never where the clean value is out of range too
    clean       no activation is quantized anywhere
    halfway     between clean and quantized, for autograd: the slope there best links the two

So a layer answers for the clipping that exact inputs would meet, not for what an earlier fault drives it to.
The first three start alike at each layer and share a tensor until they differ. A convolution runs twice.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.node import map_arg

from qpasses.calibration.graphs import is_a, stored
from qpasses.diagnostics.layers import Call, Layers
from qpasses.diagnostics.rounding import Rounding
from qpasses.ir import aten_op, operands
from qpasses.ir.aliasing import written

aten = torch.ops.aten
_DETACH = {aten.detach.default, aten.detach_.default}


class Lanes(NamedTuple):
    quantized: Any
    clamped: Any
    lenient: Any
    clean: Any
    halfway: Any
    weighted: Call | None = None
    """The last layer whose weights went into `clean` since that was known to be the float model's value."""

    @classmethod
    def of(cls, quantized: Any, clean: Any, halfway: Any, weighted: Call | None = None) -> "Lanes":
        return cls(quantized, quantized, quantized, clean, halfway, weighted)


QUANTIZED, CLAMPED, LENIENT, CLEAN, HALFWAY = range(5)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stem: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *gradients


def graft(value: Tensor, stem: Tensor) -> Any:
    """`value`, with a gradient that goes on to `stem`."""
    if stem.requires_grad and stem.shape == value.shape:
        return _Graft.apply(value, stem)  # type: ignore[no-untyped-call]
    return value.detach().requires_grad_()


class Runner:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.program = layers, layers.flow.program
        self.node: Node | None = None
        """The one being run."""
        graph, rounded = self.program.graph, layers.rounded
        running = {*layers.nodes, graph.output_node()}
        others = (node for node in graph.nodes if node.op != "placeholder" and node not in running)
        self._held = {n: _same(self._constant(n)) for n in others if not running.isdisjoint(n.users)}
        self._state = {n.target: v for n, v in self._held.items() if not self.program.is_constant(n)}
        """The buffers that the graph writes, which carry over from batch to batch."""
        constants = {n: lanes.clean for n, lanes in self._held.items() if self.program.is_constant(n)}
        self._weights = {
            n: x.numel() for n, x in constants.items() if torch.is_tensor(x) and x.is_floating_point()
        }
        """The size of each float constant."""
        self._roundings = {dq: Rounding.of(layers.flow, dq) for dq in rounded}
        self._after_rsqrt = {dq for dq, source in rounded.items() if is_a(source, "aten.rsqrt")}
        plain = {dq for dq, rounding in self._roundings.items() if rounding.is_plain}
        self._steps = [n for n in layers.nodes if not (n.users and plain.issuperset(n.users))]
        self._last_use = {
            source: node
            for node in (*self._steps, graph.output_node())
            for source in (*node.all_input_nodes, rounded.get(node))
        }
        self._written = {node: written(node) for node in self._steps}
        self._quantized_only = _quantized_only(layers)
        self._linear = {n: x for n in self._steps if (x := _linear_input(n, self._weights))}
        self._continued = set(filter(layers.is_continued, self._linear))
        self._values: dict[Any, Lanes] = {}

    def _constant(self, node: Node) -> Any:
        return stored(node) if node.op == "get_attr" else self.program.constant(node)

    def run(self, inputs: list[Any], leave: Callable[[Node, Lanes], Lanes]) -> list[Lanes]:
        """The lanes of each output. `leave` sees each value that leaves a layer, and says what goes on."""
        placeholders = self.program.graph.find_nodes(op="placeholder")
        self._values = self._state | dict(zip(placeholders, map(_same, inputs), strict=True))
        for node in self._steps:
            self.node = node
            lanes = self._round(node) if node in self.layers.rounded else self._call(node)
            self._values[node] = leave(node, lanes) if node in self.layers.exits else lanes
            for source in (*node.all_input_nodes, self.layers.rounded.get(node), node):
                if self._last_use.get(source, node) is node:
                    self._values.pop(source, None)
        outputs = [self._read(n) if isinstance(n, Node) else _same(n) for n in self.program.outputs()]
        for key in self._state:
            lanes = self._values[key]
            self._state[key] = Lanes.of(lanes.quantized, lanes.clean, lanes.clean)
        self._values = {}
        return outputs

    def _read(self, node: Node) -> Lanes:
        return self._values.get(node) or self._values.get(node.target) or self._held[node]

    def _call(self, node: Node) -> Lanes:
        if node in self._quantized_only:
            return Lanes.of(self._apply(node, QUANTIZED), None, None)
        read = {source: self._read(source) for source in node.all_input_nodes}
        seen_later = [self._copy_before_write(n, QUANTIZED, node) for n in self._written[node]]
        results = [self._apply(node, QUANTIZED)]
        for lane in CLAMPED, LENIENT:
            same = not any(seen_later) and all(v[lane] is v[lane - 1] for v in read.values())
            results.append(results[-1] if same else self._write(node, lane))
        if source := self._linear.get(node):
            # The slope is the same everywhere, so one call serves two lanes.
            halfway = self._apply(node, CLEAN, {source: graft(read[source].clean, read[source].halfway)})
            clean = halfway.detach()
            if node in self._continued and clean.shape == results[0].shape:
                halfway = graft(clean.lerp(results[0], 0.5), halfway)
        else:
            clean, halfway = self._write(node, CLEAN), self._write(node, HALFWAY)
        weighted = next((lanes.weighted for lanes in read.values() if lanes.weighted), None)
        # A lone number is a weaker suspect than the weights that came before it. A body may hide any.
        has_weights = any(self._weights.get(n, 0) > (1 if weighted else 0) for n in read)
        if has_weights or isinstance(node.target, HigherOrderOperator):
            weighted = self.layers.owner.get(node, weighted)
        return Lanes._make((*results, clean, halfway, weighted))

    def _write(self, node: Node, lane: int) -> Any:
        for target in self._written[node]:
            self._copy_before_write(target, lane, node)
        return self._apply(node, lane)

    def _apply(self, node: Node, lane: int, instead: dict[Node, Tensor] | None = None) -> Any:
        op, given = aten_op(node.target), instead or {}
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda n: given[n] if n in given else self._read(n)[lane]
        )
        if op in _DETACH:
            return args[0]
        if op is torch.ops.higher_order.cond:  # The op would compile its branches to differentiate them.
            return cast(Any, args[1 if args[0] else 2])(*cast(Any, args[3]))
        return (self.program.module.get_submodule(op) if node.op == "call_module" else op)(*args, **kwargs)

    def _copy_before_write(self, node: Node, lane: int, writer: Node) -> bool:
        """Moves a tensor and its views to new memory, in one lane: the others and autograd share the old.

        Says whether anything will see the write other than through the writer's result.
        """
        target = cast(Tensor, self._read(node)[lane])
        storage = target.untyped_storage()
        live = ((key, lanes[lane]) for key, lanes in self._values.items())
        views = {key: x for key, x in live if isinstance(x, Tensor) and x.untyped_storage() is storage}
        if all(view is target for view in views.values()):
            moved = dict.fromkeys(views, target.clone())
        else:
            base = max(views.values(), key=Tensor.numel)
            whole = base.as_strided((storage.nbytes() // base.element_size(),), (1,), 0).clone()
            moved = {
                key: whole.as_strided(v.shape, v.stride(), v.storage_offset()) for key, v in views.items()
            }
        for key, view in moved.items():
            lanes = self._values[key]
            self._values[key] = Lanes._make((*lanes[:lane], view, *lanes[lane + 1 :]))
        return any(self._last_use.get(key) is not writer for key in views)

    def _round(self, dq: Node) -> Lanes:
        x, rounding = self._read(self.layers.rounded[dq]), self._roundings[dq]
        quantized = rounding.round(x.quantized) if rounding.is_plain else self._apply(dq, QUANTIZED)
        if dq in self._after_rsqrt:  # A quantized norm leaves it to this Q to keep a constant group finite.
            x = x._replace(clean=rounding.cap(x.clean), halfway=rounding.cap(x.halfway))
        others = [*rounding.clamp(x.clamped, x.lenient, x.clean), x.clean, x.halfway]
        if quantized.dtype != x.clean.dtype:
            others = [lane.to(quantized.dtype) for lane in others]
        return Lanes._make((quantized, *others, x.weighted))


def _quantized_only(layers: Layers) -> set[Node]:
    """What the other lanes do without: each Q, what chooses its parameters, and assertions."""
    found: set[Node] = set()
    needed = {*layers.rounded, *layers.rounded.values()}
    for node in reversed(layers.nodes):
        only_for_rounding = all(user in found or user in layers.rounded for user in node.users)
        if only_for_rounding and node not in needed and not written(node):
            found.add(node)
    return found


def _linear_input(node: Node, weights: Container[Node]) -> Node | None:
    """The one operand of a costly op that is linear in it."""
    if not is_a(node, "aten.convolution", "aten.linear", "aten.addmm", "aten.matmul", "aten.mm"):
        return None
    inputs = [source for source in operands(node) if source not in weights]
    return inputs[0] if len(inputs) == 1 else None


def _same(value: Any) -> Lanes:
    if isinstance(value, Tensor):
        value = value.clone() if value.is_inference() else value.detach()
    return Lanes.of(value, value, value)
