"""Tile choice: a short rule over the pairs per expert, the kind of work and the card. Nothing is autotuned."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from .launching import HOPPER, Card


class Work(NamedTuple):
    """What the rule needs to know of a GEMM. Its kind is one of:

    streamed   16-bit weights that the dot reads as they were loaded
    decoded    weights that pass through registers
    scaled     each step's dot is multiplied by a factor, and so needs an accumulator of its own
    float32    no tensor cores
    """

    kind: str
    matrices: int
    columns: int
    depth_divides: int  # a step may not straddle two scales, or pass the end of packed weights; 0 for no such limit
    weight_bytes: float  # of one weight of each matrix
    token_bytes: int  # of one value of each token operand


class Cut(NamedTuple):
    """How an expert's pairs are cut into tiles."""

    stride: int  # the width of all but the last
    widths: tuple[int, ...]  # the choices for the last: ascending, each one power of two or the sum of two


class Load(NamedTuple):
    pairs: int
    pairs_per_expert: float
    cut: Cut


class Tile(NamedTuple):
    cut: Cut
    rows: int  # of each matrix
    depth: int
    warps: int
    stages: int
    interleaved: bool = False  # two decoded matrices go through one dot, so that a warpgroup can take 32 rows of each
    registers: int | None = None  # a cap, where it makes room for one more program on an SM


def describe_load(tokens: int, top_k: int, experts: int, works: Sequence[Work], card: Card) -> Load:
    """A layer's GEMMs agree on the widths, so that they can share one schedule."""
    pairs_per_expert = tokens * top_k / experts
    kinds = {work.kind for work in works}
    widths: tuple[int, ...]
    if tokens <= 16:
        widths = (16,)
    elif pairs_per_expert <= 24 or "float32" in kinds:
        widths = (16, 32)
    elif pairs_per_expert <= 56 or "scaled" in kinds or card.capability != HOPPER:
        widths = (32, 64)
    else:
        widths = (32, 64, 128)
    return Load(tokens * top_k, pairs_per_expert, Cut(widths[-1], widths))


def choose_tile(work: Work, load: Load, card: Card) -> Tile:
    if work.kind == "float32":  # both operands and the sums all live in registers
        tile = Tile(load.cut, rows=32, depth=64, warps=8, stages=2)
    elif card.capability == HOPPER:
        tile = _hopper_tile(work, load)
    else:
        tile = Tile(load.cut, rows=64, depth=128 if work.kind == "scaled" else 64, warps=4, stages=3)
    return _fitted(tile._replace(depth=gcd(tile.depth, work.depth_divides)), work, card)


def _hopper_tile(work: Work, load: Load) -> Tile:
    """A warpgroup of four warps takes 128 weight rows: 64 each of gate and up, or 128 of down."""
    widths = load.cut.widths
    rows = 128 // work.matrices
    if load.pairs <= 16:  # so few programs that each must keep many loads in flight
        return Tile(load.cut, rows=64, depth=256 if work.kind == "decoded" else 128, warps=4, stages=4)
    if work.kind == "scaled":
        return Tile(load.cut, rows=rows, depth=128, warps=4, stages=4)
    if widths[-1] <= 32:
        return Tile(load.cut, rows=rows, depth=128, warps=4, stages=3)
    if widths[-1] <= 64 or work.kind == "decoded":
        return Tile(load.cut, rows=rows, depth=64, warps=4, stages=4)
    if load.pairs_per_expert <= 192:
        return Tile(load.cut, rows=rows, depth=64, warps=4, stages=3)
    return Tile(load.cut, rows=2 * rows, depth=64, warps=8, stages=4)


def _fitted(tile: Tile, work: Work, card: Card) -> Tile:
    """Give up stages until the tile fits in the card's shared memory."""
    widest = tile.cut.widths[-1]
    stage = tile.depth * (tile.rows * work.weight_bytes + widest * work.token_bytes)
    # Tokens that are widened in registers go back through shared memory, and scales and barriers need some too.
    reserve = 2 * work.matrices * tile.depth * widest + 2048
    return tile._replace(stages=max(1, min(tile.stages, int((card.shared_memory - reserve) // stage))))
