"""MXFP4 and MXFP8: W[n, k] = code[n, k] * 2^(scales[n, k // 32] - 127), with codes in E2M1 or E4M3."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import packing
from .checks import as_stack, require_all, require_multiple, require_scales, require_shape, require_tensor, split_shape
from .elements import (
    AMAX_FLOOR,
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    decode_e2m1,
    decode_e8m0,
    divide,
    encode_e2m1,
    encode_e4m3,
    encode_e8m0,
)
from .encoding import Encoding, Packed, Shape

BLOCK = 32

# The kernels read a code as its value times 2^-126. To undo that in BF16 without overflow, each scale is stored
# relative to its matrix's largest, which becomes 2^127. They multiply by the rest once, at the end.
# A block of zeros may have any scale, so its own is stored as it is and never counts as the largest.
TOP_EXPONENT = 254
E5M2_SPAN = 26  # the powers of two by which scales may differ, for e5m2 to hold every code times its scale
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
        in_use = _fp4_blocks_in_use(self.codes)
        scale_words, largest = _pack_scales(self.scales, in_use)
        fits_e5m2 = not (in_use & (largest[:, None, None] - self.scales > E5M2_SPAN)).any()
        words = packing.pack_e2m1(self.codes)
        return PackedMxfp4(words, *self.shape[1:], scale_words, largest, decode_e8m0(largest) / 2, fits_e5m2)


@dataclass(frozen=True, eq=False)
class PackedMxfp4(Packed):
    scale_words: Tensor  # int32 [E, N/64, K/64, 64]: two BF16 factors
    largest: Tensor  # uint8 [E]: each matrix's largest scale byte
    left_over: Tensor  # float32 [E]: what turns code times factor into the weight
    fits_e5m2: bool  # whether no matrix's scales differ by more than E5M2_SPAN

    def unpacked(self) -> Mxfp4:
        codes = packing.unpack_e2m1(self.words, self.rows, self.columns)
        return Mxfp4(codes, _unpack_scales(self.scale_words, self.largest, _fp4_blocks_in_use(codes)))


def _pack_scales(scales: Tensor, in_use: Tensor) -> tuple[Tensor, Tensor]:
    """The scale words, and each matrix's largest scale byte."""
    largest = (scales * in_use).amax((1, 2))
    exponents = scales.int() + in_use * (TOP_EXPONENT - largest[:, None, None].int())
    first, second = packing.to_tiles(exponents << _BF16_MANTISSA_BITS, _SCALES_PER_TILE).unbind(-1)
    return (first | second << 16).contiguous(), largest


def _unpack_scales(scale_words: Tensor, largest: Tensor, in_use: Tensor) -> Tensor:
    tiles = torch.stack([scale_words & 0xFFFF, scale_words >> 16], -1)
    exponents = packing.from_tiles(tiles, *in_use.shape[1:]) >> _BF16_MANTISSA_BITS
    return (exponents - in_use * (TOP_EXPONENT - largest[:, None, None].int())).to(torch.uint8)


def _fp4_blocks_in_use(codes: Tensor) -> Tensor:
    return (codes & _BOTH_MAGNITUDES).unflatten(2, (-1, BLOCK // 2)).amax(3) != 0


def from_fp4_parts(*, codes: Tensor, scales: Tensor) -> Mxfp4:
    codes = require_tensor("codes", codes, [torch.uint8, torch.int8]).view(torch.uint8)
    lead, rows, pairs = split_shape("codes", codes)
    require_multiple("mxfp4", 2 * pairs, BLOCK)
    return Mxfp4(as_stack(codes, lead), _read_scales(scales, lead, rows, 2 * pairs))


def _read_scales(scales: Tensor, lead: tuple[int, ...], rows: int, columns: int) -> Tensor:
    scales = require_tensor("scales", scales, [torch.uint8, torch.float8_e8m0fnu]).view(torch.uint8)
    require_shape("scales", scales, (*lead, rows, columns // BLOCK))
    require_scales("scales", scales, decode_e8m0)
    return as_stack(scales, lead)


def quantize_to_fp4(values: Tensor, /) -> Mxfp4:
    require_multiple("mxfp4", values.shape[2], BLOCK)
    scaled, scales = _scale_blocks(values, E2M1_MAX)
    return Mxfp4(encode_e2m1(scaled), scales)


def _scale_blocks(values: Tensor, largest_code: float) -> tuple[Tensor, Tensor]:
    """The values over their scales, and those. A block takes the smallest power of two that clips nothing."""
    blocks = values.float().unflatten(2, (-1, BLOCK))
    scales = encode_e8m0(divide(blocks.abs().amax(3).clamp(min=AMAX_FLOOR), largest_code))
    return (blocks / decode_e8m0(scales)[..., None]).flatten(2), scales


# MXFP8, whose scales are read and packed as MXFP4's are.

_MAGNITUDE = 0x7F  # of a code. With all of it set, the code is NaN
_DEQUANTIZED_TIMES = 2.0 ** (127 - 120)  # the kernels read a code as its value times 2^-120


@dataclass(frozen=True, eq=False)
class Mxfp8(Encoding):
    codes: Tensor  # e4m3 [E, N, K]
    scales: Tensor  # e8m0 as uint8 [E, N, K/32]

    @property
    def shape(self) -> Shape:
        experts, rows, columns = self.codes.shape
        return experts, rows, columns

    def dequantize(self) -> Tensor:
        blocks = self.codes.float().unflatten(2, (-1, BLOCK))
        return blocks.mul_(decode_e8m0(self.scales)[..., None]).flatten(2)

    def packed(self) -> "PackedMxfp8":
        codes = self.codes.view(torch.uint8)
        scale_words, largest = _pack_scales(self.scales, _fp8_blocks_in_use(codes))
        left_over = decode_e8m0(largest) / _DEQUANTIZED_TIMES
        return PackedMxfp8(packing.pack_fields(codes, 8), *self.shape[1:], scale_words, largest, left_over)


@dataclass(frozen=True, eq=False)
class PackedMxfp8(Packed):
    scale_words: Tensor  # this and the rest are as in PackedMxfp4
    largest: Tensor
    left_over: Tensor

    def unpacked(self) -> Mxfp8:
        codes = packing.unpack_fields(self.words, 8, self.rows, self.columns)
        return Mxfp8(codes.view(E4M3), _unpack_scales(self.scale_words, self.largest, _fp8_blocks_in_use(codes)))


def _fp8_blocks_in_use(codes: Tensor) -> Tensor:
    return (codes & _MAGNITUDE).unflatten(2, (-1, BLOCK)).amax(3) != 0


def from_fp8_parts(*, codes: Tensor, scales: Tensor) -> Mxfp8:
    codes = require_tensor("codes", codes, [E4M3])
    lead, rows, columns = split_shape("codes", codes)
    require_multiple("mxfp8", columns, BLOCK)
    # The kernels would read a NaN as 480.
    require_all("codes", codes, codes.view(torch.uint8) & _MAGNITUDE != _MAGNITUDE, "a finite number")
    return Mxfp8(as_stack(codes, lead), _read_scales(scales, lead, rows, columns))


def quantize_to_fp8(values: Tensor, /) -> Mxfp8:
    require_multiple("mxfp8", values.shape[2], BLOCK)
    scaled, scales = _scale_blocks(values, E4M3_MAX)
    return Mxfp8(encode_e4m3(scaled), scales)
