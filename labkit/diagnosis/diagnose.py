"""`diagnose`: is an output right, and if not, why?

The known mistakes are replayed first, then the layer's other options. If none of them reproduces the output, least
squares solves for what the kernel did. A fit that does not hold beyond what it was fitted on gives no hint.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis import Comparison, compare, limits_for, share_used
from ..arguments import checks_keywords
from ..display import named
from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.checks import dtype_name
from ..formats.encoding import Packed, by_runs
from ..layer import MoELayer, Routing
from ..reference import activate, adjusted
from ..spec import CHOICES
from .expert_fits import inside_the_experts
from .faults import MISTAKES
from .judge import Claim, Fit, Judge
from .results import Diagnosis, percent
from .routing_fits import Explanation, Weights, other_sources
from .suspects import (
    BitwiseFinding,
    fitted_suspects,
    other_layers,
    planted_outputs,
    rare_suspects,
    read_last_bits,
    typical_suspects,
)
from .trial import FOR_EACH_SLOT, Trial, correct_routings, plain_logits, read_stages, read_trial, roundings_of

_MOST_LEFT = 0.5  # of the error. A fault that only nudges an output under the limit has not explained it.
_SAME_FIT = 0.1  # of the limit: differences below this decide nothing
_PRICE_OF_FITTING = 0.2  # how much nearer a replay must be if it reads numbers off the output
_NEAR_MISS = 8  # times the limit: twice as far as an emulation in 16 bits has been seen to land
_MOST_COPIED = 2**31  # bytes of a layer
_SUBTLE = ("one-global-scale", "wrong-clamp", "gain")  # whose rarer forms can stay within what rounding allows
_STEP_OF_STAGE = {
    "router_logits": "routing",
    "gate_out": "gate-up",
    "up_out": "gate-up",
    "activation": "activation",
    "down_out": "down",
}


class _Candidate(NamedTuple):
    claim: Claim
    fit: Fit


class _Search(NamedTuple):
    fitting: list[_Candidate]  # the best first
    fits: dict[str, float]  # each fault's least share of the limit
    shown: dict[str, float]  # how far each fault's faintest form would move the output, as a share of the limit
    weights: Weights | None  # those that the kernel used, if the output is suspicious and linear in them


@checks_keywords
def diagnose(
    layer: MoELayer,
    x: Tensor,
    output: Tensor,
    *,
    input_ids: Tensor | None = None,
    routing: Routing | None = None,
    stages: Mapping[str, Tensor] | None = None,
) -> Diagnosis:
    """Say whether `output` is what `layer(x)` should give, and if not, in which step it went wrong and how.

    `routing`, as (topk_weights, topk_ids), stands in for the router. The shared expert is still expected: for the
    routed experts alone, give `layer.replace(shared_expert=None)`. `stages` are intermediate tensors by name
    (router_logits, gate_out, up_out, activation, down_out, shared_out), of which the first bad one is reported.
    """
    trial = read_trial(layer, x, output, input_ids, routing)
    given = None if stages is None else read_stages(stages, trial, x.numel() // trial.layer.hidden_size)
    return judge_trial(trial, given)


@torch.no_grad()
def judge_trial(trial: Trial, stages: Mapping[str, Tensor] | None = None) -> Diagnosis:
    with torch.autocast(trial.x.device.type, enabled=False):
        trial = _unpacked(trial)
        judge = Judge(trial)
        search = _search(judge, None)
        if _is_open(judge, search):
            for rarer, near in _rarer_arithmetic(trial, search):
                if not _is_open(rarer, again := _search(rarer, near)):
                    return _verdict(rarer, again._replace(shown=search.shown), stages)
            if (found := _beside_a_missing_shared_expert(trial, search, stages)) is not None:
                return found
        return _verdict(judge, search, stages)


def _unpacked(trial: Trial) -> Trial:
    """On a GPU, weights are in the kernels' order. Undoing that once for all replays saves a fifth of the ops."""
    layer, changes = trial.layer, {}
    for role in layer.spec.roles if layer.nbytes <= _MOST_COPIED else ():
        weight = getattr(layer, role)
        if isinstance(weight, QuantizedTensor) and isinstance(stack := weight._encoding, Packed):
            plain = by_runs(stack, lambda run, stack=stack: stack.select(run).unpacked())  # type: ignore[misc]
            changes[role] = replace(weight, _encoding=plain)
    return replace(trial, layer=layer.replace(**changes)) if changes else trial


