"""Inputs that have broken other MoE kernels."""

import pytest
import torch

import labkit
from labkit.kernels import combine, fused_moe, permute
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    check_experts,
    expert_weights,
    hold,
    matrices,
    randn,
    routing,
    same_bits,
)

both_backends = pytest.mark.parametrize("backend", ["triton", "torch"])
each_rounding = pytest.mark.parametrize(
    ("format", "options"),
    [
        ("bf16", {}),
        ("bf16", {"swiglu_limit": 2.0}),
        ("fp8-block", {}),
        ("fp8-tensor", {"input_scales": (0.01, 0.01)}),
        ("nvfp4", {"activations": "nvfp4"}),
        ("nvfp4", {"activations": "nvfp4", "input_scales": (0.002, 0.002), "swiglu_limit": 2.0}),
    ],
)


@both_backends
@pytest.mark.parametrize("format", ["bf16", "fp8-block"])
def test_the_id_minus_one_adds_nothing_whatever_its_weight(format, backend):
    weights, ids = routing(6, 3, 2)
    ids[0] = -1
    ids[1:, 1] = -1
    weights[ids == -1] = torch.nan
    got = check_experts(randn(6, 64), *expert_weights(3, 64, 32, format), weights, ids, backend=backend)
    assert not got[0].any()


@both_backends
def test_an_id_past_the_last_expert_is_named_when_ids_are_checked(backend):
    weights, ids = routing(4, 3, 2)
    ids[2, 1] = 3
    with pytest.raises(labkit.LabkitError, match=r"topk_ids holds 3 at \[2, 1\]"):
        labkit.fused_experts(
            randn(4, 64),
            *expert_weights(3, 64, 32, "bf16"),
            weights,
            ids,
            check_ids=DEVICE.type == "cuda",
            backend=backend,
        )


def test_unchecked_ids_outside_the_experts_add_nothing(monkeypatch):
    monkeypatch.setattr("labkit.ops.should_check_ids", lambda *_: False)  # as on a GPU
    arguments = (randn(4, 64), *expert_weights(3, 64, 32, "int4", group_size=32, act_order=True))
    weights, ids = routing(4, 3, 2)
    wild = ids.clone()
    wild[:, 1] = torch.tensor([3, -7, 2**32, 2**32 + 1])
    ids[:, 1] = -1
    got = labkit.fused_experts(*arguments, weights, wild, backend="triton")
    assert same_bits(got, check_experts(*arguments, weights, ids))


@both_backends
def test_an_expert_named_twice_counts_twice(backend):
    arguments = (randn(12, 64, dtype=FP32), *expert_weights(2, 64, 32, "bf16"))
    ones = torch.ones(12, 3, device=DEVICE)
    thrice = labkit.fused_experts(*arguments, ones, ones.long(), backend=backend)
    once = labkit.reference.fused_experts(*arguments, ones[:, :1], ones[:, :1].long())
    hold(thrice, 3 * once, "bf16", backend=backend)


@both_backends
@each_rounding
def test_a_bad_token_shows_and_changes_no_other(format, options, backend):
    w1, w2 = expert_weights(2, 64, 32, format)
    x, logits = randn(8, 64), randn(8, 2, dtype=FP32)
    clean = labkit.fused_moe(x, w1, w2, logits, 2, backend=backend, **options)
    x[1, 3], x[2], x[3] = torch.nan, torch.inf, 1e30
    logits[4, 0], logits[5, 1] = torch.nan, torch.inf
    got = labkit.fused_moe(x, w1, w2, logits, 2, backend=backend, **options)
    assert same_bits(got[[0, 6, 7]], clean[[0, 6, 7]])
    assert not got[[1, 2, 4, 5]].isfinite().all(1).any()


@both_backends
@each_rounding
def test_a_token_of_zeros_gives_zeros_in_float16(format, options, backend):
    x = randn(4, 256, dtype=FP16)
    x[1], x[2, :128] = 0, 0
    got = check_experts(x, *expert_weights(2, 256, 32, format), *routing(4, 2, 1), backend=backend, **options)
    assert not got[1].any()


