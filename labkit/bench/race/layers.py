"""The job that every contender does, as labkit and transformers do it.

A builder starts from bfloat16 weights and makes its own copy. Quantizing and repacking are not timed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import quantize
from ...ops import fused_moe

# From x [T, H] and router logits [T, E]: softmax, top-k, renormalise, SwiGLU experts, weighted sum.
Run = Callable[[Tensor, Tensor], Tensor]


class Weights(NamedTuple):
    w1: Tensor  # [E, 2I, H], gate first
    w2: Tensor  # [E, H, I]
    top_k: int


def ours(weights: Weights, format: str) -> Run:
    w1, w2 = (quantize(w.clone(), format) for w in (weights.w1, weights.w2))
    return lambda x, logits: fused_moe(x, w1, w2, logits, weights.top_k, renormalize=True)


def transformers_experts(implementation: str, weights: Weights, _format: str) -> Run:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    count, hidden, inner = weights.w2.shape
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": weights.w1.clone(), "down_proj": weights.w2.clone()}, assign=True)

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = logits.softmax(-1, dtype=torch.float32).topk(weights.top_k)
        return experts(x, ids, (shares / shares.sum(-1, keepdim=True)).to(x.dtype))

    return run
