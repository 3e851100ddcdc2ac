"""The prefill GEMM, for wide tiles of tokens, where tensor cores set the pace.

It is persistent: one program stays on each SM and takes job after job. One of its warpgroups is the producer, which
only fetches, and two consumers multiply what arrives. So the next job's operands are on their way while this one's
results are stored. There are two sides, each of 128 rows.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from ...formats import packing
from ..act_quant import quantize_units_to_fp8
from ..activations import Epilogue, activate
from ..config import PREFILL_SIDE, Kind, MoEConfig, Tile
from ..launch import card_of, launch
from ..operands import Gemm, Input
from ..permute import Job, Plan, find_job
from ..ptx import leading_power_of_two, settled
from ..scaling import grid_pointers
from ..triton_compat import cp_async, gluon_kernel, tma_load
from .dequant import as_operand
from .overlap import after_last_job, before_first_job, before_job
from .pipeline import (
    INTO_L1,
    ONE_EACH,
    SIDE,
    Handover,
    Pipeline,
    Task,
    announce_end,
    announce_job,
    await_job,
    describe_task,
    fetch_side,
    finished,
    first_output,
    gather,
    inputs_of,
    make_pipeline,
    operand_layout,
    outputs_of,
    prefetch_weight_scales,
    read_tile,
    release,
    row_descriptor,
    rows_for,
    stage_of,
    step_scales,
    strip_of_side,
    sums_layout,
    wait_for_next,
    wait_until_empty,
    wait_until_full,
    with_handover,
    within_k,
)
from .store import beside, end_factors, find_outlet, rows_as_stored, store_rows, store_sums

_TILE = gl.constexpr(packing.TILE)
_TOKENS = gl.constexpr(64)
_HALF = gl.constexpr(SIDE // 2)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))
_REGISTERS = 168  # of each thread at the start. Then the producer gives most of its own to the consumers.


@gluon.jit
def _keep_order() -> None:
    """ptxas moves nothing across a profiler's event."""
    gl.inline_asm_elementwise("pmevent 0;", "=r", [], gl.int32, is_pure=False, pack=1)


# The producer. It picks the jobs, and never waits for a copy to land.


@gluon.jit
def _fetch_tokens(pipe: Pipeline, stage: int, task: Task, boxes: "Any", job: Job, parts: gl.tuple, k: int) -> None:
    full = pipe.full.index(stage)
    if task.READS_SORTED:
        tma_load(boxes, [job.start, k], full, pipe.tokens[0].index(stage))
    else:
        gather(pipe.tokens[0].index(stage), task, parts[0], k)
    if len(parts) == 2:  # noqa: SIM102 (the first is settled when compiling, and the second is not)
        if job.size > task.BM:
            gather(pipe.tokens[1].index(stage), task, parts[1], k)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _fetch_job(pipe: Pipeline, step: int, task: Task, codes: gl.tuple, token_descriptor: "Any", job: Job) -> None:
    TOKEN_BYTES: gl.constexpr = token_descriptor.block_type.nbytes if task.READS_SORTED else 0
    first_part = rows_for(pipe.tokens[0], task, job, 0)
    parts = (first_part, rows_for(pipe.tokens[1], task, job, task.BM)) if len(pipe.tokens) == 2 else (first_part,)
    if task.weights[0].IN_REGISTERS:  # FP8's own loop loads them a run ahead
        prefetch_weight_scales(pipe, task, job, INTO_L1)
    if len(pipe.token_scales) > 0:
        rows = inputs_of(task, job, gl.arange(0, task.BM, ONE_EACH)).pairs

    for done in range(task.STEPS):
        stage = wait_until_empty(pipe, step + done)
        mbarrier.expect(pipe.full.index(stage), 2 * codes[0].block_type.nbytes + TOKEN_BYTES)
        for side in gl.static_range(2):
            fetch_side(pipe, stage, task, codes[side], job, done * task.BK, side)
        if len(pipe.token_scales) > 0:
            scales = grid_pointers(task.tokens.scaling.each_step[0], 0, rows, done * task.BK)
            cp_async(pipe.token_scales[0].index(stage), scales)
        _fetch_tokens(pipe, stage, task, token_descriptor, job, parts, done * task.BK)


