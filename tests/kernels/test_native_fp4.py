"""NVFP4 on Blackwell: its logic in the interpreter, or on such a card; its machine code; and its check of itself."""

import re
import warnings

import pytest
import torch

import labkit
from labkit import reference
from labkit.kernels import grouped_gemm, launch, native_fp4
from tests.kernels import sass
from tests.kernels.compiling import SHARED_MEMORY_KIB, compiling_for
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
)

CPU = torch.device("cpu")
BLOCK_SCALED = {100: r"UTCOMMA\.(4X|BLOCK16)", 120: r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3"}


@pytest.fixture
def blackwell(monkeypatch):
    """Yields, for each GEMM that is launched, whether its tokens are FP4."""
    if DEVICE.type == "cuda" and launch.card_of(DEVICE).capability < 100:
        pytest.skip("needs a Blackwell GPU, or none")
    in_fp4 = []

    def watching(kernel, grid, device, **arguments):
        in_fp4.append(bool(arguments["tokens"][0].block_scales))
        launch.launch(kernel, grid, device, **arguments)

    monkeypatch.setattr(grouped_gemm, "launch", watching)
    monkeypatch.setattr(launch, "INTERPRETER", launch.Card(100, 227 * 1024, interpreted=True))
    monkeypatch.setattr(native_fp4, "_trusted", {randn(1).device: True})
    if DEVICE == CPU:  # where its own product would take long
        monkeypatch.setattr(native_fp4, "_ROWS", 8)
        monkeypatch.setattr(native_fp4, "_COLUMNS", 48)
    launch.card_of.cache_clear()
    yield in_fp4
    launch.card_of.cache_clear()


@pytest.mark.parametrize(
    ("tokens", "dtype", "apart", "options"),
    [
        (1, BF16, False, {}),
        (20, FP16, True, {"input_scales": (4 / 2688, 3 / 2688)}),
        (70, BF16, False, {"swiglu_limit": 1.0}),
    ],
)
def test_w4a4_goes_to_the_tensor_cores_as_codes(blackwell, tokens, dtype, apart, options):
    w1, w2 = expert_weights(3, 272, 48, "nvfp4", apart=apart)
    weights, ids = routing(tokens, 3, 2)
    ids[::7, 1] = -1
    check_experts(randn(tokens, 272, dtype=dtype), w1, w2, weights, ids, activations="nvfp4", **options)
    assert blackwell == [True, True]


@pytest.mark.parametrize(("dtype", "activations"), [(BF16, "none"), (FP16, "none"), (FP32, "none"), (BF16, "fp8")])
def test_other_activations_dequantize_the_same_weights(blackwell, dtype, activations):
    w1, w2 = expert_weights(2, 144, 48, "nvfp4")
    check_experts(randn(5, 144, dtype=dtype), w1, w2, *routing(5, 2, 1), activations=activations)
    assert blackwell == [False, False]


def test_a_gemm_is_emulated_unless_all_its_matrices_are_nvfp4(blackwell):
    w1, w2 = (matrices(2, 64, 128, "nvfp4"), matrices(2, 64, 128, "mxfp4")), matrices(2, 128, 64, "nvfp4")
    check_experts(randn(5, 128), w1, w2, *routing(5, 2, 1), activations="nvfp4")
    assert blackwell == [False, True]


@pytest.mark.parametrize("scale", [None, 0.002])
def test_tokens_that_come_quantized_are_multiplied_exactly(blackwell, scale):
    x, w = labkit.quantize_activations(randn(9, 80), "nvfp4", scale=scale), matrices(2, 136, 80, "nvfp4")[1]
    hold(labkit.matmul(x, w, out_dtype=FP32, backend="triton"), reference.matmul(x, w), "nvfp4")
    assert blackwell == [True]


def test_nan_stays_in_its_token(blackwell):
    x, w = randn(3, 64), matrices(1, 16, 64, "nvfp4")[0]
    x[1, 5] = torch.nan
    assert labkit.matmul(x, w, activations="nvfp4", backend="triton").isnan().all(1).tolist() == [False, True, False]


def multiply():
    x, w = randn(3, 64), matrices(1, 16, 64, "nvfp4")[0]
    got = labkit.matmul(x, w, activations="nvfp4", backend="triton")
    hold(got, reference.matmul(x, w, activations="nvfp4"), "nvfp4")


def test_a_card_is_compared_with_the_emulation_once(blackwell):
    native_fp4._trusted.clear()
    with warnings.catch_warnings(action="error"):
        multiply()
        multiply()
    assert blackwell == [False, True, True, True]


@pytest.mark.parametrize(("fault", "said"), [("scales", "differed from the emulated one"), ("raises", "RuntimeError")])
def test_a_card_that_differs_is_emulated_and_says_so(blackwell, monkeypatch, fault, said):
    watching = grouped_gemm.launch

    def faulty(kernel, grid, device, **arguments):
        [tokens] = arguments["tokens"]
        if tokens.block_scales and fault == "raises":
            raise RuntimeError("PassManager::run failed")
        neighbours = tuple(each.roll(1, 1) for each in tokens.block_scales)
        watching(kernel, grid, device, **arguments | {"tokens": (tokens._replace(block_scales=neighbours),)})

    native_fp4._trusted.clear()
    monkeypatch.setattr(grouped_gemm, "launch", faulty)
    with pytest.warns(UserWarning, match=f"FP4 tensor cores are not used, since .*{said}"):
        multiply()
    assert blackwell[-1] is False


def ones(hidden=512):
    weights = labkit.quantize(torch.ones(2, hidden, hidden), "nvfp4")
    return labkit.MoELayer(weights, weights, weights, torch.ones(2, hidden), 2, renormalize=True, activations="nvfp4")


@pytest.mark.parametrize(
    ("card", "tokens"), [pytest.param(100, 1, marks=pytest.mark.each_triton), (100, 1000), (120, 1000)]
)
def test_the_machine_code_has_the_block_scaled_mma(card, tokens):
    layer, ids = ones(), torch.zeros(tokens, 2, dtype=torch.int32)
    with compiling_for(card) as kernels:
        layer.routed(torch.ones(tokens, 512, dtype=BF16), ids.float(), ids, "triton")
        assert f"FP4 is on the tensor cores of sm_{card}" in layer.config(tokens, backend="triton").reason
    gate_up, down = (each for each in kernels if each.name == "generic_gemm")
    for kernel in (gate_up, down):
        mmas = set(re.findall(r"\b\w*MMA[\w.]*", sass.listing(kernel)))
        assert mmas and all(re.match(BLOCK_SCALED[card], each) for each in mmas)
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[card] * 1024
        assert (kernel.metadata.tmem_size or 0) <= 512  # columns
        assert sass.spilled_bytes(kernel) <= 32  # a few addresses, and no sums


def test_other_cards_take_the_packed_emulation():
    with compiling_for(90):
        assert ones().config(1, backend="triton").tuned and not native_fp4.has_trusted_cores(CPU)


def test_a_tile_that_the_mma_cannot_take_is_refused():
    layer = ones(64)
    with compiling_for(100), pytest.raises(labkit.LabkitError, match=r"block_n is 64, .* takes only 128"):
        layer(torch.ones(1, 64, dtype=BF16), config=layer.config(1, backend="triton").replace(block_n=64))
