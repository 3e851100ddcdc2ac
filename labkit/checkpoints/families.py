"""Model families: how each routes and activates, and what it calls things. A new family is one row of FAMILIES."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..specs.experts import GPT_OSS_SHARPNESS
from .config import Config

EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")
PROJ_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
W_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


@dataclass(frozen=True)
class Habits:
    """All that a layer computes with, other than tensors."""

    top_k: int
    renormalize: bool = False
    score: str = "softmax"
    scaling: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    swiglu_limit: float = 0.0  # 0 for none, as in DeepSeek's configs
    clamp: str = "before"
    gpt_oss_activation: bool = False

    def changed(self, changes: Config) -> "Habits":
        """With what save_moe noted because the family's own fields could not say it."""
        return Habits(
            changes.integer("top_k", self.top_k),
            changes.flag("renormalize", self.renormalize),
            changes.word("score", self.score),
            changes.number("scaling", self.scaling),
            changes.integer("groups", self.groups),
            changes.integer("kept_groups", self.kept_groups),
            changes.number("swiglu_limit", self.swiglu_limit),
            changes.word("clamp", self.clamp),
            changes.flag("gpt_oss_activation", self.gpt_oss_activation),
        )


def _always_renormalized(config: Config) -> Habits:
    if config.word("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("hidden_act", "silu, as labkit's experts are SwiGLU")
    return Habits(config.integer("num_experts_per_tok"), renormalize=True)


def _qwen(config: Config, renormalize: bool = False) -> Habits:
    return replace(_always_renormalized(config), renormalize=config.flag("norm_topk_prob", renormalize))


def _deepseek_v3(config: Config, scaling: float, groups: int, kept_groups: int) -> Habits:
    groups = config.integer("n_group", 1 if "n_group" in config.values else groups)
    kept_groups = config.integer("topk_group", min(groups, kept_groups))
    if groups == kept_groups:
        groups = kept_groups = 1
    return replace(
        _qwen(config, renormalize=True),
        score=config.word("scoring_func", "sigmoid"),
        scaling=config.number("routed_scaling_factor", scaling),
        groups=groups,
        kept_groups=kept_groups,
    )


def _deepseek_v4(config: Config) -> Habits:
    return replace(
        _always_renormalized(config),
        score=config.word("scoring_func", "sqrtsoftplus"),
        scaling=config.number("routed_scaling_factor", 1.5),
        swiglu_limit=_limit(config, 10.0),
    )


def _gpt_oss(config: Config) -> Habits:
    if config.number("swiglu_alpha", GPT_OSS_SHARPNESS) != GPT_OSS_SHARPNESS:
        raise config.refusal("swiglu_alpha", str(GPT_OSS_SHARPNESS))
    top_k = config.integer(config.spelling("num_experts_per_tok", "experts_per_token"))
    return Habits(top_k, renormalize=True, swiglu_limit=_limit(config, 7.0), gpt_oss_activation=True)


def _limit(config: Config, default: float) -> float:
    return float(config.number("swiglu_limit", 0.0 if "swiglu_limit" in config.values else default))


@dataclass(frozen=True)
class Family:
    habits: Callable[[Config], Habits]
    width_field: str = "moe_intermediate_size"  # where these exist, intermediate_size is the dense layers'
    shared_field: str = ""  # is 0 in a model without a shared expert
    gated_shared_expert: bool = False
    selection_bias: bool = False
    alternating: bool = False  # in a fused tensor gate has the even rows, and not the first half
    # The rest is how save_moe spells things. The loader takes any spelling in any family.
    experts_field: str = "num_experts"
    block: str = "mlp"
    router: str = "gate"
    w_names: bool = False

    @property
    def shared_name(self) -> str:
        return "shared_expert" if self.gated_shared_expert else "shared_experts"

    def shared_habits(self, routed: Habits, has_gate: bool) -> Habits:
        gated = has_gate or self.gated_shared_expert
        return Habits(1, score="sigmoid" if gated else "softmax", swiglu_limit=routed.swiglu_limit)


_qwen_with_shared = partial(Family, shared_field="shared_expert_intermediate_size", gated_shared_expert=True)
_deepseek = partial(Family, shared_field="n_shared_experts", selection_bias=True, experts_field="n_routed_experts")
_local_experts = partial(Family, width_field="intermediate_size", experts_field="num_local_experts")

FAMILIES = {
    "qwen3_moe": Family(_qwen),
    "qwen3_vl_moe": Family(_always_renormalized),
    "qwen2_moe": _qwen_with_shared(_qwen),
    "qwen3_next": _qwen_with_shared(partial(_qwen, renormalize=True)),
    "qwen3_5_moe": _qwen_with_shared(_always_renormalized),
    "olmoe": Family(_qwen, width_field="intermediate_size"),
    "mixtral": _local_experts(_always_renormalized, block="block_sparse_moe", w_names=True),
    "granitemoe": _local_experts(_always_renormalized, block="block_sparse_moe", router="router.layer"),
    "gpt_oss": _local_experts(_gpt_oss, router="router", alternating=True),
    "deepseek_v3": _deepseek(partial(_deepseek_v3, scaling=2.5, groups=8, kept_groups=4)),
    "glm4_moe": _deepseek(partial(_deepseek_v3, scaling=1.0, groups=1, kept_groups=1)),
    "deepseek_v4": _deepseek(_deepseek_v4),
}


def find_family(config: Config) -> Family:
    name = config.word("model_type").removesuffix("_text")
    if name not in FAMILIES:
        raise config.refusal("model_type", f"a Mixture-of-Experts family that labkit knows: {', '.join(FAMILIES)}")
    return FAMILIES[name]


def is_hash_layer(config: Config, layer: int) -> bool | None:
    """None if the config does not say."""
    kinds = config.strings("mlp_layer_types")
    if layer < len(kinds):
        return kinds[layer] == "hash_moe"
    return layer < config.integer("num_hash_layers", least=0) if config.has("num_hash_layers") else None
