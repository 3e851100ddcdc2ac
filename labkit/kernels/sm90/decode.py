"""The decode GEMM, for narrow tiles of tokens, where memory sets the pace.

A program is one job and one warpgroup, which refills each stage of its own pipeline as soon as it has multiplied it.
Several programs share an SM, so that one dequantizes while the others wait. A side has 64 rows.
"""

from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...formats import packing
from ..act_quant import quantize_groups_to_fp8
from ..activations import Epilogue
from ..config import DECODE_SIDE, FP8_GROUP, MoEConfig, Tile
from ..dequant import column_at
from ..launch import launch
from ..operands import Gemm, Input
from ..permute import PAST_L1, Job, Plan, find_job, plan_by_pair
from ..ptx import cast, end_after_previous_kernel, forget_loads
from ..scaling import Part, token_factor
from ..topk import RouterArgs, places_of_ranks, ranking_keys
from ..triton_compat import barrier, gluon_kernel, reinterpret
from .dequant import as_operand
from .overlap import arrive_unless_promised, await_tokens, before_step, publish_results
from .pipeline import (
    IN_ORDER,
    INTO_L2,
    ONE_EACH,
    SWIZZLE_BYTES,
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
    stage_of,
    step_scales,
    sums_layout,
    wait_until_full,
    within_k,
)
from .store import Outlet, end_factors, rows_as_stored, store_sums

# Every warp holds all the logits, so that no reduction needs a barrier.
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
_GROUP = gl.constexpr(FP8_GROUP)
_TILE = gl.constexpr(packing.TILE)
_TILES_IN_FLIGHT = gl.constexpr(4)  # a dequantized tile holds 16 registers until its dot has been waited for


# A schedule for tokens that are too few to sort. Each program ranks the logits itself, so no launch routes them.


