# mypy: disable-error-code="import-not-found"
"""The kernels that vLLM 0.26 ships, each set up as vLLM's own layers do it."""

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace

import torch
from torch import Tensor

from ...errors import LabkitError
from ...formats import quantize
from .layers import Run, Weights


def router(top_k: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    return lambda x, logits: fused_topk(x, logits, top_k, True)[:2]


def _parts(w: Tensor, format: str) -> tuple[Tensor, ...]:
    """Codes, scales and any global scales, laid out as in a checkpoint."""
    parts = quantize(w, format).parts()
    return tuple(parts[name] for name in ("codes", "scales", "global_scale") if name in parts)


def triton(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    route = router(weights.top_k)
    if format == "fp8-block":
        (w1, scales1), (w2, scales2) = _parts(weights.w1, format), _parts(weights.w2, format)
        config = fp8_w8a8_moe_quant_config(scales1, scales2, block_shape=[128, 128])
    else:
        w1, w2, config = weights.w1.clone(), weights.w2.clone(), None
    return lambda x, logits: fused_experts(x, w1, w2, *route(x, logits), quant_config=config)


def openai_triton(weights: Weights, _format: str) -> Run:
    if weights.top_k.bit_count() != 1:
        raise LabkitError(f"it cannot route top-{weights.top_k}, which is not a power of two")
    # This puts vLLM's copy of triton_kernels under that name.
    import_module("vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    experts, _, inner = weights.w2.shape
    interleaved = torch.stack(weights.w1.chunk(2, 1), 2).flatten(1, 2).mT
    w2 = weights.w2.clone().mT
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, None), 2)
    bias = torch.tensor([0.0, -1.0], device=w2.device).repeat(experts, inner)  # its SwiGLU adds 1 to up

    def run(x: Tensor, logits: Tensor) -> Tensor:
        routes, gather, scatter = routing(logits, weights.top_k)
        h = matmul_ogs(x, interleaved, bias, routes, gather_indx=gather, fused_activation=swiglu)
        return matmul_ogs(h, w2, None, routes, scatter_indx=scatter, gammas=routes.gate_scal)

    return run


def deepgemm(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import deepgemm_moe_permute, deepgemm_unpermute_and_reduce
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

    experts, hidden, inner = weights.w2.shape
    route = router(weights.top_k)
    w1, w2 = _parts(weights.w1, format), _parts(weights.w2, format)

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
        codes, scales, owners, inverse, alignment = deepgemm_moe_permute(codes, scales, ids, experts, None, None)
        h, y, out = x.new_empty(len(codes), 2 * inner), x.new_empty(len(codes), hidden), torch.empty_like(x)
        with mk_alignment_scope(alignment):
            m_grouped_fp8_gemm_nt_contiguous((codes, scales), w1, h, owners)
            activated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False)
            m_grouped_fp8_gemm_nt_contiguous(activated, w2, y, owners)
        deepgemm_unpermute_and_reduce(y, ids, shares, inverse, None, out)
        return out

    return run


def marlin(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    route = router(weights.top_k)
    if format == "int4":
        kind = scalar_types.uint4b8
        w1, scales1, outer1, w2, scales2, outer2 = *_marlin_int4(weights.w1), *_marlin_int4(weights.w2)
    else:
        kind = scalar_types.float4_e2m1f
        w1, scales1, outer1, w2, scales2, outer2 = _marlin_nvfp4(weights)
    workspace = marlin_make_workspace_new(w1.device, 4)
    options = {"global_scale1": outer1, "global_scale2": outer2, "workspace": workspace}
    return lambda x, logits: fused_marlin_moe(
        x, w1, w2, None, None, scales1, scales2, *route(x, logits), kind.id, **options
    )


def _marlin_int4(w: Tensor) -> tuple[Tensor, Tensor, None]:
    from vllm._custom_ops import gptq_marlin_moe_repack
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    experts, rows, columns = w.shape
    codes, scales = (part.mT.contiguous() for part in _parts(w, "int4"))  # GPTQ's layout
    no_act_order = torch.empty(experts, 0, dtype=torch.int32, device=w.device)
    repacked = gptq_marlin_moe_repack(codes, no_act_order, columns, rows, 4)
    return repacked, marlin_moe_permute_scales(scales, columns, rows, 128), None


def _marlin_nvfp4(weights: Weights) -> tuple[Tensor, ...]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin

    experts, hidden, inner = weights.w2.shape
    layer = SimpleNamespace(
        num_experts=experts, hidden_size=hidden, intermediate_size_per_partition=inner, params_dtype=weights.w2.dtype
    )
    return prepare_nvfp4_moe_layer_for_marlin(layer, *_parts(weights.w1, "nvfp4"), *_parts(weights.w2, "nvfp4"), True)
