"""A GEMM's input, rounded as its matrix asks, in the form that the GEMM reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.act_quant import PER_TOKEN, ActQuant
from ..formats.elements import E4M3
from ..formats.encoding import Encoding
from ..formats.fp8 import Fp8
from ..formats.nvfp4 import Nvfp4
from . import quantizers
from .moving import contiguous, in_sorted_order
from .operands import Scaling, Tokens
from .schedules import Plan
from .weights import Decoding, Scales, bytes_unless


class Form(NamedTuple):
    """What is known of tokens before they exist, which is enough to choose tiles by."""

    dtype: torch.dtype
    rounded: bool
    depth_divides: int  # the length of a run with one scale; 0 if a token has no more than one


class Prepared(NamedTuple):
    values: Tensor  # [rows, K]
    pairs_per_row: int
    scales: tuple[Scales, ...] = ()  # whose rows are pairs; none if the tokens are as they came
    is_sorted: bool = False  # whether the rows, and the scales' rows, are the schedule's places instead
    awaits_rounding: bool = False  # to FP8, which the streaming GEMM will do
    just_made: bool = False  # by this call's first GEMM, which started after the weights and the plan were written
    ready: int = 0  # the rows of the experts below this are written before the next kernel starts

    @property
    def form(self) -> Form:
        return Form(self.values.dtype, bool(self.scales), sum(each.depth_divides for each in self.scales))

    def operand(self, dtype: torch.dtype) -> Tokens:
        each_step = tuple(each.grid() for each in self.scales if each.depth_divides)
        at_end = tuple(each.grid() for each in self.scales if not each.depth_divides)
        return Tokens(bytes_unless(dtype, self.values), self.pairs_per_row, Scaling(each_step, at_end))

    def sorted_by(self, plan: Plan) -> "Prepared":
        values = in_sorted_order(self.values, self.pairs_per_row, plan)
        scales = tuple(_sorted_scales(each, plan) for each in self.scales)
        return Prepared(values, 1, scales, is_sorted=True)


def _sorted_scales(scales: Scales, plan: Plan) -> Scales:
    shared_by_all_tokens = scales.values.shape[1] == 1
    if shared_by_all_tokens:
        return scales
    pairs_per_row, columns = scales.block
    return Scales(in_sorted_order(scales.values[0], pairs_per_row, plan)[None], (1, columns))


def form_of(dtype: torch.dtype, columns: int, act_quant: ActQuant) -> Form:
    """The form of what `prepare` will return."""
    if act_quant.format == "none":
        return Form(dtype, rounded=False, depth_divides=0)
    if act_quant.format == "nvfp4":
        return Form(torch.bfloat16, rounded=True, depth_divides=0)
    grouped = act_quant.static_scale is None and act_quant.group_size != PER_TOKEN and act_quant.group_size < columns
    return Form(E4M3, rounded=True, depth_divides=act_quant.group_size if grouped else 0)


def prepare(source: Tensor, pairs_per_row: int, act_quant: ActQuant, form: Form, *, beside_sort: bool) -> Prepared:
    if act_quant.format == "none" and source.dtype == form.dtype:
        return Prepared(contiguous(source), pairs_per_row)
    if act_quant.format == "fp8":
        return _from_fp8(quantizers.to_fp8(source, act_quant, beside_sort=beside_sort), pairs_per_row)
    values, by_row = (
        quantizers.to_nvfp4_values(source, act_quant) if form.rounded else quantizers.to_scaled_fp16(source)
    )
    return Prepared(values, pairs_per_row, (Scales(by_row[None], (pairs_per_row, values.shape[1])),))


def from_quantized(tokens: Encoding, weights: Decoding) -> Prepared:
    """For tokens that the caller has quantized, in any format."""
    tokens = tokens.unpacked()
    if isinstance(tokens, Fp8):
        prepared = _from_fp8(tokens, 1)
        group = prepared.form.depth_divides
        # A step can have one scale only if it lies within a group, in the weights' order of columns.
        if group == 0 or (group % weights.shallowest == 0 and not weights.column_order):
            return prepared
    if isinstance(tokens, Nvfp4):
        scales = Scales(tokens.global_scale.reshape(1, -1, 1), (1, tokens.shape[2]))
        return Prepared(tokens.block_values()[0].bfloat16(), 1, (scales,))
    return Prepared(tokens.dequantize()[0], 1)


def _from_fp8(tokens: Fp8, pairs_per_row: int) -> Prepared:
    rows, columns = tokens.block
    return Prepared(tokens.codes[0], pairs_per_row, (Scales(tokens.scales, (rows * pairs_per_row, columns)),))
