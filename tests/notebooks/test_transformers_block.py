import pytest
import torch

import labkit
from labkit.notebook.checks import IMPLEMENTATIONS, transformers_block
from tests.golden.cases import Case, relative_error

pytest.importorskip("transformers")


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["qwen3-bf16", "qwen3-nvfp4-ct", "mixtral-bf16"])
def test_it_gives_the_golden_output(name, implementation):
    case = Case(name)
    want = case.expected()
    assert relative_error(transformers_block(case.load(), implementation, torch.float32)(want["x"]), want["y"]) < 1e-5
    got = transformers_block(case.load(), implementation)(want["x"])
    assert got.dtype == torch.bfloat16
    assert relative_error(got, want["y"]) < 2e-2


def test_the_implementation_is_the_one_asked_for():
    case = Case("qwen3-bf16")
    for implementation in IMPLEMENTATIONS:
        block = transformers_block(case.load(), implementation)
        with torch.profiler.profile(acc_events=True) as profile:
            block(case.expected()["x"])
        assert any("grouped_mm" in event.name for event in profile.events()) == (implementation == "grouped_mm")


def test_a_hand_built_layer_of_an_odd_size():
    torch.manual_seed(0)
    weights = [torch.randn(5, 24, 31), torch.randn(5, 24, 31), torch.randn(5, 31, 24), torch.randn(5, 31) / 5]
    layer = labkit.MoELayer(*weights, 2, renormalize=False)
    x = torch.randn(7, 31)
    assert relative_error(transformers_block(layer, dtype=torch.float32)(x), layer.reference(x)) < 1e-5
    with pytest.raises(labkit.LabkitError, match="multiple of 16 bytes"):
        transformers_block(layer, "grouped_mm")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen2-int4-ct", {}, "a shared expert"),
        ("deepseek-v3-bf16", {}, "score='sigmoid'"),
        ("gpt-oss-mxfp4", {}, "act_fn='gpt-oss', swiglu_limit=7.0, .*gate_bias"),
        ("qwen3-bf16", {"experts": [1]}, "only some of its experts"),
        ("qwen3-fp8-block", {"activations": "auto"}, "quantized activations"),
    ],
)
def test_layers_that_it_cannot_express(name, options, cause):
    with pytest.raises(labkit.LabkitError, match=cause):
        transformers_block(Case(name).load(**options))
