"""The weighted sum: with choices that it makes itself, and with results that it discards."""

import pytest

from labkit.arguments import Logits
from labkit.kernels.combine import combine, routed_choices, stored_choices
from labkit.kernels.topk import route, router_of
from tests.kernels.support import BF16, FP32, hold, randn, routing, same_bits
from tests.routers import make_router

HIDDEN = 100


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalize"), [(1, 128, 8, True), (3, 7, 3, False), (24, 256, 8, False)]
)
def test_choices_made_in_place_give_the_bits_of_stored_ones(tokens, experts, top_k, renormalize):
    logits = Logits(randn(tokens, experts, dtype=FP32), make_router(top_k, renormalize))
    results = randn(tokens * top_k, HIDDEN, dtype=FP32)
    weights, ids = route(logits)
    from_stored, from_routed = (results.new_empty(tokens, HIDDEN) for _ in range(2))
    combine(results.clone(), stored_choices(weights, ids), experts, None, from_stored)
    combine(results.clone(), routed_choices(router_of(logits)), experts, None, from_routed)
    assert same_bits(from_routed, from_stored)
    hold(from_routed, (weights[:, :, None] * results.view(tokens, top_k, HIDDEN)).sum(1), "fp32")


@pytest.mark.parametrize("tokens", [17, pytest.param(1500, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("hidden", "before", "dtype"), [(320, 512, BF16), (608, 512, FP32), (328, 512, BF16), (320, 520, BF16)]
)
def test_discarding_spoils_neither_the_sum_nor_the_neighbours(tokens, hidden, before, dtype):
    """Rows end inside a block, and slots short of a power of two. The last two cases share lines with neighbours."""
    top_k, count = 3, tokens * 3 * hidden
    original = randn(before + count + 4 * hidden, dtype=dtype)
    weights, ids = routing(tokens, 5, top_k)
    memory, out = original.clone(), original.new_empty(tokens, hidden)
    combine(memory[before:][:count].view(-1, hidden), stored_choices(weights, ids), 5, None, out)
    assert same_bits(memory[:before], original[:before])
    assert same_bits(memory[before + count :], original[before + count :])
    want = (weights[:, :, None] * original[before:][:count].view(tokens, top_k, hidden).float()).sum(1)
    hold(out, want, "fp32" if dtype == FP32 else "bf16")
