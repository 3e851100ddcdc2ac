"""Permuting: which expert, pairs and weight rows each program of a GEMM works on.

A pair is one token's choice of one expert, numbered token * k + slot. An expert's pairs are cut into tiles of BM.
Programs that share weight rows are neighbours, so that those rows leave DRAM once.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .ptx import follow_previous_kernel

# A GEMM may find its expert before it has waited for the kernel ahead of it, when L1 could still hold an older plan.
PAST_L1 = tl.constexpr(".cg")
LAST_QUEUE, FIRST_QUEUE = 1, 2  # where the two GEMMs of one plan count their jobs. A lone GEMM is the last

_MOST_PAIRS_IN_ONE_LAUNCH = 8192
_MOST_COUNTED_EXPERTS = 4096  # a program holds a count of each
_IDS_AT_ONCE = 1024
_MOST_SHARES = 64


class Schedule(NamedTuple):
    find_expert: Any  # (tables, pairs, slot, BM) -> expert, its first slot, and its range of sorted places
    find_pairs: Any  # (tables, places, live) -> the pairs at those places
    next_job: Any  # (tables, job, QUEUE) -> the job that a persistent program takes after this one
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
    block_m: int  # the pairs that a slot has room for
    is_sorted: bool = False  # a launch, after which the jobs are in order of expert
    scratch: tuple[Tensor, ...] = ()  # the sort's, kept from a kernel beside it for as long as the plan is kept


# A shard


@triton.jit(do_not_specialize=["pairs"])
def place_ids(ids: tl.tensor, places: tl.tensor, out: tl.tensor, pairs: int, E: int, BLOCK: tl.constexpr) -> None:
    follow_previous_kernel()
    some = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(ids + some, some < pairs, -1)
    tl.store(out + some, tl.load(places + experts, (experts >= 0) & (experts < E), -1), some < pairs)


def to_places(ids: Tensor, places: Tensor) -> Tensor:
    """`held_ids`, as int32."""
    out = ids.new_empty(ids.shape, dtype=torch.int32)
    block = 256
    grid = (triton.cdiv(ids.numel(), block),)
    launch(place_ids, grid, ids.device, ids=ids, places=places, out=out, pairs=ids.numel(), E=len(places), BLOCK=block)
    return out


# Dense: one matrix, and the tokens in their own order


@triton.jit
def _the_only_expert(tables: tl.tuple, pairs: int, slot: int, BM: tl.constexpr) -> tl.tuple:
    zero = slot * 0
    return zero, zero, zero, pairs


@triton.jit
def _pairs_in_place(tables: tl.tuple, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(live, places, 0)


@triton.jit
def _in_turn(tables: tl.tuple, job: int, QUEUE: tl.constexpr) -> int:
    return job + tl.num_programs(0)


def dense_plan(tokens: int, block_m: int) -> Plan:
    schedule = Schedule(_the_only_expert, _pairs_in_place, _in_turn, ())
    return Plan(schedule, tokens, triton.cdiv(tokens, block_m), block_m)


# Alone: each pair is a tile of its own, which saves the launch that sorts them


class _Alone(NamedTuple):
    ids: Any
    experts: int


@triton.jit
def _expert_of_pair(tables: _Alone, pairs: int, slot: int, BM: tl.constexpr) -> tl.tuple:
    expert = tl.load(tables.ids + slot, cache_modifier=PAST_L1)
    exists = (expert >= 0) & (expert < tables.experts)
    return expert.to(tl.int32), slot, slot, slot + exists.to(tl.int32)


def unsorted_plan(ids: Tensor, experts: int) -> Plan:
    return plan_by_pair(_expert_of_pair, _Alone(ids, experts), ids.numel())


def plan_by_pair(find_expert: Any, tables: tuple, pairs: int) -> Plan:
    return Plan(Schedule(find_expert, _pairs_in_place, _in_turn, tables), pairs, pairs, block_m=1)


# Sorted: the pairs grouped by expert


class _Sorted(NamedTuple):
    sorted_ids: Any  # int32 [pairs]: the pair at each sorted place
    slots: Any  # int32 [slots, 3]: the expert that owns each slot, and where its places begin and end
    # int32 [4], each of which serves just once: the arrivals of sm90/overlap.py; then the finished jobs of each
    # persistent GEMM, at LAST_QUEUE and FIRST_QUEUE.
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
def _fill_slots(tables: _Sorted, slots: tl.tensor, wanted: tl.tensor, expert: int, begin: int, end: int) -> None:
    tl.store(tables.slots + 3 * slots, expert, wanted)
    tl.store(tables.slots + 3 * slots + 1, begin, wanted)
    tl.store(tables.slots + 3 * slots + 2, end, wanted)


@triton.jit
def _pairs_in_order(tables: _Sorted, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(tables.sorted_ids + places, live, 0)


@triton.jit
def _first_come(tables: _Sorted, job: int, QUEUE: tl.constexpr) -> int:
    """Jobs differ in size, so each goes to the first program that is free. No result depends on which that is."""
    return tl.num_programs(0) + tl.atomic_add(tables.counters + QUEUE, 1, sem="relaxed")


@triton.jit
def _load_ids(ids: tl.tensor, pairs: int, first: tl.tensor, LOADS: tl.constexpr) -> tl.tuple:
    """Several for each lane, so that the loads overlap. One larger tensor would need a counter for each element."""
    loaded: tl.tuple = ()
    for i in tl.static_range(LOADS):
        some = first + i * first.shape[0]
        loaded = loaded + (tl.load(ids + some, some < pairs, -1),)
    return loaded


@triton.jit(do_not_specialize=["pairs", "slots", "block_m"])
def sort_pairs(
    ids: tl.tensor, tables: _Sorted, pairs: int, slots: int, block_m: int, LANES: tl.constexpr, LOADS: tl.constexpr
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
            tl.store(tables.sorted_ids + places, start + i * LANES + lanes, chosen)
            places += chosen.to(tl.int32)
        start += LOADS * LANES

    is_last = expert == tl.num_programs(0) - 1
    tl.store(tables.counters + tl.arange(0, 4), 0, is_last)
    stop = tl.where(is_last, slots, _first_slot(expert + 1, end, block_m))
    slot = _first_slot(expert, begin, block_m)
    SLOTS_AT_ONCE: tl.constexpr = 128
    while slot < stop:
        some = slot + tl.arange(0, SLOTS_AT_ONCE)
        _fill_slots(tables, some, some < stop, expert, begin, end)
        slot += SLOTS_AT_ONCE


@triton.jit(do_not_specialize=["pairs", "share"])
def count_pairs(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    pairs: int,
    share: int,
    E: int,
    BE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program counts every expert's pairs in its share of them, and so ranks each pair among its expert's.

    Timing decides those ranks. A pair's results do not depend on its place.
    """
    follow_previous_kernel()
    own_counts = counts + tl.program_id(0) * BE
    tl.store(own_counts + tl.arange(0, BE), 0)
    tl.debug_barrier()
    for done in range(0, share, BLOCK):
        some = tl.program_id(0) * share + done + tl.arange(0, BLOCK)
        experts = tl.load(ids + some, some < pairs, -1)
        named = (experts >= 0) & (experts < E)
        tl.store(ranks + some, tl.atomic_add(own_counts + experts, 1, named, sem="relaxed"), named)


