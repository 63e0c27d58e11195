"""Each built-in table claims nothing that the installed backend lacks."""

import re
from pathlib import Path

import executorch.backends.xnnpack
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpasses as qp
from qpasses.ir import FAMILIES, Program
from qpasses.tables import builtin_names, load_table
from qpasses.tables.ops import lookup_names, op_name, own_names
from tests.cases import Fn
from tests.diagnostics.partitioners import partitioner
from tests.oracles import arm_quantizer, float_graph

BACKENDS = [name for name in builtin_names() if name != "generic"]

# Lowering turns these into ops of another name before a backend sees them.
LOWERED_AS = {
    "aten.__and__": "aten.bitwise_and",
    "aten.__or__": "aten.bitwise_or",
    "aten.adaptive_avg_pool1d": "aten.adaptive_avg_pool2d",
    "aten.adaptive_avg_pool2d": "aten.mean",
    "aten.leaky_relu": "aten.prelu",
    "aten.pixel_shuffle": "aten.permute",
    "aten.pixel_unshuffle": "aten.permute",
    "aten.repeat_interleave": "aten.expand",
}


def xnnpack(name):
    real = partitioner(name)
    ops = [
        f"{'dim_order_ops' if 'dim_order' in op else 'aten'}.{op}" for op in real.target_partitioner_configs
    ]
    return ops, real.ops_to_not_decompose(None)[0]


def arm(name):
    from executorch.backends.arm.operator_support import ethos_u55_support, tosa_supported_operators
    from executorch.backends.arm.operator_support.tosa_profile_supported_op_lists import (
        TOSA_PRO_INT_SupportList,
    )

    real = partitioner("ethos-u85" if name == "tosa" else name)
    checks = tosa_supported_operators.get_registered_tosa_support_checks(real.tosa_spec)
    ops = {*TOSA_PRO_INT_SupportList, *(op for check in checks for op in check.targets)}
    if name == "ethos-u55":
        ops -= set(ethos_u55_support.EthosU55NotSupported.unsupported_ops)
    return ops, real.ops_to_not_decompose(None)[0]


def qnn(name):
    from executorch.backends.qualcomm import _passes, builders
    from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager
    from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table

    ops = [
        op if "." in op.removesuffix(".default") else f"aten.{op}"
        for op in builders.node_visitor_manager._node_visitor_dict
    ]
    decomposed = _mentioned(Path(_passes.__file__).parent.glob("decompose_*.py"))
    # These two passes do not name their op.
    passes = {pass_.__name__ for pass_ in QnnPassManager.get_annotation_passes()}
    for op in ("roll", "scaled_dot_product_attention"):
        decomposed += [f"aten.{op}"] * (f"Decompose{op.title().replace('_', '')}" in passes)
    return [*ops, *decomposed, "aten.alias", "aten.clone"], get_skip_decomp_table()


def samsung(name):
    """Its builders and partitioner import only with the SDK, so their source stands in."""
    root = Path(executorch.backends.xnnpack.__file__).parents[1] / "samsung"
    return _mentioned(root.glob("builders/op_*.py")), _mentioned([root / "partition/enn_partitioner.py"])


def vulkan(name):
    from executorch.backends.vulkan.op_registry import vulkan_supported_ops
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import ops_not_to_decompose

    return [op_name(op).replace("::", ".") for op in vulkan_supported_ops], ops_not_to_decompose


def _mentioned(files):
    return [name for file in files for name in re.findall(r"aten\.\w+\.\w+", file.read_text())]


@pytest.mark.parametrize("name", BACKENDS)
def test_the_backend_has_every_op_of_its_table(name):
    table = load_table(name)
    read = {"qnn-htp": qnn, "exynos": samsung, "xnnpack": xnnpack, "vulkan": vulkan}.get(name, arm)
    ops, preserved = read(name)
    real = {known for op in ops if "." in op_name(op) for known in own_names(op)}
    claimed = [op for op, rule in table.ops.items() if rule.native and not rule.rewritten]
    names = {op: {op, LOWERED_AS.get(op), *lookup_names(op)[len(own_names(op)) :]} for op in claimed}
    for op in claimed:
        if "called_directly" in table.ops[op].requires:  # The backend turns it into another overload.
            names[op].add(own_names(op)[-1])
    assert [op for op in claimed if not names[op] & real] == []

    # Q/DQ ops are kept for the passes, whatever the backend asks.
    wanted = {own_names(op)[-1] for op in table.preserve_ops() if op.namespace == "aten"}
    assert wanted - {own_names(op)[-1] for op in preserved} == set()


@pytest.mark.parametrize("name", BACKENDS)
def test_the_backend_reads_every_family_of_its_table(name):
    folder = {
        "qnn-htp": "qualcomm/builders/node_visitor.py",
        "exynos": "samsung/utils/constants.py",
        "xnnpack": "xnnpack/utils/quant_utils.py",
        "vulkan": "vulkan/utils.py",
    }.get(name, "arm/constants.py")
    source = (Path(executorch.backends.xnnpack.__file__).parents[1] / folder).read_text()
    for family in load_table(name).families:
        assert op_name(FAMILIES[family].dequantize).partition(".")[2] in source


def test_arms_quantizer_rewrites_what_the_table_says():
    def forward(m, x, ids):
        rows = F.embedding(ids, x)
        attended = F.scaled_dot_product_attention(*[rows[None, None]] * 3)
        products = torch.addmm(x, x, x) + torch.einsum("ab,bc->ac", x, x) @ x
        return (
            attended,
            F.glu(products).logit().sqrt().softmax(1).log_softmax(1) / x.var(0).sum(),
            torch.ne(x, products),
        )

    def rewritten(module):
        rules = {
            own_names(n.target)[-1]: table.rule(n.target)
            for n in module.graph.nodes
            if n.op == "call_function"
        }
        return {op for op, rule in rules.items() if rule.rewritten}

    table = load_table("tosa")
    module = float_graph(Fn(forward), (torch.rand(4, 4), torch.tensor([1, 2])))
    assert rewritten(module) == {op for op, rule in table.ops.items() if rule.rewritten}
    assert rewritten(arm_quantizer().transform_for_annotation(module)) == set()


@pytest.mark.parametrize(("name", "scheme"), [(n, s) for n in builtin_names() for s in load_table(n).schemes])
def test_a_table_takes_what_its_quantizer_makes(name, scheme):
    table, x = load_table(name), torch.randn(1, 32, 2, 2)
    layers = [nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32), nn.Linear(32, 1)]
    quantized = qp.quantize(nn.Sequential(*layers).eval(), [x], table, scheme=scheme)
    program = Program(quantized)
    conversions = {node: conversion for node in program.nodes() if (conversion := program.conversion(node))}
    assert conversions
    for node, conversion in conversions.items():
        assert table.accepts(conversion.encoding, program.is_constant(node)), conversion.encoding
    assert [finding for finding in qp.check(quantized, table).findings if finding.severity == "error"] == []
