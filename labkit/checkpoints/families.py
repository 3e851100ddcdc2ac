"""Model families: how each routes and activates, and what it calls things. A new family is one row of FAMILIES."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..spec import GPT_OSS_ALPHA, MoESpec
from .config import ADDITIONS, Config

EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")
PROJ_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
W_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}

_GPT_OSS_TOP_K = 4
_MULTIMODAL = ("qwen3_vl_moe", "qwen3_5_moe")
_OF_THE_FILES = ("quantization_config", "expert_dtype", "transformers_weights", ADDITIONS)


def with_additions(spec: MoESpec, noted: Config) -> MoESpec:
    """With what save_moe noted because the family's own fields could not say it."""
    return MoESpec(
        top_k=noted.integer("top_k", spec.top_k),
        renormalize=noted.flag("renormalize", spec.renormalize),
        score=noted.word("score", spec.score),
        scaling=noted.number("scaling", spec.scaling),
        groups=noted.integer("groups", spec.groups),
        kept_groups=noted.integer("kept_groups", spec.kept_groups),
        act_fn="gpt-oss" if noted.flag("gpt_oss_activation", spec.act_fn == "gpt-oss") else "swiglu",
        swiglu_limit=noted.number("swiglu_limit", spec.swiglu_limit or 0.0) or None,
        clamp=noted.word("clamp", spec.clamp),
    )


def as_additions(spec: MoESpec) -> dict[str, Any]:
    """The inverse of `with_additions`."""
    kept = ("top_k", "renormalize", "score", "scaling", "groups", "kept_groups", "clamp")
    limit = 0.0 if spec.limit == math.inf else spec.limit
    return {name: getattr(spec, name) for name in kept} | {
        "swiglu_limit": limit,
        "gpt_oss_activation": spec.act_fn == "gpt-oss",
    }


def _always_renormalized(config: Config) -> MoESpec:
    config.not_null("hidden_act")
    if config.word("hidden_act", "silu") not in ("silu", "swish"):
        raise config.unknown("hidden_act", "silu, as labkit's experts are SwiGLU")
    return MoESpec(config.integer("num_experts_per_tok"), renormalize=True)


def _qwen(config: Config, renormalize: bool = False) -> MoESpec:
    """The models ask `if config.norm_topk_prob`, so null is false whatever the default is."""
    renormalize = config.flag("norm_topk_prob", renormalize and not config.is_null("norm_topk_prob"))
    return replace(_always_renormalized(config), renormalize=renormalize)


def _deepseek_v3(config: Config, scaling: float, groups: int, kept_groups: int) -> MoESpec:
    config.not_null("n_group", "topk_group", "routed_scaling_factor")
    groups = config.integer("n_group", groups)
    kept_groups = config.integer("topk_group", min(groups, kept_groups))
    if groups == kept_groups:
        groups = kept_groups = 1
    return replace(
        _qwen(config, renormalize=True),
        score=_deepseek_score(config, "sigmoid"),
        scaling=config.number("routed_scaling_factor", scaling),
        groups=groups,
        kept_groups=kept_groups,
    )


def _deepseek_v4(config: Config) -> MoESpec:
    config.not_null("scoring_func", "routed_scaling_factor")
    return replace(
        _always_renormalized(config),
        score=_deepseek_score(config, "sqrtsoftplus", "sigmoid"),
        scaling=config.number("routed_scaling_factor", 1.5),
        swiglu_limit=_limit(config, 10.0),
    )


def _deepseek_score(config: Config, *agreed: str) -> str:
    """On any other score or method, transformers and the serving engines route differently from each other."""
    if config.word("topk_method", "noaux_tc") != "noaux_tc":
        raise config.unknown("topk_method", "noaux_tc")
    score = config.word("scoring_func", agreed[0])
    if score not in agreed and not config.has(ADDITIONS):
        raise config.unknown("scoring_func", " or ".join(agreed))
    return score


def _gpt_oss(config: Config) -> MoESpec:
    config.not_null("swiglu_alpha")
    if config.number("swiglu_alpha", GPT_OSS_ALPHA) != GPT_OSS_ALPHA:
        raise config.unknown("swiglu_alpha", str(GPT_OSS_ALPHA))
    # transformers does not read experts_per_token, so alone that counts only where it is transformers' default.
    alone = not config.has("num_experts_per_tok") and config.values.get("experts_per_token") == _GPT_OSS_TOP_K
    top_k = _GPT_OSS_TOP_K if alone else config.integer("num_experts_per_tok")
    return MoESpec(top_k, renormalize=True, swiglu_limit=_limit(config, 7.0), act_fn="gpt-oss")


def _limit(config: Config, default: float) -> float:
    config.not_null("swiglu_limit")
    limit = float(config.number("swiglu_limit", default))
    if not limit:
        raise config.refusal("swiglu_limit", "a positive number: transformers clamps to 0, and others take it for none")
    return limit


