"""Samsung's meta, against what its stock passes write."""

import copy

import pytest
import torch
from executorch.backends.samsung._passes.annotate_qparams import AnnotateQparamsPass
from executorch.backends.samsung._passes.insert_qdq import InsertQDQPass
from executorch.backends.samsung.quantizer import EnnQuantizer, Precision
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import qpasses as qp
from qpasses.ir import qdq_row
from tests.backends import models
from tests.cases import COARSE, X, fq
from tests.oracles import float_graph
from tests.programs import case, export, find, fold, outline


def plain(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, value)


def quantized_convnet():
    model, inputs = models.build("convnet")
    quantizer = EnnQuantizer()
    quantizer.setup_quant_params(Precision.A8W8, is_per_channel=True, is_qat=False)
    prepared = prepare_pt2e(float_graph(model, inputs), quantizer)
    prepared(*inputs)
    return export(
        convert_pt2e(prepared, fold_quantize=False),
        inputs,
        form="edge",
        preserve=qp.load_table("exynos").preserve_ops(),
    )


@pytest.mark.parametrize("name", ["convnet", "per_tensor", "cat_mixed_encodings", "same_operand_twice"])
def test_meta_equals_stock(name):
    program = quantized_convnet() if name == "convnet" else case(name, "edge")[0]
    stock = copy.deepcopy(program)
    AnnotateQparamsPass(stock)(stock.graph_module)
    qp.AnnotateQuantAttrs("exynos")(program)
    compared = 0
    for ours, theirs in zip(program.graph.nodes, stock.graph.nodes, strict=True):
        if not qdq_row(theirs.target):
            for key in {"quantize_attrs", "requantize", "in_quantize_attrs"} & theirs.meta.keys():
                assert plain(ours.meta.get(key)) == plain(theirs.meta[key]), (ours, key)
                compared += 1
    assert compared >= 4


def test_stock_insertion_requantizes_from_our_meta():
    def forward(m, x):
        y = fq(fq(x).relu())
        return fq(y * y), fq(fq(y, COARSE).sqrt())

    program = export(forward, (X(),), form="edge")
    qp.Pipeline(fold("exynos"))(program)
    InsertQDQPass(program)(program.graph_module)
    assert outline(program).split().count("Q") == 2
    assert find(program, "sqrt").args[0].args[1:] == COARSE


def test_an_op_with_a_float_output_is_not_marked_as_quantized():
    def forward(m, x):
        a, b = x.split(4, 1)
        return fq(fq(a).relu()), b

    program = export(forward, (X(),), form="edge")
    qp.Pipeline(fold("exynos"))(program)
    assert "quantize_attrs" not in find(program, "split_with_sizes").meta
