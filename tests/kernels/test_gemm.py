"""Every decoder, epilogue and tile of the GEMM, against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.kernels import copies, fused_moe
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

FORMATS = {
    "bf16": ("bf16", {}),
    "fp16": ("fp16", {}),
    "fp32": ("fp32", {"dtype": FP32}),
    "fp8-block": ("fp8-block", {}),
    "fp8-block-64x32": ("fp8-block", {"block": (64, 32)}),
    "fp8-channel": ("fp8-channel", {}),
    "fp8-tensor": ("fp8-tensor", {}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp8": ("mxfp8", {}),
    "int4": ("int4", {}),
    "int4-zeros-fp16": ("int4", {"group_size": 32, "symmetric": False, "dtype": FP16}),
    "int4-act-order": ("int4", {"group_size": 32, "act_order": True, "apart": True}),
    "int4-fp32": ("int4", {"dtype": FP32}),
    "int4-zeros-fp32": ("int4", {"group_size": 64, "symmetric": False, "dtype": FP32}),
    "int8-rows-fp32": ("int8", {"group_size": -1, "dtype": FP32}),
    "int8-zeros-act-order": ("int8", {"group_size": 64, "symmetric": False, "act_order": True}),
}


def weights_for(name, experts, hidden, inner):
    format, options = FORMATS[name]
    return expert_weights(experts, hidden, inner, format, **options)


@pytest.mark.newest_triton
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", FORMATS)
def test_partial_blocks_and_a_seam_inside_one(name, backend):
    w1, w2 = weights_for(name, 2, 320, 192)
    check_experts(randn(16, 320), w1, w2, *routing(16, 2, 2), backend=backend)


@pytest.mark.parametrize("name", ["mxfp4", "int4", "int4-fp32"])
def test_w4a8_with_a_last_step_that_is_half_of_one(name):
    w1, w2 = weights_for(name, 2, 320, 192)
    check_experts(randn(16, 320), w1, w2, *routing(16, 2, 2), activations="fp8")


@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("name", FORMATS)
def test_any_weights_take_any_float(name, dtype):
    w1, w2 = weights_for(name, 2, 96, 32)
    check_experts(randn(16, 96, dtype=dtype), w1, w2, *routing(16, 2, 1), activations="none")


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("nvfp4", "nvfp4"),
        ("nvfp4", "fp8"),
        ("mxfp4", "fp8-ue8m0"),
        ("fp8-block", "fp8-ue8m0"),
        ("fp8-tensor", "fp8"),
        ("fp8-block", "nvfp4"),
        ("bf16", "fp8"),
        ("fp16", "nvfp4"),
        ("int4-act-order", "fp8"),
    ],
)
def test_rounded_activations(name, activations, static):
    w1, w2 = weights_for(name, 2, 256, 64)
    largest = 2688 if activations == "nvfp4" else 448
    scales = (3 / largest, 2 / largest) if static else None  # low enough to clip
    check_experts(randn(16, 256), w1, w2, *routing(16, 2, 2), activations=activations, input_scales=scales)


@pytest.mark.parametrize(
    ("format", "options", "activations"),
    [
        ("int8", {}, "int8"),  # whose last group is short
        ("int8", {"group_size": 64, "symmetric": False, "act_order": True}, "mxfp8"),
        ("int4", {"group_size": 192, "dtype": FP16}, "nvfp4"),
        ("int4", {"group_size": 64, "symmetric": False, "dtype": FP32, "apart": True}, "mxfp4"),
    ],
)
def test_integers_that_16_bits_cannot_hold_are_not_rounded(format, options, activations):
    w1, w2 = expert_weights(2, 320, 192, format, **options)
    arguments = (randn(16, 320, dtype=FP32), w1, w2, *routing(16, 2, 2))
    got = check_experts(*arguments, activations=activations)
    assert labkit.compare(got, labkit.reference.fused_experts(*arguments, activations=activations)).median_row < 1e-5


@pytest.mark.parametrize("name", ["bf16", "nvfp4", "fp8-block", pytest.param("int4-act-order", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "counts",
    [(1, 0), (16, 17, 33, 0), (48, 49, 65, 0), (80, 96, 97, 1), (128, 144, 160, 161, 0), (288, 289, 64)],
    ids=lambda counts: "-".join(map(str, counts)),
)
def test_every_tile_at_its_edges(name, counts):
    """Each count is one expert's tokens: none, a full tile, one more, and a tail of each width."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids))][:, None].to(DEVICE)
    w1, w2 = weights_for(name, len(counts), 128, 64)
    check_experts(randn(len(ids), 128), w1, w2, torch.rand(ids.shape, device=DEVICE), ids)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("clamp", ["before", "after"])
