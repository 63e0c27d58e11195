"""Arm's meta, against what its stock pass writes."""

import copy

import pytest
from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass

import qpasses as qp
from tests.backends import models
from tests.cases import FINE, X, fq
from tests.oracles import stock_arm
from tests.programs import case, export, find, fold, lower, outline


def qparams(graph):
    keys = "input_qparams", "output_qparams"
    return [
        (str(n.target), *map(n.meta.get, keys))
        for n in graph.nodes
        if n.meta.get(keys[0]) or n.meta.get(keys[1])
    ]


@pytest.mark.parametrize(
    ("name", "scheme"), [("convnet", "a8w8"), ("convnet", "a16w8"), ("transformer", "a8w8")]
)
def test_meta_equals_stock(name, scheme):
    model, inputs = models.build(name)
    quantized = stock_arm(model, [inputs], scheme=scheme)
    program = export(quantized, inputs, form="edge", preserve=qp.load_table("tosa").preserve_ops())
    twin = copy.deepcopy(program)
    stock = FoldAndAnnotateQParamsPass(twin)(twin.graph_module).graph_module
    qp.Pipeline(lower("tosa"))(program)
    assert len(qparams(stock.graph)) > 8
    assert qparams(program.graph) == qparams(stock.graph)
    assert outline(program).count("Q") == outline(stock).count("Q")


def test_a_list_with_two_encodings_stays_explicit():
    program, _ = case("cat_mixed_encodings", "edge")
    qp.Pipeline(fold("tosa"))(program)
    assert outline(program) == "Q DQ Q DQ cat"
    assert "input_qparams" not in find(program, "cat").meta


def test_a_move_that_changes_the_encoding_stays_in_float():
    program = export(lambda m, x: fq(fq(x).permute(1, 0), FINE), (X(),), form="edge")
    qp.Pipeline(lower("tosa"))(program)
    assert outline(program) == "Q DQ permute Q DQ"
