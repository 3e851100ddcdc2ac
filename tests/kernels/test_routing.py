"""Both back ends choose the reference's experts, and the sort groups them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import reference as reference
from labkit.arguments import Logits
from labkit.kernels import permute, pick_backend
from labkit.kernels.permute import sort_by_expert
from tests.kernels.support import BF16, DEVICE, FP16, FP32, randn
from tests.routers import make_router

pytestmark = pytest.mark.newest_triton
both_backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def assert_same_routing(got, want):
    assert torch.equal(got[1], want[1])
    torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=1e-30, equal_nan=True)


@both_backends
@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "renormalize"),
    [(1, 1, FP32, False), (7, 7, FP16, True), (128, 8, BF16, True), (384, 6, FP32, False)],
)
def test_softmax(experts, top_k, dtype, renormalize, backend):
    logits = randn(9, experts, dtype=dtype, scale=3)
    got = labkit.route(logits, top_k, renormalize=renormalize, backend=backend)
    assert_same_routing(got, labkit.reference.route(logits, top_k, renormalize=renormalize))


@both_backends
def test_a_tie_goes_to_the_lower_id(backend):
    rows = [[1.0, 2.0, 1.0, 1.0], [-1.0, -0.0, 0.0, -0.0], [-torch.inf, 0.0, -torch.inf, -torch.inf]]
    _, ids = labkit.route(torch.tensor(rows, device=DEVICE), 2, backend=backend)
    assert ids.tolist() == [[1, 0], [1, 2], [1, 0]]


@both_backends
@pytest.mark.parametrize("largest", [2.0, -2.0])
def test_logits_that_differ_only_in_their_last_bits(largest, backend):
    """In the first row that is so of all. In each other row it is so of one pair, at each rank in turn."""
    steps = torch.arange(200).repeat(8, 1)
    steps[1:] *= 5000
    for rank in range(7):
        steps[1 + rank, rank + 1] = steps[1 + rank, rank] + 1
    descending = (torch.tensor(largest).view(torch.int32) - (steps + 9) * int(largest / 2)).int().view(FP32)
    logits = descending.flip(1).to(DEVICE)  # so that a tie would go the other way
    for row in logits.split(1):
        assert labkit.route(row, 6, backend=backend)[1].tolist() == [list(range(199, 193, -1))]


@both_backends
def test_logits_are_ranked_even_where_their_scores_underflow(backend):
    _, ids = labkit.route(torch.tensor([[-300.0, 0.0, -200.0]], device=DEVICE), 2, backend=backend)
    assert ids.tolist() == [[1, 2]]


@both_backends
def test_a_nan_of_either_sign_names_real_experts_and_spoils_only_its_token(backend):
    logits = randn(4, 7, dtype=FP32)
    clean_weights, clean_ids = labkit.route(logits, 7, backend=backend)
    logits.view(torch.int32)[1] = -(2**22)  # 0xFFC00000, the NaN that 0 * inf makes
    logits[2, 3] = torch.nan
    weights, ids = labkit.route(logits, 7, backend=backend)
    assert (ids.sort().values.cpu() == torch.arange(7)).all()
    assert weights[1:3].isnan().all()
    assert torch.equal(weights[::3], clean_weights[::3])
    assert torch.equal(ids[::3], clean_ids[::3])


@both_backends
@pytest.mark.parametrize("family", ["grouped", "sqrtsoftplus", "biased", "hash", "gate"])
def test_each_family(family, backend):
    experts = 1 if family == "gate" else 24
    bias = randn(experts, dtype=FP32, scale=0.3)
    table = torch.randint(0, experts, (50, 3), device=DEVICE)
    rule = {
        "grouped": make_router(5, True, "sigmoid", 2.5, selection_bias=bias - 1, groups=4, kept_groups=2),
        "sqrtsoftplus": make_router(6, True, "sqrtsoftplus", 1.5, selection_bias=bias),
        "biased": make_router(4, True, logit_bias=bias),
        "hash": make_router(3, False, "sqrtsoftplus", 2.5, table=table),
        "gate": make_router(1, False, "sigmoid"),
    }[family]
    logits = randn(13, experts, dtype=FP32, scale=8 if family == "hash" else 2)
    input_ids = torch.randint(0, 50, (13,), device=DEVICE)
    got = pick_backend(backend, DEVICE).route(Logits(logits, rule, input_ids))
    assert_same_routing(got, reference.choose_experts(logits, rule, input_ids))


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([-torch.inf, -1.5, -1e-40, -0.0, 0.0, 1.0, 3e38]), min_size=6, max_size=6))
def test_awkward_logits(row):
    logits = torch.tensor([row], device=DEVICE)
    expected = sorted(range(6), key=lambda expert: -row[expert])[:3]
    for backend in ("triton", "torch"):
        assert labkit.route(logits, 3, backend=backend)[1].tolist() == [expected]


@pytest.mark.parametrize("launches", [1, 2])
@pytest.mark.parametrize(
    ("pairs", "experts", "width"), [(3, 9, 16), (700, 5, 32), (9000, 3, 16), (90, 1, 8), (70, 40, 8)]
)
def test_the_sort_lists_each_experts_pairs_and_leaves_room_for_its_tiles(pairs, experts, width, launches, monkeypatch):
    monkeypatch.setattr(permute, "_MOST_PAIRS_IN_ONE_LAUNCH", 2**30 if launches == 1 else 0)
    monkeypatch.setattr(permute, "_IDS_AT_ONCE", 128)  # so that 9,000 make many shares of two blocks
    ids = torch.randint(-2, experts + 2, (pairs,), device=DEVICE)
    order, slots, counters = (table.cpu() for table in sort_by_expert(ids, experts, width).schedule.tables)
    assert counters.tolist() == [0] * 4
    assert ((slots[:, 0] >= 0) & (slots[:, 0] < experts)).all()
    for expert in range(experts):
        expected = (ids == expert).nonzero().flatten().tolist()
        own = slots[slots[:, 0] == expert]
        assert len(own) * width >= len(expected)
        for _, begin, end in own.unique(dim=0).tolist():
            assert sorted(order[begin:end].tolist()) == expected