def _never_dense(config: Config, layer: int) -> str:
    return ""


def _dense_at_first(config: Config, layer: int, default: int) -> str:
    config.not_null("first_k_dense_replace")
    if config.has("first_k_dense_replace") or config.has(ADDITIONS):
        first = config.integer("first_k_dense_replace", 0, least=0)
        return f"first_k_dense_replace {first}" if layer < first else ""
    return f"no first_k_dense_replace, which engines then take for {default}" if layer < default else ""


def _dense_by_list(config: Config, layer: int) -> str:
    config.not_null("decoder_sparse_step")
    if layer in config.integers("mlp_only_layers", ()):
        return f"{layer} in mlp_only_layers"
    step = config.integer("decoder_sparse_step", 1)
    return f"decoder_sparse_step {step}" if (layer + 1) % step else ""


@dataclass(frozen=True)
class Family:
    spec: Callable[[Config], MoESpec]
    why_dense: Callable[[Config, int], str] = _never_dense  # the field that makes a layer dense, with its value
    width_field: str = "moe_intermediate_size"  # where these exist, intermediate_size is the dense layers'
    shared_field: str = ""  # is 0 in a model without a shared expert
    gated_shared_expert: bool = False
    selection_bias: bool = False
    biases: bool = False  # on the router's logits and in every expert
    shared_bias_field: str = ""  # is true in a model whose shared expert has biases
    alternating: bool = False  # in a fused tensor gate has the even rows, and not the first half
    # The rest is how save_moe spells things. The loader takes any spelling in any family.
    experts_field: str = "num_experts"
    block: str = "mlp"
    router: str = "gate"
    w_names: bool = False

    @property
    def shared_name(self) -> str:
        return "shared_expert" if self.gated_shared_expert else "shared_experts"

    def shared_spec(self, routed: MoESpec, has_gate: bool) -> MoESpec:
        gated = has_gate or self.gated_shared_expert
        return MoESpec(1, score="sigmoid" if gated else "softmax", swiglu_limit=routed.swiglu_limit)


_qwen_with_shared = partial(Family, shared_field="shared_expert_intermediate_size", gated_shared_expert=True)
_deepseek = partial(Family, shared_field="n_shared_experts", selection_bias=True, experts_field="n_routed_experts")
_local_experts = partial(Family, width_field="intermediate_size", experts_field="num_local_experts")

FAMILIES = {
    "qwen3_moe": Family(_qwen, _dense_by_list),
    "qwen3_vl_moe": Family(_always_renormalized, _dense_by_list),
    "qwen2_moe": _qwen_with_shared(_qwen, _dense_by_list),
    "qwen3_next": _qwen_with_shared(partial(_qwen, renormalize=True), _dense_by_list),
    "qwen3_5_moe": _qwen_with_shared(_always_renormalized),
    "olmoe": Family(_qwen, width_field="intermediate_size"),
    "mixtral": _local_experts(_always_renormalized, block="block_sparse_moe", w_names=True),
    "granitemoe": _local_experts(_always_renormalized, block="block_sparse_moe", router="router.layer"),
    "gpt_oss": _local_experts(_gpt_oss, biases=True, router="router", alternating=True),
    "deepseek_v3": _deepseek(
        partial(_deepseek_v3, scaling=2.5, groups=8, kept_groups=4), partial(_dense_at_first, default=3)
    ),
    "glm4_moe": _deepseek(
        partial(_deepseek_v3, scaling=1.0, groups=1, kept_groups=1), partial(_dense_at_first, default=1)
    ),
    "deepseek_v4": _deepseek(_deepseek_v4, shared_bias_field="mlp_bias"),
}


def language_model_config(outer: Config) -> Config:
    """A multimodal model keeps its language model's settings apart, and that reads none of the others."""
    inner = outer.section("text_config")
    model_type = outer.word("model_type", "")
    if not inner.values:
        return outer
    if model_type in FAMILIES and model_type not in _MULTIMODAL:
        return Config(outer.where, {**inner.values, **outer.values})
    of_the_files = {name: outer.values[name] for name in _OF_THE_FILES if outer.has(name)}
    return Config(outer.where, {**inner.values, "model_type": inner.word("model_type", model_type), **of_the_files})


def find_family(config: Config) -> Family:
    name = config.word("model_type").removesuffix("_text")
    if name not in FAMILIES:
        raise config.unknown("model_type", f"a Mixture-of-Experts family that labkit knows: {', '.join(FAMILIES)}")
    return FAMILIES[name]


def is_hash_layer(config: Config, layer: int) -> bool | None:
    """None if the config does not say."""
    kinds = config.strings("mlp_layer_types")
    if layer < len(kinds):
        return kinds[layer] == "hash_moe"
    return layer < config.integer("num_hash_layers", least=0) if config.has("num_hash_layers") else None
