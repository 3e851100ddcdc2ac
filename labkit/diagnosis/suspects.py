"""Every explanation that is tried: a fault, where it was made, and the replay that follows from it."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import fields, replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..display import listed, named
from ..errors import LabkitError
from ..formats.checks import dtype_name
from ..layer import MoELayer
from ..reference import activate
from ..spec import CHOICES, MoESpec
from .faults import CLAMP_MISTAKES, MISTAKES
from .judge import Claim, Fit, Judge, Mistake, Suspect, quantized
from .trial import Trial

_VALUES_AT_ONCE = 2**28  # in the replays of one pass over the experts
_ROUNDS = 3  # of a search whose steps depend on each other
_SAME_FACTOR = 0.02
_PLANTED_GAIN = 1.1
_MESH = 2  # times the limit for a row, so that a near miss gets through too
_SOME_GAIN = 0.8  # of a token's error, which a suspect must get under to be tried on all tokens
_MOST_SIFTED = 6
_NOT_SUSPECTS = ("activations", "input_scales")  # another rounding is no fault, and gets a hint of its own
_STEP_OF_NAME = {"gate": "gate-up", "up": "gate-up", "input": "gate-up", "down": "down", "expert": "down"}


def typical_suspects(judge: Judge, faults: Container[str] | None = None) -> Iterator[Suspect]:
    """Each fault that has a fixed replay, in its usual form. They also tell which faults an input can show."""
    typical = [each for each in MISTAKES if each.typical and (faults is None or each.fault in faults)]
    yield from _in_the_experts(judge, typical)
    yield from _in_the_sum(judge)


def fitted_suspects(judge: Judge) -> Iterator[Suspect]:
    """The faults whose factor or tokens are read off the output, or off another part's."""
    yield from _gains(judge)
    yield from _dropped_rows(judge)
    if shared := judge.trial.layer.shared_expert:
        words = "the shared expert reads the routed experts' result, which they have written over x"
        routed = judge.routed.right
        yield (
            Claim("wrong-tokens", words, "gate-up", "shared", 1),
            routed + shared.reference(routed.to(judge.trial.dtype)),
        )


def rare_suspects(judge: Judge, faults: Container[str]) -> Iterator[Suspect]:
    """Other forms, such as in one matrix alone. They are many, so the worst token sifts them."""
    rare = [each for each in MISTAKES if not each.typical and each.fault in faults]
    sieve = Judge(_worst_token(judge))
    claims, errors = [], []
    for claim, replay in _in_the_experts(sieve, rare):
        claims.append(claim.words)
        errors.append(sieve.distances(replay).min())
    most = _mesh(judge)
    ranked = sorted(zip(torch.stack(errors).tolist() if errors else [], claims, strict=True), key=itemgetter(0))
    near = list(dict.fromkeys(words for error, words in ranked if error <= most))[:_MOST_SIFTED]
    yield from _in_the_experts(judge, [each for each in rare if each.words in near])


def other_layers(judge: Judge) -> Iterator[tuple[Claim, Fit]]:
    """The layer with another value in one field of its spec, or one of its small tensors left out or rounded."""
    trial, sieve, most = judge.trial, _worst_token(judge), _mesh(judge)
    for name, words, changes in _changes(trial.layer):
        try:
            layer = trial.layer.replace(**changes)
        except LabkitError:
            continue  # that value does not go with the rest of the layer
        few = Judge(replace(sieve, layer=layer))
        if few.distances(few.right).min() <= most:
            yield _claim_of(trial, layer, name, words), Judge(replace(trial, layer=layer)).correct


def _worst_token(judge: Judge) -> Trial:
    return judge.trial.on_tokens(judge.correct.comparison.row_errors.argmax()[None].to(judge.trial.x.device))


def _mesh(judge: Judge) -> float:
    return min(_MESH * judge.limits.worst_row, _SOME_GAIN * judge.correct.comparison.row_errors.max().item())


