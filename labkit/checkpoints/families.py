"""The model families. A new one is a row of FAMILIES, which tests compare with transformers' own block.

The loader takes any spelling of tensor names in any family, so a new spelling goes in blocks.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from ..spec import GPT_OSS_ALPHA, NORMS_AND_PROJECTIONS, MoESpec
from .config import ADDITIONS, Config, UnknownFormat, read_additions
from .family_options import EXPERT_COUNT_FIELDS, Family, Specs, with_changes

Changes = Mapping[str, Any]

_OF_THE_FILES = ("quantization_config", "expert_dtype", "transformers_weights", ADDITIONS)
_FIRST_SPARSE_FIELDS = (
    "first_k_dense_replace",
    "num_dense_layers",
    "num_dense_blocks",
    "dense_mlp_idx",
    "moe_layer_start_index",
)


def language_model_config(outer: Config) -> Config:
    """A multimodal model keeps its language model's settings apart, and that reads none of the others."""
    model_type = outer.word("model_type", "")
    if model_type == "dbrx":
        ffn = {name: value for name, value in outer.section("ffn_config").values.items() if name != "model_type"}
        sizes = {"hidden_size": outer.values.get("d_model"), "num_hidden_layers": outer.values.get("n_layers")}
        return Config(outer.where, {**ffn, **outer.values, **{name: size for name, size in sizes.items() if size}})
    holder = outer.section("thinker_config") if outer.has("thinker_config") else outer
    inner = holder.section(holder.spelling("text_config", "llm_config", "language_config"))
    if not inner.values:
        return outer
    inner_type = inner.word("model_type", "") or model_type
    if inner_type == model_type and any(map(outer.has, EXPERT_COUNT_FIELDS)):
        return Config(outer.where, {**inner.values, **outer.values})
    of_the_files = {name: outer.values[name] for name in _OF_THE_FILES if outer.has(name)}
    dtype = {"torch_dtype": outer.values.get(outer.spelling("dtype", "torch_dtype"))}
    return Config(outer.where, {**dtype, **inner.values, "model_type": inner_type, **of_the_files})


def find_family(config: Config) -> Family:
    if read_additions(config).integer("format", 1) > 1:
        return SAVED
    name = config.word("model_type").removesuffix("_text")
    if name in REFUSED:
        raise UnknownFormat(f"{config.where}: labkit does not compute {name}, whose {REFUSED[name]}")
    if name not in FAMILIES:
        nearest = get_close_matches(name, FAMILIES, n=3)
        known = f"the nearest names are {', '.join(nearest)}" if nearest else "docs/support.md lists them"
        raise config.unknown("model_type", f"a Mixture-of-Experts family that labkit knows ({known})")
    return FAMILIES[name]


def is_hash_layer(config: Config, layer: int) -> bool | None:
    """None if the config does not say."""
    kinds = config.strings("mlp_layer_types")
    if layer < len(kinds):
        return kinds[layer] == "hash_moe"
    return layer < config.integer("num_hash_layers", least=0) if config.has("num_hash_layers") else None


# Which layers are dense. Each gives the field that says so, with its value, or else nothing.


def _dense_at_first(config: Config, layer: int, default: int) -> str:
    if layer < len(kinds := config.strings("mlp_layer_types")):
        return f"'dense' at {layer} in mlp_layer_types" if kinds[layer] == "dense" else ""
    if isinstance(config.values.get("moe_layer_freq"), list):
        return f"0 at {layer} in moe_layer_freq" if config.integers("moe_layer_freq")[layer : layer + 1] == (0,) else ""
    config.not_null(*_FIRST_SPARSE_FIELDS)
    if layer % (step := config.integer("moe_layer_freq", 1)):
        return f"moe_layer_freq {step}"
    if config.has(field := config.spelling(*_FIRST_SPARSE_FIELDS)) or config.has(ADDITIONS):
        first = config.integer(field, 0, least=0)
        return f"{field} {first}" if layer < first else ""
    return f"no {field}, which engines then take for {default}" if layer < default else ""


def _first(default: int) -> Callable[[Config, int], str]:
    return partial(_dense_at_first, default=default)


def _dense_by_list(config: Config, layer: int) -> str:
    config.not_null("decoder_sparse_step")
    if layer in config.integers("mlp_only_layers", ()):
        return f"{layer} in mlp_only_layers"
    step = config.integer("decoder_sparse_step", 1)
    return f"decoder_sparse_step {step}" if (layer + 1) % step else ""


