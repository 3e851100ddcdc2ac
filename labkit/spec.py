"""MoESpec: what a layer computes. The reference, the PyTorch fallback and the kernels all read this one record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import LabkitError
from .formats.checks import as_python, choose, is_integer, is_number, read_flag, read_pair

Scale = float | Tensor

GPT_OSS_ALPHA = 1.702
ROLES = ("gate", "up", "down")
ACTIVATION_FIELDS = ("act_fn", "swiglu_limit", "clamp", "swiglu_alpha", "gate_softcap", "up_softcap")
# Among a layer's `extras`, in the order in which they act.
NORMS_AND_PROJECTIONS = (
    "router_norm",
    "latent_down",
    "input_norm",
    "expert_norm",
    "output_norm",
    "latent_up",
    "final_norm",
)
_FLOAT32 = torch.finfo(torch.float32)

# The values of each field that is a word.
CHOICES = {
    "score": ("softmax", "sigmoid", "sqrtsoftplus", "sparsemixer"),
    "rank_by": ("scores", "logits"),
    "group_score": ("top2", "max"),
    "act_fn": ("swiglu", "gpt-oss", "geglu", "geglu-tanh", "situ", "relu2"),
    "expert_norm_gain": ("after", "before"),
    "clamp": ("before", "after"),
    "activations": ("auto", "none", "fp8", "fp8-ue8m0", "nvfp4", "mxfp4", "mxfp8", "int8"),
}


@dataclass(frozen=True)
class MoESpec:
    """A layer's arithmetic, apart from its weights. Each field is also an argument of `MoELayer` and its `replace`.

    Routing. The logits are multiplied by `logit_scale` and soft-capped, where softcap(v, c) = c tanh(v / c). Then
    scores = score(logits). The `top_k` experts are the best by `rank_by`, within the `kept_groups` best of `groups`
    equal runs of experts; a group is worth its best, or the sum of its two best. Their scores, divided by their p-norm
    if `renormalize`, and times `scaling`, weight the experts' outputs, or their inputs if `weight_on_input`.
    The router's last `zero_experts` rows stand for experts that return their input.

    "sparsemixer" scores each choice in turn, by a softmax over the logits that are left and lie within a relative
    2 * `jitter` of it.

    Activation. f(gate) * u(up). A `swiglu_limit` c clamps up to [-c, c], and caps gate at c. `clamp` says whether that
    comes before or after f.

        act_fn        f(g)                                   u(up)
        swiglu        g sigmoid(g)                           up
        gpt-oss       g sigmoid(swiglu_alpha g)              up + 1                   always capped before
        geglu         gelu(g)                                up                       geglu-tanh: its tanh form
        situ          softcap(g, gate_softcap) sigmoid(g)    softcap(up, up_softcap)
        relu2         relu(up)^2                                                      there is no gate

    Norms. The RMS norms among a layer's `extras` use `norm_eps`. That of each expert's output has its own, and its gain
    may come before the norm.

    Activation quantization. `activations` names the format of both GEMMs' inputs, as in `fused_experts`.
    """

    top_k: int = 1
    renormalize: bool = False
    score: str = "softmax"
    scaling: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_score: str = "top2"
    rank_by: str = "scores"
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    renormalize_p: float = 1.0
    renormalize_eps: float = 1e-20  # added to the norm, as DeepSeek's routers do
    jitter: float = 0.01
    zero_experts: int = 0
    weight_on_input: bool = False

    act_fn: str = "swiglu"
    swiglu_limit: float | None = None
    clamp: str = "before"
    swiglu_alpha: float = GPT_OSS_ALPHA
    gate_softcap: float | None = None
    up_softcap: float | None = None

    norm_eps: float = 1e-6
    expert_norm_eps: float = 1e-6
    expert_norm_gain: str = "after"

    activations: str = "auto"
    input_scales: Sequence[Scale] | None = None  # static ones: for gate and up, and for down

    def __post_init__(self) -> None:
        """Values as people type them, such as " FP8" or a NumPy integer, become plain ones."""
        plain: dict[str, Any] = {name: choose(name, getattr(self, name), known) for name, known in CHOICES.items()}
        plain["top_k"] = as_python(self.top_k)
        for read, names in _READERS.items():
            plain |= {name: read(name, getattr(self, name)) for name in names}
        if self.input_scales is not None:
            pair = read_pair("input_scales", self.input_scales, "(for gate and up, for down)")
            plain["input_scales"] = tuple(read_scale(f"input_scales[{i}]", each) for i, each in enumerate(pair))
        vars(self).update(plain)

    @property
    def limit(self) -> float:
        """`swiglu_limit`, and infinity for none."""
        return math.inf if self.swiglu_limit is None else self.swiglu_limit

    @property
    def gated(self) -> bool:
        return self.act_fn != "relu2"

    @property
    def roles(self) -> tuple[str, ...]:
        """The matrices of an expert."""
        return ROLES if self.gated else ROLES[1:]

    def check_routing(self, experts: int) -> None:
        """`experts` counts the router's rows."""
        if not is_integer(self.top_k) or not 1 <= self.top_k <= experts:
            raise LabkitError(f"top_k is {self.top_k!r}: expected an integer from 1 to the {experts} experts")
        if self.zero_experts >= experts:
            raise LabkitError(f"zero_experts is {self.zero_experts}: expected fewer than the router's {experts} rows")
        if self.groups == 1:
            return
        if self.score == "sparsemixer":
            raise LabkitError("sparsemixer routing takes no groups of experts")
        if experts % self.groups or experts < 2 * self.groups:
            raise LabkitError(f"{experts} experts cannot be cut into {self.groups} equal groups of two or more")
        if self.kept_groups > self.groups or self.kept_groups * (experts // self.groups) < self.top_k:
            raise LabkitError(f"cannot choose {self.top_k} experts from {self.kept_groups} of {self.groups} groups")

    def unimplemented(self, field: str, where: str) -> LabkitError:
        """What an implementation raises for a value that it lacks, so that none falls through to another's."""
        return LabkitError(f"{field}={getattr(self, field)!r} is not implemented in {where}")


def read_scale(name: str, scale: object) -> Scale:
    """A positive number. One that is on a GPU is taken on trust, because looking at it would wait for the device."""
    if isinstance(scale, Tensor) and scale.numel() == 1 and scale.device.type != "cpu":
        return scale.detach()
    number = as_python(scale)
    if not is_number(number) or not _FLOAT32.smallest_normal <= number <= _FLOAT32.max:
        raise LabkitError(f"{name} is {scale!r}: expected one positive, finite number within float32's range")
    return float(number)


def _read_limit(name: str, value: object) -> float | None:
    limit = as_python(value)
    if limit is None:
        return None
    if not is_number(limit) or not limit > 0:
        raise LabkitError(f"{name} is {value!r}: expected a positive number or None")
    return float(limit) if limit <= _FLOAT32.max else math.inf


def _read_softcap(name: str, value: object) -> float | None:
    cap = _read_limit(name, value)
    return None if cap == math.inf else cap


def _read_positive(name: str, value: object) -> float:
    if not (number := _read_factor(name, value)) > 0:
        raise LabkitError(f"{name} is {value!r}: expected a positive number")
    return number


def _read_tolerance(name: str, value: object) -> float:
    if (number := _read_factor(name, value)) < 0:
        raise LabkitError(f"{name} is {value!r}: expected a number that is not negative")
    return number


def _read_factor(name: str, value: object) -> float:
    factor = as_python(value)
    if not is_number(factor) or not abs(factor) <= _FLOAT32.max:
        raise LabkitError(f"{name} is {value!r}: expected a finite number")
    return float(factor)


def _read_count(name: str, value: object) -> int:
    count, least = as_python(value), int(name != "zero_experts")
    if not is_integer(count) or count < least:
        raise LabkitError(f"{name} is {value!r}: expected {'a positive integer' if least else 'a count'}")
    return int(count)


_READERS = {
    read_flag: ("renormalize", "weight_on_input"),
    _read_count: ("groups", "kept_groups", "zero_experts"),
    _read_factor: ("scaling",),
    _read_positive: ("logit_scale", "renormalize_p", "swiglu_alpha", "norm_eps", "expert_norm_eps"),
    _read_tolerance: ("renormalize_eps", "jitter"),
    _read_limit: ("swiglu_limit",),
    _read_softcap: ("logit_softcap", "gate_softcap", "up_softcap"),
}
