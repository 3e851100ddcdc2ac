"""Epilogues: each turns a program's float32 sums, one for each matrix that it multiplied, into its output tile."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..spec import GPT_OSS_ALPHA, MoESpec
from .primitives import reciprocal

_SHARPNESS = tl.constexpr(GPT_OSS_ALPHA)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Epilogue(NamedTuple):
    apply: Any  # (sums, limit) -> tile
    limit: float


@triton.jit
def _silu(gate: tl.tensor, SHARPNESS: tl.constexpr = 1.0) -> tl.tensor:
    # tanh.approx would be shorter, but its error of 1e-4 shows in float32, and flips codes if the result is quantized.
    return gate * reciprocal(1 + tl.exp2(gate * (-SHARPNESS * _LOG2_E)))


@triton.jit
def _at_most(values: tl.tensor, limit: float) -> tl.tensor:
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _within(values: tl.tensor, limit: float) -> tl.tensor:
    return tl.maximum(_at_most(values, limit), -limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _identity(sums: tl.tuple, limit: float) -> tl.tensor:
    return sums[0]


@triton.jit
def _swiglu(sums: tl.tuple, limit: float) -> tl.tensor:
    gate, up = sums
    return _silu(gate) * up


@triton.jit
def _swiglu_clamped_before(sums: tl.tuple, limit: float) -> tl.tensor:
    gate, up = sums
    return _silu(_at_most(gate, limit)) * _within(up, limit)


@triton.jit
def _swiglu_clamped_after(sums: tl.tuple, limit: float) -> tl.tensor:
    gate, up = sums
    return _at_most(_silu(gate), limit) * _within(up, limit)


@triton.jit
def _gpt_oss(sums: tl.tuple, limit: float) -> tl.tensor:
    gate, up = sums
    return _silu(_at_most(gate, limit), _SHARPNESS) * (_within(up, limit) + 1)


IDENTITY = Epilogue(_identity, math.inf)
_BY_KIND = {"before": _swiglu_clamped_before, "after": _swiglu_clamped_after, "gpt-oss": _gpt_oss}


def epilogue_for(spec: MoESpec) -> Epilogue:
    kind = spec.clamp if spec.act_fn == "swiglu" else spec.act_fn
    return Epilogue(_swiglu if spec.limit == math.inf and kind != "gpt-oss" else _BY_KIND[kind], spec.limit)