@gluon.jit
def _expert_of_rank(router: RouterArgs, pairs: int, slot: int, BM: gl.constexpr) -> gl.tuple:
    experts = gl.arange(0, router.BE, gl.SliceLayout(0, _IN_EACH_WARP))[None, :]
    present = experts < router.E
    logits = gl.load(router.logits + slot // router.TOP_K * router.E + experts, present, 0.0, cache_modifier=PAST_L1)
    rank = slot % router.TOP_K
    chosen = places_of_ranks(ranking_keys(logits.to(gl.float32), present), experts, rank, rank + 1)
    return gl.max(gl.max(chosen, 1), 0), slot, slot, slot + 1


def ranked_plan(router: RouterArgs) -> Plan:
    return plan_by_pair(_expert_of_rank, router, len(router.logits) * router.TOP_K.value)


# A program that has one pair can quantize that token itself, with the quantizer's codes. That costs less than a launch.


@gluon.constexpr_function
def _in_groups(groups: int) -> gl.BlockedLayout:
    """[groups, 8, 128], in which a group lies within a warp and each thread holds all eight rows."""
    run = min(max(4, groups), 16)
    return gl.BlockedLayout([1, 8, run], [run // 4, 1, FP8_GROUP // run], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _quantize_token(task: Task, job: Job) -> gl.tuple:
    """In shared memory, for each group of the program's columns: its codes in each of eight rows, and its scale."""
    GROUPS: gl.constexpr = triton.next_power_of_2(task.STEPS * task.BK // _GROUP)
    LAYOUT: gl.constexpr = gl.SliceLayout(1, _in_groups(GROUPS))
    places = gl.arange(0, _GROUP, gl.SliceLayout(0, LAYOUT))[None, :]
    firsts = _column_of(task, 0) + _GROUP * gl.arange(0, GROUPS, gl.SliceLayout(1, LAYOUT))[:, None]
    token = task.tokens.data + job.start // task.tokens.pairs_per_row * task.K
    columns = firsts + (column_at(places) if task.quantizer[0].FOR_W4A8 else places)
    values = gl.load(token + columns, firsts + places < task.K, 0.0)
    codes, scales = quantize_groups_to_fp8(cast(values, gl.float32), task.quantizer[0])

    rows = codes.to(gl.float8e4nv, bitcast=True)[:, None, :].broadcast_to(GROUPS, 8, _GROUP).reshape(GROUPS * 8, _GROUP)
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE_BYTES, 8)
    shared_codes = gl.allocate_shared_memory(rows.dtype, rows.shape, SWIZZLED, rows)
    shared_scales = gl.allocate_shared_memory(gl.float32, scales.shape, IN_ORDER, scales)
    fence_async_shared()  # an MMA has a view of shared memory of its own
    barrier()
    by_group = reinterpret(shared_codes, rows.dtype, [GROUPS, 8, _GROUP], SWIZZLED)
    return by_group, reinterpret(shared_scales, gl.float32, [GROUPS, 1], IN_ORDER)


@gluon.jit
def _own_scale(own: gl.tuple, group: int) -> gl.tensor:
    return gl.max(own[1].index(group).load(ONE_EACH), 0)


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
    stage = stage_of(pipe, step)
    block = job if task.BLOCKS == 1 else _block_of(task, job, step // task.STEPS)
    mbarrier.expect(pipe.full.index(stage), len(task.weights) * codes[0].block_type.nbytes)
    for side in gl.static_range(len(task.weights)):
        fetch_side(pipe, stage, task, codes[side], block, _column_of(task, step), side)


@gluon.jit
def _fetch_tokens(pipe: Pipeline, step: int, task: Task, rows: Part) -> None:
    """Unless the program holds its own. The arrival also stands for the weights' scales."""
    stage = stage_of(pipe, step)
    if len(task.quantizer) == 0:
        gather(pipe.tokens[0].index(stage), task, rows, _column_of(task, step))
    async_copy.mbarrier_arrive(pipe.full.index(stage), increment_count=False)


@gluon.jit
def _start_dots(pipe: Pipeline, stage: int, task: Task, tokens: "Any", sums: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """Each side's sums, plus its dots with the tokens, which are the stage's columns from FIRST on."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    COUNT: gl.constexpr = tokens.shape[1]
    OPERAND: gl.constexpr = operand_layout(WIDTH, task.weights[0].DTYPE)
    DEPTH: gl.constexpr = _TILE if task.weights[0].IN_REGISTERS else min(COUNT, _GROUP)
    # All are read first, because the compiler will not move a read ahead of a dot.
    staged: gl.tuple = ()
    for column in gl.static_range(FIRST, FIRST + COUNT, DEPTH):
        for side in gl.static_range(len(sums)):
            if task.weights[side].IN_REGISTERS:
                staged = staged + (read_tile(pipe, stage, task, side, 0, column // _TILE, WIDTH),)
            else:
                staged = staged + (pipe.codes[side].index(stage).slice(column, DEPTH, dim=1),)

    for i in gl.static_range(COUNT // DEPTH):
        columns = tokens.slice(i * DEPTH, DEPTH, dim=1).permute((1, 0))
        started: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            weights = as_operand(staged[i * len(sums) + side], task.staging, task.weights[side], OPERAND)
            started = started + (warpgroup_mma(weights, columns, sums[side], is_async=True),)
        sums = started
    return sums


@gluon.jit
def _add_step(pipe: Pipeline, step: int, task: Task, sums: gl.tuple) -> gl.tuple:
    COUNT: gl.constexpr = min(task.BK, _TILES_IN_FLIGHT * _TILE // len(sums))
    stage = wait_until_full(pipe, step)
    fence_async_shared()
    tokens = pipe.tokens[0].index(stage).slice(0, sums[0].shape[1])
    for first in gl.static_range(0, task.BK, COUNT):
        sums = finished(_start_dots(pipe, stage, task, tokens.slice(first, COUNT, dim=1), sums, first))
    return sums


@gluon.jit
def _run_scales(pipe: Pipeline, step: int, task: Task, job: Job, part: Part, own: gl.tuple) -> gl.tuple:
    """For each of the step's runs, each side's."""
    WIDTH: gl.constexpr = part.pairs.shape[0]
    stage = stage_of(pipe, step)
    scales: gl.tuple = ()
    for first in gl.static_range(0, task.BK, task.RUN):
        k = within_k(task, _column_of(task, step) + first)
        if len(own) > 0 and task.quantizer[0].IN_GROUPS:
            of_tokens = _own_scale(own, (step % task.STEPS * task.BK + first) // _GROUP)
        else:
            of_tokens = token_factor(task.tokens.scaling.each_step, part, k)
        of_run: gl.tuple = ()
        for side in gl.static_range(len(task.weights)):
            of_run = of_run + (step_scales(pipe, stage, task, job, k, side, 0, first // _TILE, WIDTH) * of_tokens,)
        scales = scales + (of_run,)
    return scales


@gluon.jit
def _add_scaled_step(
    pipe: Pipeline, step: int, task: Task, sums: gl.tuple, job: Job, part: Part, own: gl.tuple
) -> gl.tuple:
    """Each run has a fresh dot and a scale. Unless it is staged, that is loaded first, to arrive in the wait."""
    ARE_STAGED: gl.constexpr = len(pipe.scales) > 0 and (
        len(task.weights[0].scaling.each_step) + len(task.weights[len(task.weights) - 1].scaling.each_step) > 0
    )
    if not ARE_STAGED:
        scales = _run_scales(pipe, step, task, job, part, own)
    stage = wait_until_full(pipe, step)
    if ARE_STAGED:
        scales = _run_scales(pipe, step, task, job, part, own)
    if len(own) == 0:
        fence_async_shared()
    # One wait takes up to 4% off a layer. A step of 16-bit operands would crowd the registers.
    WAITS_ONCE: gl.constexpr = task.weights[0].DTYPE.is_fp8()
    running: gl.tuple = ()
    for run in gl.static_range(len(scales)):
        if len(own) > 0:
            tokens = own[0].index(step % task.STEPS * len(scales) + run)
        else:
            tokens = pipe.tokens[0].index(stage).slice(0, sums[0].shape[1]).slice(run * task.RUN, task.RUN, dim=1)
        started = _start_dots(pipe, stage, task, tokens, [gl.zeros_like(each) for each in sums], run * task.RUN)
        running = running + (started if WAITS_ONCE else finished(started))
    dots = finished(running) if WAITS_ONCE else running
    for run in gl.static_range(len(scales)):
        added: gl.tuple = ()
        for side in gl.static_range(len(sums)):
            added = added + (sums[side] + dots[run * len(sums) + side] * scales[run][side],)
        sums = added
    return sums


@gluon.jit
def _run_job(pipe: Pipeline, task: Task, codes: gl.tuple, job: Job, rows: Part, WIDTH: gl.constexpr) -> None:
    STEPS: gl.constexpr = task.BLOCKS * task.STEPS
    STAGES: gl.constexpr = pipe.full.shape[0]
    SUMS: gl.constexpr = sums_layout(WIDTH, task.weights[0].DTYPE)
    part = inputs_of(task, job, gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS)))
    own = _quantize_token(task, job) if len(task.quantizer) > 0 else ()
    if len(own) > 0 and not task.quantizer[0].IN_GROUPS:
        of_tokens = _own_scale(own, 0)
    else:
        of_tokens = token_factor(task.tokens.scaling.at_end, part, 0)
    # So few rows need no detour through shared memory.
    outlet = Outlet(rows_as_stored(task, job, 0, WIDTH), of_tokens)
    for number in range(task.BLOCKS):
        block = _block_of(task, job, number)
        of_weights = end_factors(task, block, 0, WIDTH)
        sums = (gl.zeros([_TILE, WIDTH], gl.float32, SUMS),) * len(task.weights)
        for done in range(task.STEPS):
            step = number * task.STEPS + done
            before_step(task, job.expert, step, STEPS)
            if task.SCALES_STEPS:
                sums = _add_scaled_step(pipe, step, task, sums, block, part, own)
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
        store_sums(task, block, sums, outlet, of_weights, FIRST_ROW=0)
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
    STAGES: gl.constexpr,
    WEIGHTS_AHEAD: gl.constexpr,
    ROLE: gl.constexpr,
) -> None:
    """One that leads lets the next start once it has itself waited, as the combine does. One beside either need not."""
    SIDES: gl.constexpr = len(task.weights)
    FIRST_STEPS: gl.constexpr = min(STAGES, task.BLOCKS * task.STEPS)
    codes = (first_codes, second_codes)
    pipe = make_pipeline(task, first_codes, STAGES)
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
        STAGES=tile.stages,
        WEIGHTS_AHEAD=tokens.just_made and handover.role != "beside",
        ROLE=handover.role,
        num_warps=tile.warps,
    )
