"""int4 and int8: W[n, k] = (q[n, k] - zero[n, g]) * scales[n, g], in compressed-tensors' layout.

q and the zero points are unsigned fields of int32 words, field 0 in the lowest bits. Symmetric weights store no
zero points: theirs is 2^(bits - 1). Column k is in group g = k // group_size, or g_idx[k] under act-order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from . import packing
from .checks import (
    as_python,
    as_stack,
    is_integer,
    read_flag,
    read_floats,
    read_pair,
    require_finite,
    require_multiple,
    require_shape,
    require_tensor,
    split_shape,
)
from .elements import AMAX_FLOOR, divide
from .encoding import Encoding, Packed, Shape
from .packing import WORD_BITS, join_fields, split_words

_EXPONENT_BITS = 0x7F80_0000  # of a float32
_BOOSTED = 2.0**127
_FP16_TOP_EXPONENT = 14
_SMALLEST_LEFT_OVER = 2.0**-64  # a token's scale multiplies it, within float32


def _plain_groups(columns: int, group_size: int, device: torch.device) -> Tensor:
    return torch.arange(columns, dtype=torch.int32, device=device) // group_size


def _take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    """matrices[e, n, columns[e, k]]"""
    return matrices.gather(2, columns.long()[:, None].expand(-1, matrices.shape[1], -1))


@dataclass(frozen=True, eq=False)
class Integer(Encoding):
    codes: Tensor  # int32 [E, N, K * bits / 32]
    scales: Tensor  # any float [E, N, G]
    zeros: Tensor | None  # int32 [E, ceil(N * bits / 32), G], packed along N; asymmetric only
    g_idx: Tensor | None  # int32 [E, K]; act-order only
    bits: int
    group_size: int

    @property
    def shape(self) -> Shape:
        experts, rows, words = self.codes.shape
        return experts, rows, words * WORD_BITS // self.bits

    def zero_points(self) -> Tensor:
        """uint8 [E, N, G]"""
        if self.zeros is None:
            return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)
        return split_words(self.zeros.mT, self.bits)[..., : self.shape[1]].mT

    def dequantize(self) -> Tensor:
        experts, _, columns = self.shape
        groups = self.g_idx
        if groups is None:
            groups = _plain_groups(columns, self.group_size, self.device).expand(experts, -1)
        levels = split_words(self.codes, self.bits).float().sub_(_take_columns(self.zero_points(), groups))
        return levels.mul_(_take_columns(self.scales.float(), groups))

    def parts(self) -> dict[str, Any]:
        last_group_is_whole = self.shape[2] % self.group_size == 0  # then the shapes tell the group size
        return self.tensors() if last_group_is_whole else {**self.tensors(), "block": (1, self.group_size)}

    def packed(self) -> "PackedIntegerCodes":
        _, rows, columns = self.shape
        fields = split_words(self.codes, self.bits)
        order = None
        if self.g_idx is not None:
            order = self.g_idx.argsort(dim=1, stable=True).int()
            fields = _take_columns(fields, order)
        codes = (packing.pack_fields(fields, self.bits), rows, columns)
        grouping = (order, self.bits, self.group_size)
        symmetric_int4 = self.bits == 4 and self.zeros is None and rows > 0
        if symmetric_int4 and self.scales.dtype == torch.bfloat16 and self.group_size % packing.TILE == 0:
            return PackedSymmetricInt4(*codes, *grouping, *_boost(self.scales))
        scales, left_over = _fit_to_fp16(self.scales, self.bits)
        narrow = scales.itemsize == 2
        scale_bits = scales.view(torch.int16).int() & 0xFFFF if narrow else 0
        return PackedInteger(
            *codes,
            *grouping,
            group_words=(self.zero_points().int() << 16 | scale_bits).mT.contiguous(),
            wide_scales=None if narrow else scales.mT.contiguous(),
            left_over=left_over,
            scale_dtype=self.scales.dtype,
            symmetric=self.zeros is None,
        )


@dataclass(frozen=True, eq=False)
class PackedIntegerCodes(Packed):
    """Columns are sorted by group, so under act-order a kernel's tokens must be put in the same order."""

    order: Tensor | None  # int32 [E, K], the original column at each packed position; act-order only
    bits: int
    group_size: int

    def _unpacked_with(self, scales: Tensor, zeros: Tensor | None) -> Integer:
        fields = packing.unpack_fields(self.words, self.bits, self.rows, self.columns)
        g_idx = None
        if self.order is not None:
            position = self.order.argsort(dim=1)
            fields = _take_columns(fields, position)
            g_idx = (position // self.group_size).int()
        return Integer(join_fields(fields, self.bits), scales.contiguous(), zeros, g_idx, self.bits, self.group_size)


@dataclass(frozen=True, eq=False)
class PackedInteger(PackedIntegerCodes):
    # int32 [E, G, N]: the zero point in the high half and a 16-bit scale in the low one. Anything narrower than a
    # word cannot be prefetched, and would drag the decoded tile through shared memory.
    group_words: Tensor
    wide_scales: Tensor | None  # [E, G, N]; float32 scales only
    left_over: Tensor  # float32 [E]: the power of two by which each matrix's scales were divided
    scale_dtype: torch.dtype
    symmetric: bool

    def unpacked(self) -> Integer:
        zeros = None if self.symmetric else join_fields(self.group_words >> 16, self.bits).mT.contiguous()
        scales = self.wide_scales
        if scales is None:
            scales = self.group_words.to(torch.int16).view(self.scale_dtype)
        return self._unpacked_with((scales.mT * self.left_over[:, None, None]).to(self.scale_dtype), zeros)


@dataclass(frozen=True, eq=False)
class PackedSymmetricInt4(PackedIntegerCodes):
    """The commonest kind, with BF16 scales, which the kernels decode in 9 instructions for 8 weights instead of 15.

    They read a code as its value times 2^-133. To undo that, the scales are boosted as far as BF16 allows.
    """

    scale_words: Tensor  # int32 [E, N/64, G, 32]: the boosted scales of two rows that are 8 apart, as a lane's are
    largest: Tensor  # float32 [E]: the power of two in each matrix's largest scale, which the boost makes 2^127

    def unpacked(self) -> Integer:
        by_pair = self.scale_words.view(torch.bfloat16).unflatten(3, (-1, packing.ROWS_APART, 2))
        boosted = by_pair.transpose(4, 5).flatten(3).mT.flatten(1, 2)[:, : self.rows]
        scales = boosted.double() * (self.largest.double() / _BOOSTED)[:, None, None]
        return self._unpacked_with(scales.bfloat16(), None)


def _largest_power(scales: Tensor) -> Tensor:
    """float32 [E]: the power of two in each matrix's largest scale."""
    floor = torch.finfo(torch.float32).smallest_normal
    amax = torch.nn.functional.pad(scales.flatten(1).abs().float(), (0, 1), value=floor).amax(1)
    return (amax.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _fit_to_fp16(scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Scales that take each matrix's largest weights to the top of FP16's range, and the factors left over.

    A matrix whose smallest scales would lose bits by that keeps its own.
    """
    left_over = (_largest_power(scales) / 2 ** (_FP16_TOP_EXPONENT - bits)).clamp(min=_SMALLEST_LEFT_OVER)[
        :, None, None
    ]
    fitted = (scales / left_over).to(scales.dtype)
    lossless = (fitted * left_over == scales).all((1, 2), keepdim=True)
    return fitted.where(lossless, scales), left_over.where(lossless, 1).flatten()


def _boost(scales: Tensor) -> tuple[Tensor, Tensor]:
    """The fields of `PackedSymmetricInt4`. Only exponents grow, so nothing is lost."""
    largest = _largest_power(scales)
    boosted = (scales.double() * (_BOOSTED / largest.double())[:, None, None]).bfloat16()
    by_row = packing.to_tiles(boosted, 1).squeeze(-1).unflatten(3, (-1, 2, packing.ROWS_APART))
    return by_row.transpose(4, 5).flatten(3).contiguous().view(torch.int32), largest


def _read_group_size(group_size: object, columns: int) -> int:
    size = as_python(group_size)
    if not is_integer(size) or not (size == -1 or size > 0):
        raise LabkitError(f"group_size is {group_size!r}: expected a positive integer, or -1 for whole rows")
    return columns if size == -1 else min(size, columns)


def read_g_idx(g_idx: object, experts: int, columns: int, group_size: int) -> Tensor:
    """[K] or [E, K] to int32 [E, K]. It must be a shuffle of k // group_size."""
    given = require_tensor("g_idx", g_idx, [torch.int32, torch.int64])
    require_shape("g_idx", given, (columns,), (experts, columns))
    if not (given.sort().values == _plain_groups(columns, group_size, given.device)).all():
        groups = ceil(columns / group_size)
        raise LabkitError(f"g_idx must put {group_size} columns in each of the groups 0 to {groups - 1}, in any order")
    return given.int().expand(experts, -1).clone(memory_format=torch.contiguous_format)


def from_parts(
    bits: int,
    /,
    *,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    block: Sequence[int] | None = None,
) -> Integer:
    codes = require_tensor("codes", codes, [torch.int32])
    lead, rows, words = split_shape("codes", codes)
    columns = words * WORD_BITS // bits
    scales = read_floats("scales", scales)
    groups = split_shape("scales", scales)[2]
    if block is None and columns % groups:
        raise LabkitError(f"{groups} groups do not divide {columns} columns: give block=(1, group_size)")
    height, width = (1, columns // groups) if block is None else read_pair("block", block, "(1, group_size)")
    if height != 1:
        raise LabkitError(f"block is {block!r}: expected (1, group_size)")
    group_size = _read_group_size(width, columns)
    require_shape("scales", scales, (*lead, rows, ceil(columns / group_size)))
    require_finite("scales", scales)  # some writers use negative scales, to put the longer side of the range to use
    if zeros is not None:
        zeros = require_tensor("zeros", zeros, [torch.int32])
        require_shape("zeros", zeros, (*lead, ceil(rows * bits / WORD_BITS), groups))
        zeros = as_stack(zeros, lead)
    codes = as_stack(codes, lead)
    if g_idx is not None:
        g_idx = read_g_idx(g_idx, len(codes), columns, group_size).to(codes.device)
    return Integer(codes, as_stack(scales, lead), zeros, g_idx, bits, group_size)


def quantize(
    bits: int, values: Tensor, /, *, group_size: int = 128, symmetric: bool = True, g_idx: Tensor | None = None
) -> Integer:
    """Round to nearest. Scales take the dtype of `values`, as they do in a checkpoint."""
    experts, _, columns = values.shape
    require_multiple(f"int{bits}", columns, WORD_BITS // bits)
    group_size = _read_group_size(group_size, columns)
    symmetric = read_flag("symmetric", symmetric)
    weights = by_group = values.float()
    groups = _plain_groups(columns, group_size, values.device).expand(experts, -1)
    if g_idx is not None:
        groups = g_idx = read_g_idx(g_idx, experts, columns, group_size).to(values.device)
        by_group = _take_columns(weights, g_idx.argsort(dim=1))
    by_group = torch.nn.functional.pad(by_group, (0, -columns % group_size)).unflatten(2, (-1, group_size))

    top = 2**bits - 1
    low = by_group.amin(3).clamp(max=0)
    high = by_group.amax(3).clamp(min=0)
    half_range = torch.maximum(high, -low) if symmetric else high / 2 - low / 2
    limits = torch.finfo(values.dtype)
    smallest_scale = limits.smallest_normal * limits.eps
    scales = divide(half_range.clamp(min=AMAX_FLOOR), top / 2).clamp(min=smallest_scale).to(values.dtype)
    steps = scales.float()
    zero_points = torch.full_like(steps, 2 ** (bits - 1)) if symmetric else (-low / steps).round().clamp(0, top)

    fields = (weights / _take_columns(steps, groups)).round() + _take_columns(zero_points, groups)
    zeros = None if symmetric else join_fields(zero_points.mT, bits).mT.contiguous()
    return Integer(join_fields(fields.clamp(0, top), bits), scales, zeros, g_idx, bits, group_size)
