"""The GEMMs' epilogue: from a program's float32 sums, one for each matrix that it multiplied, to its output tile."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..spec import MoESpec
from .ptx import reciprocal

_LOG2_E = tl.constexpr(math.log2(math.e))
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_ACT_FNS = ("swiglu", "gpt-oss", "geglu", "geglu-tanh", "situ", "relu2")


class Epilogue(NamedTuple):
    limit: float
    ACT_FN: tl.constexpr  # as in MoESpec, or "none"
    CLAMP: tl.constexpr  # likewise
    ALPHA: tl.constexpr
    GATE_SOFTCAP: tl.constexpr  # or 0
    UP_SOFTCAP: tl.constexpr


IDENTITY = Epilogue(math.inf, *map(tl.constexpr, ("none", "none", 1.0, 0.0, 0.0)))


def epilogue_for(spec: MoESpec) -> Epilogue:
    if spec.act_fn not in _ACT_FNS:
        raise spec.unimplemented("act_fn", "the kernels")
    clamp = "none" if spec.limit == math.inf else "before" if spec.act_fn == "gpt-oss" else spec.clamp
    constants = spec.swiglu_alpha, spec.gate_softcap or 0.0, spec.up_softcap or 0.0
    return Epilogue(spec.limit, *map(tl.constexpr, (spec.act_fn, clamp, *constants)))


@triton.jit
def activate(sums: tl.tuple, epilogue: Epilogue) -> tl.tensor:
    if epilogue.ACT_FN == "none":
        return sums[0]
    else:
        gate = _at_most(_nonlinearity(_at_most(sums[0], epilogue, "before"), epilogue), epilogue, "after")
        if epilogue.ACT_FN == "relu2":
            return gate
        elif epilogue.ACT_FN == "gpt-oss":
            return gate * (_within(sums[1], epilogue) + 1)
        elif epilogue.ACT_FN == "situ":
            return gate * softcap(_within(sums[1], epilogue), epilogue.UP_SOFTCAP)
        else:
            return gate * _within(sums[1], epilogue)


@triton.jit
def _nonlinearity(gate: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    if epilogue.ACT_FN == "swiglu":
        return gate * _sigmoid(gate)
    elif epilogue.ACT_FN == "gpt-oss":
        return gate * _sigmoid(gate, epilogue.ALPHA)
    elif epilogue.ACT_FN == "geglu":
        return 0.5 * gate * (1 + tl.erf(gate * _ROOT_HALF))
    elif epilogue.ACT_FN == "geglu-tanh":  # (1 + tanh(v)) / 2 is sigmoid(2 v)
        return gate * _sigmoid(gate * (1 + 0.044715 * gate * gate), _GELU_SLOPE)
    elif epilogue.ACT_FN == "situ":
        return softcap(gate, epilogue.GATE_SOFTCAP) * _sigmoid(gate)
    else:
        tl.static_assert(epilogue.ACT_FN == "relu2")
        positive = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        return positive * positive


@triton.jit
def softcap(values: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP tanh(values / CAP), or the values if CAP is 0."""
    if CAP != 0:
        square = values * values * (1 / (CAP * CAP))
        # Near 0 the form by a sigmoid cancels. The series is within float32's step up to a quarter of the cap.
        series = values * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        values = tl.where(square < 0.0625, series, _sigmoid(values, 2 / CAP) * (2 * CAP) - CAP)
    return values


@triton.jit
def _sigmoid(values: tl.tensor, ALPHA: tl.constexpr = 1.0) -> tl.tensor:
    # tanh.approx would be shorter, but its error of 1e-4 shows in float32, and flips codes if the result is quantized.
    return reciprocal(1 + tl.exp2(values * (-ALPHA * _LOG2_E)))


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
