import copy
import gc
import weakref
from operator import getitem

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e import MinMaxObserver

import qpasses as qp
from qpasses.ir import qdq_row
from qpasses.tables import builtin_names
from tests.calibration.nets import ConvNet, noise
from tests.calibration.stock import Xnnpack, accuracy, read_encodings, stock, stock_quantizer
from tests.cases import Fn
from tests.oracles import Tosa, sqnr

aten = torch.ops.aten
SHAPE = 2, 3, 8, 8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("table", "scheme"),
    [(table, scheme) for table in builtin_names() for scheme in qp.load_table(table).schemes],
)
def test_every_scheme_of_every_table_gives_its_encodings(table, scheme):
    model, wanted = ConvNet().eval(), qp.load_table(table).scheme(scheme)
    quantized = qp.quantize(model, noise(4, *SHAPE), table, scheme=scheme)
    ((activation, weight, *_),) = read_encodings(quantized, aten.linear.default)
    assert wanted.weight.matches(weight)
    assert weight.bits == wanted.weight.bits
    assert wanted.activation.matches(activation) if wanted.static else activation is None
    assert accuracy(model, quantized, noise(8, *SHAPE)) > {2: 3, 4: 15}.get(weight.bits, 28)
    torch.export.export(quantized, (torch.randn(SHAPE),))


@pytest.mark.parametrize(
    ("table", "scheme"),
    [("xnnpack", "a8w8"), ("tosa", "a8w8"), ("tosa", "a16w8"), ("qnn-htp", "a8w8"), ("exynos", "a8w8")],
)
def test_is_at_least_as_accurate_as_stock(table, scheme):
    model, batches, fresh = ConvNet().eval(), noise(8, *SHAPE), noise(64, *SHAPE)
    ours, theirs = qp.quantize(model, batches, table, scheme=scheme), stock(model, batches, table, scheme)
    assert accuracy(model, ours, fresh) >= accuracy(model, theirs, fresh)


@pytest.mark.parametrize("scheme", ["a8w8", "a8w8-dynamic", "a8w4-dynamic"])
def test_runs_in_xnnpack(scheme):
    model, batches = ConvNet().eval(), noise(4, *SHAPE)
    quantized = qp.quantize(model, batches, "xnnpack", scheme=scheme)
    assert accuracy(quantized, Xnnpack(quantized, batches[0]), batches) > 30


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_runs_in_tosa_integers(scheme):
    model, batches = ConvNet().eval(), noise(4, *SHAPE)
    quantized = qp.quantize(model, batches, "tosa", scheme=scheme)
    integers = Tosa(quantized, batches[0])
    assert (integers.delegates, integers.host_ops) == (1, [])
    assert accuracy(model, integers, batches) > accuracy(model, quantized, batches) - 1


def test_group_norm_with_a_dynamic_batch_is_one_call():
    model, shapes = nn.GroupNorm(3, 6, affine=False), ({0: Dim("batch", min=1)},)
    batches = [torch.randn(2, 6, 10, 10), torch.randn(20, 6, 10, 10)]
    quantized = qp.quantize(model, batches, "ethos-u55", dynamic_shapes=shapes)
    assert accuracy(model, quantized, [torch.randn(size, 6, 10, 10) for size in (1, 3, 7)]) >= 34


def test_batches_of_one_can_export_a_dynamic_batch():
    model = ConvNet().eval()
    quantized = qp.quantize(model, noise(8, 1, 3, 8, 8), "xnnpack", dynamic_shapes=({0: Dim("batch")},))
    assert accuracy(model, quantized, noise(2, 5, 3, 8, 8)) > 28


@pytest.mark.parametrize("table", ["ethos-u55", "xnnpack", "generic"])
def test_a_model_that_reads_its_batch_size(table):
    model = Fn(lambda m, x: m.linear(x.view(x.shape[0], -1)), linear=nn.Linear(8, 8))
    quantized = qp.quantize(model, noise(8, 16, 2, 4), table, dynamic_shapes=(({0: Dim("batch")},),))
    assert accuracy(model, quantized, noise(2, 5, 2, 4)) > 28


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, y):
        return self.linear(x) - y


