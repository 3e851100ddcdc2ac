"""NVFP4: W[n, k] = e2m1[n, k] * scales[n, k // 16] * global_scale, in ModelOpt's layout."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import packing
from .checks import (
    as_stack,
    read_matrix_scales,
    require_multiple,
    require_scales,
    require_shape,
    require_tensor,
    split_shape,
)
from .elements import AMAX_FLOOR, E2M1_MAX, E4M3, E4M3_MAX, decode_e2m1, divide, encode_e2m1, encode_e4m3
from .encoding import Encoding, Packed, Shape

BLOCK = 16
BLACKWELL = (10, 11, 12)  # the major compute capabilities whose tensor cores read this layout as it is
LARGEST = E2M1_MAX * E4M3_MAX  # 2688, the largest product of a code and a block scale

# The kernels read a code as its value times 2^-126, so each block scale is stored times 2^118, which is as much as
# BF16 has room for. They multiply by the 2^8 that is left over along with the global scale.
_SCALE_BIAS = 2.0**118
LEFT_OVER = 2.0**8

# Such a scale's BF16 pattern is always 0111 xxxx xxxx 0000, so one byte holds it and a word holds a tile row's four.
# The first two are in place for a mask; the other two after a rotation by 8, which is why the last one wraps around.
_SCALE_PLACES = (4, 20, 12, 28)
_SCALE_FIXED_BITS = 0x7000_0000  # as float32
_SCALE_SHIFT = 20  # of the free byte, as float32


@dataclass(frozen=True, eq=False)
class Nvfp4(Encoding):
    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # e4m3 [E, N, K/16]
    global_scale: Tensor  # float32 [E]; or [E, N, 1] where each row has its own, as tokens do

    @property
    def shape(self) -> Shape:
        experts, rows, pairs = self.codes.shape
        return experts, rows, 2 * pairs

    def block_values(self) -> Tensor:
        """Code times block scale, which has at most six significant bits and so is exact in any 16-bit float."""
        blocks = decode_e2m1(self.codes).unflatten(2, (-1, BLOCK))
        return blocks.mul_(self.scales.float()[..., None]).flatten(2)

    def dequantize(self) -> Tensor:
        return self.block_values().mul_(_by_row(self.global_scale))

    def rescaled(self, global_scale: Tensor) -> "Nvfp4":
        """Move to another global scale by rounding the block scales again, which loses accuracy."""
        ratio = _by_row(self.global_scale) / _by_row(global_scale)
        scales = encode_e4m3(self.scales.float() * ratio.nan_to_num(nan=0.0))
        return replace(self, scales=scales, global_scale=global_scale)

    def packed(self) -> "PackedNvfp4":
        scales = self.scales.float()
        # Zero has no packed scale, so the codes under it are cleared instead.
        blocks = self.codes.unflatten(2, (-1, BLOCK // 2))
        codes = (blocks * (scales != 0)[..., None]).flatten(2)
        free_bytes = (scales * _SCALE_BIAS).view(torch.int32) >> _SCALE_SHIFT & 0xFF
        tiles = packing.to_tiles(free_bytes, len(_SCALE_PLACES))
        scale_words = tiles.new_zeros(tiles.shape[:-1])
        for byte, place in zip(tiles.unbind(-1), _SCALE_PLACES, strict=True):
            scale_words |= byte << place | byte >> (32 - place)
        _, rows, columns = self.shape
        return PackedNvfp4(packing.pack_e2m1(codes), rows, columns, scale_words, self.global_scale)


@dataclass(frozen=True, eq=False)
class PackedNvfp4(Packed):
    scale_words: Tensor  # int32 [E, N/64, K/64, 64]
    global_scale: Tensor

    def unpacked(self) -> Nvfp4:
        word = self.scale_words.long() & 0xFFFF_FFFF
        twice = word << 32 | word  # so that a shift rotates
        tiles = torch.stack([twice >> place & 0xFF for place in _SCALE_PLACES], -1).int()
        free_bytes = packing.from_tiles(tiles, self.rows, self.columns // BLOCK)
        # The byte 0 comes out as 2^-21, far below e4m3's smallest step, and so rounds to the zero that it stands for.
        scales = (free_bytes << _SCALE_SHIFT | _SCALE_FIXED_BITS).view(torch.float32) / _SCALE_BIAS
        codes = packing.unpack_e2m1(self.words, self.rows, self.columns)
        return Nvfp4(codes, scales.to(E4M3), self.global_scale)


def _by_row(global_scale: Tensor) -> Tensor:
    return global_scale[:, None, None] if global_scale.ndim == 1 else global_scale


def from_parts(*, codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> Nvfp4:
    codes = require_tensor("codes", codes, [torch.uint8])
    lead, rows, pairs = split_shape("codes", codes)
    require_multiple("nvfp4", 2 * pairs, BLOCK)
    scales = require_tensor("scales", scales, [E4M3])
    require_shape("scales", scales, (*lead, rows, 2 * pairs // BLOCK))
    require_scales("scales", scales)
    global_scale = read_matrix_scales("global_scale", global_scale, codes)
    require_shape("global_scale", global_scale, lead, (*lead, 1), (*lead, rows, 1))
    require_scales("global_scale", global_scale)
    per_row = global_scale.ndim == codes.ndim
    global_scale = as_stack(global_scale, lead) if per_row else global_scale.flatten().contiguous()
    return Nvfp4(as_stack(codes, lead), as_stack(scales, lead), global_scale)


def under_one_global_scale(first: Nvfp4, second: Nvfp4) -> tuple[Nvfp4, Nvfp4]:
    """Each expert's two matrices under the larger of their global scales."""
    larger = torch.maximum(_by_row(first.global_scale).amax((1, 2)), _by_row(second.global_scale).amax((1, 2)))
    return first.rescaled(larger), second.rescaled(larger)


def global_scale_for(amax: Tensor) -> Tensor:
    return divide(amax.float().clamp(min=AMAX_FLOOR), LARGEST)


def encode(values: Tensor, global_scale: Tensor) -> Nvfp4:
    """Quantize [E, N, K] under a given global scale."""
    require_multiple("nvfp4", values.shape[2], BLOCK)
    blocks = values.float().unflatten(2, (-1, BLOCK))
    outer = _by_row(global_scale)
    scales = encode_e4m3(blocks.abs().amax(3) / (E2M1_MAX * outer))
    steps = (scales.float() * outer)[..., None]
    scaled = torch.where(steps > 0, blocks / steps, 0.0)
    return Nvfp4(encode_e2m1(scaled.flatten(2)), scales, global_scale)


def quantize(values: Tensor, /) -> Nvfp4:
    return encode(values, global_scale_for(values.abs().amax((1, 2))))
