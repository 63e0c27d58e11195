"""What a generated program costs, beside exporting the same one, and how soon `check_pass` finds a fault."""

import time

import torch
from executorch.exir.pass_base import PassResult
from hypothesis import HealthCheck, given, settings

from benchmarks.harness import Figure, main, race
from qpasses.ir import aten_op, bind
from qpasses.testing import BrokenLaw, check_pass, strategies

PROGRAMS = 500
EXPORTED = 40


def generate(count, **options):
    examples = []

    @settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(strategies.programs(**options))
    def collect(example):
        assert example.program
        examples.append(example)

    collect()
    return examples


def _set_argument(module, name, change):
    nodes = [node for node in module.graph.nodes if hasattr(node.target, "_schema") and name in bind(node)]
    changed = [node for node in nodes if (value := change(node)) is not None and value != bind(node)[name]]
    for node in changed:
        node.args, node.kwargs = (), bind(node) | {name: change(node)}
    return PassResult(module, bool(changed))


def wrong_zero_point(module):
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    return _set_argument(module, "zero_point", lambda node: 0 if aten_op(node.target) is dequantize else None)


def dropped_eps(module):
    return _set_argument(module, "eps", lambda node: 1e-5 if "group_norm" in str(node.target) else None)


def false_modified(module):
    for node in module.graph.nodes:
        if aten_op(node.target) is torch.ops.aten.add.Tensor:
            node.args = node.args[::-1]
    return PassResult(module, False)


def seconds_to_find(pass_):
    start = time.perf_counter()
    try:
        check_pass(pass_)
    except BrokenLaw:
        return time.perf_counter() - start
    raise AssertionError(f"check_pass missed {pass_.__name__}.")


def run():
    examples = generate(EXPORTED, forms="module")
    times = race(
        {
            "ours": lambda: generate(PROGRAMS),
            "export": lambda: [torch.export.export(e.program, e.inputs) for e in examples],
        },
        rounds=2,
    )
    ours, theirs = times["ours"] / PROGRAMS, times["export"] / len(examples)
    return [
        Figure("Drawing and building a program", "ms", ours, "torch.export alone", theirs),
        *(
            Figure(f"Finding and shrinking a {fault.__name__.replace('_', ' ')}", "s", seconds_to_find(fault))
            for fault in (wrong_zero_point, dropped_eps, false_modified)
        ),
    ]


if __name__ == "__main__":
    main(run)
