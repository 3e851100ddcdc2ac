"""FP8's scales do not pass through the ring, so they are fetched into a cache ahead of their loads: up to 1% off."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ..operands import grid_pointers
from ..schedules import Job
from . import FP8_GROUP
from .ring import ONE_EACH, THREADS
from .task import Task, inputs_of, strip_of_side

INTO_L1 = gl.constexpr("prefetch.global.L1 [$1];")
INTO_L2 = gl.constexpr("prefetch.global.L2 [$1];")

_GROUP = gl.constexpr(FP8_GROUP)


@gluon.jit
def _prefetch(pointers: gl.tensor, INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_weight_scales(task: Task, job: Job, INSTRUCTION: gl.constexpr) -> None:
    """Each thread takes one block of the job's rows."""
    columns = gl.minimum(gl.arange(0, THREADS, ONE_EACH) * _GROUP, task.K - 1)
    for side in gl.static_range(len(task.weights)):
        if len(task.weights[side].scaling.each_step) > 0:
            row = strip_of_side(task, job, side, 0).rows
            _prefetch(grid_pointers(task.weights[side].scaling.each_step[0], job.expert, row, columns), INSTRUCTION)


@gluon.jit
def prefetch_token_scales(task: Task, job: Job) -> None:
    """Each thread takes one token's first scales."""
    if len(task.tokens.scaling.each_step) > 0:
        rows = inputs_of(task, job, gl.arange(0, THREADS, ONE_EACH)).pairs
        _prefetch(grid_pointers(task.tokens.scaling.each_step[0], 0, rows, 0), INTO_L1)
