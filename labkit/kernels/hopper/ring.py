"""The ring of stages in shared memory, through which operands reach the warpgroups that multiply.

A step is BK columns of a tile's tokens and of one or two sides of weight rows: gate and up, or neighbouring blocks of
one matrix. Every warpgroup counts its steps from the start of the program, and step i uses stage i % STAGES.

TMA and the MMAs reach shared memory through the async proxy, and all else through the generic one. A barrier does not
order a generic access before an async one. So `fence_async_shared` stands between the `cp.async` that gathers tokens
and the MMAs that read them, and between a load from a stage and the TMA that fills it again. It never stands where an
MMA is in flight: ptxas 12.9 can crash on that.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..schedules import Job
from ..triton_compat import arrive_for_warpgroup, barrier
from . import SIDE_ROWS

SIDE = gl.constexpr(SIDE_ROWS)  # in the pipelined GEMM
MULTIPLIERS = gl.constexpr(2)  # its warpgroups that multiply
SWIZZLE_BYTES = gl.constexpr(128)  # the widest run that shared memory can spread over its banks for an MMA
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a value for each thread of a warpgroup
THREADS = gl.constexpr(128)  # of a warpgroup
IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))


class Ring(NamedTuple):
    """Each buffer has an entry for each stage."""

    full: Any  # barrier: the stage's copies have landed
    codes: tuple  # for each side, its box
    scales: tuple  # for each side, its words; none unless the weights are packed
    tokens: tuple  # the tile's first BM; then the rest, if an expert's last tile may be wider
    # Where one warpgroup fetches for others:
    empty: Any  # barrier: both multipliers are done with the stage
    job: Any  # a Job's first four fields, in its first stage


@gluon.jit
def _barriers(ARRIVALS: gl.constexpr, STAGES: gl.constexpr) -> "Any":
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def _words(COUNT: gl.constexpr, STAGES: gl.constexpr) -> "Any":
    return gl.allocate_shared_memory(gl.int32, [STAGES, COUNT], IN_ORDER)


@gluon.jit
def _token_rows(ROWS: gl.constexpr, BK: gl.constexpr, DTYPE: gl.constexpr, STAGES: gl.constexpr) -> "Any":
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE_BYTES, DTYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, BK], LAYOUT)


@gluon.jit
def _boxes(codes: "Any", STAGES: gl.constexpr) -> "Any":
    return gl.allocate_shared_memory(codes.dtype, (STAGES,) + codes.block_shape, codes.layout)


@gluon.jit
def make_ring(
    codes: "Any",
    SIDES: gl.constexpr,
    SCALE_WORDS: gl.constexpr,
    DTYPE: gl.constexpr,
    BM: gl.constexpr,
    WIDEST: gl.constexpr,
    BK: gl.constexpr,
    STAGES: gl.constexpr,
) -> Ring:
    """A side has a box, which `codes` describes, and SCALE_WORDS words. DTYPE is the tokens'."""
    full = _barriers(THREADS + 1, STAGES)  # each fetching thread's copies, and the copy engine's
    fence_async_shared()  # which reaches the barriers through its own proxy too
    boxes: gl.tuple = ()
    scales: gl.tuple = ()
    for _ in gl.static_range(SIDES):
        boxes = boxes + (_boxes(codes, STAGES),)
        if SCALE_WORDS > 0:
            scales = scales + (_words(SCALE_WORDS, STAGES),)
    first = _token_rows(BM, BK, DTYPE, STAGES)
    tokens = (first, _token_rows(WIDEST - BM, BK, DTYPE, STAGES)) if WIDEST > BM else (first,)
    return Ring(full, boxes, scales, tokens, empty=(), job=())


@gluon.jit
def with_handover(ring: Ring) -> Ring:
    """Only for a kernel that uses them. Triton lays other data over an idle barrier, which then corrupts that data."""
    STAGES: gl.constexpr = ring.full.shape[0]
    return Ring(ring.full, ring.codes, ring.scales, ring.tokens, _barriers(MULTIPLIERS, STAGES), _words(4, STAGES))


@gluon.jit
def retire(ring: Ring) -> None:
    """Before anything else takes the barriers' memory."""
    barrier()
    for stage in range(ring.full.shape[0]):
        mbarrier.invalidate(ring.full.index(stage))


@gluon.jit
def stage_and_lap(ring: Ring, step: gl.tensor) -> gl.tuple:
    """A barrier tells laps apart by their parity alone."""
    STAGES: gl.constexpr = ring.full.shape[0]
    unsigned = step.to(gl.uint32)
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES & 1).to(gl.int32)


# The fetcher's side


@gluon.jit
def wait_until_empty(ring: Ring, step: int) -> int:
    stage, lap = stage_and_lap(ring, step)
    mbarrier.wait(ring.empty.index(stage), lap ^ 1)  # the lap before the first counts as over
    return stage


@gluon.jit
def announce_job(ring: Ring, step: int, job: Job) -> int:
    stage = wait_until_empty(ring, step)
    fields = gl.zeros([4], gl.int32, ONE_EACH)
    for i in gl.static_range(4):
        fields = gl.where(gl.arange(0, 4, ONE_EACH) == i, job[i], fields)
    ring.job.index(stage).store(fields)
    barrier()
    return stage


@gluon.jit
def announce_end(ring: Ring, step: int) -> None:
    """A job of no pairs, in a stage with no operands."""
    full = ring.full.index(announce_job(ring, step, Job(expert=0, block=0, start=0, size=0)))
    async_copy.mbarrier_arrive(full, increment_count=False)
    mbarrier.arrive(full)


# The multipliers' side


@gluon.jit
def wait_until_full(ring: Ring, step: int) -> int:
    stage, lap = stage_and_lap(ring, step)
    mbarrier.wait(ring.full.index(stage), lap)
    return stage


@gluon.jit
def _scalar(words: "Any", PLACE: gl.constexpr) -> int:
    return gl.max(words.slice(PLACE, 1).load(ONE_EACH), 0)


@gluon.jit
def await_job(ring: Ring, step: int) -> gl.tuple:
    """Its expert, block, start and size."""
    fields = ring.job.index(wait_until_full(ring, step))
    return _scalar(fields, 0), _scalar(fields, 1), _scalar(fields, 2), _scalar(fields, 3)


@gluon.jit
def release(ring: Ring, step: int) -> None:
    arrive_for_warpgroup(ring.empty.index(stage_and_lap(ring, step)[0]))
