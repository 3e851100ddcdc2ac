"""The GEMMs' epilogue: from a program's float32 sums, one for each matrix that it multiplied, to its output tile.

Tensor cores are idle meanwhile, and an exponential or a reciprocal takes as long as eight FMAs. So erf and tanh are
polynomials, with no branch. tanh.approx would be shorter still, but its error of 1e-4 shows in float32, and
flips codes if the result is quantized.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..spec import MoESpec
from .ptx import reciprocal

_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_TANH_END = tl.constexpr(7.5)  # past which tanh is within 7e-7 of 1


class Epilogue(NamedTuple):
    limit: float
    ACT_FN: tl.constexpr  # as in MoESpec, or "none"
    CLAMP: tl.constexpr  # likewise
    ALPHA: tl.constexpr
    GATE_SOFTCAP: tl.constexpr  # or 0
    UP_SOFTCAP: tl.constexpr


IDENTITY = Epilogue(math.inf, *map(tl.constexpr, ("none", "none", 1.0, 0.0, 0.0)))


def epilogue_for(spec: MoESpec) -> Epilogue:
    clamp = "none" if spec.limit == math.inf else "before" if spec.act_fn == "gpt-oss" else spec.clamp
    constants = spec.swiglu_alpha, spec.gate_softcap or 0.0, spec.up_softcap or 0.0
    return Epilogue(spec.limit, *map(tl.constexpr, (spec.act_fn, clamp, *constants)))


@triton.jit
def activate(sums: tl.tuple, epilogue: Epilogue) -> tl.tensor:
    gate = _at_most(sums[0], epilogue, "before")
    up = _within(sums[1], epilogue) if len(sums) == 2 else 1.0
    if epilogue.ACT_FN == "swiglu":
        gate *= reciprocal(_one_plus_exp(gate, -1.0))
    elif epilogue.ACT_FN == "gpt-oss":
        gate *= reciprocal(_one_plus_exp(gate, -epilogue.ALPHA))
        up += 1
    elif epilogue.ACT_FN == "geglu":
        gate = tl.maximum(gate, 0.0) - tl.abs(gate) * _normal_tail(tl.abs(gate))
    elif epilogue.ACT_FN == "geglu-tanh":  # (1 + tanh(v)) / 2 is sigmoid(2 v)
        gate *= reciprocal(_one_plus_exp(gate * (1 + 0.044715 * gate * gate), -_GELU_SLOPE))
    elif epilogue.ACT_FN == "situ":
        up = softcap(up, epilogue.UP_SOFTCAP)
        capped, divisor = _softcap_fraction(gate, epilogue.GATE_SOFTCAP)
        gate = capped * reciprocal(divisor * _one_plus_exp(gate, -1.0))
    elif epilogue.ACT_FN == "relu2":
        gate = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        gate *= gate
    else:
        tl.static_assert(epilogue.ACT_FN == "none", "the kernels do not implement this act_fn")
    return _at_most(gate, epilogue, "after") * up


@triton.jit
def softcap(values: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP tanh(values / CAP), or the values if CAP is 0."""
    capped, divisor = _softcap_fraction(values, CAP)
    return capped * reciprocal(divisor) if CAP != 0 else values


@triton.jit
def _softcap_fraction(values: tl.tensor, CAP: tl.constexpr) -> tl.tuple:
    """Its numerator and denominator: a minimax fit, with a relative error of 1e-7."""
    if CAP == 0:
        return values, 1.0
    else:
        values = tl.clamp(values, -_TANH_END * CAP, _TANH_END * CAP, propagate_nan=tl.PropagateNan.ALL)
        ratio = values * (1 / CAP)
        s = ratio * ratio
        above = 1 + s * (0.12972927 + s * (3.0021569e-3 + s * 1.1993542e-5))
        return values * above, 1 + s * (0.46306213 + s * (0.024023664 + s * (2.4596298e-4 + s * 2.642945e-7)))


@triton.jit
def _normal_tail(v: tl.tensor) -> tl.tensor:
    """The standard normal distribution's share beyond v >= 0: a minimax fit, with an error of 6e-8."""
    high = 7.331631e-3 + v * (-3.514418e-4 + v * (-9.448849e-5 + v * (1.9598732e-5 + v * -1.1507643e-6)))
    return tl.exp2(-1 + v * (-1.1511101 + v * (-0.4591565 + v * (-0.052670235 + v * high))))


@triton.jit
def _one_plus_exp(values: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return 1 + tl.exp2(values * (FACTOR * _LOG2_E))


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
