"""Every family against transformers' own block, on checkpoints that transformers itself saved."""

import json
import random
import re
from pathlib import Path

import pytest
import torch

import labkit
from labkit.checkpoints.families import FAMILIES, REFUSED
from tests.checkpoints import handmade as hm
from tests.golden.cases import relative_error

zoo = pytest.importorskip("tests.checkpoints.zoo")

SUPPORT = Path(__file__).parents[2] / "docs" / "support.md"
# Names that transformers has no model of.
ALIASES = {"deepseek_ref": "deepseek_v4", "kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl", "step3p5": "step3p7"}
TYPES = sorted({"inkling": "inkling_mm_model"}.get(name, name) for name in FAMILIES.keys() - ALIASES.keys())
CASES = [(family, seed) for family in TYPES for seed in range(4)]


def pytest_generate_tests(metafunc):
    """Each distinct row of the table once, with seeded options. --whole-grid gives every family four seeds."""
    if "family" in metafunc.fixturenames and "seed" in metafunc.fixturenames:
        by_row = {id(FAMILIES[family.removesuffix("_mm_model")]): family for family in TYPES}
        sample = [(family, random.Random(family).randint(1, 3)) for family in by_row.values()]
        metafunc.parametrize(("family", "seed"), CASES if metafunc.config.getoption("--whole-grid") else sample)


def saved_model(family, folder, seed=0, original_layout=True, **changes):
    model, tensors = zoo.make_model(family, zoo.choose_settings(family, seed) | changes)
    model.save_pretrained(folder, state_dict=tensors, save_original_format=original_layout)
    return zoo.find_blocks(model)


@torch.no_grad()
def assert_matches(layer, decoder_layer, block):
    """Small tokens tell activations apart, and large ones reach the clamps."""
    input_ids = torch.randint(zoo.VOCABULARY, (24,)) if "hash_table" in layer.extras else None
    for size in (1, 8):
        x = size * torch.randn(24, layer.hidden_size)
        want = zoo.expected_output(decoder_layer, block, x, input_ids)
        assert relative_error(layer.reference(x, input_ids), want) < 1e-5
        assert relative_error(layer(x, input_ids), want) < 1e-5
    return x, input_ids


def outline(layer):
    if layer is None:
        return None
    extras = {name: tensor.shape for name, tensor in layer.extras.items()}
    return layer.spec, layer.up.shape, layer.up.format, layer.router.shape, extras, outline(layer.shared_expert)


def test_a_family_matches_its_block_and_can_be_saved_and_drawn(family, seed, tmp_path):
    blocks = saved_model(family, tmp_path / "model", seed)
    assert labkit.checkpoints.describe_layer(tmp_path / "model").moe_layers == tuple(sorted(blocks))
    index = (min, max)[seed % 2](blocks)
    layer = labkit.load_moe(tmp_path / "model", index)
    x, input_ids = assert_matches(layer, *blocks[index])

    labkit.save_moe(layer, tmp_path / "saved")
    again = labkit.load_moe(tmp_path / "saved")
    assert outline(again) == outline(layer) and torch.equal(again(x, input_ids), layer(x, input_ids))

    assert outline(labkit.random_layer(tmp_path / "model", index)) == outline(layer)
    for dense in set(range(zoo.LAYERS)) - blocks.keys():
        with pytest.raises(labkit.LabkitError, match="expected one of the MoE layers"):
            labkit.random_layer(tmp_path / "model", dense)


RENAMED = "aria axk1 deepseek_v4 ergo ernie4_5_vl_moe hy_v3 inkling_mm_model minimax_m3_vl nemotron_h qwen3_moe step3p7"


