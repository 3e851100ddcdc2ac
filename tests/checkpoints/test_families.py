"""Every family against transformers' own block, on checkpoints that transformers itself saved."""

import pytest
import torch

import labkit
from labkit.checkpoints.families import FAMILIES
from tests.checkpoints.handmade import edit_json
from tests.golden.cases import relative_error

transformers = pytest.importorskip("transformers")

COMMON = {
    "vocab_size": 40, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_experts_per_tok": 3,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
QWEN = {"num_experts": 12, "moe_intermediate_size": 16}
SHARED = {**QWEN, "shared_expert_intermediate_size": 40}
HYBRID = {**SHARED, "layer_types": ["full_attention"] * 2, "head_dim": 16}
DEEPSEEK = {"n_routed_experts": 12, "moe_intermediate_size": 16, "routed_scaling_factor": 1.7}
GROUPS = {**DEEPSEEK, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1, "n_shared_experts": 2}
V4 = {**DEEPSEEK, "swiglu_limit": 1.5, "head_dim": 32, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 1,
      "num_key_value_heads": 1, "layer_types": ["sliding_attention"] * 2}  # fmt: skip

MODELS = {
    "qwen3": ("qwen3_moe", QWEN),
    "qwen3 renormalized": ("qwen3_moe", {**QWEN, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3 vl": ("qwen3_vl_moe_text", {**QWEN, "head_dim": 16}),
    "qwen2": ("qwen2_moe", SHARED),
    "qwen3 next": ("qwen3_next", HYBRID),
    "qwen3.5": ("qwen3_5_moe_text", HYBRID),
    "olmoe": ("olmoe", {"num_experts": 12}),
    "mixtral": ("mixtral", {"num_local_experts": 12}),
    "granite": ("granitemoe", {"num_local_experts": 12}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 12, "head_dim": 16}),
    "gpt-oss square": ("gpt_oss", {"num_local_experts": 12, "head_dim": 16, "intermediate_size": 32}),
    "deepseek v3": ("deepseek_v3", {**GROUPS, "q_lora_rank": 8, "kv_lora_rank": 8}),
    "glm": ("glm4_moe", {**GROUPS, "norm_topk_prob": False}),
    "deepseek v4": ("deepseek_v4", {**V4, "mlp_layer_types": ["hash_moe", "moe"]}),
    "deepseek v4 hash": ("deepseek_v4", {**V4, "mlp_layer_types": ["hash_moe", "hash_moe"]}),
}


def test_every_family_is_tried():
    assert {model_type.removesuffix("_text") for model_type, _ in MODELS.values()} == FAMILIES.keys()


def random_model(name, **changes):
    """The model, and the MoE block of its layer 1."""
    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **COMMON | fields | changes)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager").eval()
    block = next(module for module in model.layers[1].children() if hasattr(module, "experts"))
    for key, tensor in block.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 12).argsort()[:, :3])
        else:
            tensor.normal_(std=0.3 if key.endswith(("gate.weight", "router.weight", "bias")) else 0.7)  # past any limit
    return model, block


@pytest.mark.parametrize("original_layout", [True, False])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_family(name, original_layout, tmp_path):
    model_type = MODELS[name][0]
    model, block = random_model(name)
    model.save_pretrained(tmp_path / "model", save_original_format=original_layout)
    x = torch.randn(1, 50, 32)
    input_ids = torch.randint(40, (1, 50))

    want = block(x, input_ids) if model_type == "deepseek_v4" else block(x)
    want = (want[0] if isinstance(want, tuple) else want).view(x.shape)
    layer = labkit.load_moe(tmp_path / "model", 1)
    assert relative_error(layer.reference(x, input_ids), want) < 1e-5

    labkit.save_moe(layer, tmp_path / "saved")
    assert torch.equal(labkit.load_moe(tmp_path / "saved").reference(x, input_ids), layer.reference(x, input_ids))


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("deepseek v3", {"norm_topk_prob": None}, {"norm_topk_prob": None}),
        ("glm", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("qwen3 next", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("qwen3", {"text_config": {"norm_topk_prob": True, "num_experts_per_tok": 1}}, {}),
    ],
)
@torch.no_grad()
def test_an_odd_config_is_read_as_transformers_reads_it(name, written, meant, tmp_path):
    model, block = random_model(name, **meant)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(written))
    x = torch.randn(1, 50, 32)
    assert relative_error(labkit.load_moe(tmp_path, 1).reference(x), block(x)) < 1e-5


@torch.no_grad()
def test_a_language_model_takes_no_field_from_the_model_around_it(tmp_path):
    model, block = random_model("deepseek v3")
    model.save_pretrained(tmp_path)

    def wrap(config):
        inner = {name: config.pop(name) for name in list(config)}
        del inner["norm_topk_prob"]
        config.update(model_type="kimi_k25", norm_topk_prob=False, text_config=inner)

    edit_json(tmp_path / "config.json", wrap)
    x = torch.randn(1, 50, 32)
    assert relative_error(labkit.load_moe(tmp_path, 1).reference(x), block(x)) < 1e-5
