"""The arguments of the two operations that involve no experts: `matmul` and `quantize_activations`."""

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor, fp8, nvfp4
from ..formats.checks import FLOATS, as_python, choose, is_integer, read_floats, require_multiple
from ..formats.encoding import Encoding
from ..formats.plain import DTYPES
from ..formats.rounding import PER_TOKEN, Rounding
from ..formats.tensor import as_quantized, view_parts
from .experts import Projection, check_fit, describe_projection, read_scale, read_tokens


def describe_matmul(
    x: object, w: object, out_dtype: torch.dtype | None, activations: str
) -> tuple[Tensor | Encoding, Projection, torch.dtype]:
    """Tokens that come quantized are not rounded again, and give bfloat16 unless told otherwise.

    The dtype is the one to compute: float32 for a float64 x.
    """
    weight = as_quantized("w", w)
    if len(weight.shape) != 2:
        raise LabkitError(f"w has shape {list(weight.shape)}: expected one matrix [N, K]")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise LabkitError(f"out_dtype is {out_dtype!r}: expected torch.bfloat16, torch.float16 or torch.float32")
    projection = describe_projection("w", weight, activations)
    if isinstance(x, QuantizedTensor) and x.format in DTYPES:
        x = view_parts(x)["codes"]
    if isinstance(x, QuantizedTensor):
        check_fit(x.shape, x.device, projection)
        return x._encoding, replace(projection, rounding=Rounding()), out_dtype or torch.bfloat16
    tokens = read_tokens(x, projection)
    return tokens, projection, out_dtype or tokens.dtype


def matmul_dtype(x: Tensor | QuantizedTensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """Of the result."""
    return out_dtype or (x.dtype if isinstance(x, Tensor) else DTYPES.get(x.format, torch.bfloat16))


def describe_quantizer(x: object, format: str, group_size: int | None, scale: object) -> tuple[Tensor, Rounding]:
    tokens = read_floats("x", x)
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise LabkitError(f"x has shape {list(tokens.shape)}: expected [T, K]")
    group_size = as_python(group_size)
    static_scale = None if scale is None else read_scale("scale", scale)
    if choose("activation format", format, ("fp8", "nvfp4")) == "nvfp4":
        if group_size is not None and not (is_integer(group_size) and group_size == nvfp4.BLOCK):
            raise LabkitError(f"group_size is {group_size!r}: nvfp4 always has groups of {nvfp4.BLOCK}")
        require_multiple("nvfp4", tokens.shape[1], nvfp4.BLOCK)
        return tokens, Rounding("nvfp4", static_scale=static_scale)
    if group_size is None:
        if static_scale is None:
            amax = torch.linalg.vector_norm(tokens, torch.inf) if len(tokens) else tokens.new_zeros(())
            static_scale = fp8.scale_for(amax)
        return tokens, Rounding("fp8", static_scale=static_scale)
    if not is_integer(group_size) or not (group_size > 0 or group_size == PER_TOKEN):
        raise LabkitError(
            f"group_size is {group_size!r}: expected a positive integer, -1 (per token) or None (per tensor)"
        )
    if static_scale is not None:
        raise LabkitError("a static scale is per tensor: give scale or group_size, not both")
    return tokens, Rounding("fp8", group_size)


def wrap_tokens(tokens: Encoding) -> QuantizedTensor:
    """Quantized tokens as the caller sees them. They stay unpacked: only weights are read in the packed order."""
    return QuantizedTensor(tokens.name if isinstance(tokens, fp8.Fp8) else "nvfp4", tokens, False)
