"""The six operations: read the arguments, then apply the definitions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.checks import FLOATS
from ..specs.dense import describe_matmul, describe_quantizer, wrap_tokens
from ..specs.experts import Scale, Weight, describe_experts, describe_projection, read_tokens
from ..specs.keywords import checks_keywords
from ..specs.routing import check_logits, describe_softmax, read_ids, read_weights
from . import _experts, _routing


@checks_keywords
def route(
    router_logits: Tensor, top_k: int, *, renormalize: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The definition of `labkit.route`."""
    return _routing.route(*describe_softmax(router_logits, top_k, renormalize))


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
    intermediate: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.fused_moe`."""
    experts = describe_experts(
        w1, w2, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
    )
    x = read_tokens(x, experts.gate)
    logits, rule, _ = describe_softmax(router_logits, top_k, renormalize)
    check_logits(logits, x, experts.gate.experts)
    weights, ids = _routing.route(logits, rule)
    return _experts.run_experts(x, experts, weights, ids, read_intermediate(intermediate))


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
    intermediate: torch.dtype | None = None,
    check_ids: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.fused_experts`."""
    experts = describe_experts(
        w1, w2, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
    )
    x = read_tokens(x, experts.gate)
    ids = read_ids(topk_ids, x, experts.gate.experts, check_values=True)
    return _experts.run_experts(x, experts, read_weights(topk_weights, ids, x), ids, read_intermediate(intermediate))


@checks_keywords
def routed_matmul(
    x: Tensor, w: Weight, topk_ids: Tensor, *, activations: str = "auto", check_ids: bool = False, backend: str = "auto"
) -> Tensor:
    """The definition of `labkit.routed_matmul`."""
    projection = describe_projection("w", w, activations)
    x = read_tokens(x, projection)
    return _experts.routed_product(x, projection, read_ids(topk_ids, x, projection.experts, check_values=True))


@checks_keywords
def quantize_activations(
    x: Tensor, format: str, *, group_size: int | None = None, scale: Scale | None = None, backend: str = "auto"
) -> QuantizedTensor:
    """The definition of `labkit.quantize_activations`."""
    x, rounding = describe_quantizer(x, format, group_size, scale)
    return wrap_tokens(rounding.encode(x))


@checks_keywords
def matmul(
    x: Tensor | QuantizedTensor,
    w: Weight,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.matmul`. It is float32 whatever `out_dtype` says."""
    tokens, projection, _ = describe_matmul(x, w, out_dtype, activations)
    return _experts.dense_product(tokens, projection)


def read_intermediate(intermediate: torch.dtype | None) -> torch.dtype:
    if intermediate is not None and intermediate not in FLOATS:
        raise LabkitError(f"intermediate is {intermediate!r}: expected None, torch.bfloat16 or torch.float16")
    return intermediate or torch.float32
