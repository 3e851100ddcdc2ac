"""What every warpgroup of a launch is told, and how it finds a job's rows."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from ..decoders import Strip
from ..epilogues import Epilogue
from ..operands import Part, Tokens, Weights, strip_of
from ..schedules import Job, Overlap, Plan, Schedule
from ..tiles import Cut
from .staging import STAGINGS

_COPY_BYTES = 16  # the unit in which tokens are fetched


class Task(NamedTuple):
    schedule: Schedule
    tokens: Tokens
    weights: tuple  # of each side
    staging: Any  # from staging.py
    epilogue: Epilogue
    out: tuple  # of [pairs, N]; and of its scales, if the results are rounded to FP8
    overlap: Overlap  # of constexprs, since the fetcher has no registers to spare
    N: int
    K: gl.constexpr
    BM: gl.constexpr
    WIDTHS: gl.constexpr
    BK: gl.constexpr
    STEPS_IN_PAIRS: gl.constexpr  # whether the fetcher takes two steps at a time
    SIDE: gl.constexpr  # the rows of each side
    MATRICES: gl.constexpr  # 2 if the epilogue joins the sides, 1 if each has outputs of its own
    READS_SORTED: gl.constexpr  # whether the tokens have a row for each sorted place, instead of for each pair
    WRITES_SORTED: gl.constexpr  # likewise the results
    ROUNDS_TOKENS: gl.constexpr  # whether the tokens are still to be rounded to FP8
    EVICTS_WEIGHTS: gl.constexpr  # whether those that are read once leave L2 first


def describe_task(
    plan: Plan,
    cut: Cut,
    depth: int,
    tokens: Tokens,
    sides: tuple[Weights, ...],
    matrices: int,
    side_rows: int,
    epilogue: Epilogue,
    out: tuple[Tensor, ...],
    overlap: Overlap,
    *,
    evicts_weights: bool,
    reads_sorted: bool = False,
    writes_sorted: bool = False,
    rounds_tokens: bool = False,
    steps_in_pairs: bool = False,
) -> Task:
    """`sides` has the weights of each side, which are of this many different `matrices`."""
    if tokens.data.data_ptr() % _COPY_BYTES:
        tokens = tokens._replace(data=tokens.data.clone())
    return Task(
        schedule=plan.schedule,
        tokens=tokens,
        weights=sides,
        staging=STAGINGS[sides[0].decode],
        epilogue=epilogue,
        out=out,
        overlap=Overlap(*map(gl.constexpr, overlap)),
        N=out[0].shape[1],
        K=gl.constexpr(tokens.data.shape[1]),
        BM=gl.constexpr(cut.stride),
        WIDTHS=gl.constexpr(cut.widths),
        BK=gl.constexpr(depth),
        STEPS_IN_PAIRS=gl.constexpr(steps_in_pairs),
        SIDE=gl.constexpr(side_rows),
        MATRICES=gl.constexpr(matrices),
        READS_SORTED=gl.constexpr(reads_sorted),
        WRITES_SORTED=gl.constexpr(writes_sorted),
        ROUNDS_TOKENS=gl.constexpr(rounds_tokens),
        EVICTS_WEIGHTS=gl.constexpr(evicts_weights),
    )


@gluon.jit
def first_output(task: Task, job: Job, WHICH_SIDE: gl.constexpr) -> int:
    return task.SIDE * ((len(task.weights) * job.block + WHICH_SIDE) // task.MATRICES)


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
