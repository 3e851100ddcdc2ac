"""Tiny random models of transformers' MoE families, with seeded sizes and options, and what their blocks give."""

import dataclasses
import math
import random
import re
from functools import cache
from pathlib import Path

import torch
import torch.utils._device
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

LAYERS, VOCABULARY = 4, 320
TOWERS = re.compile("vision(?!_moe)|visual|audio")  # these stay at full size, so they are left out of the file
LARGEST_TENSOR = 2**20  # and so is any tensor above this, which is never in a MoE block
BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer")
TOWER_WIDTHS = ("adapter_out_dim", "text_hidden_size", "out_hidden_size")
HEADS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "TOKEN_CLASSIFICATION")

# In these tables a key lists the names that families have for one setting. A config gets those that it declares.
FIXED = {
    "num_hidden_layers num_layers": LAYERS,
    "num_attention_heads num_key_value_heads mamba_n_heads": 4,
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": 0,
    "enable_moe_block": True,
    "swiglu_limits": [7.0, 6.0, 5.0, 4.0],
    "swiglu_limits_shared": [3.5, 4.5, 5.5, 6.5],
}
SIZES = {  # seed 0 takes the first of each. No two widths are equal, or a small multiple of each other
    "hidden_size d_model": (64, 96, 128),
    "intermediate_size ffn_hidden_size": (88, 104),
    "moe_intermediate_size expert_ffn_hidden_size": (40, 56),
    "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size": (136, 152),
    "moe_shared_expert_intermediate_size share_expert_dim": (136, 152),
    "intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size first_dense_intermediate_size": (184,),
    "moe_hidden_size": (72, 232),
    "num_experts num_local_experts n_routed_experts moe_num_experts": (16, 24),
    "zero_expert_num": (6, 10),
    "num_experts_per_tok top_k_experts moe_topk moe_top_k": (3, 2, 4),
}
DENSE_LAYERS = {"first_k_dense_replace num_dense_layers moe_layer_start_index": (1, 0, 2), "mlp_only_layers": ([], [0])}
OPTIONS = {  # varied by a seed other than 0, where the family's modelling code reads them
    "norm_topk_prob": (True, False),
    "routed_scaling_factor route_scale router_scaling_factor": (1.0, 1.7, 2.5),
    "moe_routed_scaling_factor moe_router_scaling_factor": (1.0, 1.7, 2.5),
    "n_group": (2, 4),
    "topk_group": (1, 2),
    "topk_method": ("greedy", "group_limited_greedy"),
    "scoring_func": ("sigmoid", "sqrtsoftplus"),
    "expert_selection_fn": ("softmax", "sigmoid"),
    "moe_router_logit_softcapping": (0.0, 3.0),
    "moe_normalize_expert_weights": (1.0, 2.0, None),
    "n_shared_experts num_shared_experts moe_num_shared_experts": (1, 2, 3),
    "shared_expert_combination_strategy": ("sum", "average"),
    "hidden_act hidden_activation activation_function": ("silu", "silu", "silu", "gelu", "gelu_pytorch_tanh"),
    "swiglu_limit": (3.0, 5.5, 12.0),
    "swiglu_alpha": (1.702, 1.702, 1.3),
    "mlp_gate_softcap": (4.0, 2.5),
    "mlp_up_softcap": (25.0, 6.0),
    "output_multiplier": (0.2, 0.7),
    "moe_latent_size": (None, 72),
    "use_expert_bias": (True, False),
}
SPECIAL = {  # what a family needs, beyond or in place of the above, to be built at all
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1)},
    "dots1": {"n_shared_experts": 2},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [40, 56], "hidden_size": 128, "num_attention_heads": 1},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS, "output_gate_type": "sigmoid"},
    "qwen4_moe": {"output_gate_type": "sigmoid"},
}


@cache
def modelling_sources():
    """For each model type that has experts, its source without the image and audio classes."""
    models, sources = Path(transformers.__file__).parent / "models", {}
    for name in sorted(configuration_auto.CONFIG_MAPPING_NAMES):
        module = configuration_auto.model_type_to_module_name(name)
        file = models / module / f"modeling_{module}.py"
        if name.replace("-", "_").removesuffix("_mm_model") == module and file.exists():
            source = file.read_text(encoding="utf-8")
            if ("Experts(" in source or "MoE(" in source) and re.search(r"^class \w+(Experts|MoE)\(", source, re.M):
                sources[name] = re.sub(r"(?ms)^class \w*(Vision|Audio).*?(?=^class |\Z)", "", source)
    return sources


