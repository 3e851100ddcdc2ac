"""The GEMM for narrow tiles of tokens, where memory sets the pace.

A program is one job and one warpgroup, which refills each stage of its own ring as soon as it has multiplied it.
Several programs share a multiprocessor, so that one decodes while the others wait. A side has 64 rows.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...formats import packing
from ..decoders import Strip
from ..epilogues import Epilogue
from ..launching import launch
from ..operands import Part, Tokens, Weights, factor
from ..primitives import forget_loads
from ..schedules import Job, Overlap, Plan, find_job
from ..tiles import Tile
from ..triton_compat import barrier, gluon_kernel
from . import FP8_GROUP
from .boxes import code_boxes, is_packed
from .dots import finished, operand_layout, sums_layout
from .fetching import fetch_side, gather, rows_for
from .overlap import arrive_unless_promised, await_tokens, before_step, publish_results
from .prefetching import INTO_L2, prefetch_weight_scales
from .ring import Ring, make_ring, retire, stage_and_lap, wait_until_full
from .rounding import round_tokens
from .staging import as_operand, read_tile
from .storing import store_sums
from .task import Task, describe_task, inputs_of, strip_of_side

_TILE = gl.constexpr(packing.TILE)
_BLOCK = gl.constexpr(FP8_GROUP)
_TILES_IN_FLIGHT = gl.constexpr(4)  # a decoded tile holds 16 registers until its dot has been waited for


@gluon.jit
def _fetch_weights(ring: Ring, step: int, task: Task, codes: gl.tuple, job: Job) -> None:
    stage, _ = stage_and_lap(ring, step)
    mbarrier.expect(ring.full.index(stage), len(task.weights) * codes[0].block_type.nbytes)
    for side in gl.static_range(len(task.weights)):
        fetch_side(ring, stage, task, codes[side], job, step * task.BK, side)


@gluon.jit
def _fetch_tokens(ring: Ring, step: int, task: Task, rows: Part) -> None:
    stage, _ = stage_and_lap(ring, step)
    gather(ring.tokens[0].index(stage), task, rows, step * task.BK)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _staged_tile(ring: Ring, stage: int, task: Task, WHICH_SIDE: gl.constexpr, COLUMN: gl.constexpr) -> "Any":
    box = ring.codes[WHICH_SIDE].index(stage)
    if task.weights[WHICH_SIDE].IN_REGISTERS:
        return read_tile(box, ring.scales[WHICH_SIDE].index(stage), STRIP=0, TILE=COLUMN // _TILE)
    else:
        return box.slice(COLUMN, _BLOCK, dim=1)


@gluon.jit
def _add_dots(
    ring: Ring, stage: int, task: Task, tokens: "Any", sums: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Each side's sums, plus its dots over COUNT of the stage's columns."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    DEPTH: gl.constexpr = _TILE if task.weights[0].IN_REGISTERS else _BLOCK
    # All are read first, because the compiler will not move a read ahead of a dot.
    staged: gl.tuple = ()
    for column in gl.static_range(FIRST, FIRST + COUNT, DEPTH):
        for side in gl.static_range(len(sums)):
            staged = staged + (_staged_tile(ring, stage, task, side, column),)

    for i in gl.static_range(COUNT // DEPTH):
        columns = tokens.slice(FIRST + i * DEPTH, DEPTH, dim=1).permute((1, 0))
        started: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            weights = as_operand(staged[i * len(sums) + side], task.staging, task.weights[side], operand_layout(WIDTH))
            started = started + (warpgroup_mma(weights, columns, sums[side], is_async=True),)
        sums = started
    return finished(sums)


@gluon.jit
def _add_step(ring: Ring, step: int, task: Task, sums: gl.tuple) -> gl.tuple:
    COUNT: gl.constexpr = min(task.BK, _TILES_IN_FLIGHT * _TILE // len(sums))
    stage = wait_until_full(ring, step)
    fence_async_shared()
    tokens = ring.tokens[0].index(stage).slice(0, sums[0].shape[1])
    for first in gl.static_range(0, task.BK, COUNT):
        sums = _add_dots(ring, stage, task, tokens, sums, first, COUNT)
    return sums


@gluon.jit
def _block_scales(task: Task, job: Job, part: Part, k: int) -> gl.tuple:
    scales: gl.tuple = ()
    for side in gl.static_range(len(task.weights)):
        row = strip_of_side(task, job, side, 0).rows  # unlike its `first_row`, never past the matrix
        strip = Strip(job.expert, row, row, row)
        scales = scales + (factor(task.weights[side].scaling.each_step, task.tokens.scaling.each_step, strip, part, k),)
    return scales


@gluon.jit
def _add_fp8_step(ring: Ring, step: int, task: Task, sums: gl.tuple, job: Job, part: Part) -> gl.tuple:
    """Each block has a fresh dot and a scale. The scales are loaded first, so that they arrive during the wait."""
    scales: gl.tuple = ()
    for first in gl.static_range(0, task.BK, _BLOCK):
        scales = scales + (_block_scales(task, job, part, step * task.BK + first),)
    stage = wait_until_full(ring, step)
    staged = ring.tokens[0].index(stage).slice(0, sums[0].shape[1])
    if task.ROUNDS_TOKENS:
        tokens, token_scales = round_tokens(staged)
    else:
        fence_async_shared()
        tokens = staged
    for block in gl.static_range(len(scales)):
        dots = _add_dots(ring, stage, task, tokens, [gl.zeros_like(each) for each in sums], block * _BLOCK, _BLOCK)
        added: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            scale = scales[block][side]
            if task.ROUNDS_TOKENS:
                scale = scale * token_scales[block]
            added = added + (sums[side] + dots[side] * scale,)
        sums = added
    return sums


@gluon.jit
def _run_job(ring: Ring, task: Task, codes: gl.tuple, job: Job, rows: Part, WIDTH: gl.constexpr) -> None:
    STEPS: gl.constexpr = task.K // task.BK
    STAGES: gl.constexpr = ring.full.shape[0]
    SUMS: gl.constexpr = sums_layout(WIDTH, task.weights[0].DTYPE)
    part = inputs_of(task, job, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS)))
    sums = (gl.zeros([_TILE, WIDTH], gl.float32, SUMS),) * len(task.weights)
    for step in range(STEPS):
        before_step(task, job.expert, step, STEPS)
        if task.weights[0].DTYPE.is_fp8():
            sums = _add_fp8_step(ring, step, task, sums, job, part)
        else:
            sums = _add_step(ring, step, task, sums)
        if STEPS > STAGES and step < STEPS - STAGES:  # Triton 3.6 can crash on the branch when it is dead
            if task.weights[0].IN_REGISTERS:
                fence_async_shared()
            barrier()
            _fetch_weights(ring, step + STAGES, task, codes, job)
            _fetch_tokens(ring, step + STAGES, task, rows)
    retire(ring)
    store_sums(task, job, sums, FIRST_PAIR=0, FIRST_ROW=0)
    if task.overlap.promised > 0 and job.expert < task.overlap.promised:
        publish_results(task)


@gluon_kernel(do_not_specialize=["pairs"])
def streaming_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    pairs: int,
    SCALE_WORDS: gl.constexpr,
    STAGES: gl.constexpr,
    WEIGHTS_AHEAD: gl.constexpr,
) -> None:
    SIDES: gl.constexpr = len(task.weights)
    FIRST_STEPS: gl.constexpr = min(STAGES, task.K // task.BK)
    codes = (first_codes, second_codes)
    TOKEN_DTYPE: gl.constexpr = task.tokens.data.dtype.element_ty
    ring = make_ring(first_codes, SIDES, SCALE_WORDS, TOKEN_DTYPE, task.BM, task.BM, task.BK, STAGES)
    if WEIGHTS_AHEAD:
        gdc_launch_dependents()
    else:
        gdc_wait()
    blocks = gl.cdiv(task.N, SIDES * _TILE // task.MATRICES)
    job = find_job(task.schedule, pairs, gl.program_id(0), blocks, task.BM, task.BM)
    arrive_unless_promised(task, job.expert, job.size > 0)
    if WEIGHTS_AHEAD:
        for step in range(gl.where(job.size > 0, FIRST_STEPS, 0)):
            _fetch_weights(ring, step, task, codes, job)
        if job.size > 0:
            prefetch_weight_scales(task, job, INTO_L2)
        forget_loads()
    rows = rows_for(ring.tokens[0], task, job, 0)
    if WEIGHTS_AHEAD:
        await_tokens(task, job.expert, job.size > 0)
    if job.size > 0:
        for step in range(FIRST_STEPS):
            if not WEIGHTS_AHEAD:
                _fetch_weights(ring, step, task, codes, job)
            _fetch_tokens(ring, step, task, rows)
        for i in gl.static_range(len(task.WIDTHS)):
            if job.size <= task.WIDTHS[i] and job.size > (task.WIDTHS[i - 1] if i > 0 else 0):
                _run_job(ring, task, codes, job, rows, task.WIDTHS[i])


def run_streaming(
    plan: Plan,
    tile: Tile,
    tokens: Tokens,
    matrices: Sequence[tuple[Tensor, Weights]],
    epilogue: Epilogue,
    out: Tensor,
    overlap: Overlap,
    *,
    weights_ahead: bool,
    rounds_tokens: bool,
    evicts_weights: bool,
) -> None:
    """With `weights_ahead`, the first weights are fetched while the GEMM before is still making the tokens.

    That GEMM lets this one start only once all before it have ended, so the plan is there to be read.
    """
    codes, weights = zip(*matrices, strict=True)
    sides = weights * (tile.rows // packing.TILE)
    task = describe_task(
        plan,
        tile.cut,
        tile.depth,
        tokens,
        sides,
        len(matrices),
        packing.TILE,
        epilogue,
        (out,),
        overlap,
        rounds_tokens=rounds_tokens,
        evicts_weights=evicts_weights,
    )
    boxes = [code_boxes(each, packing.TILE, tile.depth) for each in codes]
    launch(
        streaming_gemm,
        (plan.slots * triton.cdiv(out.shape[1], tile.rows),),
        out.device,
        task=task,
        first_codes=boxes[0],
        second_codes=boxes[-1],
        pairs=plan.pairs,
        SCALE_WORDS=tile.depth if is_packed(codes[0]) else 0,  # one for each row of each tile
        STAGES=tile.stages,
        WEIGHTS_AHEAD=weights_ahead,
        num_warps=tile.warps,
    )
