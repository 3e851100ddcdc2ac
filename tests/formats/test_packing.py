"""The order that a GPU holds weights in: it loses nothing, and its bits mean what the kernels take them to."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit import QuantizedTensor, quantize
from labkit.formats import encoding
from labkit.formats.tensor import packed
from tests.formats.oracle import E2M1, E4M3, as_bytes, as_e4m3, described, random, seeded

EVERY_CODE = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]


def as_on_a_gpu(weight):
    stack = packed(weight._encoding)
    assert isinstance(stack, encoding.Packed)
    return QuantizedTensor(weight.format, stack, weight._stacked)


def assert_nothing_is_lost(weight):
    held = as_on_a_gpu(weight)
    assert held.shape == weight.shape
    assert described(held.parts()) == described(weight.parts())
    assert torch.equal(held.dequantize(), weight.dequantize())


def bf16(bits):
    return torch.tensor([bits & 0xFF, bits >> 8 & 0xFF], dtype=torch.uint8).view(torch.bfloat16).item()


def rotated_right(word, count):
    word &= 0xFFFF_FFFF
    return (word >> count | word << 32 - count) & 0xFFFF_FFFF


def every_scale_over_every_code():
    """Each row has its scales in another order, so each comes to all four places of a scale word."""
    scales = [[1 + (row + block) % 126 for block in range(4)] for row in range(126)]
    codes = torch.tensor([EVERY_CODE * 4] * 126, dtype=torch.uint8)
    return scales, QuantizedTensor.from_parts("nvfp4", codes=codes, scales=as_e4m3(scales), global_scale=1.0)


def test_every_positive_e4m3_scale_over_every_code():
    scales, weight = every_scale_over_every_code()
    want = [[code * E4M3[scale] for scale in row for code in E2M1] for row in scales]
    assert as_on_a_gpu(weight).dequantize().tolist() == want
    assert_nothing_is_lost(weight)


def test_packed_nvfp4_scales_read_as_bf16():
    scales, weight = every_scale_over_every_code()
    words = as_on_a_gpu(weight)._encoding.scale_words.flatten().tolist()
    for row, word in zip(scales, words, strict=False):
        pairs = [rotated_right(word, count) & 0x0FF0_0FF0 | 0x7000_7000 for count in (0, 8)]
        assert [bf16(pair >> half) for pair in pairs for half in (0, 16)] == [E4M3[byte] * 2**118 for byte in row]


def test_packed_fp4_codes_read_as_bf16():
    codes = torch.randint(256, (64, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    weight = QuantizedTensor.from_parts("mxfp4", codes=codes, scales=torch.full((64, 2), 127, dtype=torch.uint8))
    words = as_on_a_gpu(weight)._encoding.words[0, 0, 0].tolist()
    for row, lanes in zip(codes.tolist(), words, strict=True):
        for lane, two_words in enumerate(lanes):
            got = []
            for word in two_words:
                pairs = [rotated_right(word, count) & 0x81C0_81C0 for count in (26, 30, 4)]
                pairs.insert(1, word & 0x8180_8180 | word >> 8 & 0x0040_0040)
                got += [bf16(pair >> half) * 2**126 for pair in pairs for half in (0, 16)]
            assert got == [E2M1[code] for byte in row[lane::4] for code in (byte % 16, byte // 16)]


@pytest.mark.parametrize("wide", [0, 1, 2, None])
def test_one_expert_whose_mxfp4_scales_are_far_apart_counts_for_the_stack(wide, monkeypatch):
    monkeypatch.setitem(encoding._WEIGHTS_AT_ONCE, "cpu", 1)  # each is packed apart
    codes, scales = torch.ones(3, 2, 32, dtype=torch.uint8), torch.full((3, 2, 2), 127, dtype=torch.uint8)
    codes[:, 0, :16], scales[:, 0, 0] = 0, 0  # a block of zeros does not count
    if wide is not None:
        scales[wide, 1, 1] = 100
    stack = packed(QuantizedTensor.from_parts("mxfp4", codes=codes, scales=scales)._encoding)
    assert stack.fits_e5m2 == (wide is None)


def test_a_zero_scale_clears_its_codes_and_nothing_else():
    codes = torch.tensor([EVERY_CODE * 3], dtype=torch.uint8)
    weight = QuantizedTensor.from_parts("nvfp4", codes=codes, scales=as_e4m3([[1, 0, 0x38]]), global_scale=1.0)
    parts = as_on_a_gpu(weight).parts()
    assert as_bytes(parts["scales"]) == [1, 0, 0x38]
    assert parts["codes"].tolist() == [EVERY_CODE + [0] * 8 + EVERY_CODE]


def test_every_mxfp4_scale_in_one_matrix():
    codes = torch.full((255, 16), 0x21, dtype=torch.uint8)
    scales = torch.arange(255, dtype=torch.uint8)[:, None]
    weight = QuantizedTensor.from_parts("mxfp4", codes=codes, scales=scales)
    assert as_on_a_gpu(weight).dequantize()[:, 1].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert_nothing_is_lost(weight)


@pytest.mark.parametrize("exponents", [256, 128, 1], ids=["all", "small", "subnormal"])
def test_every_bf16_scale_of_symmetric_int4(exponents):
    magnitudes = torch.arange(exponents << 7, dtype=torch.int16).view(torch.bfloat16)
    scales = torch.cat([magnitudes, -magnitudes]).view(-1, 8)
    parts = quantize(torch.ones(len(scales), 512, dtype=torch.bfloat16), "int4", group_size=64).parts()
    parts["scales"] = scales = scales.nan_to_num(nan=1, posinf=1, neginf=1)
    held = as_on_a_gpu(QuantizedTensor.from_parts("int4", **parts))
    assert torch.equal(held.parts()["scales"].view(torch.int16), scales.view(torch.int16))


@seeded
@given(st.integers(0, 3), st.integers(1, 130), st.integers(1, 9))
@pytest.mark.parametrize(("format", "block"), [("nvfp4", 16), ("mxfp4", 32)])
def test_fp4_of_any_shape(format, block, experts, rows, blocks):
    assert_nothing_is_lost(quantize(random(experts, rows, block * blocks), format))


@seeded
@given(
    experts=st.integers(0, 2),
    rows=st.integers(1, 70),
    eights=st.integers(1, 18),
    group_size=st.sampled_from([-1, 24, 32, 128]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    symmetric=st.booleans(),
    act_order=st.booleans(),
)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_integers_of_any_shape(format, experts, rows, eights, group_size, dtype, symmetric, act_order):
    columns = 8 * eights
    g_idx = random(experts, columns).argsort() // (group_size if group_size > 0 else columns) if act_order else None
    values = random(experts, rows, columns).to(dtype)
    assert_nothing_is_lost(quantize(values, format, group_size=group_size, symmetric=symmetric, g_idx=g_idx))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_a_stack_that_is_packed_in_runs_and_then_indexed(format, monkeypatch):
    weight = quantize(random(3, 5, 64), format)
    monkeypatch.setitem(encoding._WEIGHTS_AT_ONCE, "cpu", 2 * 5 * 64)
    assert_nothing_is_lost(weight)
    assert described(as_on_a_gpu(weight)[2].parts()) == described(weight[2].parts())


def test_symmetric_int4_with_no_rows_has_no_largest_scale_and_still_packs():
    codes, scales = torch.zeros(2, 0, 16, dtype=torch.int32), torch.ones(2, 0, 1, dtype=torch.bfloat16)
    weight = QuantizedTensor.from_parts("int4", codes=codes, scales=scales)
    assert as_on_a_gpu(weight).shape == (2, 0, 128)