def test_swiglu_limit(clamp, backend):
    w1, w2 = weights_for("bf16", 2, 64, 32)
    arguments = (randn(8, 64, scale=3), w1, w2, *routing(8, 2, 2))
    got = check_experts(*arguments, swiglu_limit=1.0, clamp=clamp, backend=backend)
    other = "after" if clamp == "before" else "before"
    assert labkit.compare(got, labkit.reference.fused_experts(*arguments, swiglu_limit=1.0, clamp=other)).rel_l2 > 0.05


@pytest.mark.parametrize(("gate", "up", "down"), [("nvfp4", "bf16", "int4"), ("int8", "fp8-block", "mxfp4")])
def test_formats_may_differ_within_a_layer(gate, up, down):
    w1 = (matrices(2, 64, 256, gate), matrices(2, 64, 256, up))
    arguments = (randn(16, 256), w1, matrices(2, 256, 64, down), *routing(16, 2, 2))
    got = labkit.fused_experts(*arguments, backend="triton")
    hold(got, labkit.reference.fused_experts(*arguments), "int4")


@pytest.mark.parametrize("activations", ["auto", "fp8"])
@pytest.mark.parametrize("formats", [("fp8-block", "int4"), ("int4", "fp8-block")])
def test_gate_and_up_each_get_tokens_in_their_own_form(formats, activations):
    w1 = tuple(matrices(2, 128, 256, format) for format in formats)
    check_experts(randn(3, 256), w1, matrices(2, 256, 128, "fp8-block"), *routing(3, 2, 2), activations=activations)


def test_a_seam_inside_a_packed_tile():
    w1 = matrices(2, 2 * 21, 64, "nvfp4")
    check_experts(randn(5, 64), w1, randn(2, 64, 21, scale=0.2), *routing(5, 2, 2))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp4_decoding_is_exact_for_every_code_under_every_scale(format, dtype):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(127, 4)
    if format == "nvfp4":
        scales = torch.stack([torch.arange(127).roll(shift) for shift in range(4)], 1).to(torch.uint8)
        parts = {"scales": scales.view(torch.float8_e4m3fn), "global_scale": torch.tensor(0.5)}
    else:
        parts = {"scales": (torch.arange(254).view(127, 2) % 20 + 112).to(torch.uint8)}
    weight = labkit.QuantizedTensor.from_parts(format, codes=codes, **parts)
    got = labkit.matmul(torch.eye(64, dtype=dtype, device=DEVICE), weight.to(DEVICE), out_dtype=FP32, backend="triton")
    assert torch.equal(got.cpu(), weight.dequantize().T)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("rows", [72, 128])
def test_symmetric_int4_is_rounded_once_under_scales_of_either_sign_and_any_size(rows, dtype):
    parts = matrices(1, rows, 256, "int4")[0].parts()
    parts["codes"] = torch.randint_like(parts["codes"], -(2**31), 2**31 - 1)
    parts["scales"] = (randn(rows, 2).sign() + randn(rows, 2, scale=0.1)) * 2.0 ** -torch.randint(12, (rows, 2)).to(
        DEVICE, BF16
    )
    parts["scales"][5] = 0
    weight = labkit.QuantizedTensor.from_parts("int4", **parts)
    got = labkit.matmul(torch.eye(256, dtype=dtype, device=DEVICE), weight, out_dtype=FP32, backend="triton")
    assert torch.equal(got, weight.dequantize().T.to(dtype).float())


