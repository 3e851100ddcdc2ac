"""The sentences that go with a verdict."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...analysis.comparison import Comparison, compare
from ...errors import LabkitError
from ...formats.checks import dtype_name
from ...layer import MoELayer
from ...reference._routing import router_logits
from ..display import named, percent
from .judging import Fit, Judge, share_used
from .locating import MOST_FROM_ROUNDING
from .routings import honest_routings
from .trial import Trial, roundings_of

_SAME_WEIGHTS = 0.05  # well above what 16-bit logits do to them
_ROUNDINGS = ("none", "checkpoint", "fp8", "fp8-ue8m0", "nvfp4")
_FEW_TOKENS = 3
_SOME_GAIN = 0.8  # of their error, which a rounding must get under to be tried on all tokens


def describe_error(judge: Judge, error: Comparison) -> str:
    limits = judge.limits
    figures = (
        ("Median row", error.median_row, limits.median_row),
        ("whole output", error.rel_l2, limits.whole),
        ("worst row", error.row_errors.max().item(), limits.worst_row),
    )
    words = (
        f"{name} {percent(value)}" + (f" (limit {percent(most)})" if most else "") for name, value, most in figures
    )
    dominance = "" if judge.trial.left_out else error.dominance  # it would number the rows wrongly
    return f"{', '.join(words)}. {dominance}".strip()


def describe_rounding(judge: Judge, fit: Fit) -> str:
    """What had to be allowed for the replay to fit."""
    words = []
    common = int(fit.style.bincount().argmax())
    if judge.trial.operands != torch.float32:
        words.append(
            f"It dequantizes weights and activations to {dtype_name(judge.trial.operands)}, as an emulation does."
        )
    if judge.trial.first_outputs != torch.float32:
        words.append(f"It rounds gate and up to {dtype_name(judge.trial.first_outputs)}.")
    elif common:
        words.append(f"It rounds gate, up, SiLU and their product to {dtype_name(judge.intermediates[common])}.")
    if judge.trial.routing is None and 2 * int(judge.routings.narrow[fit.row].sum()) > len(fit.row):
        words.append("Its router's logits are in 16 bits.")
    if (used := share_used(fit.comparison, judge.strict)) > 1:
        words.append(
            f"It is at {used:.2g} times the limit for a fused kernel, as one that rounds between steps can be."
        )
    return " ".join(words)


def describe_other_rounding(trial: Trial, error: Comparison) -> str:
    """The commonest reason for an error that no fault explains: the layer does not round as the kernel does."""
    tried = [roundings_of(trial.layer)]
    few = error.row_errors.argsort()[-_FEW_TOKENS:]
    for activations in _ROUNDINGS if error.median_row <= MOST_FROM_ROUNDING else ():
        try:
            layer = trial.layer.with_activations(activations)
        except LabkitError:
            continue  # its sizes or its file do not allow that rounding
        if roundings_of(layer) in tried:
            continue
        tried.append(roundings_of(layer))
        other = replace(trial, layer=layer)
        if _honest_fit(other.on_tokens(few)).comparison.median_row > error.row_errors[few].median() * _SOME_GAIN:
            continue
        fit = _honest_fit(other)
        if fit.used <= 1 and fit.comparison.median_row <= error.median_row / 2:
            left = percent(fit.comparison.median_row)
            return (
                f'It is right for layer.with_activations("{activations}"), which leaves {left} in the median row. '
                "If the kernel is meant to round that way, give that layer."
            )
    return ""


def _honest_fit(trial: Trial) -> Fit:
    judge = Judge(trial)
    return judge.fit(judge.right)


def describe_flips(flips: tuple[int, ...], ties: tuple[int, ...]) -> str:
    words = []
    if flips:
        words.append(f"A near tie fell the other way for {named('token', flips)}.")
    if ties:
        words.append(f"A tie fell the other way for {named('token', ties)}.")
    return " ".join([*words, "That is no fault: each is judged on the experts that it took."]) if words else ""


def review_given_routing(trial: Trial) -> tuple[Tensor, str] | None:
    """The tokens that went elsewhere over a near tie, as a mask, and what no rounding of the router explains."""
    if trial.routing is None or not trial.has_router:
        return None
    weights, ids = trial.routing
    layer = trial.layer
    if lacks_token_ids(trial):
        return None
    honest = honest_routings(replace(trial, routing=None))
    given_used, given = _by_expert(layer, weights, ids)
    honest_used, wanted = _by_expert(layer, honest.weights, honest.ids)
    matches = (given_used[honest.token] == honest_used).all(1)
    same = matches[: len(ids)]
    allowed = torch.zeros_like(same).index_fill(0, honest.token[matches], True)
    words = []
    if not allowed.all():
        words.append(f"The layer's router picks other experts for {named('token', trial.numbered(~allowed))}.")
    error = compare(given[same], wanted[: len(ids)][same])
    # One token may be as far off as a step of its largest logit allows, which the median token is not.
    step = torch.finfo(torch.bfloat16).eps * router_logits(trial.x[same], layer.router.detach()).abs().amax(1)
    off = same.masked_scatter(same, error.row_errors.float().to(same.device) > _SAME_WEIGHTS + 2 * step)
    if error.median_row > _SAME_WEIGHTS and abs(error.gain - 1) > error.median_row / 2:
        words.append(f"The weights are {error.gain:.3g} times the router's: check their renormalization and scaling.")
    elif error.median_row > _SAME_WEIGHTS or off.any():
        tokens = named("token", trial.numbered(off if off.any() else same))
        words.append(f"The weights of {tokens} are not the router's: check that they are in the order of the ids.")
    return allowed & ~same, " ".join(["The given routing is taken as right.", *words]) if words else ""


def lacks_token_ids(trial: Trial) -> bool:
    """Then a hash layer's given routing cannot be held to its table."""
    return trial.has_router and trial.layer._traits.routing.table is not None and trial.input_ids is None


def _by_expert(layer: MoELayer, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """How often each row names each expert, and with what weight. Those that a shard does not hold do not count."""
    columns = layer._held_ids(ids) + 1
    zeros = weights.new_zeros(len(ids), layer.gate.shape[0] + 1)
    counts, sums = (zeros.scatter_add(1, columns, each) for each in (torch.ones_like(weights), weights))
    return counts[:, 1:], sums[:, 1:]


def describe_coverage(judge: Judge) -> str:
    trial = judge.trial
    held = trial.layer._traits.held or range(trial.layer.num_experts)
    used = set(torch.unique(judge.routings.ids[: len(trial.x)]).tolist())
    idle = sorted(set(held) - used)
    words = f"{len(held) - len(idle)} of {len(held)} experts" + (f" (not {named('expert', idle)})." if idle else ".")
    parts = [part for part in (judge.routed, judge.shared) if part and part.experts.activation.limit != math.inf]
    if parts:
        gates, ups = sum(part.clamped_gates for part in parts), sum(part.clamped_ups for part in parts)
        words += f" The clamp cut {gates:,} values of gate and {ups:,} of up."
    return words
