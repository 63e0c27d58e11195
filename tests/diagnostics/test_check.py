import inspect
import json
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_

import qpasses as qp
from qpasses.tables.fields import ConditionName
from tests.cases import AO, COARSE, I16, QD, Fn, fq
from tests.diagnostics.partitioners import build, compare_with_partitioner, partitioner, quantized
from tests.oracles import arm_quantizer, float_graph, lower, pt2e, sqnr

X, IMAGE = torch.randn(2, 32), torch.randn(2, 4, 8, 8)
WEIGHT = torch.randint(-8, 8, (4, 32), dtype=torch.int8)


def check(fn, table, x=X, **state):
    return qp.check(torch.export.export(Fn(fn, **state), (x,)), table)


def only(report, rule):
    (finding,) = (finding for finding in report.findings if finding.rule == rule)
    return finding


def rules(report):
    return [finding.rule for finding in report.findings]


# The benchmark runs the rest.
SAMPLE = {
    "xnnpack": ["classifier", "sparse_pool", "attention", "pools_1d", "matrix_products"],
    "ethos-u55": ["padding", "long_stride", "conv3d", "where", "embedding", "argmax"],
    "ethos-u85": ["odd_convolutions", "upsample"],
    "vulkan": ["batched", "rms_norm", "odd_forms"],
    "qnn-htp": ["odd_forms"],
}


@pytest.mark.parametrize(("name", "table"), [(name, table) for table in SAMPLE for name in SAMPLE[table]])
def test_agrees_with_the_real_partitioner(name, table):
    program = quantized(*build(name), table)
    report = qp.check(program, table)
    _, wrong, any_delegated = compare_with_partitioner(program, report)
    assert wrong == []
    assert any_delegated == ("nothing-delegated" not in rules(report))
    assert not {"shared-encoding", "bias-overflow", "mask-range", "unsupported-encoding"} & {*rules(report)}


def test_vulkan_takes_no_batch_of_images_in_float():
    program = quantized(*build("batched"), "vulkan", "float")
    report = qp.check(program, "vulkan")
    assert rules(report).count("op-limit") == 2
    assert compare_with_partitioner(program, report)[1] == []


@pytest.mark.parametrize("fault", ["float", "dynamic", "other quantizer", "views only"])
def test_a_program_that_lowers_to_no_delegate_is_never_clean(fault):
    model = nn.Flatten() if fault == "views only" else nn.Conv2d(4, 4, 1)
    program = quantized(
        model,
        (IMAGE,),
        "xnnpack" if fault == "other quantizer" else "ethos-u55",
        "float" if fault == "float" else "a8w8",
        ({0: torch.export.Dim("batch")},) if fault == "dynamic" else None,
    )
    report = qp.check(program, "ethos-u55")
    cause = {"dynamic": "dynamic-shape", "views only": "trivial-delegate"}.get(fault, "not-quantized")
    assert (report.ok, rules(report)) == (False, ["nothing-delegated", cause])
    assert not compare_with_partitioner(program, report)[2]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)

    def forward(self, x):
        return self.norm(self.conv(x))


def test_repeats_are_grouped_and_say_where_they_are_and_what_they_split():
    report = qp.check(quantized(nn.Sequential(Block(), Block(), Block()), (IMAGE,), "xnnpack"), "xnnpack")
    assert rules(report) == ["unsupported-op", "float-island"]
    norms, islands = report.findings
    assert norms.op == "aten.group_norm.default"
    assert [location.module for location in norms.locations] == ["0.norm", "1.norm", "2.norm"]
    assert norms.source == f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 1}"
    assert [location.detail for location in islands.locations] == [
        "1 op between 0.conv (conv2d) and 1.conv (conv2d_1)",
        "1 op between 1.conv (conv2d_1) and 2.conv (conv2d_2)",
    ]
    assert "3 of 6 ops will be delegated" in str(report)
    assert json.loads(report.to_json())["findings"][0]["locations"][2]["module"] == "2.norm"


def test_the_pass_that_a_remedy_names_mends_the_program():
    module = float_graph(Block(), IMAGE)
    assert (
        "qp.DecomposeGroupNorm('ethos-u55')" in only(qp.check(module, "ethos-u55"), "unsupported-op").remedy
    )
    qp.DecomposeGroupNorm("ethos-u55")(module)
    assert qp.check(pt2e(module, arm_quantizer("ethos-u55-128"), [IMAGE]), "ethos-u55").findings == ()


def test_a_module_name_shows_as_typed():
    model = nn.Sequential()
    model.add_module("[red]<script>", nn.GroupNorm(2, 4))
    report = qp.check(torch.export.export(model, (IMAGE,)), "xnnpack")
    assert "[red]<script>" in str(report)
    assert "[red]&lt;script&gt;" in report._repr_html_()


def group_linear(m, x):
    weight = QD.dequantize_per_channel_group(m.w, m.scales, None, -8, 7, torch.int8, 16, torch.float32)
    return fq(F.linear(fq(x), weight))


