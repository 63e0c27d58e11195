"""Annotating, folding, inserting IO and unfolding never change a bit."""

import copy

import pytest
import torch
import torch.nn.functional as F

import qpasses as qp
from tests.cases import CASES, COARSE, I8, QD, QDQ_CASES, Fn, S, W, X, Z, fq, kwargify
from tests.programs import assert_same_bits, case, edge_form, export, fold, lower, outline, run


def round_trip(program, inputs, table="generic"):
    expected = run(program, inputs)
    for pass_ in [*lower(table), qp.UnfoldQDQ()]:
        pass_(program)
        assert not pass_(program).modified
        if isinstance(program, torch.export.ExportedProgram):
            program.validate()
    assert_same_bits(run(program, inputs), expected)
    assert not any("qpasses" in node.meta for node in program.graph.nodes)


@pytest.mark.parametrize("name", QDQ_CASES)
def test_every_case_in_every_form(name):
    program, inputs = case(name)
    for form in (program.module(), kwargify(program.module()), edge_form(program), program):
        round_trip(form, inputs)


@pytest.mark.parametrize("table", ["qnn-htp", "tosa", "exynos"])
@pytest.mark.parametrize(
    "name",
    [
        "two_ways_input",
        "requant_three",
        "mismatched_pair",
        "split_two_encodings",
        "pt2e_static",
        "kv_cache_int8",
    ],
)
def test_backends_that_leave_more_explicit(name, table):
    round_trip(*case(name), table)


def test_a_graph_from_convert_pt2e_has_no_val_on_its_qdq():
    module, inputs, _ = CASES["pt2e_static"]()
    round_trip(module, inputs)


@pytest.mark.parametrize("name", ["per_channel_activation", "group_weight_returned"])
def test_unfolding_needs_nothing_but_the_annotations(name):
    program, inputs = case(name)
    expected = run(program, inputs)
    qp.Pipeline(fold())(program)
    program = copy.deepcopy(program)
    for key in ("s", "z"):
        program.state_dict[key] = torch.zeros_like(program.state_dict[key])
    qp.UnfoldQDQ()(program)
    program.validate()
    assert_same_bits(run(program, inputs), expected)


@pytest.mark.parametrize("form", ["aten", "edge", "module"])
def test_computed_scales_come_back_inside_control_flow(form):
    def forward(m, flag, x):
        def branch(t):
            return fq(F.linear(fq(t), QD.dequantize_per_channel(m.w, m.s * 2, m.z, 0, *I8)))

        return torch.cond(flag, branch, lambda t: t.sin(), (x,))

    inputs = torch.tensor(True), X()
    round_trip(export(Fn(forward, w=W(8, 8), s=S(8), z=Z(8)), inputs, form=form), inputs)


def test_a_q_keeps_its_place_before_a_write_through_a_view():
    def forward(m, x):
        y = x.sin()
        early = fq(y, COARSE)
        y.view(-1).mul_(3)
        return fq(torch.tanh(early)), fq(torch.tanh(fq(y, COARSE)))

    inputs = (X(),)
    round_trip(export(forward, inputs), inputs)


def test_in_place_residuals_fold():
    inputs = (X(),)
    program = export(lambda m, x: fq(fq(torch.tanh(fq(x))).add_(fq(x)).relu_()), inputs)
    round_trip(program, inputs)
    qp.Pipeline(lower())(program)
    assert [op for op in outline(program).split() if op != "Q"] == ["tanh", "add_", "relu_", "DQ"]


def test_scales_in_a_mutated_buffer_are_not_constants():
    def forward(m, x):
        m.s.mul_(2)
        arguments = m.s, m.z, *I8
        return QD.dequantize_per_tensor.tensor(QD.quantize_per_tensor.tensor(x, *arguments), *arguments)

    for form in ("aten", "edge", "module"):
        program = export(Fn(forward, s=S(1), z=Z(1)), (X(),), form=form)
        assert set(qp.FoldQDQ("generic").explain(program).values()) == {
            "its parameters are not constants of the program"
        }


def test_dynamic_shapes_stay_symbolic():
    program, _ = case("dynamic_batch", "edge")
    round_trip(program, (X(7, 8),))
    assert all(
        isinstance(n.meta["val"].shape[0], torch.SymInt) for n in program.graph.nodes if n.op != "output"
    )
