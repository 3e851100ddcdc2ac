"""FP8: W[n, k] = e4m3[n, k] * scales[n // block[0], k // block[1]], in DeepSeek's layout.

The last block of either axis may be partial. A scale per channel is a block of one row; per tensor, of all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from .checks import (
    as_stack,
    is_integer,
    read_matrix_scales,
    read_pair,
    require_scales,
    require_shape,
    require_tensor,
    split_shape,
)
from .elements import AMAX_FLOOR, E4M3, E4M3_MAX, decode_e8m0, divide, encode_e4m3, encode_e8m0
from .encoding import Encoding, Shape

Block = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Fp8(Encoding):
    codes: Tensor  # e4m3 [E, N, K]
    scales: Tensor  # float32 [E, ceil(N / block[0]), ceil(K / block[1])]
    block: Block
    name: str  # fp8-block, fp8-channel or fp8-tensor

    @property
    def shape(self) -> Shape:
        experts, rows, columns = self.codes.shape
        return experts, rows, columns

    def dequantize(self) -> Tensor:
        return self.codes.float().mul_(_spread(self.scales, self.block, self.shape))

    def parts(self) -> dict[str, Any]:
        if self.name == "fp8-tensor":
            return {"codes": self.codes, "scales": self.scales.flatten()}
        if self.name == "fp8-channel":
            return self.tensors()
        return {**self.tensors(), "block": self.block}


def _spread(scales: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """Block scales in a shape that broadcasts over the matrices."""
    for axis in (1, 2):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(block[axis - 1], axis).narrow(axis, 0, shape[axis])
    return scales


def _read_block(block: object) -> Block:
    expected = "two positive integers, such as (128, 128)"
    sides = read_pair("block", block, expected)
    if not all(is_integer(side) and side > 0 for side in sides):
        raise LabkitError(f"block is {block!r}: expected {expected}")
    return sides


def _read_parts(codes: Tensor, scales: Tensor | float) -> tuple[Tensor, Tensor]:
    codes = require_tensor("codes", codes, [E4M3])
    if isinstance(scales, Tensor) and scales.dtype == torch.float8_e8m0fnu:
        scales = decode_e8m0(scales.view(torch.uint8))
    scales = read_matrix_scales("scales", scales, codes)
    require_scales("scales", scales)
    return codes, scales


def from_block_parts(*, codes: Tensor, scales: Tensor, block: Block = (128, 128)) -> Fp8:
    codes, scales = _read_parts(codes, scales)
    lead, rows, columns = split_shape("codes", codes)
    block = _read_block(block)
    require_shape(f"scales (for blocks of {block})", scales, (*lead, ceil(rows / block[0]), ceil(columns / block[1])))
    return Fp8(as_stack(codes, lead), as_stack(scales, lead), block, "fp8-block")


def from_channel_parts(*, codes: Tensor, scales: Tensor) -> Fp8:
    codes, scales = _read_parts(codes, scales)
    lead, rows, columns = split_shape("codes", codes)
    require_shape("scales", scales, (*lead, rows, 1), (*lead, rows))
    return Fp8(as_stack(codes, lead), as_stack(scales.reshape(*lead, rows, 1), lead), (1, columns), "fp8-channel")


def from_tensor_parts(*, codes: Tensor, scales: Tensor | float) -> Fp8:
    codes, scales = _read_parts(codes, scales)
    lead, rows, columns = split_shape("codes", codes)
    require_shape("scales", scales, lead, (*lead, 1), (*lead, 1, 1))
    return Fp8(as_stack(codes, lead), as_stack(scales.reshape(*lead, 1, 1), lead), whole(rows, columns), "fp8-tensor")


def whole(rows: int, columns: int) -> Block:
    """The block that covers a matrix, even one of no rows."""
    return max(rows, 1), columns


def scale_for(amax: Tensor) -> Tensor:
    return divide(amax.float().clamp(min=AMAX_FLOOR), E4M3_MAX)


def block_scales(values: Tensor, block: Block, *, power_of_two: bool = False) -> Tensor:
    """The scales under which each block of [E, N, K] just fits."""
    experts, rows, columns = values.shape
    height, width = map(min, block, whole(rows, columns))  # so that an oversized block costs no padding
    padded = torch.nn.functional.pad(values.abs(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(experts, ceil(rows / height), height, ceil(columns / width), width)
    scales = scale_for(blocks.amax((2, 4)))
    return decode_e8m0(encode_e8m0(scales)) if power_of_two else scales


def encode(values: Tensor, scales: Tensor, block: Block, name: str) -> Fp8:
    """Quantize [E, N, K] under given scales."""
    codes = encode_e4m3(values.float() / _spread(scales, block, values.shape))
    return Fp8(codes.contiguous(), scales, block, name)


def quantize_blocks(values: Tensor, /, *, block: Block = (128, 128)) -> Fp8:
    block = _read_block(block)
    return encode(values, block_scales(values, block), block, "fp8-block")


def quantize_channels(values: Tensor, /) -> Fp8:
    block = (1, values.shape[2])
    return encode(values, block_scales(values, block), block, "fp8-channel")


def quantize_tensors(values: Tensor, /) -> Fp8:
    block = whole(*values.shape[1:])
    return encode(values, block_scales(values, block), block, "fp8-tensor")