def test_a_family_that_the_backend_does_not_read():
    program = torch.export.export(Fn(group_linear, w=WEIGHT, scales=torch.ones(4, 2)), (X,))
    assert "qp.LegalizeQDQ('qnn-htp')" in only(qp.check(program, "qnn-htp"), "unsupported-encoding").remedy
    assert "int8 [-8, 7] per group" in only(qp.check(program, "ethos-u55"), "unsupported-encoding").message
    qp.LegalizeQDQ("qnn-htp")(program)
    assert qp.check(program, "qnn-htp").findings == ()


def test_a_dtype_that_the_backend_lacks_for_every_op_or_for_one():
    def forward(m, x):
        return fq(torch.mm(fq(x, I16), fq(x.t(), I16)), I16)

    assert (
        "int16"
        in only(check(lambda m, x: fq(fq(x, I16).relu(), I16), "xnnpack"), "unsupported-encoding").message
    )
    assert (
        "as a16w8, and runs only as a8w8" in only(check(forward, "ethos-u55"), "unsupported-scheme").message
    )


def test_dynamic_quantization():
    program = quantized(*build("mlp"), "xnnpack", "dynamic")
    assert qp.check(program, "xnnpack").findings == ()
    assert "quantized dynamically" in qp.check(program, "ethos-u85").findings[1].message


def test_a_quantized_weight_needs_its_whole_scheme_on_xnnpack():
    def forward(m, x):
        return F.linear(x, QD.dequantize_per_channel(m.w, m.scales, None, 0, -127, 127, torch.int8))

    assert (
        "only partly"
        in only(check(forward, "xnnpack", w=WEIGHT, scales=torch.ones(4)), "not-quantized").message
    )
    assert check(forward, "vulkan", w=WEIGHT, scales=torch.ones(4)).ok


def test_xnnpack_takes_no_quantized_bias():
    program = quantized(nn.Conv2d(4, 4, 1), (IMAGE,), "ethos-u55")
    report = qp.check(program, "xnnpack")
    assert "bias is quantized" in only(report, "unsupported-encoding").message
    assert compare_with_partitioner(program, report)[1] == []


def test_a_model_from_torchaos_quantize():
    model = nn.Sequential(nn.Linear(32, 8))
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4))
    program = torch.export.export(model, (X,))
    report = qp.check(program, "xnnpack")
    assert (report.findings, [region.kind for region in report.regions]) == ((), ["integer"])
    assert compare_with_partitioner(program, report) == (1, [], True)


def test_a_limit_is_named_with_the_value_that_breaks_it():
    finding = only(check(lambda m, x: F.avg_pool2d(x, 4), "ethos-u55", IMAGE), "op-limit")
    assert (finding.message, finding.locations[0].detail) == (
        "The backend needs stride to be at most 3.",
        "it is 4",
    )


@pytest.fixture(scope="module")
def assorted():
    def forward(m, x):
        branch = torch.cond(x.sum() > 0, torch.erf, torch.tanh, (x,))
        return torch.cat([branch, x]).sort().values + torch.arange(32), F.adaptive_avg_pool1d(x, 0)

    return torch.export.export(Fn(forward), (X,))


@pytest.mark.parametrize(
    "limit", ['constant = "weight"', *(f'requires = "{name}"' for name in get_args(ConditionName))]
)
def test_any_limit_can_be_a_default_and_so_meet_any_op(limit, assorted, tmp_path):
    (table := tmp_path / "npu.toml").write_text(f'schema = 1\nextends = "generic"\ndefaults.{limit}')
    assert set(rules(qp.check(assorted, table))) <= {"op-limit", "float-island", "nothing-delegated"}


def test_encodings_that_must_be_shared():
    report = check(lambda m, x: fq(torch.cat([fq(x), fq(-x, COARSE)])), "xnnpack")
    assert "(0.05, 3), (0.5, -2)" in only(report, "shared-encoding").locations[0].detail


@pytest.mark.parametrize("table", ["xnnpack", "ethos-u55"])
def test_a_bias_that_overflows(table):
    conv = nn.Conv2d(4, 4, 1)
    conv.weight.data[:2], conv.weight.data[2:], conv.bias.data[:] = 1e-7, 1.0, 500.0
    finding = only(qp.check(quantized(conv, (IMAGE / 100,), table), table), "bias-overflow")
    assert finding.locations[0].detail == "in 2 channels"
    assert qp.check(qp.quantize(conv.eval(), [IMAGE / 100], table), table).findings == ()


@pytest.mark.parametrize(("least", "wraps"), [(-(2**31), True), (-(2**30), False)])
def test_a_32_bit_constant_that_wraps(least, wraps):
    encoding = 5 / 2**31, 0, -(2**31), 2**31 - 1, torch.int32
    bias = torch.tensor([least] + [0] * 31, dtype=torch.int32)

    def forward(m, x):
        return fq(F.layer_norm(fq(x), [32], None, QD.dequantize_per_tensor(m.bias, *encoding)))

    assert rules(check(forward, "qnn-htp", bias=bias)) == ["bias-overflow"] * wraps


