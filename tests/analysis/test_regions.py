import torch

from qpasses.analysis import Dataflow, regions, shared_encodings
from qpasses.ir import Program
from tests.cases import COARSE, A, Fn, fq


def flow(fn):
    return Dataflow(Program(torch.export.export(Fn(fn), (torch.randn(2, 4),))))


def names(nodes):
    return [node.name for node in nodes]


def test_a_residual_edge_does_not_join_the_two_sides_of_an_island():
    def forward(m, x):
        skip = fq(fq(x).tanh())
        return fq((skip + fq(skip.sin().cos())).relu())

    found = regions(flow(forward))
    assert [(r.kind, names(r.ops), names(r.before), names(r.after)) for r in found] == [
        ("integer", ["tanh"], [], ["sin", "add"]),
        ("float", ["sin", "cos"], ["tanh"], ["add"]),
        ("integer", ["add", "relu"], ["tanh", "cos"], []),
    ]


def test_an_op_on_constants_goes_with_its_reader():
    found = regions(flow(lambda m, x: fq(fq(fq(fq(x).tanh()).sin().cos()) * fq(torch.ones(4)))))
    assert [names(region.ops) for region in found] == [["tanh"], ["sin", "cos"], ["ones", "mul"]]


def test_ops_that_share_an_encoding_are_tied_until_one_computes():
    def forward(m, x):
        moved = fq(fq(fq(x, A).t(), A).flatten(), COARSE)
        return fq(fq(moved.tanh()).unsqueeze(0))

    groups = shared_encodings(flow(forward))
    assert [(names(g.ops), names(g.conflicts)) for g in groups] == [
        (["t", "flatten"], ["flatten"]),
        (["unsqueeze"], []),
    ]
