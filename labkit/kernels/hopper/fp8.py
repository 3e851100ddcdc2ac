"""The warpgroups that multiply FP8: tokens @ weights.T, each with 64 tokens.

Every step's dot has a scale for each token. This way round a thread holds two tokens, so that costs one FMA for each
sum, and a token's 128 outputs are in four neighbouring lanes, which can round them to FP8 for the next GEMM.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..operands import grid_pointers
from ..primitives import settled
from ..quantizers import round_units_to_fp8
from ..schedules import Job
from .ring import SIDE, Ring, release, wait_until_full
from .storing import store_rows
from .task import Task, first_output, inputs_of, outputs_of, strip_of_side

_TOKENS = gl.constexpr(64)
_HALF = gl.constexpr(SIDE // 2)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 32]))


@gluon.jit
def _weight_scale(task: Task, job: Job, WHICH_SIDE: gl.constexpr, k: int) -> gl.tensor:
    row = strip_of_side(task, job, WHICH_SIDE, 0).rows
    return gl.load(grid_pointers(task.weights[WHICH_SIDE].scaling.each_step[0], job.expert, row, k))


@gluon.jit
def _token_scales(grids: gl.tuple, rows: gl.tensor, k: int) -> gl.tensor:
    """Not through the ring: copying 4 bytes for each token there made long products a third slower."""
    if len(grids) > 0:
        return gl.load(grid_pointers(grids[0], 0, rows, k))
    else:
        return gl.full_like(rows, 1, dtype=gl.float32)


@gluon.jit
def _start_dot(tokens: gl.tensor, ring: Ring, stage: int, spent: gl.tensor, QUARTER: gl.constexpr) -> "Any":
    """Afresh for each step, which also keeps long sums out of Hopper's FP8 accumulator. That is short of bits.

    It overwrites `spent`. If ptxas could tell that nothing reads that, it would take other registers, and spill.
    """
    weights = ring.codes[QUARTER // 2].index(stage).slice(QUARTER % 2 * _HALF, _HALF)
    never = gl.num_programs(1) > 1
    return warpgroup_mma(tokens, weights.permute((1, 0)), spent, use_acc=never, is_async=True)


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.join(left, right).permute(0, 2, 1).reshape(_TOKENS, SIDE), _SUMS, assert_trivial=True)


@gluon.jit
def _multiply(ring: Ring, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> gl.tuple:
    """Each side's sums. A step goes in quarters, so that one is scaled while the next is multiplied."""
    STEPS: gl.constexpr = task.K // task.BK
    zeros = gl.zeros([_TOKENS, _HALF], gl.float32, _SUMS)
    sums = (zeros, zeros, zeros, zeros)
    even = zeros  # the dots of quarters 0 and 2
    odd = zeros
    rows = inputs_of(task, job, GROUP * _TOKENS + gl.arange(0, _TOKENS, gl.SliceLayout(1, _SUMS))).pairs
    of_tokens = _token_scales(task.tokens.scaling.each_step, rows, 0)
    for done in range(STEPS):
        stage = wait_until_full(ring, step + done)
        tokens = ring.tokens[0].index(stage).slice(GROUP * _TOKENS, _TOKENS).load(gl.DotOperandLayout(0, _SUMS, 4))

        even_running = _start_dot(tokens, ring, stage, even, 0)
        odd_running = _start_dot(tokens, ring, stage, odd, 1)
        # Any sooner, and these would need registers beside the tokens' addresses, which then spill.
        first_scales = (of_tokens * _weight_scale(task, job, 0, done * task.BK))[:, None]
        second_scales = (of_tokens * _weight_scale(task, job, 1, done * task.BK))[:, None]
        of_tokens = _token_scales(task.tokens.scaling.each_step, rows, min(done + 1, STEPS - 1) * task.BK)
        even = warpgroup_mma_wait(1, deps=[even_running])
        sum_0 = settled(sums[0] + even * first_scales)

        even_running = _start_dot(tokens, ring, stage, even, 2)
        odd = warpgroup_mma_wait(1, deps=[odd_running])
        sum_1 = settled(sums[1] + odd * first_scales)

        odd_running = _start_dot(tokens, ring, stage, odd, 3)
        even = warpgroup_mma_wait(1, deps=[even_running])
        sum_2 = settled(sums[2] + even * second_scales)

        odd = warpgroup_mma_wait(0, deps=[odd_running])
        release(ring, step + done)
        sums = (sum_0, sum_1, sum_2, sums[3] + odd * second_scales)

    at_end = _token_scales(task.tokens.scaling.at_end, rows, 0)[:, None]
    return _side_by_side(sums[0], sums[1]) * at_end, _side_by_side(sums[2], sums[3]) * at_end


@gluon.jit
def _round(task: Task, job: Job, results: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """Store each token's scale, and return its codes."""
    codes, scales = round_units_to_fp8(results)
    part = outputs_of(task, job, GROUP * _TOKENS + gl.arange(0, _TOKENS, gl.SliceLayout(1, results.type.layout)))
    gl.store(task.out[1] + part.pairs * (task.N // SIDE) + job.block, scales, part.live)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def run_job(ring: Ring, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> None:
    if job.size <= GROUP * _TOKENS:
        for done in range(task.K // task.BK):
            wait_until_full(ring, step + done)
            release(ring, step + done)
    else:
        sums = _multiply(ring, step, task, job, GROUP)
        for side in gl.static_range(2 // task.MATRICES):
            results = task.epilogue.apply(sums if task.MATRICES == 2 else (sums[side],), task.epilogue.limit)
            if len(task.out) == 2:
                results = _round(task, job, results, GROUP)
            store_rows(task, job, results, GROUP * _TOKENS, first_output(task, job, side), AXIS=1)
