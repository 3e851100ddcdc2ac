"""quantize_activations, in the reference and the PyTorch back end."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import LabkitError, QuantizedTensor
from labkit.formats.act_quant import ActQuant
from tests.formats import oracle
from tests.formats.oracle import described, random, seeded

both = pytest.mark.parametrize("rounded", [labkit.reference.quantize_activations, labkit.quantize_activations])
each_rule = pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {"group_size": 16}),
        ("fp8", {"group_size": -1}),
        ("fp8", {"scale": 0.01}),
        ("nvfp4", {}),
        ("nvfp4", {"scale": 0.001}),
    ],
)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def assert_values(got, want):
    np.testing.assert_array_equal(got.dequantize().numpy(), want, strict=True)


@both
@seeded
@given(tokens=st.integers(1, 5), columns=st.integers(1, 40), group=st.integers(1, 48), dtype=dtypes)
def test_fp8(rounded, tokens, columns, group, dtype):
    x = random(tokens, columns, seed=group).to(dtype)
    values = x.float().numpy()
    assert_values(rounded(x, "fp8", group_size=group), oracle.fp8(values, (1, group)))
    assert_values(rounded(x, "fp8", group_size=-1), oracle.fp8(values, (1, columns)))
    assert_values(rounded(x, "fp8"), oracle.fp8(values, values.shape))
    assert_values(rounded(x, "fp8", scale=0.003), oracle.fp8(values, values.shape, 0.003))  # clips at 1.344


@both
@seeded
@given(tokens=st.integers(1, 5), blocks=st.integers(1, 4), dtype=dtypes)
def test_nvfp4(rounded, tokens, blocks, dtype):
    x = random(tokens, 16 * blocks).to(dtype)
    values = x.float().numpy()
    assert_values(rounded(x, "nvfp4"), np.concatenate([oracle.nvfp4(token[None]) for token in values]))
    for scale in (0.0005, 0.01, 400.0):  # one that clips, one that fits, and one under which block scales vanish
        assert_values(rounded(x, "nvfp4", scale=scale), oracle.nvfp4(values, scale))


@both
@each_rule
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_zero_token_stays_zero_and_a_bad_one_shows_and_stays_alone(rounded, format, options, bad):
    x = random(3, 32).half()
    want = rounded(x, format, **options).dequantize()[2]
    x[0] = 0
    x[1, 5] = bad
    got = rounded(x, format, **options).dequantize()
    assert not got[0].any()
    assert not got[1].isfinite().all()
    assert torch.equal(got[2], want)


@both
@each_rule
@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_rounded_tokens_go_through_parts(rounded, format, options, tokens):
    got = rounded(random(tokens, 32), format, **options)
    again = QuantizedTensor.from_parts(got.format, **got.parts())
    assert again.shape == (tokens, 32)
    assert torch.equal(again.dequantize(), got.dequantize())


@both
@pytest.mark.parametrize("scale", [np.float32(0.25), torch.tensor(0.25), torch.tensor([0.25], requires_grad=True)])
def test_arguments_as_people_pass_them(rounded, scale):
    x = random(3, 32)
    assert described(rounded(x, "NVFP4", scale=scale).parts()) == described(rounded(x, "nvfp4", scale=0.25).parts())
    assert rounded(x, "FP8", group_size=np.int64(8)).parts()["block"] == (1, 8)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_rounded_tokens_do_not_share_the_callers_scale(format):
    """The operations leave a scale as a tensor only when it is on a GPU."""
    scale = torch.tensor(0.25)
    tokens = ActQuant(format, static_scale=scale).encode(torch.full((1, 16), 3.0))
    scale.zero_()
    assert tokens.dequantize().unique().tolist() == [3.0]


def test_roundings_are_compared_without_reading_a_scale_on_a_device():
    first, second = torch.ones(2, device="meta")  # reading one raises
    assert ActQuant("fp8", static_scale=first) == ActQuant("fp8", static_scale=first)
    assert ActQuant("fp8", static_scale=first) != ActQuant("fp8", static_scale=second)
    assert ActQuant("fp8", 64) == ActQuant("fp8", 64) != ActQuant("fp8", 128)


@both
@pytest.mark.parametrize(
    ("shape", "format", "options", "message"),
    [
        ((2, 32), "int8", {}, "unknown activation format 'int8'"),
        ((32,), "fp8", {}, r"expected \[T, K\]"),
        ((2, 24), "nvfp4", {}, "multiple of 16"),
        ((2, 32), "nvfp4", {"group_size": 32}, "always has groups of 16"),
        ((2, 32), "fp8", {"group_size": 0}, "group_size is 0"),
        ((2, 32), "fp8", {"group_size": 16, "scale": 1.0}, "not both"),
        ((2, 32), "fp8", {"groupsize": 16}, "did you mean 'group_size'"),
        *(((2, 32), "fp8", {"scale": bad}, "scale is") for bad in (0, -1.0, math.nan, 1e-50, 1e50, torch.ones(2))),
    ],
)
def test_refusals(rounded, shape, format, options, message):
    with pytest.raises(LabkitError, match=message):
        rounded(torch.ones(shape), format, **options)
