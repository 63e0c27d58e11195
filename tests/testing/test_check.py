import subprocess
import sys

import pytest
import torch
from executorch.exir.pass_base import (
    ExportedProgramPassBase,
    ExportedProgramPassResult,
    ExportPass,
    PassResult,
)
from torch.export.graph_signature import TensorArgument
from torch.fx.passes.infra.pass_base import PassBase

import qpasses as qp
from benchmarks.testing import dropped_eps, false_modified, wrong_zero_point
from qpasses.ir import Builder, Program, aten_op
from qpasses.testing import LAWS, Sketch, check_pass

aten, qd = torch.ops.aten, torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8

pytestmark = pytest.mark.filterwarnings("ignore:.*changed no example")


def relu_of_weighted(form="aten", dynamic=None):
    sketch = Sketch(form)
    x = sketch.input(torch.tensor([[0.5, -1.0], [2.0, 3.0], [0.25, 1.0]]), dynamic)
    product = sketch.call(aten.mul.Tensor, x, sketch.parameter(torch.tensor([2.0, 3.0])))
    return sketch.finish(sketch.call(aten.relu.default, product))


def relus(module):
    return [node for node in module.graph.nodes if aten_op(node.target) is aten.relu.default]


def broken(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check_pass(*args, **options)
    assert f"the law {caught.value.law!r}" in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("pass_", "law", "calls"),
    [(wrong_zero_point, "values", 2), (dropped_eps, "values", 2), (false_modified, "modified", 1)],
)
def test_the_defaults_find_and_shrink_a_fault_to_a_script_that_shows_it(pass_, law, calls):
    found = broken(pass_)
    assert found.law == law
    assert found.script.count("sketch.call") <= calls
    exec(str(found)[str(found).index("# The smallest") :], script := {})
    assert broken(pass_, script["example"]).law == law


def crashes(module):
    raise KeyError("scale")


def refuses_too_late(module):
    relus(module)[0].target = aten.tanh.default
    raise qp.QPassesError("No.")


def reads_a_later_node(module):
    (relu,) = relus(module)
    relu.args[0].prepend(relu)


def lies_about_a_dtype(module):
    (relu,) = relus(module)
    relu.meta["val"] = relu.meta["val"].to(torch.float16)


def fixes_a_size_in_meta(module):
    (relu,) = relus(module)
    relu.meta["val"] = relu.meta["val"].new_empty(3, 2)


def fixes_a_size(module):
    (relu,) = relus(module)
    relu.args = (Builder(Program(module), relu).call(aten.slice.Tensor, relu.args[0], 0, 0, 3),)


def never_settles(module):
    relu = relus(module)[0]
    relu.args = (Builder(Program(module), relu).call(aten.relu.default, relu.args[0]),)


def writes_a_weight(program):
    for tensor in program.state_dict.values():
        tensor.detach().mul_(2)


def writes_the_input(module):
    product = relus(module)[0].args[0]
    product.target = aten.mul_.Tensor


def cries_wolf(module):
    return PassResult(module, True)


@pytest.mark.parametrize(
    ("pass_", "law", "fault"),
    [
        (crashes, "runs", "KeyError: 'scale'"),
        (refuses_too_late, "runs", "It refused, but by then node 'relu_3' changed"),
        (reads_a_later_node, "valid", "used before it has been defined"),
        (lies_about_a_dtype, "meta", "gives float32[3, 2], but its meta says float16"),
        (fixes_a_size_in_meta, "meta", "gives float32[4, 2], but its meta says float32[3, 2]"),
        (fixes_a_size, "values", "is float32[3, 2], in place of float32[4, 2]"),
        (never_settles, "idempotent", "In a second run, 6 nodes became 7"),
        (writes_a_weight, "untouched", "wrote into the caller's tensor 'p_1'"),
        (writes_the_input, "values", "input 0"),
        (cries_wolf, "modified", "said modified=True, but nothing changed"),
    ],
)
def test_each_law(pass_, law, fault):
    found = broken(pass_, relu_of_weighted(dynamic=0))
    assert found.law == law
    assert fault in found.fault


def test_a_clean_refusal_is_counted_and_not_a_finding():
    def refuses(module):
        raise ValueError("Not for me.")

    assert broken(refuses, relu_of_weighted()).law == "runs"
    for refusals in ValueError, [KeyError, ValueError]:
        assert check_pass(refuses, relu_of_weighted(), refusals=refusals).refused == 1
    assert check_pass(refuses, relu_of_weighted(), skip="runs").crashed == 1


