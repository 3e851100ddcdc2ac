"""How a layer's second GEMM starts on the SMs that the first no longer needs: 2% to 7% off the layer's time.

With PDL a kernel starts once every program of the one before has allowed it, or has ended. The first GEMM
allows it only when its results for the lower experts are stored. The second begins with those experts, and waits for
the first to end before it takes any other.

Allowing a launch orders no memory. So each program of the first GEMM also arrives at a counter, with a release if it
stored such results, and the second acquires the counter. If that is short, it waits for the first to end after all.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..permute import arrivals_of
from ..ptx import forget_loads, is_last_program
from ..triton_compat import barrier
from .pipeline import Task

_ALL_ARRIVED = gl.constexpr(2**30)  # whatever the first GEMM's grid, which the second does not know
_ACQUIRE_OR_WAIT = gl.constexpr(f"""{{
    .reg .pred short;
    ld.acquire.gpu.global.b32 $0, [$1];
    setp.ne.b32 short, $0, {_ALL_ARRIVED.value};
    @short griddepcontrol.wait;
}}""")


@gluon.jit
def _arrive(task: Task, ORDER: gl.constexpr) -> None:
    """Once for each program."""
    share = gl.where(gl.program_id(0) == 0, _ALL_ARRIVED + 1 - gl.num_programs(0), 1)
    gl.atomic_add(arrivals_of(task.schedule.tables), share, sem=ORDER, scope="gpu")


@gluon.jit
def publish_results(task: Task) -> None:
    barrier()  # one thread releases what all have stored
    _arrive(task, "release")


@gluon.jit
def _acquire_results(task: Task) -> None:
    counter = arrivals_of(task.schedule.tables)
    gl.inline_asm_elementwise(_ACQUIRE_OR_WAIT, "=r,l,~{memory}", [counter], gl.int32, is_pure=False, pack=1)


# For a program that takes one job


@gluon.jit
def await_tokens(task: Task, expert: int, has_job: gl.tensor) -> None:
    if is_last_program() or (has_job and expert >= task.overlap.ready):
        gdc_wait()
    elif task.overlap.ready > 0 and has_job:
        _acquire_results(task)


@gluon.jit
def arrive_unless_promised(task: Task, expert: int, has_job: gl.tensor) -> None:
    if task.overlap.promised > 0 and not (has_job and expert < task.overlap.promised):
        _arrive(task, "relaxed")


@gluon.jit
def before_step(task: Task, expert: int, step: int, STEPS: gl.constexpr) -> None:
    """Where all programs run at once, the next GEMM's first fetches would hold up this one's, so it starts later."""
    STEP_TO_ALLOW: gl.constexpr = 0 if task.overlap.promised > 0 else STEPS // 4
    if step == STEP_TO_ALLOW and expert >= task.overlap.promised:
        gdc_launch_dependents()


# For a program that takes job after job, in order of expert


@gluon.jit
def before_first_job(task: Task) -> None:
    if task.overlap.ready == 0:
        gdc_wait()
    else:
        _acquire_results(task)
        # TMA reads them through the async proxy, which an acquire does not order.
        gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, is_pure=False, pack=1)
    if task.overlap.promised == 0:
        gdc_launch_dependents()


@gluon.jit
def _has_published(task: Task, pipe: "Any", late_steps: int) -> gl.tensor:
    return late_steps >= pipe.full.shape[0] + task.STEPS


@gluon.jit
def before_job(task: Task, pipe: "Any", expert: int, late_steps: int) -> int:
    """For the producer, once the job's first stage is free. It counts the steps fetched for the upper experts."""
    if expert >= max(task.overlap.ready, task.overlap.promised):
        if task.overlap.ready > 0 and late_steps == 0:
            gdc_wait()
            forget_loads()  # a line of scales may hold both lower and upper experts'
        # That stage was last used for an upper expert, so the consumers have stored all that was promised.
        if (
            task.overlap.promised > 0
            and late_steps >= pipe.full.shape[0]
            and not _has_published(task, pipe, late_steps)
        ):
            _arrive(task, "release")
            gdc_launch_dependents()
        late_steps += task.STEPS
    return late_steps


@gluon.jit
def after_last_job(task: Task, pipe: "Any", late_steps: int) -> None:
    """Once the consumers have ended. The program's end then allows the next kernel."""
    if task.overlap.promised > 0 and not _has_published(task, pipe, late_steps):
        _arrive(task, "release")
