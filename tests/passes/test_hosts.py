"""Each pass runs wherever ExecuTorch and torch.fx take one."""

import pytest
import torch
from executorch.backends.arm._passes import ArmPassManager
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from torch.fx.passes.infra.pass_manager import PassManager
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import qpasses as qp
from tests.cases import I4, QD, Fn, S, W, X, fq, q
from tests.programs import assert_same_bits, case, edge_form, export, fold, lower, outline, run, state

UNCHECKED = EdgeCompileConfig(_check_ir_validity=False)


def edge_manager(program, make):
    return to_edge(program, compile_config=UNCHECKED).transform(make(None)).exported_program()


def transform_passes(program, make):
    return to_edge_transform_and_lower(program, make(None), compile_config=UNCHECKED).exported_program()


def fx_manager(program, make):
    return PassManager(make(None))(program.module()).graph_module


def qnn_manager(program, make):
    program = edge_form(program)
    job = {
        type(p): {
            "activate": True,
            "args_kwargs_defaults": {k: v for k, v in vars(p).items() if k != "__name__"},
        }
        for p in make(None)
    }
    stock = QnnPassManager.get_capture_program_passes()
    job |= dict([stock.popitem()])
    order = list(job)
    return QnnPassManager().transform_for_to_edge_pipeline(
        program, job, dict(zip(order[1:], ([p] for p in order), strict=False))
    )


def arm_manager(program, make):
    program = edge_form(program)
    manager = ArmPassManager(TosaCompileSpec("TOSA-1.0+INT"))
    manager.add_passes(make(program))
    manager._transform(program, program.graph_module)
    return program


def quantizer(program, make):
    class Hosting(Quantizer):
        def transform_for_annotation(self, module):
            return qp.Pipeline(make(None))(module).graph_module

        def annotate(self, module):
            return module

        def validate(self, module):
            pass

    return prepare_pt2e(program.module(), Hosting())


@pytest.mark.parametrize(
    "host", [edge_manager, transform_passes, fx_manager, qnn_manager, arm_manager, quantizer]
)
def test_every_pass_in_every_host(host):
    def forward(m, x):
        weight = QD.dequantize_per_channel_group(m.w, m.s, None, *I4, 4, torch.float32)
        return fq(torch.nn.functional.linear(fq(torch.nn.functional.group_norm(fq(x), 2)), weight))

    def make(edge_program):
        tables = dict.fromkeys(
            [qp.DecomposeGroupNorm, qp.AnnotateQuantAttrs, qp.FoldQDQ, qp.InsertIOQDQ], "generic"
        )
        passes = [
            kind(table, edge_program=edge_program)
            for kind, table in {qp.LegalizeQDQ: "qnn-htp", **tables}.items()
        ]
        return [qp.QuantizeIO(edge_program=edge_program), *passes, qp.UnfoldQDQ(edge_program=edge_program)]

    model, x = Fn(forward, w=W(4, 8, lo=-8, hi=7), s=S(4, 2)), X()
    result = host(export(model, (x,)), make)
    code = getattr(result, "graph_module", result).code
    assert "group_norm" not in outline(result)
    assert "dequantize_affine" in code
    (integers,) = run(result, (q(x),))
    assert (integers.int() - q(model(x)).int()).abs().max() <= 1  # The decomposed norm rounds its own way.


@pytest.mark.parametrize("host", [edge_manager, transform_passes, qnn_manager, arm_manager])
def test_a_host_gives_back_a_valid_folded_program(host):
    program, inputs = case("per_channel_weight")
    kinds = qp.AnnotateQuantAttrs, qp.FoldQDQ, qp.InsertIOQDQ
    result = host(
        program, lambda edge_program: [kind("generic", edge_program=edge_program) for kind in kinds]
    )
    assert outline(result) == "permute Q mm DQ"
    result.validate()
    qp.UnfoldQDQ()(result)
    assert_same_bits(run(result, inputs), run(edge_form(program), inputs))


@pytest.mark.parametrize("form", ["edge", "module"])
def test_a_pipeline_takes_passes_that_retrace(form):
    program, inputs = case("per_channel_weight", form)
    program = program if form == "edge" else case("per_channel_weight")[0].module(check_guards=False)
    expected = run(program, inputs)
    qp.Pipeline([fold()[0], ExportPass(), lambda module: None, *lower()[1:]])(program)
    assert outline(program).count("Q") == 2
    qp.UnfoldQDQ()(program)
    assert_same_bits(run(program, inputs), expected)


@pytest.mark.parametrize("form", ["aten", "module"])
def test_a_pipeline_that_fails_undoes_its_earlier_passes(form):
    program, inputs = case("group_weight_no_zp", form)
    before, expected = state(program), run(program, inputs)
    with pytest.raises(qp.QPassesError, match="explicit"):
        qp.Pipeline([qp.LegalizeQDQ("qnn-htp"), qp.QuantizeIO(), *lower(), qp.FoldQDQ("xnnpack")])(program)
    assert state(program) == before
    assert_same_bits(run(program, inputs), expected)


@pytest.mark.parametrize("passes", [[qp.UnfoldQDQ], ["fold"], qp.UnfoldQDQ()])
def test_a_pipeline_refuses_what_is_not_a_list_of_passes(passes):
    with pytest.raises(qp.QPassesError, match="pass"):
        qp.Pipeline(passes)
