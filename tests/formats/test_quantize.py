"""Each quantizer against its rule, bit for bit."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit import LabkitError, quantize
from labkit.formats import encoding
from tests.formats import oracle
from tests.formats.oracle import as_bytes, described, random, seeded

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SCALED = ["fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4", "int8"]

seeds = st.integers(0, 2**16)
sizes = st.sampled_from([1e-6, 0.02, 1.0, 3e4])


def assert_each_matrix(weight, values, rule):
    assert weight.shape == values.shape
    for got, matrix in zip(weight.dequantize(), values.numpy(), strict=True):
        np.testing.assert_array_equal(got.numpy(), rule(matrix), strict=True)


@seeded
@given(seeds, sizes, st.integers(1, 7), st.integers(1, 19), st.tuples(st.integers(1, 8), st.integers(1, 20)))
def test_fp8_with_any_ragged_block(seed, size, rows, columns, block):
    values = size * random(2, rows, columns, seed=seed)
    assert_each_matrix(quantize(values, "fp8-block", block=block), values, lambda m: oracle.fp8(m, block))
    assert_each_matrix(quantize(values, "fp8-channel"), values, lambda m: oracle.fp8(m, (1, columns)))
    assert_each_matrix(quantize(values, "fp8-tensor"), values, lambda m: oracle.fp8(m, (rows, columns)))


@seeded
@given(seeds, sizes, st.integers(1, 5), st.integers(1, 3))
def test_fp4(seed, size, rows, blocks):
    values = size * random(2, rows, 32 * blocks, seed=seed)
    values[:, 0, :16] *= 1e-4  # its block scale is a subnormal e4m3
    assert_each_matrix(quantize(values, "nvfp4"), values, oracle.nvfp4)
    assert_each_matrix(quantize(values, "mxfp4"), values, oracle.mxfp4)


@seeded
@given(seeds, st.integers(1, 9), st.integers(1, 6), st.sampled_from([-1, 5, 8, 32, 128]), st.booleans(), st.booleans())
@pytest.mark.parametrize("bits", [4, 8])
def test_integers_with_any_ragged_group(bits, seed, rows, eights, group_size, symmetric, act_order):
    values = random(1, rows, 8 * eights, seed=seed)
    groups = np.arange(8 * eights) // (group_size if group_size > 0 else 8 * eights)
    if act_order:
        groups = np.random.default_rng(seed).permutation(groups)
    g_idx = torch.from_numpy(groups) if act_order else None
    weight = quantize(values, f"int{bits}", group_size=group_size, symmetric=symmetric, g_idx=g_idx)
    assert_each_matrix(weight, values, lambda m: oracle.integer(m, bits, groups.tolist(), symmetric))


def test_each_expert_takes_its_own_row_of_g_idx(monkeypatch):
    monkeypatch.setitem(encoding._WEIGHTS_AT_ONCE, "cpu", 1)
    values = random(3, 2, 16)
    g_idx = torch.tensor([[0, 1] * 8, [1, 1, 0, 0] * 4, [1] * 8 + [0] * 8])
    weight = quantize(values, "int4", group_size=8, g_idx=g_idx)
    assert weight.parts()["g_idx"].tolist() == g_idx.tolist()
    for got, matrix, groups in zip(weight.dequantize(), values.numpy(), g_idx.tolist(), strict=True):
        np.testing.assert_array_equal(got.numpy(), oracle.integer(matrix, 4, groups, True))


def test_one_nvfp4_matrix_by_hand():
    first = [2688.0, -1344.0, 224.0, 112.0] + [0.0] * 12  # scale 448; 112 is a tie between 0 and 0.5
    second = [12.0, 5.0, -7.0, 1.0] + [0.0] * 12  # scale 2; 5 and -7 are ties
    parts = quantize(torch.tensor([first + second]), "nvfp4").parts()
    assert parts["global_scale"].tolist() == 1.0
    assert as_bytes(parts["scales"]) == [0x7E, 0x40]
    assert parts["codes"].tolist() == [[0xD7, 0x01, *[0] * 6, 0x47, 0x1E, *[0] * 6]]


def test_one_int4_row_by_hand():
    symmetric = quantize(torch.tensor([[-7.5, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, 7.5]]), "int4").parts()
    assert symmetric["scales"].tolist() == [[1.0]]
    assert symmetric["codes"].tolist() == [oracle.words([0, 6, 8, 8, 8, 10, 10, 15], 4)]
    lopsided = quantize(torch.tensor([[-6.0, 0.0, 2.0, 3.0, 4.0, 5.0, 6.0, 24.0]]), "int4", symmetric=False).parts()
    assert (lopsided["scales"].tolist(), lopsided["zeros"].tolist()) == ([[2.0]], [[3]])
    assert lopsided["codes"].tolist() == [oracle.words([0, 3, 4, 5, 5, 5, 6, 15], 4)]


@pytest.mark.parametrize(("format", "want"), [("bf16", 1.0), ("fp16", 1 + 2**-8), ("fp32", 1 + 2**-8)])
def test_plain_formats_round_to_even_and_keep_what_is_not_finite(format, want):
    weight = quantize(torch.tensor([[1 + 2**-8, -math.inf]]), format)
    assert weight.parts()["codes"].dtype == PLAIN[format]
    assert weight.dequantize().tolist() == [[want, -math.inf]]


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("dtype", PLAIN.values())
def test_zero_blocks_and_zero_matrices_give_finite_scales_and_zeros(format, dtype):
    values = random(2, 130, 256).to(dtype)
    values[0] = values[1, :128, :128] = 0
    weight = quantize(values, format)
    assert weight.parts()["scales"].float().isfinite().all()
    assert weight.dequantize().isfinite().all()
    assert not weight.dequantize()[values == 0].any()


@pytest.mark.parametrize("format", [*PLAIN, *SCALED])
def test_how_the_input_is_held_changes_nothing(format, monkeypatch):
    values = random(3, 5, 64)
    want = described(quantize(values, format).parts())
    strided = values.mT.contiguous().mT
    for same in (strided, torch.nn.Parameter(values), values.double(), quantize(values, "fp32")):
        assert described(quantize(same, f" {format.upper()}").parts()) == want
    monkeypatch.setitem(encoding._WEIGHTS_AT_ONCE, "cpu", 2 * 5 * 64)  # runs of two experts and of one
    assert described(quantize(values, format).parts()) == want


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_inputs_are_widened_first(format, dtype):
    values = random(8, 64).to(dtype)
    assert described(quantize(values, format).parts()) == described(quantize(values.float(), format).parts())


@pytest.mark.parametrize(
    ("format", "given", "meant"),
    [
        ("fp8-block", {"block": [4, np.int64(16)]}, {"block": (4, 16)}),
        ("fp8-block", {"block": torch.tensor([4, 16])}, {"block": (4, 16)}),
        ("fp8-block", {"block": np.array([4, 16])}, {"block": (4, 16)}),
        ("fp8-block", {"block": (2**40, 2**40)}, {"block": (8, 64)}),
        ("int4", {"group_size": torch.tensor(16)}, {"group_size": 16}),
        ("int8", {"group_size": np.int32(-1), "symmetric": np.False_}, {"group_size": 64, "symmetric": False}),
    ],
)
def test_options_as_people_pass_them(format, given, meant):
    values = random(8, 64)
    assert torch.equal(quantize(values, format, **given).dequantize(), quantize(values, format, **meant).dequantize())


@pytest.mark.parametrize(("format", "bad"), [*((each, math.nan) for each in SCALED), ("int4", math.inf), ("fp16", 7e4)])
def test_a_value_that_cannot_be_held_is_named_by_its_position(format, bad, monkeypatch):
    monkeypatch.setitem(encoding._WEIGHTS_AT_ONCE, "cpu", 1)
    values = random(3, 4, 32)
    values[2, 1, 7] = bad
    with pytest.raises(LabkitError, match=rf"holds {bad} at \[2, 1, 7\]"):
        quantize(values, format)
    with pytest.raises(LabkitError, match=r"at \[1, 7\]"):
        quantize(values[2], format)


@pytest.mark.parametrize(
    ("tensor", "format", "options", "message"),
    [
        (torch.ones(2, 32), "fp4", {}, "unknown format 'fp4'.*nvfp4"),
        (torch.ones(2, 32), None, {}, "unknown format None"),
        (np.ones((2, 32)), "nvfp4", {}, "ndarray: expected a tensor"),
        (torch.ones(2, 32).long(), "nvfp4", {}, "dtype int64"),
        (torch.ones(2, 32).to_sparse(), "nvfp4", {}, "expected a dense one"),
        (torch.ones(32), "nvfp4", {}, r"shape \[32\]"),
        (torch.ones(1, 1, 2, 32), "bf16", {}, r"shape \[1, 1, 2, 32\]"),
        (torch.ones(0, 32), "bf16", {}, "at least one row"),
        (torch.ones(2, 24), "nvfp4", {}, "multiple of 16, not 24"),
        (torch.ones(2, 48), "mxfp4", {}, "multiple of 32, not 48"),
        (torch.ones(2, 12), "int4", {}, "multiple of 8, not 12"),
        (torch.ones(2, 32), "nvfp4", {"group_size": 16}, "no option 'group_size'"),
        (torch.ones(2, 32), "int4", {"groupsize": 16}, "no option 'groupsize': it takes group_size"),
        (torch.ones(2, 32), "int4", {"group_size": 0}, "group_size is 0"),
        (torch.ones(2, 32), "int4", {"group_size": 16.0}, "group_size is 16.0"),
        (torch.ones(2, 32), "int4", {"symmetric": "no"}, "symmetric is 'no'"),
        (torch.ones(2, 32), "int4", {"g_idx": torch.zeros(8).long()}, r"g_idx has shape \[8\]"),
        (torch.ones(2, 32), "int4", {"group_size": 16, "g_idx": torch.arange(32)}, "16 columns in each"),
        (torch.ones(2, 32), "fp8-block", {"block": 128}, "block is 128"),
        (torch.ones(2, 32), "fp8-block", {"block": (0, 128)}, "two positive integers"),
    ],
)
def test_refusals(tensor, format, options, message):
    with pytest.raises(LabkitError, match=message):
        quantize(tensor, format, **options)