@pytest.mark.parametrize("model_type", RENAMED.split())
def test_the_layout_that_transformers_has_in_memory(model_type, tmp_path):
    blocks = saved_model(model_type, tmp_path, 1, original_layout=False)
    assert_matches(labkit.load_moe(tmp_path, max(blocks)), *blocks[max(blocks)])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt_oss", {"intermediate_size": 64}),  # down is square
        ("ergo", {"moe_intermediate_size": 64, "shared_intermediate_size": 64}),  # so is every matrix
        ("dbrx", {"ffn_hidden_size": 64, "moe_normalize_expert_weights": 2.0}),
        ("dbrx", {"moe_normalize_expert_weights": None}),
        ("deepseek_v2", {"mlp_bias": True, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("nemotron_h", {"moe_latent_size": 72}),
        ("nemotron_h", {"mlp_bias": True}),
        ("cohere2_moe", {"num_shared_experts": 2, "expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        ("laguna", {"moe_router_logit_softcapping": 1.5}),
        ("hy_v4", {"hidden_act": "gelu"}),
        ("phimoe", {"router_jitter_noise": 0.2}),
    ],
    ids=str,
)
def test_options_that_a_draw_may_miss(model_type, changes, tmp_path):
    blocks = saved_model(model_type, tmp_path, **changes)
    assert_matches(labkit.load_moe(tmp_path, max(blocks)), *blocks[max(blocks)])


@pytest.mark.parametrize(
    ("model_type", "written", "meant"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("qwen3_next", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("qwen3_moe", {"text_config": {"norm_topk_prob": True, "num_experts_per_tok": 1}}, {}),
        ("mimo_v2_flash", {"routed_scaling_factor": None, "n_shared_experts": None}, {}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 1, 1, 3]}, {}),
        *((own, {"model_type": alias}, {}) for alias, own in ALIASES.items() if alias[:3] in ("dee", "kim")),
    ],
    ids=str,
)
def test_an_odd_config_is_read_as_transformers_reads_it(model_type, written, meant, tmp_path):
    blocks = saved_model(model_type, tmp_path, **meant)
    hm.edit_json(tmp_path / "config.json", lambda config: config.update(written))
    assert_matches(labkit.load_moe(tmp_path, 3), *blocks[3])


def test_a_language_model_takes_no_field_from_the_model_around_it(tmp_path):
    blocks = saved_model("deepseek_v3", tmp_path)

    def wrap(config):
        inner = {name: config.pop(name) for name in list(config)}
        del inner["norm_topk_prob"]
        config.update(model_type="kimi_k25", norm_topk_prob=False, text_config=inner)

    hm.edit_json(tmp_path / "config.json", wrap)
    assert_matches(labkit.load_moe(tmp_path, 3), *blocks[3])


@pytest.mark.parametrize(
    "option",
    [
        {"routed_scaling_factor": 2.5},
        {"scoring_func": "sigmoid"},
        {"hidden_act": "relu2"},
        {"swiglu_limit": 7},
        {"swiglu_limits": [7]},
        {"n_group": 3, "topk_group": 1},
        {"topk_method": "noaux_tc"},
        {"moe_latent_size": 320},
        {"zero_expert_num": 2},
        {"use_expert_bias": True},
        {"moe_apply_router_weight_on_input": True},
        {"moe_renormalize": False, "norm_topk_prob": True},
        {"router_score_function": "sigmoid"},
        {"norm_after_topk": True, "norm_topk_prob": False},
    ],
    ids=str,
)
def test_an_option_that_the_family_lacks_is_refused_by_name(option, tmp_path):
    hm.write_checkpoint(tmp_path, hm.qwen3_config(**option), hm.make_block(lambda expert, role: hm.plain())[0])
    for load in (labkit.load_moe, labkit.random_layer):
        with pytest.raises(labkit.LabkitError, match=f"{next(iter(option))} is "):
            load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "written", "phrase"),
    [
        ("gemma4", {"num_experts_per_tok": 1}, "top_k_experts is 3: expected the same as num_experts_per_tok, 1"),
        ("kimi_linear", {"n_group": 2}, "num_expert_group is 1: expected the same as n_group, 2"),
        ("kimi_linear", {"num_expert_group": 2, "use_grouped_topk": False}, "use_grouped_topk is False"),
        ("inkling2", {"mlp_up_softcap": 0}, "mlp_up_softcap is 0"),
    ],
    ids=str,
)
def test_a_config_that_readers_take_in_different_ways_is_refused(model_type, written, phrase, tmp_path):
    zoo.make_config(zoo.transformers.CONFIG_MAPPING[model_type], zoo.choose_settings(model_type, 0)).save_pretrained(
        tmp_path
    )
    hm.edit_json(tmp_path / "config.json", lambda config: config.get("text_config", config).update(written))
    with pytest.raises(labkit.LabkitError, match=phrase):
        labkit.random_layer(tmp_path)


def test_a_shared_expert_that_transformers_would_drop_is_refused(tmp_path):
    saved_model("granitemoeshared", tmp_path)
    hm.edit_json(tmp_path / "config.json", lambda config: config.pop("shared_intermediate_size"))
    with pytest.raises(labkit.LabkitError, match="is a shared expert's"):
        labkit.load_moe(tmp_path)


def test_an_option_that_says_what_the_family_does_anyway_is_accepted(tmp_path):
    idle = {"routed_scaling_factor": 1, "scoring_func": "softmax", "n_group": 3, "topk_group": 3, "swiglu_limit": 0}
    tensors, values = hm.make_block(lambda expert, role: hm.plain())
    hm.assert_values(labkit.load_moe(hm.write_checkpoint(tmp_path, hm.qwen3_config(**idle), tensors)), values)


