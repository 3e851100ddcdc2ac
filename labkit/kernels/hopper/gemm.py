"""The kernel, which only deals out the roles, and its launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...formats import fragments
from ...formats.elements import E4M3
from ..epilogues import Epilogue
from ..launching import card_of, launch
from ..operands import Tokens, Weights
from ..primitives import follow_previous_kernel
from ..schedules import Job, Plan
from ..tiles import Cut
from . import fp8, sixteen_bit
from .fetching import fetch
from .ring import MULTIPLIERS, SIDE, SWIZZLE_BYTES, Ring, await_job, make_ring
from .staging import STAGINGS
from .storing import BYTES_AT_ONCE
from .task import Task

_LINE_WORDS = 64  # the copy engine sees packed codes as lines of this many words
_COPY_BYTES = 16  # the unit in which tokens are fetched
_BARRIER_BYTES = 1024  # and other small change
_REGISTERS = 168  # of each thread at the start. Then the fetcher gives most of its own to the multipliers.


class _Multiplier(NamedTuple):
    run_job: Any
    boxes: int  # in which a side's codes are fetched
    registers: int


_SIXTEEN_BIT = _Multiplier(sixteen_bit.run_job, boxes=MULTIPLIERS.value, registers=232)
_FP8 = _Multiplier(fp8.run_job, boxes=1, registers=232)


@gluon.jit
def _multiply(ring: Ring, task: Task, GROUP: gl.constexpr) -> None:
    step = gl.to_tensor(0)
    expert, block, start, size = await_job(ring, step)
    while size > 0:
        task.RUN_JOB(ring, step, task, Job(expert, block, start, size), GROUP)
        step += task.K // task.BK
        expert, block, start, size = await_job(ring, step)


@gluon.jit
def _deal_roles(
    ring: Ring, task: Task, codes: gl.tuple, token_boxes: "Any", pairs: int, jobs: int, REGISTERS: gl.constexpr
) -> None:
    follow_previous_kernel()
    gl.warp_specialize(
        [
            (fetch, (ring, task, codes, token_boxes, pairs, jobs)),
            (_multiply, (ring, task, gl.constexpr(0))),
            (_multiply, (ring, task, gl.constexpr(1))),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[REGISTERS, REGISTERS],
    )


@gluon.jit(do_not_specialize=["pairs", "jobs"])
def pipelined_gemm(
    task: Task,
    first_codes: "Any",  # apart from `task`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    token_boxes: "Any",
    pairs: int,
    jobs: int,
    BOXES: gl.constexpr,
    SCALE_WORDS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    WIDEST: gl.constexpr = task.WIDTHS[len(task.WIDTHS) - 1]
    ring = make_ring(first_codes, BOXES, SCALE_WORDS, task.weights[0].DTYPE, task.BM, WIDEST, task.BK, STAGES)
    _deal_roles(ring, task, (first_codes, second_codes), token_boxes, pairs, jobs, REGISTERS)


def run_pipelined(
    plan: Plan,
    cut: Cut,
    depth: int,
    tokens: Tokens,
    matrices: Sequence[tuple[Tensor, Weights]],
    epilogue: Epilogue,
    out: tuple[Tensor, ...],
    *,
    reads_sorted: bool,
    writes_sorted: bool,
) -> None:
    """`out` has the results, [pairs, N], and after them their scales if they are to be rounded to FP8."""
    codes, weights = zip(*matrices, strict=True)
    card = card_of(out[0].device)
    multiplier = _FP8 if tokens.data.dtype == E4M3 else _SIXTEEN_BIT
    if tokens.data.data_ptr() % _COPY_BYTES:
        tokens = tokens._replace(data=tokens.data.clone())
    is_packed = codes[0].dtype == torch.int32
    box_rows = SIDE.value // multiplier.boxes
    boxes = [_packed_boxes(each, depth) if is_packed else _row_boxes(each, box_rows, depth) for each in codes]
    scale_words = SIDE.value * depth // fragments.TILE if is_packed else 0

    box_bytes = boxes[0].block_shape[0] * boxes[0].block_shape[1] * codes[0].itemsize
    stage_bytes = 2 * (multiplier.boxes * box_bytes + 4 * scale_words) + cut.widths[-1] * depth * tokens.data.itemsize
    room = card.shared_memory - MULTIPLIERS.value * BYTES_AT_ONCE.value - _BARRIER_BYTES
    outputs = out[0].shape[1]
    jobs = plan.slots * triton.cdiv(outputs, 2 * SIDE.value // len(matrices))
    task = Task(
        schedule=plan.schedule,
        tokens=tokens,
        weights=(weights[0], weights[-1]),
        staging=STAGINGS[weights[0].decode],
        epilogue=epilogue,
        out=out,
        N=outputs,
        K=gl.constexpr(tokens.data.shape[1]),
        BM=gl.constexpr(cut.stride),
        WIDTHS=gl.constexpr(cut.widths),
        BK=gl.constexpr(depth),
        MATRICES=gl.constexpr(len(matrices)),
        READS_SORTED=gl.constexpr(reads_sorted),
        WRITES_SORTED=gl.constexpr(writes_sorted),
        RUN_JOB=multiplier.run_job,
    )
    launch(
        pipelined_gemm,
        (min(jobs, card.processors),),
        out[0].device,
        task=task,
        first_codes=boxes[0],
        second_codes=boxes[-1],
        token_boxes=_row_boxes(tokens.data[None], cut.stride, depth) if reads_sorted else (),
        pairs=plan.pairs,
        jobs=jobs,
        BOXES=multiplier.boxes,
        SCALE_WORDS=scale_words,
        STAGES=room // stage_bytes,
        REGISTERS=multiplier.registers,
        num_warps=4,
        maxnreg=_REGISTERS,
    )


def _packed_boxes(words: Tensor, depth: int) -> TensorDescriptor:
    lines = words[0, 0, 0].numel() // _LINE_WORDS * (depth // fragments.TILE)
    unswizzled = gl.NVMMASharedLayout(0, 32)
    return TensorDescriptor.from_tensor(words.view(-1, _LINE_WORDS), [lines, _LINE_WORDS], unswizzled)


def _row_boxes(stack: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Sees a stack of matrices, which may have gaps between them, as one."""
    matrices, matrix_rows, columns = stack.shape
    shape = [(matrices - 1) * stack.stride(0) // columns + matrix_rows, columns]
    swizzled = gl.NVMMASharedLayout(SWIZZLE_BYTES.value, 8 * stack.itemsize)
    return TensorDescriptor(stack, shape, [columns, 1], [rows, depth], swizzled)