def test_all_kinds_of_model_and_batch_give_one_result():
    model, pairs = TwoInputs(), [(torch.randn(3, 4), 3 * torch.randn(3, 4)) for _ in range(20)]

    def reusing_one_buffer():
        buffers = torch.empty(3, 4), torch.empty(3, 4)
        return (tuple(map(torch.Tensor.copy_, buffers, pair)) for pair in pairs)

    expected = qp.quantize(model, pairs, "generic")(*pairs[0])
    for source, batches in [
        (model, map(list, pairs)),
        (model, reusing_one_buffer()),
        (model, ({"x": x, "y": y} if i % 2 else {"y": y, "x": x} for i, (x, y) in enumerate(pairs))),
        (torch.export.export(model, pairs[0]), pairs),
        (torch.export.export(model, pairs[0][:1], {"y": pairs[0][1]}), pairs),
    ]:
        assert torch.equal(qp.quantize(source, batches, "generic")(x=pairs[0][0], y=pairs[0][1]), expected)


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "xnnpack"])
@pytest.mark.parametrize("exported", [False, True])
def test_the_callers_model_is_not_changed(table, exported):
    mask = torch.tensor([0.0] * 9 + [-torch.inf])
    model = nn.Sequential(ConvNet(), Fn(lambda m, x: (x + m.mask).softmax(-1), mask=mask)).eval()
    source = torch.export.export(model, (torch.randn(SHAPE),)) if exported else model
    before, code = copy.deepcopy(model.state_dict()), str(source)
    qp.quantize(source, noise(2, *SHAPE), table)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert mask[-1] == -torch.inf
    assert str(source) == code


def test_batches_are_not_kept():
    seen, alive = [], []

    def batches():
        for _ in range(60):
            batch = torch.randn(3, 4)
            seen.append(weakref.ref(batch))
            yield batch
        gc.collect()
        alive.append(sum(ref() is not None for ref in seen))

    qp.quantize(nn.Linear(4, 4), batches(), "generic")
    assert alive[0] <= 2


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "xnnpack", "generic"])
def test_nodes_keep_their_module(table):
    quantized = qp.quantize(ConvNet().eval(), noise(2, *SHAPE), table)
    calls = [n for n in quantized.graph.nodes if n.op == "call_function" and n.target is not getitem]
    paths = [list(n.meta["nn_module_stack"].values())[-1][0] for n in calls if not qdq_row(n.target)]
    assert {"stem.0", "stem.2", "blocks.0", "blocks.1", "head"} <= set(paths)


def test_a_given_quantizer_keeps_its_observers():
    from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype

    quantizer, batch = stock_quantizer("qnn-htp"), torch.randn(64, 4)
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, act_observer=MinMaxObserver)
    quantized = qp.quantize(nn.Linear(4, 4), [batch], "qnn-htp", quantizer=quantizer)
    ((activation, weight, _),) = read_encodings(quantized, aten.linear.default)
    assert activation.scale == pytest.approx(float(batch.max() - batch.min()) / 255)
    assert weight.granularity == "tensor"


@pytest.mark.parametrize("table", ["qnn-htp", "exynos", "tosa"])
@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(8, elementwise_affine=False),
        nn.LayerNorm(8, bias=False),
        Fn(lambda m, x: F.layer_norm(x, (8,))),
        nn.GroupNorm(2, 4, affine=False),
        nn.GroupNorm(2, 4),
        nn.RMSNorm(8, elementwise_affine=False),
    ],
    ids=["layer", "no_bias", "functional", "group", "group_affine", "rms"],
)
def test_norms_with_and_without_parameters(table, norm):
    model = nn.Sequential(nn.Linear(8, 8), norm).eval()
    quantized = qp.quantize(model, noise(8, 4, 4, 8), table)
    assert accuracy(model, quantized, noise(4, 4, 4, 8)) > 25


def test_layer_norm_without_parameters_builds_on_qnn():
    from tests.backends.qnn_lowering import lower

    batches = noise(2, 1, 4, 8)
    quantized = qp.quantize(nn.LayerNorm(8, elementwise_affine=False), batches, "qnn-htp")
    _, (ops,) = lower(quantized, (batches[0],), ours=False)
    assert "LayerNorm" in [kind for kind, _, _ in ops]


@pytest.mark.parametrize("table", ["qnn-htp", "exynos", "tosa", "xnnpack", "generic"])
def test_integer_tensors_are_left_alone(table):
    def forward(m, x):
        positions = torch.arange(4)
        order = torch.zeros(4, dtype=torch.int64).index_put((positions.flip(0),), positions)
        return m.linear(x).index_select(1, order), order + 1000

    model, x = Fn(forward, linear=nn.Linear(4, 4)), torch.randn(64, 4)
    values, order = qp.quantize(model, [x], table)(x)
    assert not order.is_floating_point()
    assert order.tolist() == [1003, 1002, 1001, 1000]
    assert sqnr(model(x)[0], values) > 30