def test_float32_tokens_keep_every_bit_up_to_the_largest():
    x = randn(16, 64, dtype=FP32) * 2.0 ** torch.randint(-90, 120, (16, 64), device=DEVICE)
    x[0, :2] = torch.tensor([1, -1]) * torch.finfo(FP32).max
    assert torch.equal(labkit.matmul(x, torch.eye(64, dtype=BF16, device=DEVICE), backend="triton"), x)


@pytest.mark.parametrize("activations", ["none", "fp8"])
def test_fp8_decoding_is_exact_for_every_code(activations):
    finite = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F] + [0, 0], dtype=torch.uint8)
    weight = labkit.QuantizedTensor.from_parts(
        "fp8-tensor", codes=finite.view(torch.float8_e4m3fn).view(8, 32), scales=torch.tensor(2.0)
    )
    x = 448 * torch.eye(32, dtype=BF16, device=DEVICE)
    got = labkit.matmul(x, weight.to(DEVICE), out_dtype=FP32, activations=activations, backend="triton")
    assert torch.equal(got.cpu(), 448 * weight.dequantize().T)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", ["bf16", "int4-zeros-fp16", "int8-zeros-act-order", "fp8-block"])
def test_routed_matmul(name, backend):
    format, options = FORMATS[name]
    weight = matrices(3, 72, 192, format, **options)
    x = randn(19, 192)
    ids = torch.randint(-1, 3, (19, 2), device=DEVICE, dtype=torch.int32)
    got = labkit.routed_matmul(x, weight, ids, backend=backend)
    hold(got, labkit.reference.routed_matmul(x, weight, ids), format, backend=backend)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("tokens", "options", "name"),
    [
        ("fp8-block", {"block": (1, 128)}, "fp8-block"),
        ("fp8-block", {"block": (4, 16)}, "fp8-block"),
        ("fp8-tensor", {}, "fp8-channel"),
        ("fp8-channel", {}, "int8-zeros-act-order"),
        ("fp8-block", {"block": (1, 64)}, "int8-zeros-act-order"),
        ("fp8-block", {"block": (1, 32)}, "nvfp4"),
        ("nvfp4", {}, "nvfp4"),
        ("int4", {}, "bf16"),
    ],
)
def test_matmul_takes_quantized_tokens(tokens, options, name, backend):
    format, weight_options = FORMATS[name]
    weight = matrices(1, 136, 320, format, **weight_options)[0]
    x = labkit.quantize(randn(37, 320), tokens, **options)
    got = labkit.matmul(x, weight, backend=backend)
    assert got.dtype == BF16
    hold(got, labkit.reference.matmul(x, weight), "plain", backend=backend)


def test_matmul_with_ragged_unaligned_fp8():
    weight = matrices(1, 132, 300, "fp8-block")[0]
    x = randn(7, 300)
    got = labkit.matmul(x, weight, out_dtype=FP32, backend="triton")
    assert labkit.compare(got, labkit.reference.matmul(x, weight)).mean_abs_ratio < 1e-3


def test_blocks_too_narrow_for_a_dot_are_refused_by_name():
    with pytest.raises(labkit.LabkitError, match='multiples of 16 columns, not of 8: use backend="torch"'):
        labkit.matmul(randn(1, 64), matrices(1, 16, 64, "fp8-block", block=(8, 8))[0], backend="triton")


def test_chunks_of_tokens_change_nothing(monkeypatch):
    w1, w2 = weights_for("bf16", 3, 64, 32)
    arguments = (randn(14, 64), w1, w2, *routing(14, 3, 2))
    whole = labkit.fused_experts(*arguments, backend="triton")
    product = labkit.routed_matmul(arguments[0], w1, arguments[4], backend="triton")
    monkeypatch.setattr(fused_moe, "_CHUNK_VALUES", 1000)
    assert same_bits(check_experts(*arguments), whole)
    assert same_bits(labkit.routed_matmul(arguments[0], w1, arguments[4], backend="triton"), product)