def _is_open(judge: Judge, search: _Search) -> bool:
    return judge.correct.used > 1 and not search.fitting and not _is_evident(judge)


def _rarer_arithmetic(trial: Trial, search: _Search) -> Iterator[tuple[Judge, set[str]]]:
    """Quantized activations and a clamp magnify rounding, so that only a form's own replay is sure to come near it."""
    near = {fault for fault, used in search.fits.items() if used <= _NEAR_MISS}
    if trial.layer.swiglu_limit and not trial.rounds_activations:
        near.add("gain")  # a scale far too large leaves only signs after the clamp, and rounding flips some of them
    if not near or trial.dtype == torch.float32:
        return
    if trial.rounds_activations:
        judge = Judge(replace(trial, first_outputs=trial.dtype))
        if judge.correct.used <= 1:  # it is so near the usual forms that a second search would not pay
            yield judge, near
    # A replay that is no nearer than the right result is not what a change of arithmetic will make fit.
    better = {fault for fault in near if fault == "gain" or search.fits[fault] <= _MOST_LEFT * search.fits[""]}
    yield Judge(replace(trial, operands=trial.dtype)), better


def _beside_a_missing_shared_expert(
    trial: Trial, search: _Search, stages: Mapping[str, Tensor] | None
) -> Diagnosis | None:
    """An output is often taken before the shared expert is added, and that must not hide a fault in the others."""
    if search.weights is None or not search.weights.lacks_shared_expert:
        return None
    judge = Judge(replace(trial, layer=trial.layer.replace(shared_expert=None)))
    if not (again := _search(judge, None)).fitting:
        return None
    found = _verdict(judge, again, stages)
    return replace(found, cause=f"{found.cause}. The shared expert is not added either", part="both")


def _verdict(judge: Judge, search: _Search, stages: Mapping[str, Tensor] | None) -> Diagnosis:
    correct = judge.correct
    missed = {fault for fault, shown in search.shown.items() if not shown > 1}
    if _is_evident(judge):
        found = _evident_fault(judge)
    elif search.fitting:
        found = _named(judge, search.fitting)
    elif correct.used <= 1:
        bits = read_last_bits(judge, missed)
        missed -= bits.ruled_out
        found = _with_routing(judge, correct, _within_tolerance(correct, bits))
    else:
        found = _with_routing(judge, correct, _fitted(judge, search))

    missed.discard(found.fault)
    facts = {"error": "" if _is_evident(judge) else describe_error(judge, correct.comparison), **found._facts}
    if stages:
        stage, facts["stages"] = _describe_stages(judge, stages, found.fault)
        doubt = f"the output is right, but not its stage {stage}" if stage and not found.fault else ""
        step = _STEP_OF_STAGE.get(stage or "") if found.fault else None
        found = replace(found, stage=stage, step=step or found.step, _doubt=found._doubt or doubt)
    facts |= {"exercised": describe_coverage(judge), "note": " ".join(judge.trial.notes)}
    return replace(
        found,
        caught=tuple(sorted(search.shown.keys() - missed)),
        missed=tuple(sorted(missed)),
        _facts=facts,
        _fits={"": correct.used, **(search.fits if found.fault else search.shown), **found._fits},
        _limit=judge.limits.whole,
        _left_out=judge.trial.left_out,
        _routing_unchecked=lacks_token_ids(judge.trial),
    )


def _within_tolerance(correct: Fit, bits: BitwiseFinding) -> Diagnosis:
    if bits.mistake is None:
        return Diagnosis(None, correct.comparison)
    fault, words, step = bits.mistake[:3]
    return Diagnosis(
        fault, correct.comparison, step=step, tokens=bits.tokens, cause=words, _facts={"evidence": bits.evidence}
    )


def _is_evident(judge: Judge) -> bool:
    output = judge.trial.output
    if output.isfinite().all() and not judge.reference.isfinite().all():
        raise LabkitError("the reference is not finite on this x, so nothing can be judged: check the layer's weights")
    return not output.isfinite().all() or (judge.correct.used > 1 and not output.any())


