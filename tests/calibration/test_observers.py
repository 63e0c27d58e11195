import pytest
import torch
from torchao.quantization.pt2e import HistogramObserver

from qpasses.calibration.observers import TAIL_SIZE, RangeObserver, symmetric_scales
from tests.oracles import sqnr

DISTRIBUTIONS = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "rectified": lambda size: torch.randn(size).relu(),
    "laplace": lambda size: torch.empty(size).exponential_() * torch.randn(size).sign(),
    "shifted": lambda size: torch.randn(size) - 10,
}


def calibrated(kind, batches, dtype=torch.int8):
    limits = torch.iinfo(dtype)
    observer = kind(dtype=dtype, quant_min=limits.min, quant_max=limits.max)
    for batch in batches:
        observer(batch)
    return observer


def rounded(observer, x):
    scale, zero_point = observer.calculate_qparams()
    return (
        ((x / scale).round() + zero_point).clamp(observer.quant_min, observer.quant_max) - zero_point
    ) * scale


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("size", "dtype"), [(50, torch.int8), (50_001, torch.int8), (5000, torch.int16)])
def test_fresh_data_is_rounded_as_well_as_by_the_histogram_observer(name, size, dtype):
    torch.manual_seed(0)
    draw = DISTRIBUTIONS[name]
    fresh, gains = draw(200_000), []
    for _ in range(4):
        batches = [draw(size) for _ in range(8)]
        ours, theirs = (
            rounded(calibrated(kind, batches, dtype), fresh) for kind in (RangeObserver, HistogramObserver)
        )
        gains.append(sqnr(fresh, ours) - sqnr(fresh, theirs))
    assert sum(gains) / len(gains) > -0.2  # Four draws leave about this much to chance.


def test_a_tensor_that_is_never_negative_has_the_lowest_zero_point():
    assert calibrated(RangeObserver, [torch.randn(20).sigmoid()]).calculate_qparams()[1] == -128


def test_infinities_and_empty_tensors_do_not_count():
    finite = torch.randn(2000)
    extras = torch.tensor([torch.inf, -torch.inf, torch.finfo().min])
    observer = calibrated(RangeObserver, [torch.cat([finite, extras]), extras, torch.empty(0)])
    assert observer.bounds() == calibrated(RangeObserver, [finite]).bounds()


def test_memory_is_bounded():
    observer = calibrated(RangeObserver, (torch.rand(1000) + step for step in range(100)))
    assert observer.above.values.size <= 2 * TAIL_SIZE


@pytest.mark.parametrize(("least", "greatest", "width"), [(-8, 7, 32), (-7, 7, 1024), (-2, 1, 256)])
def test_narrow_weights_are_clipped_where_that_helps(least, greatest, width):
    torch.manual_seed(0)
    rows = torch.randn(300, width)

    def errors(scales):
        return ((rows / scales[:, None]).round().clamp(least, greatest) * scales[:, None] - rows).norm(dim=1)

    ours, plain = (
        errors(symmetric_scales(rows, least, greatest)),
        errors(rows.abs().amax(1) * 2 / (greatest - least)),
    )
    assert (ours <= plain * 1.0001).all()
    assert ours.norm() < 0.97 * plain.norm()