def _changes(layer: MoELayer) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for field in fields(MoESpec):
        name, value = field.name, getattr(layer.spec, field.name)
        others: Sequence[object] = CHOICES.get(name, [not value] if isinstance(value, bool) else [field.default])
        for other in (value - 1, value + 1, 1) if name == "top_k" else others:
            if other != value and name not in _NOT_SUSPECTS:
                yield name, f"it computes {name}={other!r}, where the layer has {value!r}", {name: other}
    for name, tensor in layer.extras.items():
        yield name, f"{name} is left out", {"extras": {key: each for key, each in layer.extras.items() if key != name}}
        if tensor.is_floating_point():
            yield name, f"{name} counts twice", {"extras": {**layer.extras, name: 2 * tensor}}
    for biases in (("gate_bias", "up_bias"), ("gate_bias", "up_bias", "down_bias")):  # which kernels take together
        if layer.extras.keys() >= set(biases):
            kept = {key: each for key, each in layer.extras.items() if key not in biases}
            yield biases[0], f"{listed(biases)} are left out", {"extras": kept}
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        for name, tensor in {"router": layer.router.detach(), **layer.extras}.items():
            if tensor.is_floating_point() and tensor.itemsize > dtype.itemsize:
                rounded = {name: tensor.to(dtype).to(tensor.dtype)}
                changes = rounded if name == "router" else {"extras": {**layer.extras, **rounded}}
                yield name, f"{name} is rounded to {dtype_name(dtype)}", changes


def _claim_of(trial: Trial, other: MoELayer, name: str, words: str) -> Claim:
    """The step is found by what the change does, so that a new field needs no entry here."""
    layers = trial.layer, other
    if trial.routing is None:
        (weights, ids), (its_weights, its_ids) = (each.reference.route(trial.x, trial.input_ids) for each in layers)
        if not torch.equal(ids.sort().values, its_ids.sort().values):
            return Claim("wrong-experts", words, "routing")
        if not torch.equal(weights, its_weights):
            return Claim("wrong-routing-weights", words, "routing")
    values = torch.linspace(-20, 20, 101).sinh()
    if not torch.equal(*(activate(None if each.gate is None else values, values, each.spec) for each in layers)):
        return Claim("wrong-activation", words, "activation")
    step = _STEP_OF_NAME.get(name.partition("_")[0], "combine")
    return Claim("wrong-bias" if name.endswith("_bias") else "wrong-option", words, step)


def planted_outputs(judge: Judge) -> Iterator[tuple[str, Tensor]]:
    """An example [T, H] of each fault that has no fixed replay."""
    right = judge.reference
    last = torch.tensor([len(right) - 1], device=right.device)
    yield "non-finite", right.index_fill(0, last, math.nan)
    yield "all-zero", torch.zeros_like(right)
    yield "gain", _PLANTED_GAIN * right
    yield "rows-dropped", right.index_fill(0, last, 0.0)
    yield "expert-missing", _without_the_faintest_expert(judge)


