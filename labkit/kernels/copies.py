"""Copies of a matrix, for a kernel that wants its rows or columns in another order, or its values in bfloat16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dequant import two_terms
from .launch import launch
from .permute import Plan, Schedule, find_job
from .ptx import cast, follow_previous_kernel

_LONGEST_RUN = 8192  # of a row, that a program holds in shared memory
_VALUES_AT_ONCE = 2048
_ROWS_AT_ONCE = 8  # that share one reading of their expert's order


@triton.jit
def copy_rows(
    source: tl.tensor, out: tl.tensor, row_stride: int, column_stride: int, K: int, BLOCK: tl.constexpr
) -> None:
    follow_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + row * row_stride + columns * column_stride, columns < K)
    tl.store(out + row * K + columns, values, columns < K)


def contiguous(source: Tensor) -> Tensor:
    """For a matrix. Unlike a copy by torch, this one is a launch of ours, so the call can still be replayed."""
    if source.is_contiguous():
        return source
    out = source.new_empty(source.shape)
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


@triton.jit(do_not_specialize=["rows"])
def split_values(
    source: tl.tensor, out: tl.tensor, rows: int, K: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    follow_previous_kernel()
    count = tl.cast(rows, tl.int64) * K
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest = cast(tl.load(source + places, places < count), tl.float32)
    for i in tl.static_range(TERMS):
        term, _ = two_terms(rest)  # which truncates. Rounding could give infinity
        tl.store(out + i * count + places, term, places < count)
        rest -= cast(term, tl.float32)


def in_terms(source: Tensor, terms: int) -> Tensor:
    """bfloat16 [terms, rows, K], whose sum is the matrix. Two terms hold all of a float16, and three of a float32."""
    out = source.new_empty(terms, *source.shape, dtype=torch.bfloat16)
    launch(
        split_values,
        (triton.cdiv(source.numel(), _VALUES_AT_ONCE),),
        source.device,
        source=contiguous(source),
        out=out,
        rows=len(source),
        K=source.shape[1],
        TERMS=terms,
        BLOCK=_VALUES_AT_ONCE,
    )
    return out


@triton.jit
def _pick(row: tl.tensor, start: int, columns: tl.tensor, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """From the run at `start`, through shared memory. From global memory each value would be a transaction."""
    RUN: tl.constexpr = columns.shape[0]
    run = start + tl.arange(0, RUN)
    return tl.gather(tl.load(row + run, live & (run < K)), columns & (RUN - 1), 0)


@triton.jit(do_not_specialize=["pairs"])
def permute_columns(
    source: tl.tensor,
    schedule: Schedule,
    order: tl.tensor,
    out: tl.tensor,
    pairs: int,
    pairs_per_row: int,
    K: tl.constexpr,
    BM: tl.constexpr,
    PLACES: tl.constexpr,
    RUN: tl.constexpr,
    SORTED: tl.constexpr,  # whether both have a row for each sorted place
) -> None:
    """out[pair, j] = source[the pair's row, order[the pair's expert, j]]"""
    follow_previous_kernel()
    job = find_job(schedule, pairs, tl.program_id(0), BM // PLACES, BM, BM)
    first = job.start + job.block * PLACES
    if first < job.start + job.size:
        columns = tl.program_id(1) * RUN + tl.arange(0, RUN)
        originals = tl.load(order + job.expert * K + columns, columns < K, 0)
        for i in tl.static_range(PLACES):
            live = first + i < job.start + job.size
            pair = first + i if SORTED else schedule.find_pairs(schedule.tables, first + i, live)
            row = source + (pair // pairs_per_row).to(tl.int64) * K
            shuffled = _pick(row, 0, originals, live, K)
            for start in tl.static_range(RUN, K, RUN):
                shuffled = tl.where(originals < start, shuffled, _pick(row, start, originals, live, K))
            tl.store(out + pair.to(tl.int64) * K + columns, shuffled, live & (columns < K))


def in_weight_order(source: Tensor, pairs_per_row: int, order: Tensor, plan: Plan, *, is_sorted: bool) -> Tensor:
    """A row for each pair, or for each place if `source` has, with its columns as its expert's weights have them."""
    columns = order.shape[1]
    out = source.new_empty(plan.pairs, columns)
    as_bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[source.itemsize]  # sm_80 rejects e4m3 even to move it
    run, places = min(triton.next_power_of_2(columns), _LONGEST_RUN), min(plan.block_m, _ROWS_AT_ONCE)
    launch(
        permute_columns,
        (plan.slots * plan.block_m // places, triton.cdiv(columns, run)),
        source.device,
        source=source.view(as_bits),
        schedule=plan.schedule,
        order=order,
        out=out.view(as_bits),
        pairs=plan.pairs,
        pairs_per_row=pairs_per_row,
        K=columns,
        BM=plan.block_m,
        PLACES=places,
        RUN=run,
        SORTED=is_sorted,
        num_warps=max(4, run // 512),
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
