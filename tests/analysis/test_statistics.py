import math

import pytest
import torch

from labkit import LabkitError, notebook


def filled_bins(histogram):
    bins = zip(histogram.edges, histogram.edges[1:], histogram.shares, strict=False)
    return [each for each in bins if each[2]]


def test_log_bins_hold_magnitudes_and_leave_out_zero_and_nan():
    histogram = notebook.histogram(torch.tensor([0.02, -0.05, 3, 0, math.nan]), per_decade=1)
    assert filled_bins(histogram) == [pytest.approx((0.01, 0.1, 2 / 5)), pytest.approx((1, 10, 1 / 5))]


def test_linear_bins_keep_the_sign_and_both_ends():
    histogram = notebook.histogram(torch.tensor([-50, 0.5, 0.7, 50]), span=50)
    assert filled_bins(histogram) == [pytest.approx(each) for each in [(-50, -49, 0.25), (0, 1, 0.5), (49, 50, 0.25)]]


def test_nothing_to_count_gives_no_bins():
    assert notebook.histogram(torch.zeros(4)).shares == ()


def test_median_by_expert():
    medians = notebook.median_by_expert(torch.tensor([1.0, 9, 2, 5]), torch.tensor([[0, 0], [0, 2]]), 3)
    torch.testing.assert_close(medians, torch.tensor([2, math.nan, 5]), equal_nan=True)
    with pytest.raises(LabkitError, match="one each"):
        notebook.median_by_expert(torch.ones(3), torch.zeros(2), 3)


def test_the_order_of_a_tokens_experts_is_no_change_of_routing():
    ids = torch.tensor([[0, 1], [2, 3], [4, 5], [6, 7]])
    assert notebook.rerouted_share(ids, torch.tensor([[1, 0], [2, 3], [4, 6], [6, 7]])) == 0.25
