"""The public operations: check the arguments, then hand them to a back end.

Weights are QuantizedTensors or plain tensors, and results have x's dtype. Every function takes `backend`:
"auto" is Triton on an NVIDIA GPU and PyTorch elsewhere; "triton" on CPU tensors runs the kernels in the interpreter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import (
    Weight,
    check_logits,
    checks_keywords,
    describe_experts,
    describe_logits,
    describe_matmul,
    describe_projection,
    describe_quantizer,
    matmul_dtype,
    read_ids,
    read_tokens,
    read_weights,
    wrap_tokens,
)
from .formats import QuantizedTensor
from .kernels import backend_for, pick_backend, should_check_ids
from .kernels.config import Configuring
from .kernels.entry_points import entry_point, like_x, routing_like
from .spec import MoESpec, Scale


@entry_point("route", lambda router_logits, top_k, **options: routing_like(router_logits, top_k))
@checks_keywords
def route(
    router_logits: Tensor, top_k: int, *, renormalize: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Softmax routing of [T, E] logits: float32 weights and int64 ids, each [T, k] and best first.

    A tie goes to the lower id. `renormalize` makes each token's weights sum to 1.
    """
    logits = describe_logits(router_logits, MoESpec(top_k, renormalize))
    return pick_backend(backend, logits.values.device).route(logits)


@entry_point("fused_moe", like_x)
@checks_keywords
def fused_moe(
    x: Tensor,
    w1: Weight | Sequence[Weight],
    w2: Weight,
    router_logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = False,
    swiglu_limit: float | None = None,
    clamp: str = "before",
    activations: str = "auto",
    input_scales: Sequence[Scale] | None = None,
    backend: str = "auto",
    config: Configuring = None,
) -> Tensor:
    """`route`, then `fused_experts`."""
    backend = backend_for(config, backend)
    spec = MoESpec(
        top_k, renormalize, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
    )
    experts = describe_experts(w1, w2, spec)
    tokens = read_tokens(x, experts.up)
    logits = describe_logits(router_logits, spec)
    check_logits(logits.values, tokens, experts.up.experts)
    return pick_backend(backend, x.device).run_experts(tokens, experts, logits, config=config).to(x.dtype)


@entry_point("fused_experts", like_x)
@checks_keywords
def fused_experts(
    x: Tensor,
    w1: Weight | Sequence[Weight],
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    swiglu_limit: float | None = None,
    clamp: str = "before",
    activations: str = "auto",
    input_scales: Sequence[Scale] | None = None,
    check_ids: bool = False,
    backend: str = "auto",
    config: Configuring = None,
) -> Tensor:
    """Each token's weighted sum of down(silu(gate(x)) * up(x)) over the experts that it names, [T, H].

    w1 is [E, 2I, H] with the gate rows first, or a (gate, up) pair; w2 is [E, H, I]. The id -1 adds nothing.

    `swiglu_limit` clamps up to ±limit, and the gate from above, "before" or "after" SiLU.
    `activations` quantizes the inputs of both GEMMs: "none", "fp8", "fp8-ue8m0" (power-of-two scales), "nvfp4",
    "mxfp4", "mxfp8" or "int8"; "auto" is "fp8" for FP8 weights and otherwise "none". Each token takes its own scales,
    unless `input_scales` gives static ones (for gate and up, for down).

    Any other id outside 0..E-1 raises, except in the kernels on a GPU: there it adds nothing, and raises only
    with `check_ids`, which waits for the device.
    """
    backend = backend_for(config, backend)
    spec = MoESpec(swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales)
    experts = describe_experts(w1, w2, spec)
    tokens = read_tokens(x, experts.up)
    ids = read_ids(topk_ids, x, experts.up.experts, check_values=should_check_ids(backend, x.device, check_ids))
    weights = read_weights(topk_weights, ids, x)
    return pick_backend(backend, x.device).run_experts(tokens, experts, (weights, ids), config=config).to(x.dtype)


@entry_point("routed_matmul", lambda x, w, topk_ids, **options: x.new_empty(*topk_ids.shape, w.shape[-2]))
@checks_keywords
def routed_matmul(
    x: Tensor, w: Weight, topk_ids: Tensor, *, activations: str = "auto", check_ids: bool = False, backend: str = "auto"
) -> Tensor:
    """One expert GEMM alone, unweighted: out[t, j] = x[t] @ w[topk_ids[t, j]].T, [T, k, N]. The id -1 gives zeros."""
    projection = describe_projection("w", w, activations)
    tokens = read_tokens(x, projection)
    ids = read_ids(topk_ids, x, projection.experts, check_values=should_check_ids(backend, x.device, check_ids))
    return pick_backend(backend, x.device).routed_product(tokens, projection, ids).to(x.dtype)


@checks_keywords
def quantize_activations(
    x: Tensor, format: str, *, group_size: int | None = None, scale: Scale | None = None, backend: str = "auto"
) -> QuantizedTensor:
    """Quantize tokens [T, K] to "fp8" or "nvfp4".

    FP8 has a scale for each `group_size` values, for each token (-1), or for the tensor (None): `scale`, or else
    amax / 448. NVFP4 takes `scale` as its global scale; without it, each token has its own amax / 2688.
    """
    if torch.compiler.is_compiling():  # an op cannot return a QuantizedTensor, so the graph breaks here
        eager = torch.compiler.disable(quantize_activations)
        return eager(x, format, group_size=group_size, scale=scale, backend=backend)
    x, act_quant = describe_quantizer(x, format, group_size, scale)
    return wrap_tokens(pick_backend(backend, x.device).encode_tokens(x, act_quant))


def _fake_matmul(x: Tensor | QuantizedTensor, w: Weight, *, out_dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.empty(x.shape[0], w.shape[0], dtype=matmul_dtype(x, out_dtype), device=x.device)


@entry_point("matmul", _fake_matmul)
@checks_keywords
def matmul(
    x: Tensor | QuantizedTensor,
    w: Weight,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """x @ w.T for one matrix [N, K]. A quantized x is taken as it is, and gives bfloat16 unless `out_dtype` is set."""
    tokens, projection, dtype = describe_matmul(x, w, out_dtype, activations)
    out = pick_backend(backend, tokens.device).dense_product(tokens, projection, dtype)
    return out.to(matmul_dtype(x, out_dtype))
