"""`diagnose`: decide between right, a named fault and unknown."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import checks_keywords
from ..errors import LabkitError
from ..layer import MoELayer, Routing
from .faults import MISTAKES
from .findings import (
    describe_coverage,
    describe_error,
    describe_flips,
    describe_other_rounding,
    describe_rounding,
    first_bad_stage,
    lacks_token_ids,
    locate,
    read_stages,
    review_given_routing,
    wrong_tokens,
)
from .replay import Fit, Judge, share_used
from .results import Diagnosis, named, percent
from .suspects import (
    BitwiseFinding,
    Claim,
    fitted_suspects,
    planted_outputs,
    rare_suspects,
    read_last_bits,
    typical_suspects,
)
from .trial import Trial, read_trial

_MOST_LEFT = 0.5  # of the error. A fault that only nudges an output under the limit has not explained it.
_SAME_FIT = 0.1  # of the limit: differences below this decide nothing
_PRICE_OF_FITTING = 0.2  # how much nearer a replay must be if it reads numbers off the output
_NEAR_MISS = 8  # times the limit: twice as far as an emulation in 16 bits has been seen to land


class _Candidate(NamedTuple):
    claim: Claim
    fit: Fit


class _Search(NamedTuple):
    fitting: list[_Candidate]  # the best first
    fits: dict[str, float]  # each fault's least share of the limit
    shown: dict[str, float]  # how far each fault's faintest form would move the output, as a share of the limit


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
    """Say whether `output` is what `layer(x)` should give, and if not, which known mistake explains it.

    `routing`, as (topk_weights, topk_ids), stands in for the router. The shared expert is still expected: for the
    routed experts alone, give `layer.replace(shared_expert=None)`. `stages` are intermediate tensors by name
    (router_logits, gate_out, up_out, activation, down_out, shared_out), of which the first bad one is reported.
    """
    trial = read_trial(layer, x, output, input_ids, routing)
    given = None if stages is None else read_stages(stages, trial, x.numel() // trial.layer.hidden_size)
    return judge_trial(trial, given)


@torch.no_grad()
def judge_trial(trial: Trial, stages: Mapping[str, Tensor] | None = None) -> Diagnosis:
    found = _verdict(Judge(trial), stages, {mistake.fault for mistake in MISTAKES})
    if found.fault != "unknown":
        return found
    near = {fault for fault, used in found._fits.items() if used <= _NEAR_MISS}
    if trial.layer.swiglu_limit and not trial.rounds_activations:
        near.add("gain")  # a scale far too large leaves only signs after the clamp, and rounding flips some of them
    for judge in _rarer_arithmetic(trial, near):
        if (again := _verdict(judge, stages, near)).fault != "unknown":
            return again
    return replace(found, _facts={**found._facts, "activations": describe_other_rounding(trial, found.error)})


def _rarer_arithmetic(trial: Trial, near: Collection[str]) -> Iterator[Judge]:
    """Rounded activations and a clamp magnify rounding, so that only a form's own replay is sure to come near it."""
    if not near or trial.dtype == torch.float32:
        return
    if trial.rounds_activations:
        judge = Judge(replace(trial, first_outputs=trial.dtype))
        if judge.fit(judge.right).used <= 1:  # it is so near the usual forms that a second search would not pay
            yield judge
    yield Judge(replace(trial, operands=trial.dtype))


def _verdict(judge: Judge, stages: Mapping[str, Tensor] | None, rare: Collection[str]) -> Diagnosis:
    """`rare` are the faults whose rarer forms are worth replaying."""
    honest = judge.fit(judge.right)
    evident = _evident_fault(judge, honest)
    # Between the tightest limit and what honest rounding allows, a fault is still named if it fits much better.
    suspicious = evident is None and share_used(honest.comparison, judge.finest) > 1
    search = _search(judge, honest, suspicious, rare)
    missed = {fault for fault, shown in search.shown.items() if not shown > 1}
    if evident is not None:
        found = evident
    elif search.fitting:
        found = _named(judge, honest, search.fitting)
    elif honest.used <= 1:
        bits = read_last_bits(judge, missed)
        missed -= bits.ruled_out
        found = _with_routing(judge, honest, _within_tolerance(honest, bits))
    else:
        found = _unknown(judge, honest, {*search.fits, *search.shown})

    missed.discard(found.fault)
    facts = {"error": "" if evident else describe_error(judge, honest.comparison), **found._facts}
    if stages:
        stage, facts["stages"] = _describe_stages(judge, stages, found.fault)
        doubt = f"the output is right, but not its stage {stage}" if stage and not found.fault else ""
        found = replace(found, stage=stage, _doubt=found._doubt or doubt)
    facts |= {"exercised": describe_coverage(judge), "note": " ".join(judge.trial.notes)}
    return replace(
        found,
        caught=tuple(sorted(search.shown.keys() - missed)),
        missed=tuple(sorted(missed)),
        _facts=facts,
        _fits={"": honest.used, **(search.fits if found.fault else search.shown)},
        _limit=judge.limits.whole,
        _left_out=judge.trial.left_out,
        _routing_unchecked=lacks_token_ids(judge.trial),
    )


def _within_tolerance(honest: Fit, bits: BitwiseFinding) -> Diagnosis:
    if bits.mistake is None:
        return Diagnosis(None, honest.comparison)
    fault, words = bits.mistake.fault, bits.mistake.words
    return Diagnosis(fault, honest.comparison, tokens=bits.tokens, _cause=words, _facts={"evidence": bits.evidence})


