"""The definition of routing."""

import torch
from torch import Tensor

from ..specs.routing import SUM_FLOOR, RoutingRule
from ._products import product


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    return product(x.float(), router.float())


def route(logits: Tensor, rule: RoutingRule, input_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    if rule.logit_bias is not None:
        logits = logits + rule.logit_bias
    scores = _scores(logits, rule.score)
    ids = _best(ranking(logits, rule), rule.top_k) if rule.table is None else rule.table[input_ids].long()
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + SUM_FLOOR)
    return weights * rule.scaling, ids


def ranking(logits: Tensor, rule: RoutingRule) -> Tensor:
    """What the experts are ranked by, [T, E]. The logits already have their bias."""
    if rule.score == "softmax":
        return logits  # two logits that differ can round to the same score
    merit = _scores(logits, rule.score)
    if rule.selection_bias is not None:
        merit = merit + rule.selection_bias
    if rule.groups == 1:
        return merit
    groups = merit.unflatten(1, (rule.groups, -1))
    group_merit = groups.gather(2, _best(groups, 2)).sum(2)
    kept = torch.zeros_like(group_merit, dtype=torch.bool).scatter(1, _best(group_merit, rule.kept_groups), True)
    return groups.where(kept[..., None], -torch.inf).flatten(1)


def _scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(1)
    if score == "sigmoid":
        return logits.sigmoid()
    return torch.nn.functional.softplus(logits).sqrt()


def _best(values: Tensor, count: int) -> Tensor:
    """The places of the largest values, best first. A tie goes to the lower place, and NaN beats every number."""
    # A GPU sorts by bit pattern, so every NaN is made the positive one, and the sum turns -0.0 into 0.0.
    comparable = (values + 0.0).where(~values.isnan(), torch.nan)
    return comparable.argsort(dim=-1, descending=True, stable=True)[..., :count]
