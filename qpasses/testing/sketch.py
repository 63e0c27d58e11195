"""Writes a program down op by op, and builds what `torch.export` would in a fraction of the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Literal, get_args

import torch
from executorch.exir import EdgeCompileConfig
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.verifier import TrainingIRVerifier
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from qpasses.errors import QPassesError, suggest
from qpasses.ir import ProgramLike, edge_op, qdq_row
from qpasses.ir.values import Faker
from qpasses.testing import scripts

Form = Literal["aten", "edge", "module"]
"""As `torch.export` gives, as `to_edge` gives, or a GraphModule that holds its own weights."""
FORMS: tuple[Form, ...] = get_args(Form)

_KINDS = {
    "parameter": InputKind.PARAMETER,
    "buffer": InputKind.BUFFER,
    "constant": InputKind.CONSTANT_TENSOR,
    "input": InputKind.USER_INPUT,
}


@dataclass(frozen=True, eq=False)
class Value:
    """A future node, with what it holds for the example inputs."""

    name: str
    method: str
    """The `Sketch` method that made it, with `args` and `kwargs`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    real: Any
    fake: Any

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.fake.shape)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Outline:
    """A finished sketch."""

    form: Form
    custom: dict[str, Any] | None
    values: Sequence[Value]
    outputs: Sequence[Value]
    writes: dict[Value, Value]


@dataclass(frozen=True, eq=False)
class Example:
    """A program to try a pass on."""

    build: Callable[[], ProgramLike]
    """Makes the program anew, with tensors of its own."""
    samples: Sequence[tuple[Any, ...]]
    """Flat inputs to run it on. A dynamic program has two, of different sizes."""
    outline: Outline | None = None

    @cached_property
    def program(self) -> ProgramLike:
        return self.build()

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.samples[0]

    @cached_property
    def script(self) -> str:
        return (
            scripts.write(**vars(self.outline)) if self.outline else "# It is the program that was given.\n"
        )

    def __repr__(self) -> str:
        return self.script

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.script)  # Hypothesis would list the fields.


@dataclass
class Sketch:
    """Each op runs as it is added, so later ones can be fitted to real values."""

    form: Form = "aten"
    custom: dict[str, Any] | None = None
    """Every op's `meta["custom"]`, where some quantizers leave a mark."""
    values: list[Value] = field(default_factory=list, init=False)
    _size: torch.SymInt | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise QPassesError(f"There is no form {self.form!r}. {suggest(str(self.form), FORMS)}")
        self._faker = Faker(
            FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        )

    def input(self, tensor: Tensor, dynamic: int | None = None) -> Value:
        """`dynamic` names a dimension of any size. All such dimensions have the same size."""
        if dynamic is None:
            return self._leaf("input", "x", tensor)
        if self._size is None:
            symbols, hint = self._faker.mode.shape_env, tensor.shape[dynamic]
            assert symbols
            symbol = symbols.create_symbol(hint, ConstantSource("size"), DimDynamic.DYNAMIC)
            self._size = symbols.create_symintnode(symbol, hint=hint)  # type: ignore[assignment]
        shape: list[Any] = list(tensor.shape)
        shape[dynamic] = self._size
        fake = self._faker.call(torch.ops.aten.empty.memory_format, (shape,), {"dtype": tensor.dtype})
        return self._add("x", "input", (tensor,), {"dynamic": dynamic}, tensor.clone(), fake)

    def parameter(self, tensor: Tensor) -> Value:
        return self._leaf("parameter", "p", tensor)

    def buffer(self, tensor: Tensor) -> Value:
        return self._leaf("buffer", "b", tensor)

    def constant(self, tensor: Tensor) -> Value:
        return self._leaf("constant", "c", tensor)

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Value:
        """Calls an ATen overload, or `getitem`. An edge program gets the edge op."""
        real_args, real_kwargs = _substitute((args, kwargs), lambda value: value.real)
        real = op(*real_args, **real_kwargs)
        if self._size is None:
            fake = pytree.tree_map_only(Tensor, self._fake, real)
        elif qdq_row(op):
            fake = self._faker.cast(args[0].fake, real.dtype)
        else:
            with enable_python_dispatcher():  # Some ops know symbolic sizes only there.
                fake = self._faker.call(op, *_substitute((args, kwargs), lambda value: value.fake))
        return self._add(_stem(op), "call", (op, *args), kwargs, real, fake)

    def finish(self, *outputs: Value, writes: dict[Value, Value] | None = None) -> Example:
        """`writes` gives buffers their new values."""
        inputs = [value for value in self.values if value.method == "input"]
        samples = [tuple(value.args[0] for value in inputs)]
        if self._size is not None:
            samples.append(tuple(_grown(*value.args, **value.kwargs) for value in inputs))
        outline = Outline(self.form, self.custom, list(self.values), outputs, writes or {})
        return Example(partial(_build, outline, self._faker.mode.shape_env), samples, outline)

    def _fake(self, real: Tensor) -> FakeTensor:
        empty = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
        if self.form == "edge" and real.is_contiguous():  # Eager ops leave odd strides on sizes of 1.
            empty = empty.new_empty(real.shape)
        return FakeTensor(self._faker.mode, empty, real.device)

    def _leaf(self, method: str, stem: str, tensor: Tensor) -> Value:
        return self._add(stem, method, (tensor,), {}, tensor.clone(), self._fake(tensor))

    def _add(self, stem: str, *fields: Any) -> Value:
        self.values.append(Value(f"{stem}_{len(self.values)}", *fields))
        return self.values[-1]