def test_kimi_k3_against_its_formulas(tmp_path):
    """transformers has no such model."""
    block, hidden, latent = "language_model.model.layers.1.block_sparse_moe", 48, 32
    tensors, stacks = hm.make_block(
        lambda *_: hm.plain(torch.float32), block=block, names=hm.W123, hidden=latent, width=16
    )
    shapes = {
        "gate.weight": (3, hidden), "gate.e_score_correction_bias": (3,), "routed_expert_norm.weight": (latent,),
        "routed_expert_down_proj.weight": (latent, hidden), "routed_expert_up_proj.weight": (hidden, latent),
        "shared_experts.gate_proj.weight": (32, hidden), "shared_experts.up_proj.weight": (32, hidden),
        "shared_experts.down_proj.weight": (hidden, 32),
    }  # fmt: skip
    own = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    text = {
        "model_type": "kimi_linear", "hidden_size": hidden, "routed_expert_hidden_size": latent, "num_experts": 3,
        "moe_intermediate_size": 16, "num_experts_per_token": 2, "num_shared_experts": 2, "hidden_act": "situ",
        "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5, "latent_moe_use_norm": True,
        "routed_scaling_factor": 1.0, "rms_norm_eps": 0.01, "top_k": 50,
    }  # fmt: skip
    tensors |= {f"{block}.{name}": tensor for name, tensor in own.items()}
    layer = labkit.load_moe(hm.write_checkpoint(tmp_path, {"model_type": "kimi_k3", "text_config": text}, tensors))

    def mlp(x, gate, up, down):
        return down @ (1.5 * torch.tanh(gate @ x / 1.5) * torch.sigmoid(gate @ x) * 2.5 * torch.tanh(up @ x / 2.5))

    router, bias, gain, narrow, widen, *shared = own.values()
    for x in torch.randn(5, hidden):
        scores = torch.sigmoid(router @ x)
        chosen = (scores + bias).topk(2).indices
        y = (
            sum(scores[e] * mlp(narrow @ x, *(each[e] for each in stacks.values())) for e in chosen)
            / scores[chosen].sum()
        )
        want = widen @ (gain * y / (y.square().mean() + 0.01).sqrt()) + mlp(x, *shared)
        assert relative_error(layer.reference(x), want) < 1e-5


@pytest.mark.parametrize("model_type", ["longcat_flash", "muse_spark", "ergo", "jetmoe", "inkling_mm_model"])
def test_shards_add_up(model_type, tmp_path):
    saved_model(model_type, tmp_path / "model")
    whole = labkit.load_moe(tmp_path / "model")
    shards = [labkit.load_moe(tmp_path / "model", experts=range(first, whole.num_experts, 2)) for first in (0, 1)]
    labkit.save_moe(shards[1], tmp_path / "saved")
    x = torch.randn(20, whole.hidden_size)
    assert relative_error(shards[0](x) + labkit.load_moe(tmp_path / "saved")(x), whole(x)) < 1e-5


def test_shards_that_cannot_add_up_say_so(tmp_path):
    saved_model("gemma4", tmp_path)
    with pytest.warns(UserWarning, match="do not add up"):
        labkit.load_moe(tmp_path, experts=range(4))
    with pytest.raises(labkit.LabkitError, match="cannot be split over ranks"):
        labkit.checkpoints.loading.load_share(tmp_path, None, 0, 2, torch.device("cpu"), None)


def test_a_norm_that_is_lost_is_missed(tmp_path):
    saved_model("gemma4", tmp_path)
    hm.edit_tensors(
        tmp_path, lambda tensors: tensors.pop("model.language_model.layers.0.post_feedforward_layernorm_1.weight")
    )
    with pytest.raises(labkit.LabkitError, match=r"no tensor of .*post_feedforward_layernorm_1"):
        labkit.load_moe(tmp_path)


def test_an_unknown_family_is_described_and_the_docs_example_builds_it(tmp_path, monkeypatch):
    tensors, values = hm.make_block(lambda expert, role: hm.plain())
    hm.write_checkpoint(tmp_path, hm.qwen3_config(model_type="qwen9_moe"), tensors)
    with pytest.raises(labkit.LabkitError) as refusal:
        labkit.load_moe(tmp_path)
    for phrase in ("'qwen9_moe'", "experts.N.up_proj.weight BF16 [192, 320] (3 times)", "MoELayer(gate", "top_k=2"):
        assert phrase in str(refusal.value)

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", SUPPORT.read_text())[1], names)
    assert torch.equal(names["layer"].down.float(), values["down"])


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_family_that_is_left_out_is_refused_with_the_reason(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(labkit.LabkitError, match=REFUSED[model_type]):
        labkit.load_moe(tmp_path)


def test_the_docs_list_the_families_that_the_code_has():
    rows = [line.split("|") for line in SUPPORT.read_text().splitlines() if line.startswith("| `")]
    names = [(name, row[2].strip()) for row in rows for name in re.findall(r"`([\w-]+)`", row[1])]
    assert sorted(name for name, _ in names) == sorted([*FAMILIES, *REFUSED])
    assert {name: reason for name, reason in names if name in REFUSED} == {n: f"its {r}" for n, r in REFUSED.items()}
