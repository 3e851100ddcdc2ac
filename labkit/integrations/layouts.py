"""How one of transformers' experts modules lays out its weights, and what activation lies between them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import FLOATS, dtype_name
from ..reference._experts import activate
from ..specs.experts import Activation

_LIMIT_FIELDS = ("limit", "swiglu_limit")
_KINDS = ("before", "after", "gpt-oss")
_PROBE_TOLERANCE = 1e-5


class Layout(NamedTuple):
    interleaved: bool  # gate has the even rows of gate_up, and not the first half
    kind: str  # with the limit, an Activation
    limit: float


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module takes part in transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def read_layout(module: Any) -> Layout:
    """Refuses by name what the kernels cannot compute."""
    if not module.has_gate:
        raise _refusal(module, "has_gate is False, and labkit's experts are gated")
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "has_post_expert_norm is True, and labkit has no norm after an expert")
    if (dtype := module.gate_up_proj.dtype) not in FLOATS:
        way_out = "Load them as floats (for FP8, FineGrainedFP8Config(dequantize=True)), then use quantize_experts"
        raise _refusal(module, f"gate_up_proj is {dtype_name(dtype)}. {way_out}")
    interleaved = not module.is_concatenated
    activation = _find_activation(module, interleaved)
    return Layout(interleaved, activation.kind, activation.limit)


def matrices_of(module: Any) -> tuple[Tensor, Tensor]:
    """gate_up [E, 2I, H] and down [E, H, I], in the module's own memory."""
    if module.is_transposed:
        return _transposed(module.gate_up_proj), _transposed(module.down_proj)
    return module.gate_up_proj, module.down_proj


def biases_of(module: Any) -> tuple[Tensor, ...]:
    """Of gate_up [E, 2I] and down [E, H]; or none."""
    return (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()


def halves(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Gate's and up's rows, as views."""
    return (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


def _transposed(parameter: Tensor) -> Tensor:
    """The kernels read rows, so the parameter's memory is reordered, once. Its shape and values stay."""
    if parameter.stride(1) != 1:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.mT.contiguous().mT
    return parameter.mT


def _find_activation(module: Any, interleaved: bool) -> Activation:
    """By trying `_apply_gate` on a grid of values, because each model writes its own."""
    sizes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    both = torch.stack([gate, up], 2).flatten(1) if interleaved else torch.cat([gate, up], 1)
    try:
        got = module._apply_gate(both)
    except RuntimeError as error:  # it has weights or sizes of its own
        raise _refusal(module, f"its _apply_gate is no plain function of gate and up: {error}") from error
    limits = [float(limit) for field in _LIMIT_FIELDS if (limit := getattr(module, field, None))]
    for activation in (Activation(kind, limit) for limit in (math.inf, *limits) for kind in _KINDS):
        if torch.allclose(got, activate(gate, up, activation), rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE):
            return activation
    function = f" with {type(module.act_fn).__name__}" if hasattr(module, "act_fn") else ""
    raise _refusal(module, f"its _apply_gate{function} is neither SwiGLU, clamped SwiGLU nor gpt-oss's activation")


def _refusal(module: Any, cause: str) -> LabkitError:
    return LabkitError(f"labkit cannot run {type(module).__name__}: {cause}")
