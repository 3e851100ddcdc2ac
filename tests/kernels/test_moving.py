"""A sorted copy of the tokens, which only the pipelined GEMM reads."""

import pytest
import torch

from labkit.formats.act_quant import PER_TOKEN, ActQuant
from labkit.kernels.schedules import plan_sorted
from labkit.kernels.tokens import form_of, prepare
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
    plan = plan_sorted(ids, EXPERTS, stride=8)
    x = randn(TOKENS, COLUMNS)
    tokens = prepare(x, TOP_K, ROUNDINGS[rounding], form_of(x.dtype, COLUMNS, ROUNDINGS[rounding]), beside_sort=False)
    copy = tokens.sorted_by(plan)

    places = torch.arange(int((ids >= 0).sum()), device=DEVICE)
    pairs = plan.schedule.tables.order[places]
    assert copy.form == tokens.form
    assert same_bits(copy.values.float()[places], tokens.values.float()[pairs // TOP_K])
    for got, want in zip(scales_of(copy, places), scales_of(tokens, pairs), strict=True):
        assert same_bits(got, want)
