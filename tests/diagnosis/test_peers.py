"""Other people's kernels come out as right, and as the named fault once their arguments are broken."""

import pytest
import torch

import labkit

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
E, H, I, K, T = 16, 512, 256, 4, 64  # noqa: E741


def normal(*shape, seed, std=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * std
    return values.to(DEVICE, torch.bfloat16)


def bf16_layer():
    shapes = [(E, I, H), (E, I, H), (E, H, I), (E, H)]
    gate, up, down, router = (normal(*shape, seed=seed, std=shape[-1] ** -0.5) for seed, shape in enumerate(shapes))
    return labkit.MoELayer(gate, up, down, router, K, renormalize=True)


# A peer gives its layer, and a function that binds its kernel to three matrices as an engine's loader does.


def transformers_grouped():
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=E, hidden_size=H, moe_intermediate_size=I, experts_implementation="grouped_mm")
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)

    def bind(gate, up, down):
        matrices = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
        return lambda x, weights, ids: torch.func.functional_call(experts, matrices, (x, ids, weights.to(x.dtype)))

    return bf16_layer(), bind


def vllm_bf16():
    pytest.importorskip("vllm", reason="vLLM is not installed")
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def bind(gate, up, down):
        w1 = torch.cat([gate, up], 1)
        return lambda x, weights, ids: fused_experts(x, w1, down, weights, ids.int())

    return bf16_layer(), bind


def vllm_fp8_block():
    pytest.importorskip("vllm", reason="vLLM is not installed")
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    def bind(gate, up, down):
        gate, up, down = gate.parts(), up.parts(), down.parts()
        w1, w1_scales = (torch.cat([gate[part], up[part]], 1) for part in ("codes", "scales"))
        config = fp8_w8a8_moe_quant_config(w1_scales, down["scales"], block_shape=[128, 128])
        return lambda x, weights, ids: fused_experts(x, w1, down["codes"], weights, ids.int(), quant_config=config)

    # Where DeepGEMM is installed, vLLM rounds its Triton kernel's activation scales to powers of two as well.
    activations = "fp8-ue8m0" if is_deep_gemm_e8m0_used() else "fp8"
    return bf16_layer().quantize("fp8-block").with_activations(activations), bind


@pytest.fixture(scope="module", params=[transformers_grouped, vllm_bf16, vllm_fp8_block], ids=lambda p: p.__name__)
def peer(request):
    return request.param()


def check(layer, kernel):
    def as_its_engine_calls_it(x, _w1, _w2, weights, ids):
        """With contiguous tensors, and no ids of -1."""
        return kernel(x.contiguous(), (weights * (ids >= 0)).contiguous(), ids.clamp(min=0).contiguous())

    return labkit.check_kernel(as_its_engine_calls_it, layer, replays=None)


def test_a_peer_is_right_in_every_case_and_is_timed(peer):
    layer, bind = peer
    result = check(layer, bind(layer.gate, layer.up, layer.down))
    assert result.passed, str(result)
    assert result.speedup > 0


def test_a_peer_given_up_before_gate_is_named_and_not_timed(peer):
    layer, bind = peer
    result = check(layer, bind(layer.up, layer.gate, layer.down))
    assert result.fault == "gate-up-swapped", str(result)
    assert result.speedup is None


def renormalized(weights):
    return weights / weights.sum(-1, keepdim=True)


WEIGHTINGS = {
    None: lambda weights, ids: renormalized(weights),
    "not-renormalized": lambda weights, ids: weights,
    "gain": lambda weights, ids: 2.5 * renormalized(weights),
    "expert-missing": lambda weights, ids: renormalized(weights) * (ids != 3),
}


@pytest.mark.parametrize("fault", WEIGHTINGS)
def test_a_peer_behind_its_own_router_is_diagnosed_from_its_output_alone(peer, fault):
    layer, bind = peer
    x = normal(T, H, seed=9)
    logits = x @ layer.router.T  # in 16 bits, as engines have them
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(K)
    output = bind(layer.gate, layer.up, layer.down)(x, WEIGHTINGS[fault](weights, ids), ids)
    diagnosis = labkit.diagnose(layer, x, output)
    assert diagnosis.fault == fault, str(diagnosis)
