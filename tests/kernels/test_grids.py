"""Kernel error over the grids, on a GPU. Each test also holds the looser figure that is usually quoted for its job."""

from itertools import combinations

import pytest
import torch

import labkit
from tests.kernels.grids import GRIDS
from tests.kernels.support import (
    DEVICE,
    FP16,
    FP32,
    assert_same_codes,
    awkward_tokens,
    expert_weights,
    hold,
    matrices,
    randn,
    routing,
)


def pytest_generate_tests(metafunc):
    grid = GRIDS.get(metafunc.function.__name__.removeprefix("test_"))
    if grid is not None:
        cases = grid.cases() if metafunc.config.getoption("--whole-grid") else grid.sample()
        metafunc.parametrize("case", cases, ids=lambda case: "-".join(map(str, case.values())))


@pytest.mark.parametrize("name", GRIDS)
def test_the_sample_has_every_pair_of_values_and_the_largest_case(name):
    grid = GRIDS[name]
    sample, whole = grid.sample(), grid.cases()
    assert sample == grid.sample()
    assert {axis: values[-1] for axis, values in grid.axes.items()} in sample
    assert all(map(grid.is_valid, sample))
    for first, second in combinations(grid.axes, 2):
        assert {(case[first], case[second]) for case in sample} == {(case[first], case[second]) for case in whole}
    assert f"test_{name}" in globals()


def run_moe(case, x, w1, w2):
    logits = randn(case["tokens"], case["experts"], dtype=x.dtype)
    arguments = (x, w1, w2, logits, case["top_k"])
    return hold(labkit.fused_moe(*arguments), labkit.reference.fused_moe(*arguments), w2.format)


@pytest.mark.gpu
def test_moe_16_bit(case):
    dtype = getattr(torch, case["dtype"])
    format = "fp16" if dtype == FP16 else "bf16"
    w1, w2 = expert_weights(case["experts"], case["hidden"], case["inner"], format, dtype=dtype, scale=0.1)
    comparison = run_moe(case, randn(case["tokens"], case["hidden"], dtype=dtype, scale=0.1), w1, w2)
    assert comparison.max_abs < 1e-2


@pytest.mark.gpu
def test_mixtral_block(case):
    modeling = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    dtype = getattr(torch, case["dtype"])
    config = modeling.MixtralConfig()
    config._experts_implementation = "eager"
    with torch.device("meta"):
        theirs = modeling.MixtralExperts(config)
    # Uniform within 1/sqrt(fan in), as nn.Linear starts out.
    w1 = torch.empty(8, 2 * 14336, 4096, dtype=dtype, device=DEVICE).uniform_(-(4096**-0.5), 4096**-0.5)
    w2 = torch.empty(8, 4096, 14336, dtype=dtype, device=DEVICE).uniform_(-(14336**-0.5), 14336**-0.5)
    theirs.load_state_dict({"gate_up_proj": w1, "down_proj": w2}, assign=True)
    x = randn(64, 4096, dtype=dtype)
    weights, ids = labkit.route(randn(64, 8, dtype=FP32), 2, renormalize=True)

    got = labkit.fused_experts(x, w1, w2, weights, ids)
    hold(got, labkit.reference.fused_experts(x, w1, w2, weights, ids), "plain")
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-3
    with torch.no_grad():
        torch.testing.assert_close(got, theirs(x, ids, weights), atol=tolerance, rtol=tolerance)


def integer_options(case):
    named = {"group_size": case["group"], "act_order": case["act_order"], "symmetric": case["symmetric"]}
    return {"format": f"int{case['bits']}", "dtype": FP16, **named}


@pytest.mark.gpu
def test_moe_integer(case):
    sizes = (case["experts"], case["hidden"], case["inner"])
    w1, w2 = expert_weights(*sizes, apart=case["act_order"], **integer_options(case))
    assert run_moe(case, randn(case["tokens"], case["hidden"], dtype=FP16), w1, w2).mean_abs_ratio < 4e-2


@pytest.mark.gpu
def test_routed_integer(case):
    weight = matrices(case["experts"], case["inner"], case["hidden"], **integer_options(case))
    x = randn(case["tokens"], case["hidden"], dtype=FP16)
    _, ids = routing(case["tokens"], case["experts"], case["top_k"])
    got, want = labkit.routed_matmul(x, weight, ids), labkit.reference.routed_matmul(x, weight, ids)
    hold(got, want, weight.format)
    assert labkit.compare(got.sum(1), want.sum(1)).mean_abs_ratio < 1e-2


@pytest.mark.gpu
def test_fp8_quantizer(case):
    x = awkward_tokens(case["tokens"], case["width"], getattr(torch, case["dtype"]))
    assert_same_codes(x, "fp8", group_size=case["group"])
    assert_same_codes(x, "fp8", group_size=-1)
    assert_same_codes(x, "fp8", scale=0.013)


def run_fp8_matmul(case, rows, columns):
    dtype = getattr(torch, case["dtype"])
    weight = matrices(1, rows, columns, "fp8-block")[0]
    x = labkit.reference.quantize_activations(randn(case["tokens"], columns), "fp8", group_size=128)
    got, want = labkit.matmul(x, weight, out_dtype=dtype), labkit.reference.matmul(x, weight)
    hold(got, want, "fp8-block")
    assert labkit.compare(got, want.to(dtype)).mean_abs_ratio < 1e-3


@pytest.mark.gpu
def test_fp8_matmul_deepseek(case):
    run_fp8_matmul(case, *case["shape"])


@pytest.mark.gpu
def test_fp8_matmul_ragged(case):
    run_fp8_matmul(case, case["rows"], case["columns"])


@pytest.mark.gpu
def test_moe_fp8(case):
    w1, w2 = expert_weights(case["experts"], case["hidden"], case["inner"], "fp8-block", block=case["block"])
    x = randn(case["tokens"], case["hidden"], dtype=getattr(torch, case["dtype"]))
    assert run_moe(case, x, w1, w2).mean_abs_ratio < 2e-2
