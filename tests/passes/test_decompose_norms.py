import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import qpasses as qp
from qpasses.ir import Program
from tests.cases import CASES, NORM_CASES, Fn, fq, kwargify

aten = torch.ops.aten


def norms_in(target):
    return [node for node in Program(target).nodes() if "_norm" in str(getattr(node.target, "_schema", ""))]


def exported(form, module, inputs, dynamic=None):
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic)
    if form == "module":
        return kwargify(program.module(check_guards=False))
    return to_edge(program).exported_program() if form == "edge" else program


def run(target, *inputs):
    if isinstance(target, torch.export.ExportedProgram):
        target.validate()
        target = target.module()
    return target(*inputs)


def assert_matches_eager(target, module, inputs):
    """As close to the float64 answer as eager torch is, give or take a few roundings."""
    exact = copy.deepcopy(module).double()(*tree_map_only(torch.Tensor, torch.Tensor.double, inputs))
    results = zip(*map(tree_leaves, (run(target, *inputs), module(*inputs), exact)), strict=True)
    for ours, eager, truth in results:
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        allowed = 2 * (eager - truth).abs().max() + 4 * torch.finfo(eager.dtype).eps * truth.abs().max()
        assert (ours - truth).abs().max() <= allowed


@pytest.mark.parametrize("form", ["module", "program", "edge"])
@pytest.mark.parametrize("name", NORM_CASES)
def test_each_case_matches_eager_and_stays_symbolic(name, form):
    module, inputs, dynamic = CASES[name]()
    target = exported(form, module, inputs, dynamic)
    had_norms = bool(norms_in(target))
    assert had_norms or (form, name[:3]) == ("edge", "rms")  # to_edge decomposes that one itself.

    assert qp.DecomposeNorms("generic")(target).modified == had_norms
    assert not norms_in(target)
    assert not qp.DecomposeNorms("generic")(target).modified
    assert_matches_eager(target, module, inputs)
    if dynamic:
        shape = [size + 3 * (dim in dynamic[0][0]) for dim, size in enumerate(inputs[0].shape)]
        assert_matches_eager(target, module, (torch.randn(shape),))


def tracked():
    norm = nn.InstanceNorm2d(6, affine=True, track_running_stats=True)
    norm(torch.randn(4, 6, 3, 3) * 3 + 1)
    return norm


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


# Each is a function, the shape of its input or the input, and the input's dynamic dimensions.
UNUSUAL = {
    "rank 2": (lambda m, x: F.group_norm(x, 2, m.w, m.b), (5, 6), ()),
    "one channel a group": (lambda m, x: F.group_norm(x, 6, m.w, m.b), (2, 6, 5), ()),
    "one group": (lambda m, x: F.group_norm(x, 1, m.w, m.b), (2, 6, 5, 3), ()),
    "bias only": (lambda m, x: F.layer_norm(x, (6,), None, m.b), (2, 5, 6), ()),
    "computed weight": (lambda m, x: F.group_norm(x, 3, x[0, :, 0], m.b), (2, 6, 5), ()),
    "all dynamic": (lambda m, x: F.group_norm(x, 3, m.w, m.b), (2, 6, 5, 4), (0, 2, 3)),
    "dynamic length": (lambda m, x: F.instance_norm(x, weight=m.w), (2, 6, 5), (0, 2)),
    "dynamic channels": (lambda m, x: F.instance_norm(x), (2, 6, 5), (1,)),
    "dynamic width": (lambda m, x: F.layer_norm(x, x.shape[-1:]), (2, 6, 5), (2,)),
    "three trailing dimensions": (lambda m, x: F.layer_norm(x, (6, 5, 4)), (2, 6, 5, 4), ()),
    "no leading dimension": (lambda m, x: F.layer_norm(x, (6,), m.w), (6,), ()),
    "view after a transposed input": (lambda m, x: F.layer_norm(x.mT, (6,)).view(-1), (2, 6, 5), ()),
    "view after channels last": (
        lambda m, x: F.group_norm(x, 3).permute(0, 2, 3, 1).view(-1), channels_last(2, 6, 5, 4), (),
    ),
    "statistics of a dynamic batch": (
        lambda m, x: aten.native_layer_norm(x, [6], m.w, m.b, 1e-5)[1:], (2, 5, 6), (0, 1),
    ),
    "running statistics": (lambda m, x: m.tracked(x), (2, 6, 5, 4), (0,)),
    "a constant group": (lambda m, x: F.group_norm(x, 3, m.w, m.b), torch.zeros(2, 6, 5), ()),
    "default RMS eps": (lambda m, x: F.rms_norm(x, (6,), None, None).float(), torch.randn(3, 6) * 1e-4, ()),
}  # fmt: skip


