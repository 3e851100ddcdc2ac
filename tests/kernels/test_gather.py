"""A sorted copy of the tokens, which only the prefill GEMM reads."""

from dataclasses import replace

import pytest
import torch

from labkit.arguments import describe_projection
from labkit.formats.act_quant import PER_TOKEN, ActQuant
from labkit.kernels.operands import Gemm
from labkit.kernels.permute import sort_by_expert
from tests.kernels.support import DEVICE, randn, same_bits

TOKENS, TOP_K, EXPERTS, COLUMNS = 23, 3, 5, 640
ROUNDINGS = {
    "none": ActQuant(),
    "fp8 groups": ActQuant("fp8", 128),
    "fp8 per token": ActQuant("fp8", PER_TOKEN),
    "fp8 static": ActQuant("fp8", PER_TOKEN, static_scale=0.01),
    "nvfp4": ActQuant("nvfp4"),
}


def scales_of(prepared, rows):
    return [each.values[0, (rows // each.block[0]).clamp(max=each.values.shape[1] - 1)] for each in prepared.scales]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("named", [range(EXPERTS), range(-1, EXPERTS - 2)], ids=["all", "some"])
def test_each_place_has_its_pairs_token_and_scales(rounding, named):
    ids = torch.randint(named.start, named.stop, (TOKENS, TOP_K), device=DEVICE)
    plan = sort_by_expert(ids, EXPERTS, block_m=8)
    x = randn(TOKENS, COLUMNS)
    projection = replace(describe_projection("w", x, "none"), act_quant=ROUNDINGS[rounding])
    tokens = Gemm([projection], x.dtype, x.dtype, x.dtype, in_fp4=False).quantize(x, TOP_K)[0]
    copy = tokens.sorted_by(plan)

    places = torch.arange(int((ids >= 0).sum()), device=DEVICE)
    pairs = plan.schedule.tables.sorted_ids[places]
    assert copy.form == tokens.form
    assert same_bits(copy.values.float()[places], tokens.values.float()[pairs // TOP_K])
    for got, want in zip(scales_of(copy, places), scales_of(tokens, pairs), strict=True):
        assert same_bits(got, want)
