"""The kernels that only move rows, where another wants a copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .primitives import cast, follow_previous_kernel
from .schedules import Plan, Schedule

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


def in_sorted_order(source: Tensor, pairs_per_row: int, plan: Plan) -> Tensor:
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
