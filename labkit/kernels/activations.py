"""The GEMMs' epilogue: from a program's float32 sums, one for each matrix that it multiplied, to its output tile."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..spec import GPT_OSS_ALPHA, MoESpec
from .ptx import reciprocal

_GPT_OSS_ALPHA = tl.constexpr(GPT_OSS_ALPHA)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Epilogue(NamedTuple):
    limit: float
    ACT_FN: tl.constexpr  # as in MoESpec, or "none"
    CLAMP: tl.constexpr  # likewise


IDENTITY = Epilogue(math.inf, tl.constexpr("none"), tl.constexpr("none"))


def epilogue_for(spec: MoESpec) -> Epilogue:
    if spec.act_fn not in ("swiglu", "gpt-oss"):
        raise spec.unimplemented("act_fn", "the kernels")
    clamp = "none" if spec.limit == math.inf else spec.clamp if spec.act_fn == "swiglu" else "before"
    return Epilogue(spec.limit, tl.constexpr(spec.act_fn), tl.constexpr(clamp))


@triton.jit
def activate(sums: tl.tuple, epilogue: Epilogue) -> tl.tensor:
    if epilogue.ACT_FN == "none":
        return sums[0]
    elif epilogue.ACT_FN == "swiglu":
        gate = _at_most(_silu(_at_most(sums[0], epilogue, "before")), epilogue, "after")
        return gate * _within(sums[1], epilogue)
    else:
        tl.static_assert(epilogue.ACT_FN == "gpt-oss")
        return _silu(_at_most(sums[0], epilogue, "before"), _GPT_OSS_ALPHA) * (_within(sums[1], epilogue) + 1)


@triton.jit
def _silu(gate: tl.tensor, ALPHA: tl.constexpr = 1.0) -> tl.tensor:
    # tanh.approx would be shorter, but its error of 1e-4 shows in float32, and flips codes if the result is quantized.
    return gate * reciprocal(1 + tl.exp2(gate * (-ALPHA * _LOG2_E)))


@triton.jit
def _at_most(values: tl.tensor, epilogue: Epilogue, WHERE: tl.constexpr) -> tl.tensor:
    if epilogue.CLAMP == WHERE:
        values = tl.minimum(values, epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
    return values


@triton.jit
def _within(values: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    if epilogue.CLAMP != "none":
        values = tl.minimum(values, epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
        values = tl.maximum(values, -epilogue.limit, propagate_nan=tl.PropagateNan.ALL)
    return values
