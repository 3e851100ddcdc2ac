"""A seeded sample of families.py's comparison: one family for each kind of arithmetic or way of loading."""

import pytest
import torch

import labkit
from tests.integrations.tiny_models import transformers

families = pytest.importorskip("tests.integrations.families")

OUTSIDE_THE_INTERFACE = {"experts": "outside transformers' experts interface", "quantized_experts": "has no layers"}
SAMPLE = {  # with what is refused, and why
    "ergo": {},  # no gate, transposed, and a norm for each expert
    "muse_spark": {},  # a latent projection, and one norm whose gains come first and are stored less one
    "inkling2": {},  # soft caps, and shared experts that the router weights
    "gemma4": {"shards": "do not add up"},  # GeGLU, and no block
    "minimax_m3_vl": {},  # gpt-oss's activation without biases, inside a multimodal model
    "phimoe": {},  # a LayerNorm with a bias before the block
    "llama4": OUTSIDE_THE_INTERFACE,  # the routing weight on the input
}


def require(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


@pytest.mark.parametrize("family", SAMPLE)
def test_each_integration_is_right_or_refused_with_the_reason(family):
    require(family)
    for check, (verdict, reason) in families.judge(
        family, seed=2, num_experts=8, num_local_experts=8, n_routed_experts=8
    ).items():
        assert verdict == ("refused" if check in SAMPLE[family] else "right"), f"{check}: {reason}"
        assert SAMPLE[family].get(check, "") in reason


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["ergo", "muse_spark", "inkling2"])
@torch.no_grad()
def test_new_arithmetic_compiles_and_takes_gains_that_are_loaded_later(family, device):
    require(family)
    torch.manual_seed(0)
    model, _ = families.zoo.make_model(family, families.zoo.choose_settings(family, 0))
    module = next(each for name, each in model.named_modules() if name.endswith(".experts"))
    gains = [each for name, each in module.named_parameters() if "norm" in name]
    for each in gains:
        each.zero_()
    model.set_experts_implementation("labkit")
    for each in gains:
        each.uniform_(0.5, 1.5)
    hidden = module.down_proj.shape[2 if module.is_transposed else 1]
    given = [each.to(device) for each in (torch.randn(5, hidden), torch.tensor([[0, 2]] * 5), torch.rand(5, 2))]
    module.to(device)
    torch.compiler.reset()
    got = [torch.compile(module, fullgraph=True, backend="eager")(*given), *(module(*given) for _ in range(3))]
    model.set_experts_implementation("eager")
    assert all(labkit.compare(each, module(*given)).rel_l2 < 1e-5 for each in got)
