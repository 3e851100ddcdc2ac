"""One GEMM, on the host: settle each matrix's dtype, choose the tile, prepare the tokens and launch."""

import warnings
from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Projection
from ..errors import LabkitError
from ..formats import packing
from ..formats.act_quant import ActQuant
from ..formats.elements import E4M3
from . import FIRST_WITH_FP8, hopper
from .epilogues import Epilogue
from .gemm import run_gemm
from .hopper.pipelined import run_pipelined
from .hopper.streaming import run_streaming
from .launching import Card, card_of
from .moving import in_weight_order
from .operands import Tokens, Weights
from .schedules import Overlap, Plan
from .tiles import (
    Gemm,
    Kind,
    Load,
    Work,
    choose_tile,
    experts_ahead,
    pipelined_depth,
    should_evict_weights,
    should_pair_steps,
    should_round_in_gemm,
    should_sort_tokens,
    streaming_tile,
)
from .tokens import Form, Prepared, form_of, prepare
from .weights import Decoding, Scales, decoding_of, for_plain_gemm, weights_operand

_SHALLOWEST_FP8_DOT = 32
_ROUNDED_IN_GEMMS = ActQuant("fp8", hopper.FP8_GROUP)


class _Matrix(NamedTuple):
    projection: Projection
    decoding: Decoding
    form: Form  # of its tokens
    dtype: torch.dtype  # of its dots


