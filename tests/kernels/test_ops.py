import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from qpasses import kernels
from tests.kernels import reference
from tests.kernels.reference import assert_same_bits

ops = torch.ops.qpasses
X = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0))
PACKED = kernels.quantize(X, 0.1, 3, "4C")
CHANNELS = (torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 2, 3]), "4C", "cpu", "channel", 1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", CHANNELS[0])

    def forward(self, x):
        packed = kernels.quantize(x.relu(), 0.1, 3, "4W4C")
        repacked = kernels.pack(kernels.unpack(packed), "4C")
        return packed.data, kernels.dequantize(repacked, self.scales, 3, granularity="channel", axis=1) + 1


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.quantize.default, (X, 0.1, 3)),
        (ops.quantize.tensor, (X, *CHANNELS)),
        (ops.dequantize.default, (PACKED.data, X.shape, torch.float16, 0.1, 3, "4C")),
        (ops.dequantize.tensor, (PACKED.data, X.shape, torch.float32, *CHANNELS)),
        (ops.round_trip.default, (X.transpose(1, 2), 0.1, 3)),
        (ops.round_trip.tensor, (X, *CHANNELS)),
        (ops.pack.default, (X.to(torch.int8), "4H4W")),
        (ops.unpack.default, (PACKED.data, X.shape, "4C")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_opcheck(op, args):
    torch.library.opcheck(op, args)


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_round_trip_equals_torch_and_tracks_no_gradient(device, request):
    if device == "vulkan":
        request.getfixturevalue("vulkan")
    ours = ops.round_trip(X.clone().requires_grad_(), 0.1, 3, device=device, quant_min=-8, quant_max=7)
    assert not ours.requires_grad
    assert_same_bits(
        ours, reference.dequantize(reference.quantize(X, 0.1, 3, quant_min=-8, quant_max=7), 0.1, 3)
    )


def exported(strict):
    sizes = [{0: torch.export.Dim("batch"), 3: torch.export.Dim("width")}]
    return torch.export.export(Model(), (X,), dynamic_shapes=sizes, strict=strict).module()


TRACERS = {
    "export": lambda: exported(strict=False),
    "strict export": lambda: exported(strict=True),
    "compile": lambda: torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_plain_calls_survive_tracing_with_dynamic_shapes(tracer):
    traced = TRACERS[tracer]()
    for x in (X, torch.randn(3, 3, 5, 11)):
        for ours, eager in zip(traced(x), Model()(x), strict=True):
            assert_same_bits(ours, eager)


def test_tracing_with_real_tensors_records_the_ops():
    graph = make_fx(Model())(X).graph
    assert {ops.quantize.default, ops.dequantize.tensor} <= {node.target for node in graph.nodes}