@both_backends
@each_rounding
def test_no_tokens(format, options, backend):
    w1, w2 = expert_weights(2, 64, 32, format)
    x = randn(0, 64)
    assert labkit.fused_moe(x, w1, w2, randn(0, 2), 2, backend=backend, **options).shape == (0, 64)
    assert labkit.routed_matmul(x, w1, routing(0, 2, 2)[1], backend=backend).shape == (0, 2, 64)
    assert labkit.matmul(x, w1[0], backend=backend).shape == (0, 64)
    for rounding in ("fp8", "nvfp4"):
        assert labkit.quantize_activations(x, rounding, backend=backend).dequantize().shape == (0, 64)


@both_backends
def test_nothing_needs_to_be_contiguous_or_aligned(backend):
    x = randn(64, 10).T[::2]
    w1 = randn(3, 64, 65, scale=0.1)[:, :, 1:]
    w2 = randn(3, 32, 64, scale=0.1).mT
    weights, ids = (tensor.T.contiguous().T for tensor in routing(5, 3, 2))
    check_experts(x, w1, w2, weights, ids, backend=backend)


@pytest.mark.parametrize("ratio", [1.25, 10, 0.1])
def test_gate_and_up_keep_their_own_global_scales(ratio):
    (gate, up), down = expert_weights(2, 64, 32, "nvfp4", apart=True)
    parts = up.parts() | {"global_scale": gate.parts()["global_scale"] * ratio}
    up = labkit.QuantizedTensor.from_parts("nvfp4", **parts)
    check_experts(randn(5, 64), (gate, up), down, *routing(5, 2, 2))
    assert same_bits(up.parts()["scales"], parts["scales"])


@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "int4"])
def test_a_zero_scale_over_nonzero_codes_gives_zeros(format):
    parts = matrices(1, 16, 128, format)[0].parts()
    parts["scales"] = torch.zeros_like(parts["scales"])
    weight = labkit.QuantizedTensor.from_parts(format, **parts)
    assert not labkit.matmul(randn(3, 128, scale=1e6), weight, backend="triton").any()


def test_a_call_after_an_interrupted_one_is_right(monkeypatch):
    arguments = (randn(17, 64), *expert_weights(3, 64, 32, "bf16"), *routing(17, 3, 2))
    for module in (permute, combine):
        launch = module.launch

        def interrupted(*args, launch=launch, **kwargs):
            launch(*args, **kwargs)
            raise KeyboardInterrupt

        with monkeypatch.context() as patches:
            patches.setattr(module, "launch", interrupted)
            with pytest.raises(KeyboardInterrupt):
                labkit.fused_experts(*arguments, backend="triton")
        check_experts(*arguments)


def test_an_edit_to_a_plain_weight_takes_effect():
    w1, w2 = randn(2, 64, 64, scale=0.1), randn(2, 64, 32, scale=0.1)
    arguments = (randn(3, 64), w1, w2, *routing(3, 2, 1))
    before = check_experts(*arguments)
    w2 *= 2
    assert torch.equal(check_experts(*arguments), 2 * before)


@pytest.mark.parametrize("tokens", [5, 33, pytest.param(20_000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("of_router", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("of_tokens", [BF16, FP16, FP32], ids=str)
def test_router_logits_round_neither_side(of_tokens, of_router, tokens):
    x, router = randn(tokens, 128, dtype=of_tokens), randn(128, 7, dtype=of_router).T
    exact = x.double() @ router.double().T
    assert labkit.compare(fused_moe.router_logits(x, router), exact).rel_l2 < 1e-6


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_shared_expert_of_another_format_and_width_is_added_by_its_weight(score):
    shared = labkit.MoELayer(
        *(matrices(1, *shape, "fp8-channel") for shape in [(48, 64), (48, 64), (64, 48)]),
        randn(1, 64, scale=0.2),
        1,
        renormalize=False,
        score=score,
        scaling=0.7,
    )
    (gate, up), down = expert_weights(3, 64, 32, "bf16", apart=True)
    layer = labkit.MoELayer(gate, up, down, randn(3, 64), 2, renormalize=True, shared_expert=shared)
    x = randn(3, 64)
    hold(layer(x, backend="triton"), layer.reference(x), "fp8-channel")
