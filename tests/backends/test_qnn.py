"""QNN's own pipeline and node builders, with our passes in place of its annotation and folding."""

import pytest
import torch
from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype

import qpasses as qp
from tests.backends import models, qnn_lowering
from tests.cases import CASES, COARSE, FINE, I8, QD, Fn, S, X, fq
from tests.programs import assert_same_bits, case, export, find, fold, lower, outline, run, state

DELEGATE = "executorch_call_delegate getitem"


def outside(program):
    """The ops left outside, and a star for each delegate. Releases differ in their order."""
    return sorted(outline(program).replace(DELEGATE, "*").split())


def built(name):
    model, inputs, _ = CASES[name]()
    return model, *qnn_lowering.lower(model, inputs, ours=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("convnet", QuantDtype.use_8a8w),
        ("convnet", QuantDtype.use_16a4w),
        ("transformer", QuantDtype.use_8a8w),
    ],
)
def test_every_built_tensor_has_the_encoding_that_stock_gives_it(name, dtype):
    model, inputs = models.build(name)
    quantized = qnn_lowering.quantize(model, inputs, dtype)
    program, ours = qnn_lowering.lower(quantized, inputs, ours=True)
    assert outline(program) == DELEGATE
    assert ours == qnn_lowering.lower(quantized, inputs, ours=False)[1]


def test_a_returned_group_weight_is_built_block_wise_and_its_dq_stays_outside():
    model, program, [[_, (op, (_, weight), _), _]] = built("group_weight_returned")
    assert outside(program) == ["*", "DQ"]
    kind, config = weight[2]
    assert (op, kind) == ("FullyConnected", "QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION")
    per_channel = torch.tensor([scale for scale, _ in config["block_scale_offset"]])[:, None]
    steps = torch.tensor(config["block_scales"]).view(4, 2)
    assert ((steps * per_channel - model.s).abs() <= per_channel / 2).all()


@pytest.mark.parametrize(
    ("name", "left", "inside"),
    [
        ("requant_after_sigmoid", "*", ["Quantize Sigmoid Convert Tanh Dequantize"]),
        (
            "requant_two_users",
            "* getitem",
            ["Quantize ElementWiseNeg Convert Tanh Dequantize ElementWiseSin Dequantize"],
        ),
        (
            "requant_three",
            "* Q DQ Q DQ Q DQ *",
            ["Quantize ElementWiseNeg Dequantize", "Quantize Tanh Dequantize"],
        ),
        (
            "two_ways_input",
            "Q Q DQ DQ * getitem",
            ["Quantize Quantize Tanh Dequantize ElementWiseSin Dequantize"],
        ),
        ("float_island", "Q DQ * exp *", ["ElementWiseSin", "Quantize Tanh Dequantize"]),
        ("integer_arithmetic_between", "Q * DQ *", ["Reshape ElementWiseAdd", "Quantize Tanh Dequantize"]),
        ("input_qdq_returned", "Q DQ", []),
    ],
)
def test_what_the_meta_cannot_say_stays_outside_the_delegate(name, left, inside):
    _, program, delegates = built(name)
    assert outside(program) == sorted(left.split())
    assert [" ".join(op for op, _, _ in ops) for ops in delegates] == inside


def test_an_input_quantized_two_ways_reaches_each_op_in_its_own_encoding():
    _, _, [ops] = built("two_ways_input")
    scales = {op: inputs[0][2][1].get("scale") for op, inputs, _ in ops}
    assert (scales["Tanh"], scales["ElementWiseSin"]) == (FINE[0], COARSE[0])


@pytest.mark.parametrize(("name", "scale"), [("two_ways_input", FINE[0]), ("integer_input", 0.05)])
def test_an_op_that_absorbs_an_explicit_dq_still_knows_its_encoding(name, scale):
    program, _ = case(name)
    qp.Pipeline(lower("qnn-htp"))(program)
    assert find(program, "tanh").args[0].meta["quant_attrs"]["scale"] == scale


def test_a_group_weight_is_annotated_and_folded_in_its_own_spelling():
    table = qp.load_table("qnn-htp")
    program, inputs = case("group_weight_returned", "edge", table.preserve_ops())
    expected, scales = run(program, inputs), program.state_dict["s"]
    assert "dequantize_per_channel_group" in program.graph_module.code
    qp.Pipeline(lower(table))(program)

    weight, returned = find(program, "linear").args[1], program.graph.output_node().args[0][1]
    attrs = weight.meta["quant_attrs"]
    assert weight.op == "placeholder"
    assert_same_bits([attrs["scales"], attrs["scale"]], [scales, scales])
    state_of = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    args = torch.fx.node.map_arg(returned.args, lambda node: program.state_dict[state_of[node.name]])
    assert_same_bits(returned.target(*args), expected[1])

    qp.UnfoldQDQ()(program)
    assert_same_bits(run(program, inputs), expected)


def test_a_single_channel_marks_a_multi_output_op_per_tensor():
    def forward(m, x):
        arguments = m.s, m.z, 1, *I8
        return QD.dequantize_per_channel(QD.quantize_per_channel(fq(x).topk(1)[0], *arguments), *arguments)

    model = Fn(forward, s=S(1), z=torch.zeros(1, dtype=torch.int64))
    program = export(model, (X(),))
    qp.AnnotateQuantAttrs("qnn-htp")(program)
    assert find(program, "topk").meta["quant_attrs"]["scale"] == model.s.item()


def test_a_float_weight_with_a_q_per_channel_is_refused():
    def forward(m, x):
        arguments = m.s, m.z, 0, *I8
        return fq(
            torch.nn.functional.linear(
                fq(x), QD.dequantize_per_channel(QD.quantize_per_channel(m.w, *arguments), *arguments)
            )
        )

    program = export(Fn(forward, w=X(8, 8), s=S(8), z=torch.zeros(8, dtype=torch.int64)), (X(),))
    before = state(program)
    with pytest.raises(qp.QPassesError, match=r"'b_w'.*fold_quantize=True"):
        qp.Pipeline(fold("qnn-htp"))(program)
    assert state(program) == before
