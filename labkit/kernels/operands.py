"""A GEMM's two operands: from a weight in any format, and from tokens, to what a kernel takes."""

import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import gcd
from statistics import fmean
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Projection
from ..errors import LabkitError
from ..formats import nvfp4, packing
from ..formats.act_quant import PER_TOKEN, ActQuant
from ..formats.elements import E4M3
from ..formats.encoding import Encoding, Packed
from ..formats.fp8 import Fp8
from ..formats.integer import PackedInteger, PackedIntegerCodes, PackedSymmetricInt4
from ..formats.mx import PackedMxfp4, PackedMxfp8
from ..formats.plain import Plain
from ..formats.tensor import packed
from . import act_quant, dequant
from .config import DECODE_SIDE, FIRST_WITH_FP8, FP8_GROUP, HOPPER, Card, GemmShape, Kind, wide_depth
from .copies import contiguous, gather_sorted, in_terms, in_weight_order
from .launch import card_of
from .permute import Plan
from .scaling import Grid, Scaling, Tokens, Weights

_SHALLOWEST_DOT = 16
_SHALLOWEST_FP8_DOT = 32
_SHALLOWEST_FP4_DOT = 64
_TMA_ALIGNMENT = 16  # bytes
_NVFP4_BYTES = 1 / 2 + 1 / nvfp4.BLOCK

_FP4_PAIRS = torch.uint8  # as the dtype of a dot
FLOAT32_TERMS = 3  # in bfloat16, whose sum is all of a float32

_TRITON_DTYPES = {
    _FP4_PAIRS: tl.uint8,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    E4M3: tl.float8e4nv,
}


@dataclass(frozen=True, eq=False)
class Scales:
    """values[expert, row // block[0], k // block[1]], before a tile is known."""

    values: Tensor
    block: tuple[int, int]
    paired: bool = False  # as in Grid

    @property
    def k_divides(self) -> int:
        return self.block[1] if self.values.shape[2] > 1 else 0

    def grid(self, first_row: int = 0, tile_rows: int = 0) -> Grid:
        """Given where a matrix's tiles start and how tall they are, it notices when each lies within one block."""
        one_row = self.values.shape[1] == 1 and not self.paired
        aligned = tile_rows > 0 and self.block[0] % tile_rows == 0 and first_row % tile_rows == 0
        return Grid(
            data=self.values,
            expert_stride=self.values.stride(0) if len(self.values) > 1 else 0,
            row_stride=0 if one_row else self.values.stride(1),
            block_rows=1 if one_row else self.block[0],
            BLOCK_COLUMNS=tl.constexpr(self.block[1]),
            COLUMN_STRIDE=tl.constexpr(self.values.stride(2) if self.k_divides else 1),
            UNIFORM=tl.constexpr((one_row or aligned) and not self.paired),
            PAIRED=tl.constexpr(self.paired),
        )


# Weights


class _Stack(NamedTuple):
    """One format's answers to what a GEMM asks of its matrices."""

    codes: Tensor
    dequantize: triton.JITFunction  # from dequant.py
    layout: tuple
    exact_in: torch.dtype  # the cheapest dtype in which dequantization rounds nothing. E4M3 stands for either FP8
    bytes_per_weight: float
    shallowest: int  # the fewest columns that a step can take
    k_divides: int = 0  # what a step's columns must divide; 0 for no such limit
    each_step: tuple[Scales, ...] = ()
    at_end: tuple[Scales, ...] = ()
    gain: float = 1.0
    fp16_boost: float = 1.0  # a factor that `dequantize` puts in if the dots are in FP16
    words_per_tile: int = 0  # of scales, for each row of a packed tile
    column_order: tuple[Tensor, ...] = ()  # of one [E, K], if the tokens' columns must be put in another order


def _row_major(codes: Tensor, exact_in: torch.dtype, **more: Any) -> _Stack:
    codes = codes if codes.stride(2) == 1 else codes.contiguous()
    layout = dequant.Strides(*codes.stride()[:2])
    return _Stack(codes, dequant.by_pointers, layout, exact_in, codes.itemsize, _SHALLOWEST_DOT, **more)


