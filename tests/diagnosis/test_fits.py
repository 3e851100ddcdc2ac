"""Bugs that are on no list get their step, from fits and from the layer's other options."""

import pytest
import torch

import labkit
from tests.diagnosis.bugs import BUGS, diagnosed, layer_of, misstrided, noise, part, run
from tests.golden.cases import Case


def words_of(found):
    return " ".join(repr(found).split())


@pytest.mark.parametrize("kind", sorted({bug.layer for bug in BUGS}))
def test_without_a_bug_it_is_right(kind):
    layer = layer_of(kind)
    x = noise(torch.empty(16, layer.hidden_size)).bfloat16()
    found = labkit.diagnose(layer, x, run(layer, x))
    assert found and found.step is None


SENTENCES = {
    "ids off by one": "expert e + 1 is computed in place of expert e",
    "one rank's experts": "rank 1 of 2",
    "no all-reduce": "part 1 of 4",
    "gate's scale is off": "gate is multiplied by about 3",
    "an input scale is applied twice": "gate and up are multiplied by about 0.",
    "down's last K tile is skipped": "intermediate channels 112 to 127",
    "down's last N tile is skipped": "output channels 240 to 255",
    "one expert's down is garbled": "the tokens of expert 3",
    "the gather is off by one": "token 0 gets that of token 95",
    "tokens' scales are mixed up": "each row of x has a factor of its own",
    "weights twice": "applied twice",
    "all scales are shuffled": "the codes of every matrix have other blocks' scales",
    "down's groups are twice as wide": "the codes of down have other blocks' scales",
    "up has gate's scales": "gate's scales are read for up too",
    "exp2 for exp": "as if exp2 stood for exp",
    "down's first K tile counts twice": "intermediate channels 0 to 31 twice",
}
LIKE_ANOTHER = {
    *("ids wrap at 8", "stale ids", "up comes from the next expert", "w1's strides are swapped"),
    *("w1's scales are shuffled", "w1's zero points are shuffled", "all columns are packed otherwise"),
    *("up + 1", "SiLU on both", "a sum for the product", "a clamp on up", "down comes from the next expert"),
    *("down's block scales are reversed", "down's zero points are shuffled", "rows are shifted"),
}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_a_bug_gets_its_step(bug, request):
    if bug.name in LIKE_ANOTHER and not request.config.getoption("--whole-grid"):
        pytest.skip("another bug takes the same path: --whole-grid runs it")
    found = diagnosed(bug)
    assert (found.step, found.fault) == (bug.step, bug.fault), found
    assert SENTENCES.get(bug.name, "") in words_of(found)


@pytest.mark.parametrize(
    ("name", "changes", "fault", "step", "words"),
    [
        ("deepseek-v3-bf16", {"groups": 1}, "wrong-experts", "routing", "groups=1"),
        ("deepseek-v4-nvfp4", {"score": "sigmoid"}, "wrong-experts", "routing", "score='sigmoid'"),
        ("mixtral-bf16", {"act_fn": "gpt-oss"}, "wrong-activation", "activation", "act_fn='gpt-oss'"),
        ("gpt-oss-mxfp4", {"extras": "down_bias"}, "wrong-bias", "down", "down_bias is left out"),
    ],
)
def test_each_option_of_the_layer_is_a_suspect(name, changes, fault, step, words):
    layer, x = Case(name).load(), Case(name).expected()["x"]
    if "extras" in changes:
        changes = {"extras": {key: each for key, each in layer.extras.items() if key != changes["extras"]}}
    found = labkit.diagnose(layer, x, layer.replace(**changes)(x))
    assert (found.fault, found.step) == (fault, step) and words in words_of(found)


def test_the_sentence_gives_a_downward_shift_of_ids_and_one_experts_factor_as_they_are():
    layer = labkit.random_layer("12,3,192,160")
    x = noise(torch.empty(96, layer.hidden_size)).bfloat16()
    weights, ids = layer.route(x)
    assert "expert e - 8 is computed" in labkit.diagnose(layer, x, layer.routed(x, weights, ids & 7)).cause
    halved = layer.routed(x, weights.where(ids != 3, weights / 2), ids)
    assert "the output of expert 3 is right but for a factor of 0.5" in labkit.diagnose(layer, x, halved).cause


def test_one_input_scale_for_both_gemms():
    layer = labkit.load_moe("sample:qwen3-nvfp4", device="cpu")
    x = noise(torch.empty(24, layer.hidden_size)).bfloat16()
    for scale, step in zip(layer.input_scales, ("down", "gate-up"), strict=True):
        found = labkit.diagnose(layer, x, layer.replace(input_scales=(scale, scale))(x))
        assert (found.fault, found.step) == ("misplaced-scales", step) and "input scale" in found.cause


def test_each_fp8_block_of_down_gets_a_factor():
    layer = labkit.load_moe("sample:mixtral", 1, device="cpu").quantize("fp8-block").with_activations("fp8")
    x = noise(torch.empty(96, layer.hidden_size)).bfloat16()
    found = labkit.diagnose(layer, x, layer.replace(down=part("scales", lambda s: s.roll(3, 0))(layer.down))(x))
    assert (found.fault, found.step) == ("misplaced-scales", "down") and "each block of down" in found.cause


def test_a_factor_on_one_experts_gate_and_up_is_not_taken_for_a_tokens():
    layer = Case("qwen3-bf16").load()
    x = noise(torch.empty(96, layer.hidden_size)).bfloat16()
    factors = torch.ones(layer.num_experts, 1, 1).index_fill(0, torch.tensor(1), 1.5)
    scaled = layer.replace(gate=layer.gate.dequantize() * factors, up=layer.up.dequantize() * factors)
    found = labkit.diagnose(layer, x, scaled.reference(x).bfloat16())
    assert (found.step, found.experts) == ("gate-up", (1,)) and "a factor in each expert" in found.cause


def test_a_bug_in_the_shared_expert_alone():
    layer = Case("deepseek-v3-bf16").load()
    shared, x = layer.shared_expert, noise(torch.empty(48, layer.hidden_size)).bfloat16()
    for role, step in (("down", "down"), ("up", None)):
        garbled = shared.replace(**{role: misstrided(getattr(shared, role).dequantize())})
        found = labkit.diagnose(layer, x, layer.replace(shared_expert=garbled)(x))
        assert (found.fault, found.step) == ("unknown", step) and "in the shared expert" in found.cause


def test_a_large_selection_bias_that_is_rounded():
    layer = Case("deepseek-v3-bf16").load()
    bias = layer.extras["selection_bias"].float() + 40
    layer, rounded = (layer.replace(extras={"selection_bias": each}) for each in (bias, bias.bfloat16().float()))
    x = noise(torch.empty(48, layer.hidden_size)).bfloat16()
    found = labkit.diagnose(layer, x, rounded(x))
    assert found.step == "routing" and "selection_bias is rounded to bfloat16" in words_of(found)


def test_nan_in_just_the_tokens_that_meet_a_hazard():
    layer = Case("mixtral-bf16").load()
    x = noise(torch.empty(8, layer.hidden_size)).bfloat16()
    x[2] = 0
    nan_in = [labkit.diagnose(layer, x, layer(x).index_fill(0, torch.tensor(row), torch.nan)) for row in (2, 3)]
    assert [(found.fault, found.step) for found in nan_in] == [("non-finite", "gate-up"), ("non-finite", None)]
