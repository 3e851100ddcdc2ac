"""The matrices of a stack of experts, how their inputs are rounded, and the activation between them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor, fp8, mxfp4, nvfp4
from ..formats.checks import as_python, choose, is_number, read_floats, read_pair, require_multiple
from ..formats.encoding import Encoding
from ..formats.rounding import PER_TOKEN, Rounding
from ..formats.tensor import as_quantized

Weight = Tensor | QuantizedTensor
Scale = float | Tensor

ACTIVATIONS = ("auto", "none", "fp8", "fp8-ue8m0", "nvfp4")
GPT_OSS_SHARPNESS = 1.702
_FLOAT32 = torch.finfo(torch.float32)
_MXFP4_ACTIVATION_GROUP = 128  # what DeepSeek-V4 pairs with its MXFP4 experts


@dataclass(frozen=True, eq=False)
class Projection:
    """One GEMM: round(x) @ W[first_row : first_row + rows].T + bias, for each expert's W."""

    stack: Encoding
    first_row: int
    rows: int
    rounding: Rounding
    bias: Tensor | None = None  # [E, rows]

    @property
    def experts(self) -> int:
        return self.stack.shape[0]

    @property
    def columns(self) -> int:
        return self.stack.shape[2]

    def matrix(self, expert: int) -> Tensor:
        """One expert's rows as float32."""
        whole = self.stack.select(slice(expert, expert + 1)).dequantize()[0]
        return whole[self.first_row : self.first_row + self.rows]


@dataclass(frozen=True)
class Activation:
    """With c the limit, and up always clamped to [-c, c]:

    before    silu(min(gate, c)) * up
    after     min(silu(gate), c) * up
    gpt-oss   g * sigmoid(1.702 g) * (up + 1), where g = min(gate, c)
    """

    kind: str = "before"
    limit: float = math.inf


@dataclass(frozen=True, eq=False)
class Experts:
    gate: Projection
    up: Projection
    down: Projection
    activation: Activation


def read_scale(name: str, scale: object) -> Scale:
    """A positive number. One that is on a GPU is taken on trust, because looking at it would wait for the device."""
    if isinstance(scale, Tensor) and scale.numel() == 1 and scale.device.type != "cpu":
        return scale.detach()
    number = as_python(scale)
    if not is_number(number) or not _FLOAT32.smallest_normal <= number <= _FLOAT32.max:
        raise LabkitError(f"{name} is {scale!r}: expected one positive, finite number within float32's range")
    return float(number)


def choose_rounding(stack: Encoding, activations: str, static_scale: Scale | None = None) -> Rounding:
    """How a matrix's input is rounded. Dynamic FP8 groups follow the weight's K-block."""
    activations = choose("activations", activations, ACTIVATIONS)
    if activations == "auto":
        activations = "fp8" if isinstance(stack, fp8.Fp8) else "none"
    if activations == "none":
        return Rounding()
    if activations == "nvfp4":
        require_multiple("rounding activations to nvfp4", stack.shape[2], nvfp4.BLOCK)
        return Rounding("nvfp4", static_scale=static_scale)
    group_size = PER_TOKEN
    if isinstance(stack, fp8.Fp8) and stack.name == "fp8-block":
        group_size = stack.block[1]
    if isinstance(stack, mxfp4.Mxfp4 | mxfp4.PackedMxfp4):
        group_size = _MXFP4_ACTIVATION_GROUP
    return Rounding("fp8", group_size, static_scale, power_of_two=activations == "fp8-ue8m0")


def describe_projection(name: str, weight: object, activations: str, static_scale: Scale | None = None) -> Projection:
    stack = as_quantized(name, weight)._encoding
    return Projection(stack, 0, stack.shape[1], choose_rounding(stack, activations, static_scale))


def _describe_gate_and_up(w1: object, activations: str, static_scale: Scale | None) -> tuple[Projection, Projection]:
    if isinstance(w1, tuple | list):
        if len(w1) != 2:
            raise LabkitError(f"w1 has {len(w1)} items: expected [E, 2I, H], or a (gate, up) pair")
        gate = describe_projection("gate", w1[0], activations, static_scale)
        up = describe_projection("up", w1[1], activations, static_scale)
        if gate.stack.shape != up.stack.shape:
            raise LabkitError(f"gate is {list(gate.stack.shape)} and up {list(up.stack.shape)}: expected one shape")
        return gate, up
    both = describe_projection("w1", w1, activations, static_scale)
    if both.rows % 2:
        raise LabkitError(f"w1 has shape {list(both.stack.shape)}: expected [E, 2I, H], gate rows first")
    half = both.rows // 2
    return replace(both, rows=half), replace(both, first_row=half, rows=half)


def read_input_scales(input_scales: object) -> tuple[Scale, Scale]:
    first, second = read_pair("input_scales", input_scales, "(for gate and up, for down)")
    return read_scale("input_scales[0]", first), read_scale("input_scales[1]", second)


def _describe_activation(swiglu_limit: object, clamp: str) -> Activation:
    kind = choose("clamp", clamp, ("before", "after"))
    if swiglu_limit is None:
        return Activation()
    limit = as_python(swiglu_limit)
    if not is_number(limit) or not limit > 0:
        raise LabkitError(f"swiglu_limit is {swiglu_limit!r}: expected a positive number or None")
    return Activation(kind, float(limit) if limit <= _FLOAT32.max else math.inf)


def describe_experts(
    w1: object, w2: object, *, swiglu_limit: float | None, clamp: str, activations: str, input_scales: object
) -> Experts:
    first_scale, second_scale = (None, None) if input_scales is None else read_input_scales(input_scales)
    gate, up = _describe_gate_and_up(w1, activations, first_scale)
    down = describe_projection("w2 (down)", w2, activations, second_scale)
    expected = (gate.experts, gate.columns, gate.rows)
    if down.stack.shape != expected:
        raise LabkitError(f"w2 (down) has shape {list(down.stack.shape)}: expected [E, H, I] = {list(expected)}")
    if not gate.stack.device == up.stack.device == down.stack.device:
        devices = f"{gate.stack.device}, {up.stack.device} and {down.stack.device}"
        raise LabkitError(f"gate, up and down are on {devices}: expected one device")
    if input_scales is not None and all(each.rounding.format == "none" for each in (gate, up, down)):
        raise LabkitError("input_scales were given but the activations are not rounded: set activations too")
    return Experts(gate, up, down, _describe_activation(swiglu_limit, clamp))


def read_tokens(x: object, first: Projection, *, any_leading: bool = False) -> Tensor:
    """x, once it is known to fit the projection that it enters."""
    tokens = read_floats("x", x)
    check_fit(tokens.shape, tokens.device, first, any_leading=any_leading)
    return tokens


def check_fit(shape: torch.Size, device: torch.device, first: Projection, *, any_leading: bool = False) -> None:
    if shape[-1:] != (first.columns,) or not (any_leading or len(shape) == 2):
        raise LabkitError(f"x has shape {list(shape)}: expected [T, {first.columns}] to match the weights")
    if device != first.stack.device:
        raise LabkitError(f"the weights are on {first.stack.device} and x on {device}: expected one device")
