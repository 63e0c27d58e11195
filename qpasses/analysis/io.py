"""A program's inputs and outputs by name, and the encodings in which they are, or can be, integers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.utils import _pytree as pytree

from qpasses.ir import Encoding, Program
from qpasses.ir.uses import Use, agreed_conversion, each, trace

RECORD = "qpasses_io"
"""The key, in the output node's `meta`, that keeps the encodings once a delegate has swallowed the Q/DQ."""


@dataclass(frozen=True)
class IOEncodings(Mapping[str, Encoding]):
    """Maps each input's and output's name to its encoding."""

    inputs: Mapping[str, Encoding]
    outputs: Mapping[str, Encoding]

    def __getitem__(self, name: str) -> Encoding:
        return self.inputs[name] if name in self.inputs else self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.inputs, *self.outputs])

    def __len__(self) -> int:
        return len(self.inputs) + len(self.outputs)

    def constant_methods(self) -> dict[str, Any]:
        """For `constant_methods=`: each `x` gives `x_scale`, `x_zero_point`, `x_quant_min`, `x_quant_max`."""
        fields = "scale", "zero_point", "quant_min", "quant_max"
        return {f"{name}_{field}": getattr(self[name], field) for name in self for field in fields}


def io_encodings(program: Any) -> IOEncodings:
    """The encodings of a program's quantized inputs and outputs, before or after `QuantizeIO` and lowering.

    Takes a GraphModule, an ExportedProgram, a dict of them by method name, or an edge or ExecuTorch program
    manager. With several methods, each name starts with its method's: `encode_x`.
    """
    if hasattr(program, "exported_program") and hasattr(program, "methods"):
        program = {method: program.exported_program(method) for method in sorted(program.methods)}
    methods = program if isinstance(program, Mapping) else {"forward": program}
    inputs: dict[str, Encoding] = {}
    outputs: dict[str, Encoding] = {}
    for method, target in methods.items():
        prefix = f"{method}_" if len(methods) > 1 else ""
        found = read_encodings(Program(target))
        inputs |= {prefix + name: encoding for name, encoding in found.inputs.items()}
        outputs |= {prefix + name: encoding for name, encoding in found.outputs.items()}
    return IOEncodings(inputs, outputs)


def read_encodings(program: Program) -> IOEncodings:
    recorded = program.graph.output_node().meta.get(RECORD, IOEncodings({}, {}))
    inputs = {name: agreed_conversion(uses) for name, (_, uses) in named_inputs(program).items()}
    outputs = {
        name: use.chain[-1].conversion
        for name, (_, use) in named_outputs(program).items()
        if use and use.chain
    }
    return IOEncodings(
        {name: c.encoding for name, c in inputs.items() if c} | dict(recorded.inputs),
        {name: c.encoding for name, c in outputs.items()} | dict(recorded.outputs),
    )


def named_inputs(program: Program) -> dict[str, tuple[Node, list[Use]]]:
    """Each of the caller's inputs, with the uses that read its values."""
    readers = defaultdict(list)
    for use in each(trace(program)):
        if use.source.op == "placeholder" and use.reads_values:
            readers[use.source].append(use)
    return {node.name: (node, readers[node]) for node in program.user_inputs()}


def named_outputs(program: Program) -> dict[str, tuple[int, Use | None]]:
    """Each output that the caller receives: its place among the output node's operands, and its use.

    One under a dict key or a field has that name. The others are `output_0`, `output_1` and so on.
    """
    uses = enumerate(trace(program)[program.graph.output_node()])
    returned = [next(uses) if isinstance(value, Node) else (-1, None) for value in program.outputs()]
    positions = program.user_outputs()
    taken = {node.name for node in program.user_inputs()}
    named: dict[str, tuple[int, Use | None]] = {}
    for index, (position, key) in enumerate(
        zip(positions, _output_keys(program, len(positions)), strict=True)
    ):
        named[key if key and key not in taken | named.keys() else f"output_{index}"] = returned[position]
    return named


def _output_keys(program: Program, count: int) -> list[str]:
    spec = (
        program.exported.call_spec.out_spec
        if program.exported
        else getattr(program.module, "_out_spec", None)
    )
    if spec is None or spec.num_leaves != count:
        return [""] * count
    paths = [path for path, _ in pytree.tree_leaves_with_path(spec.unflatten(list(range(count))))]
    parts = [
        [getattr(step, "key", getattr(step, "name", getattr(step, "idx", ""))) for step in p] for p in paths
    ]
    return ["_".join(map(str, part)) if any(isinstance(p, str) for p in part) else "" for part in parts]
