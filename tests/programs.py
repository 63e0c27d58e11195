"""Exporting, running and comparing the programs that tests work on."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  (registers the embedding ops)
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

import qpasses as qp
from qpasses.ir import Program, qdq_row
from tests.cases import CASES, Fn, kwargify


def edge_form(program, preserve=()):
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=list(preserve))
    return to_edge(program, compile_config=config).exported_program()


def export(model, inputs, dynamic_shapes=None, form="aten", preserve=()):
    """A Module, or a function of `(self, *inputs)`, as an "aten" or "edge" program, or as a "module"."""
    model = model if isinstance(model, torch.nn.Module) else Fn(model)
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    if form == "edge":
        return edge_form(program, preserve)
    if form == "keywords":
        return kwargify(program.module())
    return program.module() if form == "module" else program


def case(name, form="aten", preserve=()):
    model, inputs, dynamic_shapes = CASES[name]()
    return export(model, inputs, dynamic_shapes, form, preserve), inputs


def run(program, inputs):
    """The outputs and the buffers' new values, with the buffers then put back."""
    module = program.module() if isinstance(program, ExportedProgram) else program
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.no_grad():
        results = [value.clone() for value in tree_leaves(module(*inputs))]
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                results.append(buffer.clone())
                buffer.copy_(before)
    return results


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def fold(table="generic"):
    return [qp.AnnotateQuantAttrs(table), qp.FoldQDQ(table)]


def lower(table="generic"):
    return [*fold(table), qp.InsertIOQDQ(table)]


def outline(program):
    """The ops in order, as one line: "Q tanh DQ"."""

    def word(node):
        if row := qdq_row(node.target):
            return "Q" if row[1] else "DQ"
        return node.target.__name__.removeprefix("aten.").split(".")[0].removesuffix("_copy")

    return " ".join(word(node) for node in Program(program).nodes() if node.op == "call_function")


def find(program, word):
    """The one node of an op."""
    nodes = [node for node in Program(program).nodes() if node.op == "call_function"]
    (node,) = [node for node, name in zip(nodes, outline(program).split(), strict=True) if name == word]
    return node


def state(program):
    """Everything that a refused pass must leave as it was."""
    view = Program(program)
    nodes = [(node.format_node(), sorted(node.meta), str(node.meta.get("val"))) for node in view.nodes()]
    extras = (
        (program.graph_signature, sorted(program.constants))
        if view.exported
        else sorted(program.state_dict())
    )
    return type(program), view.module.code, nodes, str(extras)
