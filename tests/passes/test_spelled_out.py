import pytest
import torch

from qpasses.ir import Program
from qpasses.passes.norms.spelled_out import fuse_rms_norms
from tests.cases import Fn
from tests.norm_models import LlamaRMSNorm
from tests.oracles import float_graph


def rms(x, dim=-1, power=2):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-6)


def reused(m, x):
    r = rms(x)
    return x * r + r


def returned_unweighted(m, x):
    y = x * rms(x)
    return y * m.w + y


# Each is a function, and for each norm in it whether that absorbs a weight.
SPELLINGS = {
    "llama": (lambda m, x: m.llama(m.llama(x)), [True, True]),
    "gemma": (lambda m, x: (x * rms(x)).type_as(x) * (1 + m.w), [True]),
    "a product for the square": (lambda m, x: torch.rsqrt((x * x).mean(2, True) + 1e-6) * x, [False]),
    "a weight that varies": (lambda m, x: x * rms(x) * x[0, 0], [False]),
    "the unweighted value is used too": (returned_unweighted, [False]),
    "another dimension": (lambda m, x: x * rms(x, dim=1), []),
    "another power": (lambda m, x: x * rms(x, power=4), []),
    "another tensor": (lambda m, x: x.sin() * rms(x), []),
    "the statistic is used twice": (reused, []),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_true_rms_norms_are_fused(name):
    function, weighted = SPELLINGS[name]
    model, x = Fn(function, llama=LlamaRMSNorm(6), w=torch.randn(6)), torch.randn(2, 6, 6)
    graph = float_graph(model, x)
    fuse_rms_norms(Program(graph))
    graph.recompile()

    norms = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.rms_norm.default)
    assert [norm.args[2] is not None for norm in norms] == weighted
    torch.testing.assert_close(graph(x), model(x))