@pytest.mark.parametrize("table", ["tosa", "qnn-htp"])
def test_one_loud_token_before_a_norm_does_not_drown_the_others(table):
    model, batches = nn.LayerNorm(384), noise(6, 1, 24, 384)
    for batch in batches:
        batch[0, 0, 7] = 200
    plain = accuracy(model, lambda x: model((x / 0.8).round() * 0.8), batches[4:])
    assert accuracy(model, qp.quantize(model, batches[:4], table), batches[4:]) > plain + 1


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_whole_numbers_stay_whole(scheme):
    x = torch.randn(100) * 3
    result = qp.quantize(Fn(lambda m, x: x.floor()), [x], "generic", scheme)(x)
    assert torch.equal(result, result.round())


def test_a_maximum_over_one_axis_given_as_a_number():
    model = Fn(lambda m, x: x.max(-1, keepdim=True).values + x)
    assert accuracy(model, qp.quantize(model, noise(4, 64, 8), "tosa"), noise(2, 64, 8)) > 30


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.GroupNorm(2, 8)], ids=["layer", "group"])
def test_the_largest_value_of_a_32_bit_constant_does_not_wrap(norm):
    norm.bias.data[0] = 5
    assert accuracy(norm, qp.quantize(norm, noise(4, 16, 8), "qnn-htp", "a16w8"), noise(2, 16, 8)) > 50


@pytest.mark.parametrize(
    ("table", "scheme"),
    [
        ("xnnpack", "a8w8-dynamic"),
        ("vulkan", "w8"),
        ("tosa", "a8w8"),
        ("qnn-htp", "a8w8"),
        ("exynos", "a8w8"),
    ],
)
def test_a_product_with_a_constant_is_a_layer(table, scheme):
    weight, bias = nn.Parameter(torch.randn(8, 16)), nn.Parameter(torch.randn(16))
    model = Fn(lambda m, x: torch.addmm(m.bias, x, m.weight), weight=weight, bias=bias)
    quantized = qp.quantize(model, noise(4, 16, 8), table, scheme)
    ((_, encoding, _),) = read_encodings(quantized, aten.linear.default)
    assert encoding.granularity == "channel"
    assert accuracy(model, quantized, noise(2, 16, 8)) > 30


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "generic"])
def test_a_fixed_transform_keeps_16_bits(table):
    model = nn.Module()
    model.register_buffer("filters", torch.randn(8, 16))
    model.forward = lambda x: x @ model.filters
    assert accuracy(model, qp.quantize(model, noise(4, 16, 8), table, "a16w8"), noise(2, 16, 8)) > 65


def test_small_constants_are_stored_and_large_ones_computed():
    def forward(m, x):
        return m.linear(x) + torch.arange(x.numel()).float().sin().view(x.shape)

    model = Fn(forward, linear=nn.Linear(8, 8))
    for rows, stored in [(16, True), (10_000, False)]:
        batches = noise(2, rows, 8)
        quantized = qp.quantize(model, batches, "xnnpack")
        assert (aten.sin.default not in {node.target for node in quantized.graph.nodes}) == stored
        assert accuracy(model, quantized, batches) > 30


@pytest.mark.parametrize(("table", "runtime"), [("tosa", Tosa), ("xnnpack", Xnnpack)])
@pytest.mark.parametrize("shape", [(16, 8), (2, 8, 16), (2, 8, 4, 4)], ids=str)
def test_a_batch_norm_with_no_layer_before_it_runs_in_integers(shape, table, runtime):
    model = nn.Sequential(nn.BatchNorm2d(8) if len(shape) == 4 else nn.BatchNorm1d(8), nn.ReLU()).eval()
    model[0].running_mean.normal_()
    model[0].running_var.uniform_(0.5, 2)
    quantized = qp.quantize(model, noise(8, *shape), table)
    integers = runtime(quantized, torch.randn(shape))
    assert not integers.host_ops
    assert accuracy(model, integers, noise(2, *shape)) > 30


@pytest.mark.parametrize("table", ["tosa", "qnn-htp", "generic"])
def test_attention_with_one_head_and_longer_keys(table):
    model = Fn(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, m.mask), mask=torch.randn(4, 8))
    batches = [(torch.randn(2, 4, 16), *torch.randn(2, 2, 8, 16)) for _ in range(8)]
    assert accuracy(model, qp.quantize(model, batches, table), batches) > 25


@pytest.mark.parametrize(
    "head",
    [
        lambda y: torch.cat([y[:, :2].sigmoid(), y[:, 2:]], 1),
        lambda y: y.slice_scatter(y[:, :2].sigmoid(), 1, 0, 2),
    ],
    ids=["joined", "assigned"],
)
def test_slices_of_a_quantized_tensor_run_in_xnnpack(head):
    model, batches = Fn(lambda m, x: head(m.conv(x)), conv=nn.Conv2d(3, 8, 3)), noise(8, *SHAPE)
    assert accuracy(model, Xnnpack(qp.quantize(model, batches, "xnnpack"), batches[0]), batches) > 32
