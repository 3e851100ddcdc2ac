"""How a layer's second GEMM starts on the processors that the first no longer needs: 2% to 7% off the layer's time.

A kernel that is launched early starts once every program of the one before has allowed it, or has ended. The first GEMM
allows it only when its results for the lower experts are stored. The second begins with those experts, and waits for
the first to end before it takes any other.

PTX promises that stores are visible only after that wait. For the lower experts, fences on both sides see to it.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..primitives import forget_loads, is_last_program, publish_stores
from ..schedules import Overlap

# For a program that takes one job


@gluon.jit
def await_tokens(overlap: Overlap, expert: int, has_job: gl.tensor) -> None:
    if is_last_program() or (has_job and expert >= overlap.ready):
        gdc_wait()
    else:
        forget_loads()


@gluon.jit
def before_step(overlap: Overlap, expert: int, step: int, STEPS: gl.constexpr) -> None:
    """Where all programs run at once, the next GEMM's first fetches would hold up this one's, so it starts later."""
    STEP_TO_ALLOW: gl.constexpr = 0 if overlap.promised > 0 else STEPS // 4
    if step == STEP_TO_ALLOW and expert >= overlap.promised:
        gdc_launch_dependents()


# For a program that takes job after job, in order of expert


@gluon.jit
def _order_copy_engine() -> None:
    """It has a view of memory of its own, which other fences do not order."""
    gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def before_first_job(overlap: Overlap) -> None:
    if overlap.ready == 0:
        gdc_wait()
    else:
        forget_loads()
        _order_copy_engine()
    if overlap.promised == 0:
        gdc_launch_dependents()


@gluon.jit
def before_job(overlap: Overlap, expert: int, late_steps: int, STEPS: gl.constexpr, STAGES: gl.constexpr) -> int:
    """For the fetcher, once the job's first stage is free. It counts the steps fetched for the upper experts."""
    if expert >= max(overlap.ready, overlap.promised):
        if overlap.ready > 0 and late_steps == 0:
            gdc_wait()
            forget_loads()  # a line of scales may hold both lower and upper experts'
        # That stage was last used for an upper expert, so the multipliers have stored all that was promised.
        if overlap.promised > 0 and late_steps >= STAGES and late_steps < STAGES + STEPS:
            publish_stores()
            gdc_launch_dependents()
        late_steps += STEPS
    return late_steps
