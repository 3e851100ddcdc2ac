"""Every routing rule, in the reference and the PyTorch back end."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit import LabkitError
from labkit import reference as _routing
from labkit.arguments import Logits
from labkit.kernels import torch_fallback
from tests.formats.oracle import random, seeded
from tests.reference import oracle
from tests.routers import make_router

both = pytest.mark.parametrize(
    "route", [_routing.choose_experts, lambda *given: torch_fallback.route(Logits(*given))], ids=["reference", "torch"]
)
INF, NAN, LOWEST = math.inf, math.nan, torch.finfo(torch.float32).min


def assert_routing(got, want):
    assert (got[0].dtype, got[1].dtype) == (torch.float32, torch.int64)
    assert got[1].tolist() == np.array(want[1]).tolist()
    np.testing.assert_allclose(got[0], want[0], rtol=1e-5)


@both
def test_softmax_by_hand(route):
    logits = torch.tensor([[1.0, 4.0, 2.0, 3.0]]).log()
    assert_routing(route(logits, make_router(2)), ([[0.4, 0.3]], [[1, 3]]))
    assert_routing(route(logits, make_router(2, renormalize=True)), ([[4 / 7, 3 / 7]], [[1, 3]]))
    biased = make_router(2, renormalize=True, logit_bias=torch.tensor([6.0, 1.0, 1.0, 1.0]).log())
    assert_routing(route(logits, biased), ([[0.6, 0.4]], [[0, 1]]))


@both
@pytest.mark.parametrize(
    ("logits", "want"),
    [
        ([1.0, 2.0, 2.0, 2.0], [1, 2]),
        ([-0.0, 0.0, -0.0, 0.0], [0, 1, 2]),
        ([0.0, 1e-30, 2e-30, -1e-30], [2, 1, 0]),  # the scores are equal
        ([500.0, 0.0, 1.0, 2.0], [0, 3, 2]),  # all scores but one are zero
        ([-INF, 0.0, -INF, -INF], [1, 0, 2, 3]),
        ([-INF, LOWEST, 0.0, -INF], [2, 1, 0]),
        ([INF, -NAN, 0.0, NAN], [1, 3, 0, 2]),
    ],
)
def test_softmax_ranks_the_logits_and_a_tie_goes_to_the_lower_id(route, logits, want):
    assert route(torch.tensor([logits]), make_router(len(want)))[1].tolist() == [want]


@both
@seeded
@given(rows=st.lists(st.lists(st.integers(-3, 3), min_size=7, max_size=7), min_size=1), top_k=st.integers(1, 7))
def test_softmax_with_many_ties(route, rows, top_k):
    logits = torch.tensor(rows, dtype=torch.bfloat16)
    assert_routing(route(logits, make_router(top_k, True)), oracle.route(oracle.array(logits), top_k, True))


@both
@seeded
@given(data=st.data(), score=st.sampled_from(["sigmoid", "sqrtsoftplus"]), renormalize=st.booleans())
def test_scores_with_a_selection_bias_and_groups(route, data, score, renormalize):
    groups, size = data.draw(st.integers(1, 5)), data.draw(st.integers(2, 5))
    kept = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, kept * size))
    logits, bias = random(6, groups * size, seed=top_k), random(groups * size) - 2  # merit may be negative
    options = {"score": score, "scaling": 2.5, "groups": groups, "kept_groups": kept}
    want = oracle.route(oracle.array(logits), top_k, renormalize, selection_bias=oracle.array(bias), **options)
    assert_routing(route(logits, make_router(top_k, renormalize, selection_bias=bias, **options)), want)


@both
def test_a_group_is_worth_its_two_best_and_the_lower_group_wins_a_tie(route):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.5, 0.6, 0.01, 0.6, 0.5, 0.4]])
    rule = make_router(2, score="sigmoid", groups=3, kept_groups=1)
    assert_routing(route(scores.logit(), rule), ([[0.6, 0.5]], [[4, 3]]))


@both
def test_a_hash_table_chooses_and_the_scores_still_weigh(route):
    logits = torch.tensor([[1.0, 4.0, 9.0], [16.0, 1.0, 4.0]]).expm1().log()  # the scores are the square roots
    rule = make_router(2, True, "sqrtsoftplus", scaling=1.5, table=torch.tensor([[0, 1], [1, 1], [2, 0]]))
    assert_routing(route(logits, rule, torch.tensor([2, 1])), ([[1.125, 0.375], [0.75, 0.75]], [[2, 0], [1, 1]]))


@both
def test_scores_that_all_vanish_give_zero_weights(route):
    assert route(torch.full((1, 4), -200.0), make_router(2, True, "sigmoid"))[0].tolist() == [[0.0, 0.0]]


@both
@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "kept_groups": 2}])
def test_a_nan_logit_shows_in_its_own_row_only(route, options):
    logits, rule = random(3, 8), make_router(3, **options)
    clean = route(logits, rule)
    logits[1, 6] = NAN
    weights, ids = route(logits, rule)
    assert ids[1, 0] == 6
    assert len(set(ids[1].tolist())) == 3
    assert weights[1, 0].isnan()
    assert torch.equal(weights[::2], clean[0][::2])
    assert torch.equal(ids[::2], clean[1][::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "tanh"}, "unknown score"),
        ({"score": "sparsemixer", "groups": 2}, "sparsemixer routing takes no groups"),
        ({"score": "sigmoid", "groups": 3}, "cannot be cut into 3"),
        ({"score": "sigmoid", "groups": 4}, "cannot choose 3 experts from 1 of 4"),
        ({"score": "sigmoid", "selection_bias": torch.zeros(7)}, r"selection bias has shape \[7\]"),
        ({"table": torch.tensor([[0, 1]])}, r"hash table has shape \[1, 2\]"),
        ({"table": torch.tensor([[0, 1, 8]])}, r"holds 8 at \[0, 2\]"),
    ],
)
def test_a_rule_that_cannot_work_for_eight_experts(options, message):
    with pytest.raises(LabkitError, match=message):
        make_router(3, **options).check(8)
