"""From a warpgroup's sums to the pairs' rows, through shared memory so that each thread stores 16 bytes.

Tensor cores are idle meanwhile. So what must be loaded for it is loaded before a job's first step, if registers allow.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ...formats import packing
from ..activations import activate
from ..config import STORE_BYTES
from ..permute import Job
from ..scaling import add_biases, end_factor, token_factor
from .pipeline import Task, first_output, inputs_of, outputs_of, strip_of_side, sums_layout

_TILE = gl.constexpr(packing.TILE)
_BITS_AT_ONCE = gl.constexpr(8 * STORE_BYTES)
# A value for each thread. So held, a job's pairs wait in one register, and pass through shared memory when it ends.
_ONE_PAIR_EACH = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])))


class Outlet(NamedTuple):
    """Of a power of two of a job's pairs, in any layout."""

    rows: Any  # of the results; -1 past the job's last pair
    of_tokens: Any  # the factor that is left for their sums


@gluon.constexpr_function
def _by_row(dtype: gl.dtype) -> gl.BlockedLayout:
    """As results are stored: eight threads to 128 bytes of a row."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _result_rows(task: Task, job: Job, within_tile: gl.tensor) -> gl.tensor:
    part = outputs_of(task, job, within_tile)
    return gl.where(part.live, part.pairs, -1)


@gluon.jit
def find_outlet(task: Task, job: Job, FIRST: gl.constexpr, PAIRS: gl.constexpr) -> Outlet:
    within_tile = FIRST + gl.arange(0, PAIRS, _ONE_PAIR_EACH)
    of_tokens = token_factor(task.tokens.scaling.at_end, inputs_of(task, job, within_tile), 0)
    return Outlet(_result_rows(task, job, within_tile), of_tokens)


@gluon.jit
def end_factors(task: Task, job: Job, FIRST_ROW: gl.constexpr, PAIRS: gl.constexpr) -> gl.tuple:
    """Of each side's 64 rows from FIRST_ROW on, beside the sums of so many pairs."""
    rows = FIRST_ROW + gl.arange(0, _TILE, gl.SliceLayout(1, sums_layout(PAIRS, task.weights[0].DTYPE)))
    factors: gl.tuple = ()
    for side in gl.static_range(len(task.weights)):
        factors = factors + (end_factor(task.weights[side], strip_of_side(task, job, side, rows)),)
    return factors


@gluon.jit
def beside(factor: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """A scalar as it is, and a row or a column in the layout of the sums."""
    return gl.convert_layout(factor, sums.type.layout) if len(factor.shape) > 0 else factor


@gluon.jit
def _halves(tile: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    if AXIS == 0:
        return tile.reshape(2, ROWS // 2, COLUMNS).permute(1, 2, 0).split()
    else:
        return tile.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()


@gluon.jit
def rows_as_stored(task: Task, job: Job, FIRST: gl.constexpr, PAIRS: gl.constexpr) -> gl.tensor:
    """As `store_rows` takes them."""
    return _result_rows(
        task, job, FIRST + gl.arange(0, PAIRS, gl.SliceLayout(1, _by_row(task.out[0].dtype.element_ty)))
    )


@gluon.jit
def store_rows(task: Task, rows: gl.tensor, tile: gl.tensor, column: int, AXIS: gl.constexpr, plane: int = 0) -> None:
    """`tile` is [pairs, outputs from `column` on]. AXIS is the one along which a thread holds many values."""
    DTYPE: gl.constexpr = task.out[0].dtype.element_ty
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    PAIRS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    if PAIRS * COLUMNS * BITS > _BITS_AT_ONCE:
        first, second = _halves(tile, AXIS)
        first_rows, second_rows = rows.reshape(2, PAIRS // 2).permute(1, 0).split() if AXIS == 0 else (rows, rows)
        store_rows(task, first_rows, first, column, AXIS, plane)
        store_rows(task, second_rows, second, column + AXIS * COLUMNS // 2, AXIS, plane)
    else:
        ROW_LENGTH: gl.constexpr = task.N * (1 if task.SPLITS == 1 else task.SPLITS * task.MATRICES)
        staged = gl.allocate_shared_memory(DTYPE, [PAIRS, COLUMNS], gl.NVMMASharedLayout(128, BITS), tile.to(DTYPE))
        own_rows = gl.convert_layout(rows, gl.SliceLayout(1, _by_row(DTYPE)), assert_trivial=True)[:, None]
        columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, _by_row(DTYPE)))[None, :]
        wanted = (own_rows >= 0) & (columns < task.N)
        in_first_row = task.out[0] + plane * task.N + columns
        gl.store(in_first_row + own_rows.to(gl.int64) * ROW_LENGTH, staged.load(_by_row(DTYPE)), wanted)


@gluon.jit
def store_sums(
    task: Task, job: Job, sums: gl.tuple, outlet: Outlet, of_weights: gl.tuple, FIRST_ROW: gl.constexpr
) -> None:
    """Finish each side's sums, [its rows from FIRST_ROW on, the outlet's pairs], and store them."""
    within_side = FIRST_ROW + gl.arange(0, _TILE, gl.SliceLayout(1, sums[0].type.layout))
    rows = gl.convert_layout(outlet.rows, gl.SliceLayout(1, _by_row(task.out[0].dtype.element_ty)))
    of_tokens = beside(outlet.of_tokens, sums[0])
    split = gl.program_id(0) % task.SPLITS
    finished: gl.tuple = ()
    for side in gl.static_range(len(sums)):
        total = sums[side] * (beside(of_weights[side], sums[0]) * of_tokens)
        total = add_biases(total, task.weights[side], strip_of_side(task, job, side, within_side), split == 0)
        column = first_output(task, job, side) + FIRST_ROW
        if task.SPLITS > 1:
            store_rows(task, rows, total.permute(1, 0), column, 0, split * task.MATRICES + side % task.MATRICES)
        else:
            finished = finished + (total,)
            if len(finished) == task.MATRICES:
                store_rows(task, rows, activate(finished, task.epilogue).permute(1, 0), column, AXIS=0)
                finished = ()
