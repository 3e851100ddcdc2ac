"""Routing: logits, and from them each token's experts and weights. A family's router is a score and a chooser."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Logits, Router, Routing
from .activations import softcap
from .copies import contiguous
from .launch import card_of, launch
from .ptx import INFINITY, MAGNITUDE_BITS, cast, follow_previous_kernel, prefetch_into_l2

_ABSENT = tl.constexpr(-(2**31))  # a key below that of -inf, for padding and for what is already taken
_LONGEST_RUN = 8192  # of a token's values, that a program holds in registers


# Logits for a few tokens or for one expert, where a GEMM would leave all to one or two programs


@triton.jit(do_not_specialize=["T"])
def router_gemv(
    x: tl.tensor,
    router: tl.tensor,
    logits: tl.tensor,
    T: int,
    E: tl.constexpr,
    H: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    experts = tl.program_id(1) * BE + tl.arange(0, BE)
    columns = tl.arange(0, BH)
    rows = router + tl.minimum(experts, E - 1)[None, :, None] * H
    prefetch_into_l2(rows + tl.minimum(64 * tl.arange(0, triton.next_power_of_2((H + 63) // 64)), H - 1))
    follow_previous_kernel()
    total = tl.zeros((BT, BE), tl.float32)
    for first in tl.static_range(0, H, BH):
        wanted = (columns < H - first)[None, None, :]
        weights = tl.load(rows + first + columns, wanted, 0.0)
        values = tl.load(x + tl.minimum(tokens, T - 1)[:, None, None] * H + first + columns, wanted, 0.0)
        total += tl.sum(cast(values, tl.float32) * cast(weights, tl.float32), 2)
    tl.store(logits + tokens[:, None] * E + experts, total, (tokens < T)[:, None] & (experts < E))


def logits_by_gemv(x: Tensor, router: Tensor) -> Tensor:
    """Of contiguous operands, in float32. For one token that takes 1 to 2 µs, where the GEMM takes 4 to 11."""
    (tokens, hidden), experts = x.shape, len(router)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    # With more programs, the next GEMM's would crowd onto the few SMs that are left: up to 6 µs more.
    on_gpu = 1 if tokens == 1 else 2, min(triton.next_power_of_2(experts), 4)
    block_t, block_e = (8, 16) if card_of(x.device).interpreted else on_gpu
    launch(
        router_gemv,
        (triton.cdiv(tokens, block_t), triton.cdiv(experts, block_e)),
        x.device,
        x=x,
        router=router,
        logits=logits,
        T=tokens,
        E=experts,
        H=hidden,
        BT=block_t,
        BE=block_e,
        BH=min(triton.next_power_of_2(hidden), _LONGEST_RUN),
        num_warps=8,
    )
    return logits


# Scores. Each takes some of the tokens' logits, and all of them.


@triton.jit
def _softmax(logits: tl.tensor, every: tl.tensor) -> tl.tensor:
    largest = tl.max(every, 1)[:, None]
    return tl.exp(logits - largest) / tl.sum(tl.exp(every - largest), 1)[:, None]


@triton.jit
def _sigmoid(logits: tl.tensor, every: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-logits))


@triton.jit
def _sqrt_softplus(logits: tl.tensor, every: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logits))
    # log(1 + small), corrected for what the sum rounds away. The interpreter has no log1p.
    rounded = 1 + small
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))
    return tl.sqrt(tl.maximum(logits, 0.0) + log1p)


@triton.jit
def _unscored(logits: tl.tensor, every: tl.tensor) -> tl.tensor:
    return logits


@triton.jit
def _sparsemixer(logits: tl.tensor, chosen: tl.tensor, TOP_K: tl.constexpr, JITTER: tl.constexpr) -> tl.tensor:
    """Each choice's softmax among the logits near it that no earlier slot took."""
    slots, left = tl.arange(0, chosen.shape[1]), logits
    weights = tl.zeros(chosen.shape, tl.float32)
    for slot in range(TOP_K):
        is_chosen = tl.arange(0, logits.shape[1]) == tl.sum(tl.where(slots == slot, chosen, 0), 1)[:, None]
        best = tl.sum(tl.where(is_chosen, logits, 0.0), 1)[:, None]
        far = (best - logits) / tl.maximum(tl.abs(logits), best) > 2 * JITTER
        weights = tl.where(slots == slot, 1 / tl.sum(tl.where(far, 0.0, tl.exp(left - best)), 1)[:, None], weights)
        left = tl.where(is_chosen, -INFINITY, left)
    return weights


