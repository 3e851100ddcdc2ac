"""The GEMMs' epilogue: from a program's float32 sums, one for each matrix that it multiplied, to its output tile.

Tensor cores are idle meanwhile, and each instruction here adds 0.5% to a layer of Qwen3's size. So none is a branch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..spec import MoESpec
from .ptx import quick_tanh, reciprocal

_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


class Epilogue(NamedTuple):
    limit: float
    ACT_FN: tl.constexpr  # as in MoESpec, or "none"
    CLAMP: tl.constexpr  # likewise
    ALPHA: tl.constexpr
    GATE_SOFTCAP: tl.constexpr  # or 0
    UP_SOFTCAP: tl.constexpr
    IN_FLOAT32: tl.constexpr  # whether the layer's result is, and so would show the error of `quick_tanh`
    POWER_OF_TWO: tl.constexpr  # whether its scales are, if the output tile is quantized


IDENTITY = Epilogue(math.inf, *map(tl.constexpr, ("none", "none", 1.0, 0.0, 0.0, False, False)))


def epilogue_for(spec: MoESpec, dtype: torch.dtype, power_of_two: bool = False) -> Epilogue:
    clamp = "none" if spec.limit == math.inf else "before" if spec.act_fn == "gpt-oss" else spec.clamp
    constants = spec.swiglu_alpha, spec.gate_softcap or 0.0, spec.up_softcap or 0.0, dtype == torch.float32
    return Epilogue(spec.limit, *map(tl.constexpr, (spec.act_fn, clamp, *constants, power_of_two)))


@triton.jit
def activate(sums: tl.tuple, epilogue: Epilogue) -> tl.tensor:
    gate = _at_most(sums[0], epilogue, "before")
    up = _within(sums[1], epilogue) if len(sums) == 2 else 1.0
    if epilogue.ACT_FN == "swiglu":
        gate *= _sigmoid(gate)
    elif epilogue.ACT_FN == "gpt-oss":
        gate *= _sigmoid(gate, epilogue.ALPHA)
        up += 1
    elif epilogue.ACT_FN == "geglu":
        gate = tl.maximum(gate, 0.0) - tl.abs(gate) * _normal_tail(tl.abs(gate))
    elif epilogue.ACT_FN == "geglu-tanh":  # (1 + tanh(v)) / 2 is sigmoid(2 v)
        gate *= _sigmoid(gate * (1 + 0.044715 * gate * gate), _GELU_SLOPE)
    elif epilogue.ACT_FN == "situ":
        gate = softcap(gate, epilogue.GATE_SOFTCAP, epilogue.IN_FLOAT32) * _sigmoid(gate)
        up = softcap(up, epilogue.UP_SOFTCAP, epilogue.IN_FLOAT32)
    elif epilogue.ACT_FN == "relu2":
        gate = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        gate *= gate
    else:
        tl.static_assert(epilogue.ACT_FN == "none", "the kernels do not implement this act_fn")
    return _at_most(gate, epilogue, "after") * up


@triton.jit
def softcap(values: tl.tensor, CAP: tl.constexpr, EXACTLY: tl.constexpr = True) -> tl.tensor:
    """CAP tanh(values / CAP), or the values if CAP is 0."""
    if CAP != 0 and not EXACTLY:
        values = quick_tanh(values * (1 / CAP)) * CAP
    elif CAP != 0:
        square = values * values * (1 / (CAP * CAP))
        # Near 0 the form by a sigmoid cancels. The series is within float32's step up to a quarter of the cap.
        series = values * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        values = tl.where(square < 0.0625, series, _sigmoid(values, 2 / CAP) * (2 * CAP) - CAP)
    return values


@triton.jit
def _normal_tail(v: tl.tensor) -> tl.tensor:
    """The standard normal distribution's share beyond v >= 0: a minimax fit, with an error of 6e-8."""
    high = 7.331631e-3 + v * (-3.514418e-4 + v * (-9.448849e-5 + v * (1.9598732e-5 + v * -1.1507643e-6)))
    return tl.exp2(-1 + v * (-1.1511101 + v * (-0.4591565 + v * (-0.052670235 + v * high))))


@triton.jit
def _sigmoid(values: tl.tensor, ALPHA: tl.constexpr = 1.0) -> tl.tensor:
    # By `quick_tanh` it would cancel below 0, and that error flips codes if the result is quantized.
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