@pytest.mark.parametrize("length", [31, 32])
def test_4_bit_rows_of_odd_length(length):
    def forward(m, x):
        return F.linear(x, QD.dequantize_per_channel(m.w, m.scales, None, 0, -8, 7, torch.int8))

    report = check(forward, "xnnpack", X[:, :length], w=WEIGHT[:, :length], scales=torch.ones(4))
    assert ("odd-rows" in rules(report)) == (length == 31)


def test_scales_along_the_input_channels_give_a_bias_no_step():
    def forward(m, x):
        weight = QD.dequantize_per_channel(m.w, m.scales, None, 1, -128, 127, torch.int8)
        return fq(F.linear(fq(x), weight, m.b))

    report = check(forward, "exynos", w=WEIGHT, scales=torch.rand(32) + 0.1, b=torch.ones(4))
    assert "bias-overflow" not in rules(report)


@pytest.mark.parametrize(("smaller", "details"), [(0.25, []), (0.1, ["scales move by up to 25%"])])
def test_block_scales_that_the_backend_rounds(smaller, details):
    def forward(m, x):
        return fq(F.linear(fq(x), AO.dequantize_affine(m.w, [1, 16], m.scales, None, torch.int8, -8, 7)))

    report = check(forward, "qnn-htp", w=WEIGHT, scales=torch.tensor([[1.0, smaller]] * 4))
    assert report.ok
    assert [finding.locations[0].detail for finding in report.findings] == details


class Attention(nn.Module):
    def forward(self, x, padding_mask):
        return (x @ x.transpose(1, 2) + padding_mask).softmax(-1)


def test_a_mask_is_named_when_it_harms_the_softmax():
    def masked_with(fill):
        x = torch.randn(1, 8, 4, generator=torch.Generator().manual_seed(0))
        inputs = x, torch.full((8, 8), fill).triu(4)
        module = pt2e(float_graph(Attention(), inputs), arm_quantizer("tosa", "a16w8"), [inputs])
        return sqnr(Attention()(*inputs), module(*inputs)), qp.check(module, "tosa")

    best, report = masked_with(-20.0)
    assert report.findings == ()
    accuracy, report = masked_with(-3e4)
    assert accuracy < best - 10
    assert "'padding_mask'" in only(report, "mask-range").message


def test_a_mask_of_minus_infinity_leaves_no_valid_scale():
    endless = (float("inf"), 0, -32768, 32767, torch.int16)

    def forward(m, x):
        return fq(fq(fq(x, I16).masked_fill(m.causal, -torch.inf), endless).softmax(-1), I16)

    report = check(forward, "generic", causal=torch.rand(32) > 0.5)
    assert "invalid-encoding" in rules(report)
    assert "causal" in only(report, "mask-range").message


def test_a_graph_module_and_an_edge_program_agree_with_the_exported_one():
    program = quantized(nn.Sequential(Block(), nn.Conv2d(4, 4, 1)), (IMAGE,), "xnnpack")
    code = program.graph_module.code
    reports = [qp.check(form, "xnnpack") for form in (program, program.module(), to_edge(program))]
    assert [(r.delegated, rules(r), r.findings[0].module) for r in reports] == [
        (2, ["unsupported-op", "float-island"], "0.norm")
    ] * 3
    assert program.graph_module.code == code


def test_an_edge_linear_is_integer_for_a_backend_that_folds():
    edge = to_edge(quantized(nn.Linear(32, 4), (torch.randn(2, 3, 32),), "xnnpack")).exported_program()
    assert [region.kind for region in qp.check(edge, "qnn-htp").regions] == ["integer"]


def test_control_flow_bodies_are_checked():
    report = check(lambda m, x: torch.cond(x.sum() > 0, torch.erf, torch.tanh, (x,)), "xnnpack")
    refused = {finding.op for finding in report.findings}
    assert "aten.erf.default" in refused
    assert "aten.tanh.default" not in refused


def test_checking_adds_no_guard_to_a_dynamic_program():
    shapes = (({0: torch.export.Dim("n")},),)
    program = torch.export.export(
        Fn(lambda m, x: F.silu(x)[:, :4] @ x[:, :4].t()), (X,), dynamic_shapes=shapes
    )
    (x,) = program.graph.find_nodes(op="placeholder")
    guards = list(x.meta["val"].fake_mode.shape_env.guards)
    assert "static shapes for this op" in qp.check(program, "xnnpack").findings[0].message
    assert x.meta["val"].fake_mode.shape_env.guards == guards


def test_programs_that_cannot_be_checked():
    with pytest.raises(qp.QPassesError, match=r"torch\.export"):
        qp.check(Block(), "tosa")
    with pytest.raises(qp.QPassesError, match="before lowering"):
        qp.check(lower(nn.ReLU(), X, partitioner("xnnpack")), "xnnpack")
    with pytest.raises(qp.QPassesError, match="convert_pt2e"):
        qp.check(torch.fx.symbolic_trace(Block()), "tosa")
    program = torch.export.export(Fn(lambda m, x: fq(fq(x).tanh())), (X,))
    qp.Pipeline([qp.AnnotateQuantAttrs("generic"), qp.FoldQDQ("generic")])(program)
    with pytest.raises(qp.QPassesError, match="UnfoldQDQ"):
        qp.check(program, "generic")
