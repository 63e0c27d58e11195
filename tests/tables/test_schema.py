from typing import get_args

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects._ops import ops as exir_ops

from qpasses.errors import QPassesError
from qpasses.ir import FAMILIES, Encoding
from qpasses.tables import builtin_names, fields, load_table
from tests.cases import AO, QD, Fn

aten, edge = torch.ops.aten, exir_ops.edge.aten

NORMS = [aten.group_norm.default, edge.native_layer_norm.default, aten.rms_norm, aten.instance_norm.default]


def encoding(dtype, low, high, block=(), zero_point=0):
    return Encoding(dtype, low, high, torch.rand([2] * len(block)) + 1, zero_point, block)


INT8 = encoding(torch.int8, -128, 127, zero_point=3)
INT16 = encoding(torch.int16, -32767, 32767)
UINT16 = encoding(torch.int32, 0, 65535, zero_point=9)
CHANNELS = encoding(torch.int8, -127, 127, (1, None))
GROUPS = encoding(torch.int8, -8, 7, (1, 16))


@pytest.mark.parametrize(
    ("table", "kept", "run"),
    [
        *[(name, [0, 0, 0, 0], [0, 0, 0, 0]) for name in ("generic", "tosa", "ethos-u55", "ethos-u85")],
        ("qnn-htp", [1, 1, 1, 1], [1, 1, 1, 1]),
        ("exynos", [0, 1, 0, 0], [0, 1, 0, 0]),
        ("xnnpack", [1, 1, 1, 1], [0, 0, 0, 0]),
        ("vulkan", [1, 1, 1, 0], [1, 1, 0, 0]),
    ],
)
def test_which_norms_stay_whole(table, kept, run):
    assert list(map(load_table(table).keeps, NORMS)) == kept
    assert list(map(load_table(table).runs, NORMS)) == run


@pytest.mark.parametrize(
    ("op", "same"),
    [
        (aten.add_.Tensor, aten.add.Tensor),
        (aten.add, edge.add.Tensor),
        (edge.permute_copy, aten.transpose.int),
        (edge._softmax.default, aten.softmax.int),
        (aten.conv2d.padding, edge.convolution.default),
        (aten.relu6_.default, "aten.hardtanh"),
    ],
    ids=str,
)
def test_spellings_of_an_op_have_one_rule(op, same):
    table = load_table("xnnpack")
    assert table.runs(op)
    assert table.rule(op) == table.rule(same)


@pytest.mark.parametrize(
    ("table", "given", "on_constant", "on_activation"),
    [
        ("generic", GROUPS, True, True),
        ("ethos-u55", INT8, True, True),
        ("ethos-u55", INT16, True, True),
        ("ethos-u55", encoding(torch.int16, -32767, 32767, zero_point=5), False, False),
        ("ethos-u55", CHANNELS, True, False),
        ("ethos-u55", encoding(torch.int8, -127, 127, (1, None), 4), False, False),
        ("ethos-u55", GROUPS, False, False),
        ("ethos-u55", UINT16, False, False),
        ("qnn-htp", UINT16, True, True),
        ("qnn-htp", GROUPS, True, False),
        ("qnn-htp", encoding(torch.int8, -8, 7, (1, 16), 2), False, False),
        ("qnn-htp", encoding(torch.int8, -128, 127, (1, 16)), False, False),
        ("xnnpack", INT16, False, False),
        ("xnnpack", encoding(torch.float8_e4m3fn, -448, 448), False, False),
    ],
    ids=str,
)
def test_accepts(table, given, on_constant, on_activation):
    assert load_table(table).accepts(given, constant=True) == on_constant
    assert load_table(table).accepts(given, constant=False) == on_activation


def test_an_unknown_scheme():
    with pytest.raises(QPassesError, match=r"'tosa' has no scheme 'a16w9'\. Did you mean 'a16w8'"):
        load_table("tosa").scheme("a16w9")
    with pytest.raises(QPassesError, match="has no scheme 8"):
        load_table("tosa").scheme(8)


def test_tables_can_name_every_family():
    assert set(get_args(get_args(fields.Family)[0])) == set(FAMILIES) == set(load_table("generic").families)


@pytest.mark.parametrize("table", builtin_names())
def test_to_edge_takes_the_preserved_ops(table):
    def forward(m, x):
        first = QD.dequantize_per_channel_group(m.w, m.scales, None, -8, 7, torch.int8, 4, torch.float32)
        second = AO.dequantize_affine(m.w, [1, 4], m.scales, None, torch.int8, -8, 7)
        return torch.nn.functional.linear(x, first), second

    model = Fn(forward, w=torch.ones(4, 8, dtype=torch.int8), scales=torch.ones(4, 2))
    preserved = load_table(table).preserve_ops()
    assert preserved is not load_table(table).preserve_ops()
    config = EdgeCompileConfig(preserve_ops=preserved, _check_ir_validity=False)
    code = to_edge(torch.export.export(model, (torch.ones(1, 8),)), compile_config=config).exported_program()
    names = " ".join(str(node.target) for node in code.graph.nodes)
    assert ("aten.linear" in names) == (table not in ("generic", "vulkan"))
    if table == "qnn-htp":
        assert "dequantize_per_channel_group" in names
        assert "dequantize_affine" in names