_SCORES = {"softmax": _softmax, "sigmoid": _sigmoid, "sqrtsoftplus": _sqrt_softplus, "sparsemixer": _unscored}


# Ranking


@triton.jit
def ranking_keys(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Floats as integers in the same order, which a warp reduces in one instruction. NaN is first and -0.0 is 0.0."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & MAGNITUDE_BITS
    keys = tl.where(values != values, MAGNITUDE_BITS, tl.where(bits < 0, -size, size))
    return tl.where(present, keys, _ABSENT)


@triton.jit
def _take_best(keys: tl.tensor, places: tl.tensor) -> tl.tuple:
    """The lowest place of each row's largest key, and the keys without it. `places` numbers the columns."""
    is_top = keys == tl.max(keys, 1)[:, None]
    best = tl.min(tl.where(is_top, places, keys.shape[1]), 1)
    return best, tl.where(places == best[:, None], _ABSENT, keys)


@triton.jit
def places_of_ranks(keys: tl.tensor, places: tl.tensor, ranks: tl.tensor, count: int) -> tl.tensor:
    """The place of each row's key of each rank, or 0 for a rank of `count` or more. A tie goes to the lower place.

    With its place in its last bits, a key is found by one reduction and needs no removing. Only where those bits could
    have decided between two keys does `_take_best` rank them again.
    """
    LAST_BITS: tl.constexpr = keys.shape[1] - 1
    tagged = (keys | LAST_BITS) - places
    best = tl.max(tagged, 1)
    chosen = (best[:, None] + ranks) * 0
    are_close = best != best
    for rank in range(count):
        chosen = tl.where(ranks == rank, ~best[:, None] & LAST_BITS, chosen)
        # A difference that is negative wraps round to more than any other.
        fall = tl.max(tagged.to(tl.uint32) - best.to(tl.uint32)[:, None], 1)
        second = (best.to(tl.uint32) + fall).to(tl.int32)
        are_close |= (best | LAST_BITS) == (second | LAST_BITS)
        best = second
    if tl.max(are_close.to(tl.int32), 0) > 0:  # noqa: SIM102 (the second reduction is seldom needed)
        if tl.max(tl.max(keys & LAST_BITS, 1), 0) > 0:  # as no 16-bit logit has
            for rank in range(count):
                place, keys = _take_best(keys, places)
                chosen = tl.where(ranks == rank, place[:, None], chosen)
    return chosen


@triton.jit
def _top_k(keys: tl.tensor, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    return places_of_ranks(keys, tl.arange(0, keys.shape[1]), tl.arange(0, SLOTS), TOP_K)


@triton.jit
def _plus(values: tl.tensor, biases: tl.tuple, experts: tl.tensor, E: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(len(biases)):
        values += cast(tl.load(biases[i] + experts, experts < E, 0.0), tl.float32)
    return values


# Choosers. Each returns [tokens, SLOTS] experts, of which the first TOP_K count.


class _Chooser(NamedTuple):
    choose: Any
    state: tuple


class _Steering(NamedTuple):
    biases: tuple  # of one [E], or none
    GROUPS: tl.constexpr
    KEPT_GROUPS: tl.constexpr
    GROUP_SCORE: tl.constexpr  # as in MoESpec
    RANKS_LOGITS: tl.constexpr


class _Table(NamedTuple):
    experts: Any  # [vocabulary, TOP_K]
    input_ids: Any
    vocabulary: int


class _Batch(NamedTuple):
    tokens: Any  # in which places past the end repeat the last token
    logits: Any
    scores: Any


@triton.jit
def _by_logit(state: tl.tuple, batch: _Batch, E: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    return _top_k(ranking_keys(batch.logits, tl.arange(0, batch.logits.shape[1]) < E), TOP_K, SLOTS)


@triton.jit
def _by_merit(state: _Steering, batch: _Batch, E: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    experts = tl.arange(0, batch.logits.shape[1])
    merit = _plus(batch.logits if state.RANKS_LOGITS else batch.scores, state.biases, experts, E)
    keys = ranking_keys(merit, experts < E)
    if state.GROUPS > 1:
        group_of = experts // (E // state.GROUPS)
        # A group's worth is written over all of its experts, so the best place is in the best group.
        worth = tl.zeros_like(merit)
        for group in range(state.GROUPS):
            first, others = _take_best(tl.where(group_of == group, keys, _ABSENT), experts)
            if state.GROUP_SCORE == "top2":
                second, _ = _take_best(others, experts)
                counted = (experts == first[:, None]) | (experts == second[:, None])
            else:
                tl.static_assert(state.GROUP_SCORE == "max")
                counted = experts == first[:, None]
            worth = tl.where(group_of == group, tl.sum(tl.where(counted, merit, 0.0), 1)[:, None], worth)
        group_keys = ranking_keys(worth, experts < E)
        for _ in range(state.KEPT_GROUPS):
            best_group = _take_best(group_keys, experts)[0] // (E // state.GROUPS)
            group_keys = tl.where(group_of == best_group[:, None], _ABSENT, group_keys)
        keys = tl.where(group_keys == _ABSENT, keys, _ABSENT)
    return _top_k(keys, TOP_K, SLOTS)


@triton.jit
def _by_table(state: _Table, batch: _Batch, E: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """A token id outside the table names no expert."""
    input_ids = tl.load(state.input_ids + batch.tokens)[:, None]
    slots = tl.arange(0, SLOTS)
    known = (input_ids >= 0) & (input_ids < state.vocabulary) & (slots < TOP_K)
    return tl.load(state.experts + input_ids * TOP_K + slots, known, -1).to(tl.int32)


class RouterArgs(NamedTuple):
    """A router and its logits, as a kernel sees them."""

    logits: Any  # [T, E]
    biases: tuple  # of one [E], or none
    score: Any
    chooser: _Chooser
    scaling: float
    expert_scales: tuple  # of one [E], or none
    LOGIT_SCALE: tl.constexpr
    LOGIT_SOFTCAP: tl.constexpr  # or 0
    JITTER: tl.constexpr  # of sparsemixer, and negative for any other score
    NORM_P: tl.constexpr  # or 0, not to renormalize
    NORM_EPS: tl.constexpr
    E: tl.constexpr
    TOP_K: tl.constexpr
    BE: tl.constexpr  # E, padded
    SLOTS: tl.constexpr  # TOP_K, padded


@triton.jit
def _logits_of(router: RouterArgs, tokens: tl.tensor, experts: tl.tensor) -> tl.tensor:
    loaded = tl.load(router.logits + tokens[:, None] * router.E + experts, experts < router.E, 0.0)
    biased = _plus(cast(loaded, tl.float32), router.biases, experts, router.E)
    if router.LOGIT_SCALE != 1:
        biased *= router.LOGIT_SCALE
    return tl.where(experts < router.E, softcap(biased, router.LOGIT_SOFTCAP), -INFINITY)


@triton.jit
def choose_experts(router: RouterArgs, tokens: tl.tensor) -> tl.tuple:
    """These tokens' weights and ids, each [tokens, SLOTS]."""
    logits = _logits_of(router, tokens, tl.arange(0, router.BE)[None, :])
    batch = _Batch(tokens, logits, router.score(logits, logits))
    chosen = router.chooser.choose(router.chooser.state, batch, router.E, router.TOP_K, router.SLOTS)

    counts = tl.arange(0, router.SLOTS) < router.TOP_K
    if router.JITTER >= 0:
        picked = _sparsemixer(logits, chosen, router.TOP_K, router.JITTER)
    else:  # scored again, since gathering them from the other lanes takes a shuffle for each expert that a lane has
        picked = tl.where(counts, router.score(_logits_of(router, tokens, tl.maximum(chosen, 0)), logits), 0.0)
    if router.NORM_P == 1:
        picked /= tl.sum(picked, 1)[:, None] + router.NORM_EPS
    elif router.NORM_P != 0:
        powers = tl.sum(tl.exp(tl.log(picked) * router.NORM_P), 1)[:, None]
        picked /= tl.exp(tl.log(powers) / router.NORM_P) + router.NORM_EPS
    for i in tl.static_range(len(router.expert_scales)):
        picked *= cast(tl.load(router.expert_scales[i] + chosen, counts & (chosen >= 0), 0.0), tl.float32)
    return picked * router.scaling, chosen


@triton.jit(do_not_specialize=["T"])
def route_tokens(router: RouterArgs, weights: tl.tensor, ids: tl.tensor, T: int, BT: tl.constexpr) -> None:
    follow_previous_kernel()
    places = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    shares, chosen = choose_experts(router, tl.minimum(places, T - 1))
    slots = tl.arange(0, router.SLOTS)
    offsets = places[:, None] * router.TOP_K + slots
    wanted = (places < T)[:, None] & (slots < router.TOP_K)
    tl.store(weights + offsets, shares, wanted)
    tl.store(ids + offsets, chosen, wanted)


def _present(bias: Tensor | None) -> tuple[Tensor, ...]:
    return () if bias is None else (bias.contiguous(),)


def _chooser_for(router: Router, input_ids: Tensor | None) -> _Chooser:
    if router.hash_table is not None:
        assert input_ids is not None
        return _Chooser(
            _by_table, _Table(router.hash_table.contiguous(), input_ids.contiguous(), len(router.hash_table))
        )
    spec = router.spec
    if router.ranks_logits and router.selection_bias is None and spec.groups == 1:
        return _Chooser(_by_logit, ())
    choices = spec.groups, spec.kept_groups, spec.group_score, router.ranks_logits
    steering = _Steering(_present(router.selection_bias), *map(tl.constexpr, choices))
    return _Chooser(_by_merit, steering)


def router_of(unrouted: Logits) -> RouterArgs:
    logits, router, input_ids = unrouted
    experts = logits.shape[1]
    if router.spec.score not in _SCORES:
        raise router.spec.unimplemented("score", "the kernels")
    return RouterArgs(
        logits=contiguous(logits),
        biases=_present(router.logit_bias),
        score=_SCORES[router.spec.score],
        chooser=_chooser_for(router, input_ids),
        scaling=float(router.spec.scaling),
        expert_scales=_present(router.expert_scale),
        LOGIT_SCALE=tl.constexpr(router.spec.logit_scale),
        LOGIT_SOFTCAP=tl.constexpr(router.spec.logit_softcap or 0.0),
        JITTER=tl.constexpr(router.spec.jitter if router.spec.score == "sparsemixer" else -1.0),
        NORM_P=tl.constexpr(router.spec.renormalize_p if router.spec.renormalize else 0.0),
        NORM_EPS=tl.constexpr(router.spec.renormalize_eps),
        E=tl.constexpr(experts),
        TOP_K=tl.constexpr(router.spec.top_k),
        BE=tl.constexpr(max(32, triton.next_power_of_2(experts))),
        SLOTS=tl.constexpr(triton.next_power_of_2(router.spec.top_k)),
    )


def route(unrouted: Logits, *, id_dtype: torch.dtype = torch.int64) -> Routing:
    logits, router, _ = unrouted
    tokens = len(logits)
    weights = logits.new_empty(tokens, router.spec.top_k, dtype=torch.float32)
    ids = logits.new_empty(tokens, router.spec.top_k, dtype=id_dtype)
    # A token has a warp to itself, as in combine.py, so that both add in the same order. That is slow to interpret.
    tokens_per_program = 4 if card_of(logits.device).interpreted else 1
    launch(
        route_tokens,
        (triton.cdiv(tokens, tokens_per_program),),
        logits.device,
        router=router_of(unrouted),
        weights=weights,
        ids=ids,
        T=tokens,
        BT=tokens_per_program,
        num_warps=1,
    )
    return weights, ids


def ranks_logits(router: Router) -> bool:
    """Whether it takes the experts of the largest logits as they are, which a GEMM can find for itself."""
    spec = router.spec
    steered = any(each is not None for each in (router.logit_bias, router.selection_bias, router.hash_table))
    adjusted = spec.logit_scale != 1 or spec.logit_softcap is not None
    return router.ranks_logits and spec.groups == 1 and not steered and not adjusted
