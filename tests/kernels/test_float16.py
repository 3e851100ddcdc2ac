"""A float16 row whose true result fits float16 is right, whatever the sizes of the values inside the layer."""

import pytest
import torch

import labkit
from tests.kernels.support import BF16, DEVICE, FP16, FP32, check_experts, hold, matrices, randn, routing

HIDDEN = 128
both_backends = pytest.mark.parametrize("backend", ["triton", "torch"])
WEIGHTS = {
    "fp16": ("fp16", {}),
    "bf16": ("bf16", {}),
    "fp32": ("fp32", {"dtype": FP32}),
    "fp8": ("fp8-block", {}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "int4": ("int4", {}),
    "int4-zeros": ("int4", {"symmetric": False, "dtype": BF16}),
    "int4-fp16": ("int4", {"symmetric": False, "dtype": FP16}),
    "int8-fp32": ("int8", {"dtype": FP32}),
}
# The sizes of the tokens, of gate and up, and of down.
SIZES = {"huge-inside": (3000, 0.2, 1e-6), "tiny-inside": (1, 1e-4, 3000)}


@both_backends
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("tokens", [3, pytest.param(6000, marks=pytest.mark.gpu)])
def test_activations_and_weights_outside_its_range(tokens, weights, sizes, backend):
    format, options = WEIGHTS[weights]
    of_tokens, of_first, of_down = SIZES[sizes]
    w1, w2 = (
        matrices(2, rows, HIDDEN, format, scale=scale, **options)
        for rows, scale in [(2 * HIDDEN, of_first), (HIDDEN, of_down)]
    )
    x = randn(tokens, HIDDEN, dtype=FP16, scale=of_tokens)
    x[1] /= 8
    got = check_experts(x, w1, w2, *routing(tokens, 2, 2), backend=backend, activations="none")
    assert got.abs().amax(1).min() > 1e-4  # or float16's smallest step would excuse any error


@both_backends
@pytest.mark.parametrize("activations", ["none", "fp8", "nvfp4"])
def test_an_experts_output_may_be_too_large_before_it_is_weighted(activations, backend):
    w1, w2 = matrices(2, 2 * HIDDEN, HIDDEN, "fp16"), matrices(2, HIDDEN, HIDDEN, "fp16", scale=1)
    x = randn(3, HIDDEN, dtype=FP16, scale=300)
    weights, ids = routing(3, 2, 2)
    assert labkit.reference.fused_experts(x, w1, w2, weights, ids).abs().max() > 2 * torch.finfo(FP16).max
    check_experts(x, w1, w2, weights / 1000, ids, backend=backend, activations=activations)


@both_backends
def test_a_shared_expert_may_cancel_what_would_not_fit(backend):
    gate, up, down = (randn(1, HIDDEN, HIDDEN, dtype=FP16, scale=0.1) for _ in range(3))
    shared = labkit.MoELayer(gate, up, down * -0.75, None, 1, renormalize=False)
    layer = labkit.MoELayer(gate, up, down, None, 1, renormalize=False, shared_expert=shared)
    x = randn(1, HIDDEN, dtype=FP16)
    x *= (100_000 / layer.replace(shared_expert=None).reference(100 * x).abs().max()).sqrt() * 100
    assert shared(x, backend=backend).isinf().any()
    got = layer(x, backend=backend)
    assert got.isfinite().all()
    assert labkit.compare(got, layer.reference(x)).rel_l2 < 3e-3  # the limit for a row


@both_backends
def test_exact_values_on_either_side_of_its_largest(backend):
    w1, w2 = torch.ones(1, 64, 64, device=DEVICE), torch.full((1, 64, 32), 2.0**-10, device=DEVICE)
    x = torch.tensor([[8.0], [0.5]], dtype=FP16, device=DEVICE).repeat(1, 64)  # SwiGLU gives 512^2 and 32^2
    ones = torch.ones(2, 1, device=DEVICE)
    got = labkit.fused_experts(x, w1.half(), w2.half(), ones, 0 * ones.long(), backend=backend)
    assert got.tolist() == [[8192] * 64, [32] * 64]


def test_mxfp4_blocks_far_below_their_matrixs_largest():
    values = randn(HIDDEN, HIDDEN, dtype=FP32, scale=1e-3)
    values[:, :32] *= 2.0**28
    x = randn(3, HIDDEN, dtype=FP16)
    x[:, :32] = 0
    weight = labkit.quantize(values, "mxfp4")
    hold(labkit.matmul(x, weight, backend="triton"), labkit.reference.matmul(x, weight), "mxfp4")


def test_a_result_that_does_not_fit_spoils_only_its_row():
    w1, w2 = matrices(2, 2 * HIDDEN, HIDDEN, "fp16"), matrices(2, HIDDEN, HIDDEN, "fp16")
    x = randn(3, HIDDEN, dtype=FP16)
    x[1] *= 3000
    got = labkit.fused_experts(x, w1, w2, *routing(3, 2, 2), backend="triton")
    assert torch.equal(got.isfinite().all(1), torch.tensor([True, False, True], device=DEVICE))