def _evident_fault(judge: Judge) -> Diagnosis:
    """The two that need no replay."""
    trial, error = judge.trial, judge.correct.comparison
    broken = ~trial.output.isfinite()
    if broken.any():
        tokens, step = trial.numbered(broken.any(1)), None
        cause = f"NaN or infinity in {int(broken.sum()):,} of the values of {named('token', tokens)}"
        if not judge.reference.isfinite().all():
            cause += "; the reference has them too, so look at the weights"
        elif (largest := judge.reference.abs().max().item()) > torch.finfo(trial.dtype).max:
            cause += f"; the right result reaches {largest:.3g}, which this dtype cannot hold"
        else:
            hazard, step = explain_non_finite(judge, broken.any(1))
            cause += hazard
        channels = () if broken.any(0).all() else tuple(broken.any(0).nonzero().flatten().tolist())
        return Diagnosis("non-finite", error, step=step, tokens=tokens, channels=channels, cause=cause)
    tokens = tuple(trial.numbers.tolist())
    twins = [Claim("rows-dropped", "", None, tokens=tokens)]
    if judge.shared is None:
        ids = judge.routings.ids
        twins.append(
            Claim("expert-missing", "", None, experts=tuple(ids[trial.layer._held_ids(ids) >= 0].unique().tolist()))
        )
    facts = {"evidence": _describe_rivals(twins)}
    return Diagnosis("all-zero", error, tokens=tokens, cause="every value of the output is zero", _facts=facts)


def _describe_rivals(claims: Iterable[Claim]) -> str:
    """The first claim of each fault, with its place: the output cannot tell them from the one that is named."""
    rivals: dict[str, str] = {}
    for claim in claims:
        place = named("token", claim.tokens) if claim.tokens else named("expert", claim.experts)
        rivals.setdefault(claim.fault, f"{claim.fault} ({place})" if claim.tokens or claim.experts else claim.fault)
    return f"On this input {' and '.join(sorted(rivals.values()))} would fit too."


def _search(judge: Judge, only: Collection[str] | None) -> _Search:
    """Replay the known faults, or `only` some. For an output that looks right, find which of them it could show."""
    correct = judge.correct
    # Between the tightest limit and what rounding allows, a fault is still named if it fits much better.
    suspicious = not _is_evident(judge) and share_used(correct.comparison, judge.finest) > 1
    shown = {fault: judge.visibility(output) for fault, output in planted_outputs(judge)}
    weights = Weights(judge) if suspicious and judge.is_linear else None
    search = _Search([], {"": correct.used}, shown, weights)

    def consider(claim: Claim, replay: Tensor) -> None:
        fit = judge.fit(replay)
        search.fits[claim.fault] = min(fit.used, search.fits.get(claim.fault, fit.used))
        if fit.used <= min(1, _MOST_LEFT * correct.used):
            search.fitting.append(_Candidate(claim, fit))

    for claim, replay in typical_suspects(judge, only):
        visible = judge.visibility(judge.own_rows(replay))
        shown[claim.fault] = min(visible, shown.get(claim.fault, visible))
        if suspicious:
            consider(claim, replay)
    if suspicious:
        for suspect in chain(fitted_suspects(judge), weights.losses() if weights else ()):
            consider(*suspect)
        if all(share_used(each.fit.comparison, judge.strict) > 1 for each in search.fitting):
            faults = _SUBTLE if correct.used <= 1 else {mistake.fault for mistake in MISTAKES} if only is None else only
            for suspect in rare_suspects(judge, faults):
                consider(*suspect)
    search.fitting.sort(key=lambda candidate: _cost(judge, candidate))
    return search


def _cost(judge: Judge, candidate: _Candidate) -> float:
    """What is left unexplained, with every token counting the same, and raised for each number that was fitted."""
    errors = candidate.fit.comparison.row_errors
    left = errors.where(errors.isfinite(), 0.0).square().mean().sqrt().item()
    fitted = candidate.claim.fitted
    return (left + _SAME_FIT * judge.strict.whole) * (1 + _PRICE_OF_FITTING * fitted / (fitted + 1))


def _named(judge: Judge, fitting: list[_Candidate]) -> Diagnosis:
    claim, fit = fitting[0]
    evidence = _describe_replay(fit.comparison)
    if others := [each.claim for each in fitting if each.claim.fault != claim.fault]:
        evidence += f" {_describe_rivals(others)}"
    if claim.fault == "gain" and claim.factor is None:
        claim = claim._replace(factor=judge.correct.comparison.gain)
        evidence += f" The output is about {claim.factor:.3g} times what it should be."
    return _with_routing(
        judge,
        fit,
        replace(
            _of_claim(judge, claim, {"evidence": evidence}),
            residual=fit.comparison,
            _rivals=tuple(each.fault for each in others),
        ),
    )


