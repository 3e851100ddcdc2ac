"""Every explanation that is tried: a fault, where it was made, and the replay that follows from it."""

import math
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..reference import activate
from ..spec import MoESpec
from .faults import CLAMP_MISTAKES, MISTAKES
from .replay import Expert, Fit, Judge, Mistake, Runner, take_expert, weighted
from .results import named

_VALUES_AT_ONCE = 2**28  # in the replays of one pass over the experts
_ROUNDS = 3  # of a search whose steps depend on each other
_SAME_FACTOR = 0.02
_RIDGE = 1e-3  # keeps the equations solvable when a slot is empty, or a token names an expert twice
_PLANTED_GAIN = 1.1
_MESH = 2  # times the limit for a row, so that a near miss gets through too
_LEAST_LEFT_OF_A_ROW = 1e-4  # below this, float32's own rounding would decide


class Claim(NamedTuple):
    fault: str
    words: str
    part: str  # "routed", "shared" or "both"
    fitted: int = 0  # how many numbers were read off the output, a rarer form counting as one: the fewer, the simpler
    factor: float | None = None
    tokens: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()


Suspect = tuple[Claim, Tensor]


def typical_suspects(judge: Judge) -> Iterator[Suspect]:
    """Each fault that has a fixed replay, in its usual form. They also tell which faults an input can show."""
    yield from _in_the_experts(judge, [mistake for mistake in MISTAKES if mistake.typical])
    yield from _in_the_sum(judge)


def fitted_suspects(judge: Judge) -> Iterator[Suspect]:
    """The faults whose factor, tokens or experts are read off the output."""
    yield from _gains(judge)
    yield from _dropped_rows(judge)
    yield from _missing_experts(judge)
    yield from _dropped_tails(judge)


def rare_suspects(judge: Judge, honest: Fit, faults: Container[str]) -> Iterator[Suspect]:
    """Other forms of the same faults, such as in one matrix alone. They are many, so the worst token sifts them."""
    rare = [each for each in MISTAKES if not each.typical and each.fault in faults]
    sieve = Judge(judge.trial.on_tokens(honest.comparison.row_errors.argmax()[None]))
    most = _MESH * judge.limits.worst_row
    near = {claim.words for claim, replay in _in_the_experts(sieve, rare) if _error(sieve, replay) <= most}
    yield from _in_the_experts(judge, [each for each in rare if each.words in near])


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
    sizes = right.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    largest_shares = {}
    for number, use in routed.uses.items():
        if (own := use.rows < len(right)).any():
            shares = weighted(use, use.result[:1], routed.weights)[0, own].norm(dim=1) / sizes[use.rows[own]]
            largest_shares[number] = shares.max().item()
    if not largest_shares or len(largest_shares) < routed.experts.gate.experts:
        return right
    faintest = min(largest_shares, key=largest_shares.__getitem__)
    return judge.own_rows(routed.total(routed.weights, [faintest]) + _shared(judge))


