"""The decode GEMM, for narrow tiles of tokens, where memory sets the pace.

A program is one job and one warpgroup, which refills each stage of its own pipeline as soon as it has multiplied it.
Several programs share an SM, so that one dequantizes while the others wait. A side has 64 rows.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...formats import packing
from ..act_quant import quantize_units_to_fp8
from ..activations import Epilogue
from ..config import DECODE_SIDE, FP8_GROUP, MoEConfig, Tile
from ..launch import launch
from ..operands import Gemm, Input
from ..permute import PAST_L1, Job, Plan, find_job, plan_by_pair
from ..ptx import end_after_previous_kernel, forget_loads
from ..scaling import Part, token_factor
from ..topk import RouterArgs, ranking_keys, take_best
from ..triton_compat import barrier, gluon_kernel
from .dequant import as_operand
from .overlap import arrive_unless_promised, await_tokens, before_step, publish_results
from .pipeline import (
    IN_ORDER,
    INTO_L2,
    SWIZZLE_BYTES,
    THREADS,
    Handover,
    Pipeline,
    Task,
    describe_task,
    fetch_side,
    finished,
    gather,
    inputs_of,
    make_pipeline,
    operand_layout,
    prefetch_weight_scales,
    read_tile,
    retire,
    rows_for,
    scale_words,
    stage_and_phase,
    step_scales,
    store_sums,
    sums_layout,
    wait_until_full,
)

# Every warp holds all the logits, so that no reduction needs a barrier.
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
_GROUP = gl.constexpr(FP8_GROUP)
_TILE = gl.constexpr(packing.TILE)
_BLOCK = gl.constexpr(FP8_GROUP)
_TILES_IN_FLIGHT = gl.constexpr(4)  # a dequantized tile holds 16 registers until its dot has been waited for


# A schedule for tokens that are too few to sort. Each program ranks the logits itself, so no launch routes them.


@gluon.jit
def _expert_of_rank(router: RouterArgs, pairs: int, slot: int, BM: gl.constexpr) -> gl.tuple:
    experts = gl.arange(0, router.BE, gl.SliceLayout(0, _IN_EACH_WARP))[None, :]
    present = experts < router.E
    logits = gl.load(router.logits + slot // router.TOP_K * router.E + experts, present, 0.0, cache_modifier=PAST_L1)
    keys = ranking_keys(logits.to(gl.float32), present)
    best = gl.zeros([1], gl.int32, gl.SliceLayout(1, _IN_EACH_WARP))
    for _ in range(slot % router.TOP_K + 1):
        best, keys = take_best(keys, experts)
    return gl.max(best, 0), slot, slot, slot + 1


def ranked_plan(router: RouterArgs, ids: Callable[[], Tensor]) -> Plan:
    return plan_by_pair(_expert_of_rank, router, len(router.logits) * router.TOP_K.value, ids)


# The decode GEMM's own quantization of a few tokens to FP8, with the quantizer's codes.
#
# Every program repeats that work, which for the narrowest tile costs less than a launch.


@gluon.constexpr_function
def _one_run_each(tokens: int, columns: int) -> gl.BlockedLayout:
    """A thread's values all lie in one group, so it works out just one scale."""
    lanes = THREADS.value // tokens
    return gl.BlockedLayout([1, columns // lanes], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _quantize_tokens(staged: "Any") -> gl.tuple:
    """Codes in shared memory, [tokens, columns], and for each group of columns the scales, [1, tokens]."""
    TOKENS: gl.constexpr = staged.shape[0]
    COLUMNS: gl.constexpr = staged.shape[1]
    GROUPS: gl.constexpr = COLUMNS // _GROUP
    values = staged.load(_one_run_each(TOKENS, COLUMNS)).to(gl.float32)
    codes, scales = quantize_units_to_fp8(values.reshape(TOKENS * GROUPS, _GROUP))
    codes = codes.to(gl.float8e4nv, bitcast=True).reshape(TOKENS, COLUMNS)
    scales = scales.reshape(TOKENS, GROUPS).permute(1, 0).reshape(GROUPS * TOKENS)

    barrier()  # every warp has finished the dots that read the step before's codes
    shared_codes = gl.allocate_shared_memory(codes.dtype, codes.shape, gl.NVMMASharedLayout(SWIZZLE_BYTES, 8), codes)
    shared_scales = gl.allocate_shared_memory(gl.float32, scales.shape, IN_ORDER, scales)
    fence_async_shared()  # an MMA has a view of shared memory of its own
    barrier()
    BESIDE_SUMS: gl.constexpr = gl.SliceLayout(0, sums_layout(TOKENS, gl.float8e4nv))
    by_group: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        by_group = by_group + (shared_scales.slice(group * TOKENS, TOKENS).load(BESIDE_SUMS)[None, :],)
    return shared_codes, by_group


# The GEMM


@gluon.jit
def _block_of(task: Task, job: Job, block: int) -> Job:
    return Job(job.expert, job.block * task.BLOCKS + block, job.start, job.size, job.tiles)


@gluon.jit
def _column_of(task: Task, step: int) -> int:
    """A program counts its steps through all its blocks of rows."""
    within_block = step if task.BLOCKS == 1 else step % task.STEPS
    return (gl.program_id(0) % task.SPLITS * task.STEPS + within_block) * task.BK


@gluon.jit
def _fetch_weights(pipe: Pipeline, step: int, task: Task, codes: gl.tuple, job: Job) -> None:
    stage, _ = stage_and_phase(pipe, step)
    block = job if task.BLOCKS == 1 else _block_of(task, job, step // task.STEPS)
    mbarrier.expect(pipe.full.index(stage), len(task.weights) * codes[0].block_type.nbytes)
    for side in gl.static_range(len(task.weights)):
        fetch_side(pipe, stage, task, codes[side], block, _column_of(task, step), side)


@gluon.jit
def _fetch_tokens(pipe: Pipeline, step: int, task: Task, rows: Part) -> None:
    stage, _ = stage_and_phase(pipe, step)
    gather(pipe.tokens[0].index(stage), task, rows, _column_of(task, step))
    async_copy.mbarrier_arrive(pipe.full.index(stage), increment_count=False)


@gluon.jit
def _add_dots(
    pipe: Pipeline, stage: int, task: Task, tokens: "Any", sums: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Each side's sums, plus its dots over COUNT of the stage's columns."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    OPERAND: gl.constexpr = operand_layout(WIDTH, task.weights[0].DTYPE)
    DEPTH: gl.constexpr = _TILE if task.weights[0].IN_REGISTERS else _BLOCK
    # All are read first, because the compiler will not move a read ahead of a dot.
    staged: gl.tuple = ()
    for column in gl.static_range(FIRST, FIRST + COUNT, DEPTH):
        for side in gl.static_range(len(sums)):
            if task.weights[side].IN_REGISTERS:
                staged = staged + (read_tile(pipe, stage, task, side, 0, column // _TILE, WIDTH),)
            else:
                staged = staged + (pipe.codes[side].index(stage).slice(column, _BLOCK, dim=1),)

    for i in gl.static_range(COUNT // DEPTH):
        columns = tokens.slice(FIRST + i * DEPTH, DEPTH, dim=1).permute((1, 0))
        started: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            weights = as_operand(staged[i * len(sums) + side], task.staging, task.weights[side], OPERAND)
            started = started + (warpgroup_mma(weights, columns, sums[side], is_async=True),)
        sums = started
    return finished(sums)


@gluon.jit
def _add_step(pipe: Pipeline, step: int, task: Task, sums: gl.tuple) -> gl.tuple:
    COUNT: gl.constexpr = min(task.BK, _TILES_IN_FLIGHT * _TILE // len(sums))
    stage = wait_until_full(pipe, step)
    fence_async_shared()
    tokens = pipe.tokens[0].index(stage).slice(0, sums[0].shape[1])
    for first in gl.static_range(0, task.BK, COUNT):
        sums = _add_dots(pipe, stage, task, tokens, sums, first, COUNT)
    return sums


@gluon.jit
def _block_scales(pipe: Pipeline, step: int, task: Task, job: Job, part: Part) -> gl.tuple:
    """For each of the step's blocks, each side's."""
    WIDTH: gl.constexpr = part.pairs.shape[0]
    stage, _ = stage_and_phase(pipe, step)
    scales: gl.tuple = ()
    for first in gl.static_range(0, task.BK, _BLOCK):
        k = _column_of(task, step) + first
        of_tokens = token_factor(task.tokens.scaling.each_step, part, k)
        of_block: gl.tuple = ()
        for side in gl.static_range(len(task.weights)):
            of_block = of_block + (step_scales(pipe, stage, task, job, k, side, 0, first // _TILE, WIDTH) * of_tokens,)
        scales = scales + (of_block,)
    return scales


@gluon.jit
def _add_scaled_step(pipe: Pipeline, step: int, task: Task, sums: gl.tuple, job: Job, part: Part) -> gl.tuple:
    """Each block has a fresh dot and a scale. Unless it is staged, that is loaded first, to arrive in the wait."""
    ARE_STAGED: gl.constexpr = len(pipe.scales) > 0 and len(task.weights[0].scaling.each_step) > 0
    if not ARE_STAGED:
        scales = _block_scales(pipe, step, task, job, part)
    stage = wait_until_full(pipe, step)
    if ARE_STAGED:
        scales = _block_scales(pipe, step, task, job, part)
    staged = pipe.tokens[0].index(stage).slice(0, sums[0].shape[1])
    if task.QUANTIZES_TOKENS:
        tokens, token_scales = _quantize_tokens(staged)
    else:
        fence_async_shared()
        tokens = staged
    for block in gl.static_range(len(scales)):
        dots = _add_dots(pipe, stage, task, tokens, [gl.zeros_like(each) for each in sums], block * _BLOCK, _BLOCK)
        added: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            scale = scales[block][side]
            if task.QUANTIZES_TOKENS:
                scale = scale * token_scales[block]
            added = added + (sums[side] + dots[side] * scale,)
        sums = added
    return sums


@gluon.jit
def _run_job(pipe: Pipeline, task: Task, codes: gl.tuple, job: Job, rows: Part, WIDTH: gl.constexpr) -> None:
    STEPS: gl.constexpr = task.BLOCKS * task.STEPS
    STAGES: gl.constexpr = pipe.full.shape[0]
    SUMS: gl.constexpr = sums_layout(WIDTH, task.weights[0].DTYPE)
    part = inputs_of(task, job, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS)))
    of_tokens = token_factor(task.tokens.scaling.at_end, part, 0)
    for number in range(task.BLOCKS):
        block = _block_of(task, job, number)
        sums = (gl.zeros([_TILE, WIDTH], gl.float32, SUMS),) * len(task.weights)
        for done in range(task.STEPS):
            step = number * task.STEPS + done
            before_step(task, job.expert, step, STEPS)
            if task.SCALES_STEPS:
                sums = _add_scaled_step(pipe, step, task, sums, block, part)
            else:
                sums = _add_step(pipe, step, task, sums)
            if STEPS > STAGES and step < STEPS - STAGES:  # Triton 3.6 can crash on the branch when it is dead
                if task.weights[0].IN_REGISTERS:
                    fence_async_shared()
                barrier()
                _fetch_weights(pipe, step + STAGES, task, codes, job)
                _fetch_tokens(pipe, step + STAGES, task, rows)
        if task.BLOCKS == 1:
            retire(pipe)  # so that the sums can leave through the stages' memory
        store_sums(task, block, sums, of_tokens, FIRST_PAIR=0, FIRST_ROW=0)
    if task.BLOCKS > 1:
        retire(pipe)
    if task.overlap.promised > 0 and job.expert < task.overlap.promised:
        publish_results(task)


@gluon_kernel(do_not_specialize=["pairs"])
def decode_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    pairs: int,
    SCALE_WORDS: gl.constexpr,
    STAGES: gl.constexpr,
    WEIGHTS_AHEAD: gl.constexpr,
    ROLE: gl.constexpr,
) -> None:
    """One that leads lets the next start as soon as it has itself waited. The one beside it then need not wait."""
    SIDES: gl.constexpr = len(task.weights)
    FIRST_STEPS: gl.constexpr = min(STAGES, task.BLOCKS * task.STEPS)
    codes = (first_codes, second_codes)
    TOKEN_DTYPE: gl.constexpr = task.tokens.data.dtype.element_ty
    pipe = make_pipeline(first_codes, SIDES, SCALE_WORDS, TOKEN_DTYPE, task.BM, task.BM, task.BK, STAGES)
    if ROLE == "beside":
        forget_loads()
    elif not WEIGHTS_AHEAD:
        gdc_wait()
    if (WEIGHTS_AHEAD and ROLE == "") or (not WEIGHTS_AHEAD and ROLE == "leads"):
        gdc_launch_dependents()
    blocks = gl.cdiv(task.N, task.BLOCKS * SIDES * _TILE // task.MATRICES)
    job = find_job(task.schedule, pairs, gl.program_id(0) // task.SPLITS, blocks, task.BM, task.BM)
    arrive_unless_promised(task, job.expert, job.size > 0)
    if WEIGHTS_AHEAD:
        for step in range(gl.where(job.size > 0, FIRST_STEPS, 0)):
            _fetch_weights(pipe, step, task, codes, job)
        if job.size > 0:
            prefetch_weight_scales(pipe, task, _block_of(task, job, 0), INTO_L2)
        forget_loads()
    rows = rows_for(pipe.tokens[0], task, job, 0)
    if WEIGHTS_AHEAD:
        await_tokens(task, job.expert, job.size > 0)
        if ROLE == "leads":
            gdc_launch_dependents()
    if job.size > 0:
        for step in range(FIRST_STEPS):
            if not WEIGHTS_AHEAD:
                _fetch_weights(pipe, step, task, codes, job)
            _fetch_tokens(pipe, step, task, rows)
        for i in gl.static_range(len(task.WIDTHS)):
            if job.size <= task.WIDTHS[i] and job.size > (task.WIDTHS[i - 1] if i > 0 else 0):
                _run_job(pipe, task, codes, job, rows, task.WIDTHS[i])
    if ROLE == "beside":
        end_after_previous_kernel()


def run_decode(
    gemm: Gemm,
    tokens: Input,
    plan: Plan,
    config: MoEConfig,
    tile: Tile,
    epilogue: Epilogue,
    out: Tensor,
    handover: Handover,
) -> None:
    """If the tokens are just made, the first weights are fetched while the GEMM before is still making them.

    That GEMM lets this one start only once all before it have ended, so the plan is there to be read.
    If K is split, `out` is float32 [pairs, splits, matrices, N], for `sum_splits`.
    """
    task, codes = describe_task(gemm, tokens, plan, config, tile, epilogue, [out], handover, DECODE_SIDE)
    launch(
        decode_gemm,
        (plan.slots * triton.cdiv(gemm.shape.n, tile.blocks * tile.block_n) * tile.splits,),
        out.device,
        task=task,
        first_codes=codes[0],
        second_codes=codes[-1],
        pairs=plan.pairs,
        SCALE_WORDS=scale_words(codes[0], DECODE_SIDE, tile.block_k),
        STAGES=tile.stages,
        WEIGHTS_AHEAD=tokens.just_made and handover.role != "beside",
        ROLE=handover.role,
        num_warps=tile.warps,
    )
