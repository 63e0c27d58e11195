"""Gives a program integer inputs and outputs.

    x -> Q -> DQ -> op -> Q -> DQ -> out        becomes        x -> DQ -> op -> Q -> out

The caller then quantizes and dequantizes, with the parameters that `io_encodings` gives. The new values of
mutated buffers are not outputs, and stay as they are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from qpasses.analysis.integer_ops import holds_floats
from qpasses.analysis.io import RECORD, named_inputs, named_outputs, read_encodings
from qpasses.errors import QPassesError, suggest
from qpasses.ir import Conversion, Program, aten_op, operands, qdq_row
from qpasses.ir.ops import set_operands
from qpasses.ir.uses import Use, agreed_conversion
from qpasses.passes.base import Edit, Pass

T = TypeVar("T")
Choice = Sequence[str | int] | str | int | None


@dataclass(frozen=True, eq=False)
class QuantizeIO(Pass):
    """`inputs` and `outputs` list names or positions. None stands for all that the graph quantizes."""

    inputs: Choice = None
    outputs: Choice = None

    def plan(self, program: Program) -> Edit | None:
        inputs = {
            node: (conversion, uses)
            for name, (node, uses) in _chosen(named_inputs(program), self.inputs, "input").items()
            if (conversion := self._input_conversion(program, name, node, uses))
        }
        outputs = {}
        for name, (position, use) in _chosen(named_outputs(program), self.outputs, "output").items():
            if use and use.dequantized:
                outputs[position] = use
            elif self.outputs is not None and not (use and _holds_integers(program, use)):
                raise QPassesError(
                    f"Output {name!r} does not come from a DQ with constant parameters. "
                    "Quantize the op that gives it, or leave it out of `outputs`."
                )
        if not inputs and not outputs:
            return None
        encodings = read_encodings(program)

        def edit() -> None:
            program.erase(*(node for node in program.nodes() if qdq_row(node.target)))  # Those unused.
            _return_integers(program, outputs)
            for node, (conversion, uses) in inputs.items():
                _take_integers(program, node, conversion, uses)
            program.graph.output_node().meta[RECORD] = encodings

        return edit

    def _input_conversion(
        self, program: Program, name: str, node: Node, uses: list[Use]
    ) -> Conversion | None:
        if not holds_floats(program.val(node)):
            return None
        conversion = agreed_conversion(uses)
        if conversion and not program.is_mutated(node):
            return conversion
        if self.inputs is None and not any(use.chain for use in uses):
            return None
        readers = dict.fromkeys(
            f"{u.consumer.name!r} as {u.chain[0].name if u.chain else 'float'}" for u in uses
        )
        fault = (
            "the program writes to it" if conversion else f"it is read by {', '.join(readers) or 'nothing'}"
        )
        raise QPassesError(
            f"Input {name!r} has no single encoding: {fault}. Quantize all its readers alike, "
            "or list the other inputs in `inputs`."
        )


def _holds_integers(program: Program, use: Use) -> bool:
    return bool(use.chain) or not holds_floats(program.val(use.source))


def _chosen(named: Mapping[str, T], choice: Choice, kind: str) -> Mapping[str, T]:
    if choice is None:
        return named
    names, chosen = list(named), {}
    for key in [choice] if isinstance(choice, str | int) else choice:
        name = names[key] if isinstance(key, int) and -len(names) <= key < len(names) else key
        if not isinstance(name, str) or name not in named:
            raise QPassesError(f"The program has no {kind} {key!r}. {suggest(str(key), names)}")
        chosen[name] = named[name]
    return chosen


def _return_integers(program: Program, outputs: Mapping[int, Use]) -> None:
    output = program.graph.output_node()
    before = operands(output)
    set_operands(output, [program.input_of(n) if i in outputs else n for i, n in enumerate(before)])
    if "val" in output.meta:
        output.meta["val"] = torch.fx.node.map_arg(output.args[0], program.val)
    for position in outputs:
        program.erase(before[position])


def _take_integers(program: Program, node: Node, conversion: Conversion, uses: list[Use]) -> None:
    for quantize in dict.fromkeys(use.nodes[0] for use in uses):
        assert quantize
        quantize.replace_all_uses_with(node)
        program.erase(quantize)
    for user in list(node.users):
        if aten_op(user.target) is torch.ops.aten._assert_tensor_metadata.default:  # It expects floats.
            program.erase(user)
    node.meta["val"] = program.faker.cast(program.val(node), conversion.encoding.dtype)
    node.meta.pop("tensor_meta", None)
    if program.exported and program.exported.example_inputs:
        examples, spec = pytree.tree_flatten(program.exported.example_inputs)
        position = program.user_inputs().index(node)
        examples[position] = aten_op(conversion.op)(examples[position], **conversion.arguments)
        program.exported._example_inputs = spec.unflatten(examples)