def _dense_in_ernie(config: Config, layer: int) -> str:
    if 0 <= (last := config.integer("moe_layer_end_index", -1, least=-1)) < layer:
        return f"moe_layer_end_index {last}"
    step = config.integer("moe_layer_interval", 1)
    return f"moe_layer_interval {step}" if (layer + 1) % step else _dense_at_first(config, layer, 1)


def _dense_in_gemma(config: Config, layer: int) -> str:
    return "" if config.flag("enable_moe_block", False) else "no enable_moe_block"


def _dense_in_jamba(config: Config, layer: int) -> str:
    period, offset = config.integer("expert_layer_period", 2), config.integer("expert_layer_offset", 1, least=0)
    return f"expert_layer_period {period} and expert_layer_offset {offset}" if layer % period != offset else ""


def _dense_in_llama4(config: Config, layer: int) -> str:
    if config.has("moe_layers"):
        return "" if layer in config.integers("moe_layers") else f"no {layer} in moe_layers"
    step = config.integer("interleave_moe_layer_step", 1)
    return f"interleave_moe_layer_step {step}" if (layer + 1) % step else ""


def _dense_in_nemotron(config: Config, layer: int) -> str:
    field = config.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    kinds = config.word(field) if field == "hybrid_override_pattern" else config.strings(field)
    return f"no experts at {layer} in {field}" if layer < len(kinds) and kinds[layer] not in ("e", "moe") else ""


def _dense_in_step(config: Config, layer: int) -> str:
    listed = config.values.get("moe_layers_enum")
    if config.has("mlp_layer_types") or not isinstance(listed, str | list):
        return _dense_at_first(config, layer, 3)
    numbers = [str(each).strip() for each in (listed.split(",") if isinstance(listed, str) else listed)]
    return "" if str(layer) in numbers else f"no {layer} in moe_layers_enum"


# Rewrites: configs that say in a way of their own what others say plainly.


def _item(config: Config, field: str, index: int) -> Any:
    """Of a field that may be a list."""
    value = config.values.get(field)
    if isinstance(value, list) and len(value) <= index:
        raise config.refusal(field, f"at least {index + 1} items")
    return value[index] if isinstance(value, list) else value


def _without_hidden_act(config: Config, layer: int) -> Changes:
    """These models have an activation of their own, whatever that field says."""
    return {"hidden_act": None}


def _gpt_oss(config: Config, layer: int) -> Changes:
    """transformers does not read experts_per_token, so alone that counts only where it is transformers' default."""
    alone = not config.has("num_experts_per_tok") and config.values.get("experts_per_token") == 4
    return {"hidden_act": None, **({"num_experts_per_tok": 4} if alone else {})}


def _zero_unless_stated(field: str) -> Callable[[Config, int], Changes]:
    """For a shared expert that transformers builds only if the config asks for it, whatever the files hold."""
    return lambda config, layer: {} if field in config.values else {field: 0}


def _limits_by_layer(config: Config, layer: int) -> Changes:
    routed = config.agreed("swiglu_limits", "expert_swiglu_limit_list")
    shared = config.agreed("swiglu_limits_shared", "share_expert_swiglu_limit_list")
    return {routed: None, "swiglu_limit": _item(config, routed, layer), "shared_limit": _item(config, shared, layer)}


def _step(config: Config, layer: int) -> Changes:
    width = config.values.get(config.spelling("share_expert_dim", "share_expert_dims"))
    return {**_limits_by_layer(config, layer), "hidden_act": None, "share_expert_dim": width}


