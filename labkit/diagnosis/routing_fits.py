"""Which experts, weights and tokens a kernel really used: least squares over the right experts' outputs.

If an output row is a sum of those, the experts are right and the fault lies around them. Every fit here is made on some
channels and judged on the others.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from ..display import named
from ..reference import product
from .faults import partial_sum
from .judge import Claim, Fit, Judge, Suspect

_RIDGE = 1e-6  # keeps the equations solvable when a slot is empty, or a token names an expert twice
_VALUES_AT_ONCE = 2**26
_TINY = torch.finfo(torch.float32).tiny
_NEARLY_ALL = 0.9
_LITTLE = 0.2
_MOST_SEARCHED = 128  # tokens, on each of which every expert is run
_MORE_SOURCES = 16  # that are looked for even where a token should have few
_RANKS = (2, 4, 8, 16, 32)


class Explanation(NamedTuple):
    claim: Claim
    left: float | None = None  # of the median wrong token, where the fit was not made


def least_squares(columns: Tensor, target: Tensor) -> Tensor:
    """[..., n, H] and [..., H] to [..., n]."""
    sizes = columns.norm(dim=-1).clamp(min=_TINY)
    directions = columns / sizes[..., None]
    overlaps = (directions @ directions.mT).cpu().double() + _RIDGE * torch.eye(columns.shape[-2], device="cpu")
    present = (directions @ target[..., None]).cpu().double()
    lengths = torch.linalg.solve_ex(overlaps, present).result  # on the host, sooner than a GPU's solver has loaded
    return (lengths[..., 0].to(target) / sizes).nan_to_num(0.0, 0.0, 0.0)


class Weights:
    """Each token's output as a sum of its own experts' results, the shared expert's, x, and down's biases."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        styles, rows, hidden = judge.right.shape
        self._slots = judge.routings.ids.shape[1]
        every_row = torch.arange(rows, device=judge.right.device)
        step = max(1, _VALUES_AT_ONCE // (2 * hidden * (self._slots + 1)))
        fits = [self._cross_fit(style, some) for style in range(styles) for some in every_row.split(step)]
        values, sizes, predicted = (torch.cat(each).unflatten(0, (styles, rows)) for each in zip(*fits, strict=True))
        self.fit = fit = judge.fit(predicted)
        values, sizes = values[fit.style, fit.row], sizes[fit.style, fit.row]
        self.ids, self._routers = judge.routings.ids[fit.row], judge.routings.weights[fit.row]
        self.wanted = judge.routed.in_the_sum(self._routers)
        self.used, self._others = values[:, : self._slots], values[:, self._slots :]  # [T, k] and the rest
        # What a weight of 1 adds to a row, in units of that row's rounding. A share below 1 reads as anything.
        rounding = judge.strict.whole * judge.trial.output.norm(dim=1, keepdim=True)
        shown = (sizes / rounding.clamp(min=_TINY**0.5)).clamp(max=1e12)
        self._shown, self._others_shown = shown[:, : self._slots], shown[:, self._slots :]

    def _cross_fit(self, style: int, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The even channels predict the odd ones, and the other way round."""
        judge = self.judge
        routed, token = judge.routed, judge.routings.token[rows]
        x, output = judge.trial.x[token].float(), judge.trial.output[token]
        shared = torch.zeros_like(x) if judge.shared is None else judge.shared.right[style, rows]
        parts = [routed.results[style, routed.pair[rows]], shared[:, None], x[:, None]]
        if (bias := routed.experts.down.bias) is not None:
            places = routed.layer._held_ids(judge.routings.ids[rows])
            parts.append(bias[places].float() * (places >= 0)[..., None])
        columns = torch.cat(parts, 1)
        predicted = torch.empty_like(output)
        halves = [least_squares(columns[..., first::2], output[:, first::2]) for first in (0, 1)]
        for first, values in zip((1, 0), halves, strict=True):
            predicted[:, first::2] = (values[..., None] * columns[..., first::2]).sum(1)
        return (halves[0] + halves[1]) / 2, columns.norm(dim=2), predicted

    @cached_property
    def _certain(self) -> Tensor:
        return self.wanted.abs() * self._shown > 1

    @property
    def lacks_shared_expert(self) -> bool:
        return self.judge.shared is not None and bool(self._others[:, 0].median().abs() < _LITTLE)

    def losses(self) -> Iterator[Suspect]:
        """Experts, or single rows of theirs, that add nothing."""
        judge, routings = self.judge, self.judge.routings
        lost = self._certain & (self.used / self.wanted < 0.5)
        if not lost.any():
            return
        count = int(self.ids.max()) + 1
        lost_of, kept_of = (self.ids[each].bincount(minlength=count) for each in (lost, self._certain & ~lost))
        if experts := tuple((lost_of > kept_of).nonzero().flatten().tolist()):
            yield from self._without(experts)
        if not (kept_of * lost_of).any():
            return
        tokens, experts = judge.trial.numbered(lost.any(1)), tuple(self.ids[lost].unique().tolist())
        fault, words, step = self._describe_loss(lost, named("expert", experts))
        claim = Claim(fault, f"{words}, which hits {named('token', tokens)}", step, "routed", int(lost.sum()))
        lost_ids = self.ids.where(lost, -1)[routings.token]
        dropped = (routings.ids[:, :, None] == lost_ids[:, None]).any(2)
        yield claim._replace(tokens=tokens, experts=experts), judge.sum(routings.weights.masked_fill(dropped, 0))

    def _without(self, experts: tuple[int, ...]) -> Iterator[Suspect]:
        """Under expert parallelism a rank's shared expert is whole, divided by the ranks, or cut among them."""
        judge, routings = self.judge, self.judge.routings
        words = f"nothing is added by {named('expert', experts)}"
        if home := self._as_one_rank(experts):
            words += f", as on rank {home[0]} of {home[1]} before an expert-parallel reduction"
        claim = Claim("expert-missing", words, "routing", "routed", len(experts), experts=experts)
        weights = routings.weights.masked_fill(torch.isin(routings.ids, self.ids.new_tensor(experts)), 0)
        yield claim, judge.sum(weights)
        if home and judge.shared:
            claim = claim._replace(words=f"{words}, with that rank's part of the shared expert", part="both")
            for shared in (judge.shared.right / home[1], *judge.shared.replay([partial_sum(*home)]).values()):
                yield claim, judge.routed.total(weights) + shared

    def _as_one_rank(self, missing: tuple[int, ...]) -> tuple[int, int] | None:
        """The rank that holds all the other experts, and the number of ranks."""
        experts = self.judge.trial.layer.num_experts
        present = sorted(set(self.ids[self._certain].tolist()) - set(missing))
        for ranks in (each for each in reversed(_RANKS) if present and experts % each == 0 and 2 * each <= experts):
            if len(homes := {expert * ranks // experts for expert in present}) == 1:
                return min(homes), ranks
        return None

    def _describe_loss(self, lost: Tensor, experts: str) -> tuple[str, str, str]:
        kept, hit = self._certain & ~lost, lost.any(1)
        token = torch.arange(len(lost), device=lost.device)[:, None].expand_as(lost)
        last_kept = token.new_full((int(self.ids.max()) + 1,), -1).scatter_reduce(
            0, self.ids[kept], token[kept], "amax"
        )
        if (token[lost] > last_kept[self.ids[lost]]).all():
            words = f"the last rows of {experts} are left out, as by a full buffer or tiles that a GEMM's grid misses"
            return "rows-dropped", words, "routing"
        if not (kept.any(0) & lost.any(0)).any():
            slots = named("slot", lost.any(0).nonzero().flatten().tolist())
            return "slots-dropped", f"the sum over a token's experts leaves out {slots}", "combine"
        if (kept.sum(1) <= 1).all() and hit.float().mean() > _NEARLY_ALL:
            return "slots-dropped", "each token keeps one expert's result, as if a store replaced an add", "combine"
        return "rows-dropped", f"some rows of {experts} are lost in the dispatch or the combine", "routing"

    def explain(self, wrong: Tensor) -> Explanation | None:
        """If the right experts make up every wrong token."""
        judge = self.judge
        if not explains(judge, self.fit.comparison.row_errors.to(wrong.device)[wrong], wrong):
            return None
        expected = torch.zeros_like(self._others)
        expected[:, 0] = 1  # the shared expert
        off = (((self._others - expected).abs() * self._others_shown)[wrong] > 2).float().mean(0) > 0.5
        if off[1]:
            words = f"{self._others[wrong, 1].median():.3g} times x is added, as by a residual or a reused buffer"
            claim = Claim("input-added", words, "combine")
        elif off[2:].any():
            words = "down's bias has another weight than the rest of its expert, as if added after the routing weight"
            claim = Claim("wrong-bias", words, "down")
        elif off[0] and self._are(self.wanted, wrong):
            words = "the shared expert has another weight for each token: look at its gate"
            claim = Claim("wrong-routing-weights", words, "combine", "shared")
        else:
            claim = self._describe_weights(wrong)
        return Explanation(claim, self.fit.comparison.row_errors[wrong.cpu()].median().item())

    def _are(self, weights: Tensor, tokens: Tensor, used: Tensor | None = None) -> bool:
        miss = ((self.used if used is None else used) - weights) * self._shown
        return bool((miss[tokens].norm(dim=1) <= 2).float().mean() >= _NEARLY_ALL)

    def _describe_weights(self, wrong: Tensor) -> Claim:
        trial, used, wanted = self.judge.trial, self.used, self.wanted
        scaling, slots = trial.layer.spec.scaling, self._slots
        factors = (used / wanted).where(self._certain, torch.nan)
        by_rank = wanted.argsort(1).argsort(1)
        biased = self._with_selection_bias()
        forms = [
            ("are not applied", "combine", torch.ones_like(wanted)),
            ("are not applied, but for their scaling", "combine", torch.full_like(wanted, scaling)),
            ("are replaced by a plain mean", "combine", torch.full_like(wanted, scaling / slots)),
            ("are applied twice", "combine", wanted * self._routers),
            ("are divided by their sum", "routing", wanted / wanted.sum(1, keepdim=True)),
            *(("have the selection bias in them, which only steers the choice", "routing", each) for each in biased),
            ("are all the first slot's", "combine", wanted[:, :1]),
            ("are all the first token's", "combine", wanted[:1]),
            ("are read with tokens and slots transposed", "combine", wanted.reshape(slots, -1).T),
            ("are stored with tokens and slots transposed", "combine", wanted.T.reshape(-1, slots)),
            (
                "count a whole number of times: some rows are added again",
                "combine",
                wanted * factors.round().nan_to_num(1),
            ),
            *(
                ("are those of a neighbouring token or slot", "combine", wanted.roll(by))
                for by in (1, -1, slots, -slots)
            ),
        ]
        for words, step, weights in forms:
            if self._are(weights, wrong):
                return Claim("wrong-routing-weights", f"the routing weights {words}", step, "routed")
        if self._are(wanted, wrong, used.sort(1).values.gather(1, by_rank)):
            words = "each token has the right weights, but not in the order of its ids"
            return Claim("wrong-routing-weights", words, "routing", "routed")
        if claim := self._factor_of_each_expert(factors, wrong):
            return claim
        token = int(wrong.nonzero()[0])
        has, wants = (", ".join(f"{value:.3g}" for value in each[token].tolist()) for each in (used, wanted))
        words = f"the right experts have other weights: token {int(trial.numbers[token])} has {has} for {wants}"
        if trial.layer.spec.weight_on_input:
            words = f"the weights are wrong: token {int(trial.numbers[token])}'s experts add {has} times their share"
        # A router's weights keep their order or their sum. Those that are read from the wrong place keep neither.
        in_order = (used.argmax(1) == wanted.argmax(1))[wrong].float().mean() >= _NEARLY_ALL
        same_sum = torch.isclose(used.sum(1), wanted.sum(1), rtol=0.02)[wrong].float().mean() >= _NEARLY_ALL
        step = "routing" if trial.has_router and (in_order or same_sum) else "combine"
        if trial.rounds_activations and not same_sum:
            return Claim("unknown", f"{words}. A wrong scale of down's input, per token, would do the same", None)
        return Claim("wrong-routing-weights", words, step, "routed")

    def _with_selection_bias(self) -> Iterator[Tensor]:
        layer, scores = self.judge.trial.layer, self.judge.routings.unnormalized
        if (bias := layer.extras.get("selection_bias")) is not None:
            weights = (self._routers if scores is None else scores[self.fit.row]) + layer.spec.scaling * bias[self.ids]
            yield weights if scores is None else layer.spec.scaling * weights / weights.sum(1, keepdim=True)

    def _factor_of_each_expert(self, factors: Tensor, wrong: Tensor) -> Claim | None:
        ids, count = self.ids.clamp(min=0), int(self.ids.max()) + 1
        trust = (self.wanted * self._shown).square().where(self._certain, 0.0).flatten()
        sums = [
            trust.new_zeros(count).index_add(0, ids.flatten(), each)
            for each in (trust * factors.nan_to_num().flatten(), trust)
        ]
        each_has = (sums[0] / sums[1]).nan_to_num(1.0)
        if self._certain.sum() < 2 * (sums[1] > 0).sum() or not self._are(self.wanted * each_has[ids], wrong):
            return None
        experts = tuple(((each_has - 1).abs() > 2 * self.judge.strict.whole).nonzero().flatten().tolist())
        some = each_has[list(experts)] if experts else each_has
        low, high = f"{some.min():.3g}", f"{some.max():.3g}"
        words = f"each expert is right but for a factor of its own, {low} to {high}"
        if experts and low == high:
            words = f"the output of {named('expert', experts)} is right but for a factor of {low}"
        if self.judge.routed.is_quantized:
            words += ": look at the scale that down, or else up, has for a whole expert"
            return Claim("wrong-scales", words, "down", "routed", experts=experts)
        return Claim("wrong-routing-weights", words, "combine", "routed", experts=experts)


def explains(judge: Judge, left: Tensor, wrong: Tensor) -> bool:
    """Whether a fit for each token has left only rounding. `left` is of the tokens that it was made for."""
    limits = judge.limits
    usual = limits.whole if limits.median_row is None else 2 * limits.median_row
    error = judge.correct.comparison.row_errors[wrong.cpu()].median().item()
    left = left.nan_to_num(torch.inf)
    return bool(left.median() <= min(usual, error / 2) and (left <= limits.worst_row).float().mean() >= _NEARLY_ALL)


def other_sources(judge: Judge, fit: Fit, wrong: Tensor) -> Explanation | None:
    """Look for each wrong row among all experts' results for its token, and then for the other tokens too."""
    routed, trial = judge.routed, judge.trial
    hidden, held = trial.output.shape[1], routed.experts.up.experts
    most = max(1, min(_MOST_SEARCHED, 2 * _VALUES_AT_ONCE // (held * hidden)))
    first = max(0, min(int(wrong.nonzero()[0]) - most // 8, len(wrong) - most))  # a mixed-up token is mostly near
    window = torch.arange(first, min(first + most, len(wrong)), device=wrong.device)
    tokens = window[wrong[window]]
    style = int(fit.style.bincount().argmax())
    table = routed.every_expert(window, style)  # [n, E, H]
    own = routed.layer._held_ids(judge.routings.ids[fit.row[tokens]])
    # Each source is one expert's result for one token. The shared expert is -1, and the last source is zero.
    sources = [table.flatten(0, 1), routed.results[style, :-1]]
    of_token = [window.repeat_interleave(held), routed.token]
    of_place = [torch.arange(held, device=wrong.device).repeat(len(window)), routed.place]
    target = trial.output[tokens]
    if judge.shared is not None:
        sources.append(judge.shared.right[style, : len(wrong)])
        of_token.append(torch.arange(len(wrong), device=wrong.device))
        of_place.append(torch.full_like(of_token[-1], -1))
        target = target - sources[-1][tokens]
    token, place = (torch.cat([*each, each[0].new_full((1,), -1)]) for each in (of_token, of_place))
    results = torch.cat([*sources, target.new_zeros(1, hidden)])
    is_own = token == tokens[:, None]
    start = ((tokens - first)[:, None] * held + own).where(own >= 0, len(results) - 1)
    for allowed in (is_own, torch.ones_like(is_own)):
        chosen, shares, left = _pursue(results, target, start, allowed)
        size = trial.output[tokens].norm(dim=1)
        if explains(judge, left / size, wrong):
            present = (shares > 2 * judge.strict.whole * size[:, None]) & (place[chosen] >= 0)
            claim = _describe_sources(judge, tokens, own, token[chosen], place[chosen].where(present, -1))
            return claim and Explanation(claim, (left / size).median().item())
    return None


def _pursue(sources: Tensor, target: Tensor, chosen: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Orthogonal matching pursuit: each row's sources, the size of their shares, and what they leave unexplained."""
    seen = torch.arange(target.shape[1], device=target.device) % 4 != 0
    known, goal = sources[:, seen], target[:, seen]
    directions = torch.nn.functional.normalize(known, dim=1, eps=_TINY)
    values = least_squares(known[chosen], goal)
    for _ in range(min(max(2 * chosen.shape[1] + 2, _MORE_SOURCES), goal.shape[1] // 6)):
        miss = goal - (values[..., None] * known[chosen]).sum(1)
        chosen = torch.cat([chosen, (product(miss, directions).abs() * allowed).argmax(1, keepdim=True)], 1)
        values = least_squares(known[chosen], goal)
    left = (target - (values[..., None] * sources[chosen]).sum(1))[:, ~seen].norm(dim=1) * 2  # as if of all channels
    return chosen, values.abs() * sources[chosen].norm(dim=2), left


def _describe_sources(judge: Judge, tokens: Tensor, own: Tensor, token: Tensor, place: Tensor) -> Claim | None:
    """`token` and `place` say what makes up each of the `tokens`, whose experts should be `own`."""
    trial, layer = judge.trial, judge.trial.layer
    foreign = (place >= 0) & (token != tokens[:, None])
    is_own_expert = (place[:, :, None] == own[:, None]).any(2)
    if foreign.any(1).float().mean() > 0.5:
        row, column = foreign.nonzero()[0].tolist()
        one, other = trial.numbers[tokens[row]], trial.numbers[token[row, column]]
        theirs = layer._held_ids(judge.routings.ids[token.clamp(min=0)])
        is_their_expert = (place[:, :, None] == theirs).any(2)
        if (is_own_expert & foreign).sum() > (is_their_expert & foreign).sum():
            words = f"a token's experts read another row of x: token {one} gets that of token {other}"
            return Claim("wrong-tokens", words, "gate-up")
        words = f"results go to the wrong rows of the output: token {one} gets those of token {other}"
        return Claim("wrong-tokens", words, "combine")
    numbers = layer._origin.held or range(layer.num_experts)
    absent: Counter[int] = Counter()
    trades: Counter[tuple[int, int]] = Counter()
    for wanted, used in zip(own.tolist(), place.tolist(), strict=True):
        gone, come = ({numbers[each] for each in set(a) - set(b) - {-1}} for a, b in ((wanted, used), (used, wanted)))
        absent.update(gone)
        trades.update((old, new) for old in gone for new in come)
    if not ((place >= 0) & ~is_own_expert).any():
        return None
    words = "the experts are right in themselves, but tokens go to others than they should"
    if not absent:
        usual = median_low(len(set(used) - {-1}) for used in place.tolist())
        words = f"tokens also go to experts that they are not routed to: {usual} in all"
    shifts = Counter(((new - old) % len(numbers) for old, new in trades.elements()))
    if trades:
        (old, new), times = trades.most_common(1)[0]
        shift, shifted = shifts.most_common(1)[0]
        if len(absent) > 2 and shifted > absent.total() / 2 and shifted > 2 * shifts.total() / len(numbers):
            upwards = sum(count for (before, after), count in trades.items() if after - before == shift)
            offset = f"+ {shift}" if 2 * upwards >= shifted else f"- {len(numbers) - shift}"
            words = f"expert e {offset} is computed in place of expert e"
        elif times > max(1, absent[old] / 2):
            words = f"expert {new} is computed in place of expert {old}" + ", and so on" * (len(absent) > 1)
    return Claim("wrong-experts", words, "routing", "routed", experts=tuple(sorted(absent)))