@gluon.jit
def _produce(pipe: Pipeline, task: Task, codes: gl.tuple, token_descriptor: "Any", pairs: int, jobs: int) -> gl.tuple:
    """Returns the count that `before_job` keeps."""
    blocks = gl.cdiv(task.N, 2 * task.SIDE // task.MATRICES)
    step = gl.to_tensor(0)
    late_steps = gl.to_tensor(0)
    number = gl.program_id(0)
    while number < jobs:
        job = find_job(task.schedule, pairs, number, blocks, task.BM, task.WIDTHS[len(task.WIDTHS) - 1])
        if job.size > 0:
            announce_job(pipe, step, job)
            late_steps = before_job(task, pipe, job.expert, late_steps)
            _fetch_job(pipe, step, task, codes, token_descriptor, job)
            step += task.STEPS
        number = task.schedule.next_job(task.schedule.tables, number, task.QUEUE)
    announce_end(pipe, step)
    gdc_wait()  # or this kernel could end before the one that it overlaps
    return (late_steps,)


# The warpgroups that multiply 16-bit or dequantized weights: weights @ tokens.T, each with 64 rows of both sides.


@gluon.jit
def _token_parts(pipe: Pipeline, stage: int, WIDTH: gl.constexpr) -> gl.tuple:
    """Triton's sizes are powers of two, so a width such as 160 is two parts."""
    FIRST: gl.constexpr = leading_power_of_two(WIDTH)
    tokens = pipe.tokens[0].index(stage)
    if FIRST == WIDTH:
        return (tokens.slice(0, FIRST),)
    elif FIRST < tokens.shape[0]:
        return tokens.slice(0, FIRST), tokens.slice(FIRST, WIDTH - FIRST)
    else:
        return tokens, pipe.tokens[1].index(stage).slice(0, WIDTH - FIRST)


@gluon.jit
def _staged_tiles(pipe: Pipeline, stage: int, task: Task, GROUP: gl.constexpr) -> gl.tuple:
    """Each tile of both sides. All are read at once, because the compiler will not move a read ahead of a dot."""
    staged: gl.tuple = ()
    for tile in gl.static_range(task.BK // _TILE):
        first = read_tile(pipe, stage, task, 0, GROUP, tile, task.BM)
        second = read_tile(pipe, stage, task, 1, GROUP, tile, task.BM)
        staged = staged + ((first, second),)
    return staged


@gluon.jit
def _start_dots(
    task: Task, WHICH_SIDE: gl.constexpr, staged: "Any", parts: gl.tuple, sums: gl.tuple, adds: gl.tensor = True
) -> gl.tuple:
    tile = as_operand(staged, task.staging, task.weights[WHICH_SIDE], operand_layout(task.BM, parts[0].dtype))
    started: gl.tuple = ()
    for i in gl.static_range(len(parts)):
        if task.weights[0].IN_REGISTERS:
            tile = gl.convert_layout(tile, operand_layout(parts[i].shape[0], tile.dtype), assert_trivial=True)
        started = started + (warpgroup_mma(tile, parts[i].permute((1, 0)), sums[i], use_acc=adds, is_async=True),)
    return started


@gluon.jit
def _zeros(tokens: "Any") -> gl.tensor:
    return gl.full([_TILE, tokens.shape[0]], 0, gl.float32, sums_layout(tokens.shape[0], tokens.dtype))


@gluon.jit
def _multiply_16_bit(pipe: Pipeline, step: int, task: Task, WIDTH: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """For each side, each part's sums. A tile is dequantized while the one before it is multiplied.

    A step waits for all its dots, or ptxas would wait after each one. The other warpgroup fills that gap.
    """
    first = [_zeros(part) for part in _token_parts(pipe, 0, WIDTH)]
    second = first
    for done in range(task.STEPS):
        stage = wait_until_full(pipe, step + done)
        staged = _staged_tiles(pipe, stage, task, GROUP)
        if task.weights[0].IN_REGISTERS or not task.READS_SORTED:
            fence_async_shared()
        first_running = first
        second_running = second
        for tile in gl.static_range(task.BK // _TILE):
            parts = [part.slice(tile * _TILE, _TILE, dim=1) for part in _token_parts(pipe, stage, WIDTH)]
            first_running = _start_dots(task, 0, staged[tile][0], parts, first_running)
            second_running = _start_dots(task, 1, staged[tile][1], parts, second_running)
        first = finished(first_running)
        second = finished(second_running)
        release(pipe, step + done)
    return first, second


@gluon.jit
def _fresh_dots(
    pipe: Pipeline,
    stage: int,
    task: Task,
    spent: gl.tuple,
    WHICH_SIDE: gl.constexpr,
    GROUP: gl.constexpr,
    FIRST_TILE: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    """Each part's, for one side's run of columns. They overwrite `spent`, as in `_multiply_fp8`.

    Beside the sums and the dots, there are registers for 128 columns of FP8 weights, or for 64 of 16-bit ones.
    """
    TILES: gl.constexpr = task.RUN // _TILE
    never = gl.num_programs(1) > 1
    staged: gl.tuple = ()
    for i in gl.static_range(TILES):
        staged = staged + (read_tile(pipe, stage, task, WHICH_SIDE, GROUP, FIRST_TILE + i, task.BM),)
    dots = spent
    for i in gl.static_range(TILES):
        parts = [part.slice((FIRST_TILE + i) * _TILE, _TILE, dim=1) for part in _token_parts(pipe, stage, WIDTH)]
        dots = _start_dots(task, WHICH_SIDE, staged[i], parts, dots, never if i == 0 else True)
        if i == TILES - 1 or not parts[0].dtype.is_fp8():
            dots = finished(dots)
    return dots


@gluon.jit
def _scaled(pipe: Pipeline, stage: int, sums: gl.tuple, dots: gl.tuple, scales: gl.tensor) -> gl.tuple:
    """Each part's sums, plus its dots times the weights' scales and the tokens'."""
    added: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        factors = beside(scales, sums[i])
        if len(pipe.token_scales) > 0:
            staged = pipe.token_scales[0].index(stage).slice(i * sums[0].shape[1], sums[i].shape[1])
            factors = factors * staged.load(gl.SliceLayout(0, sums[i].type.layout))[None, :]
        added = added + (settled(sums[i] + dots[i] * factors),)
    if len(pipe.token_scales) > 0:
        _keep_order()  # or the next dequantization starts here and takes the scales' registers: 6% of a layer
    return added


@gluon.jit
def _multiply_scaled(
    pipe: Pipeline, step: int, task: Task, job: Job, WIDTH: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """Likewise, where each side's run has fresh dots and a scale. One warpgroup multiplies while the other scales."""
    dots = [_zeros(part) for part in _token_parts(pipe, 0, WIDTH)]
    sums = (dots, dots)
    for done in range(task.STEPS):
        stage = wait_until_full(pipe, step + done)
        if not task.READS_SORTED:
            fence_async_shared()
        for first in gl.static_range(0, task.BK, task.RUN):
            k = within_k(task, done * task.BK + first)
            added: gl.tuple = ()
            for side in gl.static_range(2):
                scales = step_scales(pipe, stage, task, job, k, side, GROUP, first // _TILE, dots[0].shape[1])
                dots = _fresh_dots(pipe, stage, task, dots, side, GROUP, first // _TILE, WIDTH)
                if side == 1 and first + task.RUN == task.BK and len(pipe.token_scales) == 0:
                    fence_async_shared()
                    release(pipe, step + done)
                added = added + (_scaled(pipe, stage, sums[side], dots, scales),)
            sums = added
        if len(pipe.token_scales) > 0:
            fence_async_shared()
            release(pipe, step + done)
    return sums


@gluon.jit
def _outlets(task: Task, job: Job, WIDTH: gl.constexpr) -> gl.tuple:
    FIRST: gl.constexpr = leading_power_of_two(WIDTH)
    first = find_outlet(task, job, 0, FIRST)
    return (first,) if FIRST == WIDTH else (first, find_outlet(task, job, FIRST, WIDTH - FIRST))


@gluon.jit
def _run_job(pipe: Pipeline, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> None:
    """Each width stores its own sums. With one store after the branches, a layer with biases went wrong on the GPU."""
    for i in gl.static_range(len(task.WIDTHS)):
        if job.size <= task.WIDTHS[i] and job.size > (task.WIDTHS[i - 1] if i > 0 else 0):
            outlets = _outlets(task, job, task.WIDTHS[i])
            of_weights = end_factors(task, job, GROUP * _TILE, task.BM)
            if task.SCALES_STEPS:
                first, second = _multiply_scaled(pipe, step, task, job, task.WIDTHS[i], GROUP)
            else:
                first, second = _multiply_16_bit(pipe, step, task, task.WIDTHS[i], GROUP)
            for part in gl.static_range(len(first)):
                store_sums(task, job, (first[part], second[part]), outlets[part], of_weights, GROUP * _TILE)


# The warpgroups that multiply FP8: tokens @ weights.T, each with 64 tokens.
#
# Every run's dot has a scale for each token. This way round a thread holds two tokens, so that costs one FMA for each
# sum, and a token's 128 outputs are in four neighbouring lanes, which can quantize them to FP8 for the next GEMM.


@gluon.jit
def _finish_side(sums: gl.tensor, factors: gl.tensor, task: Task, job: Job, WHICH_SIDE: gl.constexpr) -> gl.tensor:
    """Times the tokens' `factors`, and with the scale and the bias of each row of weights, where it has them."""
    scales = task.weights[WHICH_SIDE].scaling.at_end
    biases = task.weights[WHICH_SIDE].biases
    rows = strip_of_side(task, job, WHICH_SIDE, gl.arange(0, SIDE, gl.SliceLayout(0, _SUMS))).rows
    for i in gl.static_range(len(scales)):
        factors = factors * gl.load(grid_pointers(scales[i], job.expert, rows, 0))[None, :]
    sums *= factors
    for i in gl.static_range(len(biases)):
        sums += gl.load(grid_pointers(biases[i], job.expert, rows - task.weights[WHICH_SIDE].first_row, 0)).to(
            gl.float32
        )[None, :]
    return sums


@gluon.jit
def _token_scales(grids: gl.tuple, rows: gl.tensor, k: int) -> gl.tensor:
    """Not through the stages: copying 4 bytes for each token there made this loop a third slower."""
    if len(grids) > 0:
        return gl.load(grid_pointers(grids[0], 0, rows, k))
    else:
        return gl.full_like(rows, 1, dtype=gl.float32)


@gluon.jit
def _run_scales(pipe: Pipeline, task: Task, job: Job, rows: gl.tensor, run: int) -> gl.tuple:
    """The tokens' scales, and the weights' for each half of each side. Past K any will do: the tokens are zeros."""
    k = min(run, (task.K - 1) // task.RUN) * task.RUN
    of_weights: gl.tuple = ()
    for side in gl.static_range(2):
        for half in gl.static_range(2):
            of_weights = of_weights + (gl.to_tensor(step_scales(pipe, 0, task, job, k, side, half, 0, _TOKENS)),)
    return _token_scales(task.tokens.scaling.each_step, rows, k), of_weights


@gluon.jit
def _factors(of_tokens: gl.tensor, of_weights: gl.tuple) -> gl.tuple:
    """For each side's dots."""
    in_first_half = gl.arange(0, SIDE, gl.SliceLayout(0, _SUMS))[None, :] < _HALF
    halves = [(of_tokens * each)[:, None] for each in of_weights]
    return gl.where(in_first_half, halves[0], halves[1]), gl.where(in_first_half, halves[2], halves[3])


@gluon.jit
def _multiply_fp8(pipe: Pipeline, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> gl.tuple:
    """Each side's sums. One warpgroup scales a side's dots while the other multiplies.

    That leaves it little time between two dots. So the next run's scales are loaded, and the next stage is awaited,
    while dots run: up to 6% off a layer.

    Each run has fresh dots, which also keeps long sums out of Hopper's FP8 accumulator. That is short of bits. They
    overwrite the last ones: if ptxas could tell that nothing reads those, it would take other registers, and spill.
    """
    never = gl.num_programs(1) > 1
    dots = gl.zeros([_TOKENS, SIDE], gl.float32, _SUMS)
    sums = (dots, dots)
    rows = inputs_of(task, job, GROUP * _TOKENS + gl.arange(0, _TOKENS, gl.SliceLayout(1, _SUMS))).pairs
    of_tokens, of_weights = _run_scales(pipe, task, job, rows, 0)
    for done in range(task.STEPS):
        stage = stage_of(pipe, step + done)
        if not task.READS_SORTED:
            fence_async_shared()
        for first in gl.static_range(0, task.BK, task.RUN):
            run = done * (task.BK // task.RUN) + first // task.RUN
            tokens = pipe.tokens[0].index(stage).slice(GROUP * _TOKENS, _TOKENS).slice(first, task.RUN, dim=1)
            added: gl.tuple = ()
            for side in gl.static_range(2):
                weights = pipe.codes[side].index(stage).slice(first, task.RUN, dim=1).permute((1, 0))
                running = warpgroup_mma(tokens, weights, dots, use_acc=never, is_async=True)
                if side == 0:
                    factors = _factors(of_tokens, of_weights)
                    of_tokens, of_weights = _run_scales(pipe, task, job, rows, run + 1)
                    _keep_order()  # or ptxas puts those loads off: 1%
                elif first + task.RUN == task.BK:
                    wait_for_next(pipe, task, step, done)
                dots = warpgroup_mma_wait(0, deps=[running])
                if side == 1 and first + task.RUN == task.BK:
                    release(pipe, step + done)
                added = added + (settled(sums[side] + dots * factors[side]),)
            sums = added

    at_end = _token_scales(task.tokens.scaling.at_end, rows, 0)[:, None]
    return _finish_side(sums[0], at_end, task, job, 0), _finish_side(sums[1], at_end, task, job, 1)


@gluon.jit
def _quantize_results(
    task: Task, job: Job, results: gl.tensor, GROUP: gl.constexpr, WHICH_SIDE: gl.constexpr
) -> gl.tensor:
    """Store each token's scale, and return its codes."""
    codes, scales = quantize_units_to_fp8(results, task.epilogue.POWER_OF_TWO)
    part = outputs_of(task, job, GROUP * _TOKENS + gl.arange(0, _TOKENS, gl.SliceLayout(1, results.type.layout)))
    first = first_output(task, job, WHICH_SIDE)  # with one matrix, the last side may lie past the end
    gl.store(task.out[1] + part.pairs * (task.N // SIDE) + first // SIDE, scales, part.live & (first < task.N))
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def _run_fp8_job(pipe: Pipeline, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> None:
    if job.size <= GROUP * _TOKENS:
        for done in range(task.STEPS):
            wait_until_full(pipe, step + done)
            release(pipe, step + done)
    else:
        sums = _multiply_fp8(pipe, step, task, job, GROUP)
        rows = rows_as_stored(task, job, GROUP * _TOKENS, _TOKENS)  # loaded before the loop, they would spill
        for side in gl.static_range(2 // task.MATRICES):
            results = activate(sums if task.MATRICES == 2 else (sums[side],), task.epilogue)
            if len(task.out) == 2:
                results = _quantize_results(task, job, results, GROUP, side)
            store_rows(task, rows, results, first_output(task, job, side), AXIS=1)


# The kernel, which only deals out the roles


@gluon.jit
def _consume(pipe: Pipeline, task: Task, RUN_JOB: gl.constexpr, GROUP: gl.constexpr) -> None:
    step = gl.to_tensor(0)
    expert, block, start, size = await_job(pipe, step)
    while size > 0:
        RUN_JOB(pipe, step, task, Job(expert, block, start, size), GROUP)
        step += task.STEPS
        expert, block, start, size = await_job(pipe, step)


@gluon.jit
def _deal_roles(
    pipe: Pipeline,
    task: Task,
    codes: gl.tuple,
    token_descriptor: "Any",
    pairs: int,
    jobs: int,
    RUN_JOB: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    before_first_job(task)
    (late_steps,) = gl.warp_specialize(
        [
            (_produce, (pipe, task, codes, token_descriptor, pairs, jobs)),
            (_consume, (pipe, task, RUN_JOB, gl.constexpr(0))),
            (_consume, (pipe, task, RUN_JOB, gl.constexpr(1))),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[REGISTERS, REGISTERS],
    )
    after_last_job(task, pipe, late_steps)


@gluon_kernel(do_not_specialize=["pairs", "jobs"])
def prefill_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    token_descriptor: "Any",
    pairs: int,
    jobs: int,
    STAGES: gl.constexpr,
    RUN_JOB: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    pipe = make_pipeline(task, first_codes, STAGES)
    pipe = with_handover(pipe, task.weights[0].IN_REGISTERS and len(task.tokens.scaling.each_step) > 0)
    _deal_roles(pipe, task, (first_codes, second_codes), token_descriptor, pairs, jobs, RUN_JOB, REGISTERS)


def run_prefill(
    gemm: Gemm,
    tokens: Input,
    plan: Plan,
    config: MoEConfig,
    tile: Tile,
    epilogue: Epilogue,
    out: Sequence[Tensor],
    handover: Handover,
) -> None:
    task, codes = describe_task(gemm, tokens, plan, config, tile, epilogue, out, handover, PREFILL_SIDE)
    in_fp8 = gemm.shape.kind == Kind.FP8
    jobs = plan.slots * triton.cdiv(gemm.shape.n, tile.block_n)
    launch(
        prefill_gemm,
        (min(jobs, card_of(out[0].device).sms),),
        out[0].device,
        task=task,
        first_codes=codes[0],
        second_codes=codes[-1],
        token_descriptor=row_descriptor(task.tokens.data[None], config.block_m, tile.block_k)
        if tokens.is_sorted
        else (),
        pairs=plan.pairs,
        jobs=jobs,
        STAGES=tile.stages,
        RUN_JOB=_run_fp8_job if in_fp8 else _run_job,
        # A producer that gathers needs more registers to keep up. Consumers that scale each run have none to spare.
        REGISTERS=232 if tokens.is_sorted or gemm.shape.kind.scales_steps else 224,
        num_warps=tile.warps,
        maxnreg=_REGISTERS,
    )