@pytest.mark.parametrize(("dtype", "pair_bytes"), [(BF16, 2 * 192), (FP16, 4 * 192 + 2 * 64), (FP32, 4 * 192 + 6 * 64)])
def test_a_chunk_counts_the_bytes_of_float32_results_and_of_their_copies(dtype, pair_bytes, monkeypatch):
    """Float16 tokens have float32 results and a copy in 16 bits, and float32 tokens a copy in three terms."""
    chunks = []
    monkeypatch.setattr(fused_moe, "_CHUNK_BYTES", 5 * 2 * pair_bytes)
    monkeypatch.setattr(fused_moe, "_launch_layer", lambda x, *others: chunks.append(len(x)))
    w1, w2 = weights_for("nvfp4", 3, 128, 64)
    for tokens in (5, 6):
        labkit.fused_experts(randn(tokens, 128, dtype=dtype), w1, w2, *routing(tokens, 3, 2), backend="triton")
    assert chunks == [5, 3, 3]


@pytest.mark.parametrize("tokens", [1, 30])
def test_act_order_in_rows_that_are_longer_than_a_program_holds(tokens, monkeypatch):
    weight = matrices(3, 16, 320, "int4", group_size=32, act_order=True)
    x, (_, ids) = randn(tokens, 320), routing(tokens, 3, 2)
    ids[0, 1] = -1
    monkeypatch.setattr(copies, "_LONGEST_RUN", 128)
    hold(labkit.routed_matmul(x, weight, ids, backend="triton"), labkit.reference.routed_matmul(x, weight, ids), "int4")


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("tokens_dtype", [BF16, FP16])
def test_an_int4_weight_with_a_16_bit_scale_is_rounded_once(dtype, tokens_dtype):
    weight = matrices(1, 64, 256, "int4", symmetric=False, dtype=dtype)[0]
    one_column_each = torch.eye(256, dtype=tokens_dtype, device=DEVICE)
    got = labkit.matmul(one_column_each, weight, out_dtype=FP32, backend="triton")
    assert torch.equal(got.T, weight.dequantize().to(tokens_dtype).float())


@pytest.mark.newest_triton
@pytest.mark.parametrize("span", [26, 27, 60])
def test_w4a8_holds_every_mxfp4_code_however_far_apart_the_scales_are(span):
    codes = torch.randint(256, (64, 128), dtype=torch.uint8, device=DEVICE)
    scales = (126 - (torch.arange(64)[:, None] + 5 * torch.arange(8)) % (span + 1)).to(DEVICE, torch.uint8)
    weight = labkit.QuantizedTensor.from_parts("mxfp4", codes=codes, scales=scales)
    assert weight._encoding.packed().fits_e5m2 == (span == 26)
    one_column_each = 448 * torch.eye(256, dtype=BF16, device=DEVICE)
    got = labkit.matmul(one_column_each, weight, activations="fp8", out_dtype=FP32, backend="triton")
    assert torch.equal(got.T, 448 * weight.dequantize())


@pytest.mark.parametrize(("dtype", "activations"), [(BF16, "none"), (FP16, "none"), (BF16, "fp8")])
def test_the_scale_of_an_mxfp4_block_of_zeros_does_not_matter(dtype, activations):
    parts = matrices(1, 16, 128, "mxfp4")[0].parts()
    parts["codes"][3, :16] = 0x80  # 0.0 and -0.0
    parts["scales"][3, 0] = 254
    weight = labkit.QuantizedTensor.from_parts("mxfp4", **parts)
    x = randn(4, 128, dtype=dtype)
    got = labkit.matmul(x, weight, activations=activations, backend="triton")
    hold(got, labkit.reference.matmul(x, weight, activations=activations), "mxfp4", activations)
    assert same_bits(weight._encoding.packed().parts()["scales"], parts["scales"])


@settings(max_examples=10, derandomize=True, database=None, deadline=None)
@given(
    tokens=st.integers(1, 40),
    experts=st.integers(1, 5),
    hidden=st.integers(8, 150),
    inner=st.integers(8, 90),
    format=st.sampled_from(["bf16", "fp8-channel"]),
)
def test_ragged_shapes(tokens, experts, hidden, inner, format):
    torch.manual_seed(tokens)
    w1, w2 = expert_weights(experts, hidden, inner, format)
    check_experts(randn(tokens, hidden), w1, w2, *routing(tokens, experts, min(2, experts)), activations="none")
