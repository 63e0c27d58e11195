import pytest
import torch
from hypothesis import HealthCheck, find, given, settings

import qpasses as qp
from benchmarks.testing import generate
from qpasses.ir import FAMILIES, Program, aten_op, bind, qdq_row
from qpasses.testing import strategies
from qpasses.testing.fingerprint import fingerprint
from qpasses.testing.running import Machine, describe, difference
from qpasses.testing.strategies.numbers import per_element

QUICK = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
TABLES = ["tosa", "ethos-u55", "qnn-htp", "exynos", "xnnpack", "vulkan"]


@pytest.fixture(scope="module")
def examples():
    return generate(300)


def features(example):
    program = Program(example.program)
    yield example.outline.form
    yield from ["dynamic shapes"] * (len(example.samples) > 1) + ["buffers"] * bool(example.outline.writes)
    for node in program.nodes():
        encodings = {c.encoding for user in node.users if (c := program.conversion(user)) and c.quantizes}
        yield from ["several encodings"] * (len(encodings) > 1)
        if row := qdq_row(node.target):
            yield row[0].name
            yield from ["run-time scales"] * (program.conversion(node) is None)
            yield from ["returned weights"] * (node in program.outputs() and program.is_constant(node))
        elif "norm" in (name := str(getattr(aten_op(node.target), "__name__", ""))):
            arguments = bind(node)
            yield name.removeprefix("native_").removesuffix(".default")
            yield f"weight {bool(arguments['weight'])}, bias {bool(arguments.get('bias'))}"
            yield f"eps {arguments['eps']}"
        elif node.op == "call_function":
            yield from ["fan-out"] * (len(node.users) > 1)
            yield from ["several outputs"] * isinstance(node.meta["val"], list | tuple)


def test_programs_have_everything_that_breaks_passes(examples):
    expected = {
        *("aten", "edge", "module", "dynamic shapes", "buffers", "fan-out", "several outputs", *FAMILIES),
        *("several encodings", "run-time scales", "returned weights", "eps 1e-12", "eps 1.0", "eps None"),
        *("group_norm", "layer_norm", "rms_norm", "instance_norm"),
        *(f"weight {weight}, bias {bias}" for weight in (True, False) for bias in (True, False)),
    }
    assert expected - {feature for example in examples for feature in features(example)} == set()


def test_a_script_makes_the_same_program_and_inputs(examples):
    for example in examples[::5]:
        exec(example.script, made := {})
        assert fingerprint(made["program"]).change_to(fingerprint(example.program)) is None
        assert difference(dict(enumerate(made["inputs"])), dict(enumerate(example.inputs))) is None


def test_a_program_runs_as_torch_runs_it_and_exports_to_the_same_shapes(examples):
    for example in [example for example in examples if example.outline.form == "aten"][5::8]:
        inputs = example.samples[-1]
        expected = Machine(example.program).results(inputs)
        exported = torch.export.export(example.build().module(), inputs)
        assert difference(Machine(exported).results(inputs), expected) is None
        assert [describe(node.meta["val"]) for node in Program(exported).outputs()] == [
            describe(value) for name, value in expected.items() if name.startswith("output")
        ]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_keeps_programs_to_what_its_backend_takes(name):
    table, seen = qp.load_table(name), 0
    for example in generate(20, table=name):
        program = Program(example.program)
        assert table.dynamic_shapes or len(example.samples) == 1
        for node in program.nodes():
            if conversion := program.conversion(node):
                seen += 1
                assert conversion.family.name in table.families
                assert table.accepts(conversion.encoding, program.is_constant(node))
            elif "norm" in str(node.target):
                assert table.runs(node.target)
    assert seen


@pytest.mark.parametrize("constant", [False, True])
def test_a_table_keeps_encodings_to_what_its_backend_takes(constant):
    @QUICK
    @given(strategies.encodings((4, 6), "qnn-htp", constant=constant))
    def accepted(encoding):
        assert qp.load_table("qnn-htp").accepts(encoding, constant)

    accepted()


@pytest.mark.parametrize("granularity", ["tensor", "channel", "token", "group", "block"])
def test_encodings_of_every_granularity_come_with_tensors_that_fit(granularity):
    encoding = find(strategies.encodings((2, 4, 6)), lambda e: e.granularity == granularity)
    tensor = find(strategies.tensors(encoding=encoding), lambda _: True)
    assert (tensor / per_element(encoding.scale, tensor.shape)).shape == tensor.shape


@pytest.mark.parametrize(
    "hard",
    [
        lambda x: ((x / 0.1).frac().abs() - 0.5).abs().max() < 1e-5,
        lambda x: x.abs().max() > 12.8,
        lambda x: 0 < x.var() < 1e-4 < x.mean(),
    ],
    ids=["near ties", "saturation", "tiny variance"],
)
def test_tensors_are_hard_on_an_encoding(hard):
    tensors = strategies.tensors((8,), qp.Encoding(torch.int8, -128, 127, 0.1))
    assert find(tensors, lambda x: bool(hard(x))).isfinite().all()


def test_programs_shrink_to_one_op():
    def normalizes(example):
        return "rms_norm" in example.script

    example = find(strategies.programs(max_ops=2), normalizes, settings=settings(QUICK, max_examples=500))
    assert [node.op for node in example.program.graph.nodes] == ["placeholder", "call_function", "output"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forms": "egde"}, "Did you mean 'edge'"),
        ({"forms": []}, "Give a form"),
        ({"table": "qnn"}, "qnn-htp"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qp.QPassesError, match=message):
        strategies.programs(**options)