@triton.jit(do_not_specialize=["pairs", "share", "slots", "block_m"])
def place_pairs(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    tables: _Sorted,
    pairs: int,
    share: int,
    slots: int,
    block_m: int,
    E: int,
    BE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program adds up all the counts, and fills in the places of its share of the pairs and some of the slots."""
    follow_previous_kernel()
    LOADS: tl.constexpr = 16  # that overlap
    program, programs = tl.program_id(0), tl.num_programs(0)
    experts = tl.arange(0, BE)
    sizes = tl.zeros((BE,), tl.int32)
    earlier = tl.zeros((BE,), tl.int32)
    for first in range(0, programs, LOADS):
        for i in tl.static_range(LOADS):
            counted = tl.load(counts + (first + i) * BE + experts, first + i < programs, 0)
            sizes += counted
            earlier += tl.where(first + i < program, counted, 0)
    ends = tl.cumsum(sizes, 0)
    begins = ends - sizes

    for done in range(0, share, BLOCK):
        some = program * share + done + tl.arange(0, BLOCK)
        chosen = tl.load(ids + some, some < pairs, -1)
        named = (chosen >= 0) & (chosen < E)
        firsts = tl.gather(begins + earlier, tl.where(named, chosen, 0).to(tl.int32), 0)
        tl.store(tables.sorted_ids + firsts + tl.load(ranks + some, some < pairs), some, named)

    tl.store(tables.counters + tl.arange(0, 4), 0, program == 0)
    first_slots = _first_slot(experts, begins, block_m)
    stops = tl.where(experts == E - 1, slots, _first_slot(experts + 1, ends, block_m))
    owned = tl.where(experts < E, stops - first_slots, 0)
    for nth in range(program, tl.max(owned), programs):
        _fill_slots(tables, first_slots + nth, nth < owned, experts, begins, ends)


def sort_by_expert(ids: Tensor, experts: int, block_m: int) -> Plan:
    pairs = ids.numel()
    slots = min(pairs, pairs // block_m + experts)
    integers = partial(ids.new_empty, dtype=torch.int32)
    tables = _Sorted(sorted_ids=integers(pairs), slots=integers((slots, 3)), counters=integers(4))
    run = partial(launch, device=ids.device, ids=ids, pairs=pairs)
    results: dict[str, Any] = {"tables": tables, "slots": slots, "block_m": block_m}
    plan = Plan(Schedule(_expert_of_slot, _pairs_in_order, _first_come, tables), pairs, slots, block_m, is_sorted=True)
    if pairs <= _MOST_PAIRS_IN_ONE_LAUNCH or experts > _MOST_COUNTED_EXPERTS:
        warps, loads = (1, 4) if pairs <= 128 else (8, 4) if pairs <= 2048 else (8, 8)
        run(sort_pairs, (experts,), **results, LANES=32 * warps, LOADS=loads, num_warps=warps)
        return plan

    share = _IDS_AT_ONCE * triton.cdiv(pairs, _IDS_AT_ONCE * _MOST_SHARES)
    shares, padded = triton.cdiv(pairs, share), triton.next_power_of_2(experts)
    counts, ranks = integers((shares, padded)), integers(pairs)
    run = partial(run, counts=counts, ranks=ranks, share=share, E=experts, BE=padded, BLOCK=_IDS_AT_ONCE, num_warps=8)
    run(count_pairs, (shares,))
    run(place_pairs, (shares,), **results)
    return plan._replace(scratch=(counts, ranks))