def _deepseek_v2(config: Config, layer: int) -> Changes:
    method = config.word("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        raise config.unknown("topk_method", "greedy or group_limited_greedy")
    return dict.fromkeys(["topk_method", *(("n_group", "topk_group") if method == "greedy" else ())])


def _dbrx(config: Config, layer: int) -> Changes:
    return {"hidden_act": config.section("ffn_act_fn").word("name", "silu")}


def _dots3(config: Config, layer: int) -> Changes:
    width = config.integer(config.spelling("moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"))
    return {"shared_experts_intermediate_size": width * config.integer("n_shared_experts", 1, least=0)}


def _ernie_vl(config: Config, layer: int) -> Changes:
    return {"moe_intermediate_size": _item(config, "moe_intermediate_size", 0)}


def _hunyuan(config: Config, layer: int) -> Changes:
    return {field: _item(config, field, layer) for field in ("num_experts", "moe_topk")}


def _inkling(config: Config, layer: int) -> Changes:
    """The publisher's configs call the experts' width intermediate_size."""
    published = config.has("dense_intermediate_size") or not config.has("moe_intermediate_size")
    return {"moe_intermediate_size": config.values.get("intermediate_size")} if published else {}


def _inkling2(config: Config, layer: int) -> Changes:
    return {**_inkling(config, layer), "hidden_act": None}


def _longcat(config: Config, layer: int) -> Changes:
    return {"num_hidden_layers": config.values.get("num_layers")}


# Adjustments: what no field of a config says outright.


def _silu_when_routed(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    return replace(routed, act_fn="swiglu"), shared


def _clamped_when_routed(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    return _silu_when_routed(config, routed, replace(shared, swiglu_limit=None))


def _own_shared_limit(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    return routed, replace(shared, swiglu_limit=config.number("shared_limit", 0) or None)


def _cohere(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    strategy = config.word(field := "shared_expert_combination_strategy", "average")
    if strategy not in ("sum", "average"):
        raise config.unknown(field, "sum or average")
    share = 0.5 if strategy == "average" and config.integer("num_shared_experts", 0, least=0) else 1.0
    renormalize = routed.renormalize or routed.score == "softmax"
    return replace(routed, renormalize=renormalize, scaling=share), replace(shared, scaling=share)


def _dbrx_norm(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    if config.is_null(field := "moe_normalize_expert_weights"):
        return replace(routed, renormalize=False), shared
    return with_changes(routed, {"renormalize_p": config.number(field, 1.0)}, config), shared


def _ergo(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    return replace(routed, expert_norm_eps=routed.norm_eps), shared


def _gemma(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    return replace(routed, logit_scale=config.integer("hidden_size") ** -0.5), shared


def _kimi(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    if routed.act_fn != "situ":
        return routed, shared
    cap = routed.gate_softcap or 1.0
    return replace(routed, gate_softcap=cap), replace(shared, gate_softcap=cap)


def _phimoe(config: Config, routed: MoESpec, shared: MoESpec) -> Specs:
    if routed.top_k != 2:
        raise config.unknown("num_experts_per_tok", "2, as phimoe implements nothing else")
    return routed, shared


def _grouped(scaling: float, groups: int = 1, kept_groups: int = 1, **reads: Any) -> dict[str, Any]:
    return {"scaling": scaling, "groups": groups, "kept_groups": kept_groups, **reads}


# The table.

_SOFTMAX = Family({"act_fn": "swiglu"}, {"renormalize": True})
_SIGMOID = _SOFTMAX.but(fixes={"score": "sigmoid"}, selection_bias=True)
_NULL_GROUPS = ("groups", "kept_groups")
_SHARED_WIDTH = "shared_expert_intermediate_size"

_QWEN3 = _SOFTMAX.but({"renormalize": False}, why_dense=_dense_by_list)
_QWEN3_5 = _SOFTMAX.but(shared_field=_SHARED_WIDTH, gated_shared_expert=True, shared_name="shared_expert")
_OLMOE = _SOFTMAX.but({"renormalize": False}, width_field="intermediate_size")
_MIXTRAL = _SOFTMAX.but(
    experts_field="num_local_experts", width_field="intermediate_size", block="block_sparse_moe", w_names=True
)
_GRANITE = _MIXTRAL.but(router="router.layer", w_names=False)
_GRANITE_HYBRID = _GRANITE.but(
    shared_field="shared_intermediate_size", beside=("shared_mlp",), shared_name="shared_mlp"
)
_GRANITE_SHARED = _GRANITE_HYBRID.but(rewrite=_zero_unless_stated("shared_intermediate_size"))
_DEEPSEEK = _SIGMOID.but(
    _grouped(1.0, renormalize=True),
    experts_field="n_routed_experts",
    shared_field="n_shared_experts",
    why_dense=_first(1),
)
_DEEPSEEK_V3 = _DEEPSEEK.but(_grouped(2.5, 8, 4), why_dense=_first(3))
_DEEPSEEK_V4 = _SIGMOID.but(
    {"score": "sqrtsoftplus", "scaling": 1.5, "swiglu_limit": 10.0},
    scores=("sqrtsoftplus", "sigmoid"),
    experts_field="n_routed_experts",
    shared_field="n_shared_experts",
    shared_bias_field="mlp_bias",
)
_MISTRAL = _DEEPSEEK.but(fixes={"score": "softmax"}, selection_bias=False)
_DEEPSEEK_V2 = _MISTRAL.but(
    fixes={"renormalize": False, "group_score": "max"}, rewrite=_deepseek_v2, shared_bias_field="mlp_bias"
)
_ERNIE = _SOFTMAX.but(selection_bias=True, shared_field="moe_num_shared_experts", shared_bias_field="use_bias")
_GPT_OSS = _MIXTRAL.but(
    {"swiglu_limit": 7.0, "swiglu_alpha": GPT_OSS_ALPHA},
    {"act_fn": "gpt-oss"},
    rewrite=_gpt_oss,
    biases=True,
    block="mlp",
    router="router",
    w_names=False,
)
_MINIMAX_M2 = _MIXTRAL.but(fixes={"score": "sigmoid"}, selection_bias=True)
_MINIMAX_M3 = _MINIMAX_M2.but(
    {"scaling": 2.0, "swiglu_limit": 7.0, "swiglu_alpha": GPT_OSS_ALPHA},
    {"act_fn": "gpt-oss"},
    rewrite=_without_hidden_act,
    why_dense=_first(0),
    shared_field="shared_intermediate_size",
)
_HY_V4 = _DEEPSEEK.but({"scaling": 2.827, "swiglu_limit": 10.0}, adjust=_clamped_when_routed)
_KOLIBRI = _SIGMOID.but({"renormalize": False}, {"rank_by": "logits"}, shared_field=_SHARED_WIDTH, beside=("moe",))
_STEP = _SIGMOID.but(
    {"scaling": 1.0, "swiglu_limit": None},
    {"clamp": "after"},
    nullable=("swiglu_limit",),
    rewrite=_step,
    adjust=_own_shared_limit,
    why_dense=_dense_in_step,
    shared_field="share_expert_dim",
    shared_bias_field="mlp_bias",
    beside=("share_expert",),
    block="moe",
    shared_name="share_expert",
)
_INKLING2 = _SIGMOID.but(
    {"score": "sigmoid", "scaling": 8.0, "gate_softcap": 4.0, "up_softcap": 25.0},
    {"act_fn": "situ"},
    scores=("sigmoid", "sqrtsoftplus"),
    rewrite=_inkling2,
)
_GEMMA = _SOFTMAX.but(
    {"act_fn": "geglu-tanh", "norm_eps": 1e-6},
    adjust=_gemma,
    shared_field="intermediate_size",
    extras={
        "router_norm": "router.scale",
        "expert_scale": "router.per_expert_scale",
        "input_norm": "pre_feedforward_layernorm_2",
        "output_norm": "post_feedforward_layernorm_2",
        "shared.input_norm": "pre_feedforward_layernorm",
        "shared.output_norm": "post_feedforward_layernorm_1",
    },
    beside=("router", "mlp"),
    block="",
    router="router.proj",
    shared_name="mlp",
)

FAMILIES = {
    "afmoe": _SIGMOID.but({"scaling": 1.0}, why_dense=_first(1), shared_field="num_shared_experts"),
    "aria": _OLMOE.but(
        fixes={"renormalize": True},
        adjust=_silu_when_routed,
        shared_field="moe_num_shared_experts",
        shared_bias_field="mlp_bias",
    ),
    "axk1": _DEEPSEEK.but(_grouped(2.5, 8, 4, norm_eps=1e-6), extras={"final_norm": "post_mlp_layernorm"}),
    "axk2": _DEEPSEEK.but({"scaling": 2.5}, nullable=_NULL_GROUPS),
    "bailing_hybrid": _DEEPSEEK.but(
        _grouped(2.5, 8, 4, swiglu_limit=None),
        {"clamp": "after"},
        nullable=("swiglu_limit",),
        rewrite=_limits_by_layer,
        adjust=_own_shared_limit,
        why_dense=_first(2),
    ),
    "beam": _DEEPSEEK_V3.but(shared_field=""),
    "cohere2_moe": _OLMOE.but(
        {"renormalize": True, "score": "softmax"},
        {"rank_by": "logits"},
        scores=("softmax", "sigmoid"),
        rewrite=_zero_unless_stated("num_shared_experts"),
        adjust=_cohere,
        why_dense=_first(0),
        shared_field="num_shared_experts",
    ),
    "dbrx": _SOFTMAX.but(rewrite=_dbrx, adjust=_dbrx_norm, width_field="ffn_hidden_size", block="ffn"),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_ref": _DEEPSEEK_V4,  # SGLang's name in its conversions of V4
    "deepseek_v2": _DEEPSEEK_V2.but(why_dense=_first(0)),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": _DEEPSEEK_V4,
    "diffusion_gemma": _GEMMA,
    "dots1": _DEEPSEEK.but({"renormalize": False}, why_dense=_first(0)),
    "dots3_note": _DEEPSEEK.but(rewrite=_dots3, shared_field="shared_experts_intermediate_size"),
    "ergo": _SIGMOID.but(
        {"scaling": 8**0.5, "norm_eps": 1e-12},
        {"act_fn": "relu2"},
        adjust=_ergo,
        why_dense=_first(1),
        shared_field="shared_intermediate_size",
        extras={
            "expert_norm": "expert_output_norm experts.post_expert_norm",
            "shared.output_norm": "shared_expert_output_norm shared_experts.norm",
        },
        transposed=True,
        block="feed_forward",
    ),
    "ernie4_5_moe": _ERNIE.but(why_dense=_dense_in_ernie),
    "ernie4_5_vl_moe": _ERNIE.but(rewrite=_ernie_vl, why_dense=_first(1), image_experts=True),
    "exaone_moe": _DEEPSEEK.but({"scaling": 2.5}),
    "flex_olmo": _OLMOE,
    "flint": _QWEN3.but(
        {"renormalize": True}, {"score": "sigmoid"}, shared_field=_SHARED_WIDTH, shared_name="shared_expert"
    ),
    "gemma4": _GEMMA.but(why_dense=_dense_in_gemma),
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK.but({"scaling": 1.8}),
    "glm4v_moe": _DEEPSEEK,
    "glm5_next": _DEEPSEEK.but({"scaling": 2.5, "swiglu_limit": 10.0}, adjust=_silu_when_routed, why_dense=_first(3)),
    "glm_moe_dsa": _DEEPSEEK.but({"scaling": 2.5}, why_dense=_first(3)),
    "gpt_oss": _GPT_OSS.but(alternating=True),
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_HYBRID,
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": _OLMOE.but(
        fixes={"renormalize": True}, rewrite=_hunyuan, shared_field="intermediate_size", shared_name="shared_mlp"
    ),
    "hy_v3": _SIGMOID.but(
        {"scaling": 2.826},
        why_dense=_first(1),
        shared_field="num_shared_experts",
        shared_bias_field="mlp_bias",
        shared_name="shared_mlp",
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4,
    "inkling": _SIGMOID.but(
        {"scaling": 8.0},
        rewrite=_inkling,
        why_dense=_first(0),
        sinks_field="n_shared_experts",
        extras={"expert_scale": "gate.global_scale"},
    ),
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2,
    "jamba": _OLMOE.but(fixes={"renormalize": False}, why_dense=_dense_in_jamba, block="feed_forward"),
    # Its one bias comes after the sum. The weights add up to 1, so every expert's down may have it.
    "jetmoe": _GRANITE.but(extras={"down_bias": "bias"}, block="mlp"),
    "kimi_k2": _DEEPSEEK_V3,
    # With the options of Kimi-K3, whose language model has this name.
    "kimi_linear": _DEEPSEEK.but(
        {"scaling": 2.446, "gate_softcap": None, "up_softcap": None, "norm_eps": 1e-5},
        act_fns=("swiglu", "geglu", "geglu-tanh", "situ"),
        nullable=("gate_softcap", "up_softcap"),
        adjust=_kimi,
        extras={
            "latent_down": "routed_expert_down_proj",
            "output_norm": "routed_expert_norm",
            "latent_up": "routed_expert_up_proj",
        },
        block="block_sparse_moe",
        w_names=True,
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI.but(why_dense=_dense_by_list),
    "laguna": _SIGMOID.but(
        {"scaling": 1.0, "logit_softcap": None},
        why_dense=_first(1),
        shared_field=_SHARED_WIDTH,
        shared_name="shared_expert",
    ),
    "lara_mini": _SOFTMAX.but({"renormalize": True}, shared_field=_SHARED_WIDTH, shared_name="shared_expert"),
    "lfm2_moe": _SIGMOID.but(
        {"renormalize": True, "scaling": 1.0},
        {"act_fn": "swiglu", "renormalize_eps": 1e-6},
        why_dense=_first(2),
        block="feed_forward",
        w_names=True,
    ),
    "llama4": _OLMOE.but(
        fixes={"score": "sigmoid", "rank_by": "logits", "renormalize": False, "weight_on_input": True},
        why_dense=_dense_in_llama4,
        shared_field="intermediate_size",
        block="feed_forward",
        shared_name="shared_expert",
    ),
    "longcat_flash": _SOFTMAX.but(
        {"scaling": 6.0, "zero_experts": 256},
        {"renormalize": False},
        rewrite=_longcat,
        width_field="expert_ffn_hidden_size",
        selection_bias=True,
    ),
    "mellum": _SOFTMAX.but({"renormalize": True}, why_dense=_first(0)),
    "mimo_v2_flash": _DEEPSEEK.but(nullable=("scaling",), shared_field=""),
    "minicpm5_moe": _DEEPSEEK.but({"scaling": 3.66}),
    "minimax": _MIXTRAL,
    "minimax_m2": _MINIMAX_M2,
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl": _MINIMAX_M3,
    "mistral4": _MISTRAL.but(why_dense=_first(0)),
    "mistral_large4": _MISTRAL.but(
        fixes={"renormalize": True}, beside=("gate", "shared_experts"), block="", w_names=True
    ),
    "mixtral": _MIXTRAL,
    "muse_spark": _SIGMOID.but(
        {"scaling": 1.0, "logit_scale": 32**-0.5, "norm_eps": 1e-5, "expert_norm_eps": 1e-8},
        {"renormalize_eps": 1e-15, "expert_norm_gain": "before"},
        why_dense=_first(0),
        extras={
            "latent_down": "pre_expert_proj",
            "input_norm": "pre_expert_norm",
            "expert_norm": "experts.post_expert_norm",
            "latent_up": "post_expert_proj",
        },
        norm_offset=1.0,
    ),
    "nemotron_h": _DEEPSEEK.but(
        fixes={"act_fn": "relu2"},
        rewrite=_without_hidden_act,
        why_dense=_dense_in_nemotron,
        shared_field="moe_shared_expert_intermediate_size",
        shared_bias_field="mlp_bias",
        extras={"latent_down": "fc1_latent_proj", "latent_up": "fc2_latent_proj"},
        block="mixer",
    ),
    "olmoe": _OLMOE,
    "openai_privacy_filter": _GPT_OSS,
    "phimoe": _MIXTRAL.but({"jitter": 0.01}, {"score": "sparsemixer", "renormalize": False}, adjust=_phimoe),
    "qwen2_moe": _QWEN3_5.but({"renormalize": False}, why_dense=_dense_by_list),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN3_5.but({"renormalize": True}, why_dense=_dense_by_list),
    "qwen3_omni_moe": _QWEN3.but({"renormalize": True}),
    "qwen3_vl_moe": _QWEN3.but(fixes={"renormalize": True}),
    "qwen4_exp": _QWEN3_5.but({"renormalize": True}),
    "qwen4_moe": _QWEN3_5.but({"renormalize": True}),
    "solar_open": _DEEPSEEK.but(why_dense=_first(0)),
    "step3p5": _STEP,
    "step3p7": _STEP,
    "unlimited_ocr": _DEEPSEEK_V2,
}

# Each reason follows "whose".
REFUSED = {
    "doge": "experts are single neurons that product keys choose",
    "nllb-moe": "experts drop the tokens past a capacity, so a token's output depends on its batch",
    "switch_transformers": "experts drop the tokens past a capacity, so a token's output depends on its batch",
    "zaya": "router is an MLP that also reads the router of the layer before",
}

# save_moe's format 2, whose notes have the whole spec, and whose extras go by their own names.
SAVED = Family(
    extras={
        f"{part}{name}": f"{part}extras.{name}"
        for part in ("", "shared.")
        for name in ("expert_scale", *NORMS_AND_PROJECTIONS)
    }
)
