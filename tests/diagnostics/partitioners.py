"""What the real partitioners delegate, op by op, and varied graphs to ask them about."""

import contextlib
import copy
from collections import defaultdict
from unittest import mock

import torch
import torch.nn.functional as F
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition import qnn_partitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch import nn

from qpasses.analysis import Dataflow
from qpasses.diagnostics.hosting import fresh_copy
from qpasses.ir import Program
from qpasses.tables.ops import is_a
from tests.calibration.stock import stock_quantizer
from tests.cases import Fn
from tests.oracles import float_graph, pt2e


def partitioner(table):
    if table == "qnn-htp":
        options = qnn.generate_htp_compiler_spec(use_fp16=False)
        return qnn_partitioner.QnnPartitioner(
            qnn.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
        )
    if table.startswith("ethos"):
        return EthosUPartitioner(EthosUCompileSpec(f"{table}-128"))
    return {"xnnpack": XnnpackPartitioner, "vulkan": VulkanPartitioner}[table]()


def quantized(model, inputs, table, scheme="a8w8", dynamic_shapes=None):
    """The ExportedProgram that the backend's own tutorial gives, or the float one."""
    if scheme != "float":
        quantizer = stock_quantizer("xnnpack" if table == "vulkan" else table, scheme)
        model = pt2e(float_graph(copy.deepcopy(model), inputs, dynamic_shapes), quantizer, [inputs])
    return torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)


class _Seen(BaseException):
    pass


class _Witness(Partitioner):
    """Notes what a partitioner tags, then stops the lowering, which saves compiling."""

    def __init__(self, real):
        self.real, self.tagged = real, defaultdict(list)

    def ops_to_not_decompose(self, program):
        return self.real.ops_to_not_decompose(program)

    def partition(self, program):
        tagged = self.real.partition(program).tagged_exported_program
        flow = Dataflow(Program(tagged))
        for node in flow.ops:
            if is_a(node.target, "aten.to") and node.args[0].name.startswith("_lifted_tensor_constant"):
                continue  # Lowering makes the 3 of `x / 3` an integer tensor, and casts it on the CPU.
            self.tagged[node.meta.get("custom", {}).get("origin")].append("delegation_tag" in node.meta)
        raise _Seen


@contextlib.contextmanager
def _without_qnn_sdk():
    """The stand-in for QNN's validator accepts whatever the node builders can build."""
    judge = qnn_partitioner.QnnOperatorSupport.is_node_supported

    def is_node_supported(self, modules, node):
        try:
            return judge(self, modules, node)
        except KeyError:  # An op with no builder stops the lowering, until the user skips it by name.
            if node.target.__name__ in self.node_visitors:
                raise
            return False

    with (
        mock.patch.object(qnn_partitioner, "get_current_qnn_manager"),
        mock.patch.object(qnn_partitioner.QnnOperatorSupport, "is_node_supported", is_node_supported),
    ):
        yield


def compare_with_partitioner(program, report):
    """The number of ops, those on which the report is wrong, and whether anything was really delegated.

    An op counts as delegated if all that it is lowered to is. One that lowering removes is on no CPU.
    """
    ops = Dataflow(Program(program)).ops
    for index, node in enumerate(ops):
        node.meta["custom"] = {**node.meta.get("custom", {}), "origin": index}
    witness, passes = _Witness(partitioner(report.table)), None
    config = EdgeCompileConfig(_check_ir_validity=False)
    if report.table == "qnn-htp":
        manager, config = get_qnn_pass_manager_cls()(), qnn.qnn_edge_config()
        program = manager.transform_for_export_pipeline(fresh_copy(program))
        passes = manager.get_to_edge_transform_passes(program)
    with contextlib.suppress(_Seen), _without_qnn_sdk():
        to_edge_transform_and_lower(program, passes, [witness], compile_config=config)
    on_cpu = {node for region in report.regions if region.kind == "cpu" for node in region.ops}
    wrong = [node for index, node in enumerate(ops) if all(witness.tagged[index]) == (node in on_cpu)]
    return len(ops), wrong, any(map(any, witness.tagged.values()))