def _without_the_faintest_expert(judge: Judge) -> Tensor:
    """If that shows, so does the loss of any other. An expert that no token chose is never missed."""
    routed, right = judge.routed, judge.reference
    places = routed.layer._held_ids(judge.routings.ids)
    shares = (routed.results[0].norm(dim=1)[routed.pair] * routed.weights.abs())[: len(right)]
    shares = shares / right.norm(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    largest = shares.new_zeros(routed.experts.up.experts + 1)
    largest.scatter_reduce_(0, places[: len(right)].flatten() + 1, shares.flatten(), "amax")
    return judge.own_rows(judge.sum(routed.weights.masked_fill(places == largest[1:].argmin(), 0)))


def _shared(judge: Judge) -> Tensor | float:
    return 0.0 if judge.shared is None else judge.shared.right


def _splits(judge: Judge) -> Iterator[tuple[str, Tensor, Tensor | float]]:
    """Each part that a fault can be in, what it gives, and what the rest of the layer gives."""
    if judge.shared is not None:
        yield "both", judge.right, 0.0
    yield "routed", judge.routed.right, _shared(judge)
    if judge.shared is not None:
        yield "shared", judge.shared.right, judge.routed.right


def _in_the_experts(judge: Judge, mistakes: Sequence[Mistake]) -> Iterator[Suspect]:
    at_once = max(1, _VALUES_AT_ONCE // (judge.right.numel() + judge.routed.results.numel()))
    for start in range(0, len(mistakes), at_once):
        batch = mistakes[start : start + at_once]
        routed = judge.routed.replay(batch)
        shared = {} if judge.shared is None else judge.shared.replay(batch)
        for mistake in batch:
            claim = Claim(mistake.fault, mistake.words, mistake.step, "both", fitted=int(not mistake.typical))
            if mistake in routed:
                yield claim._replace(part="routed"), routed[mistake] + _shared(judge)
            if mistake in shared:
                yield claim._replace(part="shared"), judge.routed.right + shared[mistake]
            if mistake in routed and mistake in shared:
                yield claim, routed[mistake] + shared[mistake]


def _in_the_sum(judge: Judge) -> Iterator[Suspect]:
    if (weights := judge.routings.unnormalized) is not None:
        yield Claim("not-renormalized", "the top-k weights are not divided by their sum", "routing"), judge.sum(weights)
    if judge.shared is not None:
        yield (
            Claim("shared-expert-missing", "only the routed experts are added", "combine", "shared"),
            judge.routed.right,
        )
        yield Claim("all-zero", "only the shared expert is added", None), judge.shared.right


def _gains(judge: Judge) -> Iterator[Suspect]:
    """By least squares in which every token counts the same, so that a massive one cannot decide alone."""
    output = judge.trial.output
    size = judge.reference.abs().amax(1, keepdim=True)
    weight = (1 / size).where(size > 0, 0.0)
    for part, scaled, rest in _splits(judge):
        style, row = judge.nearest(judge.right)
        for _ in range(_ROUNDS):
            own = scaled[style, row] * weight
            target = (output - (rest[style, row] if isinstance(rest, Tensor) else rest)) * weight
            factor = ((own * target).sum() / own.square().sum()).item()
            style, row = judge.nearest(factor * scaled + rest)
        if math.isfinite(factor):
            source, step = _source_of(judge, factor, part)
            subject = "shared expert's result" if part == "shared" else "result"
            words = f"the {subject} is {factor:.4g} times what it should be, as if {source}"
            yield Claim("gain", words, step, part, fitted=1, factor=factor), factor * scaled + rest


def _source_of(judge: Judge, factor: float, part: str) -> tuple[str, str | None]:
    layer = judge.trial.layer
    scaling = layer.spec.scaling
    sources = [
        (scaling, f"the routed scaling of {scaling:g} is applied {'to it' if part == 'shared' else 'twice'}"),
        (1 / (scaling or 1), f"the routed scaling of {scaling:g} {'divides it' if part == 'shared' else 'is missing'}"),
        (layer.top_k, f"it is multiplied by top_k, {layer.top_k}"),
        (1 / layer.top_k, f"the {layer.top_k} experts are averaged, not summed"),
        *((ranks, f"{ranks} ranks each add all of it, or a scale is off by that factor") for ranks in (2, 4, 8)),
    ]
    for value, words in sources:
        if value != 1 and math.isclose(factor, value, rel_tol=_SAME_FACTOR):
            return words, "combine"
    # A factor on up, on down or on the sum is the same factor, but plain weights have no scales.
    return "a scale were dropped, inverted or applied twice", None if judge.routed.is_quantized else "combine"


def _dropped_rows(judge: Judge) -> Iterator[Suspect]:
    output = judge.trial.output
    kept_miss = (output - judge.right[judge.nearest(judge.right)]).norm(dim=1)
    for part, _, rest in _splits(judge):
        left = torch.zeros_like(judge.right) + rest
        dropped = 2 * (output - left[judge.nearest(left)]).norm(dim=1) < kept_miss
        if tokens := judge.trial.numbered(dropped):
            claim = Claim(
                "rows-dropped", f"nothing is added for {named('token', tokens)}", "combine", part, len(tokens)
            )
            yield claim._replace(tokens=tokens), left.where(dropped[judge.routings.token, None], judge.right)


# Mistakes in the clamp that stay within tolerance, told by the output's last bits.
#
# At a limit of 10, clamping after SiLU moves a value by 4.5e-5, a hundredth of a step of bfloat16. No input makes that
# larger. But it tips one rounding in a hundred, and a kernel whose roundings are all known can be replayed bit for bit.


_MOST_TOKENS = 128
_FEWEST_TOKENS = 8  # that must tell two replays apart, since one flipped code moves a whole row
_MARGIN = 4  # times as many mismatches. The order of a float32 sum leaves some even in the replay that is right


class BitwiseFinding(NamedTuple):
    mistake: Mistake | None  # whose replay the output reproduces
    tokens: tuple[int, ...]  # that show it
    evidence: str
    ruled_out: frozenset[str]  # the faults that would have shown in this way


def read_last_bits(judge: Judge, hidden: Collection[str]) -> BitwiseFinding:
    """`hidden` are the faults that the tolerance would let through on this input."""
    nothing = BitwiseFinding(None, (), "", frozenset())
    routed = judge.routed
    # Engines differ in where they round the sum with a shared expert.
    if judge.shared is not None or not judge.is_linear or routed.experts.works_on_pairs:
        return nothing
    if routed.gate is None or not any(routed.clamped()):
        return nothing
    if not any(mistake.fault in hidden for mistake in CLAMP_MISTAKES):
        return nothing
    # A rarer form is never tried on an output that is within tolerance, so it is hidden too.
    mistakes = [each for each in CLAMP_MISTAKES if each.fault in hidden or not each.typical]
    counts = _mismatches(judge, mistakes)
    if not counts:  # the first tokens reach none of a shard's experts
        return nothing
    correct, mismatches = counts[None], {mistake: counts[mistake] for mistake in mistakes if mistake in counts}
    if matched := [mistake for mistake, own in mismatches.items() if _is_clearly_nearer(own, correct)]:
        mistake = min(matched, key=lambda each: int(mismatches[each].sum()))
        own = mismatches[mistake]
        evidence = (
            f"The error is within tolerance, and shows in the last bits: of {len(own) * judge.trial.x.shape[1]:,} "
            f"values, {int(own.sum()):,} differ from that mistake's replay and {int(correct.sum()):,} from a right one."
        )
        return BitwiseFinding(
            mistake, tuple(judge.trial.numbers[: len(own)][own < correct].tolist()), evidence, frozenset()
        )
    open_faults = {mistake.fault for mistake, own in mismatches.items() if not _is_clearly_nearer(correct, own)}
    return nothing._replace(ruled_out=frozenset({mistake.fault for mistake in mismatches} - open_faults))


def _is_clearly_nearer(one: Tensor, other: Tensor) -> bool:
    return bool(_MARGIN * one.sum() <= other.sum() and (one < other).sum() >= _FEWEST_TOKENS)


def _mismatches(judge: Judge, mistakes: list[Mistake]) -> dict[Mistake | None, Tensor]:
    """How many of each token's values differ from the output, in the arithmetic that comes nearest. None is right."""
    trial = judge.trial
    dtype = torch.bfloat16 if trial.dtype == torch.float32 else trial.dtype  # float32's own last bits are noise
    output = trial.output[:_MOST_TOKENS]
    few = Judge(trial.on_tokens(torch.arange(len(output), device=output.device))).routed
    results: dict[Mistake | None, list[Tensor]] = defaultdict(list)
    run = few.runner
    for expert in run.each():
        for mistake in (None, *mistakes):
            variant = mistake.make(expert) if mistake else expert
            if variant is not None:
                hidden = torch.stack(list(_activations(*run.gate_and_up(variant), variant.spec, dtype)))
                results[mistake].append(run.down(variant, quantized(variant.down, hidden)))
    counts = {}
    weights = few.weights[: len(output), :, None]
    for mistake, pieces in results.items():
        each = few.joined(pieces)[:, few.pair[: len(output)]]
        # A kernel may store each expert's result in 16 bits, before or after the routing weight.
        forms = each * weights, _rounded(each, dtype) * weights, _rounded(each * weights, dtype)
        differing = (torch.cat([form.sum(2) for form in forms]).to(dtype) != output.to(dtype)).sum(2)
        counts[mistake] = differing[differing.sum(1).argmin()]
    return counts


def _activations(gate: Tensor | None, up: Tensor, activation: MoESpec, dtype: torch.dtype) -> Iterator[Tensor]:
    """With each step that a kernel may round. One that rounds SiLU(10) has 10, like the mistake, and is right."""
    exact = activate(gate, up, activation)
    linear = up.clamp(-activation.limit, activation.limit) + (activation.act_fn == "gpt-oss")
    from_rounded_silu = _rounded((exact / linear).where(linear != 0, 0.0), dtype) * linear
    for product in (exact, from_rounded_silu):
        yield product
        yield _rounded(product, dtype)
    yield activate(gate, up, activation, dtype)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()
