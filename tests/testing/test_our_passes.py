"""Every pass holds every law for every built-in table. QPASSES_EXAMPLES sets the examples for each."""

import os
from zlib import crc32

import pytest

import qpasses as qp
from qpasses.testing import check_pass
from tests.programs import lower

EXAMPLES = int(os.environ.get("QPASSES_EXAMPLES", "25"))
FOLDING = ["generic", "tosa", "ethos-u55", "ethos-u85", "qnn-htp", "exynos"]
EXPLICIT = ["xnnpack", "vulkan"]

# These tables keep every norm, read every family, or refuse to fold.
IDLE = pytest.mark.filterwarnings("ignore:.*changed no example")


@pytest.fixture
def check(request):
    seed = crc32(request.node.name.encode())
    return lambda pass_, **options: check_pass(pass_, examples=EXAMPLES, seed=seed, **options)


@IDLE
@pytest.mark.parametrize("table", FOLDING + EXPLICIT)
def test_decomposing_and_legalizing(check, table):
    summary = check([qp.DecomposeGroupNorm(table), qp.DecomposeNorms(table)])
    assert not summary.refused
    assert summary.changed or table in ("qnn-htp", "exynos", *EXPLICIT)
    assert not check(qp.LegalizeQDQ(table)).refused


@pytest.mark.parametrize("table", FOLDING)
def test_folding(check, table):
    summary = check([qp.LegalizeQDQ(table), qp.AnnotateQuantAttrs(table), qp.FoldQDQ(table)])
    assert summary.changed > summary.refused * 2


@pytest.mark.parametrize("table", FOLDING)
def test_a_whole_pipeline_on_what_the_backend_takes(check, table):
    summary = check(qp.Pipeline(lower(table)), table=table)
    assert summary.changed > summary.refused * 2


@IDLE
@pytest.mark.parametrize("table", EXPLICIT)
def test_backends_that_read_explicit_qdq_are_annotated_and_never_folded(check, table):
    summary = check([qp.AnnotateQuantAttrs(table), qp.FoldQDQ(table)])
    assert summary.refused == summary.examples
    assert check(qp.AnnotateQuantAttrs(table)).changed


@pytest.mark.parametrize(
    "pass_",
    [qp.QuantizeIO(), qp.UnfoldQDQ(), qp.InsertIOQDQ("generic"), qp.FoldQDQ("qnn-htp", weights=False)],
    ids=lambda pass_: pass_.__name__,
)
def test_alone(check, pass_):
    assert check(pass_).changed
