import itertools
import json

import pytest
import torch
from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager

import qpasses as qp
from benchmarks.growth import linears
from qpasses.diagnostics import costs
from tests.programs import lower, state


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the passes move, so that times are exact."""
    now = [0.0]
    monkeypatch.setattr(costs, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    return spend


def test_each_pass_gets_what_the_one_before_left_and_the_program_stays():
    program = linears(2)
    before = state(program)
    report = qp.benchmark(lower(), program, runs=3)
    assert [
        (t.name, t.nodes_before, t.nodes_after, len(t.seconds)) for t in (*report.passes, report.total)
    ] == [
        ("AnnotateQuantAttrs", 18, 18, 3),
        ("FoldQDQ", 18, 10, 3),
        ("InsertIOQDQ", 10, 12, 3),
        ("Total", 18, 12, 3),
    ]
    assert state(program) == before


def test_every_run_has_a_copy_of_its_own_even_for_a_pass_that_holds_the_program():
    class Zeroes:
        def __init__(self, program):
            self.program = program

        def __call__(self, module):
            assert all(tensor.any() for tensor in list(self.program.state_dict.values())[:2])
            for tensor in self.program.state_dict.values():
                tensor.zero_()

    program = linears(1)
    qp.benchmark(pass_ := Zeroes(program), program)
    assert pass_.program is program
    assert next(iter(program.state_dict.values())).any()


def test_the_spread_leaves_out_the_warm_up_and_the_factory(clock):
    times = itertools.chain([100, 3, 1, 8], itertools.repeat(100))

    def factory(program):
        clock(1000)
        return lambda module: clock(next(times))

    (timing,) = qp.benchmark(factory, linears(1), runs=3).passes
    assert (timing.seconds, timing.best, timing.median) == ((3, 1, 8), 1, 3)


def test_a_ratio_and_the_growth_exponent(clock):
    def linear(module):
        clock(len(module.graph.nodes))

    def quadratic(module):
        clock(len(module.graph.nodes) ** 2)

    report = qp.benchmark(linear, map(linears, (4, 1, 2)), baseline=quadratic, runs=1, memory=False)
    assert (report.total.growth, report.baseline.total.growth) == pytest.approx((1, 2))
    assert report.speedup == report.total.nodes_before == 32
    assert all(text in str(report) for text in ("n^1.00", "n^2.00", "32.00 times"))
    assert json.loads(report.to_json())["baseline"]["passes"][0]["curve"] == [
        [11, 121],
        [18, 324],
        [32, 1024],
    ]


def test_peak_memory_counts_tensors_and_python_objects_that_are_gone_by_the_end(capfd):
    def tensor(module):
        torch.empty(4_000_000, dtype=torch.int8)

    def python(module):
        bytearray(2_000_000)

    report = qp.benchmark([tensor, python, lambda module: None], linears(1), runs=1)
    assert [t.peak_bytes for t in report.passes] == pytest.approx([4e6, 2e6, 0], abs=2e4)
    assert capfd.readouterr().err == ""


def test_a_stock_backends_whole_list():
    program = linears(2)
    passes = QnnPassManager().get_to_edge_transform_passes(program)
    report = qp.benchmark(passes, program, runs=1, memory=False)
    assert [timing.name for timing in report.passes] == [type(pass_).__name__ for pass_ in passes]
    assert report.total.nodes_after < report.total.nodes_before == len(program.graph.nodes)


def test_a_graph_module():
    report = qp.benchmark(qp.Pipeline(lower()), linears(1).module(), runs=1)
    assert report.total.nodes_after < report.total.nodes_before


@pytest.mark.parametrize(
    ("passes", "program", "options", "message"),
    [
        ([42], linears(1), {}, "42 is not a pass"),
        (lower(), linears(1), {"baseline": "stock"}, "'stock' is not a pass"),
        (lower(), linears(1), {"runs": 0}, "`runs` is 0"),
        (lower(), [], {}, "no program"),
        (lower(), "model.pt2", {}, "not str"),
        (lower(), torch.nn.Sequential(torch.nn.ReLU()), {}, "not Sequential"),
    ],
)
def test_bad_input(passes, program, options, message):
    with pytest.raises(qp.QPassesError, match=message):
        qp.benchmark(passes, program, **options)