def _packed(
    stack: Packed, dequantize: triton.JITFunction, layout: tuple, exact_in: torch.dtype, words: int = 1, **more: Any
) -> _Stack:
    padded_columns = stack.words.shape[2] * packing.TILE
    weight_bytes = (stack.words[0, 0, 0, 0].nbytes + words * stack.words.itemsize) / packing.TILE
    sizes = weight_bytes, packing.TILE, padded_columns
    return _Stack(stack.words, dequantize, layout, exact_in, *sizes, words_per_tile=words, **more)


def _by_row(values: Tensor, stack: Encoding) -> Scales:
    """From one value for each expert, [E], or for each of their rows."""
    return Scales(values.reshape(len(values), -1, 1), (1, stack.shape[2]))


def _plain(stack: Plain) -> _Stack:
    return _row_major(stack.codes, stack.codes.dtype)


def _fp8(stack: Fp8) -> _Stack:
    scales = Scales(stack.scales, stack.block)
    if stack.name == "fp8-channel":
        return _row_major(stack.codes, torch.bfloat16, at_end=(scales,))
    return _row_major(stack.codes, torch.bfloat16, k_divides=scales.k_divides, each_step=(scales,))


def _nvfp4(stack: nvfp4.PackedNvfp4) -> _Stack:
    layout = dequant.BlockScaledLayout(stack.scale_words, row_tiles=stack.words.shape[1])
    at_end = (_by_row(stack.global_scale, stack),)
    return _packed(stack, dequant.nvfp4, layout, torch.bfloat16, at_end=at_end, gain=nvfp4.LEFT_OVER)


def _nvfp4_as_stored(stack: nvfp4.Nvfp4) -> _Stack:
    codes, scales = (each if each.stride(2) == 1 else each.contiguous() for each in (stack.codes, stack.scales))
    strides = (dequant.Strides(*each.stride()[:2]) for each in (codes, scales))
    layout = dequant.StoredNvfp4Layout(scales.view(torch.uint8), *strides)
    at_end = (_by_row(stack.global_scale, stack),)
    return _Stack(codes, dequant.stored_nvfp4, layout, torch.bfloat16, _NVFP4_BYTES, _SHALLOWEST_FP4_DOT, at_end=at_end)


def _mxfp4(stack: PackedMxfp4) -> _Stack:
    layout = dequant.BlockScaledLayout(stack.scale_words, row_tiles=stack.words.shape[1])
    at_end = (_by_row(stack.left_over, stack),)
    boost = dequant.MXFP4_FP16_BOOST.value
    return _packed(stack, dequant.mxfp4, layout, torch.bfloat16, at_end=at_end, fp16_boost=boost)


def _mxfp8(stack: PackedMxfp8) -> _Stack:
    layout = dequant.BlockScaledLayout(stack.scale_words, row_tiles=stack.words.shape[1])
    return _packed(stack, dequant.mxfp8, layout, torch.bfloat16, at_end=(_by_row(stack.left_over, stack),))


def _column_order(stack: PackedIntegerCodes) -> tuple[Tensor, ...]:
    return () if stack.order is None else (stack.order,)


def _symmetric_int4(stack: PackedSymmetricInt4) -> _Stack:
    return _packed(
        stack,
        dequant.symmetric_int4,
        dequant.SymmetricInt4Layout(stack.scale_words, stack.words.shape[1], tl.constexpr(stack.group_size)),
        torch.float16,  # three bits of a level, and eight of its scale
        at_end=(_by_row(stack.largest, stack),),
        gain=dequant.SYMMETRIC_INT4_LEFT_OVER,
        fp16_boost=dequant.SYMMETRIC_INT4_FP16_BOOST.value,
        column_order=_column_order(stack),
    )


def _symmetric_int4_levels(stack: PackedSymmetricInt4) -> _Stack:
    """Each group's scale is applied to its dot."""
    weights = _symmetric_int4(stack)
    return weights._replace(
        dequantize=dequant.symmetric_int4_levels,
        exact_in=torch.bfloat16,
        k_divides=gcd(weights.k_divides, stack.group_size),
        each_step=(Scales(stack.scale_words, (packing.TILE, stack.group_size), paired=True),),
        gain=1 / 2,  # the boost of 2^127, less PAIRED_SCALES_BOOST
    )


