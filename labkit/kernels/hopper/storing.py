"""From a warpgroup's registers to the pairs' rows, through shared memory so that each thread stores 16 bytes."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ..operands import finish
from ..schedules import Job
from .task import Task, first_output, inputs_of, outputs_of, strip_of_side

BYTES_AT_ONCE = gl.constexpr(8192)


@gluon.jit
def _halves(tile: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    if AXIS == 0:
        return tile.reshape(2, ROWS // 2, COLUMNS).permute(1, 2, 0).split()
    else:
        return tile.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()


@gluon.jit
def store_rows(
    task: Task, job: Job, tile: gl.tensor, FIRST: gl.constexpr, first_column: int, AXIS: gl.constexpr
) -> None:
    """`tile` is [the job's pairs from FIRST on, outputs]. AXIS is the one along which a thread holds many values."""
    DTYPE: gl.constexpr = task.out[0].dtype.element_ty
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    PAIRS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    if PAIRS * COLUMNS * BITS > 8 * BYTES_AT_ONCE:
        first, second = _halves(tile, AXIS)
        store_rows(task, job, first, FIRST, first_column, AXIS)
        if AXIS == 0:
            store_rows(task, job, second, FIRST + PAIRS // 2, first_column, AXIS)
        else:
            store_rows(task, job, second, FIRST, first_column + COLUMNS // 2, AXIS)
    else:
        RUN: gl.constexpr = 128 // BITS
        LANES: gl.constexpr = COLUMNS // RUN
        ROW_MAJOR: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
        part = outputs_of(task, job, FIRST + gl.arange(0, PAIRS, gl.SliceLayout(1, ROW_MAJOR)))
        staged = gl.allocate_shared_memory(DTYPE, [PAIRS, COLUMNS], gl.NVMMASharedLayout(128, BITS), tile.to(DTYPE))
        columns = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, ROW_MAJOR))
        starts = task.out[0] + part.pairs.to(gl.int64) * task.N
        wanted = part.live[:, None] & (columns < task.N)[None, :]
        gl.store(starts[:, None] + columns[None, :], staged.load(ROW_MAJOR), wanted)


@gluon.jit
def store_sums(task: Task, job: Job, sums: gl.tuple, FIRST_PAIR: gl.constexpr, FIRST_ROW: gl.constexpr) -> None:
    """Finish each side's sums, [its rows from FIRST_ROW on, the job's pairs from FIRST_PAIR on], and store them."""
    LAYOUT: gl.constexpr = sums[0].type.layout
    part = inputs_of(task, job, FIRST_PAIR + gl.arange(0, sums[0].shape[1], gl.SliceLayout(0, LAYOUT)))
    rows = FIRST_ROW + gl.arange(0, sums[0].shape[0], gl.SliceLayout(1, LAYOUT))
    finished: gl.tuple = ()
    for side in gl.static_range(len(sums)):
        strip = strip_of_side(task, job, side, rows)
        finished = finished + (finish(sums[side], task.weights[side], task.tokens, strip, part),)
        if len(finished) == task.MATRICES:
            results = task.epilogue.apply(finished, task.epilogue.limit).permute(1, 0)
            store_rows(task, job, results, FIRST_PAIR, first_output(task, job, side) + FIRST_ROW, AXIS=0)
            finished = ()
