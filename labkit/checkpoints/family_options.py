"""`Family`: how one kind of model's config is read into a spec and sizes. The rows themselves are in families.py.

A config may name an option that its family does not implement. transformers ignores it and an engine may not, so it is
refused unless it says what the family does anyway.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import LabkitError
from ..spec import ACTIVATION_FIELDS, MoESpec
from .config import ADDITIONS, Config

PROJ_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
W_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}

# What the families call one thing.
EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K_FIELDS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
_SHARED_COUNT_FIELDS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SHARED_WIDTH_FIELDS = ("shared_expert_intermediate_size", "shared_intermediate_size")
_LATENT_FIELDS = ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
_SELECTION_BIAS_FLAGS = ("use_expert_bias", "use_routing_bias", "use_moe_router_bias", "moe_router_enable_expert_bias")

# Each field of MoESpec, with its names in configs.
_OPTIONS = {
    "renormalize": "norm_topk_prob moe_renormalize route_norm norm_expert_weight norm_after_topk",
    "score": "scoring_func score_func score_function expert_selection_fn "
    "moe_router_activation moe_router_activation_func router_score_function gate_activation",
    "scaling": "routed_scaling_factor route_scale router_scaling_factor "
    "moe_routed_scaling_factor moe_router_scaling_factor",
    "groups": "n_group num_expert_group",
    "kept_groups": "topk_group",
    "logit_softcap": "moe_router_logit_softcapping",
    "zero_experts": "zero_expert_num",
    "weight_on_input": "moe_apply_router_weight_on_input",
    "act_fn": "hidden_act hidden_activation mlp_hidden_act activation_function",
    "swiglu_limit": "swiglu_limit",
    "swiglu_alpha": "swiglu_alpha",
    "gate_softcap": "mlp_gate_softcap activation_situ_beta",
    "up_softcap": "mlp_up_softcap activation_situ_linear_beta",
}
# These names serve other parts of a model too, so they count only in a family that reads them.
_SHARED_NAMES = {
    "logit_scale": "output_multiplier",
    "jitter": "router_jitter_noise",
    "norm_eps": "rms_norm_eps",
    "expert_norm_eps": "post_norm_eps",
}
_OFF_AT_ZERO = ("swiglu_limit", "logit_softcap", "gate_softcap", "up_softcap")
_ACT_FNS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_pytorch_tanh": "geglu-tanh",
    "gelu_new": "geglu-tanh",
    "situ": "situ",
    "relu2": "relu2",
}
# Options of which no family implements a second value. A list of limits is taken apart by the families that have one.
_ONLY = {
    "zero_expert_type": "identity",
    "moe_norm_min": 1e-12,
    "shared_expert_sink": True,
    "use_double_wide_mlp": False,
    "swiglu_limits": None,
}

Specs = tuple[MoESpec, MoESpec]  # of the routed experts, and of the shared one


@dataclass(frozen=True)
class Family:
    # Arithmetic. `reads` has the fields of MoESpec that the config sets, with their defaults, and `fixes` all others.
    reads: Mapping[str, Any] = field(default_factory=dict)
    fixes: Mapping[str, Any] = field(default_factory=dict)
    scores: tuple[str, ...] = ()  # on any other, transformers and the serving engines differ from each other
    act_fns: tuple[str, ...] = ("swiglu", "geglu", "geglu-tanh")
    nullable: tuple[str, ...] = ()  # of `reads`: null gives the default. No model runs with any other as null
    # Changes to a layer's config before it is read, and to its specs after.
    rewrite: Callable[[Config, int], Mapping[str, Any]] = lambda config, layer: {}
    adjust: Callable[[Config, MoESpec, MoESpec], Specs] = lambda config, routed, shared: (routed, shared)
    why_dense: Callable[[Config, int], str] = lambda config, layer: ""  # the field that makes a layer dense

    # Sizes and parts.
    experts_field: str = "num_experts"
    width_field: str = "moe_intermediate_size"  # where these exist, intermediate_size is the dense layers'
    shared_field: str = ""  # the shared expert's width, or a count of routed widths. 0 in a model without one
    gated_shared_expert: bool = False
    sinks_field: str = ""  # counts shared experts that the router weights too. They follow the routed ones
    selection_bias: bool = False
    biases: bool = False  # on the router's logits and in every expert
    shared_bias_field: str = ""  # is true in a model whose shared expert has biases
    extras: Mapping[str, str] = field(default_factory=dict)  # MoELayer's, each with the names that it is stored under
    norm_offset: float = 0.0  # added to the stored gains of norms

    # Layout on disk. The loader takes any spelling in any family: the last four are for what labkit names itself.
    beside: tuple[str, ...] = ()  # modules of the decoder layer that lie outside the block, but belong to it
    alternating: bool = False  # in a fused tensor gate has the even rows, and not the first half
    transposed: bool = False  # stacks of experts without a gate are [E, K, N], which their shapes may not show
    image_experts: bool = False  # a second router and second set of experts follow the text's
    block: str = "mlp"
    router: str = "gate"
    shared_name: str = "shared_experts"
    w_names: bool = False

    def but(self, reads: Mapping[str, Any] = {}, fixes: Mapping[str, Any] = {}, **changes: Any) -> "Family":
        kept = {name: default for name, default in self.reads.items() if name not in fixes}
        return replace(self, reads={**kept, **reads}, fixes={**self.fixes, **fixes}, **changes)

    def at(self, config: Config, layer: int) -> Config:
        """The config of one layer, with this family's names for its sizes. `rewrite` drops a field by giving None."""
        changes = self.rewrite(config, layer)
        values = {
            name: value
            for name, value in {**config.values, **changes}.items()
            if value is not None or name not in changes
        }
        settings = Config(config.where, values)
        for names in (EXPERT_COUNT_FIELDS, _SHARED_COUNT_FIELDS):
            for own in {self.experts_field, self.shared_field, self.sinks_field}.intersection(names):
                if settings.has(spelt := settings.spelling(own, *names)):
                    values[own] = values[spelt]
        return settings

    def spec(self, config: Config, layer: int = 0) -> MoESpec:
        return self.specs(config, layer)[0]

    def specs(self, config: Config, layer: int) -> Specs:
        config = self.at(config, layer)
        top_k = config.integer(config.agreed(*TOP_K_FIELDS)) + self.sinks(config)
        options = {**self.fixes, **self.reads, **self._read_options(config)}
        groups = options.get("groups", 1)
        if not config.has("topk_group"):
            options["kept_groups"] = min(groups, options.get("kept_groups", 1))
        if groups == options.get("kept_groups"):
            options |= {"groups": 1, "kept_groups": 1}
        routed = with_changes(MoESpec(top_k), options, config)
        if not config.has(ADDITIONS):  # save_moe writes any layer under its family's name
            self._refuse_unimplemented(config, routed)
        inherited = {name: getattr(routed, name) for name in (*ACTIVATION_FIELDS, "norm_eps")}
        return self.adjust(config, routed, replace(self.shared_spec(routed, False), **inherited))

    def shared_spec(self, routed: MoESpec, has_gate: bool) -> MoESpec:
        """What save_moe's notes on a shared expert start from."""
        gated = has_gate or self.gated_shared_expert
        return MoESpec(1, score="sigmoid" if gated else "softmax", swiglu_limit=routed.swiglu_limit)

    # These take a config from `at`.

    def sinks(self, config: Config) -> int:
        return config.integer(self.sinks_field) if self.sinks_field else 0

    def num_experts(self, config: Config) -> int:
        return config.integer(self.experts_field) + self.sinks(config)

    def latent_size(self, config: Config) -> int:
        """The experts' own H, or 0 if they work on the layer's."""
        return config.integer(config.spelling(*_LATENT_FIELDS), 0)

    def shared_width(self, config: Config, width: int) -> int:
        stated = config.integer(self.shared_field, 0, least=0) if self.shared_field else 0
        return stated * width if self.shared_field in _SHARED_COUNT_FIELDS else stated

    def require_shared_stated(self, config: Config) -> None:
        """Where there are no tensors to tell whether the model has a shared expert."""
        if self.shared_field and self.shared_field not in config.values:
            config.integer(self.shared_field)  # raises
        for name in () if self.shared_field or self.sinks_field else (*_SHARED_COUNT_FIELDS, *_SHARED_WIDTH_FIELDS):
            if config.values.get(name):
                raise config.unknown(name, f"0, as {config.word('model_type')} has no shared expert")

    def has_selection_bias(self, config: Config) -> bool:
        return config.flag(config.agreed(*_SELECTION_BIAS_FLAGS), self.selection_bias)

    def extras_in(self, config: Config) -> list[str]:
        """Those of `extras` that this model has."""
        if "latent_down" not in self.extras:
            return list(self.extras)
        normed = config.flag("latent_moe_use_norm", False)
        return [name for name in self.extras if self.latent_size(config) and (normed or name != "output_norm")]

    def _read_options(self, config: Config) -> dict[str, Any]:
        options: dict[str, Any] = {}
        saved_score = ("score",) if config.has(ADDITIONS) and self.selection_bias else ()
        for option in (*self.reads, *saved_score):
            names = (_OPTIONS | _SHARED_NAMES)[option].split()
            if option == "renormalize" and any(map(config.is_null, names)):
                options[option] = False  # the models ask `if config.norm_topk_prob`, whatever the default is
            elif option not in self.nullable:
                config.not_null(*names)
            if config.has(name := config.spelling(*names)):
                options[option] = _read_option(config, option, name)
                self._require_known(config, option, name, options[option])
        return options

    def _require_known(self, config: Config, option: str, name: str, value: Any) -> None:
        if option == "score" and value not in self.scores and not config.has(ADDITIONS):
            raise config.unknown(name, " or ".join(self.scores))
        if option == "act_fn" and value not in self.act_fns:
            raise config.unknown(name, " or ".join(word for word, act_fn in _ACT_FNS.items() if act_fn in self.act_fns))
        if option in ("swiglu_limit", "gate_softcap", "up_softcap") and value is None and option not in self.nullable:
            raise config.refusal(name, "a positive number: transformers clamps to 0, and others take it for none")

    def _refuse_unimplemented(self, config: Config, spec: MoESpec) -> None:
        def refuse(name: str, expected: object) -> LabkitError:
            return config.unknown(name, f"{expected}, as {config.word('model_type')} implements nothing else")

        groups = config.integer(config.agreed(*_OPTIONS["groups"].split()), 1, least=0)
        keeps_all_groups = groups <= config.integer("topk_group", 1, least=0)
        for option, names in _OPTIONS.items():
            if option == "kept_groups" or (option == "groups" and (keeps_all_groups or option in self.reads)):
                continue
            for name in filter(config.has, names.split()):
                if _read_option(config, option, name) != (own := getattr(spec, option)):
                    raise refuse(name, next((word for word in _ACT_FNS if _ACT_FNS[word] == own), own))
        for name, only in _ONLY.items():
            if config.has(name) and config.values[name] != only:
                raise refuse(name, only)
        if spec.groups > 1 and not config.flag("use_grouped_topk", True):
            raise refuse("use_grouped_topk", True)
        method = "noaux_tc" if self.selection_bias else "greedy"
        if config.word("topk_method", method) != method:
            raise refuse("topk_method", method)
        if self.has_selection_bias(config) and not self.selection_bias:
            raise refuse(config.spelling(*_SELECTION_BIAS_FLAGS), False)
        if self.latent_size(config) and "latent_down" not in self.extras:
            raise refuse(config.spelling(*_LATENT_FIELDS), None)