class ReluAsClamp(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op is aten.relu.default:
            return super().call_operator(aten.clamp.default, (args[0], 0), {}, meta)
        return super().call_operator(op, args, kwargs, meta)


def relu_as_clamp(module):
    found = module.graph.find_nodes(op="call_function", target=aten.relu.default)
    for relu in found:
        clamp = Builder(Program(module), relu).call(aten.clamp.default, relu.args[0], 0)
        relu.replace_all_uses_with(clamp)
        module.graph.erase_node(relu)
    return PassResult(module, bool(found))


class FxPass(PassBase):
    def call(self, module):
        return relu_as_clamp(module)


class NeedsProgram(ExportPass):
    def __init__(self, edge_program):
        super().__init__()
        self.edge_program = edge_program

    def call(self, module):
        assert self.edge_program.graph_module is module
        return relu_as_clamp(module)


class OnProgram(ExportedProgramPassBase):
    def call(self, program):
        modified = relu_as_clamp(program.graph_module).modified
        for spec, node in zip(program.graph_signature.output_specs, Program(program).outputs(), strict=True):
            spec.arg = TensorArgument(node.name)
        return ExportedProgramPassResult(program, modified)


@pytest.mark.parametrize(
    "pass_",
    [
        ReluAsClamp(),
        ReluAsClamp,
        FxPass(),
        OnProgram(),
        NeedsProgram,
        NeedsProgram(relu_of_weighted().program),
        lambda p: NeedsProgram(p),
        lambda p: relu_as_clamp(p.graph_module),
        lambda gm: relu_as_clamp(gm).graph_module,
        lambda gm: relu_as_clamp(gm).modified,
        [relu_as_clamp, qp.DecomposeNorms("generic")],
        qp.Pipeline([ReluAsClamp()]),
    ],
)
def test_every_kind_of_pass(pass_):
    assert check_pass(pass_, relu_of_weighted()).changed == 1
    assert check_pass(pass_, examples=5).examples == 5


def test_every_program_of_a_list_is_tried():
    programs = [relu_of_weighted(), relu_of_weighted().program, relu_of_weighted(dynamic=0)]
    assert check_pass(fixes_a_size, programs[:2], laws="values").changed == 2
    assert broken(fixes_a_size, programs, laws="values").example is programs[2]


def test_a_vacuous_success_shows(capsys):
    with pytest.warns(UserWarning, match="ExportPass changed no example"):
        assert check_pass(ExportPass(), examples=20).changed == 0
    assert "on 20 examples. It changed 0 and refused 0." in capsys.readouterr().out


def test_laws_can_be_chosen_and_added():
    def keeps_relus(trial):
        assert len(relus(trial.after)) == len(relus(trial.before)), "A relu went."

    assert check_pass(cries_wolf, relu_of_weighted(), laws="values").laws == ("runs", "values")
    found = broken(relu_as_clamp, relu_of_weighted(), laws=[*LAWS, keeps_relus])
    assert (found.law, found.fault.splitlines()[0]) == ("keeps_relus", "A relu went.")
    assert broken(relu_as_clamp, relu_of_weighted(), laws=lambda trial: not trial.modified).law == "<lambda>"


@pytest.mark.parametrize(
    ("error", "tolerance", "holds"),
    [(2e-7, None, True), (2e-7, 0, False), (1e-3, None, False), (1e-3, 1e-2, True)],
)
def test_the_tolerance(error, tolerance, holds):
    def scales(module):
        (relu,) = relus(module)
        relu.args = (Builder(Program(module), relu).call(aten.mul.Tensor, relu.args[0], 1 + error),)

    options = {"laws": "values", "tolerance": tolerance}
    if holds:
        assert check_pass(scales, relu_of_weighted(), **options).changed
    else:
        assert broken(scales, relu_of_weighted(), **options).law == "values"


@pytest.mark.parametrize(("steps", "holds"), [(0.5, True), (0.25, False)])
def test_a_result_may_round_the_other_way_only_on_a_tie(steps, holds):
    sketch = Sketch()
    x = sketch.call(aten.relu.default, sketch.input(torch.tensor([steps / 8])))
    example = sketch.finish(sketch.call(qd.quantize_per_tensor.default, x, 1 / 8, 0, *INT8))

    def rounds_up(module):
        (relu,) = relus(module)
        relu.args = (
            Builder(Program(module), relu).call(aten.add.Tensor, relu.args[0], (0.500001 - steps) / 8),
        )

    if holds:
        assert check_pass(rounds_up, example, laws="values").changed
    else:
        assert "is 1, in place of 0" in broken(rounds_up, example, laws="values").fault


def test_a_real_program_with_control_flow():
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda y: torch.layer_norm(y, [4], eps=0.5), torch.relu, (x,))

    program = torch.export.export(Model(), (torch.arange(8.0).view(2, 4),))
    assert check_pass(qp.DecomposeNorms("generic"), program).changed == 1
    assert "layer_norm" in program.graph_module.true_graph_0.code