def _image(*layers):
    return lambda: (nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *layers), (torch.randn(1, 3, 16, 16),))


def _between_convs(fn, channels=8, **state):
    return _image(Fn(fn, **state), nn.Conv2d(channels, 4, 1))


def _tokens(*layers):
    return lambda: (nn.Sequential(nn.Linear(16, 16), *layers, nn.Linear(16, 8)), (torch.randn(1, 6, 16),))


def _on_tokens(fn, **state):
    return _tokens(Fn(fn, **state))


def _attention(m, x):
    q = x.view(1, 6, 2, 8).transpose(1, 2)
    return ((q @ q.transpose(2, 3) / 3).softmax(-1) @ q).transpose(1, 2).reshape(1, 6, 16)


def _odd_forms(m, x):
    """Forms of common ops that one backend or another lacks."""
    reductions = x.mean(), x.sum(2), x.amax(-1), x.norm(dim=-1), x.topk(2, 2).values
    pools = F.max_pool2d(x, 2, 1, dilation=2), F.adaptive_avg_pool2d(x, 3)
    others = (
        x.clamp(min=x.sin()),
        x.round(decimals=1),
        x[None].tanh(),
        F.layer_norm(x, x.shape[1:]),
        F.mish(x),
    )
    return *reductions, *pools, *others


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    GRAPHS = {
        "conv_bn_relu": _image(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU6()),
        "classifier": _image(nn.MaxPool2d(2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
        "residual": _between_convs(lambda m, x: F.relu(x + m.conv(x)), conv=nn.Conv2d(8, 8, 1)),
        "squeeze_excite": _between_convs(lambda m, x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        "concat": _between_convs(lambda m, x: torch.cat([x, x.tanh()], 1), 16),
        "split": _between_convs(lambda m, x: torch.mul(*x.chunk(2, 1)), 4),
        "slices": _between_convs(lambda m, x: x[:, :, 2:10][..., ::2]),
        "padding": _between_convs(lambda m, x: F.pad(F.pad(x, (1, 1, 1, 1)), (1, 1, 1, 1), "reflect")),
        "upsample": _image(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 4, 1)),
        "pixel_shuffle": _image(nn.PixelShuffle(2), nn.Conv2d(2, 4, 1)),
        "transposed": _image(nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Hardswish()),
        "long_stride": _image(nn.Conv2d(8, 8, 5, stride=4, padding=2), nn.Conv2d(8, 8, 4, stride=4)),
        "sparse_pool": _image(nn.MaxPool2d(2, 3), nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 4, 1)),
        "group_norm": _image(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)),
        "instance_norm": _image(nn.InstanceNorm2d(8), nn.LeakyReLU(), nn.Conv2d(8, 4, 1)),
        "prelu": _image(nn.PReLU(8), nn.Conv2d(8, 4, 1), nn.Hardsigmoid()),
        "channel_softmax": _image(nn.Softmax(1)),
        "argmax": _image(Fn(lambda m, x: x.argmax(1))),
        "conv1d": lambda: (
            nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Conv1d(4, 4, 3, 2)),
            (torch.randn(1, 2, 32),),
        ),
        "conv3d": lambda: (nn.Sequential(nn.Conv3d(2, 4, 3), nn.ReLU()), (torch.randn(1, 2, 6, 6, 6),)),
        "mlp": _tokens(nn.ReLU(), nn.Dropout(), nn.Linear(16, 16), nn.Tanh()),
        "layer_norm": _tokens(nn.LayerNorm(16)),
        "rms_norm": _tokens(nn.RMSNorm(16)),
        "attention": _on_tokens(_attention),
        "sdpa": _on_tokens(lambda m, x: F.scaled_dot_product_attention(*[x.unsqueeze(0)] * 3).squeeze(0)),
        "scalars": _on_tokens(lambda m, x: (x * 0.5 + 1.0).clamp(-1, 2) / 3.0),
        "powers": _on_tokens(lambda m, x: (x**2 + 1.0).rsqrt() + x**3),
        "reductions": _on_tokens(lambda m, x: x - x.amax(-1, keepdim=True) + x.sum(1, keepdim=True)),
        "where": _on_tokens(lambda m, x: torch.where(x > 0, x, -x)),
        "cumsum": _on_tokens(lambda m, x: x.cumsum(1).abs().sqrt()),
        "sort": _on_tokens(lambda m, x: x.sort(-1).values),
        "trigonometry": _on_tokens(lambda m, x: torch.stack([x.sin(), x.cos()]).mean(0)),
        "computed_weight": _on_tokens(lambda m, x: F.linear(x, m.w.tanh()), w=torch.randn(16, 16)),
        "embedding": lambda: (
            nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 8)),
            (torch.randint(20, (1, 6)),),
        ),
        "encoder": _tokens(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
        "lstm": _on_tokens(lambda m, x: m.lstm(x[:, :2])[0], lstm=nn.LSTM(16, 16, batch_first=True)),
        "activations": _tokens(
            nn.ELU(), nn.Softplus(), nn.Mish(), nn.LogSoftmax(-1), nn.SELU(), nn.Softsign()
        ),
        "glu": _on_tokens(lambda m, x: F.glu(torch.cat([x, x], -1))),
        "einsum": _on_tokens(lambda m, x: torch.einsum("btc,bsc->bts", x, x) @ x),
        "moves": _on_tokens(
            lambda m, x: (
                x.roll(1, 1)
                .flip(-1)
                .repeat(1, 2, 1)
                .permute(1, 0, 2)
                .contiguous()[:, 0]
                .unsqueeze(0)
                .detach()
                .float()
            )
        ),
        "pools": _image(
            nn.AvgPool2d(2),
            nn.AdaptiveAvgPool2d(4),
            nn.MaxPool2d(2, 1, dilation=2),
            nn.Upsample(scale_factor=2),
            nn.AdaptiveMaxPool2d(2),
        ),
        "pools_1d": _tokens(nn.MaxPool1d(2), nn.Linear(8, 32), nn.AvgPool1d(2)),
        "statistics": _on_tokens(
            lambda m, x: (
                F.normalize(x, dim=-1)
                + x.var(-1, keepdim=True)
                + x.std(1, keepdim=True)
                + x.max(-1, keepdim=True).values
                + x.mean()
            )
        ),
        "index": _on_tokens(
            lambda m, x: x[:, m.i] + x.index_select(1, m.i) + torch.zeros_like(x[:, :2]) + torch.ones(16),
            i=torch.tensor([0, 3]),
        ),
        "masked": _on_tokens(
            lambda m, x: (1 - x).masked_fill(m.k, 0.0).tril().clamp(min=-1).square(),
            k=torch.rand(6, 16) > 0.5,
        ),
        "matrix_products": _on_tokens(
            lambda m, x: torch.add(x @ m.w, x, alpha=2)[0].mm(m.w).t().t().unbind(0)[0], w=torch.randn(16, 16)
        ),
        "odd_convolutions": _image(
            nn.ReLU(),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 2, padding="same"),
            nn.ConvTranspose2d(8, 8, 3, groups=2),
            nn.ChannelShuffle(2),
            nn.Dropout2d(),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="replicate"),
        ),
        "math": _on_tokens(
            lambda m, x: (
                torch.maximum(x.exp().log1p().reciprocal(), x.erf()).floor() % 2 + x.sign() / (x.abs() + 1)
            )
        ),
        "batched": lambda: (
            nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2, 2)),
            (torch.randn(2, 4, 8, 8),),
        ),
        "odd_forms": _image(Fn(_odd_forms)),
        "view_only": lambda: (nn.Flatten(), (torch.randn(2, 3, 4),)),
        "sort_only": lambda: (Fn(lambda m, x: x.sort().values), (torch.randn(2, 8),)),
    }


def build(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = GRAPHS[name]()
    return model.eval(), inputs