def _stem(op: Any) -> str:
    if row := qdq_row(op):
        return "q" if row[1] else "dq"
    return str(op.__name__).partition(".")[0].strip("_")


def _build(outline: Outline, symbols: ShapeEnv | None) -> ProgramLike:
    outputs, writes = outline.outputs, outline.writes
    graph, nodes, root = Graph(), dict[Value, Node](), torch.nn.Module()
    leaves = [value for method in _KINDS for value in outline.values if value.method == method]
    tensors = {value: value.args[0].clone() for value in leaves}
    tensors |= {v: torch.nn.Parameter(tensors[v], False) for v in leaves if v.method == "parameter"}
    for value in sorted(leaves, key=lambda value: outline.form == "module" and value.method != "input"):
        if outline.form != "module" or value.method == "input":
            nodes[value] = graph.placeholder(value.name)
        else:
            register = root.register_parameter if value.method == "parameter" else root.register_buffer
            register(value.name, tensors[value])
            nodes[value] = graph.create_node("get_attr", value.name)
    for value in outline.values:
        if value.method == "call":
            (op, *args), kwargs = _substitute((value.args, value.kwargs), nodes.__getitem__)
            op = edge_op(op) if outline.form == "edge" else op
            nodes[value] = graph.create_node("call_function", op, tuple(args), kwargs, value.name)
            if outline.custom:
                nodes[value].meta["custom"] = dict(outline.custom)
        nodes[value].meta["val"] = value.fake
    if outline.form != "edge":  # Until `to_edge`, a write is an op.
        for buffer, new in writes.items():
            node = graph.call_function(torch.ops.aten.copy_.default, (nodes[buffer], nodes[new]))
            node.meta["val"] = buffer.fake
        writes = {}
    graph.output(tuple(nodes[value] for value in (*writes.values(), *outputs)))
    if outline.form == "module":
        return GraphModule(root, graph)

    inputs = tuple(tensors[value] for value in leaves if value.method == "input")
    call = ModuleCallSignature([], [], pytree.tree_structure((inputs, {})), pytree.tree_structure(outputs))
    return ExportedProgram(
        root,
        graph,
        _signature(leaves, outputs, writes),
        state_dict={v.name: tensors[v] for v in leaves if v.method in ("parameter", "buffer")},
        range_constraints=dict(symbols.var_to_range) if symbols else {},
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=(inputs, {}),
        constants={value.name: tensors[value] for value in leaves if value.method == "constant"},
        verifiers=[_edge_verifier() if outline.form == "edge" else TrainingIRVerifier],
    )


def _signature(
    leaves: list[Value], outputs: Sequence[Value], writes: dict[Value, Value]
) -> ExportGraphSignature:
    inputs = [
        InputSpec(
            _KINDS[value.method],
            TensorArgument(value.name),
            target=None if value.method == "input" else value.name,
            persistent=value.method == "buffer" or None,
        )
        for value in leaves
    ]
    written = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(v.name), b.name) for b, v in writes.items()
    ]
    returned = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(value.name), None) for value in outputs]
    return ExportGraphSignature(inputs, written + returned)


@cache
def _edge_verifier() -> Any:
    # As for a backend that preserves ops, or takes Q/DQ outside the core set.
    return EXIREdgeDialectVerifier(EdgeCompileConfig(_check_ir_validity=False), class_only=True)


def _substitute(arguments: Any, replace: Callable[[Value], Any]) -> Any:
    return map_aggregate(arguments, lambda item: replace(item) if isinstance(item, Value) else item)


def _grown(tensor: Tensor, dynamic: int | None = None) -> Tensor:
    return tensor if dynamic is None else torch.cat([tensor.narrow(dynamic, -1, 1), tensor], dynamic)
