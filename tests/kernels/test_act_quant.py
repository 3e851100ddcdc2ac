"""The quantizer kernels give the reference's codes and scales, bit for bit."""

import pytest
import torch

import labkit
from labkit.formats.act_quant import ActQuant
from labkit.kernels import act_quant, fused_moe
from tests.kernels.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_same_codes,
    awkward_tokens,
    check_experts,
    expert_weights,
    randn,
    routing,
    same_bits,
)

pytestmark = pytest.mark.newest_triton


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(
    ("format", "width", "options"),
    [
        ("fp8", 320, {"group_size": 128}),
        ("fp8", 300, {"group_size": 96}),
        ("fp8", 2500, {"group_size": -1}),
        ("fp8", 16500, {"group_size": -1}),  # longer than a program holds
        ("fp8", 2500, {"scale": 0.01}),
        ("fp8", 64, {}),
        ("fp8", 64, {"scale": 0.01}),
        ("nvfp4", 2080, {}),
        ("nvfp4", 48, {"scale": 0.002}),
    ],
)
def test_codes_equal_the_references(format, width, options, dtype):
    assert_same_codes(awkward_tokens(7, width, dtype), format, **options)


def test_every_e4m3_value_every_tie_and_their_neighbours():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([464.0, 480.0, 1e30])])
    near = torch.stack([points, points.nextafter(points * 2), points.nextafter(points * 0)])
    assert_same_codes(torch.cat([near, -near]).to(DEVICE), "fp8", scale=1.0)


def test_ties_and_their_neighbours_under_scales_that_divide_inexactly():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    scales = (1 + torch.rand(60, 1)) * 2.0 ** torch.randint(-30, 100, (60, 1))
    if DEVICE.type == "cuda":  # the hardest divisor, which needs more of an FMA's bits than float64 keeps
        scales[0] = 2 - 2**-23
    ties = (values[1:] + values[:-1]) / 2 * scales
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), 0 * scales, 448 * scales], 1)
    assert_same_codes(torch.cat([near, -near], 1).to(DEVICE), "fp8", group_size=-1)


def test_every_e2m1_tie_and_its_neighbours():
    points = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    near = torch.stack([points, points.nextafter(points * 2), points.nextafter(points * 0)])
    six = torch.full((3, 1), 6.0)  # sets the block scale to 1
    assert_same_codes(torch.cat([near, six, -near, six], 1).to(DEVICE), "nvfp4", scale=1.0)


def test_power_of_two_scales():
    x = awkward_tokens(7, 256, BF16)
    x[0, :128] = 448  # a scale that already is one
    rounding = ActQuant("fp8", 128, power_of_two=True)
    got, want = fused_moe.encode_tokens(x, rounding), rounding.encode(x)
    assert got.scales[0, 0, 0] == 1
    assert same_bits(got.scales, want.scales)
    assert same_bits(got.codes, want.codes)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("format", "options"),
    [("fp8", {"group_size": 32}), ("fp8", {"scale": 0.1}), ("nvfp4", {}), ("nvfp4", {"scale": 0.1})],
)
def test_a_bad_value_stays_visible_and_in_its_token(format, options, bad):
    x = randn(3, 64)
    x[1, 5] = bad
    values = labkit.quantize_activations(x, format, backend="triton", **options).dequantize()
    assert values.isfinite().all(1).tolist() == [True, False, True]
    want = labkit.reference.quantize_activations(x, format, **options).dequantize()
    assert torch.equal(values.isfinite(), want.isfinite())


@pytest.mark.parametrize(
    "how",
    [
        ActQuant("mxfp4", 32, None, True),
        ActQuant("mxfp8", 32, None, True),
        ActQuant("int8"),
        ActQuant("int8", -1, 0.02),
    ],
)
def test_emulated_formats_have_the_references_values(how):
    x = awkward_tokens(6, 160, torch.float32)
    x[4, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])  # ties of e2m1
    x[5, 40] = torch.nan
    values, scales = act_quant.to_16_bits(x, how, torch.bfloat16)
    got = values.float() * (1 if scales is None else scales)
    torch.testing.assert_close(got, how.apply(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("format", "activations"), [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("int8", "int8")])
def test_a_layer_with_emulated_activations(format, activations):
    w1, w2 = expert_weights(2, 128, 64, format)
    check_experts(randn(16, 128), w1, w2, *routing(16, 2, 2), activations=activations)
