"""What the decode and prefill GEMMs share: their task, the stages in shared memory, and the ways into and out of those.

A step is BK columns of a tile's tokens and of one or two sides of weight rows: gate and up, or neighbouring blocks of
one matrix. Every warpgroup counts its steps from the start of the program, and step i uses stage i % STAGES. Where
scales are left for the dots, a step is taken in runs of 64 or 128 columns.

TMA and the MMAs reach shared memory through the async proxy, and all else through the generic one. A barrier does not
order a generic access before an async one. So `fence_async_shared` stands between the `cp.async` that gathers tokens
and the MMAs that read them, and between a load from a stage and the TMA that fills it again. It never stands where an
MMA is in flight: ptxas 12.9 can crash on that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...formats import packing
from ..activations import Epilogue
from ..config import PREFILL_SIDE, MoEConfig, Tile
from ..dequant import Strip
from ..operands import Gemm, Input
from ..permute import LAST_QUEUE, Job, Plan, Schedule
from ..scaling import Part, Tokens, grid_pointers, strip_of
from ..triton_compat import arrive_for_warpgroup, barrier, cp_async, tma_load, tma_load_evict_first
from .dequant import STAGINGS, read_packed_tile

COPY_BYTES = 16  # the unit in which tokens are fetched
_LINE_WORDS = 64  # packed codes are seen as lines of this many words
SIDE = gl.constexpr(PREFILL_SIDE)  # in the prefill GEMM
CONSUMERS = gl.constexpr(2)  # its warpgroups that multiply
SWIZZLE_BYTES = gl.constexpr(128)  # the widest run that shared memory can spread over its banks for an MMA
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a value for each thread of a warpgroup
THREADS = gl.constexpr(128)  # of a warpgroup
IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))
_TILE = gl.constexpr(packing.TILE)
INTO_L1 = gl.constexpr("prefetch.global.L1 [$1];")
INTO_L2 = gl.constexpr("prefetch.global.L2 [$1];")

_MMA_DEPTH_BITS = 256


# What every warpgroup of a launch is told, and how it finds a job's rows


class Handover(NamedTuple):
    """What a GEMM does for the kernel after it."""

    promised: int = 0  # the results of the experts below this are stored before that one starts
    writes_sorted: bool = False
    # A decode GEMM that needs nothing from the kernel before runs "beside" it. If that is a GEMM, it "leads".
    role: str = ""
    queue: int = LAST_QUEUE  # a counter serves once, so it leaves that kernel's alone


class Overlap(NamedTuple):
    """How a GEMM overlaps with the one before it or the one after it, but never both. See overlap.py."""

    ready: int = 0  # the experts below this have their tokens as soon as it starts
    promised: int = 0  # those below this must have their results before the next starts


class Task(NamedTuple):
    schedule: Schedule
    tokens: Tokens
    quantizer: tuple  # of one, if the tokens are still to be quantized to FP8
    weights: tuple  # of each side
    staging: Any  # from dequant.py
    epilogue: Epilogue
    out: tuple  # of [pairs, N]; and of its scales, if the results are quantized to FP8
    overlap: Overlap  # of constexprs, since the producer has no registers to spare
    N: gl.constexpr
    K: gl.constexpr
    BM: gl.constexpr
    WIDTHS: gl.constexpr
    BK: gl.constexpr
    STEPS: gl.constexpr  # of one sum. The last may reach past K, where the operands read as zeros
    SCALES_STEPS: gl.constexpr  # whether each run has a dot of its own, which is then scaled
    RUN: gl.constexpr
    SPLITS: gl.constexpr  # the programs that share K. If there are several, each stores its sums as they are
    BLOCKS: gl.constexpr  # of rows, which a program takes one after another
    SIDE: gl.constexpr  # the rows of each side
    WORDS: gl.constexpr  # of scales, for each row of a packed tile
    MATRICES: gl.constexpr  # 2 if the epilogue joins the sides, 1 if each has outputs of its own
    QUEUE: gl.constexpr  # the counter that deals out a persistent GEMM's jobs
    READS_SORTED: gl.constexpr  # whether the tokens have a row for each sorted place, instead of for each pair
    WRITES_SORTED: gl.constexpr  # likewise the results
    EVICTS_WEIGHTS: gl.constexpr  # whether those that are read once leave L2 first


def describe_task(
    gemm: Gemm,
    source: Input,
    plan: Plan,
    config: MoEConfig,
    tile: Tile,
    epilogue: Epilogue,
    out: Sequence[Tensor],
    handover: Handover,
    side_rows: int,
) -> tuple[Task, list[TensorDescriptor]]:
    """And a descriptor of each matrix's codes."""
    [tokens] = gemm.tokens([source], plan)
    if tokens.data.data_ptr() % COPY_BYTES:
        tokens = tokens._replace(data=tokens.data.clone())
    codes, weights = zip(*gemm.weights(side_rows), strict=True)
    task = Task(
        schedule=plan.schedule,
        tokens=tokens,
        quantizer=source.quantizer,
        weights=weights * (tile.block_n // side_rows),
        staging=STAGINGS[weights[0].dequantize],
        epilogue=epilogue,
        out=tuple(out),
        overlap=Overlap(gl.constexpr(source.ready), gl.constexpr(handover.promised)),
        N=gl.constexpr(gemm.shape.n),
        K=gl.constexpr(gemm.shape.k),
        BM=gl.constexpr(config.block_m),
        WIDTHS=gl.constexpr(config.widths),
        BK=gl.constexpr(tile.block_k),
        STEPS=gl.constexpr(triton.cdiv(gemm.shape.k, tile.block_k * tile.splits)),
        SCALES_STEPS=gl.constexpr(gemm.shape.kind.scales_steps),
        RUN=gl.constexpr(gemm.shape.run),
        SPLITS=gl.constexpr(tile.splits),
        BLOCKS=gl.constexpr(tile.blocks),
        SIDE=gl.constexpr(side_rows),
        WORDS=gl.constexpr(gemm.words_per_tile),
        MATRICES=gl.constexpr(len(weights)),
        QUEUE=gl.constexpr(handover.queue),
        READS_SORTED=gl.constexpr(source.is_sorted and config.gemm == "prefill"),
        WRITES_SORTED=gl.constexpr(handover.writes_sorted),
        EVICTS_WEIGHTS=gl.constexpr(tile.evicts_weights),
    )
    return task, [_code_descriptor(each, side_rows, tile.block_k) for each in codes]


@gluon.jit
def first_output(task: Task, job: Job, WHICH_SIDE: gl.constexpr) -> int:
    return task.SIDE * ((len(task.weights) * job.block + WHICH_SIDE) // task.MATRICES)


@gluon.jit
def strip_of_side(task: Task, job: Job, WHICH_SIDE: gl.constexpr, within_side: gl.tensor) -> Strip:
    return strip_of(task.weights[WHICH_SIDE], job.expert, first_output(task, job, WHICH_SIDE), task.N, within_side)


@gluon.jit
def within_k(task: Task, columns: gl.tensor) -> gl.tensor:
    """For scales. Past K any finite one will do, since the tokens are zeros there."""
    return gl.minimum(columns, task.K - 1) if task.SPLITS * task.STEPS * task.BK > task.K else columns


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


# TMA sees codes and tokens as one matrix, from which it takes boxes of a fixed size


def _code_descriptor(codes: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Packed codes are seen as [strips of 64 rows, lines, words], in which a strip's tiles lie one after another."""
    if codes.dtype != torch.int32:
        return row_descriptor(codes, rows, depth)
    lines_per_tile = codes[0, 0, 0].numel() // _LINE_WORDS
    strips = codes.view(-1, codes.shape[2] * lines_per_tile, _LINE_WORDS)
    box = [rows // packing.TILE, depth // packing.TILE * lines_per_tile, _LINE_WORDS]
    return TensorDescriptor.from_tensor(strips, box, gl.NVMMASharedLayout(0, 32, rank=3))


def row_descriptor(stack: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Sees a stack of matrices, which may have gaps between them, as one."""
    matrices, matrix_rows, columns = stack.shape
    shape = [(matrices - 1) * stack.stride(0) // columns + matrix_rows, columns]
    swizzled = gl.NVMMASharedLayout(min(SWIZZLE_BYTES.value, depth * stack.itemsize), 8 * stack.itemsize)
    return TensorDescriptor(stack, shape, [columns, 1], [rows, depth], swizzled)


# The stages


class Pipeline(NamedTuple):
    """Each buffer has an entry for each stage."""

    full: Any  # barrier: the stage's copies have landed
    codes: tuple  # for each side, its box
    scales: tuple  # for each side, its words; none unless the weights are packed
    tokens: tuple  # the tile's first BM; then the rest, if an expert's last tile may be wider
    # Where one warpgroup fetches for others:
    empty: Any  # barrier: both consumers are done with the stage
    job: Any  # a Job's first four fields, in its first stage
    token_scales: tuple  # of one with each token's scale, if `with_handover` was asked for that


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
def make_pipeline(task: Task, codes: "Any", STAGES: gl.constexpr) -> Pipeline:
    """A side has a box, which `codes` describes, and its words of scales."""
    DTYPE: gl.constexpr = task.weights[0].DTYPE
    WIDEST: gl.constexpr = task.WIDTHS[len(task.WIDTHS) - 1]
    full = _barriers(THREADS + 1, STAGES)  # each fetching thread's copies, and TMA's
    fence_async_shared()  # which reaches the barriers through its own proxy too
    boxes: gl.tuple = ()
    scales: gl.tuple = ()
    for _ in gl.static_range(len(task.weights)):
        boxes = boxes + (_boxes(codes, STAGES),)
        if task.WORDS > 0:
            scales = scales + (_words(task.WORDS * task.SIDE * task.BK // _TILE, STAGES),)
    first = _token_rows(task.BM, task.BK, DTYPE, STAGES)
    tokens = (first, _token_rows(WIDEST - task.BM, task.BK, DTYPE, STAGES)) if WIDEST > task.BM else (first,)
    return Pipeline(full, boxes, scales, tokens, empty=(), job=(), token_scales=())


@gluon.jit
def with_handover(pipe: Pipeline, TOKEN_SCALES: gl.constexpr) -> Pipeline:
    """Only for a kernel that uses them. Triton lays other data over an idle barrier, which then corrupts that data."""
    STAGES: gl.constexpr = pipe.full.shape[0]
    empty, job = _barriers(CONSUMERS, STAGES), _words(4, STAGES)
    BM: gl.constexpr = pipe.tokens[0].shape[1]
    token_scales = (gl.allocate_shared_memory(gl.float32, [STAGES, BM], IN_ORDER),) if TOKEN_SCALES else ()
    return Pipeline(pipe.full, pipe.codes, pipe.scales, pipe.tokens, empty, job, token_scales)


@gluon.jit
def retire(pipe: Pipeline) -> None:
    """Before anything else takes the barriers' memory."""
    barrier()
    for stage in range(pipe.full.shape[0]):
        mbarrier.invalidate(pipe.full.index(stage))


@gluon.jit
def _stage_and_phase(pipe: Pipeline, step: gl.tensor) -> gl.tuple:
    """A barrier tells phases apart by their parity alone."""
    STAGES: gl.constexpr = pipe.full.shape[0]
    unsigned = step.to(gl.uint32)
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES & 1).to(gl.int32)


@gluon.jit
def stage_of(pipe: Pipeline, step: int) -> int:
    return _stage_and_phase(pipe, step)[0]


# The producer's side


@gluon.jit
def wait_until_empty(pipe: Pipeline, step: int) -> int:
    stage, phase = _stage_and_phase(pipe, step)
    mbarrier.wait(pipe.empty.index(stage), phase ^ 1)  # the phase before the first counts as over
    return stage


@gluon.jit
def announce_job(pipe: Pipeline, step: int, job: Job) -> int:
    stage = wait_until_empty(pipe, step)
    fields = gl.zeros([4], gl.int32, ONE_EACH)
    for i in gl.static_range(4):
        fields = gl.where(gl.arange(0, 4, ONE_EACH) == i, job[i], fields)
    pipe.job.index(stage).store(fields)
    barrier()
    return stage


@gluon.jit
def announce_end(pipe: Pipeline, step: int) -> None:
    """A job of no pairs, in a stage with no operands."""
    full = pipe.full.index(announce_job(pipe, step, Job(expert=0, block=0, start=0, size=0)))
    async_copy.mbarrier_arrive(full, increment_count=False)
    mbarrier.arrive(full)


# The consumers' side


@gluon.jit
def wait_until_full(pipe: Pipeline, step: int) -> int:
    stage, phase = _stage_and_phase(pipe, step)
    mbarrier.wait(pipe.full.index(stage), phase)
    return stage


@gluon.jit
def wait_for_next(pipe: Pipeline, task: Task, step: int, done: int) -> None:
    """For a job's next stage, or at its last step for the one that is held. `await_job` has waited for the first."""
    wait_until_full(pipe, step + min(done + 1, task.STEPS - 1))


@gluon.jit
def _scalar(words: "Any", PLACE: gl.constexpr) -> int:
    return gl.max(words.slice(PLACE, 1).load(ONE_EACH), 0)


@gluon.jit
def await_job(pipe: Pipeline, step: int) -> gl.tuple:
    """Its expert, block, start and size."""
    fields = pipe.job.index(wait_until_full(pipe, step))
    return _scalar(fields, 0), _scalar(fields, 1), _scalar(fields, 2), _scalar(fields, 3)


@gluon.jit
def release(pipe: Pipeline, step: int) -> None:
    arrive_for_warpgroup(pipe.empty.index(stage_of(pipe, step)))


# Copies into a stage


@gluon.constexpr_function
def _gather_layout(dtype: gl.dtype, tokens: int) -> gl.BlockedLayout:
    """16 bytes for each thread, and eight threads to a token unless that would leave some idle."""
    lanes = max(8, 128 // tokens)
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def rows_for(buffer: "Any", task: Task, job: Job, FIRST: gl.constexpr) -> Part:
    LAYOUT: gl.constexpr = _gather_layout(buffer.dtype, buffer.shape[1])
    return inputs_of(task, job, FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(1, LAYOUT)))


@gluon.jit
def gather(buffer: "Any", task: Task, part: Part, k: int) -> None:
    """By pointers, because TMA cannot gather."""
    columns = gl.arange(0, task.BK, gl.SliceLayout(0, _gather_layout(buffer.dtype, buffer.shape[0])))
    offsets = (part.pairs // task.tokens.pairs_per_row * task.K)[:, None] + columns[None, :]
    wanted = part.live[:, None]
    if task.SPLITS * task.STEPS * task.BK > task.K:
        wanted = wanted & (k + columns < task.K)[None, :]
    cp_async(buffer, task.tokens.data + k + offsets, wanted)


@gluon.jit
def fetch_side(
    pipe: Pipeline, stage: int, task: Task, codes: "Any", job: Job, k: int, WHICH_SIDE: gl.constexpr
) -> None:
    row = strip_of_side(task, job, WHICH_SIDE, 0).first_row
    corner = task.staging.find_box(codes, task.weights[WHICH_SIDE].layout, job.expert, row, k, task.K, task.BK)
    if task.EVICTS_WEIGHTS and job.tiles == 1:  # a second tile would seldom find them still there
        tma_load_evict_first(codes, corner, pipe.full.index(stage), pipe.codes[WHICH_SIDE].index(stage))
    else:
        tma_load(codes, corner, pipe.full.index(stage), pipe.codes[WHICH_SIDE].index(stage))
    if len(pipe.scales) > 0:
        words = gl.arange(0, pipe.scales[0].shape[1], ONE_EACH)
        strip = strip_of_side(task, job, WHICH_SIDE, words % task.SIDE)
        columns = within_k(task, k + words // task.SIDE * (_TILE // task.WORDS))
        scales = task.staging.find_scales(task.weights[WHICH_SIDE].layout, strip, columns, task.K)
        cp_async(pipe.scales[WHICH_SIDE].index(stage), scales)


@gluon.jit
def prefetch_weight_scales(pipe: Pipeline, task: Task, job: Job, INSTRUCTION: gl.constexpr) -> None:
    """FP8's scales do not pass through the stages, so they are fetched into a cache ahead of their loads: up to 1% off.

    Each thread takes one run's, for the first row of each side.
    """
    columns = gl.minimum(gl.arange(0, THREADS, ONE_EACH) * task.RUN, task.K - 1)
    for side in gl.static_range(len(task.weights)):
        if len(task.weights[side].scaling.each_step) > 0 and len(pipe.scales) == 0:
            row = strip_of_side(task, job, side, 0).rows
            scales = grid_pointers(task.weights[side].scaling.each_step[0], job.expert, row, columns)
            gl.inline_asm_elementwise(INSTRUCTION, "=r,l", [scales], gl.int32, is_pure=False, pack=1)


# How a warpgroup holds the operands and sums of weights @ tokens.T, for 64 rows of weights.


@gluon.constexpr_function
def sums_layout(pairs: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """For operands of this dtype."""
    depth = _MMA_DEPTH_BITS // dtype.primitive_bitwidth
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, pairs, depth])


@gluon.constexpr_function
def operand_layout(pairs: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Of the weights. The same registers for any number of pairs, but Triton tells them apart."""
    return gl.DotOperandLayout(0, sums_layout(pairs, dtype), k_width=32 // dtype.primitive_bitwidth)


@gluon.jit
def read_tile(
    pipe: Pipeline,
    stage: int,
    task: Task,
    WHICH_SIDE: gl.constexpr,
    STRIP: gl.constexpr,
    TILE: gl.constexpr,
    PAIRS: gl.constexpr,
) -> "Any":
    """64 x 64 weights for `as_operand`: loaded if they must be dequantized, and otherwise a piece of the stage."""
    box = pipe.codes[WHICH_SIDE].index(stage)
    if len(pipe.scales) > 0:
        return read_packed_tile(box, pipe.scales[WHICH_SIDE].index(stage), STRIP, TILE, task.WORDS)
    else:
        tile = box.slice(STRIP * _TILE, _TILE).slice(TILE * _TILE, _TILE, dim=1)
        if task.weights[WHICH_SIDE].IN_REGISTERS:
            return tile.load(operand_layout(PAIRS, task.weights[WHICH_SIDE].DTYPE)), ()
        else:
            return tile


@gluon.jit
def step_scales(
    pipe: Pipeline,
    stage: int,
    task: Task,
    job: Job,
    k: int,
    WHICH_SIDE: gl.constexpr,
    STRIP: gl.constexpr,
    TILE: gl.constexpr,
    PAIRS: gl.constexpr,
) -> gl.tensor:
    """The weights' factor for the dot that starts at this tile and column, in a shape that broadcasts over its sums."""
    grids = task.weights[WHICH_SIDE].scaling.each_step
    if len(grids) == 0:
        return 1.0
    elif len(pipe.scales) == 0:
        # Unlike the strip's `first_row`, this is never past the matrix.
        row = strip_of_side(task, job, WHICH_SIDE, 0 if grids[0].UNIFORM else STRIP * _TILE).rows
        return gl.load(grid_pointers(grids[0], job.expert, row, k))
    else:
        staged = pipe.scales[WHICH_SIDE].index(stage).slice(TILE * task.SIDE + STRIP * _TILE, _TILE)
        BY_ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(PAIRS, task.weights[WHICH_SIDE].DTYPE))
        words = staged.load(BY_ROW).to(gl.uint32, bitcast=True)
        rows = gl.arange(0, _TILE, BY_ROW)
        return task.staging.step_scales(words, rows, task.weights[WHICH_SIDE])[:, None]


@gluon.jit
def finished(started: gl.tuple) -> gl.tuple:
    sums = warpgroup_mma_wait(0, deps=started)
    return (sums,) if len(started) == 1 else sums
