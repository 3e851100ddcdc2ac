"""What every warpgroup of a launch is told, and how it finds a job's rows."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ..decoders import Strip
from ..epilogues import Epilogue
from ..operands import Part, Tokens, strip_of
from ..schedules import Job, Schedule
from .ring import SIDE


class Task(NamedTuple):
    schedule: Schedule
    tokens: Tokens
    weights: tuple  # of each side
    staging: Any  # from staging.py
    epilogue: Epilogue
    out: tuple  # of [pairs, N]; and of its scales, if the results are rounded to FP8
    N: int
    K: gl.constexpr
    BM: gl.constexpr
    WIDTHS: gl.constexpr
    BK: gl.constexpr
    MATRICES: gl.constexpr  # 2 if the epilogue joins the sides, 1 if each has outputs of its own
    READS_SORTED: gl.constexpr  # whether the tokens have a row for each sorted place, instead of for each pair
    WRITES_SORTED: gl.constexpr  # likewise the results
    RUN_JOB: gl.constexpr  # (ring, step, task, job, GROUP), from sixteen_bit.py or fp8.py


@gluon.jit
def first_output(task: Task, job: Job, WHICH_SIDE: gl.constexpr) -> int:
    return job.block * SIDE if task.MATRICES == 2 else (2 * job.block + WHICH_SIDE) * SIDE


@gluon.jit
def strip_of_side(task: Task, job: Job, WHICH_SIDE: gl.constexpr, within_side: gl.tensor) -> Strip:
    return strip_of(task.weights[WHICH_SIDE], job.expert, first_output(task, job, WHICH_SIDE), task.N, within_side)


@gluon.jit
def _rows(task: Task, job: Job, within_tile: gl.tensor, SORTED: gl.constexpr) -> Part:
    live = within_tile < job.size
    places = job.start + within_tile
    if SORTED:
        return Part(gl.where(live, places, 0), live)
    else:
        return Part(task.schedule.find_pairs(task.schedule.tables, places, live), live)


@gluon.jit
def inputs_of(task: Task, job: Job, within_tile: gl.tensor) -> Part:
    return _rows(task, job, within_tile, task.READS_SORTED)


@gluon.jit
def outputs_of(task: Task, job: Job, within_tile: gl.tensor) -> Part:
    return _rows(task, job, within_tile, task.WRITES_SORTED)