class Product:
    """One or two projections of the same input, which one launch computes."""

    def __init__(self, projections: Sequence[Projection], forms: Sequence[Form]) -> None:
        first = projections[0]
        self._card = card_of(first.stack.device)
        by_stack = {stack: decoding_of(stack) for stack in {each.stack for each in projections}}
        decodings = [by_stack[each.stack] for each in projections]
        depth_divides = _common_depth(decodings, forms)
        self._matrices = [
            _Matrix(projection, decoding, form, _dot_dtype(decoding, form, depth_divides, self._card))
            for projection, decoding, form in zip(projections, decodings, forms, strict=True)
        ]
        self._token_readers = self._matrices[:1] if _can_share_tokens(self._matrices) else self._matrices
        kind = _kind(self._matrices, len(self._token_readers))
        widens_tokens = any(each.form.dtype != each.dtype for each in self._matrices)
        plain_tokens = len(self._token_readers) == 1 and not widens_tokens
        self.work = Work(
            kind=kind,
            matrices=len(projections),
            rows=first.rows,
            columns=first.columns,
            depth_divides=depth_divides,
            weight_bytes=sum(each.bytes_per_weight for each in decodings),
            token_bytes=sum(each.form.dtype.itemsize for each in self._token_readers),
            widens_tokens=widens_tokens,
            suits_gluon=plain_tokens and hopper.takes(projections, decodings, kind, depth_divides, self._card),
        )

    @classmethod
    def of(cls, projections: Sequence[Projection], dtype: torch.dtype) -> "Product":
        """For an input of this dtype, which each projection rounds in its own way."""
        return cls(projections, [form_of(dtype, each.columns, each.act_quant) for each in projections])

    def prepare(self, source: Tensor, pairs_per_row: int, *, beside_sort: bool = False) -> list[Prepared]:
        """Each matrix's tokens; just one for matrices that can share them."""
        return [
            prepare(source, pairs_per_row, projection.act_quant, form, beside_sort=beside_sort)
            for projection, _, form, _ in self._token_readers
        ]

    def prepare_after(self, plan: Plan, load: Load, source: Tensor, pairs_per_row: int) -> list[Prepared]:
        """Like `prepare`, but quicker. For contiguous tokens, if nothing has been launched since the plan was made."""
        projection, _, form, _ = self._matrices[0]
        in_groups = projection.act_quant == _ROUNDED_IN_GEMMS and form.depth_divides == hopper.FP8_GROUP
        if in_groups and should_round_in_gemm(self.work, load):
            return [Prepared(source, pairs_per_row, awaits_rounding=True)]
        # Nothing may come between, and deterministic mode fills each new tensor.
        undisturbed = not torch.are_deterministic_algorithms_enabled()
        return self.prepare(source, pairs_per_row, beside_sort=plan.made_by_sort and undisturbed)

    def run(
        self,
        inputs: Sequence[Prepared],
        plan: Plan,
        load: Load,
        epilogue: Epilogue,
        out: Tensor,
        *,
        promised: int = 0,
    ) -> None:
        overlap = Overlap(ready=inputs[0].ready, promised=promised)
        if load.gemm == Gemm.PIPELINED:
            return self._run_pipelined(inputs, plan, load, epilogue, (out,), overlap, writes_sorted=False)
        if load.gemm == Gemm.STREAMING:
            return self._run_streaming(inputs, plan, load, epilogue, out, overlap)
        tile = choose_tile(self.work, load, self._card)
        matrices = [for_plain_gemm(codes, weights, tile, self._card) for codes, weights in self._weights(tile.rows)]
        # Started early, its programs would crowd onto the processors that are free first. That cost up to a quarter.
        run_gemm(plan, tile, self._tokens(inputs, plan), matrices, epilogue, out, early=not inputs[0].just_made)

    def feed(
        self,
        reader: "Product",
        inputs: Sequence[Prepared],
        plan: Plan,
        load: Load,
        epilogue: Epilogue,
        dtype: torch.dtype,
    ) -> list[Prepared]:
        """Run, and return the results prepared as the tokens of `reader`, which follows the same plan."""
        allocate = partial(torch.empty, device=inputs[0].values.device)
        shape = (plan.pairs, self.work.rows)
        [(projection, decoding, form, _)] = reader._matrices
        both_fp8 = self.work.kind == reader.work.kind == Kind.FP8
        pipelined = load.gemm == Gemm.PIPELINED
        rounds_here = pipelined and both_fp8 and projection.act_quant == _ROUNDED_IN_GEMMS
        reader_is_next = (rounds_here or form.dtype == dtype) and not decoding.column_order
        can_overlap = reader_is_next and plan.made_by_sort
        promised = experts_ahead(self.work, load, self._card) if can_overlap else 0
        overlap = Overlap(promised=promised)
        if rounds_here:
            codes = allocate(shape, dtype=E4M3)
            scales = allocate((1, plan.pairs, self.work.rows // hopper.FP8_GROUP), dtype=torch.float32)
            self._run_pipelined(inputs, plan, load, epilogue, (codes, scales), overlap, writes_sorted=True)
            return [Prepared(codes, 1, (Scales(scales, (1, hopper.FP8_GROUP)),), is_sorted=True, ready=promised)]

        results = allocate(shape, dtype=dtype)
        # In sorted order, the copy engine can fetch them: up to 7% off the reader's time.
        is_sorted = pipelined and not decoding.column_order
        if is_sorted:
            self._run_pipelined(inputs, plan, load, epilogue, (results,), overlap, writes_sorted=True)
        else:
            self.run(inputs, plan, load, epilogue, results, promised=promised)
        prepared = reader.prepare(results, 1)
        return [each._replace(is_sorted=is_sorted, just_made=True, ready=promised) for each in prepared]

    def _run_pipelined(
        self,
        inputs: Sequence[Prepared],
        plan: Plan,
        load: Load,
        epilogue: Epilogue,
        out: tuple[Tensor, ...],
        overlap: Overlap,
        *,
        writes_sorted: bool,
    ) -> None:
        in_own_order = self._matrices[0].decoding.column_order  # which each pair's expert decides
        if not inputs[0].is_sorted and not in_own_order and should_sort_tokens(self.work, load):
            inputs = [each.sorted_by(plan) for each in inputs]
        [tokens] = self._tokens(inputs, plan)
        run_pipelined(
            plan,
            load.cut,
            pipelined_depth(self.work, load),
            tokens,
            self._weights(hopper.SIDE_ROWS),
            epilogue,
            out,
            overlap,
            reads_sorted=inputs[0].is_sorted,
            writes_sorted=writes_sorted,
            steps_in_pairs=should_pair_steps(self.work, load),
            evicts_weights=self._evicts_weights(plan, load, out[0]),
        )

    def _run_streaming(
        self, inputs: Sequence[Prepared], plan: Plan, load: Load, epilogue: Epilogue, out: Tensor, overlap: Overlap
    ) -> None:
        [tokens] = self._tokens(inputs, plan)
        [prepared] = inputs
        work = self.work._replace(token_bytes=prepared.values.itemsize)
        run_streaming(
            plan,
            streaming_tile(work, load, self._card, rounds_tokens=prepared.awaits_rounding),
            tokens,
            self._weights(packing.TILE),
            epilogue,
            out,
            overlap,
            weights_ahead=prepared.just_made,
            rounds_tokens=prepared.awaits_rounding,
            evicts_weights=self._evicts_weights(plan, load, out),
        )

    def _evicts_weights(self, plan: Plan, load: Load, results: Tensor) -> bool:
        """Pairs that are too few to sort gained nothing by it."""
        return plan.made_by_sort and should_evict_weights(self.work, load, results.nbytes)

    def _tokens(self, inputs: Sequence[Prepared], plan: Plan) -> list[Tokens]:
        tokens = []
        for prepared, matrix in zip(inputs, self._token_readers, strict=True):
            for order in matrix.decoding.column_order:
                values = in_weight_order(prepared.values, prepared.pairs_per_row, order, plan.ids())
                prepared = prepared._replace(values=values, pairs_per_row=1)
            tokens.append(prepared.operand(matrix.dtype))
        return tokens

    def _weights(self, tile_rows: int) -> list[tuple[Tensor, Weights]]:
        return [
            weights_operand(decoding, projection.first_row, _biases(projection), dtype, tile_rows)
            for projection, decoding, _, dtype in self._matrices
        ]


def _common_depth(decodings: Sequence[Decoding], forms: Sequence[Form]) -> int:
    """What a step's depth must divide to suit every operand."""
    depth_divides = gcd(*(each.depth_divides for each in decodings), *(each.depth_divides for each in forms))
    shallowest = max(each.shallowest for each in decodings)
    if depth_divides % shallowest:
        need = f"scales that change at multiples of {shallowest} columns, not of {depth_divides}"
        raise LabkitError(f'for these weights the kernels need {need}: use backend="torch"')
    return depth_divides


def _dot_dtype(decoding: Decoding, form: Form, depth_divides: int, card: Card) -> torch.dtype:
    """Plain tokens set the dtype. Rounded ones are exact in any, and then the weights must be too: an error of one
    16-bit step in the first GEMM would flip many of the codes that enter the second.

    Plain weights are never narrowed to float16, which lacks their range.
    """
    if not form.rounded:
        keeps_weights = form.dtype == torch.float16 and decoding.codes.dtype in (torch.bfloat16, torch.float32)
        return decoding.codes.dtype if keeps_weights else form.dtype
    both_fp8 = decoding.codes.dtype == form.dtype == E4M3
    if both_fp8 and card.capability < FIRST_WITH_FP8:
        warnings.warn("This GPU has no FP8 tensor cores, so FP8 is emulated: exact, but at BF16's rate.", stacklevel=1)
    elif both_fp8 and depth_divides % _SHALLOWEST_FP8_DOT == 0:
        return E4M3
    return decoding.exact_in


def _can_share_tokens(matrices: Sequence[_Matrix]) -> bool:
    first, last = matrices[0], matrices[-1]
    in_own_order = first.decoding.column_order or last.decoding.column_order
    same_order = first.decoding is last.decoding or not in_own_order
    return same_order and first.dtype == last.dtype and first.projection.act_quant == last.projection.act_quant


def _kind(matrices: Sequence[_Matrix], token_operands: int) -> Kind:
    dtypes = {each.dtype for each in matrices}
    if torch.float32 in dtypes:
        return Kind.FLOAT32
    if any(each.decoding.each_step or each.form.depth_divides for each in matrices):
        return Kind.FP8 if dtypes == {E4M3} else Kind.SCALED
    if any(each.form.dtype == torch.float16 and each.dtype == torch.bfloat16 for each in matrices):
        return Kind.SCALED  # whose tiles leave room for the tokens' two terms
    decoded = [each.decoding.codes.dtype != each.dtype for each in matrices]
    if not any(decoded):
        return Kind.STREAMED
    return Kind.DECODED if all(decoded) and token_operands == 1 else Kind.DECODED_APART


def _biases(projection: Projection) -> tuple[Scales, ...]:
    return () if projection.bias is None else (Scales(projection.bias[:, :, None], (1, projection.columns)),)
