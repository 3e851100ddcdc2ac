"""Copies into the ring, and the pipelined GEMM's warpgroup that makes them. It picks the jobs, and never waits for a
copy to land.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_wait

from ...formats import packing
from ..operands import Part
from ..schedules import Job, find_job
from ..triton_compat import cp_async, tma_load, tma_load_evict_first
from .overlap import before_job
from .prefetching import INTO_L1, prefetch_token_scales, prefetch_weight_scales
from .ring import ONE_EACH, Ring, announce_end, announce_job, wait_until_empty
from .task import Task, inputs_of, strip_of_side

_TILE = gl.constexpr(packing.TILE)


@gluon.constexpr_function
def _gather_layout(dtype: gl.dtype, tokens: int) -> gl.BlockedLayout:
    """16 bytes for each thread, and eight threads to a token unless that would leave some idle."""
    lanes = max(8, 128 // tokens)
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def rows_for(buffer: "Any", task: Task, job: Job, FIRST: gl.constexpr) -> Part:
    LAYOUT: gl.constexpr = _gather_layout(buffer.dtype, buffer.shape[1])
    return inputs_of(task, job, FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(1, LAYOUT)))


@gluon.jit
def gather(buffer: "Any", task: Task, part: Part, k: int) -> None:
    """By pointers, because Hopper's copy engine cannot gather."""
    columns = gl.arange(0, task.BK, gl.SliceLayout(0, _gather_layout(buffer.dtype, buffer.shape[0])))
    offsets = (part.pairs // task.tokens.pairs_per_row * task.K)[:, None] + columns[None, :]
    cp_async(buffer, task.tokens.data + k + offsets, part.live[:, None])


@gluon.jit
def fetch_side(ring: Ring, stage: int, task: Task, codes: "Any", job: Job, k: int, WHICH_SIDE: gl.constexpr) -> None:
    row = strip_of_side(task, job, WHICH_SIDE, 0).first_row
    corner = task.staging.find_box(codes, task.weights[WHICH_SIDE].layout, job.expert, row, k, task.K, task.BK)
    if task.EVICTS_WEIGHTS and job.tiles == 1:  # a second tile would seldom find them still there
        tma_load_evict_first(codes, corner, ring.full.index(stage), ring.codes[WHICH_SIDE].index(stage))
    else:
        tma_load(codes, corner, ring.full.index(stage), ring.codes[WHICH_SIDE].index(stage))
    if len(ring.scales) > 0:
        words = gl.arange(0, ring.scales[0].shape[1], ONE_EACH)
        strip = strip_of_side(task, job, WHICH_SIDE, words % task.SIDE)
        scales = task.staging.find_scales(
            task.weights[WHICH_SIDE].layout, strip, k + words // task.SIDE * _TILE, task.K
        )
        cp_async(ring.scales[WHICH_SIDE].index(stage), scales)


@gluon.jit
def _fetch_tokens(ring: Ring, stage: int, task: Task, boxes: "Any", job: Job, parts: gl.tuple, k: int) -> None:
    full = ring.full.index(stage)
    if task.READS_SORTED:
        tma_load(boxes, [job.start, k], full, ring.tokens[0].index(stage))
    else:
        gather(ring.tokens[0].index(stage), task, parts[0], k)
    if len(parts) == 2:  # noqa: SIM102 (the first is settled when compiling, and the second is not)
        if job.size > task.BM:
            gather(ring.tokens[1].index(stage), task, parts[1], k)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _fetch_job(ring: Ring, step: int, task: Task, codes: gl.tuple, token_boxes: "Any", job: Job) -> None:
    TOKEN_BYTES: gl.constexpr = token_boxes.block_type.nbytes if task.READS_SORTED else 0
    first_part = rows_for(ring.tokens[0], task, job, 0)
    parts = (first_part, rows_for(ring.tokens[1], task, job, task.BM)) if len(ring.tokens) == 2 else (first_part,)
    prefetch_weight_scales(task, job, INTO_L1)
    prefetch_token_scales(task, job)

    for done in range(task.K // task.BK):
        stage = wait_until_empty(ring, step + done)
        if task.STEPS_IN_PAIRS and done % 2 == 0:
            wait_until_empty(ring, step + done + 1)  # so that the next step's copies follow at once
        if task.READS_SORTED and task.weights[0].DTYPE.is_fp8():
            fence_async_shared()  # for the multipliers, which loaded these tokens and have less time to spare
        mbarrier.expect(ring.full.index(stage), 2 * codes[0].block_type.nbytes + TOKEN_BYTES)
        for side in gl.static_range(2):
            fetch_side(ring, stage, task, codes[side], job, done * task.BK, side)
        _fetch_tokens(ring, stage, task, token_boxes, job, parts, done * task.BK)


@gluon.jit
def fetch(ring: Ring, task: Task, codes: gl.tuple, token_boxes: "Any", pairs: int, jobs: int) -> gl.tuple:
    """Returns the count that `before_job` keeps."""
    STEPS: gl.constexpr = task.K // task.BK
    blocks = gl.cdiv(task.N, 2 * task.SIDE // task.MATRICES)
    step = gl.to_tensor(0)
    late_steps = gl.to_tensor(0)
    number = gl.program_id(0)
    while number < jobs:
        job = find_job(task.schedule, pairs, number, blocks, task.BM, task.WIDTHS[len(task.WIDTHS) - 1])
        if job.size > 0:
            announce_job(ring, step, job)
            late_steps = before_job(task, ring, job.expert, late_steps)
            _fetch_job(ring, step, task, codes, token_boxes, job)
            step += STEPS
        number = task.schedule.next_job(task.schedule.tables, number, task.MATRICES)
    announce_end(ring, step)
    gdc_wait()  # or this kernel could end before the one that it overlaps
    return (late_steps,)
