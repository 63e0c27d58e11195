"""One view of a GraphModule or an ExportedProgram, ATen or edge."""

from collections.abc import Hashable
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from qpasses.errors import QPassesError
from qpasses.ir.aliasing import overwritten
from qpasses.ir.bodies import Call, add_placeholder, calls_in
from qpasses.ir.families import Conversion, qdq_row
from qpasses.ir.guard import FoldedProgram, recompile, set_guard
from qpasses.ir.ops import aten_op, bind, is_edge
from qpasses.ir.values import Faker, in_dependency_order

ProgramLike = GraphModule | ExportedProgram

_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Program:
    """Constants, signatures, control-flow bodies and `meta["val"]`, wherever the target keeps them.

    Reading changes nothing. After editing, call `touch`, and `commit` once at the end.
    `exported` is the program that holds the weights of a GraphModule whose weights are placeholders.
    """

    def __init__(self, target: ProgramLike, exported: ExportedProgram | None = None) -> None:
        # A host that passes only the module also keeps the signature, and allows no new inputs.
        self._lifts = isinstance(target, ExportedProgram)
        if isinstance(target, ExportedProgram):
            exported = target
            target = exported.graph_module
        if not isinstance(target, GraphModule):
            raise QPassesError(
                f"Expected a GraphModule or an ExportedProgram, not {type(target).__name__}. "
                "Use torch.export.export(model, inputs), or .exported_program() of an edge manager."
            )
        self.module: GraphModule = target
        self.exported = exported
        self.facts: dict[Hashable, Any] = {}
        """Analyses of the graph as it stands, for the next pass to reuse. An edit clears them."""
        self.modules = {target.graph: target}
        self._callers: dict[Graph, Call] = {}
        pending = [target]
        while pending:
            for call in calls_in(pending.pop()):
                pending += call.bodies
                self.modules |= {body.graph: body for body in call.bodies}
                self._callers |= {body.graph: call for body in call.bodies}
        self._inferred: dict[Node, Any] = {}
        self._conversions: dict[Node, Conversion | None] = {}
        self._evaluated: dict[Node, Any] = {}
        self._constant: dict[Node, bool] = {}
        self._holders: dict[Graph, dict[int, Node]] = {}
        self._edited = False

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, then every control-flow body."""
        return list(self.modules)

    def nodes(self) -> list[Node]:
        return list(chain.from_iterable(graph.nodes for graph in self.modules))

    @cached_property
    def is_edge(self) -> bool:
        return any(is_edge(node.target) for graph in self.modules for node in graph.nodes)

    def user_inputs(self) -> list[Node]:
        return [node for node in self.graph.find_nodes(op="placeholder") if node.name not in self._state]

    def outputs(self) -> list[Any]:
        """Everything that the main graph returns, flattened: nodes, numbers and None."""
        return tree_leaves(self.graph.output_node().args[0])

    def user_outputs(self) -> list[int]:
        """The positions in `outputs` that the caller receives, unlike the new values of buffers."""
        if self.exported is None:
            return list(range(len(self.outputs())))
        specs = self.exported.graph_signature.output_specs
        return [position for position, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]

    # Shapes and dtypes

    @cached_property
    def faker(self) -> Faker:
        values = (node.meta.get("val") for node in self.graph.nodes)
        modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
        return Faker(next(modes, None) or FakeTensorMode(allow_non_fake_inputs=True))

    def val(self, node: Node) -> Any:
        """A node's fake value. It is worked out where `meta` lacks it, as on `convert_pt2e`'s Q/DQ."""
        if "val" in node.meta:
            return node.meta["val"]
        if node not in self._inferred:
            for unknown in in_dependency_order(node, lambda n: "val" in n.meta or n in self._inferred):
                self._inferred[unknown] = self._infer(unknown)
        return self._inferred[node]

    def _infer(self, node: Node) -> Any:
        if node.op == "placeholder":
            raise QPassesError(f"Input {node.name!r} has no meta['val']. Make the graph with torch.export.")
        if node.op == "get_attr":
            value = self._stored(node)
            return self.faker.tensor(value) if isinstance(value, Tensor) else None
        if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
            return None
        if conversion := self.conversion(node):
            dtype = conversion.encoding.dtype if conversion.quantizes else conversion.encoding.float_dtype
            return self.faker.cast(self.val(self.input_of(node)), dtype)
        args, kwargs = map_arg((node.args, node.kwargs), self.val)
        return self.faker.call(node.target, args, kwargs)

    # Constants

    @cached_property
    def _state(self) -> dict[str, str]:
        """The placeholders that hold weights, each with its key."""
        specs = self.exported.graph_signature.input_specs if self.exported else []
        return {spec.arg.name: str(spec.target) for spec in specs if spec.kind in _STATE}

    def overwritten(self, graph: Graph) -> set[Node]:
        """The values that change after they are computed or passed in."""
        if (key := ("overwritten", graph)) not in self.facts:
            stale = overwritten(graph)
            # Each mention of an attribute is a node of its own.
            keys = {node.target for node in stale if node.op == "get_attr"}
            self.facts[key] = stale | {
                n for n in graph.find_nodes(op="get_attr", sort=False) if n.target in keys
            }
        return self.facts[key]  # type: ignore[no-any-return]

    @cached_property
    def _mutated(self) -> set[str | None]:
        specs = self.exported.graph_signature.output_specs if self.exported else []
        return {spec.target for spec in specs if spec.kind != OutputKind.USER_OUTPUT}

    def is_mutated(self, placeholder: Node) -> bool:
        return placeholder.name in self._mutated or placeholder in self.overwritten(placeholder.graph)

    def _stored(self, node: Node) -> Any:
        """The tensor behind a placeholder or an attribute, or None if the caller passes it."""
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self.modules[node.graph])
        if call := self._callers.get(node.graph):
            outer = call.captured(node)
            return self.constant(outer) if outer else None
        key = self._state.get(node.name)
        if self.exported is None or key is None or key in self._mutated:
            return None
        return self.exported.state_dict.get(key, self.exported.constants.get(key))

    def is_constant(self, node: Node) -> bool:
        """Whether a node is a weight that nothing writes, or a pure function of such weights."""
        if node not in self._constant:
            stale = self.overwritten(node.graph)
            for n in in_dependency_order(node, self._constant.__contains__):
                if n.op == "call_function":
                    known = _is_pure(n.target) and all(self._constant[i] for i in n.all_input_nodes)
                else:
                    stored = self._stored(n) if n.op in ("placeholder", "get_attr") else None
                    if known := isinstance(stored, Tensor) and n not in stale:
                        self._evaluated[n] = stored
                self._constant[n] = known and n not in stale
        return self._constant[node]

    def constant(self, node: Node) -> Any:
        """A constant node's real value, or None for any other node. It is shared: never write to it."""
        if self.is_constant(node) and node not in self._evaluated:
            for n in in_dependency_order(node, self._evaluated.__contains__):
                args, kwargs = map_arg((n.args, n.kwargs), self._evaluated.__getitem__)
                with torch.no_grad():
                    self._evaluated[n] = aten_op(n.target)(*args, **kwargs)
        return self._evaluated.get(node)

    def add_constant(self, tensor: Tensor, name: str, before: Node) -> Node:
        """A node that holds `tensor` and that `before` can read. A placeholder that holds it is reused."""
        graph = before.graph
        if graph not in self._holders:
            inputs = graph.find_nodes(op="placeholder") if self.exported or graph in self._callers else []
            self._holders[graph] = {id(self.constant(n)): n for n in inputs if self.is_constant(n)}
        holders = self._holders[graph]
        if id(tensor) in holders and not holders[id(tensor)]._erased:
            return holders[id(tensor)]
        if call := self._callers.get(graph):
            node = call.capture(self.add_constant(tensor, name, call.node))[graph]
        elif self.exported and self._lifts:
            node = self._add_lifted(self.exported, tensor, name)
        else:
            return self._add_attribute(tensor, name, before)
        self._constant[node], self._evaluated[node], holders[id(tensor)] = True, tensor, node
        return node

    def _add_lifted(self, exported: ExportedProgram, tensor: Tensor, name: str) -> Node:
        specs = exported.graph_signature.input_specs
        # Weights come before the caller's inputs, which are few: count those.
        position = len(specs)
        while position and specs[position - 1].kind == InputKind.USER_INPUT:
            position -= 1
        following = self._first_after_weights
        with self.graph.inserting_before(following):
            node = add_placeholder(self.graph, f"c_{name}", self.faker.tensor(tensor))
        key = f"qpasses_{node.name}"
        while key in exported.constants:  # Programs derived from one another share this dict.
            key += "_"
        exported.constants[key] = tensor
        specs.insert(position, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), key))
        self._state[node.name] = key
        return node

    @property
    def _first_after_weights(self) -> Node:
        if "boundary" not in self.facts or self.facts["boundary"]._erased:
            self.facts["boundary"] = next(node for node in self.graph.nodes if node.name not in self._state)
        return self.facts["boundary"]  # type: ignore[no-any-return]

    @cached_property
    def _buffer_names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.module.named_buffers()}

    def _add_attribute(self, tensor: Tensor, name: str, before: Node) -> Node:
        if id(tensor) not in self._buffer_names:
            key = f"qpasses_{name}_{len(self._buffer_names)}"
            while hasattr(self.module, key):
                key += "_"
            self.module.register_buffer(key, tensor)
            self._buffer_names[id(tensor)] = key
        with self.graph.inserting_before(before):
            node = self.graph.create_node("get_attr", self._buffer_names[id(tensor)])
        node.meta["val"] = self.faker.tensor(tensor)
        return node

    # Q/DQ

    @staticmethod
    def input_of(node: Node) -> Node:
        """An op's first argument."""
        return node.args[0] if node.args else next(iter(bind(node).values()))  # type: ignore[return-value]

    def conversion(self, node: Node) -> Conversion | None:
        """What a Q or DQ node does. None for other nodes, and if its parameters come at run time."""
        if qdq_row(node.target) is None:
            return None
        if node not in self._conversions:
            self._conversions[node] = self._read(node)
        return self._conversions[node]

    def _read(self, node: Node) -> Conversion | None:
        arguments = bind(node)
        value = self.val(arguments.pop(next(iter(arguments))))
        for name, argument in arguments.items() if len(node._input_nodes) > 1 else ():
            if isinstance(argument, Node) and self.is_constant(argument):
                arguments[name] = self.constant(argument)
            elif isinstance(argument, Node) or (isinstance(argument, list) and Node in map(type, argument)):
                return None
        try:
            return Conversion.read(node.target, arguments, value.shape, value.dtype)
        except QPassesError as error:
            raise QPassesError(f"Node {node.name!r}: {error}") from None

    # Editing

    def erase(self, *nodes: Node) -> None:
        """Removes those of `nodes` that are unused, then the pure nodes that only they used. Inputs stay."""
        pending, asked = list(nodes), set(nodes)
        while pending:
            dead = pending.pop()
            if not dead.users and not dead._erased and (dead in asked or _is_removable(dead)):
                pending += dead._input_nodes
                dead.graph.erase_node(dead)

    def touch(self) -> None:
        """Notes that nodes or edges changed."""
        self._edited = True
        self.facts.clear()

    def reload(self) -> None:
        """Forgets all that is known, after edits that did not go through this view."""
        fresh = Program(self.exported if self.exported and self._lifts else self.module, self.exported)
        self.__dict__ = vars(fresh)
        self.touch()

    def set_folded(self, folded: bool) -> None:
        set_guard(self.module, folded)
        if type(self.exported) in (ExportedProgram, FoldedProgram):
            self.exported.__class__ = FoldedProgram if folded else ExportedProgram

    def commit(self) -> None:
        """Brings the signature and the generated code up to date with the edits."""
        if not self._edited:
            return
        if self.exported:
            # In place, since ExecuTorch's hosts pass a shallow copy, which shares the graph.
            specs = self.exported.graph_signature.output_specs
            for spec, node in zip(specs, self.outputs(), strict=True):
                if not isinstance(spec.arg, ConstantArgument):
                    spec.arg = type(spec.arg)(node.name)
        recompile(self.module)
        self._edited = False


@cache
def _is_pure(op: Any) -> bool:
    op = aten_op(op)
    if not isinstance(op, OpOverload):
        return op is getitem
    writes = op._schema.is_mutable and op is not torch.ops.aten.detach_.default
    return not writes and torch.Tag.nondeterministic_seeded not in op.tags and bool(op._schema.returns)


def _is_removable(node: Node) -> bool:
    return node.op == "get_attr" or (node.op == "call_function" and _is_pure(node.target))