def _integer(stack: PackedInteger, exactly: bool = False) -> _Stack:
    """A row that is one group has its scale applied to the sum, so that its levels go to the dot as they are.

    To be multiplied `exactly`, weights in groups have each group's scale applied to its dot.
    """
    by_row = stack.group_words.shape[1] == 1
    few_bits = stack.bits == 4 and stack.symmetric and stack.scale_dtype == torch.bfloat16
    by_step = exactly and not by_row and stack.group_size % packing.TILE == 0
    as_levels = by_row or by_step
    wide_scales: tuple[Tensor, ...] = () if stack.wide_scales is None else (stack.wide_scales,)
    words_are_scales = bool(wide_scales) and stack.symmetric
    layout = dequant.IntegerLayout(
        group_words=wide_scales[0].view(torch.int32) if words_are_scales else stack.group_words,
        wide_scales=() if words_are_scales or as_levels else wide_scales,
        row_tiles=stack.words.shape[1],
        rows=stack.rows,
        BITS=tl.constexpr(stack.bits),
        GROUP_SIZE=tl.constexpr(stack.group_size),
        SCALE_DTYPE=tl.constexpr(tl.bfloat16 if as_levels else _TRITON_DTYPES[stack.scale_dtype]),
        SCALES=tl.constexpr(not as_levels),
        WORDS_ARE_SCALES=tl.constexpr(words_are_scales),
    )
    exact_in = torch.bfloat16 if by_step else torch.float16 if by_row or few_bits else torch.float32
    at_end = (_by_row(stack.left_over, stack),)
    words = 2 if stack.group_size % packing.TILE else 1
    weights = _packed(stack, dequant.integer, layout, exact_in, words, at_end=at_end, column_order=_column_order(stack))
    if not as_levels:
        return weights
    values = stack.group_words.view(stack.scale_dtype)[..., ::2] if stack.wide_scales is None else stack.wide_scales
    scales = Scales(values.mT, (1, stack.group_size))
    if by_row:
        return weights._replace(at_end=(*at_end, scales))
    return weights._replace(each_step=(scales,), k_divides=gcd(weights.k_divides, stack.group_size))


def _integers_in_bfloat16(weights: PackedInteger | PackedSymmetricInt4) -> _Stack:
    """As levels, if their scales can wait for the dots. Otherwise only float32 holds them."""
    if isinstance(weights, PackedSymmetricInt4):
        return _symmetric_int4_levels(weights)
    stack = _integer(weights, exactly=True)
    return stack._replace(exact_in=torch.bfloat16) if weights.group_words.shape[1] == 1 else stack


def _int4_in_e4m3(stack: PackedInteger | PackedSymmetricInt4) -> _Stack:
    """e4m3 holds every level, and each group's scale is applied to its dot."""
    gain = dequant.E4M3_LEVELS_LEFT_OVER
    if isinstance(stack, PackedInteger):
        weights = _integer(stack, exactly=True)._replace(dequantize=dequant.int4_in_e4m3, gain=gain)
    else:
        levels = _symmetric_int4_levels(stack)
        weights = levels._replace(dequantize=dequant.symmetric_int4_in_e4m3, gain=gain * levels.gain)
    return weights._replace(exact_in=E4M3, k_divides=FP8_GROUP)


def _mxfp4_in_e5m2(stack: PackedMxfp4) -> _Stack:
    return _mxfp4(stack)._replace(
        dequantize=dequant.mxfp4_in_e5m2, exact_in=E4M3, gain=dequant.E5M2_WEIGHTS_LEFT_OVER, k_divides=FP8_GROUP
    )


def _suits_fp8_cores(weights: PackedIntegerCodes | PackedMxfp4, how: ActQuant) -> bool:
    """W4A8, in the forms that the tuned GEMMs take. Others would always get the generic one's narrow tiles."""
    if how.format != "fp8" or weights.shape[2] % packing.TILE or card_of(weights.device).capability != HOPPER:
        return False
    if isinstance(weights, PackedMxfp4):
        # Any other scales need no dots of their own in 16 bits, which then are quicker.
        return weights.fits_e5m2 and how.static_scale is None and not how.power_of_two
    fits_a_word = not isinstance(weights, PackedInteger) or weights.wide_scales is None or weights.symmetric
    return weights.bits == 4 and weights.order is None and weights.group_size % FP8_GROUP == 0 and fits_a_word


