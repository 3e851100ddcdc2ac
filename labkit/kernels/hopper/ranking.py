"""A schedule for tokens that are too few to sort. Each program ranks the logits itself, so no launch routes them."""

from collections.abc import Callable

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from ..routing import ABSENT, Router, ranking_keys
from ..schedules import PAST_L1, Plan, plan_unsorted

# Every warp holds all the logits, so that no reduction needs a barrier.
_IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))


@gluon.jit
def _expert_of_rank(router: Router, pairs: int, slot: int, BM: gl.constexpr) -> gl.tuple:
    experts = gl.arange(0, router.BE, _IN_EACH_WARP)
    present = experts < router.E
    logits = gl.load(router.logits + slot // router.TOP_K * router.E + experts, present, 0.0, cache_modifier=PAST_L1)
    keys = ranking_keys(logits.to(gl.float32), present)
    expert = gl.to_tensor(0)
    for _ in range(slot % router.TOP_K + 1):
        expert = gl.min(gl.where(keys == gl.max(keys, 0), experts, router.BE), 0)
        keys = gl.where(experts == expert, ABSENT, keys)
    return expert, slot, slot, slot + 1


def plan_ranked(router: Router, ids: Callable[[], Tensor]) -> Plan:
    """For a router that takes the largest logits as they are."""
    return plan_unsorted(_expert_of_rank, router, len(router.logits) * router.TOP_K.value, ids)
