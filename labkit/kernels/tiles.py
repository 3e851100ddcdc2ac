"""Tile choice: a short rule over the pairs per expert, the kind of work and the card. Nothing is autotuned.

Hopper's tiles are the best of a few tried at each regime on an H100 or an H200. The thresholds between regimes
are guesses. Other cards get one modest tile, which has been compiled but not timed.
"""

from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from math import ceil, gcd
from typing import NamedTuple

import triton

from .launching import HOPPER, Card

_ENOUGH_PROGRAMS = 400  # three for each of Hopper's SMs, so that one decodes while the others wait
_LONG_ROWS = 2048
# Up to so many pairs for each expert, many small programs are as fast as a few wide ones, or faster.
_NARROW_PAIRS = 24
_NARROW_16_BIT_PAIRS = 56
_RESERVED_BYTES = 1024  # of shared memory, for each program
_BARRIER_BYTES = 8
_LARGEST_OUTPUT_BYTES = 4  # float32
_HALF_OF_L2_BYTES = 25 * 2**20


class Kind(IntEnum):
    """What a GEMM's loop does. Later kinds can take wider tiles."""

    FLOAT32 = 0  # no tensor cores
    SCALED = 1  # operands are widened in registers, and each step's dot has a factor and so an accumulator of its own
    FP8 = 2  # each step's dot has a factor, but the operands go to it as they were loaded
    STREAMED = 3  # 16-bit weights go to the dot as they were loaded
    DECODED_APART = 4  # weights pass through registers, and the two matrices each need a dot
    DECODED = 5  # weights pass through registers, and one dot can take them all


class Work(NamedTuple):
    kind: Kind
    matrices: int
    rows: int
    columns: int
    depth_divides: int  # a step may not straddle two scales, or pass the end of packed weights; 0 for no such limit
    weight_bytes: float  # of one weight of each matrix
    token_bytes: int  # of one value of each token operand
    widens_tokens: bool  # then they go through registers, and back through shared memory
    suits_gluon: bool  # whether the GEMMs in hopper/ take these operands


class Cut(NamedTuple):
    """How an expert's pairs are cut into tiles."""

    stride: int  # the width of all but the last
    widths: tuple[int, ...]  # the choices for the last: ascending, each one power of two or the sum of two


@triton.constexpr_function
def leading_power_of_two(width: int) -> int:
    return 1 << (width.bit_length() - 1)


class Gemm(Enum):
    PLAIN = auto()  # gemm.py
    STREAMING = auto()  # hopper/streaming.py
    PIPELINED = auto()  # hopper/pipelined.py


class Load(NamedTuple):
    pairs: int  # that these experts can expect
    experts: int
    cut: Cut
    gemm: Gemm


class Tile(NamedTuple):
    cut: Cut
    rows: int  # of each matrix
    depth: int
    warps: int
    stages: int
    interleaved: bool = False  # two matrices go through one dot, so that a warpgroup can take 32 rows of each


def describe_load(tokens: int, top_k: int, experts: int, works: Sequence[Work], card: Card, share: float = 1) -> Load:
    """A layer's GEMMs agree on the cut, so that they can share a schedule. A shard expects its `share` of the pairs."""
    pairs = ceil(tokens * top_k * share)
    kinds = {work.kind for work in works}
    if all(_should_pipeline(work, pairs, experts, card) for work in works):
        return Load(pairs, experts, _pipelined_cut(pairs / experts, kinds), Gemm.PIPELINED)
    if all(_should_stream(work, pairs, experts, card) for work in works):
        return Load(pairs, experts, _streaming_cut(tokens, pairs / experts, kinds), Gemm.STREAMING)
    return Load(pairs, experts, _choose_cut(tokens, pairs / experts, min(kinds), card), Gemm.PLAIN)


def _most_narrow_pairs(work: Work) -> int:
    return _NARROW_16_BIT_PAIRS if work.kind == Kind.STREAMED else _NARROW_PAIRS


def _should_pipeline(work: Work, pairs: int, experts: int, card: Card) -> bool:
    fills_card = 2 * _wide_jobs(work, pairs, experts) > card.processors
    offsets_fit = pairs * work.columns < 2**31
    return work.suits_gluon and pairs / experts > _most_narrow_pairs(work) and fills_card and offsets_fit


