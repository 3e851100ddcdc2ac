"""The weighted sum, with choices that it makes itself. On a GPU, only the streaming GEMM is followed by that."""

import pytest

from labkit.kernels.combining import combine, routed_choices, stored_choices
from labkit.kernels.routing import route, router_of
from labkit.specs.routing import RoutingRule
from tests.kernels.support import FP32, hold, randn, same_bits

HIDDEN = 100


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalize"), [(1, 128, 8, True), (3, 7, 3, False), (24, 256, 8, False)]
)
def test_choices_made_in_place_give_the_bits_of_stored_ones(tokens, experts, top_k, renormalize):
    logits, rule = randn(tokens, experts, dtype=FP32), RoutingRule(top_k, renormalize)
    results = randn(tokens * top_k, HIDDEN, dtype=FP32)
    weights, ids = route(logits, rule)
    from_stored, from_routed = (results.new_empty(tokens, HIDDEN) for _ in range(2))
    combine(results, stored_choices(weights, ids), experts, from_stored)
    combine(results, routed_choices(router_of(logits, rule)), experts, from_routed)
    assert same_bits(from_routed, from_stored)
    hold(from_routed, (weights[:, :, None] * results.view(tokens, top_k, HIDDEN)).sum(1), "fp32")
