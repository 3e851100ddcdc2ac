"""Every routing that an honest router could have given each token.

An output says nothing of its routing, and a near tie that falls the other way changes a whole row. So each token gets
one row for each routing that rounding allows, and is later held to the nearest.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference._routing import ranking, route, router_logits
from ...specs.routing import RoutingRule
from .trial import Trial

_NUDGES = 48  # a given pair trades places in one of four, so it is missed once in a million
_TIE = 2e-6
_LOGITS_AT_ONCE = 2**22
_SMALLEST_NUDGE = 1e-5  # the order of a float32 sum moves a logit by this share


class Routings(NamedTuple):
    """R rows, of which the first T are the reference's own, or the caller's."""

    token: Tensor  # [R]
    ids: Tensor  # [R, k]
    weights: Tensor  # [R, k]
    unnormalized: Tensor | None  # [R, k]: the weights without renormalization, if the layer has any
    flipped: Tensor  # [R]: other experts than in the token's first row
    narrow: Tensor  # [R]: weights from logits in 16 bits
    tied: Tensor  # [T]: the last expert chosen and the first one left out rank the same


def honest_routings(trial: Trial) -> Routings:
    rule = replace(trial.layer._traits.routing, logit_bias=None)
    versions = list(_logit_versions(trial))
    token = torch.arange(len(trial.x), device=trial.x.device)
    if trial.routing is None:
        ids = route(versions[0], rule, trial.input_ids)[1]
        others = _other_choices(versions, ids, rule, trial.dtype)
        token, ids = torch.cat([token, others[:, 0]]), torch.cat([ids, others[:, 1:]])
        weights = torch.cat([_weights_of(ids, logits[token], rule) for logits in versions])
    else:
        ids = trial.routing[1]
        weights = trial.routing[0].repeat(len(versions), 1)
    unnormalized = None
    if rule.renormalize and trial.has_router:
        plain = replace(rule, renormalize=False)
        unnormalized = torch.cat([_weights_of(ids, logits[token], plain) for logits in versions])
    row = torch.arange(len(weights), device=token.device)
    return Routings(
        token=token.repeat(len(versions)),
        ids=ids.repeat(len(versions), 1),
        weights=weights,
        unnormalized=unnormalized,
        flipped=row % len(token) >= len(trial.x),
        narrow=row >= len(token),
        tied=_tied(versions[0], rule),
    )


def _logit_versions(trial: Trial) -> Iterator[Tensor]:
    """The logits with their bias: in float32, then as routers that work in 16 bits have them."""
    router = trial.layer.router.detach()
    logits = router_logits(trial.x, router)
    bias = trial.layer._traits.routing.logit_bias
    biased = logits if bias is None else logits + bias
    yield biased
    if not trial.has_router:
        return
    for dtype in (torch.bfloat16,) if trial.dtype == torch.bfloat16 else (torch.bfloat16, torch.float16):
        yield biased.to(dtype).float()
        if bias is not None:
            yield logits.to(dtype).float() + bias
    if router.dtype != trial.dtype != torch.float32:  # the router's own weights are narrowed with the model's
        yield (router_logits(trial.x, router.to(trial.dtype)) + (0 if bias is None else bias)).to(trial.dtype).float()


def _other_choices(versions: list[Tensor], ids: Tensor, rule: RoutingRule, dtype: torch.dtype) -> Tensor:
    """Rows of (token, its k experts). Nudging the logits finds them under any rule, groups of experts included."""
    if rule.table is not None:
        return ids.new_empty(0, 1 + rule.top_k)
    own = ids.sort().values
    token = torch.arange(len(ids), device=ids.device)
    found = []
    for batch in chain([torch.stack(versions)], _nudged(versions[0], dtype)):
        chosen = route(batch.flatten(0, 1), rule)[1].sort().values.unflatten(0, batch.shape[:2])
        differs = (chosen != own).any(2)
        found.append(torch.cat([token.expand_as(differs)[differs][:, None], chosen[differs]], 1))
    choices = torch.cat(found)
    return choices.unique(dim=0) if len(choices) else choices


def _nudged(logits: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Batches [n, T, E] of the logits, each moved up or down by about one step of the dtype."""
    step = max(torch.finfo(dtype).eps, _SMALLEST_NUDGE) * (logits.abs() + 1)  # the 1 is for rounded scores
    seeded = torch.Generator(logits.device).manual_seed(0)
    at_once = max(1, _LOGITS_AT_ONCE // logits.numel())
    for start in range(0, _NUDGES, at_once):
        draw = logits.new_empty(min(at_once, _NUDGES - start), *logits.shape).uniform_(-0.5, 0.5, generator=seeded)
        yield logits + step * (draw + draw.sign() / 2)


def _weights_of(ids: Tensor, logits: Tensor, rule: RoutingRule) -> Tensor:
    """Fixed experts are a hash layer with a table row for each token."""
    return route(logits, replace(rule, table=ids.clamp(min=0)), torch.arange(len(ids), device=ids.device))[0]


def _tied(logits: Tensor, rule: RoutingRule) -> Tensor:
    if rule.table is not None or rule.top_k == logits.shape[1]:
        return torch.zeros(len(logits), dtype=torch.bool, device=logits.device)
    merits = ranking(logits, rule).topk(rule.top_k + 1).values
    # Even two equal rows of a router can give logits that differ in their last bits.
    return merits[:, -2] - merits[:, -1] <= _TIE * merits[:, 0].abs().clamp(min=1)
