"""Permuting: which expert, pairs and weight rows each program of a GEMM works on, and the copies that gather rows.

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

from .launch import launch
from .ptx import cast, follow_previous_kernel

# A GEMM may find its expert before it has waited for the kernel ahead of it, when L1 could still hold an older plan.
PAST_L1 = tl.constexpr(".cg")
LAST_QUEUE, FIRST_QUEUE = 1, 2  # where the two GEMMs of one plan count their jobs. A lone GEMM is the last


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
    ids: Callable[[], Tensor]  # each pair's expert, made only if it is wanted
    is_sorted: bool = False  # a launch, after which the jobs are in order of expert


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


def dense_plan(tokens: int, block_m: int, device: torch.device) -> Plan:
    ids = partial(torch.zeros, tokens, dtype=torch.int32, device=device)
    return Plan(Schedule(_the_only_expert, _pairs_in_place, _in_turn, ()), tokens, triton.cdiv(tokens, block_m), ids)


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
    return plan_by_pair(_expert_of_pair, _Alone(ids, experts), ids.numel(), lambda: ids)


def plan_by_pair(find_expert: Any, tables: tuple, pairs: int, ids: Callable[[], Tensor]) -> Plan:
    return Plan(Schedule(find_expert, _pairs_in_place, _in_turn, tables), pairs, pairs, ids)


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
        tl.store(tables.slots + 3 * some, expert, some < stop)
        tl.store(tables.slots + 3 * some + 1, begin, some < stop)
        tl.store(tables.slots + 3 * some + 2, end, some < stop)
        slot += SLOTS_AT_ONCE


def sort_by_expert(ids: Tensor, experts: int, block_m: int) -> Plan:
    pairs = ids.numel()
    slots = min(pairs, pairs // block_m + experts)
    integers = partial(ids.new_empty, dtype=torch.int32)
    tables = _Sorted(sorted_ids=integers(pairs), slots=integers((slots, 3)), counters=integers(4))
    warps, loads = (1, 4) if pairs <= 128 else (8, 4) if pairs <= 2048 else (32, 8)
    launch(
        sort_pairs,
        (experts,),
        ids.device,
        ids=ids,
        tables=tables,
        pairs=pairs,
        slots=slots,
        block_m=block_m,
        LANES=32 * warps,
        LOADS=loads,
        num_warps=warps,
    )
    return Plan(
        Schedule(_expert_of_slot, _pairs_in_order, _first_come, tables), pairs, slots, lambda: ids, is_sorted=True
    )


# Copies, where another kernel wants its rows or columns in another order


_VALUES_PER_LAUNCH = 2**30  # the offsets of `permute_columns` are 32-bit


@triton.jit
def copy_rows(
    source: tl.tensor, out: tl.tensor, row_stride: int, column_stride: int, K: int, BLOCK: tl.constexpr
) -> None:
    follow_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + row * row_stride + columns * column_stride, columns < K)
    tl.store(out + row * K + columns, cast(values, out.dtype.element_ty), columns < K)


def contiguous(source: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """For a matrix. Unlike a copy by torch, this one is a launch of ours, so the call can still be replayed."""
    if source.is_contiguous() and dtype in (None, source.dtype):
        return source
    out = source.new_empty(source.shape, dtype=dtype)
    rows, columns = source.shape
    block = min(1024, triton.next_power_of_2(columns))
    launch(
        copy_rows,
        (rows, triton.cdiv(columns, block)),
        source.device,
        source=source,
        out=out,
        row_stride=source.stride(0),
        column_stride=source.stride(1),
        K=columns,
        BLOCK=block,
    )
    return out


@triton.jit
def permute_columns(
    source: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    pairs_per_row: int,
    E: int,
    K: int,
    BLOCK: tl.constexpr,
) -> None:
    """out[pair, j] = source[the pair's row, order[the pair's expert, j]]"""
    follow_previous_kernel()
    pair = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair)
    wanted = (columns < K) & (expert >= 0) & (expert < E)
    originals = tl.load(order + expert * K + columns, wanted, 0)
    values = tl.load(source + pair // pairs_per_row * K + originals, wanted)
    tl.store(out + pair * K + columns, values, wanted)


def in_weight_order(source: Tensor, pairs_per_row: int, order: Tensor, ids: Tensor) -> Tensor:
    """Each pair's row, with its columns as its expert's packed weights have them."""
    experts, columns = order.shape
    out = source.new_empty(ids.numel(), columns)
    as_bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[source.itemsize]  # sm_80 rejects e4m3 even to move it
    block = 1024
    rows_at_once = max(1, _VALUES_PER_LAUNCH // (pairs_per_row * columns))
    for first in range(0, len(source), rows_at_once):
        pairs = slice(first * pairs_per_row, (first + rows_at_once) * pairs_per_row)
        launch(
            permute_columns,
            (len(out[pairs]), triton.cdiv(columns, block)),
            source.device,
            source=source[first:].view(as_bits),
            order=order,
            ids=ids.flatten()[pairs],
            out=out[pairs].view(as_bits),
            pairs_per_row=pairs_per_row,
            E=experts,
            K=columns,
            BLOCK=block,
        )
    return out


@triton.jit(do_not_specialize=["pairs", "last_slot"])
def sort_rows(
    source: tl.tensor,
    schedule: Schedule,
    out: tl.tensor,
    pairs: int,
    last_slot: int,
    pairs_per_row: int,
    K: int,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out[place] = source[the row of the pair at that sorted place]

    Programs go down the places first, so a block of columns is still in L2 when a token's next expert asks for it.
    """
    follow_previous_kernel()
    places = tl.program_id(0) * PLACES + tl.arange(0, PLACES)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, _, _, end = schedule.find_expert(schedule.tables, pairs, last_slot, 1)
    live = places < end  # a pair that names no expert has no place
    rows = schedule.find_pairs(schedule.tables, places, live) // pairs_per_row
    wanted = live[:, None] & (columns < K)[None, :]
    values = tl.load(source + rows[:, None] * K + columns, wanted)
    tl.store(out + places[:, None] * K + columns, values, wanted)


def gather_sorted(source: Tensor, pairs_per_row: int, plan: Plan) -> Tensor:
    """A row for each of the plan's places."""
    columns = source.shape[1]
    out = source.new_empty(plan.pairs, columns)
    block = min(512, triton.next_power_of_2(columns))
    places = min(128, 4096 // block)
    launch(
        sort_rows,
        (triton.cdiv(plan.pairs, places), triton.cdiv(columns, block)),
        source.device,
        source=source,
        schedule=plan.schedule,
        out=out,
        pairs=plan.pairs,
        last_slot=plan.slots - 1,
        pairs_per_row=pairs_per_row,
        K=columns,
        PLACES=places,
        BLOCK=block,
    )
    return out