@pytest.mark.parametrize("form", ["module", "edge"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_norms(name, form):
    torch.manual_seed(0)
    function, x, dims = UNUSUAL[name]
    x = torch.randn(x) if isinstance(x, tuple) else x
    module = Fn(function, w=torch.randn(6), b=torch.randn(6), tracked=tracked()).eval()
    target = exported(form, module, (x,), ((dict.fromkeys(dims, Dim.DYNAMIC),),))
    qp.DecomposeNorms("generic")(target)
    # to_edge makes a batch norm of stored statistics, which backends have.
    assert not norms_in(target) or (form, name) == ("edge", "running statistics")
    if dims:
        x = torch.randn([size + 3 * (dim in dims) for dim, size in enumerate(x.shape)])
    torch.testing.assert_close(run(target, x), module(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_rms_eps_is_eagers(dtype):
    module, x = nn.RMSNorm(6, dtype=dtype), (torch.randn(3, 6) * 1e-3).to(dtype)
    target = qp.DecomposeNorms("generic")(exported("module", module, (x,))).graph_module
    torch.testing.assert_close(target(x), module(x))


def test_an_empty_batch():
    target = qp.DecomposeNorms("generic")(exported("module", nn.GroupNorm(3, 6), (torch.ones(0, 6, 4),)))
    assert target.graph_module(torch.ones(0, 6, 4)).shape == (0, 6, 4)


@pytest.mark.parametrize("name", ["gn_affine", "gn_channels_last", "gn_fp16", "ln_native_stats", "in_affine"])
def test_a_decomposed_edge_program_runs_in_the_runtime(name):
    module, inputs, _ = CASES[name]()
    edge = to_edge(torch.export.export(module, inputs)).transform([qp.DecomposeNorms("generic")])
    assert not norms_in(edge.exported_program())
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    outputs = program.load_method("forward").execute(inputs)
    torch.testing.assert_close(outputs, tree_leaves(module(*inputs)), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("table", ["xnnpack", "qnn-htp", "vulkan"])
def test_a_table_that_keeps_norms_leaves_the_graph_as_it_was(table):
    target = exported("module", *CASES["gn_dynamic_batch"]())
    code = target.code
    assert not qp.DecomposeGroupNorm(table)(target).modified
    assert target.code == code


def test_the_group_pass_leaves_other_norms():
    target = exported("module", nn.Sequential(nn.GroupNorm(3, 6), nn.LayerNorm(4)), (torch.randn(2, 6, 4),))
    qp.DecomposeGroupNorm("ethos-u55")(target)
    assert [node.target for node in norms_in(target)] == [aten.layer_norm.default]


def test_a_real_batch_norm_is_no_instance_norm():
    module = nn.BatchNorm1d(6, track_running_stats=False)
    program = torch.export.export(module, (torch.randn(2, 6, 4),))
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    assert not qp.DecomposeNorms("generic")(edge.exported_program()).modified


@pytest.mark.parametrize("table", ["ethos-u55", "exynos"])
def test_only_ops_of_the_table_are_used(table):
    module, inputs, _ = CASES["gn_affine"]()
    target = qp.DecomposeGroupNorm(table)(exported("module", module, inputs)).graph_module
    calls = [node.target for node in target.graph.nodes if node.op == "call_function"]
    assert all(map(qp.load_table(table).runs, calls))
    assert_matches_eager(target, module, inputs)


def test_new_nodes_name_the_norms_module_and_line():
    target = exported("module", nn.Sequential(nn.GroupNorm(3, 6)), (torch.randn(2, 6, 4),))
    origin = norms_in(target)[0].meta
    qp.DecomposeGroupNorm("tosa")(target)
    for node in target.graph.nodes:
        if node.op == "call_function":
            assert all(node.meta[key] == origin[key] for key in ("nn_module_stack", "stack_trace"))


def test_a_norm_between_q_and_dq_takes_the_short_float_form():
    module, x = Fn(lambda m, x: F.group_norm(fq(x), 3)), torch.randn(2, 6, 4)
    target = qp.DecomposeGroupNorm("tosa")(exported("module", module, (x,))).graph_module
    assert not norms_in(target)
    assert not target.graph.find_nodes(op="call_function", target=aten.reciprocal.default)
    torch.testing.assert_close(target(x), module(x))


def test_a_table_without_rsqrt_is_refused(tmp_path):
    table = tmp_path / "npu.toml"
    table.write_text('schema = 1\nextends = "generic"\n[ops."aten.rsqrt"]\nnative = []\n')
    target = exported("module", *CASES["gn_affine"]())
    graph = str(target.graph)
    with pytest.raises(qp.QPassesError, match=r"'group_norm'.*lacks aten.rsqrt.*keep = true"):
        qp.DecomposeGroupNorm(table)(target)
    assert str(target.graph) == graph


def test_an_instance_norm_in_training_is_refused():
    target = exported("module", nn.Sequential(tracked(), nn.GroupNorm(3, 6)), (torch.randn(2, 6, 4, 4),))
    graph = str(target.graph)
    with pytest.raises(qp.QPassesError, match=r"'instance_norm'.*model.eval\(\)"):
        qp.DecomposeNorms("generic")(target)
    assert str(target.graph) == graph


def test_a_graph_that_was_not_exported_is_refused():
    with pytest.raises(qp.QPassesError, match="symbolic_trace"):
        qp.DecomposeGroupNorm("tosa")(torch.fx.symbolic_trace(nn.Sequential(nn.GroupNorm(2, 4))))
