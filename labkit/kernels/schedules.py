"""Schedules: which expert, pairs and weight rows each program of a GEMM works on.

A pair is one token's choice of one expert, numbered token * k + slot. An expert's pairs are cut into tiles of BM.
Programs that share weight rows are neighbours, so that those rows leave DRAM once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .primitives import follow_previous_kernel

# A GEMM may find its expert before it has waited for the kernel ahead of it, when L1 could still hold an older plan.
PAST_L1 = tl.constexpr(".cg")


class Schedule(NamedTuple):
    find_expert: Any  # (tables, pairs, slot, BM) -> expert, its first slot, and its range of sorted places
    find_pairs: Any  # (tables, places, live) -> the pairs at those places
    next_job: Any  # (tables, job, MATRICES) -> the job that a persistent program takes after this one
    tables: tuple


class Job(NamedTuple):
    """One tile of one expert's pairs, by one block of weight rows."""

    expert: Any
    block: Any
    start: Any  # the tile's first place
    size: Any  # 0 if the job's slot holds no tile
    tiles: Any = 1  # how many the expert has, each of which reads these rows; known only to whoever fetches


@triton.jit
def find_job(schedule: Schedule, pairs: int, number: int, blocks: int, BM: tl.constexpr, WIDEST: tl.constexpr) -> Job:
    """An expert's last tile takes all the rest of its pairs, up to WIDEST."""
    expert, first_slot, begin, end = schedule.find_expert(schedule.tables, pairs, number // blocks, BM)
    tiles = tl.cdiv(tl.maximum(end - begin - (WIDEST - BM), 1), BM)
    within_expert = number - first_slot * blocks
    block = within_expert // tiles
    tile = within_expert % tiles
    start = begin + tile * BM
    size = tl.where(tile == tiles - 1, end - start, BM)
    return Job(expert, block, start, tl.where(block < blocks, size, 0), tiles)


class Plan(NamedTuple):
    """A schedule, and what the host needs to launch by it."""

    schedule: Schedule
    pairs: int
    slots: int  # room for every tile: the true count is known only on the device
    ids: Callable[[], Tensor]  # each pair's expert, made only if it is wanted
    made_by_sort: bool = False  # a launch, after which the jobs are in order of expert


class Overlap(NamedTuple):
    """How a GEMM overlaps with the one before it or the one after it, but never both. See hopper/overlap.py."""

    ready: int = 0  # the experts below this have their tokens as soon as it starts
    promised: int = 0  # those below this must have their results before the next starts


# Dense: one matrix, and the tokens in their own order


@triton.jit
def _the_only_expert(tables: tl.tuple, pairs: int, slot: int, BM: tl.constexpr) -> tl.tuple:
    zero = slot * 0
    return zero, zero, zero, pairs


@triton.jit
def _pairs_in_place(tables: tl.tuple, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(live, places, 0)


@triton.jit
def _in_turn(tables: tl.tuple, job: int, MATRICES: tl.constexpr) -> int:
    return job + tl.num_programs(0)


def plan_dense(tokens: int, stride: int, device: torch.device) -> Plan:
    ids = partial(torch.zeros, tokens, dtype=torch.int32, device=device)
    return Plan(Schedule(_the_only_expert, _pairs_in_place, _in_turn, ()), tokens, triton.cdiv(tokens, stride), ids)


# Alone: each pair is a tile of its own, which saves the launch that sorts them


class _Alone(NamedTuple):
    ids: Any
    experts: int


@triton.jit
def _expert_of_pair(tables: _Alone, pairs: int, slot: int, BM: tl.constexpr) -> tl.tuple:
    expert = tl.load(tables.ids + slot, cache_modifier=PAST_L1)
    exists = (expert >= 0) & (expert < tables.experts)
    return expert.to(tl.int32), slot, slot, slot + exists.to(tl.int32)


def plan_unsorted(find_expert: Any, tables: tuple, pairs: int, ids: Callable[[], Tensor]) -> Plan:
    return Plan(Schedule(find_expert, _pairs_in_place, _in_turn, tables), pairs, pairs, ids)


# Sorted: the pairs grouped by expert


class _Sorted(NamedTuple):
    order: Any  # int32 [pairs]: the pair at each sorted place
    slots: Any  # int32 [slots, 3]: the expert that owns each slot, and where its places begin and end
    # int32 [4], each of which serves just once: the arrivals of hopper/overlap.py; then the finished jobs of a
    # persistent GEMM of one matrix, and of two.
    counters: Any


@triton.jit
def arrivals_of(tables: _Sorted) -> tl.tensor:
    return tables.counters


@triton.jit
def _first_slot(expert: int, begin: int, BM: tl.constexpr) -> int:
    """Either bound leaves each expert room for its tiles without knowing the others' counts, and so does the lower."""
    return tl.minimum(begin, begin // BM + expert)


@triton.jit
def _expert_of_slot(tables: _Sorted, pairs: int, slot: int, BM: tl.constexpr) -> tl.tuple:
    entry = tables.slots + 3 * slot
    expert = tl.load(entry, cache_modifier=PAST_L1)
    begin = tl.load(entry + 1, cache_modifier=PAST_L1)
    end = tl.load(entry + 2, cache_modifier=PAST_L1)
    return expert, _first_slot(expert, begin, BM), begin, end


@triton.jit
def _pairs_in_order(tables: _Sorted, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(tables.order + places, live, 0)


@triton.jit
def _first_come(tables: _Sorted, job: int, MATRICES: tl.constexpr) -> int:
    """Jobs differ in size, so each goes to the first program that is free. No result depends on which that is."""
    return tl.num_programs(0) + tl.atomic_add(tables.counters + MATRICES, 1, sem="relaxed")


@triton.jit
def _load_ids(ids: tl.tensor, pairs: int, first: tl.tensor, LOADS: tl.constexpr) -> tl.tuple:
    """Several for each lane, so that the loads overlap. One larger tensor would need a counter for each element."""
    loaded: tl.tuple = ()
    for i in tl.static_range(LOADS):
        some = first + i * first.shape[0]
        loaded = loaded + (tl.load(ids + some, some < pairs, -1),)
    return loaded


@triton.jit(do_not_specialize=["pairs", "slots", "stride"])
def sort_pairs(
    ids: tl.tensor, tables: _Sorted, pairs: int, slots: int, stride: int, LANES: tl.constexpr, LOADS: tl.constexpr
) -> None:
    """One program for each expert reads all the ids twice: to find its range of places, then to fill it.

    That needs no counters to clear and no atomics, and an id that names no expert is simply never picked up.
    """
    follow_previous_kernel()
    expert = tl.program_id(0)
    lanes = tl.arange(0, LANES)

    earlier = tl.zeros((LANES,), tl.int32)
    own = tl.zeros((LANES,), tl.int32)
    start = 0
    while start < pairs:
        named = _load_ids(ids, pairs, start + lanes, LOADS)
        for i in tl.static_range(LOADS):
            earlier += ((named[i] >= 0) & (named[i] < expert)).to(tl.int32)
            own += (named[i] == expert).to(tl.int32)
        start += LOADS * LANES
    begin = tl.sum(earlier)
    end = begin + tl.sum(own)

    # Each lane has a run of places to itself, so filling them needs no exchange between lanes.
    places = begin + tl.cumsum(own, 0) - own
    start = 0
    while start < pairs:
        named = _load_ids(ids, pairs, start + lanes, LOADS)
        for i in tl.static_range(LOADS):
            chosen = named[i] == expert
            tl.store(tables.order + places, start + i * LANES + lanes, chosen)
            places += chosen.to(tl.int32)
        start += LOADS * LANES

    is_last = expert == tl.num_programs(0) - 1
    tl.store(tables.counters + tl.arange(0, 4), 0, is_last)
    stop = tl.where(is_last, slots, _first_slot(expert + 1, end, stride))
    slot = _first_slot(expert, begin, stride)
    SLOTS_AT_ONCE: tl.constexpr = 128
    while slot < stop:
        some = slot + tl.arange(0, SLOTS_AT_ONCE)
        tl.store(tables.slots + 3 * some, expert, some < stop)
        tl.store(tables.slots + 3 * some + 1, begin, some < stop)
        tl.store(tables.slots + 3 * some + 2, end, some < stop)
        slot += SLOTS_AT_ONCE


def plan_sorted(ids: Tensor, experts: int, stride: int) -> Plan:
    pairs = ids.numel()
    slots = min(pairs, pairs // stride + experts)
    integers = partial(ids.new_empty, dtype=torch.int32)
    tables = _Sorted(order=integers(pairs), slots=integers((slots, 3)), counters=integers(4))
    warps, loads = (1, 4) if pairs <= 128 else (8, 4) if pairs <= 2048 else (32, 8)
    launch(
        sort_pairs,
        (experts,),
        ids.device,
        ids=ids,
        tables=tables,
        pairs=pairs,
        slots=slots,
        stride=stride,
        LANES=32 * warps,
        LOADS=loads,
        num_warps=warps,
    )
    return Plan(
        Schedule(_expert_of_slot, _pairs_in_order, _first_come, tables), pairs, slots, lambda: ids, made_by_sort=True
    )


def experts_seldom_repeat(tokens: int, top_k: int, experts: int) -> bool:
    return tokens == 1 or 8 * tokens * top_k <= experts


def plan_routed(ids: Tensor, experts: int, stride: int, *, sorts: bool) -> Plan:
    if sorts:
        return plan_sorted(ids, experts, stride)
    return plan_unsorted(_expert_of_pair, _Alone(ids, experts), ids.numel(), lambda: ids)
