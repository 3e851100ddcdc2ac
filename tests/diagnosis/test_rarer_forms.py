"""Forms of the faults, and of correct arithmetic, that `diagnose` tries only when the usual ones do not fit."""

import pytest
import torch
from torch.nn.functional import silu

import labkit
from tests.checkpoints.handmade import copy_of, edit_tensors
from tests.diagnosis.planting import swap_gate_and_up
from tests.golden.cases import Case


def golden(name, **options):
    case = Case(name)
    return case.load(**options).replace(shared_expert=None), case.expected()["x"]


def by_hand(layer, x, activate, linear=lambda tokens, matrix, gemm: tokens.float() @ matrix.T):
    weights, ids = layer.route(x)
    output = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (linear(x[tokens], each[expert].dequantize(), 0) for each in (layer.gate, layer.up))
        down = linear(activate(gate, up, expert), layer.down[expert].dequantize(), 1)
        output[tokens] += weights[tokens, slots, None] * down
    return output.to(x.dtype)


def assert_named(layer, x, output, fault, words):
    found = labkit.diagnose(layer, x, output)
    assert found.fault == fault
    assert words in " ".join(repr(found).split())
    return found


@pytest.mark.parametrize(
    ("activate", "words"),
    [
        (lambda gate, up, _: silu(gate.clamp(max=2)) * up, "to gate, but not to up"),
        (lambda gate, up, _: silu(gate) * up.clamp(-2, 2), "to up, but not to gate"),
    ],
)
def test_half_a_clamp(activate, words):
    layer, x = golden("deepseek-v4-nvfp4")
    assert_named(layer, x, by_hand(layer, x, activate), "no-clamp", words)


def test_gpt_oss_clamped_after_its_activation():
    layer, x = golden("gpt-oss-mxfp4")
    layer = layer.replace(swiglu_limit=0.5)
    gate_bias, up_bias, down_bias = (projection.bias.float() for projection in _projections(layer))

    def activate(gate, up, expert):
        gate, up = gate + gate_bias[expert], up + up_bias[expert]
        return (gate * torch.sigmoid(1.702 * gate)).clamp(max=0.5) * (up.clamp(-0.5, 0.5) + 1)

    weights, ids = layer.route(x)
    output = by_hand(layer, x, activate) + (weights[..., None] * down_bias[ids]).sum(1)
    assert_named(layer, x, output, "clamp-after-silu", "after SiLU")


def _projections(layer):
    experts = layer._experts()
    return experts.gate, experts.up, experts.down


