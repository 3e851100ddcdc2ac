"""MXFP8: W[n, k] = e4m3[n, k] * 2^(scales[n, k // 32] - 127). The scales are those of MXFP4, and are packed alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import packing
from .checks import as_stack, require_all, require_multiple, require_tensor, split_shape
from .elements import E4M3, E4M3_MAX, decode_e8m0, encode_e4m3
from .encoding import Encoding, Packed, Shape
from .mxfp4 import BLOCK, pack_scales, read_scales, scale_blocks, unpack_scales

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
        scale_words, largest = pack_scales(self.scales, _blocks_in_use(codes))
        left_over = decode_e8m0(largest) / _DEQUANTIZED_TIMES
        return PackedMxfp8(packing.pack_fields(codes, 8), *self.shape[1:], scale_words, largest, left_over)


@dataclass(frozen=True, eq=False)
class PackedMxfp8(Packed):
    scale_words: Tensor  # this and the rest are as in PackedMxfp4
    largest: Tensor
    left_over: Tensor

    def unpacked(self) -> Mxfp8:
        codes = packing.unpack_fields(self.words, 8, self.rows, self.columns)
        return Mxfp8(codes.view(E4M3), unpack_scales(self.scale_words, self.largest, _blocks_in_use(codes)))


def _blocks_in_use(codes: Tensor) -> Tensor:
    return (codes & _MAGNITUDE).unflatten(2, (-1, BLOCK)).amax(3) != 0


def from_parts(*, codes: Tensor, scales: Tensor) -> Mxfp8:
    codes = require_tensor("codes", codes, [E4M3])
    lead, rows, columns = split_shape("codes", codes)
    require_multiple("mxfp8", columns, BLOCK)
    # The kernels would read a NaN as 480.
    require_all("codes", codes, codes.view(torch.uint8) & _MAGNITUDE != _MAGNITUDE, "a finite number")
    return Mxfp8(as_stack(codes, lead), read_scales(scales, lead, rows, columns))


def quantize(values: Tensor, /) -> Mxfp8:
    require_multiple("mxfp8", values.shape[2], BLOCK)
    scaled, scales = scale_blocks(values, E4M3_MAX)
    return Mxfp8(encode_e4m3(scaled), scales)
