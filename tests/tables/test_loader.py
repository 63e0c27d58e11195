import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from qpasses.errors import QPassesError
from qpasses.tables import builtin_names, load_table

aten = torch.ops.aten

SKETCH = """\
schema = 1
name = "my-npu"
extends = "generic"
dynamic_shapes = false

[schemes.a8w8]
activation = { dtype = "int8", granularity = ["tensor"] }
weight = { dtype = "int8", granularity = ["tensor", "channel"], symmetric = true }

[ops."aten.layer_norm"]
native = ["a8w8"]

[ops."aten.add.Tensor"]
shares_encoding = true
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="npu.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_table(tmp_path / name)

    return load


def test_a_table_over_generic_runs_any_op_under_its_own_schemes_alone(load):
    table = load(SKETCH)
    assert (table.name, table.dynamic_shapes, table.any_encoding) == ("my-npu", False, False)
    assert list(table.schemes) == ["a8w8"]
    assert table.rule(aten.erf.default).native == ("a8w8", "float")
    assert table.rule(aten.native_layer_norm.default).native == ("a8w8",)
    assert not table.keeps(aten.group_norm.default)
    assert table.rule(aten.add_.Tensor).shares_encoding
    assert table.rule(aten.add.Tensor).fuses_with(aten.relu6.default)


def test_a_child_changes_only_what_it_names(load):
    table = load("""schema = 1
        extends = "ethos-u55"
        schemes.a16w8 = false
        schemes.a8w8 = { activation.dtype = "int8", weight.dtype = "int8" }
        ops."aten.permute".native = []""")
    assert (table.name, table.meta, list(table.schemes)) == ("npu", "arm", ["a8w8", "a8w4"])
    assert table.scheme().quantizer is None
    assert table.rule(aten.conv2d.default).native == ("a8w8", "a8w4")
    assert not table.runs(aten.transpose.int)
    assert table.rule(aten.permute.default).shares_encoding


def test_extends_is_relative_to_the_file(load):
    load(SKETCH, "básé.toml")
    assert load('schema = 1\nextends = "básé.toml"', "née.toml").runs(aten.layer_norm, "a8w8")


def test_a_bias_may_have_the_scales_of_its_weight(load):
    table = load(SKETCH.replace("weight = ", 'bias.dtype = "int16"\nweight = '))
    assert table.scheme().bias.granularity == ("tensor", "channel")


def test_conv2d_stands_for_the_edge_convolution(load):
    table = load('schema = 1\nschemes.w8.weight.dtype = "int8"\nops."aten.conv2d".native = "w8"')
    assert table.runs(aten.convolution.default, "w8")
    assert not table.runs(aten.conv3d.default)


@pytest.mark.parametrize(
    "text",
    [
        SKETCH.replace("\n", "\r\n"),
        "\ufeff" + SKETCH,
        SKETCH.upper().replace("TRUE", "true").replace("FALSE", "false").replace("MY-NPU", "my-npu"),
        SKETCH.replace('"int8"', '"torch.int8"'),
        SKETCH.replace('"aten.', '"torch.ops.aten.'),
        SKETCH.replace('"aten.', '"aten::'),
        SKETCH.replace('["a8w8"]', '" a8w8 "'),
        SKETCH.replace("= 1", '= "1"'),
    ],
    ids=["crlf", "bom", "capitals", "torch-dtype", "torch-ops", "colons", "no-list", "quoted-number"],
)
def test_ordinary_spellings_give_the_same_table(load, text):
    assert load(text) == load(SKETCH)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dynamic_shapes", "dynamic_shape", "unknown key 'dynamic_shape'. Did you mean 'dynamic_shapes'"),
        ("native", "nativ", "ops.\"aten.layer_norm\": unknown key 'nativ'. Did you mean 'native'"),
        ("layer_norm", "layernorm", "unknown op 'aten.layernorm'. Did you mean 'aten.layer_norm'"),
        ("aten.layer_norm", "layer_norm", "unknown op 'layer_norm'. Did you mean 'aten.layer_norm'"),
        ("aten.layer_norm", "mine.norm", "Register a custom op"),
        ("add.Tensor", "add.Tensr", "unknown overload 'aten.add.Tensr'. Did you mean 'aten.add.Tensor'"),
        ('"aten.layer_norm"', "aten.layer_norm", "Put an op's name in quotes"),
        ('"int8"', '"int9"', "schemes.a8w8.activation.dtype: unknown dtype 'int9'. Did you mean 'int8'"),
        ('"channel"', '"per_channel"', "weight.granularity: unknown granularity .* Did you mean 'channel'"),
        ('["a8w8"]', '["a8w9"]', "native: unknown scheme 'a8w9'. Did you mean 'a8w8'"),
        ('["a8w8"]', "8", "native: Expected a list, got 8"),
        ("= false", '= "never"', "dynamic_shapes: .* boolean.* got 'never'"),
        ('"generic"', '"generc"', "extends: Unknown table 'generc'. Did you mean 'generic'"),
        ('"generic"', '"gone.toml"', "extends: .*gone.toml: cannot read"),
        ('"generic"', '"npu.toml"', "extends: the tables form a cycle"),
        ("schema = 1", "schema = 2\nnovelty = 1", "schema: 2 is newer"),
        ("schema = 1", "", "start the file with `schema = 1`"),
        ("weight = ", "# ", "schemes.a8w8.weight: this key is required"),
        ("schemes.a8w8", "schemes.float", "'float' is reserved"),
        ("dynamic_shapes = false", "schemes.a9 = false", "no such scheme to remove"),
        ("dynamic_shapes = false", 'NAME = "x"', "'name' is given twice"),
        ("aten.add.Tensor", "aten.native_layer_norm", "'aten.layer_norm' and 'aten.native_layer_norm' are"),
        ("shares_encoding = true", "arguments.alfa = 1", "unknown argument 'alfa'. Did you mean 'alpha'"),
        ("shares_encoding = true", 'requires = "lastdim"', "Did you mean 'last_dim'"),
        (" = false", "\u00a0= false", r"not valid TOML.*dynamic_shapes\\xa0= false"),
        ("= false", "= False", r"not valid TOML.*line 4"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(load, old, new, message):
    with pytest.raises(QPassesError, match=f"npu.toml: .*{message}"):
        load(SKETCH.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SKETCH.encode("utf-16"), "Save it as UTF-8"),
        (b"#" * (5 << 20), "at most 4 MiB"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"schema = 1", "there is no scheme"),
    ],
    ids=["utf-16", "huge", "deep", "empty"],
)
def test_a_file_that_is_no_table(load, content, message):
    with pytest.raises(QPassesError, match=message):
        load(content)


def test_a_long_chain_of_extends_is_refused(load, tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.toml").write_text(f'schema = 1\nextends = "{index + 1}.toml"')
    with pytest.raises(QPassesError, match="more than 32 tables deep"):
        load_table(tmp_path / "0.toml")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ethos-u5", "Did you mean 'ethos-u85' or 'ethos-u55'"),
        ("no/such.toml", "cannot read"),
        (3, "not int"),
    ],
)
def test_an_unknown_table(table, message):
    with pytest.raises(QPassesError, match=message):
        load_table(table)


def test_any_mutation_loads_or_is_refused(load):
    pieces = ["", '"', ".", "[", "]", "=", "\n", "1", "-1.5", "true", "{}", "[]", '""', "é", "\\u0000", "__"]

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.integers(0, len(SKETCH)), st.integers(0, 12), st.sampled_from(pieces))
    def mutate(start, length, piece):
        try:
            table = load(SKETCH[:start] + piece + SKETCH[start + length :])
        except QPassesError:
            return
        assert table.scheme().weight.bits == 8

    mutate()


@pytest.mark.parametrize("name", builtin_names())
def test_a_builtin_is_a_cached_frozen_value(name):
    table = load_table(name)
    assert table.name == name
    assert load_table(name) is load_table(table) is table
    assert {table, copy.deepcopy(table), pickle.loads(pickle.dumps(table)), load_table(name.upper())} == {
        table
    }
    with pytest.raises(ValidationError, match="frozen"):
        table.name = "other"