@pytest.mark.parametrize("endings", [("qweight",), ("qweight", "qzeros")])
def test_nibbles_swapped_in_awqs_own_packing(endings, tmp_path):
    def swap(tensors):
        for key in filter(lambda key: key.endswith(endings), tensors):
            pairs = tensors[key].view(torch.uint8)
            tensors[key] = (pairs % 16 * 16 + pairs // 16).view(torch.int32)

    layer, x = golden("qwen3-awq-int4")
    folder = copy_of("qwen3-awq-int4", tmp_path)
    edit_tensors(folder, swap)
    assert_named(layer, x, labkit.load_moe(folder)(x), "nibbles-swapped", "as AWQ packs them")


def test_global_scales_that_were_merged():
    layer, x = golden("deepseek-v4-nvfp4")
    assert_named(layer, x, layer.merge_global_scales()(x), "one-global-scale", "rounded again")


def test_experts_that_run_out_of_room():
    layer, x = golden("qwen3-bf16")
    weights, ids = layer.route(x)
    place = torch.nn.functional.one_hot(ids).sum(1).cumsum(0).gather(1, ids)  # among its expert's tokens, from 1
    late = place > 4
    found = assert_named(layer, x, layer.routed(x, weights.masked_fill(late, 0), ids), "rows-dropped", "last rows")
    assert found.tokens == tuple(late.any(1).nonzero().flatten().tolist())
    assert found.experts == tuple(ids[late].unique().tolist())


def test_w4a4_that_is_emulated_wholly_in_bfloat16():
    layer, x = golden("deepseek-v4-nvfp4-router", activations="checkpoint")

    def emulated(layer):
        def linear(tokens, matrix, gemm):
            rounded = labkit.quantize_activations(tokens, "nvfp4", scale=layer.input_scales[gemm])
            return rounded.dequantize().bfloat16() @ matrix.bfloat16().T

        return by_hand(layer, x, lambda gate, up, _: silu(gate.clamp(max=10)) * up.clamp(-10, 10), linear)

    assert_named(layer, x, emulated(layer), None, "as an emulation does")
    assert_named(layer, x, emulated(swap_gate_and_up(layer)), "gate-up-swapped", "changed places")


def test_activations_that_are_rounded_otherwise_get_a_hint():
    layer, x = golden("qwen3-fp8-channel-ct", activations="fp8")
    assert_named(layer, x, layer.with_activations("none")(x), "unknown", 'with_activations("none")')


def seeded_layer(seed, experts, top_k, router_scale, **options):
    torch.manual_seed(seed)
    gate, up, down = (torch.randn(3, experts, 128, 128) / 11).bfloat16()
    router = (router_scale * torch.randn(experts, 128) / 11).bfloat16()
    return labkit.MoELayer(gate, up, down, router, top_k, renormalize=True, **options), torch.randn(33, 128)


def decoded_into(dtype):
    return lambda tokens, matrix, gemm: tokens.to(dtype).float() @ matrix.to(dtype).float().T


def clamped_at(limit):
    return lambda gate, up, expert: silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@pytest.mark.parametrize("capacity", [4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_full_buffers_under_a_router_that_gives_one_expert_nearly_all_the_weight(seed, capacity):
    layer, x = seeded_layer(seed, 8, 3, router_scale=8)
    x = x.bfloat16()
    weights, ids = layer.route(x)
    for expert in range(8):
        tokens, slots = torch.where(ids == expert)
        weights[tokens[capacity:], slots[capacity:]] = 0
    assert labkit.diagnose(layer, x, layer.reference.routed(x, weights, ids).bfloat16()).fault == "rows-dropped"


def test_missing_experts_that_held_nearly_all_of_a_tokens_weight():
    layer, x = seeded_layer(0, 8, 4, router_scale=1)
    x = x[:1].bfloat16()
    weights, ids = torch.tensor([[1.0, 1e-3, 1e-8, 1e-9]]), torch.tensor([[5, 2, 7, 0]])
    output = layer.reference.routed(x, weights * torch.tensor([0, 0, 1, 1]), ids).bfloat16()
    found = labkit.diagnose(layer, x, output, routing=(weights, ids))
    assert (found.fault, found.experts) == ("expert-missing", (2, 5))


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_weights_decoded_into_16_bits_are_correct_on_a_massive_token_under_a_clamp(seed):
    layer, x = seeded_layer(seed, 2, 2, router_scale=0, swiglu_limit=1.0)
    layer, x = layer.quantize("int8"), (100 * x[:4]).half()
    output = by_hand(layer, x, clamped_at(1.0), decoded_into(torch.float16))
    assert labkit.diagnose(layer, x, output).fault is None


def test_inverted_global_scales_under_a_clamp_with_weights_decoded_into_16_bits():
    layer, x = seeded_layer(0, 4, 2, router_scale=1, swiglu_limit=2.0)
    layer, x = layer.quantize("nvfp4"), x.bfloat16()

    def inverted(weight):
        parts = weight.parts()
        return labkit.QuantizedTensor.from_parts("nvfp4", **{**parts, "global_scale": 1 / parts["global_scale"]})

    wrong = layer.replace(gate=inverted(layer.gate), up=inverted(layer.up), down=inverted(layer.down))
    output = by_hand(wrong, x, clamped_at(2.0), decoded_into(torch.bfloat16))
    assert labkit.diagnose(layer, x, output).fault == "gain"