def _describe_replay(left: Comparison) -> str:
    figures = f"{percent(left.median_row)} in the median row and {percent(left.rel_l2)} in the whole output"
    return f"Replaying that mistake leaves {figures}, which is rounding."


def _of_claim(judge: Judge, claim: Claim, facts: Mapping[str, str]) -> Diagnosis:
    return Diagnosis(
        claim.fault,
        judge.correct.comparison,
        step=claim.step,
        part=claim.part if judge.shared and claim.fault != "unknown" else None,
        factor=claim.factor,
        tokens=claim.tokens or judge.trial.numbered(judge.wrong_tokens(judge.correct)),
        experts=claim.experts,
        cause=claim.words,
        _facts=facts,
    )


def _fitted(judge: Judge, search: _Search) -> Diagnosis:
    """No known fault fits. Try the layer's other options, and then solve for what the kernel did."""
    correct, place = judge.correct, locate(judge)
    facts = {"where": place.words}
    for claim, fit in other_layers(judge):
        if fit.used <= min(1, _MOST_LEFT * correct.used):
            found = _of_claim(judge, claim, {"evidence": _describe_replay(fit.comparison)})
            return replace(found, residual=fit.comparison, _fits={claim.fault: fit.used})
    facts["activations"] = describe_other_rounding(judge.trial, correct.comparison)
    explanation, wrong = None, judge.wrong_tokens(correct)
    if search.weights is not None and wrong.any() and not facts["activations"]:
        rows = search.weights.fit  # which knows each token's routing best
        explanation = (
            search.weights.explain(wrong) or other_sources(judge, rows, wrong) or inside_the_experts(judge, rows, wrong)
        )
    if place.channels and (explanation is None or (explanation.left is None and explanation.claim.fault == "unknown")):
        words = "only some channels of the output are wrong: look at how down, or the sum after it, stores its tiles"
        explanation = Explanation(Claim("unknown", words, "down"))
    words = "no known fault explains this output"
    if facts["activations"]:
        words = "its activations are not quantized as the layer's are"
    claim, left = explanation or Explanation(Claim("unknown", words, None))
    fits = {}
    if left is not None:
        facts["evidence"] = f"That was fitted to a part of the output, and leaves {percent(left)} in the rest."
        fits[claim.fault if claim.fault != "unknown" else "the fit"] = left / judge.limits.whole
    elif explanation is None and not facts["activations"] and wrong.float().mean() > 1 / 2:
        if correct.comparison.median_row > MOST_FROM_ROUNDING:
            facts["check"] = (
                "Are the weights this layer's, is x taken after the norm, and the output before the residual?"
            )
        elif judge.routed.is_quantized or judge.trial.rounds_activations:
            facts["check"] = "Does the layer quantize its activations as the kernel does?"
    if claim.fault == "unknown":
        facts["tried"] = ", ".join(sorted({*search.shown, *(mistake.fault for mistake in MISTAKES)}))
    found = _of_claim(judge, claim, facts)
    return replace(found, experts=claim.experts or place.experts, channels=place.channels, _fits=fits)


def _with_routing(judge: Judge, fit: Fit, found: Diagnosis) -> Diagnosis:
    """A token that fits no routing tells nothing about which one it took."""
    flipped = judge.routings.flipped[fit.row]
    facts = dict(found._facts)
    if fit.used > 1:
        flipped &= ~judge.wrong_tokens(fit)
    else:
        facts["rounding"] = describe_rounding(judge, fit)
    objections = ""
    if given := review_given_routing(judge.trial):
        flipped, objections = given
    flips = judge.trial.numbered(flipped & ~judge.routings.tied)
    ties = judge.trial.numbered(flipped & judge.routings.tied)
    facts["routing"] = f"{objections} {describe_flips(flips, ties)}".strip()
    doubt = "the output is right for the given routing, but that is not the router's" if objections else ""
    if lost := judge.trial.unrouted:
        doubt = f"the routing weights of {named('token', lost)} are not finite, though x is"
    return replace(found, flips=flips, ties=ties, _facts=facts, _doubt=doubt)


def _describe_stages(judge: Judge, stages: Mapping[str, Tensor], fault: str | None) -> tuple[str | None, str]:
    if bad := first_bad_stage(judge, stages):
        return bad[0], f"The first bad stage is {bad[0]}, which is off by {percent(bad[1])}."
    if fault is None:
        return None, "All that were given are right."
    return "output", "All that were given are right, so the error comes after them."


# Where the error sits.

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
