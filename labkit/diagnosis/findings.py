"""What goes with a verdict: where the error sits, the first bad stage, and what had to be allowed for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis.comparison import Comparison, compare, limits_for
from ..errors import LabkitError
from ..formats.checks import dtype_name
from ..layer import MoELayer
from ..reference import activate, adjusted
from ..spec import CHOICES
from .judge import Fit, Judge, share_used
from .results import named, percent
from .trial import FOR_EACH_SLOT, Trial, correct_routings, plain_logits, roundings_of

MOST_FROM_ROUNDING = 0.3  # in the median row

_STEEP = 4  # a fall in energy from one channel to the next
_NOTHING = 1e-12
_NEARLY_ALL = 0.9


class Place(NamedTuple):
    experts: tuple[int, ...]
    channels: tuple[int, ...]
    words: str


def locate(judge: Judge) -> Place:
    trial, fit = judge.trial, judge.correct
    wrong = judge.wrong_tokens(fit)
    tokens = trial.numbered(wrong)
    if not tokens:
        return Place((), (), "")
    experts, channels = judge.experts_to_blame(), _channels_to_blame(trial.output[wrong], fit.want[wrong])
    everywhere = len(tokens) == len(wrong)
    words = ["Every token is wrong." if everywhere else f"Wrong: {named('token', tokens)}, of {len(wrong):,}."]
    if experts:
        words.append(f"They are the tokens of {named('expert', experts)}.")
    if channels:
        words.append(f"Over {percent(_NEARLY_ALL)} of the error is in {named('channel', channels)}.")
    return Place(experts, channels, " ".join(words))


def explain_non_finite(judge: Judge, broken: Tensor) -> tuple[str, str | None]:
    """A known hazard, if the broken tokens (a mask) are just those that meet it. With its step."""
    routed, count = judge.routed, len(broken)

    def largest(values: Tensor) -> Tensor:
        return torch.cat([values.amax(1), values.new_zeros(1)])[routed.pair[:count]].amax(1)

    hidden = largest(activate(routed.gate, routed.up, routed.experts.spec).abs())
    gate = routed.up if routed.gate is None else routed.gate
    half = torch.finfo(torch.float16).max
    hazards = [
        ("are all zero, so that a dynamic scale is 0 / 0", "gate-up", ~judge.trial.x.any(1)),
        ("have an activation beyond float16's range", "activation", hidden > half),
        (
            "have a gate or up beyond float16's range",
            "gate-up",
            largest(torch.maximum(gate.abs(), routed.up.abs())) > half,
        ),
        ("have an expert's result beyond float16's range", "down", largest(routed.results[0, :-1].abs()) > half),
        *(
            (
                f"have a gate whose exp overflows {dtype_name(dtype)}",
                "activation",
                largest(side) > math.log(torch.finfo(dtype).max),
            )
            for dtype in (torch.float32, torch.float16)
            for side in (gate, -gate)
        ),
    ]
    found = [(words, step) for words, step, meets in hazards if torch.equal(meets, broken)]
    # If every token is broken, meeting a hazard is no evidence unless it is the only one.
    return (
        (f"; just these {found[0][0]}", found[0][1]) if found and (len(found) == 1 or not broken.all()) else ("", None)
    )


def _channels_to_blame(got: Tensor, want: Tensor) -> tuple[int, ...]:
    """With the channels in order of their error, those before its steepest fall."""
    miss = got - want
    energy, order = (miss / miss.abs().amax(1, keepdim=True)).square().sum(0).sort(descending=True)
    fall = energy / energy.roll(-1).clamp(min=_NOTHING * energy[0])
    fall[energy.cumsum(0) < _NEARLY_ALL * energy.sum()] = 0
    fall[int(_NEARLY_ALL * len(fall)) :] = 0  # chance leaves the last few far quieter than the rest
    last = int(fall.argmax())
    return tuple(sorted(order[: last + 1].tolist())) if fall[last] > _STEEP else ()


# Intermediate tensors against the reference's, in the order in which they are computed.


_AFTER_A_QUANTIZER = ("down_out", "shared_out")


def first_bad_stage(judge: Judge, stages: Mapping[str, Tensor]) -> tuple[str, float] | None:
    """Its name and its relative L2."""
    trial = judge.trial
    held = trial.layer._held_ids(judge.routings.ids[: len(trial.x)])
    for name, wants in _references(judge):
        if name not in stages:
            continue
        got = stages[name]
        if name in FOR_EACH_SLOT:  # a slot that names no expert may hold anything
            got, wants = got[held >= 0], [want[held >= 0] for want in wants]
        limits = limits_for(trial.dtype if got.dtype == torch.float32 else got.dtype, backend="torch")
        if name in _AFTER_A_QUANTIZER and judge.limits.whole > limits.whole:
            limits = replace(judge.limits, median_row=None)
        comparisons = [compare(got, want) for want in wants]
        if got.numel() and all(share_used(each, limits) > 1 for each in comparisons):
            return name, comparisons[0].rel_l2
    return None


def _references(judge: Judge) -> Iterator[tuple[str, list[Tensor]]]:
    """Each stage with its correct forms."""
    trial, routed = judge.trial, judge.routed
    pair = routed.pair[: len(trial.x)]

    def by_slot(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 0, 0, 1))[pair]

    logits, router = plain_logits(trial.layer, trial.x), trial.layer._router()
    yield "router_logits", [adjusted(logits, router), logits]
    if routed.gate is not None:
        yield "gate_out", [by_slot(routed.gate)]
    yield "up_out", [by_slot(routed.up)]
    hidden = (activate(routed.gate, routed.up, routed.experts.spec, dtype) for dtype in judge.intermediates)
    yield "activation", list(map(by_slot, hidden))
    downs = routed.results[:, pair]
    yield "down_out", [*downs, *downs * routed.weights[: len(pair), :, None]]  # many kernels apply the weight here
    if judge.shared is not None:
        yield "shared_out", list(judge.shared.right[:, : len(pair)])


# The sentences that go with a verdict.


_SAME_WEIGHTS = 0.05  # well above what 16-bit logits do to them
_ROUNDINGS = ("none", "checkpoint", *CHOICES["activations"])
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
        if Judge(other.on_tokens(few)).correct.comparison.median_row > error.row_errors[few].median() * _SOME_GAIN:
            continue
        fit = Judge(other).correct
        if fit.used <= 1 and fit.comparison.median_row <= error.median_row / 2:
            left = percent(fit.comparison.median_row)
            return (
                f'It is right for layer.with_activations("{activations}"), which leaves {left} in the median row. '
                "If the kernel is meant to round that way, give that layer."
            )
    return ""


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
    correct = correct_routings(replace(trial, routing=None))
    given_used, given = _by_expert(layer, weights, ids)
    correct_used, wanted = _by_expert(layer, correct.weights, correct.ids)
    matches = (given_used[correct.token] == correct_used).all(1)
    same = matches[: len(ids)]
    allowed = torch.zeros_like(same).index_fill(0, correct.token[matches], True)
    words = []
    if not allowed.all():
        words.append(f"The layer's router picks other experts for {named('token', trial.numbered(~allowed))}.")
    error = compare(given[same], wanted[: len(ids)][same])
    # One token may be as far off as a step of its largest logit allows, which the median token is not.
    step = torch.finfo(torch.bfloat16).eps * plain_logits(layer, trial.x[same]).abs().amax(1)
    off = same.masked_scatter(same, error.row_errors.float().to(same.device) > _SAME_WEIGHTS + 2 * step)
    if error.median_row > _SAME_WEIGHTS and abs(error.gain - 1) > error.median_row / 2:
        words.append(f"The weights are {error.gain:.3g} times the router's: check their renormalization and scaling.")
    elif error.median_row > _SAME_WEIGHTS or off.any():
        tokens = named("token", trial.numbered(off if off.any() else same))
        words.append(f"The weights of {tokens} are not the router's: check that they are in the order of the ids.")
    return allowed & ~same, " ".join(["The given routing is taken as right.", *words]) if words else ""


def lacks_token_ids(trial: Trial) -> bool:
    """Then a hash layer's given routing cannot be held to its table."""
    return trial.has_router and trial.layer._router().hash_table is not None and trial.input_ids is None


def _by_expert(layer: MoELayer, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """How often each row names each expert, and with what weight. Those that a shard does not hold do not count."""
    columns = layer._held_ids(ids) + 1
    zeros = weights.new_zeros(len(ids), layer.up.shape[0] + 1)
    counts, sums = (zeros.scatter_add(1, columns, each) for each in (torch.ones_like(weights), weights))
    return counts[:, 1:], sums[:, 1:]


def describe_coverage(judge: Judge) -> str:
    trial = judge.trial
    held = trial.layer._origin.held or range(trial.layer.num_experts)
    used = set(torch.unique(judge.routings.ids[: len(trial.x)]).tolist())
    idle = sorted(set(held) - used)
    words = f"{len(held) - len(idle)} of {len(held)} experts" + (f" (not {named('expert', idle)})." if idle else ".")
    parts = [part for part in (judge.routed, judge.shared) if part and part.experts.spec.limit != math.inf]
    if parts:
        gates, ups = map(sum, zip(*(part.clamped() for part in parts), strict=True))
        words += f" The clamp cut {gates:,} values of gate and {ups:,} of up."
    return words