def _error(judge: Judge, replay: Tensor) -> float:
    return judge.fit(replay).comparison.row_errors.max().item()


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
    at_once = max(1, _VALUES_AT_ONCE // judge.right.numel())
    for start in range(0, len(mistakes), at_once):
        batch = mistakes[start : start + at_once]
        routed = judge.routed.replay(batch)
        shared = {} if judge.shared is None else judge.shared.replay(batch)
        for mistake in batch:
            claim = Claim(mistake.fault, mistake.words, "both", fitted=int(not mistake.typical))
            if mistake in routed:
                yield claim._replace(part="routed"), routed[mistake] + _shared(judge)
            if mistake in shared:
                yield claim._replace(part="shared"), judge.routed.right + shared[mistake]
            if mistake in routed and mistake in shared:
                yield claim, routed[mistake] + shared[mistake]


def _in_the_sum(judge: Judge) -> Iterator[Suspect]:
    if (weights := judge.routings.unnormalized) is not None:
        claim = Claim("not-renormalized", "the top-k weights are not divided by their sum", "routed")
        yield claim, judge.routed.total(weights) + _shared(judge)
    if judge.shared is not None:
        yield (
            Claim("shared-expert-missing", "only the routed experts are added", "shared"),
            judge.routed.right,
        )
        yield Claim("all-zero", "only the shared expert is added", "routed"), judge.shared.right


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
            words = f"the result is {factor:.4g} times what it should be{_source_of(judge, factor)}"
            yield Claim("gain", words, part, fitted=1, factor=factor), factor * scaled + rest


def _source_of(judge: Judge, factor: float) -> str:
    layer = judge.trial.layer
    scaling = layer.spec.scaling
    sources = [
        (scaling, f"the routed scaling of {scaling:g} is applied twice"),
        (1 / scaling if scaling else 1, f"the routed scaling of {scaling:g} is missing"),
        (layer.top_k, f"it is multiplied by top_k, {layer.top_k}"),
        (1 / layer.top_k, f"the {layer.top_k} experts are averaged, not summed"),
    ]
    likely = [words for value, words in sources if value != 1 and math.isclose(factor, value, rel_tol=_SAME_FACTOR)]
    return f", as if {likely[0]}" if likely else ", as if a scale were dropped, inverted or applied twice"


def _dropped_rows(judge: Judge) -> Iterator[Suspect]:
    output = judge.trial.output
    kept_miss = (output - judge.right[judge.nearest(judge.right)]).norm(dim=1)
    for part, _, rest in _splits(judge):
        left = torch.zeros_like(judge.right) + rest
        dropped = 2 * (output - left[judge.nearest(left)]).norm(dim=1) < kept_miss
        if tokens := judge.trial.numbered(dropped):
            claim = Claim("rows-dropped", f"nothing is added for {named('token', tokens)}", part, len(tokens))
            yield claim._replace(tokens=tokens), left.where(dropped[judge.routings.token, None], judge.right)


def _missing_experts(judge: Judge) -> Iterator[Suspect]:
    """Take each expert out, or put it back, whenever that brings its tokens nearer to the output."""
    routed, token = judge.routed, judge.routings.token
    # A row is judged by what is left of it, in which an expert of little weight may count for much.
    whole = judge.reference.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny / _LEAST_LEFT_OF_A_ROW)
    size = judge.trial.output.norm(dim=1).clamp(_LEAST_LEFT_OF_A_ROW * whole, whole)[token, None]
    miss = (judge.right[0] - judge.trial.output[token]) / size
    errors = miss.square().sum(1)
    worthwhile = judge.strict.whole**2
    missing: set[int] = set()
    for _ in range(_ROUNDS):
        before = set(missing)
        for number, use in routed.uses.items():
            rows, index = use.rows.unique(return_inverse=True)  # a token may name an expert twice
            share = weighted(use, use.result[:1], routed.weights)[0] / size[use.rows]
            changed = miss[rows].index_add_(0, index, share, alpha=1 if number in missing else -1)
            tried = errors.index_copy(0, rows, changed.square().sum(1))
            if (judge.least_by_token(errors) - judge.least_by_token(tried))[use.tokens].sum() > worthwhile:
                missing ^= {number}
                miss[rows], errors = changed, tried
        if missing == before:
            break
    if missing:
        yield _without_experts(judge, tuple(sorted(missing)))


def _without_experts(judge: Judge, experts: tuple[int, ...]) -> Suspect:
    """A tie in simplicity goes to dropped rows, which come first."""
    claim = Claim("expert-missing", f"nothing is added by {named('expert', experts)}", "routed", len(experts))
    return claim._replace(experts=experts), judge.routed.total(judge.routed.weights, experts) + _shared(judge)


def _dropped_tails(judge: Judge) -> Iterator[Suspect]:
    """Experts that leave out their last tokens, as a ragged last tile or a full buffer does."""
    routings, count = judge.routings, len(judge.reference)
    losses = _votes_for_loss(judge)
    dropped = torch.zeros_like(routings.ids, dtype=torch.bool)
    for number in judge.routed.uses:
        tokens, slots = torch.where(routings.ids[:count] == number)
        votes = losses[tokens, slots].flip(0).cumsum(0).flip(0)  # for a cut before each token
        if len(votes) and votes.max() > 0:
            dropped |= (routings.ids == number) & (routings.token >= tokens[votes.argmax()])[:, None]
    if tokens_hit := judge.trial.numbered(dropped[:count].any(1)):
        experts = tuple(routings.ids[:count][dropped[:count]].unique().tolist())
        if set(experts).isdisjoint(routings.ids[:count][~dropped[:count]].tolist()):  # every row of theirs is lost
            yield _without_experts(judge, experts)
        words = f"the last rows of {named('expert', experts)} are left out, which hits {named('token', tokens_hit)}"
        claim = Claim("rows-dropped", words, "routed", int(dropped[:count].sum()), tokens=tokens_hit, experts=experts)
        yield claim, judge.routed.total(routings.weights.masked_fill(dropped, 0)) + _shared(judge)


