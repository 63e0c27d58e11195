import pytest
import torch

import qpasses as qp

I8 = torch.int8, -128, 127


@pytest.mark.parametrize(
    ("grid", "block", "granularity"),
    [
        ((1, 1), (4, 8), "tensor"),
        ((4, 1), (1, 8), "channel"),
        ((1, 8, 1), (None, 1, None), "channel"),
        ((2, 4, 1), (1, 1, None), "token"),
        ((4, 2), (1, 4), "group"),
        ((2, 2), (2, 4), "block"),
    ],
)
def test_granularity_is_a_block_shape(grid, block, granularity):
    assert qp.Encoding(*I8, torch.ones(grid), 0, block).granularity == granularity


def test_encodings_that_mean_the_same_are_equal():
    scales = torch.tensor([[0.5], [0.25]])
    spelled_out = qp.Encoding(*I8, scales.double(), torch.full((2, 1), 3), (1, 8))
    assert {spelled_out} == {qp.Encoding(*I8, scales, 3, (1, None))}
    assert spelled_out != qp.Encoding(*I8, scales * 2, 3, (1, None))
    assert qp.Encoding(*I8, torch.tensor([0.5]), torch.tensor([3]), (8,)) == qp.Encoding(*I8, 0.5, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.bool, 0, 1, 0.5), "cannot store"),
        ((torch.int8, -129, 127, 0.5), r"range \[-129, 127\]"),
        ((torch.int8, 3, 3, 0.5), "empty"),
        ((*I8, 0.0), "A scale is 0.0"),
        ((*I8, torch.tensor([0.5, float("nan")]), 0, (1,)), "A scale is nan"),
        ((*I8, 0.5, 128), "zero point is 128"),
        ((*I8, torch.ones(2), torch.arange(3), (1,)), r"Zero points of shape \[3\]"),
        ((*I8, torch.ones(2), 0, (1, None)), "do not fit the block"),
    ],
)
def test_nonsense_is_refused(arguments, message):
    with pytest.raises(qp.QPassesError, match=message):
        qp.Encoding(*arguments)
