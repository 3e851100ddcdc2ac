"""The GEMM for a few tokens, where memory sets the pace. A program is one job and one warpgroup, which fetches for
itself. Several share a multiprocessor, so that one decodes while the others wait.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ...formats import fragments
from ..decoders import Strip
from ..epilogues import Epilogue
from ..launching import launch
from ..operands import Part, Tokens, Weights, factor
from ..primitives import follow_previous_kernel
from ..schedules import Job, Plan, find_job
from ..tiles import Tile
from .boxes import code_boxes, is_packed
from .fetching import fetch_scales, fetch_side, gather, rows_for, warm_cache
from .ring import Ring, make_ring, stage_and_lap, wait_until_full
from .storing import store_sums
from .task import Task, describe_task, inputs_of, strip_of_side

_TILE = gl.constexpr(fragments.TILE)


@gluon.jit
def _fetch_weights(ring: Ring, stage: int, task: Task, codes: gl.tuple, job: Job, k: int) -> None:
    if len(codes) == 2:
        mbarrier.expect(ring.full.index(stage), len(task.weights) * codes[0].block_type.nbytes)
        for side in gl.static_range(len(task.weights)):
            fetch_side(ring, stage, task, codes[side % 2], job, k, side)
    else:
        WORDS: gl.constexpr = codes[0].block_shape[0] * 64
        for side in gl.static_range(len(task.weights)):
            row = strip_of_side(task, job, side, 0).rows
            corner = task.staging.find_box(codes[side % 2], task.weights[side].layout, job.expert, row, k, task.K, task.BK)
            pointers = codes[2 + side % 2] + corner[0].to(gl.int64) * 64 + gl.arange(0, WORDS, gl.BlockedLayout([4], [32], [4], [0]))
            box = ring.codes[side].index(stage)._reinterpret(gl.int32, [WORDS], gl.SwizzledSharedLayout(4, 1, 1, [0]))
            async_copy.async_copy_global_to_shared(box, pointers)
            fetch_scales(ring, stage, task, job, k, side)
        mbarrier.arrive(ring.full.index(stage))


@gluon.jit
def _fetch_tokens(ring: Ring, stage: int, task: Task, part: Part, k: int) -> None:
    gather(ring.tokens[0].index(stage), task, part, k)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.constexpr_function
def _sums_layout(pairs: int, dtype: gl.dtype, sync: bool) -> gl.NVMMADistributedLayout:
    if sync:
        return gl.NVMMADistributedLayout([2, 0], warps_per_cta=[4, 1], instr_shape=[16, 8])
    return gl.NVMMADistributedLayout([3, 0], [4, 1], instr_shape=[16, pairs, 256 // dtype.primitive_bitwidth])


@gluon.jit
def _decoded(ring: Ring, stage: int, task: Task, WHICH_SIDE: gl.constexpr, TILE: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    box = ring.codes[WHICH_SIDE].index(stage)
    scales = ring.scales[WHICH_SIDE].index(stage).slice(TILE * _TILE, _TILE)
    return task.staging.decode(box, TILE, scales, task.weights[WHICH_SIDE], gl.DotOperandLayout(0, SUMS, k_width=2))


@gluon.jit
def _finished(started: gl.tuple) -> gl.tuple:
    sums = warpgroup_mma_wait(0, deps=started)
    return (sums,) if len(started) == 1 else sums


@gluon.jit
def _add_block(ring: Ring, stage: int, task: Task, sums: gl.tuple, FIRST: gl.constexpr, SYNC: gl.constexpr, BLOCK: gl.constexpr) -> gl.tuple:
    """Each side's sums, plus its dots over the stage's columns from FIRST to FIRST + BLOCK."""
    SUMS: gl.constexpr = sums[0].type.layout
    DEPTH: gl.constexpr = _TILE if task.weights[0].IN_REGISTERS else BLOCK
    tokens = ring.tokens[0].index(stage).slice(0, sums[0].shape[1])
    for column in gl.static_range(FIRST, FIRST + BLOCK, DEPTH):
        operand = tokens.slice(column, DEPTH, dim=1).permute((1, 0))
        if SYNC:
            operand = operand.load(gl.DotOperandLayout(1, SUMS, k_width=2))
        started: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            if task.weights[0].IN_REGISTERS:
                weights = _decoded(ring, stage, task, side, column // _TILE, SUMS)
            else:
                weights = ring.codes[side].index(stage).slice(column, DEPTH, dim=1)
            if SYNC:
                started = started + (mma_v2(weights, operand, sums[side]),)
            else:
                started = started + (warpgroup_mma(weights, operand, sums[side], is_async=True),)
        sums = started
    return sums if SYNC else _finished(sums)


@gluon.jit
def _block_scales(task: Task, job: Job, part: Part, k: int) -> gl.tuple:
    scales: gl.tuple = ()
    for side in gl.static_range(len(task.weights)):
        row = strip_of_side(task, job, side, 0).rows  # unlike `first_row`, never past the matrix
        strip = Strip(job.expert, row, row, row)
        scales = scales + (factor(task.weights[side].scaling.each_step, task.tokens.scaling.each_step, strip, part, k),)
    return scales


@gluon.jit
def _add_step(ring: Ring, step: int, task: Task, job: Job, sums: gl.tuple, part: Part, SYNC: gl.constexpr, BLOCK: gl.constexpr) -> gl.tuple:
    BLOCKS: gl.constexpr = task.BK // BLOCK
    if len(task.weights[0].scaling.each_step) == 0:
        stage = wait_until_full(ring, step)
        for block in gl.static_range(BLOCKS):
            sums = _add_block(ring, stage, task, sums, block * BLOCK, SYNC, BLOCK)
    else:
        scales: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            scales = scales + (_block_scales(task, job, part, step * task.BK + block * BLOCK),)
        stage = wait_until_full(ring, step)
        for block in gl.static_range(BLOCKS):
            dots = _add_block(ring, stage, task, [gl.zeros_like(each) for each in sums], block * BLOCK, SYNC, BLOCK)
            added: gl.tuple = ()
            for side in gl.static_range(len(sums)):
                added = added + (sums[side] + dots[side] * scales[block][side],)
            sums = added
    return sums


@gluon.jit
def _run_job(ring: Ring, task: Task, codes: gl.tuple, job: Job, fetched: Part, WIDTH: gl.constexpr, SYNC: gl.constexpr, BLOCK: gl.constexpr) -> None:
    STEPS: gl.constexpr = task.K // task.BK
    STAGES: gl.constexpr = ring.full.shape[0]
    SUMS: gl.constexpr = _sums_layout(WIDTH, task.weights[0].DTYPE, SYNC)
    part = inputs_of(task, job, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS)))
    sums = (gl.zeros([_TILE, WIDTH], gl.float32, SUMS),) * len(task.weights)
    for step in range(STEPS):
        sums = _add_step(ring, step, task, job, sums, part, SYNC, BLOCK)
        if STEPS > STAGES and step < STEPS - STAGES:  # Triton 3.6 can crash on the branch when it is dead
            gl.thread_barrier()
            stage = stage_and_lap(ring, step)[0]
            _fetch_weights(ring, stage, task, codes, job, (step + STAGES) * task.BK)
            _fetch_tokens(ring, stage, task, fetched, (step + STAGES) * task.BK)
    gl.thread_barrier()
    for stage in range(STAGES):
        mbarrier.invalidate(ring.full.index(stage))
    store_sums(task, job, sums, FIRST_PAIR=0, FIRST_ROW=0)


@gluon.jit(do_not_specialize=["pairs"])
def streaming_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    raw: gl.tuple,
    pairs: int,
    SCALE_WORDS: gl.constexpr,
    STAGES: gl.constexpr,
    PLAN_IS_READY: gl.constexpr,
    SYNC: gl.constexpr, BLOCK: gl.constexpr,
) -> None:
    """If the plan is ready, the first weights are fetched while the kernel before is still making the tokens."""
    codes = (first_codes, second_codes) + raw
    SIDES: gl.constexpr = len(task.weights)
    ring = make_ring(first_codes, SIDES, 1, SCALE_WORDS, task.weights[0].DTYPE, task.BM, task.BM, task.BK, STAGES, False)
    if not PLAN_IS_READY:
        follow_previous_kernel()
    blocks = gl.cdiv(task.N, SIDES * task.SIDE // task.MATRICES)
    job = find_job(task.schedule, pairs, gl.program_id(0), blocks, task.BM, task.BM)
    if job.size > 0:
        for stage in range(min(STAGES, task.K // task.BK)):
            _fetch_weights(ring, stage, task, codes, job, stage * task.BK)
    if PLAN_IS_READY:
        follow_previous_kernel()
    if job.size > 0:
        fetched = rows_for(ring.tokens[0], task, job, 0)
        for stage in range(min(STAGES, task.K // task.BK)):
            _fetch_tokens(ring, stage, task, fetched, stage * task.BK)
        warm_cache(task, job)
        for i in gl.static_range(len(task.WIDTHS)):
            if job.size <= task.WIDTHS[i] and job.size > (task.WIDTHS[i - 1] if i > 0 else 0):
                _run_job(ring, task, codes, job, fetched, task.WIDTHS[i], SYNC, BLOCK)


KNOBS = {}


def run_streaming(
    plan: Plan,
    tile: Tile,
    tokens: Tokens,
    matrices: Sequence[tuple[Tensor, Weights]],
    epilogue: Epilogue,
    out: Tensor,
    *,
    plan_is_ready: bool,
) -> None:
    """`out` is [pairs, N]."""
    codes, weights = zip(*matrices, strict=True)
    sides = weights * (tile.rows // fragments.TILE)
    task = describe_task(plan, tile.cut, tile.depth, tokens, sides, len(matrices), fragments.TILE, epilogue, (out,))
    boxes = [code_boxes(each, fragments.TILE, tile.depth) for each in codes]
    launch(
        streaming_gemm,
        (plan.slots * triton.cdiv(out.shape[1], tile.rows),),
        out.device,
        early=KNOBS.get("early", True),
        task=task,
        first_codes=boxes[0],
        second_codes=boxes[-1],
        raw=(codes[0], codes[-1]) if is_packed(codes[0]) and KNOBS.get("raw") else (),
        pairs=plan.pairs,
        SCALE_WORDS=tile.depth if is_packed(codes[0]) else 0,
        STAGES=max(2, min(tile.stages, tokens.data.shape[1] // tile.depth)),
        PLAN_IS_READY=plan_is_ready and KNOBS.get("ready", True),
        SYNC=is_packed(codes[0]) and KNOBS.get("sync", False),
        BLOCK=min(tile.depth, max(64, 64 * KNOBS.get("tiles", 4) // len(sides))) if is_packed(codes[0]) else 128,
        num_warps=4,
    )