def _votes_for_loss(judge: Judge) -> Tensor:
    """[T, k]: from -1 where the output surely has an expert's share to 1 where it surely lacks it.

    Least squares on the reference's routing fits what was kept. Fitting what was lost would drown the small shares of
    a token that lost its large one.
    """
    routed, (count, hidden) = judge.routed, judge.reference.shape
    shares = judge.reference.new_zeros(count, routed.weights.shape[1], hidden)
    for use in routed.uses.values():
        own = use.rows < count
        shares[use.rows[own], use.slots[own]] = weighted(use, use.result[:1], routed.weights)[0, own]
    directions = torch.nn.functional.normalize(shares, dim=2, eps=torch.finfo(torch.float32).tiny)
    overlaps = directions @ directions.mT + _RIDGE * torch.eye(shares.shape[1], device=shares.device)
    output = judge.trial.output
    shared = 0.0 if judge.shared is None else judge.own_rows(judge.shared.right)
    present = directions @ (output - shared)[..., None]
    lengths = torch.linalg.solve(overlaps.cpu(), present.cpu())  # quicker than loading a GPU's solver
    sizes = shares.norm(dim=2)
    kept = lengths[..., 0].to(shares.device) / sizes
    # A share that is lost in its row's rounding reads as anything, and must not outvote one that shows.
    certainty = (sizes / (judge.strict.whole * output.norm(dim=1, keepdim=True))).clamp(max=1)
    return (certainty * (1 - 2 * kept.clamp(0, 1))).nan_to_num(0.0)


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
    if judge.shared is not None or not routed.clamped_gates + routed.clamped_ups:
        return nothing
    if not any(mistake.fault in hidden for mistake in CLAMP_MISTAKES):
        return nothing
    # A rarer form is never tried on an output that is within tolerance, so it is hidden too.
    mistakes = [each for each in CLAMP_MISTAKES if each.fault in hidden or not each.typical]
    counts = _mismatches(judge, mistakes)
    if not counts:  # the first tokens reach none of a shard's experts
        return nothing
    honest, mismatches = counts[None], {mistake: counts[mistake] for mistake in mistakes if mistake in counts}
    if matched := [mistake for mistake, own in mismatches.items() if _is_clearly_nearer(own, honest)]:
        mistake = min(matched, key=lambda each: int(mismatches[each].sum()))
        own = mismatches[mistake]
        evidence = (
            f"The error is within tolerance, and shows in the last bits: of {len(own) * judge.trial.x.shape[1]:,} "
            f"values, {int(own.sum()):,} differ from that mistake's replay and {int(honest.sum()):,} from a right one."
        )
        return BitwiseFinding(
            mistake, tuple(judge.trial.numbers[: len(own)][own < honest].tolist()), evidence, frozenset()
        )
    open_faults = {mistake.fault for mistake, own in mismatches.items() if not _is_clearly_nearer(honest, own)}
    return nothing._replace(ruled_out=frozenset({mistake.fault for mistake in mismatches} - open_faults))


def _is_clearly_nearer(one: Tensor, other: Tensor) -> bool:
    return bool(_MARGIN * one.sum() <= other.sum() and (one < other).sum() >= _FEWEST_TOKENS)


def _mismatches(judge: Judge, mistakes: list[Mistake]) -> dict[Mistake | None, Tensor]:
    """How many of each token's values differ from the output, in the arithmetic that comes nearest. None is right."""
    trial, routed = judge.trial, judge.routed
    dtype = torch.bfloat16 if trial.dtype == torch.float32 else trial.dtype  # float32's own last bits are noise
    output = trial.output[:_MOST_TOKENS]
    sums: dict[Mistake | None, Tensor] = {}
    for use in routed.uses.values():
        kept = use.rows < len(output)
        rows = use.rows[kept]
        if not len(rows):
            continue
        weights = routed.weights[rows, use.slots[kept], None]
        expert = take_expert(routed.experts, use.place)
        run = Runner(routed.experts, trial.x[rows], routed.arithmetic)
        variants: dict[Mistake | None, Expert | None] = {None: expert, **{each: each.make(expert) for each in mistakes}}
        for mistake, variant in variants.items():
            if variant is None:
                continue
            hidden = torch.stack(list(_activations(*run.gate_and_up(variant), variant.spec, dtype)))
            results = run.down(variant, hidden)
            # A kernel may store each expert's result in 16 bits, before or after the routing weight.
            shares = torch.cat(
                [results * weights, _rounded(results, dtype) * weights, _rounded(results * weights, dtype)]
            )
            if mistake not in sums:
                sums[mistake] = output.new_zeros(len(shares), *output.shape)
            sums[mistake].index_add_(1, rows, shares)
    counts = {mistake: (replays.to(dtype) != output.to(dtype)).sum(2) for mistake, replays in sums.items()}
    return {mistake: each[each.sum(1).argmin()] for mistake, each in counts.items()}


def _activations(gate: Tensor, up: Tensor, activation: MoESpec, dtype: torch.dtype) -> Iterator[Tensor]:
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
