"""MXFP4: W[n, k] = e2m1[n, k] * 2^(scales[n, k // 32] - 127)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import packing
from .checks import as_stack, require_multiple, require_scales, require_shape, require_tensor, split_shape
from .elements import AMAX_FLOOR, E2M1_MAX, decode_e2m1, decode_e8m0, divide, encode_e2m1, encode_e8m0
from .encoding import Encoding, Packed, Shape

BLOCK = 32

# The kernels read a code as its value times 2^-126. To undo that in BF16 without overflow, each scale is stored
# relative to its matrix's largest, which becomes 2^127. They multiply by the rest once, at the end.
# A block of zeros may have any scale, so its own is stored as it is and never counts as the largest.
_TOP_EXPONENT = 254
_BOTH_MAGNITUDES = 0x77  # of a byte of codes
_BF16_MANTISSA_BITS = 7
_SCALES_PER_TILE = packing.TILE // BLOCK


@dataclass(frozen=True, eq=False)
class Mxfp4(Encoding):
    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # e8m0 as uint8 [E, N, K/32]

    @property
    def shape(self) -> Shape:
        experts, rows, pairs = self.codes.shape
        return experts, rows, 2 * pairs

    def dequantize(self) -> Tensor:
        blocks = decode_e2m1(self.codes).unflatten(2, (-1, BLOCK))
        return blocks.mul_(decode_e8m0(self.scales)[..., None]).flatten(2)

    def packed(self) -> "PackedMxfp4":
        scale_words, largest = pack_scales(self.scales, _blocks_in_use(self.codes))
        words = packing.pack_e2m1(self.codes)
        return PackedMxfp4(words, *self.shape[1:], scale_words, largest, left_over=decode_e8m0(largest) / 2)


@dataclass(frozen=True, eq=False)
class PackedMxfp4(Packed):
    scale_words: Tensor  # int32 [E, N/64, K/64, 64]: two BF16 factors
    largest: Tensor  # uint8 [E]: each matrix's largest scale byte
    left_over: Tensor  # float32 [E]: what turns code times factor into the weight

    def unpacked(self) -> Mxfp4:
        codes = packing.unpack_e2m1(self.words, self.rows, self.columns)
        return Mxfp4(codes, unpack_scales(self.scale_words, self.largest, _blocks_in_use(codes)))


def pack_scales(scales: Tensor, in_use: Tensor) -> tuple[Tensor, Tensor]:
    """The scale words, and each matrix's largest scale byte."""
    largest = (scales * in_use).amax((1, 2))
    exponents = scales.int() + in_use * (_TOP_EXPONENT - largest[:, None, None].int())
    first, second = packing.to_tiles(exponents << _BF16_MANTISSA_BITS, _SCALES_PER_TILE).unbind(-1)
    return (first | second << 16).contiguous(), largest


def unpack_scales(scale_words: Tensor, largest: Tensor, in_use: Tensor) -> Tensor:
    tiles = torch.stack([scale_words & 0xFFFF, scale_words >> 16], -1)
    exponents = packing.from_tiles(tiles, *in_use.shape[1:]) >> _BF16_MANTISSA_BITS
    return (exponents - in_use * (_TOP_EXPONENT - largest[:, None, None].int())).to(torch.uint8)


def _blocks_in_use(codes: Tensor) -> Tensor:
    return (codes & _BOTH_MAGNITUDES).unflatten(2, (-1, BLOCK // 2)).amax(3) != 0


def from_parts(*, codes: Tensor, scales: Tensor) -> Mxfp4:
    codes = require_tensor("codes", codes, [torch.uint8, torch.int8]).view(torch.uint8)
    lead, rows, pairs = split_shape("codes", codes)
    require_multiple("mxfp4", 2 * pairs, BLOCK)
    return Mxfp4(as_stack(codes, lead), read_scales(scales, lead, rows, 2 * pairs))


def read_scales(scales: Tensor, lead: tuple[int, ...], rows: int, columns: int) -> Tensor:
    scales = require_tensor("scales", scales, [torch.uint8, torch.float8_e8m0fnu]).view(torch.uint8)
    require_shape("scales", scales, (*lead, rows, columns // BLOCK))
    require_scales("scales", scales, decode_e8m0)
    return as_stack(scales, lead)


def quantize(values: Tensor, /) -> Mxfp4:
    require_multiple("mxfp4", values.shape[2], BLOCK)
    scaled, scales = scale_blocks(values, E2M1_MAX)
    return Mxfp4(encode_e2m1(scaled), scales)


def scale_blocks(values: Tensor, largest_code: float) -> tuple[Tensor, Tensor]:
    """The values over their scales, and those. A block takes the smallest power of two that clips nothing."""
    blocks = values.float().unflatten(2, (-1, BLOCK))
    scales = encode_e8m0(divide(blocks.abs().amax(3).clamp(min=AMAX_FLOOR), largest_code))
    return (blocks / decode_e8m0(scales)[..., None]).flatten(2), scales