def _evident_fault(judge: Judge, honest: Fit) -> Diagnosis | None:
    """The two that need no replay."""
    trial = judge.trial
    broken = ~trial.output.isfinite()
    sound = bool(judge.reference.isfinite().all())
    if broken.any():
        tokens = trial.numbered(broken.any(1))
        cause = f"NaN or infinity in {int(broken.sum()):,} of the values of {named('token', tokens)}"
        if not sound:
            cause += "; the reference has them too, so look at the weights"
        elif (largest := judge.reference.abs().max().item()) > torch.finfo(trial.dtype).max:
            cause += f"; the right result reaches {largest:.3g}, which this dtype cannot hold"
        channels = () if broken.any(0).all() else tuple(broken.any(0).nonzero().flatten().tolist())
        return Diagnosis("non-finite", honest.comparison, tokens=tokens, channels=channels, _cause=cause)
    if not sound:
        raise LabkitError("the reference is not finite on this x, so nothing can be judged: check the layer's weights")
    if honest.used > 1 and not trial.output.any():
        tokens = tuple(trial.numbers.tolist())
        twins = [Claim("rows-dropped", "", "both", tokens=tokens)]
        if judge.shared is None:
            twins.append(Claim("expert-missing", "", "routed", experts=tuple(judge.routed.uses)))
        cause = "every value of the output is zero"
        facts = {"evidence": _describe_rivals(twins)}
        return Diagnosis("all-zero", honest.comparison, tokens=tokens, _cause=cause, _facts=facts)
    return None


def _describe_rivals(claims: Iterable[Claim]) -> str:
    """The first claim of each fault, with its place: the output cannot tell them from the one that is named."""
    rivals: dict[str, str] = {}
    for claim in claims:
        place = named("token", claim.tokens) if claim.tokens else named("expert", claim.experts)
        rivals.setdefault(claim.fault, f"{claim.fault} ({place})" if claim.tokens or claim.experts else claim.fault)
    return f"On this input {' and '.join(sorted(rivals.values()))} would fit too."


def _search(judge: Judge, honest: Fit, suspicious: bool, rare: Collection[str]) -> _Search:
    """Unless the output is suspicious, this only finds which faults the input can show."""
    search = _Search([], {}, {fault: judge.visibility(output) for fault, output in planted_outputs(judge)})

    def consider(claim: Claim, replay: Tensor) -> None:
        fit = judge.fit(replay)
        search.fits[claim.fault] = min(fit.used, search.fits.get(claim.fault, fit.used))
        if fit.used <= min(1, _MOST_LEFT * honest.used):
            search.fitting.append(_Candidate(claim, fit))

    for claim, replay in typical_suspects(judge):
        shown = judge.visibility(judge.own_rows(replay))
        search.shown[claim.fault] = min(shown, search.shown.get(claim.fault, shown))
        if suspicious:
            consider(claim, replay)
    if suspicious:
        for suspect in fitted_suspects(judge):
            consider(*suspect)
        if all(share_used(each.fit.comparison, judge.strict) > 1 for each in search.fitting):
            for suspect in rare_suspects(judge, honest, rare):
                consider(*suspect)
    search.fitting.sort(key=lambda candidate: _cost(judge, candidate))
    return search


def _cost(judge: Judge, candidate: _Candidate) -> float:
    """What is left unexplained, with every token counting the same, and raised for each number that was fitted."""
    errors = candidate.fit.comparison.row_errors
    left = errors.where(errors.isfinite(), 0.0).square().mean().sqrt().item()
    fitted = candidate.claim.fitted
    return (left + _SAME_FIT * judge.strict.whole) * (1 + _PRICE_OF_FITTING * fitted / (fitted + 1))


def _named(judge: Judge, honest: Fit, fitting: list[_Candidate]) -> Diagnosis:
    claim, fit = fitting[0]
    left = fit.comparison
    evidence = f"Replaying that mistake leaves {percent(left.median_row)} in the median row"
    evidence += f" and {percent(left.rel_l2)} in the whole output, which is rounding."
    if others := [each.claim for each in fitting if each.claim.fault != claim.fault]:
        evidence += f" {_describe_rivals(others)}"
    factor = claim.factor
    if claim.fault == "gain" and factor is None:
        factor = honest.comparison.gain
        evidence += f" The output is about {factor:.3g} times what it should be."
    found = Diagnosis(
        claim.fault,
        honest.comparison,
        residual=left,
        part=claim.part if judge.shared else None,
        factor=factor,
        tokens=claim.tokens or judge.trial.numbered(wrong_tokens(judge, honest)),
        experts=claim.experts,
        _cause=claim.words,
        _facts={"evidence": evidence},
    )
    return _with_routing(judge, fit, found)


def _unknown(judge: Judge, honest: Fit, tried: Collection[str]) -> Diagnosis:
    place = locate(judge, honest)
    found = Diagnosis(
        "unknown",
        honest.comparison,
        tokens=place.tokens,
        experts=place.experts,
        channels=place.channels,
        _cause="no known fault explains this output",
        _facts={"where": place.words, "tried": ", ".join(sorted(tried))},
    )
    return _with_routing(judge, honest, found)


def _with_routing(judge: Judge, fit: Fit, found: Diagnosis) -> Diagnosis:
    """A token that fits no routing tells nothing about which one it took."""
    flipped = judge.routings.flipped[fit.row]
    facts = dict(found._facts)
    if fit.used > 1:
        flipped &= ~wrong_tokens(judge, fit)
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
