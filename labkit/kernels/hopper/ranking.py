"""A schedule for tokens that are too few to sort. Each program ranks the logits itself, so no launch routes them."""

from collections.abc import Callable

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from ...arguments import Router
from ..routing import RouterArgs, ranking_keys, take_best
from ..schedules import PAST_L1, Plan, plan_unsorted

# Every warp holds all the logits, so that no reduction needs a barrier.
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))


@gluon.jit
def _expert_of_rank(router: RouterArgs, pairs: int, slot: int, BM: gl.constexpr) -> gl.tuple:
    experts = gl.arange(0, router.BE, gl.SliceLayout(0, _IN_EACH_WARP))[None, :]
    present = experts < router.E
    logits = gl.load(router.logits + slot // router.TOP_K * router.E + experts, present, 0.0, cache_modifier=PAST_L1)
    keys = ranking_keys(logits.to(gl.float32), present)
    best = gl.zeros([1], gl.int32, gl.SliceLayout(1, _IN_EACH_WARP))
    for _ in range(slot % router.TOP_K + 1):
        best, keys = take_best(keys, experts)
    return gl.max(best, 0), slot, slot, slot + 1


def can_rank(rule: Router) -> bool:
    """Whether it takes the largest logits as they are."""
    return rule.spec.score == "softmax" and rule.logit_bias is None and rule.hash_table is None


def plan_ranked(router: RouterArgs, ids: Callable[[], Tensor]) -> Plan:
    return plan_unsorted(_expert_of_rank, router, len(router.logits) * router.TOP_K.value, ids)