def _read_option(config: Config, option: str, name: str) -> Any:
    match option:
        case "renormalize" | "weight_on_input":
            return config.flag(name)
        case "score":
            return config.word(name)
        case "act_fn":
            return _ACT_FNS.get(config.word(name))
        case "groups" | "kept_groups" | "zero_experts":
            return config.integer(name, least=int(option != "zero_experts"))
    return config.number(name) or (None if option in _OFF_AT_ZERO else 0.0)


def with_changes(spec: MoESpec, changes: Mapping[str, Any], config: Config) -> MoESpec:
    with config.blamed():
        return replace(spec, **changes)


# What save_moe notes of a spec. Activation quantization is noted with each matrix.
NOTED_FIELDS = tuple(
    each.name for each in dataclasses.fields(MoESpec) if each.name not in ("activations", "input_scales")
)


def with_additions(spec: MoESpec, noted: Config) -> MoESpec:
    """With what save_moe noted because the family's own fields could not say it."""
    changes = {name: noted.values[name] for name in NOTED_FIELDS if noted.has(name)}
    if noted.has("swiglu_limit"):
        changes["swiglu_limit"] = noted.number("swiglu_limit") or None
    if noted.has("gpt_oss_activation"):  # format 1's word for act_fn
        changes["act_fn"] = "gpt-oss" if noted.flag("gpt_oss_activation") else "swiglu"
    return with_changes(spec, changes, noted)
