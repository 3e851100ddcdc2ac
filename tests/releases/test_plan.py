"""`labkit plan`. That llm-compressor carries its recipe out is checked by tests/benchmarks/granite_releases.py."""

import copy
import itertools
import json
import re

import pytest
import torch
import yaml
from typer.testing import CliRunner

import labkit
from labkit.cli import app
from labkit.integrations.capture import fisher_gradients
from labkit.planning import plan_formats
from tests.integrations.tiny_models import INPUT_IDS, TEXT, save_model


def cli(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def test_the_recipe_gives_each_layers_routed_experts_their_format_and_nothing_else(tmp_path):
    done = cli(
        "sample:qwen3", "--bits", 5.4, "--formats", "nvfp4", "FP8-block", "--recipe", tmp_path / "r.yaml", "--json"
    )
    assert done.exit_code == 0
    document = json.loads(done.stdout)
    formats = {each["layer"]: each["format"] for each in document["layers"]}
    assert (document["format"], document["bits_per_weight"]) == (1, (3 * 4.5 + 8) / 4)
    assert sorted(formats.values()) == ["fp8-block", "nvfp4", "nvfp4", "nvfp4"]
    assert "random tokens" in document["basis"]
    modifiers = yaml.safe_load((tmp_path / "r.yaml").read_text())["quant_stage"]["quant_modifiers"]
    groups = modifiers["QuantizationModifier"]["config_groups"].values()

    def bits_of(module):
        return [each["weights"]["num_bits"] for each in groups if re.match(each["targets"][0][3:], module)]

    for layer, format in formats.items():
        for module in ("mlp.experts.12.up_proj", "block_sparse_moe.experts.0.w2", "experts.1.down_proj"):
            assert bits_of(f"model.layers.{layer}.{module}") == [4 if format == "nvfp4" else 8]
    others = "0.mlp.gate", "0.self_attn.q_proj", "0.mlp.shared_experts.up_proj", "10.mlp.experts.0.up_proj"
    assert not any(bits_of(f"model.layers.{module}") for module in others)


@pytest.mark.parametrize("bits", [4.5, 6.2, 11])
def test_no_other_choice_within_the_budget_costs_less(bits):
    plan = plan_formats("sample:qwen3", bits, most_tokens=32)
    sizes = {"int4": 4.125, "nvfp4": 4.5, "fp8-block": 8, "bf16": 16}

    def cost(names):
        return sum(layer.costs[name] for layer, name in zip(plan.layers, names, strict=True))

    allowed = [names for names in itertools.product(sizes, repeat=4) if sum(map(sizes.get, names)) <= 4 * bits]
    assert tuple(layer.format for layer in plan.layers) == min(allowed, key=cost)
    assert plan and plan.bits_per_weight == sum(sizes[layer.format] for layer in plan.layers) / 4


@torch.no_grad()
def test_the_last_layers_cost_is_the_kl_divergence_that_its_format_adds(model, original, tmp_path):
    """Before it, attention makes the tokens' errors meet. test_families.py checks the gradients through the layers."""
    (tmp_path / "text.txt").write_text(TEXT)
    plan = plan_formats(original, 5, formats="nvfp4", inputs=tmp_path / "text.txt")
    rounded = labkit.quantize_experts(copy.deepcopy(model), "nvfp4", layers=[2])
    want, got = (each(INPUT_IDS).logits.log_softmax(-1) for each in (model, rounded))
    divergence = (want.exp() * (want - got)).sum(-1).mean().item()
    assert plan.costs_are_kl
    assert plan.layers[-1].costs["nvfp4"] == pytest.approx(divergence, rel=0.2)  # the probes' noise


@pytest.mark.parametrize("loud", [1, 2])
@torch.no_grad()
def test_no_bits_go_to_a_large_error_that_the_predictions_ignore(loud, model, tmp_path):
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if re.search(r"(layernorm|model\.norm)\.weight", name):
            parameter[:32] = 0  # so nothing reads these channels
    down = model.model.layers[loud].mlp.experts.down_proj
    down[:, :32] *= 2
    down[:, 32:] /= 16
    plan = plan_formats(save_model(model, tmp_path), 10.3, formats="nvfp4, bf16", most_tokens=64)
    assert plan.layers_by_format == {"bf16": [3 - loud], "nvfp4": [loud]}
    assert "real activations" in plan.basis
    modifiers = yaml.safe_load(plan.recipe())["quant_stage"]["quant_modifiers"]
    assert list(modifiers["QuantizationModifier"]["config_groups"]) == ["nvfp4"]


def test_a_16_bit_model_is_differentiated_in_float32(model, tmp_path):
    narrow = copy.deepcopy(model).bfloat16()
    folders = save_model(narrow, tmp_path / "narrow"), save_model(narrow.float(), tmp_path / "wide")
    got, want = (dict(fisher_gradients(each, INPUT_IDS[0], 1, lambda _: None)) for each in folders)
    assert got.keys() == {1, 2}
    torch.testing.assert_close(got, want)


def test_a_model_without_its_head_is_planned_by_squared_error_and_says_why(model, tmp_path):
    model = copy.deepcopy(model)
    model.lm_head = torch.nn.Identity()
    plan = plan_formats(save_model(model, tmp_path), 5, formats="nvfp4", most_tokens=8)
    assert plan and not plan.costs_are_kl
    assert re.search("last residual stream, not KL divergence, since .* has no lm_head", plan.basis)
    assert str(tmp_path) not in plan.basis


def test_a_budget_that_cannot_be_met_leaves_the_recipe_alone(tmp_path):
    (tmp_path / "r.yaml").write_text("mine")
    done = cli("sample:deepseek-v4-nvfp4", "--bits", 4, "--recipe", tmp_path / "r.yaml")
    assert (done.exit_code, (tmp_path / "r.yaml").read_text()) == (1, "mine")
    assert "int4, the smallest of the formats, takes 4.125" in done.stdout
    assert json.loads(cli("sample:qwen3", "--bits", 4, "--json").stdout)["ok"] is False


def test_a_format_that_does_not_fit_is_left_out_unless_it_was_asked_for(original):
    assert list(plan_formats(original, 16, most_tokens=8).layers[0].costs) == ["nvfp4", "bf16"]
    with pytest.raises(labkit.LabkitError, match="multiple of 128, and these are 64 and 32"):
        plan_formats(original, 16, formats=["int4"])


@pytest.mark.parametrize(
    ("bits", "formats", "cause"),
    [(float("nan"), None, "bits is nan"), (0, None, "bits is 0"), (5, ["int3"], "unknown format"), (5, [], "is empty")],
)
def test_bad_usage(bits, formats, cause):
    with pytest.raises(labkit.LabkitError, match=cause):
        plan_formats("sample:qwen3", bits, formats=formats)
