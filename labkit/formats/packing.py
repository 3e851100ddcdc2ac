"""The order in which tensor cores want sub-16-bit codes, so that a kernel unpacks them without moving data.

A matrix is cut into tiles of 64 rows by 64 columns, stored one after another along K, and padded with zeros.
Four lanes of a warp share each row of a tile. Lane c holds eight pairs of neighbouring columns: pair p is
columns 8p + 2c and 8p + 2c + 1. A lane's pairs are stored together, so that one load fetches them all.
"""

from functools import cache
from itertools import chain

import torch
from torch import Tensor

WORD_BITS = 32
TILE = 64
LANES = 4
PAIRS = 8
ROWS_APART = 8  # of the two rows that a lane holds in every 16


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 [..., C] to their uint8 fields [..., C * 32 / bits]."""
    as_bytes = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    return as_bytes if bits == 8 else torch.stack([as_bytes & 0xF, as_bytes >> 4], -1).flatten(-2)


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `split_words`. The last word is padded with zeros."""
    padded = torch.nn.functional.pad(fields.to(torch.uint8), (0, -fields.shape[-1] % (WORD_BITS // bits)))
    as_bytes = padded if bits == 8 else padded[..., 0::2] | padded[..., 1::2] << 4
    return as_bytes.flatten().contiguous().view(torch.int32).view(*fields.shape[:-1], as_bytes.shape[-1] // 4)


def to_tiles(matrix: Tensor, width: int) -> Tensor:
    """[E, N, C] to [E, N/64, C/width, 64, width], where `width` entries describe a row's 64 columns."""
    _, rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % TILE))
    return padded.unflatten(2, (-1, width)).unflatten(1, (-1, TILE)).transpose(2, 3)


def from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_tiles`."""
    return tiles.transpose(2, 3).flatten(3).flatten(1, 2)[:, :rows, :columns].contiguous()


def to_lanes(pairs: Tensor) -> Tensor:
    """One entry for each pair of columns, [E, N, K/2], to [E, N/64, K/64, 64, lane, pair]."""
    return to_tiles(pairs, PAIRS * LANES).unflatten(4, (PAIRS, LANES)).transpose(4, 5)


def from_lanes(lanes: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `to_lanes`, for a matrix of `rows` by `columns`."""
    return from_tiles(lanes.transpose(4, 5).flatten(4), rows, columns // 2)


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """4-bit or 8-bit codes, uint8 [E, N, K], to words [E, N/64, K/64, 64, lane, bits / 2].

    A word's low half has its pairs' even columns and its high half the odd ones, so one mask takes a pair.
    """
    pairs_per_word = WORD_BITS // bits // 2
    halves = [to_lanes(fields[..., odd::2]).unflatten(5, (-1, pairs_per_word)) for odd in (0, 1)]
    return join_fields(torch.cat(halves, -1), bits).squeeze(-1)


def unpack_fields(words: Tensor, bits: int, rows: int, columns: int) -> Tensor:
    """The inverse of `pack_fields`."""
    halves = split_words(words[..., None], bits).chunk(2, -1)
    return torch.stack([from_lanes(half.flatten(5), rows, columns) for half in halves], -1).flatten(2)


# A kernel wants each FP4 code where BF16 has its sign (bit 15) and its two lowest exponent bits and top mantissa
# bit (8, 7, 6), which reads as the value times 2^-126. Four pairs share a word, placed so that this takes nine
# instructions. Row j says where pair j's byte goes: the even column's four bits from the lowest, then the odd one's.
# In this order of rows, W4A8 finds the columns where it finds int4's.
_E2M1_BIT_PLACES = (
    (0, 1, 2, 9, 16, 17, 18, 25),  # shift left by 6
    (14, 7, 8, 15, 30, 23, 24, 31),  # in place, but for the lowest bit
    (4, 5, 6, 13, 20, 21, 22, 29),  # shift left by 2
    (10, 11, 12, 19, 26, 27, 28, 3),  # rotate right by 4
)
_PACKING = tuple(chain.from_iterable(_E2M1_BIT_PLACES))
_UNPACKING = tuple(map(_PACKING.index, range(32)))


def pack_e2m1(codes: Tensor) -> Tensor:
    """Bytes [E, N, K/2] to words [E, N/64, K/64, 64, lane, 2]."""
    return _move_bits(to_lanes(codes).unflatten(5, (2, len(_E2M1_BIT_PLACES))), _PACKING)


def unpack_e2m1(words: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `pack_e2m1`."""
    as_bytes = words.view(torch.uint8).unflatten(5, (2, 4))
    return from_lanes(_move_bits(as_bytes, _UNPACKING).view(torch.uint8), rows, columns)


def _move_bits(word_bytes: Tensor, places: tuple[int, ...]) -> Tensor:
    """Each word's four bytes, [..., 4], to an int32 [...] that has the word's bit i at places[i]."""
    words = word_bytes.new_zeros(word_bytes.shape[:-1], dtype=torch.int32)
    for byte, moved in zip(word_bytes.unbind(-1), _moved_bytes(places, word_bytes.device), strict=True):
        words |= moved[byte.int()]
    return words


@cache
def _moved_bytes(places: tuple[int, ...], device: torch.device) -> Tensor:
    """int32 [4, 256]: what each value of each of a word's bytes turns into. Bit by bit would take 200 launches."""
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    return (bits << torch.tensor(places, device="cpu").view(4, 1, 8)).sum(2).int().to(device)
