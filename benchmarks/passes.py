"""Annotating, folding and inserting IO, beside each backend's own passes on the same edge programs."""

import copy
import resource
import subprocess
import sys

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn

import qpasses as qp
from benchmarks.harness import Figure, main, race

QD = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8
NODES_PER_BLOCK = 13


def rounded(x, scale):
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, scale, 3, *INT8), scale, 3, *INT8)


class Block(nn.Module):
    """A residual linear with a per-channel weight. No two encodings in a model are alike."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Buffer(torch.empty(width, width, dtype=torch.int8).random_(-127, 127))
        self.scales = nn.Buffer(torch.rand(width) / 100 + 0.001)
        self.zero_points = nn.Buffer(torch.zeros(width, dtype=torch.int64))
        self.steps = (torch.rand(3) / 10 + 0.01).tolist()

    def forward(self, x):
        weight = QD.dequantize_per_channel(self.weight, self.scales, self.zero_points, 0, *INT8)
        y = rounded(nn.functional.linear(x, weight), self.steps[0])
        return rounded(x + rounded(y.relu(), self.steps[1]), self.steps[2])


class Network(nn.Sequential):
    def forward(self, x):
        return super().forward(rounded(x, 0.05))


def edge_program(blocks, width=16):
    program = torch.export.export(Network(*(Block(width) for _ in range(blocks))), (torch.randn(2, width),))
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=[torch.ops.aten.linear.default])
    program = to_edge(program, compile_config=config).exported_program()
    for node in program.graph.nodes:  # What Arm's quantizer leaves, without which its pass folds nothing.
        node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}
    return program


def stock_passes(table, program):
    from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass
    from executorch.backends.qualcomm import _passes as qnn
    from executorch.backends.samsung._passes import annotate_qparams, fold_qdq, insert_qdq

    if table == "tosa":
        return [FoldAndAnnotateQParamsPass(program)]
    if table == "exynos":
        return [
            annotate_qparams.AnnotateQparamsPass(program),
            fold_qdq.FoldQDQPass(),
            insert_qdq.InsertQDQPass(program),
        ]
    return [qnn.AnnotateQuantAttrs(program), qnn.FoldQDQ(program, force_fold=True), qnn.InsertIOQDQ(program)]


def our_passes(table):
    return [qp.AnnotateQuantAttrs(table), qp.FoldQDQ(table), qp.InsertIOQDQ(table)]


def speed(table, program):
    runners = {
        "pipeline": qp.Pipeline(our_passes(table)),
        "one by one": lambda fresh: [pass_(fresh) for pass_ in our_passes(table)],
        "stock": lambda fresh: [pass_(fresh.graph_module) for pass_ in stock_passes(table, fresh)],
    }
    times = race(runners, rounds=3, setup=lambda: (copy.deepcopy(program),))
    size = f"{table}, {len(program.graph.nodes):,} nodes"
    return [
        Figure(f"{size}, {way}", "ms", times[way], "stock passes", times["stock"])
        for way in list(runners)[:2]
    ]


def tiled(block, count):
    """`count` copies of a one-block module in a row. Exporting as many would take minutes."""
    graph = torch.fx.Graph()
    value = graph.node_copy(*block.graph.find_nodes(op="placeholder"))
    for _ in range(count):
        (value,) = graph.graph_copy(
            block.graph, dict.fromkeys(block.graph.find_nodes(op="placeholder"), value)
        )
    graph.output((value,))
    return torch.fx.GraphModule(block, graph)


def growth():
    block = edge_program(1).module(check_guards=False)
    block.graph.set_codegen(torch.fx.graph.CodeGen())
    for nodes in (5_000, 50_000):
        count = nodes // (len(block.graph.nodes) - 2)
        runners = {"ours": qp.Pipeline(our_passes("qnn-htp"))}
        time = race(runners, rounds=2, setup=lambda count=count: (tiled(block, count),))["ours"]
        yield Figure(f"qnn-htp, {nodes:,} nodes, pipeline, time per node", "µs", time * 1000 / nodes)


def peak_memory_growth():
    """In percent, on 1 GiB of weights. The peak is the process's, so this runs in one of its own."""
    program = edge_program(16, width=8192)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    qp.Pipeline(our_passes("qnn-htp"))(program)
    return 100 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before - 1)


def run():
    programs = [edge_program(nodes // NODES_PER_BLOCK) for nodes in (300, 4000)]
    figures = [
        f for table in ("qnn-htp", "tosa", "exynos") for program in programs for f in speed(table, program)
    ]
    script = "from benchmarks.passes import peak_memory_growth as f; print(f())"
    memory = float(subprocess.check_output([sys.executable, "-c", script]).split()[-1])
    return [*figures, *growth(), Figure("Growth of peak memory, 1 GiB of weights", "%", memory)]


if __name__ == "__main__":
    main(run)
