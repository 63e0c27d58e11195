import pytest
import torch

import qpasses as qp
from tests.cases import I8, QD, Fn, S, X
from tests.programs import assert_same_bits, case, export, run


@pytest.mark.parametrize("form", ["aten", "edge", "keywords"])
@pytest.mark.parametrize(
    ("name", "table", "gone"),
    [
        ("group_weight_returned", "qnn-htp", "per_channel_group"),
        ("group_weight_no_zp", "qnn-htp", "per_channel_group"),
        ("per_tensor_tensor2", "qnn-htp", "tensor2"),
    ],
)
def test_respelling_keeps_the_bits(name, table, gone, form):
    program, inputs = case(name, form, qp.load_table(table).preserve_ops())
    expected = run(program, inputs)
    assert qp.LegalizeQDQ(table)(program).modified
    assert not qp.LegalizeQDQ(table)(program).modified
    assert not any(gone in str(node.target) for node in program.graph.nodes)
    assert_same_bits(run(program, inputs), expected)


@pytest.mark.parametrize(("zero_point", "respelled"), [(0, True), (1, False)])
def test_a_q_that_rounds_another_way_keeps_its_spelling(zero_point, respelled):
    model = Fn(
        lambda m, x: QD.quantize_per_channel_group(x, m.s, m.z, *I8, 4),
        s=S(4, 2),
        z=torch.full((4, 2), zero_point),
    )
    assert qp.LegalizeQDQ("qnn-htp")(export(model, (X(),))).modified == respelled


def test_a_family_that_the_backend_reads_is_left_alone():
    assert not qp.LegalizeQDQ("generic")(case("group_weight")[0]).modified
