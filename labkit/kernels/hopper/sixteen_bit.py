"""The warpgroups that multiply 16-bit tokens: weights @ tokens.T, each with 64 rows of both sides."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ...formats import packing
from ..schedules import Job
from ..tiles import leading_power_of_two
from .dots import finished, operand_layout, sums_layout
from .ring import Ring, release, wait_until_full
from .staging import as_operand, read_tile
from .storing import store_sums
from .task import Task

_TILE = gl.constexpr(packing.TILE)


@gluon.jit
def _token_parts(ring: Ring, stage: int, WIDTH: gl.constexpr) -> gl.tuple:
    """Triton's sizes are powers of two, so a width such as 160 is two parts."""
    FIRST: gl.constexpr = leading_power_of_two(WIDTH)
    tokens = ring.tokens[0].index(stage)
    if FIRST == WIDTH:
        return (tokens.slice(0, FIRST),)
    elif FIRST < tokens.shape[0]:
        return tokens.slice(0, FIRST), tokens.slice(FIRST, WIDTH - FIRST)
    else:
        return tokens, ring.tokens[1].index(stage).slice(0, WIDTH - FIRST)


@gluon.jit
def _staged_tile(
    ring: Ring, stage: int, task: Task, WHICH_SIDE: gl.constexpr, GROUP: gl.constexpr, TILE: gl.constexpr
) -> "Any":
    box = ring.codes[WHICH_SIDE].index(stage)
    if task.weights[WHICH_SIDE].IN_REGISTERS:
        return read_tile(box, ring.scales[WHICH_SIDE].index(stage), STRIP=GROUP, TILE=TILE)
    else:
        return box.slice(GROUP * _TILE, _TILE).slice(TILE * _TILE, _TILE, dim=1)


@gluon.jit
def _staged_tiles(ring: Ring, stage: int, task: Task, GROUP: gl.constexpr) -> gl.tuple:
    """Each tile of both sides. All are read at once, because the compiler will not move a read ahead of a dot."""
    staged: gl.tuple = ()
    for tile in gl.static_range(task.BK // _TILE):
        first = _staged_tile(ring, stage, task, 0, GROUP, tile)
        second = _staged_tile(ring, stage, task, 1, GROUP, tile)
        staged = staged + ((first, second),)
    return staged


@gluon.jit
def _start_dots(task: Task, WHICH_SIDE: gl.constexpr, staged: "Any", parts: gl.tuple, sums: gl.tuple) -> gl.tuple:
    tile = as_operand(staged, task.staging, task.weights[WHICH_SIDE], operand_layout(task.BM))
    started: gl.tuple = ()
    for i in gl.static_range(len(parts)):
        if task.weights[0].IN_REGISTERS:
            tile = gl.convert_layout(tile, operand_layout(parts[i].shape[0]), assert_trivial=True)
        started = started + (warpgroup_mma(tile, parts[i].permute((1, 0)), sums[i], is_async=True),)
    return started


@gluon.jit
def _zeros(tokens: "Any") -> gl.tensor:
    return gl.full([_TILE, tokens.shape[0]], 0, gl.float32, sums_layout(tokens.shape[0], tokens.dtype))


@gluon.jit
def _multiply(ring: Ring, step: int, task: Task, WIDTH: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """For each side, each part's sums. A tile is decoded while the one before it is multiplied.

    A step waits for all its dots, or ptxas would wait after each one. The other warpgroup fills that gap.
    """
    first = [_zeros(part) for part in _token_parts(ring, 0, WIDTH)]
    second = first
    for done in range(task.K // task.BK):
        stage = wait_until_full(ring, step + done)
        staged = _staged_tiles(ring, stage, task, GROUP)
        if task.weights[0].IN_REGISTERS or not task.READS_SORTED:
            fence_async_shared()
        first_running = first
        second_running = second
        for tile in gl.static_range(task.BK // _TILE):
            parts = [part.slice(tile * _TILE, _TILE, dim=1) for part in _token_parts(ring, stage, WIDTH)]
            first_running = _start_dots(task, 0, staged[tile][0], parts, first_running)
            second_running = _start_dots(task, 1, staged[tile][1], parts, second_running)
        first = finished(first_running)
        second = finished(second_running)
        release(ring, step + done)
    return first, second


@gluon.jit
def run_job(ring: Ring, step: int, task: Task, job: Job, GROUP: gl.constexpr) -> None:
    """Each width stores its own sums. With one store after the branches, a layer with biases went wrong on the GPU."""
    for i in gl.static_range(len(task.WIDTHS)):
        if job.size <= task.WIDTHS[i] and job.size > (task.WIDTHS[i - 1] if i > 0 else 0):
            first, second = _multiply(ring, step, task, task.WIDTHS[i], GROUP)
            for part in gl.static_range(len(first)):
                store_sums(task, job, (first[part], second[part]), part * first[0].shape[1], GROUP * _TILE)
