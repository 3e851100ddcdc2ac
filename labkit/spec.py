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
SUM_FLOOR = 1e-20  # added to the chosen scores' sum before dividing by it, as DeepSeek's routers do
_FLOAT32 = torch.finfo(torch.float32)

# The values of each field that is a word.
CHOICES = {
    "score": ("softmax", "sigmoid", "sqrtsoftplus"),
    "act_fn": ("swiglu", "gpt-oss"),
    "clamp": ("before", "after"),
    "activations": ("auto", "none", "fp8", "fp8-ue8m0", "nvfp4", "mxfp4", "mxfp8", "int8"),
}


@dataclass(frozen=True)
class MoESpec:
    """A layer's arithmetic, apart from its weights. Each field is also an argument of `MoELayer` and its `replace`.

    Routing. scores = score(logits). Softmax ranks the logits themselves; the others rank the scores, within the
    `kept_groups` best of `groups` equal runs of experts, where a group is worth the sum of its two best. The `top_k`
    chosen scores, divided by their sum if `renormalize`, and times `scaling`, weight the experts' outputs.

    Activation. With c the `swiglu_limit`, and up always clamped to [-c, c]:

        swiglu, clamp before    silu(min(gate, c)) * up
        swiglu, clamp after     min(silu(gate), c) * up
        gpt-oss                 g * sigmoid(1.702 g) * (up + 1), where g = min(gate, c)

    Activation quantization. `activations` names the format of both GEMMs' inputs, as in `fused_experts`.
    """

    top_k: int = 1
    renormalize: bool = False
    score: str = "softmax"
    scaling: float = 1.0
    groups: int = 1
    kept_groups: int = 1

    act_fn: str = "swiglu"
    swiglu_limit: float | None = None
    clamp: str = "before"

    activations: str = "auto"
    input_scales: Sequence[Scale] | None = None  # static ones: for gate and up, and for down

    def __post_init__(self) -> None:
        """Values as people type them, such as " FP8" or a NumPy integer, become plain ones."""
        plain: dict[str, Any] = {name: choose(name, getattr(self, name), known) for name, known in CHOICES.items()}
        plain["top_k"] = as_python(self.top_k)
        plain["renormalize"] = read_flag("renormalize", self.renormalize)
        plain["scaling"] = _read_factor("scaling", self.scaling)
        for name in ("groups", "kept_groups"):
            plain[name] = _read_count(name, getattr(self, name))
        if self.swiglu_limit is not None:
            plain["swiglu_limit"] = _read_limit("swiglu_limit", self.swiglu_limit)
        if self.input_scales is not None:
            pair = read_pair("input_scales", self.input_scales, "(for gate and up, for down)")
            plain["input_scales"] = tuple(read_scale(f"input_scales[{i}]", each) for i, each in enumerate(pair))
        vars(self).update(plain)

    @property
    def limit(self) -> float:
        """`swiglu_limit`, and infinity for none."""
        return math.inf if self.swiglu_limit is None else self.swiglu_limit

    def check_routing(self, experts: int) -> None:
        if not is_integer(self.top_k) or not 1 <= self.top_k <= experts:
            raise LabkitError(f"top_k is {self.top_k!r}: expected an integer from 1 to the {experts} experts")
        if self.groups == 1:
            return
        if self.score == "softmax":
            raise LabkitError("softmax routing takes neither a selection bias nor groups of experts")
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


def _read_limit(name: str, value: object) -> float:
    limit = as_python(value)
    if not is_number(limit) or not limit > 0:
        raise LabkitError(f"{name} is {value!r}: expected a positive number or None")
    return float(limit) if limit <= _FLOAT32.max else math.inf


def _read_factor(name: str, value: object) -> float:
    factor = as_python(value)
    if not is_number(factor) or not abs(factor) <= _FLOAT32.max:
        raise LabkitError(f"{name} is {value!r}: expected a finite number")
    return float(factor)


def _read_count(name: str, value: object) -> int:
    count = as_python(value)
    if not is_integer(count) or count < 1:
        raise LabkitError(f"{name} is {value!r}: expected a positive integer")
    return int(count)