def stock_folding(backend):
    from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass
    from executorch.backends.qualcomm._passes import AnnotateQuantAttrs, FoldQDQ
    from executorch.backends.samsung._passes import annotate_qparams, fold_qdq

    return {
        "qnn": [AnnotateQuantAttrs, FoldQDQ],
        "samsung": [annotate_qparams.AnnotateQparamsPass, fold_qdq.FoldQDQPass],
        "arm": [FoldAndAnnotateQParamsPass],
    }[backend]


@pytest.mark.parametrize("backend", ["qnn", "samsung", "arm"])
def test_stock_folding_is_judged_by_its_meta(backend):
    sketch = Sketch("edge", {"_arm_annotation_info": {"quantized": True}})
    x = sketch.input(torch.tensor([0.3, -0.77, 1.21, 0.52]))
    for op, scale in (aten.tanh.default, 0.02), (None, 0.01):
        x = sketch.call(qd.quantize_per_tensor.default, x, scale, 3, *INT8)
        x = sketch.call(qd.dequantize_per_tensor.default, x, scale, 3, *INT8)
        x = sketch.call(op, x) if op else x
    example = sketch.finish(x)

    def halves_a_scale(module):
        (tanh,) = [node for node in module.graph.nodes if aten_op(node.target) is aten.tanh.default]
        if backend == "arm":
            tanh.meta["output_qparams"] = {0: tanh.meta["output_qparams"][0]._replace(scale=0.005)}
        else:
            key, name = ("quant_attrs", "scale") if backend == "qnn" else ("quantize_attrs", "scales")
            tanh.meta[key] = tanh.meta[key] | {name: 0.005}

    assert check_pass(stock_folding(backend), example, laws="values").changed == 1
    assert (
        "'s meta: Element" in broken([*stock_folding(backend), halves_a_scale], example, laws="values").fault
    )


@pytest.mark.parametrize(
    ("table", "key"), [("qnn-htp", "quant_attrs"), ("exynos", "quantize_attrs"), ("tosa", "output_qparams")]
)
def test_our_folding_is_judged_by_its_meta_too(table, key):
    def forgets(module):
        del relus(module)[0].meta[key]

    sketch = Sketch("edge")
    x = sketch.call(qd.quantize_per_tensor.default, sketch.input(torch.tensor([0.3, 1.21])), 0.02, 3, *INT8)
    x = sketch.call(aten.relu.default, sketch.call(qd.dequantize_per_tensor.default, x, 0.02, 3, *INT8))
    x = sketch.call(qd.quantize_per_tensor.default, x, 0.5, 3, *INT8)
    example = sketch.finish(sketch.call(qd.dequantize_per_tensor.default, x, 0.5, 3, *INT8))
    passes = [qp.AnnotateQuantAttrs(table), qp.FoldQDQ(table)]
    assert check_pass(passes, example).changed == 1
    assert "'s meta" in broken([*passes, forgets], example, laws="values").fault


@pytest.mark.parametrize(
    ("pass_", "options", "message"),
    [
        (42, {}, "42 is not a pass"),
        (None, {}, "None is not a pass"),
        ("FoldQDQ", {}, "'FoldQDQ' is not a pass"),
        (torch.nn.ReLU(), {}, "ReLU is not a pass"),
        ([], {}, "no passes"),
        (lambda a, b: None, {}, "function of one argument"),
        (lambda module: 42, {}, "returned a value of type int"),
        (qp.FoldQDQ, {}, "needs the argument 'table'"),
        (cries_wolf, {"laws": "value"}, "Did you mean 'values'"),
        (cries_wolf, {"refusals": "ValueError"}, "takes exception classes"),
        (cries_wolf, {"programs": []}, "No program"),
        (cries_wolf, {"examples": 0}, "`examples` is 0"),
        (cries_wolf, {"tolerance": -1}, "`tolerance` is -1"),
        (cries_wolf, {"programs": torch.nn.ReLU()}, "Cannot try a pass on a ReLU"),
        (cries_wolf, {"programs": relu_of_weighted(), "table": "tosa"}, "Leave one out"),
    ],
)
def test_bad_input(pass_, options, message):
    with pytest.raises(qp.QPassesError, match=message):
        check_pass(pass_, **options)


def test_a_missing_extra():
    code = "import sys; sys.modules['hypothesis'] = None; import qpasses.testing"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install 'qpasses[testing]'" in result.stderr.splitlines()[-1]