def _wide_jobs(work: Work, pairs: int, experts: int) -> int:
    return max(experts, pairs // 128) * ceil(work.rows * work.matrices / 256)


def _should_stream(work: Work, pairs: int, experts: int, card: Card) -> bool:
    """Narrow tiles also serve many tokens, if wide ones would leave most of the card idle."""
    has_few_pairs = pairs / experts <= _most_narrow_pairs(work)
    wants_narrow_tiles = has_few_pairs or 4 * _wide_jobs(work, pairs, experts) <= card.processors
    offsets_fit = pairs * work.columns < 2**31
    return work.suits_gluon and work.columns % 128 == 0 and wants_narrow_tiles and offsets_fit


def _streaming_cut(tokens: int, pairs_per_expert: float, kinds: set[Kind]) -> Cut:
    """Wide enough that nearly every expert is one tile. Any wider, and tokens take the room of weights in the ring."""
    if tokens <= 8 or pairs_per_expert <= 2:
        return Cut(8, (8,))
    if tokens <= 16 or pairs_per_expert <= 8:
        return Cut(16, (16,))
    if kinds == {Kind.STREAMED} and _NARROW_PAIRS < pairs_per_expert <= _NARROW_16_BIT_PAIRS:
        return Cut(64, (32, 64))
    return Cut(32, (16, 32))


def streaming_tile(work: Work, load: Load, card: Card, *, rounds_tokens: bool) -> Tile:
    """The programs that share a processor divide its memory into their rings.

    So a GEMM of few programs has deep rings, and cannot crowd onto the processors that are free first.
    """
    token_tiles = _token_tiles(load)
    has_programs_to_spare = token_tiles * ceil(work.rows / 128) > 4 * card.processors
    rows = 128 if work.matrices == 1 and load.cut.stride > 8 and has_programs_to_spare else 64
    residents = _residents(token_tiles * ceil(work.rows / rows), work.kind, card)

    depth = 128 if work.kind == Kind.STREAMED else 256  # DRAM gives 3% less if a row is read 128 bytes at a time
    if work.matrices == 1 and load.cut.stride == 8 and residents <= 2:
        depth *= 2  # few others can fill the gap between its steps
    depth = gcd(depth, work.columns)

    ring_bytes = card.shared_memory // residents - _RESERVED_BYTES
    # Sums leave through shared memory too, and Triton lays only the widest tile's over the ring.
    ring_bytes -= rows * max(load.cut.widths[:-1], default=0) * _LARGEST_OUTPUT_BYTES
    if rounds_tokens:
        ring_bytes -= depth * load.cut.stride + _RESERVED_BYTES  # a step's codes and scales, once they are rounded
    stage_bytes = depth * (rows * work.weight_bytes + load.cut.stride * work.token_bytes) + _BARRIER_BYTES
    stages = min(int(ring_bytes // stage_bytes), work.columns // depth)
    if work.matrices == 2 and work.kind != Kind.STREAMED:
        stages = min(stages, 3)  # leaves room for the next GEMM to start; 16-bit weights gain more by a deep ring
    return Tile(load.cut, rows, depth, warps=4, stages=max(2, stages))


def _residents(programs: int, kind: Kind, card: Card) -> int:
    """The programs that share a processor. Decoding takes three to hide, or four if all can then run at once."""
    all_at_once = ceil(programs / card.processors)
    if kind != Kind.DECODED:
        return min(all_at_once, 2)
    return all_at_once if all_at_once <= 4 else 3


def _pipelined_cut(pairs_per_expert: float, kinds: set[Kind]) -> Cut:
    if Kind.FP8 in kinds:
        return Cut(128, (128,))
    if pairs_per_expert <= 56:
        return Cut(64, (32, 64))
    if 100 < pairs_per_expert <= 150:  # most experts are one tile, and many only just pass 128
        return Cut(128, (64, 128, 144, 160))
    return Cut(128, (64, 96, 128, 160))


def _memory_sets_the_pace(work: Work, load: Load) -> bool:
    most_pairs = 100 if work.kind == Kind.DECODED else 160
    return load.pairs / load.experts <= most_pairs


def pipelined_depth(work: Work, load: Load) -> int:
    """128 bytes of each token, or twice that. Longer reads of 16-bit rows take 6% off a layer that waits for DRAM."""
    reads_long_runs = work.kind == Kind.STREAMED and _memory_sets_the_pace(work, load)
    has_short_steps = work.kind == Kind.DECODED and load.cut.stride <= 64  # whose fixed costs would set the pace
    takes_twice = (reads_long_runs or has_short_steps) and work.columns % 128 == 0
    return 128 if takes_twice or work.kind == Kind.FP8 else 64


def should_pair_steps(work: Work, load: Load) -> bool:
    """An FP8 step cannot be deeper than a block, so a longer read takes two: up to 3% off."""
    return work.kind == Kind.FP8 and _memory_sets_the_pace(work, load) and work.columns % 256 == 0


def should_sort_tokens(work: Work, load: Load) -> bool:
    """The copy engine can fetch a sorted copy: up to 6% off a layer's time. FP8 gained nothing by it."""
    repays_the_copy = work.rows * work.matrices > 5000  # the rows of weights that each token meets
    return work.kind != Kind.FP8 and not _memory_sets_the_pace(work, load) and repays_the_copy


def should_round_in_gemm(work: Work, load: Load) -> bool:
    """Up to 1 µs off a layer. Wider tiles gained nothing by it, and the down GEMM lost."""
    in_narrowest_tiles = load.gemm == Gemm.STREAMING and load.cut.stride == 8
    return work.kind == Kind.FP8 and work.matrices == 2 and in_narrowest_tiles


def should_evict_weights(work: Work, load: Load, result_bytes: int) -> bool:
    """Up to 5% off a layer. With more results than stay in L2, it cost 1%."""
    return _memory_sets_the_pace(work, load) and result_bytes <= _HALF_OF_L2_BYTES


def experts_ahead(work: Work, load: Load, card: Card) -> int:
    """On how many experts the next GEMM may start while this one ends. On none, if all its programs run at once."""
    runs_in_waves = _token_tiles(load) * ceil(work.rows / 64) > 4 * card.processors
    # Mixtral lost 2% at 4,096 tokens, probably since tiles that start apart no longer share their weights in L2.
    shares_long_rows = work.kind == Kind.STREAMED and work.rows > 4096 and load.pairs / load.experts > 256
    return load.experts // 2 if runs_in_waves and not shares_long_rows and load.gemm != Gemm.PLAIN else 0


def _token_tiles(load: Load) -> int:
    return max(min(load.pairs, load.experts), load.pairs // load.cut.stride)


def _choose_cut(tokens: int, pairs_per_expert: float, kind: Kind, card: Card) -> Cut:
    """Wide enough that a typical expert is one tile, and so is read and decoded once."""
    if tokens <= 16:
        return Cut(16, (16,))
    if pairs_per_expert <= 24 or kind == Kind.FLOAT32:
        return Cut(32, (16, 32))
    if kind == Kind.SCALED or card.capability != HOPPER:
        return Cut(64, (32, 64))
    if pairs_per_expert <= 56:
        return Cut(64, (32, 64) if kind == Kind.STREAMED else (48, 64))
    if kind == Kind.FP8:
        return Cut(64, (32, 64, 80))
    if pairs_per_expert <= 100 and kind != Kind.STREAMED:
        return Cut(64, (64, 80, 96))
    if pairs_per_expert <= 192:
        return Cut(128, (128, 144, 160))
    if kind == Kind.DECODED:
        return Cut(256, (64, 128, 256, 288))
    return Cut(128, (64, 128, 160))


def choose_tile(work: Work, load: Load, card: Card) -> Tile:
    if work.kind == Kind.FLOAT32:
        tile = Tile(load.cut, rows=32, depth=64, warps=8, stages=2)
    elif card.capability != HOPPER:
        tile = Tile(load.cut, rows=64, depth=128 if work.kind == Kind.FP8 else 64, warps=4, stages=3)
    elif load.cut.stride <= 32:
        tile = _narrow_tile(work, load)
    else:
        tile = _wide_tile(work, load.cut)
    return _fitted(tile._replace(depth=gcd(tile.depth, work.depth_divides)), work, card)


def _narrow_tile(work: Work, load: Load) -> Tile:
    """Memory sets the pace: take deep steps, and make sure that there are programs enough to keep loads in flight."""
    cut = load.cut
    rows = 128 // work.matrices
    decoded = work.kind >= Kind.DECODED_APART
    if load.pairs <= 16 and work.kind == Kind.DECODED and work.matrices == 2:
        return Tile(cut, rows=32, depth=256, warps=4, stages=3, interleaved=True)
    if load.pairs <= 16 and work.kind == Kind.FP8:  # whose steps cannot be deeper than a block
        return Tile(cut, rows=64, depth=128, warps=4, stages=8 if work.columns > _LONG_ROWS else 4)
    if load.pairs <= 16:
        return Tile(cut, rows=64, depth=256 if decoded and work.columns > _LONG_ROWS else 128, warps=4, stages=4)
    if decoded and min(load.pairs, load.experts) * ceil(work.rows / rows) < _ENOUGH_PROGRAMS:
        return Tile(cut, rows=64, depth=128, warps=4, stages=4)
    if work.kind == Kind.STREAMED and cut.stride == 32:
        return Tile(cut, rows=rows, depth=128, warps=4, stages=5)
    return Tile(cut, rows=rows, depth=128, warps=4, stages=4 if work.kind == Kind.FP8 else 3)


def _wide_tile(work: Work, cut: Cut) -> Tile:
    """Tensor cores set the pace, and a tile is as large as the registers allow."""
    rows = 128 // work.matrices
    if work.kind <= Kind.FP8:
        return Tile(cut, rows=rows, depth=128, warps=4, stages=4)
    if work.kind == Kind.STREAMED and cut.stride == 128 and work.rows > rows:
        return Tile(cut, rows=2 * rows, depth=64, warps=8, stages=4)
    if cut.stride == 256:  # two warpgroups share the tokens, and each decodes only 64 rows for them
        return Tile(cut, rows=rows, depth=64, warps=8, stages=4, interleaved=work.matrices == 2)
    return Tile(cut, rows=rows, depth=64, warps=4, stages=4)


def _fitted(tile: Tile, work: Work, card: Card) -> Tile:
    """Give up stages until the tile fits in the card's shared memory."""
    widest = tile.cut.widths[-1]
    stage = tile.depth * (tile.rows * work.weight_bytes + widest * work.token_bytes)
    reserve = 4096  # for scales and barriers
    if work.widens_tokens:
        reserve += 2 * work.matrices * tile.depth * widest
    return tile._replace(stages=max(1, min(tile.stages, int((card.shared_memory - reserve) // stage))))