def choose_settings(family, seed):
    source = modelling_sources()[family]
    pick = random.Random(f"{family} {seed}").choice if seed else lambda values: values[0]
    table = SIZES | DENSE_LAYERS | (OPTIONS if seed else {})
    settings = {}
    for names, value in (FIXED | {names: pick(values) for names, values in table.items()}).items():
        for name in names.split():
            if names not in OPTIONS or re.search(rf'config(\.|, "){name}\b', source):
                settings[name] = value
    return settings | SPECIAL.get(family, {})


def make_config(kind, settings):
    arguments = {}
    for field in dataclasses.fields(kind):
        aliases = [other for pair in kind.attribute_map.items() if field.name in pair for other in pair]
        if known := [name for name in (*aliases, field.name) if name in settings]:
            arguments[field.name] = settings[known[0]]
    for name in {"text_config", "thinker_config", "ffn_config"} & set(kind.sub_configs):
        arguments[name] = make_config(type(getattr(kind(), name)), settings).to_dict()
    for name in {"vision_config", "audio_config"} & set(kind.sub_configs):  # a tower's output has the text's width
        tower = getattr(kind(), name)
        if widths := [field for field in TOWER_WIDTHS if hasattr(tower, field)]:
            arguments[name] = tower.to_dict() | dict.fromkeys(widths, settings["hidden_size"])
    return kind(**arguments)


def random_tensor(name, shape, dtype, settings):
    if name.endswith("tid2eid"):  # a hash router's table of experts for each token id
        return torch.rand(shape[0], settings["num_experts"]).argsort()[:, : shape[1]].contiguous()
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype)
    if "bias" in name:
        return torch.empty(shape).uniform_(0.05, 0.3)
    if len(shape) < 2:  # norms and scales
        return torch.empty(shape).uniform_(0.5, 1.5)
    gain = 0.4 if re.search(r"\.(gate|router)\.(\w+\.)?weight", name) else 1.0  # saturated routing scores would tie
    return torch.randn(shape) * gain / math.sqrt(settings["hidden_size"])


def make_model(family, settings):
    """The model, and those of its tensors that are small enough to be real."""
    config = make_config(transformers.CONFIG_MAPPING[family], settings)
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    kind = getattr(transformers, next(table[family] for table in tables if family in table))
    # torch lists its factories once. Had a test replaced torch.empty just then, the towers would take 20 GB here.
    torch.utils._device._device_constructors.cache_clear()
    with torch.device("meta"):
        model = kind._from_config(config, experts_implementation="eager", dtype=torch.float32).eval()
    made, tensors = {}, {}
    for name, old in model.state_dict(keep_vars=True).items():
        if old.numel() <= LARGEST_TENSOR and not TOWERS.search(name):
            tensors[name] = made.setdefault(id(old), random_tensor(name, old.shape, old.dtype, settings))  # keeps ties
    model.load_state_dict(tensors, strict=False, assign=True)
    return model, tensors


def find_blocks(model):
    """(decoder layer, MoE block) by layer index. Of Diffusion Gemma's two stacks, the first counts."""
    blocks = {}
    for name, layer in model.named_modules():
        if (index := re.search(r"\.(?:layers|blocks?)\.(\d+)$", name)) and not TOWERS.search(name):
            parts = dict(layer.named_modules())
            for block in (parts[part] for part in ("experts", *BLOCKS) if part in parts):
                if any(type(module).__name__.endswith(("Experts", "MoE")) for module in block.modules()):
                    blocks.setdefault(int(index[1]), (layer, block))
    return blocks


def expected_output(layer, block, x, input_ids):
    """The block's output. Norms, residuals and scales that the decoder layer puts around a block are no part of it."""
    if hasattr(layer, "router"):
        # Gemma has no block. Here x is the residual stream, and the result is the sum of the two parallel branches,
        # each between its own two norms: the dense MLP, as a shared expert, and the routed experts.
        _, weights, ids = layer.router(x)
        routed = layer.experts(layer.pre_feedforward_layernorm_2(x), ids, weights)
        dense = layer.mlp(layer.pre_feedforward_layernorm(x))
        return layer.post_feedforward_layernorm_1(dense) + layer.post_feedforward_layernorm_2(routed)
    # Ernie-VL's block gets text tokens only.
    y = block(x[None].clone(), **({} if input_ids is None else {"input_ids": input_ids[None]}))
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    if getattr(layer, "shared_mlp", None) is not None:  # Granite's decoder layer adds the shared expert itself
        y = y + layer.shared_mlp(x)
    return y
