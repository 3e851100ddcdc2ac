"""How a router's logits become each token's experts and their weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import as_python, is_integer, read_flag, read_floats, require_all, require_shape, require_tensor

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
INTEGERS = (torch.int32, torch.int64)
SUM_FLOOR = 1e-20  # added to the chosen scores' sum before dividing by it, as DeepSeek's routers do

Routing = tuple[Tensor, Tensor]  # topk_weights, topk_ids


@dataclass(frozen=True, eq=False)
class RoutingRule:
    """scores = score(logits + logit_bias). Experts are chosen by rank, or from `table`, and weighted by their scores.

    Softmax ranks the logits themselves. The others rank score + selection_bias, within the kept groups.
    """

    top_k: int
    renormalize: bool = False  # divide the chosen scores by their sum
    score: str = "softmax"
    scaling: float = 1.0  # multiplies the weights last
    logit_bias: Tensor | None = None  # float32 [E]
    selection_bias: Tensor | None = None  # float32 [E]: steers the choice, never the weights
    groups: int = 1  # equal runs of experts, each valued by the sum of its two best
    kept_groups: int = 1
    table: Tensor | None = None  # int64 [vocabulary, k]: a hash layer's experts for each token id

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def choosing(self, top_k: object, renormalize: object, experts: int) -> Self:
        """The rule with a caller's two arguments, once it is known to work for so many experts."""
        rule = replace(self, top_k=as_python(top_k), renormalize=read_flag("renormalize", renormalize))
        rule.check(experts)
        return rule

    def check(self, experts: int) -> None:
        if not is_integer(self.top_k) or not 1 <= self.top_k <= experts:
            raise LabkitError(f"top_k is {self.top_k!r}: expected an integer from 1 to the {experts} experts")
        if self.score not in SCORES:
            raise LabkitError(f"unknown router score {self.score!r}: expected one of {', '.join(SCORES)}")
        if self.logit_bias is not None:
            require_shape("the router's bias", self.logit_bias, (experts,))
        if self.selection_bias is not None:
            require_shape("the router's selection bias", self.selection_bias, (experts,))
        if self.score == "softmax" and (self.selection_bias is not None or self.groups != 1):
            raise LabkitError("softmax routing takes neither a selection bias nor groups of experts")
        if self.groups != 1:
            self._check_groups(experts)
        if self.table is not None:
            name = "the router's hash table"
            require_shape(name, self.table, (*self.table.shape[:1], self.top_k))
            require_all(name, self.table, (self.table >= 0) & (self.table < experts), f"an expert below {experts}")

    def _check_groups(self, experts: int) -> None:
        if self.groups < 1 or experts % self.groups or experts < 2 * self.groups:
            raise LabkitError(f"{experts} experts cannot be cut into {self.groups} equal groups of two or more")
        if not 1 <= self.kept_groups <= self.groups or self.kept_groups * (experts // self.groups) < self.top_k:
            raise LabkitError(f"cannot choose {self.top_k} experts from {self.kept_groups} of {self.groups} groups")

    def read_input_ids(self, input_ids: object, x: Tensor, *, check_values: bool) -> Tensor | None:
        """The token ids as [T], if this rule routes by them. Those on the host are always checked."""
        ids = None if input_ids is None else require_tensor("input_ids", input_ids, INTEGERS)
        if self.table is None:
            return None
        if ids is None:
            raise LabkitError("this layer picks its experts by token id (a hash layer): pass input_ids")
        require_shape("input_ids", ids, x.shape[:-1], (x.shape[:-1].numel(),))
        on_host = ids.device.type == "cpu"
        if check_values or on_host:
            vocabulary = len(self.table)
            require_all("input_ids", ids, (ids >= 0) & (ids < vocabulary), f"a token id below {vocabulary}")
        return ids.flatten().to(x.device, non_blocking=on_host)


class Logits(NamedTuple):
    """Tokens that are still to be routed."""

    values: Tensor  # [T, E]
    rule: RoutingRule
    input_ids: Tensor | None = None  # [T], if the rule routes by them

    def of_tokens(self, tokens: slice) -> "Logits":
        return Logits(self.values[tokens], self.rule, None if self.input_ids is None else self.input_ids[tokens])


def held_ids(ids: Tensor, places: Tensor | None) -> Tensor:
    """Expert ids as places in a shard's matrices. `places` has each expert's, or -1 if it is not held, and then -1."""
    return ids if places is None else places[ids.clamp(-1, len(places) - 1)]


def describe_softmax(router_logits: object, top_k: int, renormalize: bool) -> Logits:
    logits = read_floats("router_logits", router_logits)
    if logits.ndim != 2:
        raise LabkitError(f"router_logits has shape {list(logits.shape)}: expected [T, E]")
    return Logits(logits, RoutingRule(top_k=1).choosing(top_k, renormalize, logits.shape[1]))


def read_ids(topk_ids: object, x: Tensor, experts: int, *, check_values: bool) -> Tensor:
    """Checking the values waits for the device, so on a GPU the kernels' callers have to ask for it."""
    ids = require_tensor("topk_ids", topk_ids, INTEGERS)
    leading = x.shape[:-1]
    if ids.ndim == 0 or ids.shape[-1] == 0 or ids.shape[:-1] not in (leading, (leading.numel(),)):
        expected = ", ".join([*map(str, leading), "k"])
        raise LabkitError(f"topk_ids has shape {list(ids.shape)}: expected [{expected}]")
    require_device("topk_ids", ids.device, x)
    if check_values:
        known = (ids >= -1) & (ids < experts)
        require_all("topk_ids", ids, known, f"an expert from 0 to {experts - 1}, or -1 for none")
    return ids


def read_weights(topk_weights: object, ids: Tensor, x: Tensor) -> Tensor:
    weights = read_floats("topk_weights", topk_weights)
    require_shape("topk_weights", weights, ids.shape)
    require_device("topk_weights", weights.device, x)
    return weights


def check_logits(logits: Tensor, x: Tensor, experts: int) -> None:
    require_shape("router_logits", logits, (len(x), experts))
    require_device("router_logits", logits.device, x)


def require_device(name: str, device: torch.device, x: Tensor) -> None:
    if device != x.device:
        raise LabkitError(f"{name} is on {device} and x on {x.device}: expected one device")
