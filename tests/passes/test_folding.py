"""What folding removes, what it leaves, and what it refuses."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch.fx.passes.utils.fuser_utils import fuse_as_graphmodule

import qpasses as qp
from tests.cases import COARSE, FINE, I8, I16, QD, Fn, S, W, X, Z, dq, fq, q
from tests.programs import assert_same_bits, case, export, find, fold, lower, outline, run, state


@pytest.mark.parametrize(
    ("name", "folded", "bounded"),
    [
        ("per_tensor", "tanh", "Q tanh DQ"),
        ("group_activation", "tanh", "Q tanh DQ"),
        ("pt2e_static", "linear tanh linear", "Q linear tanh linear DQ"),
        ("per_channel_scale_computed", "linear", "Q linear DQ"),
        ("weight_returned", "tanh", "Q tanh DQ DQ"),
        ("topk_indices", "topk getitem getitem", "Q topk getitem getitem DQ"),
        ("two_ways_input", "tanh sin", "Q tanh Q sin DQ DQ"),
        ("two_ways_activation", "Q DQ neg tanh sin", "Q DQ neg Q tanh Q sin DQ DQ"),
        ("integer_input", "tanh", "tanh DQ"),
        ("integer_output", "tanh", "Q tanh"),
        ("integer_arithmetic_between", "Q add tanh", "Q add tanh DQ"),
        ("float_island", "Q DQ sin exp tanh", "Q DQ sin exp Q tanh DQ"),
        ("requant_three", "neg tanh", "Q neg DQ Q DQ Q tanh DQ"),
        ("requant_two_users", "neg tanh sin", "Q neg DQ Q tanh sin DQ DQ"),
        ("cond_body", "cond getitem tanh sin", "cond getitem Q tanh DQ Q sin DQ"),
        ("same_operand_twice", "mul", "Q mul DQ"),
        ("pt2e_float_residual", "linear Q DQ add", "Q linear DQ add"),
    ],
)
def test_qdq_remain_only_at_boundaries_and_where_encodings_change(name, folded, bounded):
    program, _ = case(name)
    assert qp.Pipeline(fold())(program).modified
    assert outline(program) == folded
    qp.InsertIOQDQ("generic")(program)
    assert outline(program) == bounded
    assert not qp.Pipeline(lower())(program).modified


def test_a_linear_that_to_edge_decomposed_still_folds():
    model = Fn(
        lambda m, x: fq(F.linear(fq(x), QD.dequantize_per_channel(m.w, m.s, None, 0, *I8), m.b).relu()),
        w=W(8, 8),
        s=S(8),
        b=X(8),
    )
    program = export(model, (X(2, 4, 8),), form="edge")
    qp.Pipeline(lower())(program)
    assert outline(program) == "Q view permute addmm view relu DQ"


def test_the_same_encoding_twice_needs_no_requantization():
    program = export(lambda m, x: fq(torch.sin(fq(fq(torch.tanh(fq(x)))))), (X(),))
    qp.Pipeline(lower())(program)
    assert outline(program) == "Q tanh sin DQ"


def test_an_op_that_the_table_lacks_stays_in_float():
    program = export(lambda m, x: fq(F.layer_norm(fq(torch.tanh(fq(x))), (8,))), (X(),))
    reasons = qp.FoldQDQ("tosa").explain(program)
    assert len(reasons) == 2
    assert all("does not run aten.layer_norm" in reason for reason in reasons.values())
    qp.Pipeline(lower("tosa"))(program)
    assert outline(program) == "Q tanh DQ layer_norm Q DQ"


def test_each_use_has_its_own_encoding():
    program, _ = case("cat_mixed_encodings")
    code = program.graph_module.code
    qp.AnnotateQuantAttrs("generic")(program)
    annotation = find(program, "cat").meta["qpasses"]
    assert [encoding.scale for encoding in annotation.inputs] == [FINE[0], COARSE[0]]
    assert annotation.output.encoding == qp.Encoding(torch.int8, -128, 127, 0.05, 3)
    assert program.graph_module.code == code


def test_integer_ops_have_integer_vals_until_unfolded():
    program, _ = case("topk_indices")
    qp.Pipeline(lower())(program)
    assert [value.dtype for value in find(program, "topk").meta["val"]] == [torch.int8, torch.int64]
    qp.UnfoldQDQ()(program)
    assert [value.dtype for value in find(program, "topk").meta["val"]] == [torch.float32, torch.int64]


def test_an_int8_cat_feeding_an_int16_add_is_requantized():
    shifted = (0.05, 102, *I8)

    def forward(m, x, y):
        joined = fq(torch.cat([fq(x, shifted), fq(y, shifted)]), shifted)
        return fq(fq(joined, I16) + fq(torch.cat([x, y]), I16), I16)

    inputs = X(), X()
    program = export(forward, inputs)
    expected = run(program, inputs)
    qp.Pipeline(lower())(program)
    requantize = find(program, "add").args[0]
    assert (requantize.args[1:], requantize.args[0].args[1:]) == (I16, shifted)
    qp.UnfoldQDQ()(program)
    assert_same_bits(run(program, inputs), expected)


def test_an_add_with_a_float_operand_is_not_folded():
    program = export(lambda m, x, y: fq(fq(x) + y), (X(), X()))
    assert all(
        "operand 'xs_1' is not quantized" in why for why in qp.FoldQDQ("generic").explain(program).values()
    )
    qp.Pipeline(fold())(program)
    assert outline(program) == "Q DQ add"


@pytest.mark.parametrize("last", [lambda t: t.view(8, 4), lambda t: t.permute(1, 0)])
@pytest.mark.parametrize("requantized", [True, False])
def test_a_region_that_ends_in_a_move_gets_a_dq(last, requantized):
    def forward(m, x):
        moved = last(fq(torch.tanh(fq(torch.neg(fq(x))))))
        return fq(torch.sin(fq(moved) if requantized else moved))

    module = export(forward, (X(),), form="edge").graph_module
    qp.Pipeline(fold())(module)
    region, *_ = fuse_as_graphmodule(
        module, [n for n in module.graph.nodes if n.op == "call_function"][1:3], "region"
    )
    qp.InsertIOQDQ("generic")(region)
    assert outline(region) in ("Q tanh view DQ", "Q tanh permute DQ")
    qp.UnfoldQDQ()(region)
    x = X()
    assert_same_bits(run(region, (x,)), [last(fq(torch.tanh(fq(x))))])


def test_an_fp16_cat_gives_out_dtype_to_the_dq_alone():
    def half(x):
        return dq(q(x), out_dtype=torch.float16)

    inputs = tuple(X().half() for _ in range(6))
    program = export(lambda m, *xs: half(torch.cat([half(x) for x in xs])), inputs)
    qp.Pipeline(lower())(program)
    assert outline(program) == "Q Q Q Q Q Q cat DQ"
    assert [node.kwargs for node in find(program, "cat").args[0]] == [{}] * 6
    assert find(program, "DQ").kwargs == {"out_dtype": torch.float16}


@pytest.mark.parametrize("form", ["aten", "edge", "module"])
def test_a_folded_graph_refuses_to_run(form):
    program, inputs = case("per_tensor", form)
    qp.Pipeline(fold())(program)
    modules = [program] if form == "module" else [program.graph_module, program.module()]
    for module in [*modules, copy.deepcopy(modules[0])]:
        with pytest.raises(qp.QPassesError, match="UnfoldQDQ"):
            module(*inputs)


def test_a_folded_program_is_saved_only_once_unfolded():
    program, inputs = case("per_channel_weight")
    expected, file = run(program, inputs), io.BytesIO()
    qp.Pipeline(lower())(program)
    with pytest.raises(RuntimeError, match="UnfoldQDQ"):
        torch.export.save(program, io.BytesIO())
    qp.UnfoldQDQ()(program)
    torch.export.save(program, file)
    assert_same_bits(run(torch.export.load(file), inputs), expected)


def test_a_folded_graph_shows_its_true_code():
    program, _ = case("per_tensor")
    qp.Pipeline(fold())(program)
    assert "tanh" in program.graph_module.code
    assert "quantize_per_tensor" not in program.graph_module.code


def test_a_folded_program_passes_the_strict_edge_verifier():
    program = to_edge(case("per_channel_weight")[0]).exported_program()
    qp.Pipeline(lower())(program)
    program.validate()


def pool(scale):
    return lambda m, x: q(F.max_pool2d(dq(x, (scale, 0, *I8)), 2), (scale, 0, *I8))


def channels(count):
    return Fn(lambda m, x: QD.dequantize_per_channel(x, m.s, m.z, 0, *I8), s=S(count), z=Z(count))


@pytest.mark.parametrize(
    ("make", "earlier", "refused", "message"),
    [
        ("per_tensor", [], qp.FoldQDQ("generic"), "'tanh' has no annotations.*Run AnnotateQuantAttrs"),
        ("per_tensor", [], qp.InsertIOQDQ("generic"), "Run AnnotateQuantAttrs"),
        ("per_tensor", fold()[:1], qp.InsertIOQDQ("generic"), "'tanh' is not folded.*Run FoldQDQ"),
        ("per_tensor", fold()[:1], qp.FoldQDQ("tosa"), "no annotations for table 'tosa'"),
        ("per_tensor", fold(), qp.InsertIOQDQ("tosa"), "folded for table 'generic'"),
        ("per_tensor", fold(), qp.QuantizeIO(), "cannot edit a folded graph.*UnfoldQDQ"),
        (
            "per_tensor",
            fold("xnnpack")[:1],
            qp.FoldQDQ("xnnpack"),
            "explicit Q/DQ nodes, such as 'quantize_per",
        ),
        ("per_tensor", [], qp.Pipeline(lower("vulkan")), "explicit Q/DQ"),
        ("group_weight", [], qp.AnnotateQuantAttrs("ethos-u55"), "'dequantize_per_channel_group'.*one of"),
        ("affine_weight", [], qp.AnnotateQuantAttrs("qnn-htp"), "asymmetric int8 .* per group"),
        (pool(-0.1), [], qp.AnnotateQuantAttrs("generic"), "'dequantize_per_tensor': A scale is -0.1"),
        (pool(float("inf")), [], qp.AnnotateQuantAttrs("generic"), "A scale is inf"),
        (
            channels(3),
            [],
            qp.AnnotateQuantAttrs("generic"),
            r"shape \[3\] do not fit a tensor of shape \[1, 4, 4\]",
        ),
    ],
)
def test_a_refusal_leaves_the_graph_as_it_was(make, earlier, refused, message):
    program = case(make)[0] if isinstance(make, str) else export(make, (W(1, 4, 4),))
    qp.Pipeline(earlier)(program)
    before = state(program)
    with pytest.raises(qp.QPassesError, match=message):
        refused(program)
    assert state(program) == before


def test_a_module_that_was_not_exported_is_refused():
    with pytest.raises(qp.QPassesError, match=r"not Linear.*torch\.export"):
        qp.FoldQDQ("generic")(torch.nn.Linear(2, 2))
