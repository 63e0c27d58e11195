"""Integer inputs and outputs, judged by the ExecuTorch runtime."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import qpasses as qp
from tests.cases import COARSE, FINE, QD, X, fq, q
from tests.oracles import float_graph, pt2e
from tests.programs import assert_same_bits, case, export, outline, run, state


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1)
        self.body = body

    def forward(self, image):
        return self.body(self, image)


class TwoInputs(Net):
    def forward(self, image, depth):
        return {"sum": self.a(image) + self.b(depth), "edges": self.c(image)}


MODELS = {
    "chain": lambda: Net(lambda m, x: m.b(m.a(x).relu())),
    "two users": lambda: Net(lambda m, x: (m.a(x), m.b(x))),
    "residual": lambda: Net(lambda m, x: x + m.a(x)),
    "two inputs": lambda: TwoInputs(None),
}


def quantized(name):
    torch.manual_seed(0)
    inputs = (X(1, 4, 6, 5), X(1, 4, 6, 5) * 9 + 4)[: 1 + (name == "two inputs")]
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True))
    return pt2e(float_graph(MODELS[name]().eval(), inputs), quantizer, [inputs]), inputs


@pytest.mark.parametrize("before_to_edge", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_app_runs_it_with_the_parameters_in_the_file(name, before_to_edge):
    module, inputs = quantized(name)
    program = export(module, inputs)
    encodings = qp.io_encodings(program)
    if before_to_edge:
        qp.QuantizeIO()(program)
    edge = to_edge_transform_and_lower(
        program,
        transform_passes=[qp.QuantizeIO()],
        partitioner=[XnnpackPartitioner()],
        constant_methods=encodings.constant_methods(),
    )
    assert set(outline(edge.exported_program()).split()) == {"executorch_call_delegate", "getitem"}
    assert qp.io_encodings(edge) == encodings
    app = Runtime.get().load_program(edge.to_executorch().buffer)

    def quantize(name, tensor):
        fields = "scale", "zero_point", "quant_min", "quant_max"
        return QD.quantize_per_tensor(
            tensor, *(app.load_method(f"{name}_{f}").execute([])[0] for f in fields), torch.int8
        )

    results = app.load_method("forward").execute([*map(quantize, encodings.inputs, inputs)])
    for name, result, expected in zip(encodings.outputs, results, run(module, inputs), strict=True):
        assert result.dtype == torch.int8
        # XNNPACK rescales in fixed point, which may round a tie the other way.
        assert (result.int() - quantize(name, expected).int()).abs().max() <= 1


@pytest.mark.parametrize("form", ["aten", "edge", "module"])
def test_inputs_and_outputs_by_name_and_position(form):
    module, (image, depth) = quantized("two inputs")
    program = export(module, (image, depth), form=form)
    encodings = qp.io_encodings(program)
    assert list(encodings) == ["image", "depth", "sum", "edges"]
    assert encodings["depth"].scale > 5 * encodings["image"].scale

    def quantize(name, tensor):
        return q(tensor, (encodings[name].scale, encodings[name].zero_point, -128, 127, torch.int8))

    chosen = qp.QuantizeIO(inputs=["depth"], outputs=[1])
    assert chosen(program).modified
    assert not chosen(program).modified
    assert qp.io_encodings(program) == encodings
    total, edges = run(module, (image, depth))
    assert_same_bits(run(program, (image, quantize("depth", depth))), [total, quantize("edges", edges)])


def test_several_methods_have_their_own_names():
    programs = {
        name: export(lambda m, x, e=e: fq(torch.tanh(fq(x, e)), e), (X(),))
        for name, e in (("fine", FINE), ("coarse", COARSE))
    }
    encodings = qp.io_encodings(programs)
    edge = to_edge_transform_and_lower(programs, transform_passes=[qp.QuantizeIO()])
    assert [outline(edge.exported_program(name)) for name in programs] == ["DQ tanh Q"] * 2
    assert dict(qp.io_encodings(edge)) == dict(encodings)
    assert (encodings["fine_xs_0"].scale, encodings["coarse_output_0"].scale) == (FINE[0], COARSE[0])


def test_a_buffer_mutation_is_not_an_output():
    program, (x,) = case("kv_cache_float", "edge")
    output, cache = run(program, (x,))
    qp.QuantizeIO()(program)
    program.validate()
    assert_same_bits(run(program, (q(x),)), [q(output), cache])


def test_an_unused_q_of_an_input_goes_too():
    x = X()
    program = export(lambda m, x: (fq(x, FINE), fq(x).tanh())[1], (x,))
    qp.QuantizeIO()(program)
    assert_same_bits(run(program, (q(x),)), [fq(x).tanh()])


def test_what_is_not_quantized_stays_as_it_is():
    program, (unused, x) = case("unused_input")
    qp.QuantizeIO()(program)
    assert [example.dtype for example in program.example_inputs[0]] == [torch.float32, torch.int8]
    assert_same_bits(run(program, (unused, q(x))), [q(torch.tanh(fq(x)))])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("per_tensor", {"inputs": ["xs0"]}, "no input 'xs0'. Did you mean 'xs_0'"),
        ("per_tensor", {"outputs": [1]}, "no output 1"),
        ("unused_input", {"inputs": [0]}, "'xs_0' has no single encoding: it is read by nothing"),
        ("two_ways_input", {}, "'xs_0' has no single encoding: it is read by 'tanh' .*'sin'"),
        ("input_float_and_quantized", {}, "'sin' as float"),
        ("returned_float_and_quantized", {"outputs": [1]}, "'output_1' does not come from a DQ"),
    ],
)
def test_a_refusal_leaves_the_graph_as_it_was(name, arguments, message):
    program, _ = case(name)
    before = state(program)
    with pytest.raises(qp.QPassesError, match=message):
        qp.QuantizeIO(**arguments)(program)
    assert state(program) == before
