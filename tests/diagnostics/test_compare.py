import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import qpasses as qp
from examples import fix_worst_layer
from qpasses.analysis import module_path
from qpasses.calibration.graphs import stored
from tests.calibration.nets import Block, noise, photos, resnet18
from tests.calibration.stock import accuracy, stock, stock_quantizer
from tests.diagnostics.damage import CAUSES, damaged, quantized_layers
from tests.oracles import float_graph, sqnr

SHAPE = 2, 4, 8, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def residual_net(width=4, activation=nn.ReLU):
    model = nn.Sequential()
    model.stem, model.norm, model.act = nn.Conv2d(4, width, 3, padding=1), nn.BatchNorm2d(width), activation()
    model.block, model.flatten, model.head = Block(width, width), nn.Flatten(), nn.Linear(64 * width, 16)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.1, 0.5)
    return model.eval()


class Net(nn.Module):
    """A function of the given modules and an input."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(1)
    model = residual_net()
    return model, stock(model, noise(16, *SHAPE), "xnnpack")


def own_weights_are_fine(report):
    """Int8 weights give about 45 dB. A layer held against the wrong tensor would give about none."""
    return all(layer.weights > 35 for layer in report)


class TestFigures:
    def test_one_layer_against_arithmetic_done_by_hand(self):
        model = nn.Sequential(nn.Linear(16, 16)).eval()
        quantized = stock(model, noise(2, 8, 16), "xnnpack")
        batches = [2 * x for x in noise(3, 8, 16)]
        (node,) = quantized_layers(quantized)
        weight = stored(node.args[1].args[0]) * stored(node.args[1].args[1])[:, None]

        def layer(x, convert):
            return convert(F.linear(convert(x, node.args[0]), weight, model[0].bias), next(iter(node.users)))

        def clamp(x, qdq):
            scale, zero_point, low, high = qdq.args[1:5]
            return x.clamp((low - zero_point) * scale, (high - zero_point) * scale)

        x = torch.cat(batches)
        exact, actual = model(x), torch.cat([quantized(batch) for batch in batches])
        clamped, unrounded = layer(x, clamp), layer(x, lambda x, _: x)
        (found,) = qp.compare(model, quantized, batches).layers
        assert (found.name, found.harm, found.cause) == ("0", 1, "clipping")
        assert found.sqnr == pytest.approx(sqnr(exact, actual), abs=0.01)
        assert found.weights == pytest.approx(sqnr(exact, unrounded), abs=0.01)
        assert found.rounding == pytest.approx(sqnr(exact, exact + actual - clamped), abs=0.01)
        assert found.clipping == pytest.approx(sqnr(exact, exact + clamped - unrounded), abs=0.3)
        assert found.added == pytest.approx(found.sqnr, abs=0.3)

    @pytest.mark.parametrize(
        "quantize",
        [
            lambda model, data: stock(model, data, "xnnpack"),
            lambda model, data: stock(model, data, "xnnpack", "dynamic"),
            lambda model, data: stock(model, data, "tosa"),
            lambda model, data: stock(model, data, "qnn-htp"),
            lambda model, data: qp.quantize(model, data, "generic"),
        ],
        ids=["xnnpack", "dynamic", "arm", "qnn", "ours"],
    )
    def test_any_quantizer(self, quantize):
        model, batches = residual_net(), noise(3, *SHAPE)
        quantized = quantize(model, noise(8, *SHAPE))
        report = qp.compare(model, quantized, batches)
        assert report.outputs == {"output_0": pytest.approx(accuracy(model, quantized, batches), abs=0.01)}
        names = {layer.name for layer in report}
        assert {"stem", "block.conv1", "block.conv2", "head"} <= names <= dict(model.named_modules()).keys()
        assert own_weights_are_fine(report)
        assert sum(layer.harm for layer in report) == pytest.approx(1)

    def test_inherited_error_is_not_added_error(self, pair):
        with damaged(quantized_layers(pair[1])[0], "noisy"):
            report = qp.compare(*pair, noise(2, *SHAPE))
        assert report["stem"].added < 6
        assert report["head"].sqnr < 10
        assert report["head"].added > 25

    def test_the_culprit_need_not_be_where_sqnr_drops(self):
        """The first layer rounds away a signal that rides on an offset, which the second takes off."""
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)).eval().requires_grad_(False)
        model[0].bias.fill_(50)
        model[1].weight.copy_(torch.eye(8))
        model[1].bias.fill_(-50)
        report = qp.compare(model, qp.quantize(model, noise(4, 64, 8), "generic"), noise(2, 64, 8))
        assert report["0"].sqnr > 50 > 25 > report["1"].sqnr
        assert report.worst(1) == [report["0"]]
        assert report["0"].added > report["1"].added

    def test_a_noisy_layer_that_hardly_matters_ranks_low(self):
        model = Net(lambda m, x: m.main(x) + m.side(x) * 1e-3, main=nn.Linear(8, 8), side=nn.Linear(8, 8))
        quantized = qp.quantize(model, noise(4, 64, 8), "generic")
        with damaged(quantized_layers(quantized)[1], "noisy"):
            report = qp.compare(model, quantized, noise(2, 64, 8))
        assert report["side"].added < 5
        assert report["side"].harm < 0.05 < report["main"].harm

    @pytest.mark.parametrize("between", [nn.Identity, nn.ReLU, nn.LeakyReLU])
    def test_a_layer_that_was_rescaled_for_its_norm(self, between):
        model = nn.Sequential(nn.Conv2d(4, 8, 3), between(), nn.GroupNorm(4, 8), nn.Conv2d(8, 4, 1)).eval()
        model[0].weight.data *= torch.tensor([1, 1, 4, 4, 16, 16, 0.5, 0.5]).view(8, 1, 1, 1)
        quantized = qp.quantize(model, noise(8, *SHAPE), "tosa")
        report = qp.compare(model, quantized, noise(2, *SHAPE))
        assert own_weights_are_fine(report)
        assert report["0"].sqnr > 28
        with damaged(quantized_layers(quantized)[0], "shuffled"):
            assert qp.compare(model, quantized, noise(2, *SHAPE)).worst(1)[0].name == "0"

    @pytest.mark.parametrize("function", [F.gelu, torch.sigmoid, lambda x: x * torch.sigmoid(1.702 * x)])
    def test_clipping_that_the_next_op_flattens_does_not_count(self, function):
        model = Net(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
        model.a.bias.data[0] = -200
        layer = qp.compare(model, qp.quantize(model, noise(16, 64, 8), "generic"), noise(2, 64, 8))["a"]
        assert min(layer.sqnr, layer.clipping) > 20

    @pytest.mark.parametrize(("groups", "table"), [(8, "ethos-u55"), (4, "ethos-u55"), (8, "generic")])
    def test_pruned_filters_before_a_norm(self, groups, table):
        model = nn.Sequential(
            nn.Conv2d(4, 8, 3), nn.GroupNorm(groups, 8), nn.ReLU(), nn.Conv2d(8, 8, 3)
        ).eval()
        model[0].weight.data[:2] = 0
        quantized, batches = qp.quantize(model, noise(16, *SHAPE), table), noise(2, *SHAPE)
        report = qp.compare(model, quantized, batches)
        assert report.sqnr == pytest.approx(accuracy(model, quantized, batches), abs=0.01)
        assert own_weights_are_fine(report)

    def test_outputs_count_alike_whatever_their_size(self):
        def forward(m, x):
            return {"loud": m.loud(x), "quiet": [m.quiet(x), None], "label": x.argmax(1)}

        model = Net(forward, loud=nn.Linear(8, 8), quiet=nn.Linear(8, 8))
        model.loud.weight.data *= 1e4
        quantized = qp.quantize(model, noise(4, 32, 8), "generic")
        with damaged(quantized_layers(quantized)[1], "noisy"):
            report = qp.compare(model, quantized, noise(2, 32, 8))
        assert list(report.outputs) == ["loud", "quiet_0", "label"]
        assert report.sqnr == report.outputs["quiet_0"] < 10
        assert report.worst(1)[0].name == "quiet"

    def test_a_graph_with_nothing_quantized(self, pair):
        report = qp.compare(pair[0], float_graph(pair[0], torch.randn(SHAPE)), noise(1, *SHAPE))
        assert report.sqnr == math.inf
        assert {(layer.harm, layer.cause, layer.added) for layer in report} == {(0, None, math.inf)}


class TestPlantedDamage:
    @pytest.mark.parametrize("fault", CAUSES)
    def test_ranks_first_with_its_cause(self, pair, fault):
        for node in quantized_layers(pair[1]):
            with damaged(node, fault):
                (worst,) = qp.compare(*pair, noise(2, *SHAPE)).worst(1)
            assert (worst.name, worst.cause) == (module_path(node), CAUSES[fault])

    def test_ranks_first_anywhere_in_resnet18(self):
        model, batches = resnet18(), [torch.cat(photos(4, seed=1, size=64))]
        quantized = qp.quantize(model, [torch.cat(photos(4, seed, size=64)) for seed in (2, 3)], "generic")
        for index, node in enumerate(quantized_layers(quantized)):
            with damaged(node, list(CAUSES)[index % len(CAUSES)]):
                assert qp.compare(model, quantized, batches).worst(1)[0].name == module_path(node)


def writes_through_a_view(m, x):
    x.mul_(2)
    y = m.a(x)
    y[:, :4].mul_(3)
    y[:, 4:] = m.b(y)[:, 4:]
    return m.c(y)


def keeps_state(m, x):
    m.total.add_(m.a(x))
    return m.c(m.b(m.total))


def masks_attention(m, x):
    mask = torch.full((8, 8), torch.finfo(x.dtype).min).triu(1)
    return m.c(m.softmax(m.a(x) @ x.T + mask) @ m.b(x))


GRAPHS = {
    "shared": lambda m, x: m.c(m.alias(m.b(m.a(m.a(x))))),
    "view": writes_through_a_view,
    "state": keeps_state,
    "mask": masks_attention,
    "split": lambda m, x: m.c(torch.cat(m.b(m.a(x)).chunk(2, 1)[::-1], 1)),
    "cast": lambda m, x: m.c((y := m.b(m.a(x))) + m.norm(y)),
    "detach": lambda m, x: m.c(m.b(m.a(x)).detach()),
    "argmax": lambda m, x: m.c(m.b(m.a(x))).argmax(1),
    "unused": lambda m, x: (m.softmax(y := m.b(m.a(x))), m.c(y))[1],
    "cond": lambda m, x: torch.cond(x.sum() > 0, lambda y: m.c(y), lambda y: -y, (m.b(m.a(x)),)),
}


class TestGraphs:
    @pytest.mark.parametrize("name", GRAPHS)
    def test_unusual_dataflow(self, name):
        model = Net(GRAPHS[name], softmax=nn.Softmax(1), **{key: nn.Linear(8, 8) for key in "abc"})
        model.alias, model.norm = model.a, Net(lambda _, x: x.to(torch.float32).tanh())
        model.register_buffer("total", torch.zeros(8, 8))
        quantized, batches = qp.quantize(model, noise(16, 8, 8), "generic"), noise(3, 8, 8)
        before = copy.deepcopy([model.state_dict(), quantized.state_dict(), batches])
        report = qp.compare(model, quantized, batches)
        (middle,) = (node for node in quantized_layers(quantized) if module_path(node) == "b")
        with damaged(middle, "shuffled"):
            assert qp.compare(model, quantized, batches).worst(1)[0].name == "b"
        torch.testing.assert_close(
            [model.state_dict(), quantized.state_dict(), batches], before, rtol=0, atol=0
        )
        assert own_weights_are_fine(report)
        with torch.no_grad():
            outputs = [[module(x.clone()) for x in batches] for module in (model, quantized)]
        if name != "argmax":
            assert report.sqnr == pytest.approx(sqnr(*outputs), abs=0.01)

    def test_writes_through_views_in_a_graph_that_kept_them(self):
        model = Net(writes_through_a_view, **{key: nn.Linear(8, 8) for key in "abc"})
        batches = noise(2, 8, 8)
        report = qp.compare(model, float_graph(model, torch.randn(8, 8)), batches)
        assert {report.sqnr, *(layer.added for layer in report), *(layer.sqnr for layer in report)} == {
            math.inf
        }

    def test_ops_of_the_root_have_names_that_overrides_take(self):
        weights = {key: nn.Parameter(torch.randn(8, 8)) for key in "uv"}
        model = Net(lambda m, x: F.linear(F.relu(F.linear(x, m.u)), m.v), **weights)
        quantized = qp.quantize(model, noise(8, 32, 8), "generic")
        with damaged(quantized_layers(quantized)[0], "noisy"):
            (worst,) = qp.compare(model, quantized, noise(2, 32, 8)).worst(1)
        assert (worst.name, worst.cause) == ("linear", "weights")
        mended = qp.quantize(model, noise(8, 32, 8), "generic", overrides={worst.name: "float"})
        assert [node.name for node in quantized_layers(mended)] == ["linear_1"]

    def test_a_transformer_layer_with_a_fused_path(self):
        model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        quantized, batches = qp.quantize(model, noise(8, 2, 6, 16), "generic"), noise(2, 2, 6, 16)
        report = qp.compare(model, quantized, batches)
        assert report.sqnr == pytest.approx(accuracy(model, quantized, batches), abs=0.01)
        assert own_weights_are_fine(report)
        assert {"self_attn", "linear1", "norm2"} <= {layer.name for layer in report}

    def test_a_wholly_masked_row_is_an_error_of_its_layer_and_no_parting(self):
        def forward(m, x):
            return m.c(m.softmax(m.a(x) + torch.full((8, 8), torch.finfo(x.dtype).min).triu()))

        model = Net(forward, softmax=nn.Softmax(1), a=nn.Linear(8, 8), c=nn.Linear(8, 8))
        report = qp.compare(model, qp.quantize(model, noise(8, 8, 8), "generic"), noise(2, 8, 8))
        assert report["softmax"].weights < 30 < report["c"].weights

    def test_an_op_with_no_derivative(self):
        model = Net(
            lambda m, x: torch.igamma(m.b(m.a(x)).exp(), x.exp()), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
        )
        quantized = qp.quantize(model, noise(4, 8, 8), "generic")
        with damaged(quantized_layers(quantized)[0], "shuffled"):
            report = qp.compare(model, quantized, noise(2, 8, 8))
        assert report.worst(1)[0].name == "a"
        assert "no derivative" in str(report)


class TestInputs:
    def test_every_form_gives_the_same_report(self, pair):
        model, quantized = pair
        batches = noise(2, *SHAPE)
        expected = qp.compare(model, quantized, batches)
        assert qp.compare(model, quantized, ((x,) for x in batches)) == expected
        assert qp.compare(model, quantized, [{"input": x} for x in batches]) == expected
        with torch.inference_mode():
            assert qp.compare(model, quantized, [x.clone() for x in batches]) == expected
        programs = [torch.export.export(module, (batches[0],)) for module in pair]
        exported = qp.compare(*programs, batches)
        assert [x.name for x in exported] == [x.name for x in expected]
        assert [x.added for x in exported] == pytest.approx([x.added for x in expected])

    def test_a_model_in_training_mode_is_left_as_it_was(self, pair):
        model, batches = copy.deepcopy(pair[0]).train(), noise(2, *SHAPE)
        assert qp.compare(model, pair[1], batches) == qp.compare(*pair, batches)
        assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
        assert all(parameter.grad is None for parameter in model.parameters())

    def test_batches_of_several_sizes(self, pair):
        batches = [torch.randn(size, *SHAPE[1:]) for size in (2, 5, 1)]
        quantized = qp.quantize(pair[0], batches, "generic", dynamic_shapes=({0: torch.export.Dim.AUTO},))
        assert qp.compare(pair[0], quantized, batches).sqnr == pytest.approx(
            accuracy(pair[0], quantized, batches)
        )

    def test_no_tensor_outlives_its_batch(self, pair):
        alive, seen = [], []

        def batches():
            for _ in range(5):
                alive.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
                seen.append(weakref.ref(batch := torch.randn(SHAPE)))
                yield batch

        gc.disable()
        try:
            qp.compare(*pair, batches())
        finally:
            gc.enable()
        assert alive[4] <= alive[2]
        assert not any(reference() is not None for reference in seen)


def with_part(name, module):
    def change(model):
        setattr(model, name, module)
        return model

    return change


class TestBadInput:
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda model: nn.Sequential(model), "part at 'stem': the float one has no module"),
            (lambda _: residual_net(), "part at 'stem': its weights are nothing like"),
            (lambda _: residual_net(width=8), r"part at 'stem': it gives shape \(2, 8, 8, 8\) in the float"),
            (with_part("act", nn.Tanh()), "part at 'act': it is Tanh in the float one, and ReLU"),
            (with_part("extra", nn.Sigmoid()), "part at 'extra': the float one runs it after 'head'"),
            (with_part("extra", nn.Linear(16, 3)), r"part at 'output': the float one gives \[\(2, 3\)\]"),
            (lambda model: Net(lambda m, x: m.stem(x), **dict(model.named_children())), "'act': .* 0 times"),
        ],
    )
    def test_models_that_do_not_correspond(self, pair, change, message):
        with pytest.raises(qp.QPassesError, match=message):
            qp.compare(change(copy.deepcopy(pair[0])), pair[1], noise(1, *SHAPE))

    def test_a_module_that_computes_something_else(self):
        model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(0), nn.Linear(8, 8)).eval()
        quantized = qp.quantize(model, noise(2, 4, 8), "generic")
        model[1].dim = 1
        with pytest.raises(qp.QPassesError, match="part at '1': it has no weights"):
            qp.compare(model, quantized, noise(1, 4, 8))

    @pytest.mark.parametrize(
        ("batches", "message"),
        [
            ([], "no batches"),
            (torch.ones(SHAPE), "not an iterable of batches"),
            ([torch.ones(SHAPE), "cat"], "batch 1 is of type str"),
            ([(torch.ones(SHAPE), torch.ones(2))], "arguments of batch 0 do not fit"),
            ([torch.ones(SHAPE), torch.full(SHAPE, math.nan)], "batch 1 holds NaN"),
            ([torch.full(SHAPE, math.inf)], "gives NaN on batch 0"),
            (
                [torch.ones(SHAPE), torch.ones(2, 4, 9, 9)],
                r"batch 1.*\(2, 4, 9, 9\).*export: .*\(2, 4, 8, 8\)",
            ),
            ([torch.ones(SHAPE).double()], "batch 0.*float64.*export: torch.float32"),
        ],
    )
    def test_batches(self, pair, batches, message):
        with pytest.raises(qp.QPassesError, match=message):
            qp.compare(*pair, batches)
        assert not any(module._forward_hooks for module in pair[0].modules())

    def test_arguments(self, pair):
        model, quantized = pair
        batches = noise(1, *SHAPE)
        prepared = prepare_pt2e(float_graph(model, batches[0]), stock_quantizer("xnnpack"))
        folded = copy.deepcopy(quantized)
        qp.Pipeline([qp.AnnotateQuantAttrs("generic"), qp.FoldQDQ("generic")])(folded)
        for arguments, message in [
            ((quantized, model), "float model comes first"),
            (("model.pt", quantized), "must be a Module"),
            ((model, torch.fx.symbolic_trace(nn.Linear(2, 2))), "not come from torch.export"),
            ((model, prepared), "convert_pt2e"),
            ((model, folded), "UnfoldQDQ"),
        ]:
            with pytest.raises(qp.QPassesError, match=message):
                qp.compare(*arguments, batches)
        report = qp.compare(*pair, batches)
        with pytest.raises(qp.QPassesError, match="cannot be -1"):
            report.worst(-1)
        with pytest.raises(qp.QPassesError, match="Did you mean 'head'"):
            report["haed"]


def test_the_example_recovers_its_accuracy_with_one_override():
    in_float, quantized, mended = fix_worst_layer.main()
    assert quantized < in_float - 0.05
    assert mended >= in_float - 0.005
