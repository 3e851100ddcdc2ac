"""The GEMM for wide tiles of tokens, where tensor cores set the pace. The kernel only deals out the roles.

One program stays on each multiprocessor and takes job after job. One of its warpgroups only fetches (`fetching.py`),
and two others multiply what arrives (`sixteen_bit.py`, `fp8.py`). So the next job's operands are on their way while
this one's results are stored. There are two sides, each of 128 rows.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from ...formats import packing
from ...formats.elements import E4M3
from ..epilogues import Epilogue
from ..launching import card_of, launch
from ..operands import Tokens, Weights
from ..schedules import Job, Overlap, Plan
from ..tiles import Cut
from ..triton_compat import gluon_kernel
from . import fp8, sixteen_bit
from .boxes import code_boxes, is_packed, row_boxes
from .fetching import fetch
from .overlap import after_last_job, before_first_job
from .ring import MULTIPLIERS, SIDE, Ring, await_job, make_ring, with_handover
from .storing import BYTES_AT_ONCE
from .task import Task, describe_task

_BARRIER_BYTES = 1024  # and other small change
_REGISTERS = 168  # of each thread at the start. Then the fetcher gives most of its own to the multipliers.


@gluon.jit
def _multiply(ring: Ring, task: Task, RUN_JOB: gl.constexpr, GROUP: gl.constexpr) -> None:
    step = gl.to_tensor(0)
    expert, block, start, size = await_job(ring, step)
    while size > 0:
        RUN_JOB(ring, step, task, Job(expert, block, start, size), GROUP)
        step += task.K // task.BK
        expert, block, start, size = await_job(ring, step)


@gluon.jit
def _deal_roles(
    ring: Ring,
    task: Task,
    codes: gl.tuple,
    token_boxes: "Any",
    pairs: int,
    jobs: int,
    RUN_JOB: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    before_first_job(task)
    (late_steps,) = gl.warp_specialize(
        [
            (fetch, (ring, task, codes, token_boxes, pairs, jobs)),
            (_multiply, (ring, task, RUN_JOB, gl.constexpr(0))),
            (_multiply, (ring, task, RUN_JOB, gl.constexpr(1))),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[REGISTERS, REGISTERS],
    )
    after_last_job(task, ring, late_steps)


@gluon_kernel(do_not_specialize=["pairs", "jobs"])
def pipelined_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    token_boxes: "Any",
    pairs: int,
    jobs: int,
    SCALE_WORDS: gl.constexpr,
    STAGES: gl.constexpr,
    RUN_JOB: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    WIDEST: gl.constexpr = task.WIDTHS[len(task.WIDTHS) - 1]
    ring = make_ring(first_codes, 2, SCALE_WORDS, task.weights[0].DTYPE, task.BM, WIDEST, task.BK, STAGES)
    _deal_roles(with_handover(ring), task, (first_codes, second_codes), token_boxes, pairs, jobs, RUN_JOB, REGISTERS)


def _multiplier_registers(*, in_fp8: bool, gathers: bool) -> int:
    """A fetcher that gathers needs more to keep up. FP8's multipliers have none to spare."""
    return 224 if gathers and not in_fp8 else 232


def run_pipelined(
    plan: Plan,
    cut: Cut,
    depth: int,
    tokens: Tokens,
    matrices: Sequence[tuple[Tensor, Weights]],
    epilogue: Epilogue,
    out: tuple[Tensor, ...],
    overlap: Overlap,
    *,
    reads_sorted: bool,
    writes_sorted: bool,
    steps_in_pairs: bool,
    evicts_weights: bool,
) -> None:
    """`out` has the results, [pairs, N], and after them their scales if they are to be rounded to FP8."""
    codes, weights = zip(*matrices, strict=True)
    card = card_of(out[0].device)
    in_fp8 = tokens.data.dtype == E4M3
    boxes = [code_boxes(each, SIDE.value, depth) for each in codes]
    scale_words = SIDE.value * depth // packing.TILE if is_packed(codes[0]) else 0

    box_bytes = prod(boxes[0].block_shape) * codes[0].itemsize
    stage_bytes = 2 * (box_bytes + 4 * scale_words) + cut.widths[-1] * depth * tokens.data.itemsize
    room = card.shared_memory - MULTIPLIERS.value * BYTES_AT_ONCE.value - _BARRIER_BYTES
    outputs = out[0].shape[1]
    jobs = plan.slots * triton.cdiv(outputs, 2 * SIDE.value // len(matrices))
    sides = (weights[0], weights[-1])
    task = describe_task(
        plan,
        cut,
        depth,
        tokens,
        sides,
        len(matrices),
        SIDE.value,
        epilogue,
        out,
        overlap,
        reads_sorted=reads_sorted,
        writes_sorted=writes_sorted,
        steps_in_pairs=steps_in_pairs,
        evicts_weights=evicts_weights,
    )
    launch(
        pipelined_gemm,
        (min(jobs, card.processors),),
        out[0].device,
        task=task,
        first_codes=boxes[0],
        second_codes=boxes[-1],
        token_boxes=row_boxes(task.tokens.data[None], cut.stride, depth) if reads_sorted else (),
        pairs=plan.pairs,
        jobs=jobs,
        SCALE_WORDS=scale_words,
        STAGES=room // stage_bytes,
        RUN_JOB=fp8.run_job if in_fp8 else sixteen_bit.run_job,
        REGISTERS=_multiplier_registers(in_fp8=in_fp8, gathers=not reads_sorted),
        num_warps=4,
        maxnreg=_REGISTERS,
    )