_STACKS: dict[type, Callable[[Any], _Stack]] = {
    Plain: _plain,
    Fp8: _fp8,
    nvfp4.PackedNvfp4: _nvfp4,
    nvfp4.Nvfp4: _nvfp4_as_stored,
    PackedMxfp4: _mxfp4,
    PackedMxfp8: _mxfp8,
    PackedSymmetricInt4: _symmetric_int4,
}


def _stack_of(weights: Encoding, how: ActQuant, *, float32_tokens: bool = False) -> _Stack:
    """Weights on a GPU are already packed. On the CPU, for the interpreter, they are packed at each call."""
    if not (isinstance(weights, nvfp4.Nvfp4) and card_of(weights.device).capability // 10 in nvfp4.BLACKWELL):
        weights = packed(weights)
    if isinstance(weights, PackedInteger | PackedSymmetricInt4) and _suits_fp8_cores(weights, how):
        return _int4_in_e4m3(weights)
    if isinstance(weights, PackedMxfp4) and _suits_fp8_cores(weights, how):
        return _mxfp4_in_e5m2(weights)
    if isinstance(weights, PackedInteger | PackedSymmetricInt4) and how.format == "none" and float32_tokens:
        return _integers_in_bfloat16(weights)
    if isinstance(weights, PackedInteger):
        # Float16 rounds an integer weight by less than an FP8 tensor core rounds its sums. Other tokens need more.
        return _integer(weights, exactly=how.format not in ("none", "fp8"))
    return _STACKS[type(weights)](weights)


def _bytes_unless(dtype: torch.dtype, values: Tensor) -> Tensor:
    """e4m3 that is to be widened travels as bytes, because sm_80 rejects the type."""
    return values.view(torch.uint8) if values.dtype == E4M3 != dtype else values


def suits_tma(codes: Tensor, card: Card) -> bool:
    strides = [stride * codes.itemsize for stride in codes.stride()[:2]]
    aligned = all(offset % _TMA_ALIGNMENT == 0 for offset in (codes.data_ptr(), *strides))
    return card.capability >= HOPPER and aligned and 0 not in strides


# Tokens


class Form(NamedTuple):
    """What is known of a GEMM's tokens before they exist, which is enough to choose tiles by."""

    dtype: torch.dtype
    quantized: bool
    k_divides: int  # the length of a run with one scale; 0 if a token has no more than one
    for_w4a8: bool = False  # the columns are in the order of `dequant.in_byte_order`
    terms: int = 1  # of which each value is the sum


class Input(NamedTuple):
    values: Tensor  # [rows, K]
    pairs_per_row: int
    scales: tuple[Scales, ...] = ()  # whose rows are pairs
    is_sorted: bool = False  # whether the rows, and the scales' rows, are the plan's sorted places instead
    quantizer: tuple[act_quant.Quantizer, ...] = ()  # of one, if the decode GEMM is to quantize the values itself
    just_made: bool = False  # by this call's first GEMM, which started after the weights and the plan were written
    ready: int = 0  # the rows of the experts below this are written before the next kernel starts
    block_scales: tuple[Tensor, ...] = ()  # of one [rows, K / 16], if `values` is [rows, K / 2] pairs of FP4 codes
    low_terms: tuple[Tensor, ...] = ()  # each [rows, K], if the form has several terms

    @property
    def form(self) -> Form:
        return Form(self.values.dtype, bool(self.scales), sum(each.k_divides for each in self.scales))

    def sorted_by(self, plan: Plan) -> "Input":
        values = gather_sorted(self.values, self.pairs_per_row, plan)
        return Input(values, 1, tuple(_sorted_scales(each, plan) for each in self.scales), is_sorted=True)


def _sorted_scales(scales: Scales, plan: Plan) -> Scales:
    shared_by_all_tokens = scales.values.shape[1] == 1
    if shared_by_all_tokens:
        return scales
    pairs_per_row, columns = scales.block
    return Scales(gather_sorted(scales.values[0], pairs_per_row, plan)[None], (1, columns))


def _form_of(dtype: torch.dtype, projection: Projection, stack: _Stack, in_fp4: bool) -> Form:
    """Quantized tokens are emulated in 16 bits, unless tensor cores take them."""
    how = projection.act_quant
    if in_fp4:
        return Form(_FP4_PAIRS, quantized=True, k_divides=0)
    if how.format == "none" and (dtype, stack.codes.dtype) == (torch.float16, torch.bfloat16):
        return Form(torch.bfloat16, quantized=False, k_divides=0, terms=2)
    if how.format == "none" and (dtype, stack.exact_in) == (torch.float32, torch.bfloat16):
        return Form(torch.bfloat16, quantized=False, k_divides=0, terms=FLOAT32_TERMS)
    if how.format == "none":
        return Form(dtype, quantized=False, k_divides=0)
    in_groups = how.static_scale is None and how.group_size != PER_TOKEN
    group = how.group_size if in_groups and how.group_size < projection.columns else 0
    if stack.exact_in == E4M3:
        return Form(E4M3, quantized=True, k_divides=group, for_w4a8=True)
    if how.format == "fp8" and stack.codes.dtype == E4M3:
        return Form(E4M3, quantized=True, k_divides=group)
    is_close_enough = how.format == "fp8" and stack.codes.dtype == torch.int32 and stack.exact_in == torch.float32
    in_fp16 = stack.exact_in == torch.float16 or is_close_enough
    return Form(
        torch.float16 if in_fp16 else torch.bfloat16, quantized=True, k_divides=0 if how.power_of_two else group
    )


def _quantize(source: Tensor, pairs_per_row: int, how: ActQuant, form: Form, beside_sort: bool) -> Input:
    if form.terms > 1:
        high, *lower = in_terms(source, form.terms)
        return Input(high, pairs_per_row, low_terms=tuple(lower))
    if not form.quantized and source.dtype == form.dtype:
        return Input(contiguous(source), pairs_per_row)
    if form.dtype == E4M3:
        return _from_fp8(act_quant.to_fp8(source, how, beside_sort=beside_sort, for_w4a8=form.for_w4a8), pairs_per_row)
    if form.dtype == _FP4_PAIRS:
        return _from_nvfp4(act_quant.to_nvfp4(source, how, beside_sort=beside_sort), pairs_per_row)
    values, left = act_quant.to_16_bits(source, how, form.dtype, beside_sort=beside_sort)
    scales = () if left is None else (Scales(left[None], (pairs_per_row, form.k_divides or values.shape[1])),)
    return Input(values, pairs_per_row, scales)


def from_quantized(tokens: Encoding, projection: Projection, in_fp4: bool) -> Input:
    """For tokens that the caller has quantized, in any format."""
    tokens = tokens.unpacked()
    if isinstance(tokens, Fp8):
        as_they_are, weights = _from_fp8(tokens, 1), _stack_of(projection.stack, ActQuant())
        group = as_they_are.form.k_divides
        # A step can have one scale only if it lies within a group, in the weights' order of columns.
        if group == 0 or (group % weights.shallowest == 0 and not weights.column_order):
            return as_they_are
    if isinstance(tokens, nvfp4.Nvfp4):
        as_codes = _from_nvfp4(tokens, 1)
        return as_codes if in_fp4 else Input(tokens.block_values()[0].bfloat16(), 1, as_codes.scales)
    return Input(tokens.dequantize()[0], 1)


def _from_fp8(tokens: Fp8, pairs_per_row: int) -> Input:
    rows, columns = tokens.block
    return Input(tokens.codes[0], pairs_per_row, (Scales(tokens.scales, (rows * pairs_per_row, columns)),))


def _from_nvfp4(tokens: nvfp4.Nvfp4, pairs_per_row: int) -> Input:
    scales = Scales(tokens.global_scale.reshape(1, -1, 1), (pairs_per_row, tokens.shape[2]))
    block_scales = tokens.scales[0].view(torch.uint8).contiguous()
    return Input(tokens.codes[0].contiguous(), pairs_per_row, (scales,), block_scales=(block_scales,))


# The two together


class _Matrix(NamedTuple):
    projection: Projection
    stack: _Stack
    form: Form  # of its tokens
    dtype: torch.dtype  # of its dots

    @property
    def splits_weights(self) -> bool:
        """Whether each goes to the dots as the sum of two bfloat16 terms."""
        return (self.form.dtype, self.dtype) == (torch.bfloat16, torch.float32)

    @property
    def has_terms(self) -> bool:
        return self.splits_weights or self.form.terms > 1


class Gemm:
    """One or two projections of the same input, which one launch computes.

    The input has `input_dtype`. Unless a projection quantizes it, the GEMM takes it as `tokens`: a dtype, or the form
    of what the caller has quantized. `in_fp4` is for FP4 tensor cores: see native_fp4.py.
    """

    def __init__(
        self,
        projections: Sequence[Projection],
        input_dtype: torch.dtype,
        tokens: torch.dtype | Form,
        out_dtype: torch.dtype,
        in_fp4: bool,
    ) -> None:
        first = projections[0]
        card = card_of(first.stack.device)
        hows = {each.stack: ActQuant() if isinstance(tokens, Form) else each.act_quant for each in projections}
        by_weights = {each: _stack_of(each, how, float32_tokens=tokens == torch.float32) for each, how in hows.items()}
        stacks = [by_weights[each.stack] for each in projections]
        forms = [
            tokens if isinstance(tokens, Form) else _form_of(tokens, projection, stack, in_fp4)
            for projection, stack in zip(projections, stacks, strict=True)
        ]
        k_divides = _common_depth(stacks, forms)
        self._matrices = [
            _Matrix(projection, stack, form, _dot_dtype(stack, form, k_divides, card))
            for projection, stack, form in zip(projections, stacks, forms, strict=True)
        ]
        if any(each.has_terms for each in self._matrices):
            # A step adds one term's dot after another's, so every batch takes the depth that suits the widest.
            k_divides = gcd(k_divides, wide_depth(fmean(each.bytes_per_weight for each in stacks)))
        self._token_readers = self._matrices[:1] if _can_share_tokens(self._matrices) else self._matrices
        kind = _kind(self._matrices, len(self._token_readers))
        act_order = any(each.column_order for each in stacks)
        in_fp8_groups = replace(first.act_quant, power_of_two=False) == ActQuant("fp8", FP8_GROUP)
        self.out_dtype = out_dtype
        self.words_per_tile = stacks[0].words_per_tile
        self.shape = GemmShape(
            kind=kind,
            matrices=len(projections),
            n=first.rows,
            k=first.columns,
            k_divides=k_divides,
            shallowest=max(
                max(each.stack.shallowest, _SHALLOWEST_FP8_DOT if each.dtype == E4M3 else 0) for each in self._matrices
            ),
            weight_bytes=sum(each.bytes_per_weight for each in stacks),
            token_bytes=sum(
                _NVFP4_BYTES if in_fp4 else each.form.terms * each.form.dtype.itemsize for each in self._token_readers
            ),
            output_bytes=out_dtype.itemsize,
            widens_tokens=any(each.form.dtype != each.dtype for each in self._matrices),
            input_as_it_is=forms[0] == Form(input_dtype, quantized=False, k_divides=0) and not act_order,
            input_in_fp8_groups=in_fp8_groups and first.columns % FP8_GROUP == 0,
            input_in_fp8=forms[0].dtype == E4M3 and forms[0].k_divides in (0, FP8_GROUP) and k_divides % FP8_GROUP == 0,
            act_order=act_order,
            not_sm90=_why_not_sm90(self._matrices, len(self._token_readers), kind, k_divides, card),
        )

    def of_outputs(self, outputs: slice) -> "Gemm":
        """The GEMM that has only these rows of each matrix."""
        part, count = copy(self), outputs.stop - outputs.start
        part.shape, part._matrices = self.shape._replace(n=count), []
        for matrix in self._matrices:
            whole = matrix.projection
            bias = None if whole.bias is None else whole.bias[:, outputs]
            rows = replace(whole, first_row=whole.first_row + outputs.start, rows=count, bias=bias)
            part._matrices.append(matrix._replace(projection=rows))
        return part

    def quantize(self, source: Tensor, pairs_per_row: int, *, beside_sort: bool = False) -> list[Input]:
        """Each matrix's input; just one for matrices that can share it."""
        return [
            _quantize(source, pairs_per_row, projection.act_quant, form, beside_sort)
            for projection, _, form, _ in self._token_readers
        ]

    def leave_unquantized(self, source: Tensor, pairs_per_row: int) -> list[Input]:
        """Likewise, for programs that quantize their own tokens."""
        [(projection, _, form, _)] = self._token_readers
        how = act_quant.quantizer_for(
            projection.act_quant, source.device, in_groups=form.k_divides > 0, for_w4a8=form.for_w4a8
        )
        return [Input(source, pairs_per_row, quantizer=(how,))]

    def tokens(self, inputs: Sequence[Input], plan: Plan) -> tuple[Tokens, ...]:
        """The kernel's argument. Under act-order that takes a launch."""
        tokens = []
        for source, matrix in zip(inputs, self._token_readers, strict=True):
            terms, pairs_per_row, scales = [source.values, *source.low_terms], source.pairs_per_row, source.scales
            for order in matrix.stack.column_order:
                terms = [
                    in_weight_order(each, pairs_per_row, order, plan, is_sorted=source.is_sorted) for each in terms
                ]
                pairs_per_row = 1
            each_step = tuple(each.grid() for each in scales if each.k_divides)
            at_end = tuple(each.grid() for each in scales if not each.k_divides)
            values, scaling = _bytes_unless(matrix.dtype, terms[0]), Scaling(each_step, at_end)
            tokens.append(Tokens(values, pairs_per_row, scaling, source.block_scales, tuple(terms[1:])))
        return tuple(tokens)

    def weights(self, tile_rows: int) -> list[tuple[Tensor, Weights]]:
        """Each matrix's codes, and the rest of the kernel's argument."""
        return [_weights(matrix, tile_rows) for matrix in self._matrices]


def _weights(matrix: _Matrix, tile_rows: int) -> tuple[Tensor, Weights]:
    projection, stack, _, dtype = matrix
    codes, bias = _bytes_unless(dtype, stack.codes), projection.bias
    return codes, Weights(
        dequantize=dequant.nvfp4_codes if dtype == _FP4_PAIRS else stack.dequantize,
        layout=stack.layout,
        first_row=projection.first_row,
        scaling=Scaling(
            each_step=tuple(each.grid(projection.first_row, tile_rows) for each in stack.each_step),
            at_end=tuple(each.grid(projection.first_row, tile_rows) for each in stack.at_end),
        ),
        gain=stack.gain / stack.fp16_boost if dtype == torch.float16 else stack.gain,
        biases=() if bias is None else (Scales(bias[:, :, None], (1, projection.columns)).grid(),),
        DTYPE=tl.constexpr(_TRITON_DTYPES[dtype]),
        IN_REGISTERS=tl.constexpr(codes.dtype != dtype or dtype == torch.float32),
    )


def _common_depth(stacks: Sequence[_Stack], forms: Sequence[Form]) -> int:
    """What a step's depth must divide to suit every operand."""
    k_divides = gcd(*(each.k_divides for each in stacks), *(each.k_divides for each in forms))
    shallowest = max(each.shallowest for each in stacks)
    if k_divides % shallowest:
        need = f"scales that change at multiples of {shallowest} columns, not of {k_divides}"
        raise LabkitError(f'for these weights the kernels need {need}: use backend="torch"')
    return k_divides


def _dot_dtype(stack: _Stack, form: Form, k_divides: int, card: Card) -> torch.dtype:
    """Plain tokens set the dtype. Quantized ones are exact in any, and then the weights must be too: an error of one
    16-bit step in the first GEMM would flip many of the codes that enter the second.

    Plain weights are never narrowed to float16, which lacks their range.
    """
    if not form.quantized:
        return torch.float32 if (form.dtype, stack.codes.dtype) == (torch.float16, torch.float32) else form.dtype
    both_fp8 = stack.codes.dtype == form.dtype == E4M3
    if both_fp8 and card.capability < FIRST_WITH_FP8:
        warnings.warn("This GPU has no FP8 tensor cores, so FP8 is emulated: exact, but at BF16's rate.", stacklevel=1)
    elif both_fp8 and k_divides % _SHALLOWEST_FP8_DOT == 0:
        return E4M3
    return form.dtype if form.dtype in (torch.float16, _FP4_PAIRS) else stack.exact_in


def _can_share_tokens(matrices: Sequence[_Matrix]) -> bool:
    first, last = matrices[0], matrices[-1]
    orders = {tuple(map(Tensor.data_ptr, each.stack.column_order)) for each in matrices}  # see `share_order`
    return (
        len(orders) == 1
        and (first.dtype, first.form) == (last.dtype, last.form)
        and first.projection.act_quant == last.projection.act_quant
    )


def _kind(matrices: Sequence[_Matrix], token_operands: int) -> Kind:
    dtypes = {each.dtype for each in matrices}
    if _FP4_PAIRS in dtypes:
        return Kind.FP4
    if any(each.dtype == torch.float32 and not each.splits_weights for each in matrices):
        return Kind.FLOAT32
    if all(each.stack.codes.dtype == each.dtype == E4M3 for each in matrices):
        return Kind.FP8
    has_scales = any(each.stack.each_step or each.form.k_divides for each in matrices)
    if E4M3 in dtypes or has_scales or any(each.form.terms == FLOAT32_TERMS for each in matrices):
        return Kind.SCALED
    dequantized = [each.stack.codes.dtype != each.dtype or each.splits_weights for each in matrices]
    if not any(dequantized):
        return Kind.DIRECT
    return Kind.DEQUANT if all(dequantized) and token_operands == 1 else Kind.DEQUANT_APART


def _why_not_sm90(matrices: Sequence[_Matrix], token_operands: int, kind: Kind, k_divides: int, card: Card) -> str:
    if kind == Kind.FP4:
        return f"FP4 is on the tensor cores of sm_{card.capability}, whose tiles have been compiled but never timed"
    if card.interpreted:
        return "the tuned GEMMs do not run in Triton's interpreter"
    if card.capability != HOPPER:
        return f"the tuned GEMMs are for Hopper (sm_90), and this card is sm_{card.capability}"
    first, last = matrices[0].stack, matrices[-1].stack
    if token_operands > 1 or first.dequantize is not last.dequantize or first.bytes_per_weight != last.bytes_per_weight:
        return "gate and up differ in their format, or each has its own order of columns"
    if kind == Kind.FLOAT32:
        return "the dots are in float32"
    if any(each.form.terms == FLOAT32_TERMS for each in matrices):
        return "the tokens are float32, so each product takes three dots"
    if any(each.has_terms for each in matrices):
        return "no 16-bit dtype holds both the weights and the activations, so each product takes two dots"
    if kind == Kind.DEQUANT_APART or any(each.form.dtype != each.dtype for each in matrices):
        return "no tuned GEMM multiplies these weights by these activations"
    # The prefill GEMM stages one scale of each token for a step of converted weights.
    run = FP8_GROUP if kind == Kind.SCALED and matrices[0].form.k_divides else packing.TILE
    if kind.scales_steps and k_divides % run:
        return f"scales change every {k_divides} columns, and not every {run}"
    return next(filter(None, (_why_not_sm90_matrix(each, card) for each in matrices)), "")


def _why_not_sm90_matrix(matrix: _Matrix, card: Card) -> str:
    projection, stack, layout = matrix.projection, matrix.stack, matrix.stack.layout
    if projection.columns % packing.TILE:
        return f"K is {projection.columns}, which is no multiple of {packing.TILE}"
    if isinstance(layout, dequant.Strides):
        if stack.codes.dtype == torch.float32:
            return "the weights are float32"
        # TMA must see all the experts' rows as one matrix.
        if layout.row != projection.columns or layout.expert % projection.columns or not suits_tma(stack.codes, card):
            return "the weights' rows are strided or unaligned"
        if not all(each.grid(projection.first_row, DECODE_SIDE).UNIFORM for each in stack.each_step):
            return f"FP8 scales change within {DECODE_SIDE} rows"
        return ""
    if projection.first_row % packing.TILE:
        return f"up starts at row {projection.first_row} of w1, which is no multiple of {packing.TILE}"
    if isinstance(layout, dequant.IntegerLayout):  # each row of a tile brings a word for each of one or two groups
        has_wide_scales = layout.wide_scales or any(each.values.dtype == torch.float32 for each in stack.each_step)
        if has_wide_scales and not layout.WORDS_ARE_SCALES.value:
            return "integer groups have both zero points and float32 scales"
        if layout.GROUP_SIZE.value % (packing.TILE // 2):
            return f"integer groups are no multiple of {packing.TILE // 2}"
    return ""
