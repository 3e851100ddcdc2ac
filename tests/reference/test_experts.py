"""The experts and the two matmuls against float64, in the reference and the PyTorch back end."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import LabkitError, quantize, reference
from labkit import reference as _experts
from labkit.kernels import torch_fallback
from tests.formats.oracle import fp8, nvfp4, random, seeded
from tests.reference import oracle
from tests.reference.oracle import array, assert_close, by_token, matrices

both = pytest.mark.parametrize("ops", [reference, labkit], ids=["reference", "torch"])

X = random(5, 32, seed=9)
WEIGHTS = random(5, 3, seed=8)
IDS = torch.tensor([[0, 1, 3], [3, 3, 3], [1, -1, 0], [-1, -1, -1], [0, 3, 0]])  # no token names expert 2
FORMATS = ["bf16", "fp16", "fp32", "fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4", "int8"]


def one_number(ops, gate, up, **options):
    """A layer whose sizes are all 1, so that its output is the activation of these two values."""
    one = torch.ones(1, 1)
    return ops.fused_experts(one, (gate * one, up * one), one, one, torch.tensor([[0]]), **options).item()


@both
@pytest.mark.parametrize(
    ("gate", "up", "options", "want"),
    [
        (3, 5, {}, 2.8577224 * 5),
        (3, 5, {"swiglu_limit": 2}, 1.7615942 * 2),
        (3, -5, {"swiglu_limit": 2, "clamp": "after"}, 2 * -2),
        (2.1, 1, {"swiglu_limit": 2, "clamp": "after"}, 1.8708967),
        (-3, 1, {"swiglu_limit": 2}, -0.14227762),  # the gate has no lower bound
        (3, 5, {"swiglu_limit": 1e300}, 2.8577224 * 5),
    ],
)
def test_the_activation_by_hand(ops, gate, up, options, want):
    assert one_number(ops, gate, up, **options) == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize(("dtype", "digits"), [(torch.bfloat16, 8), (torch.float16, 11)])
def test_intermediate_rounds_gate_up_silu_and_their_product(dtype, digits):
    def stored(value):
        fraction, exponent = math.frexp(value)
        return math.ldexp(round(fraction * 2**digits), exponent - digits)

    for gate, up in random(20, 2).tolist():
        silu = stored(stored(gate) / (1 + math.exp(-stored(gate))))
        assert one_number(reference, gate, up, intermediate=dtype) == stored(silu * stored(up))


def test_intermediate_is_a_float_dtype():
    with pytest.raises(LabkitError, match="intermediate is 'bf16'"):
        one_number(reference, 1, 1, intermediate="bf16")


@both
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("clamp", ["before", "after"])
def test_every_format_with_repeated_and_absent_experts(ops, format, clamp):
    gate, up, down = (quantize(each, format) for each in matrices(inner=64))
    got = ops.fused_experts(X, (gate, up), down, WEIGHTS, IDS, swiglu_limit=1.0, clamp=clamp, activations="none")
    assert_close(got, oracle.experts(X, gate, up, down, WEIGHTS, IDS, partial(oracle.swiglu, limit=1.0, clamp=clamp)))


@both
@seeded
@given(tokens=st.integers(1, 9), count=st.integers(1, 7), hidden=st.integers(8, 33), inner=st.integers(1, 21))
def test_any_ragged_size_with_blocks_across_the_seam_of_gate_and_up(ops, tokens, count, hidden, inner):
    gate, up, down = matrices(count, hidden, inner)
    w1 = quantize(torch.cat([gate, up], 1), "fp8-block", block=(8, 16))
    x, logits = random(tokens, hidden, seed=9), random(tokens, count)
    top_k = 1 + tokens % count
    routing = oracle.route(array(logits), top_k, True)
    got = ops.fused_moe(x, w1, down, logits, top_k, renormalize=True, activations="none")
    assert_close(got, oracle.experts(x, *w1.dequantize().chunk(2, 1), down, *routing))


PER_TOKEN = (1, 10**6)


@both
@pytest.mark.parametrize(
    ("format", "options", "first", "second"),
    [
        ("fp8-block", {}, by_token(fp8, (1, 64)), None),
        ("fp8-block", {"activations": "fp8-ue8m0"}, by_token(fp8, (1, 64), power_of_two=True), None),
        ("fp8-channel", {}, by_token(fp8, PER_TOKEN), None),
        ("fp8-tensor", {}, by_token(fp8, PER_TOKEN), None),
        ("fp8-block", {"input_scales": (0.01, 0.02)}, by_token(fp8, PER_TOKEN, 0.01), by_token(fp8, PER_TOKEN, 0.02)),
        ("mxfp4", {"activations": "fp8"}, by_token(fp8, (1, 128)), None),
        ("int4", {"activations": "fp8"}, by_token(fp8, PER_TOKEN), None),
        ("nvfp4", {}, np.array, None),
        ("nvfp4", {"activations": "nvfp4"}, by_token(nvfp4), None),
        ("bf16", {"activations": "nvfp4", "input_scales": (2e-3, 5e-3)}, by_token(nvfp4, 2e-3), by_token(nvfp4, 5e-3)),
    ],
)
def test_how_the_input_of_each_gemm_is_rounded(ops, format, options, first, second):
    block = {"block": (32, 64)} if format == "fp8-block" else {}
    gate, up, down = (quantize(each, format, **block) for each in matrices(hidden=160, inner=96))
    x = random(5, 160, seed=9)
    want = oracle.experts(x, gate, up, down, WEIGHTS, IDS, rounded=(first, second or first))
    assert_close(ops.fused_experts(x, (gate, up), down, WEIGHTS, IDS, **options), want)


@both
def test_auto_decides_for_each_matrix(ops):
    gate, up, down = matrices()
    down = quantize(down, "fp8-channel")
    want = oracle.experts(X, gate, up, down, WEIGHTS, IDS, rounded=(np.array, by_token(fp8, PER_TOKEN)))
    assert_close(ops.fused_experts(X, (gate, up), down, WEIGHTS, IDS), want)


@both
@pytest.mark.parametrize("activations", ["none", "fp8", "nvfp4"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e38])
def test_a_bad_token_shows_a_zero_token_gives_zeros_and_no_other_row_changes(ops, activations, bad):
    gate, up, down = matrices()
    run = partial(ops.fused_experts, w1=(gate, up), w2=down, topk_ids=IDS, activations=activations)
    x, weights = X.clone(), WEIGHTS.where(IDS >= 0, math.nan)  # the id -1 adds nothing, whatever its weight
    x[0, 3] = x[3, 3] = bad
    x[1] = 0
    got = run(x, topk_weights=weights)
    assert not got[0].isfinite().all()
    assert not got[[1, 3]].any()
    assert torch.equal(got[[2, 4]], run(X, topk_weights=WEIGHTS)[[2, 4]])


@both
def test_long_inputs_go_in_chunks(ops, monkeypatch):
    monkeypatch.setattr(_experts, "_TOKENS_AT_ONCE", 2)
    monkeypatch.setattr(torch_fallback, "_SCRATCH_VALUES", 2 * 3 * 32)
    gate, up, down = matrices()
    assert_close(ops.fused_experts(X, (gate, up), down, WEIGHTS, IDS), oracle.experts(X, gate, up, down, WEIGHTS, IDS))
    assert_close(ops.matmul(X, gate[0]), array(X) @ array(gate[0]).T)


@both
@pytest.mark.parametrize(("format", "rounded"), [("int4", np.array), ("fp8-channel", by_token(fp8, PER_TOKEN))])
def test_routed_matmul_and_matmul(ops, format, rounded):
    w = quantize(matrices()[0], format)
    products = np.einsum("tk,enk->ten", [rounded(token) for token in array(X)], array(w))
    want = [[products[t, e] * (e >= 0) for e in ids] for t, ids in enumerate(IDS.tolist())]
    assert_close(ops.routed_matmul(X, w, IDS), np.array(want))
    assert_close(ops.matmul(X, w[2]), products[:, 2])


@both
@pytest.mark.parametrize("format", ["nvfp4", "fp16", "int8"])
def test_matmul_does_not_round_quantized_tokens_again(ops, format):
    x, w = quantize(X, format), quantize(random(7, 32), "fp8-block")
    options = {"activations": "none"} if format == "fp16" else {}
    assert_close(ops.matmul(x, w, out_dtype=torch.float32, **options), array(x) @ array(w).T)


@both
def test_autocast_changes_nothing(ops):
    gate, up, down = matrices()
    with torch.autocast("cpu", torch.bfloat16):
        got = ops.fused_experts(X, (gate, up), down, WEIGHTS, IDS)
    assert_close(got, oracle.experts(X, gate, up, down, WEIGHTS, IDS))


def test_the_reference_sidesteps_a_lowered_matmul_precision(request):
    """Few CPUs act on the setting, so the test looks for a sum that only the float64 detour gets right."""
    setting = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
    setting.fp32_precision = "bf16"
    x = torch.tensor([[2.0**30, *[1.0] * 62, -(2.0**30)]])
    got = reference.matmul(x, torch.ones(1, 64))
    assert (got.dtype, got.item()) == (torch.float32, 62)
