"""What went wrong inside the experts: a fitted activation, factors for channels, and where the error comes from.

The output is linear in what enters down, and in factors on what leaves it. Those fits are made on three tokens of four,
and judged on the fourth. Factors that each token has to itself are fitted on three channels of four.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ..display import named
from ..formats.fp8 import Fp8
from ..formats.tensor import SCALE_BLOCKS
from ..reference import activate, product
from ..spec import ROLES
from .faults import AVERAGED_SCALES
from .judge import Claim, Fit, Judge, Part
from .routing_fits import Explanation, least_squares

_MOST_TOKENS = 256
_FEWEST_TOKENS = 8
_FEW_TOKENS = 16  # for the fits that take a replay, or a column of H values for every group of every slot
_MOST_KEPT = 2**30  # weights of down that stay dequantized between the steps of a fit
_MOST_IN_TERMS = 2**26  # values
_MOST_LEFT = 0.25  # of the error
_STEPS = 40
_KNOTS = 21
_TINY = torch.finfo(torch.float32).tiny
_FAINT = 0.25  # of the right size
_LOST = 0.2  # of a channel
_NEWTON_STEPS = 6
_SURE = 4  # standard errors


class _Term(NamedTuple):
    """values * parameters[which], each [n, k, N] once broadcast."""

    values: Tensor
    which: Tensor


class _Sample:
    """Some wrong tokens. Each is divided by its size, so that a massive one cannot decide alone."""

    def __init__(self, judge: Judge, fit: Fit, wrong: Tensor, part: Part) -> None:
        tokens = wrong.nonzero().flatten()
        tokens = tokens[:: math.ceil(len(tokens) / _MOST_TOKENS)]
        rows, style = fit.row[tokens], fit.style[tokens]
        output, right = judge.trial.output[tokens], judge.right[style, rows]
        other = judge.shared if part is judge.routed else judge.routed
        # Any fit that gives next to nothing would explain a faint output, so that is brought to the right size first.
        gain = (output.norm(dim=1) / right.norm(dim=1)).nanmedian().item()
        self.gain = gain if other is None and 0 < gain < _FAINT else 1.0
        output = output / self.gain
        size = torch.maximum(output.norm(dim=1), right.norm(dim=1)).clamp(min=_TINY)[:, None]
        pair = part.pair[rows]
        held = pair < len(part.token)
        inside = pair.where(held, 0)
        self.part, self.tokens = part, tokens
        self.judge, self.spec, self.x = judge, part.experts.spec, judge.trial.x[tokens].float()
        self.error = (output - right) / size  # [n, H]
        self.weights = (part.in_the_sum(part.weights[rows]) * held / size)[..., None]  # [n, k, 1]
        self.places = part.place[inside]  # [n, k]
        self.gate, self.up = None if part.gate is None else part.gate[inside], part.up[inside]  # [n, k, I]
        self.hidden = activate(self.gate, self.up, self.spec)
        self.shares = self.weights * part.results[style[:, None], pair]  # [n, k, H]
        self.rest = None if other is None else other.right[style, rows] / size  # of the layer

        places, self._order = self.places.flatten().sort()
        self.used, self._counts = (each.tolist() for each in places.unique_consecutive(return_counts=True))
        down = part.experts.down
        fits = len(self.used) * down.rows * down.columns <= _MOST_KEPT
        self.down: Callable[[int], Tensor] = cache(down.matrix) if fits else down.matrix
        # A fit cannot know how a changed activation is quantized, which adds this much twice over.
        self.quantized = down.act_quant.apply(self.hidden.flatten(0, 1)).view_as(self.hidden)
        self.floor = 2 * self.forward(self.weights * (self.quantized - self.hidden)).norm(dim=1).median().item()
        self.seen = torch.arange(output.shape[1], device=output.device) % 4 != 0  # by a fit for each token

    def forward(self, hidden: Tensor) -> Tensor:
        """[n, k, I] through each slot's down, and summed: [n, H]."""
        return self.each_slot(hidden).sum(1)

    def each_slot(self, hidden: Tensor) -> Tensor:
        return self._by_expert(hidden, self.down)

    def backward(self, rows: Tensor) -> Tensor:
        """Its transpose."""
        return self._by_expert(rows[:, None].expand(-1, self.places.shape[1], -1), lambda place: self.down(place).T)

    def _by_expert(self, values: Tensor, matrix: Callable[[int], Tensor]) -> Tensor:
        groups = values.flatten(0, 1)[self._order].split(self._counts)
        results = torch.cat([group @ matrix(place).T for place, group in zip(self.used, groups, strict=True)])
        return torch.empty_like(results).index_copy_(0, self._order, results).unflatten(0, self.places.shape)

    def solve(
        self, terms: Sequence[_Term], count: int, *, before_down: bool, channels: Tensor | float = 1.0
    ) -> tuple[Tensor, float] | None:
        """The parameters whose terms explain the error in a mask of `channels`, and what they leave of it."""
        fitted = (torch.arange(len(self.error), device=self.error.device) % 4 != 0)[:, None]
        places = [term.which.expand_as(term.values).flatten() for term in terms]

        def gather(each: Callable[[Tensor], Tensor]) -> Tensor:
            sums = self.error.new_zeros(count)
            for term, place in zip(terms, places, strict=True):
                sums.index_add_(0, place, each(term.values).flatten())
            return sums

        def apply(parameters: Tensor) -> Tensor:
            spread = _evaluate(terms, parameters)
            return channels * (self.forward(spread) if before_down else spread.sum(1))

        def gradient_of(miss: Tensor) -> Tensor:
            back = self.backward(miss * fitted) if before_down else (miss * fitted)[:, None]
            return gather(lambda values: values * back)

        def left_in(miss: Tensor) -> float:
            return miss[~fitted[:, 0]].norm(dim=1).quantile(0.6).item()

        energy = gather(lambda values: values.square() * fitted[..., None])
        scale = (1 / energy).where(energy > 1e-12 * energy.max(), 0.0)
        parameters, direction, miss = torch.zeros_like(scale), torch.zeros_like(scale), channels * self.error
        history, last = [left_in(miss)], scale.new_ones(())
        for step in range(_STEPS):  # conjugate gradients
            gradient = gradient_of(miss)
            progress = (gradient * scale) @ gradient
            direction, last = gradient * scale + progress / last * direction, progress
            change = apply(direction)
            length = progress / (change * fitted).square().sum()
            if not length.isfinite():
                break
            parameters, miss = parameters + length * direction, miss - length * change
            history.append(left_in(miss))
            if step >= 3 and history[-1] > 0.95 * history[-5]:
                break
        error, left = history[0], history[-1]
        most = min(error / 2, max(_MOST_LEFT * error, self.floor, self.judge.strict.whole))
        return (parameters, left) if left <= most else None

    def left_unseen(self, miss: Tensor, most: float) -> float | None:
        """What a fit for each token leaves in the channels that it has not seen, if that is little enough."""
        error, left = (2 * each[:, ~self.seen].norm(dim=1).nan_to_num(torch.inf) for each in (self.error, miss))
        holds = left.quantile(0.75, interpolation="lower") <= min(most, error.median() / 2)
        return left.median().item() if holds else None


def _evaluate(terms: Sequence[_Term], parameters: Tensor) -> Tensor:
    first, *others = (term.values * parameters[term.which] for term in terms)
    return sum(others, first)


def inside_the_experts(judge: Judge, fit: Fit, wrong: Tensor) -> Explanation | None:
    """The fit with the fewest parameters that holds; or else only the step."""
    if wrong.sum() < _FEWEST_TOKENS or not len(judge.routed.token):
        return None
    parts = {"routed": judge.routed, "shared": judge.shared}
    samples = {name: _Sample(judge, fit, wrong, part) for name, part in parts.items() if part}
    vague = None
    fits = _activation, _channel_factors, _lost_in_both_gemms, _weight_block_factors, _input_factors, _block_factors
    for explain in (*fits, _gemm_at_fault):
        for name, sample in samples.items():
            if found := explain(sample):
                words = f"in the shared expert, {found.claim.words}" if name == "shared" else found.claim.words
                found = found._replace(claim=found.claim._replace(part=name, words=words))
                if found.claim.step:
                    return found
                vague = vague or found
    return vague


def _activation(sample: _Sample) -> Explanation | None:
    """Add a(gate) up + b(gate) + c(up) gate + d(up) h + e(h) to the right activation h, each piecewise linear."""
    gate, up, hidden = sample.gate, sample.up, sample.hidden
    one = torch.ones_like(up)
    curves = [(up, one)] if gate is None else [(gate, up), (gate, one), (up, gate), (up, hidden), (hidden, one)]
    terms = [
        _Term(share * times, index + number * _KNOTS)
        for number, (values, times) in enumerate(curves)
        for share, index in _interpolation(values)
    ]
    weighted = [term._replace(values=term.values * sample.weights) for term in terms]
    if not (solved := sample.solve(weighted, len(curves) * _KNOTS, before_down=True)):
        return None
    kept = slice(None, None, max(1, hidden.numel() // 2048) | 1)
    fitted = sample.gain * (hidden + _evaluate(terms, solved[0]))
    points = [each.flatten()[kept] for each in (up if gate is None else gate, up, fitted)]
    return Explanation(_describe_activation(sample, *points), solved[1])


def _interpolation(values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each value's two knots, with their shares. The knots lie densest around zero."""
    unit = values.abs().median().clamp(min=_TINY**0.25)
    reach = (values.abs().max() / unit).asinh().clamp(min=1)
    knots = unit * (reach * torch.linspace(-1, 1, _KNOTS, device=values.device)).sinh()
    below = torch.bucketize(values, knots).clamp(1, _KNOTS - 1) - 1
    share = (values - knots[below]) / (knots[below + 1] - knots[below])
    return [(1 - share, below), (share, below + 1)]


def _describe_activation(sample: _Sample, gate: Tensor, up: Tensor, fitted: Tensor) -> Claim:
    """Is the fitted function the right one, with a factor on its way in and another on its way out?"""
    spec, gated = sample.spec, sample.gate is not None
    right = activate(gate if gated else None, up, spec)
    trust = 1 / (right.abs() + right.abs().mean()).sqrt()  # the rare large values are the least well fitted
    factors = torch.logspace(-10, 10, 641, base=2, device=up.device)[:, None]

    def nearest(curves: Tensor) -> tuple[float, int, float]:
        curves, goal = curves * trust, fitted * trust
        gains = (curves * goal).sum(1) / curves.square().sum(1)
        miss, best = (gains[:, None] * curves - goal).norm(dim=1).nan_to_num(torch.inf).min(0)
        return miss.item(), int(best), gains[best].item()

    bent, _, gain = nearest(right[None])
    if bent < 0.05 * ((fitted - right) * trust).norm():
        return Claim("unknown", f"the result is about {gain:.3g} times what it should be", None)
    if gated:
        forms = {
            "gate is": activate(gate * factors, up, spec),
            "gate and up are": activate(gate * factors, up * factors, spec),
            "up is": activate(gate, up * factors, spec),
            "gate and up have changed places, and up is": activate(up * factors, gate, spec),
        }
        found = {words: nearest(curves) for words, curves in forms.items()}
        # Without a clamp the first two differ only in the gain, so that a gain of 1 decides.
        words = min(found, key=lambda each: found[each][0] * (1 if abs(found[each][2] - 1) < 0.05 else 1.2))
        miss, best, gain = found[words]
        inside, at, outside = found["gate is"]
        if inside <= 0.4 * bent and abs(outside * factors[at, 0] - 1) < 0.05:  # the two factors cancel
            words = f"the activation's sigmoid takes about {factors[at, 0]:.3g} times its argument"
            words += ", as if exp2 stood for exp" * math.isclose(factors[at, 0], math.log(2), rel_tol=0.03)
            return Claim("wrong-activation", words, "activation")
        if miss <= 0.4 * bent:
            fault = "unknown" if "places" in words else "wrong-scales"
            words += f" multiplied by about {factors[best, 0]:.3g} before the activation"
            return Claim(fault, words + f", and the result by {gain:.3g}" * (abs(gain - 1) > 0.05), "gate-up")
    at = int(((fitted - right) * trust).abs().argsort()[-len(right) // 100])
    where = f"gate {gate[at]:.2g} and up {up[at]:.2g}" if gated else f"{up[at]:.2g}"
    words = f"the activation is another function: for {where} it gives {fitted[at]:.2g}, not {right[at]:.2g}"
    large = right.abs() > right.abs().quantile(0.98)
    if fitted[large].norm() < 0.9 * right[large].norm() and abs(gain - 1) < 0.5:
        words += ". It cuts large values, as a clamp does or too small a scale for down's input"
    return Claim("wrong-activation", words, "activation")


def _channel_factors(sample: _Sample) -> Explanation | None:
    """For each channel that leaves down, or enters it: one factor in all experts, and then one in each."""
    experts = sample.part.experts.up.experts
    for each_expert in (False, True):
        for before_down, values in ((False, sample.shares), (True, sample.weights * sample.hidden)):
            width = values.shape[2]
            index = torch.arange(width, device=values.device) + each_expert * width * sample.places[..., None]
            count = width * (experts if each_expert else 1)
            if solved := sample.solve([_Term(values, index)], count, before_down=before_down):
                factors = sample.gain * (1 + solved[0].view(-1, width)[sample.used if each_expert else [0]])
                return Explanation(_describe_factors(sample, factors, before_down), solved[1])
    return None


def _describe_factors(sample: _Sample, factors: Tensor, before_down: bool) -> Claim:
    """`factors` is [1, N], or has a row for each expert in use."""
    side = "intermediate channel" if before_down else "output channel"
    typical = factors.median(0).values
    lost, twice = typical.abs() < _LOST, (typical - 2).abs() < _LOST
    if before_down and twice.any() and ((typical[~twice] - 1).abs() < _LOST).all():
        channels = named(side, twice.nonzero().flatten().tolist())
        return Claim("unknown", f"down adds {channels} twice: look at where its loop over K starts and ends", "down")
    if lost.any() and ((typical[~lost] - 1).abs() < 0.3).float().mean() > 0.95:
        channels = named(side, lost.nonzero().flatten().tolist())
        if before_down:
            words = f"nothing comes of {channels}: down's loop over K leaves them out, or they are never written"
            return Claim("channels-dropped", words, "down")
        words = f"the experts add nothing to {channels}: look at the last tile of down, and of the sum after it"
        return Claim("unknown", words, "down")
    words = f"each {side}{' of each expert' * (len(factors) > 1)} has a factor of its own, {_span(factors)}"
    if not sample.part.is_quantized:
        return Claim("unknown", words, None if before_down else "down")
    # down's scales change from one block of K to the next, and up's from row to row.
    steps, spread = factors.diff(dim=1).abs().median(), (factors - factors.median()).abs().mean()
    if before_down and steps > 0.4 * spread:
        return Claim("wrong-scales", f"{words}: look at the scales of up's rows", "gate-up")
    return Claim("wrong-scales", f"{words}: look at how down's scales are indexed", "down")


def _lost_in_both_gemms(sample: _Sample) -> Explanation | None:
    """One kernel mostly serves both GEMMs, so the tiles of N that it leaves out are lost on both sides of down."""
    right, width = sample.shares.sum(1), sample.hidden.shape[2]
    written = sample.gain * (sample.error + right).norm(dim=0) > _LOST * right.norm(dim=0)
    if written.all() or not written.any():
        return None
    term = _Term(sample.weights * sample.hidden, torch.arange(width, device=right.device))
    solved = sample.solve([term], width, before_down=True, channels=written)
    if not solved or not (lost := (1 + solved[0]).abs() < _LOST).any():
        return None
    before, after = (named("channel", each.nonzero().flatten().tolist()) for each in (lost, ~written))
    words = f"both GEMMs leave out tiles of N: the first never writes {before}, and down {after}"
    return Explanation(Claim("channels-dropped", words, "gate-up"), solved[1])


def _weight_block_factors(sample: _Sample) -> Explanation | None:
    """FP8's blocks are few enough for each of down's to get a factor."""
    stack = sample.part.experts.down.stack
    if not isinstance(stack, Fp8) or not 1 < stack.scales.shape[2] <= _MOST_IN_TERMS / sample.shares.numel():
        return None
    (_, rows, columns), device = stack.scales.shape, stack.device
    row, column = (torch.arange(stack.shape[axis], device=device) // stack.block[axis - 1] for axis in (1, 2))
    first, hidden = (sample.places[..., None] * rows + row) * columns, sample.weights * sample.quantized
    terms = [_Term(sample.each_slot(hidden * (column == at)), first + at) for at in range(columns)]
    if not (solved := sample.solve(terms, stack.scales.numel(), before_down=False)):
        return None
    span = _span(sample.gain * (1 + solved[0].view_as(stack.scales)[sample.used]))
    words = f"each block of down has a factor of its own, {span}: look at how its scales are indexed"
    return Explanation(Claim("misplaced-scales", words, "down"), solved[1])


def _input_factors(sample: _Sample) -> Explanation | None:
    """A factor on each row that enters gate and up. The output is not linear in those, so by Gauss-Newton."""

    def results(factors: Tensor) -> Tensor:
        gate = None if sample.gate is None else sample.gate * factors[..., None]
        return sample.each_slot(sample.weights * activate(gate, sample.up * factors[..., None], sample.spec))

    if sample.part.experts.up.bias is not None:
        return None
    seen, right = sample.seen, results(torch.ones_like(sample.weights[..., 0]))
    target = sample.gain * (sample.error + right.sum(1))
    factors = least_squares(right[..., seen], target[:, seen]).clamp(min=1e-6).sqrt()  # it is nearly quadratic
    for _ in range(_NEWTON_STEPS):
        now = results(factors)
        slopes = (results(1.01 * factors) - now) * 100
        factors = factors * least_squares(slopes[..., seen], (target - now.sum(1))[:, seen]).clamp(-1, 1).exp()
    miss = (target - results(factors).sum(1)) / sample.gain
    if (left := sample.left_unseen(miss, max(sample.floor, sample.judge.strict.whole))) is None:
        return None
    counted = sample.weights[..., 0] != 0
    factors, places = factors[counted], sample.places[counted]
    span = _span(factors)
    if sample.spec.weight_on_input:
        words = f"the routing weights on the experts' inputs are {span} times what they should be"
        return Explanation(Claim("wrong-routing-weights", words, "routing"), left)
    means = factors.new_ones(max(sample.used) + 1).scatter_reduce(0, places, factors, "mean", include_self=False)
    if (factors - means[places]).norm() < _MOST_LEFT * (factors - factors.mean()).norm():
        words = f"gate and up have a factor in each expert, {span}: look at the scales that serve a whole expert"
        return Explanation(Claim("wrong-scales", words, "gate-up"), left)
    words = f"each row of x has a factor of its own, {span}: look at the first GEMM's scale for each token"
    return Explanation(Claim("wrong-scales", words, "gate-up"), left)


def _block_factors(sample: _Sample) -> Explanation | None:
    """A factor on each group of each row that enters down, where those groups have scales."""
    (_, slots, width), quant = sample.hidden.shape, sample.part.experts.down.act_quant
    size = SCALE_BLOCKS.get(quant.format, quant.group_size)
    if not 0 < size < width or 3 * slots * math.ceil(width / size) > sample.seen.sum():
        return None
    few = slice(None, None, math.ceil(len(sample.error) / _FEW_TOKENS))

    def grouped(values: Tensor) -> Tensor:
        return pad(values, (0, -width % size)).unflatten(-1, (-1, size))

    rows, places = grouped(sample.weights * sample.quantized)[few].flatten(0, 1), sample.places[few].flatten().tolist()
    shares = [torch.einsum("gi,hgi->gh", row, grouped(sample.down(at))) for row, at in zip(rows, places, strict=True)]
    error = sample.error[few]
    columns = torch.cat(shares).unflatten(0, (len(error), -1))  # [n, k * groups, H]
    change = least_squares(columns[..., sample.seen], error[:, sample.seen])
    miss = error - (change[..., None] * columns).sum(1)
    if (left := sample.left_unseen(miss, sample.judge.limits.whole)) is None:
        return None
    span = _span(sample.gain * (1 + change))
    words = f"each {size} values of each row that enters down have a factor of their own, {span}"
    return Explanation(Claim("wrong-scales", f"{words}: look at how the activations' scales are indexed", "down"), left)


def _gemm_at_fault(sample: _Sample) -> Explanation | None:
    """Where scales are few, one GEMM's error can lean towards the other's scales by chance. So its origin decides."""
    origin = _origin(sample)
    step = None if origin is None else origin.claim.step
    roles = _with_misplaced_scales(sample) if sample.part.is_quantized else []
    if step == "down":
        roles = [role for role in roles if role == "down"]
    if not roles or (step == "gate-up" and roles == ["down"]):
        return origin
    which = "every matrix" if len(roles) == len(ROLES) else " and ".join(roles)
    words = f"the codes of {which} have other blocks' scales: look at the scales' strides and block size"
    return Explanation(Claim("misplaced-scales", words, "down" if roles == ["down"] else "gate-up"))


def _with_misplaced_scales(sample: _Sample) -> list[str]:
    """Wherever a scale is read from, it says nothing of the right one. So the output moves all the way to a replay with
    the scales' mean, and keeps its size. Wrong codes lose the size, and other errors do not lean that way.
    """
    judge = Judge(sample.judge.trial.on_tokens(sample.tokens[:: math.ceil(len(sample.tokens) / _FEW_TOKENS)]))
    part = judge.shared if judge.shared and sample.part is sample.judge.shared else judge.routed
    style, row, want = judge.correct[:3]
    right, error, seen = part.right[style, row], judge.trial.output - want, sample.seen

    def fitted(*columns: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's value for the last column, and the energy that is left in the channels not seen."""
        stacked = torch.stack(columns, 1)
        values = least_squares(stacked[..., seen], error[:, seen])
        return values[:, -1], (error - (values[..., None] * stacked).sum(1))[:, ~seen].square().sum(1)

    gain = 1 + fitted(right)[0].median()
    if not 0.5 < gain < 2:
        return []
    slots = part.results[style[:, None], part.pair[row]].unbind(1)  # a factor on a whole expert says nothing here
    before, found = fitted(*slots)[1], set()
    for mistake, replay in part.replay(AVERAGED_SCALES).items():
        moved, left = fitted(*slots, (replay[style, row] - right) * gain)
        if _Share(moved.median(), moved.std() / len(moved) ** 0.5).exceeds(0.3) and (left / before).median() < 0.95:
            found.add(mistake.words)
    return [role for role in ROLES if role in found]


def _span(factors: Tensor) -> str:
    low, high = factors.flatten().quantile(factors.new_tensor([0.02, 0.98])).tolist()
    return f"{low if abs(low) > 1e-3 * abs(high) else 0:.2g} to {high:.2g}"


def _origin(sample: _Sample) -> Explanation | None:
    """The step, for an error that no fit explains. It is read from the part that no routing weights could give.

    An error from before down has passed through the token's own down matrices, and leans towards their columns. An
    error in down is one matrix times the right activations, so two tokens' errors are as alike as their activations.
    """
    columns = sample.shares if sample.rest is None else torch.cat([sample.shares, sample.rest[:, None]], 1)

    def beyond_weights(rows: Tensor) -> tuple[Tensor, Tensor]:
        values = least_squares(columns, rows)
        return normalize(rows - (values[..., None] * columns).sum(1), dim=1, eps=_TINY), values

    error, change = beyond_weights(sample.error)
    suspect = _suspect_slots(sample)
    hidden = sample.weights * sample.hidden * suspect[..., None]
    seeded = torch.Generator(error.device).manual_seed(0)
    signs = torch.randint(2, hidden.shape, generator=seeded, device=error.device) * 2 - 1
    planted = beyond_weights(sample.forward(hidden * signs))[0]  # what an error from before down looks like
    leaning, full = _leaning(sample, torch.stack([error, planted]), hidden.square().sum(2))
    before = _Share(leaning.mean() / full.mean(), leaning.std() / full.mean() / len(error) ** 0.5)
    if full.mean() < _SURE * full.std() / len(error) ** 0.5:  # every token uses all the experts that there are
        before = _Share(math.nan, math.nan)
    linear = _likeness(sample, error, hidden)

    if linear.exceeds(0.6):
        words = "The activations are right, and meet other weights than they should: look at down's strides, packing"
        return _hint(f"{words}, scales and expert index, and at the order in which its input is stored", "down")
    if before.exceeds(0.25):
        words = "The error arises before down, and is no function of the right gate and up"
        return _hint(
            f"{words}: look at how the first GEMM reads x, its weights and scales, and at what down is then given",
            "gate-up",
        )
    if linear.exceeds(0.3) and before.is_below(0.25):
        return _hint("The error arises in down: look at its strides, packing, scales and expert index", "down")
    size = sample.error.norm(dim=1).median()
    lost = (change[:, : suspect.shape[1]] * sample.shares.square().sum(2)).sum() / sample.shares.square().sum()
    intact = lost.abs() < 0.1 and (sample.rest is None or change[:, -1].median().abs() < 0.1)
    if intact and before.is_below(0.25) and linear.is_below(0.5) and size > 0.2:
        if _kinship(sample, error, hidden).exceeds(0):
            words = "The right result is there, and each expert adds something from beyond its own activations"
            return _hint(f"{words}: look at the mask on down's last tile of K", "down")
        words = "The right result is there, and something is added that does not come from the token's experts"
        return _hint(f"{words}: look for a buffer that is not cleared", "combine")
    if sample.part is sample.judge.shared and lost < -0.25 and change[:, -1].median().abs() < 0.05:
        return _hint("The result is wrong, though the routed experts' is all there", None)
    return None


def _hint(words: str, step: str | None) -> Explanation:
    return Explanation(Claim("unknown", words[0].lower() + words[1:], step))


class _Share(NamedTuple):
    """Of the error's energy, with its standard error."""

    value: Tensor | float
    error: Tensor | float

    def exceeds(self, least: float) -> bool:
        return bool(self.value > least and self.value > _SURE * self.error)

    def is_below(self, most: float) -> bool:
        return bool(self.value + 2 * self.error < most)


def _suspect_slots(sample: _Sample) -> Tensor:
    """[n, k]. If a few experts reach all the wrong tokens, the error is theirs."""
    judge = sample.judge
    blamed = judge.experts_to_blame()
    if not blamed or sample.part is not judge.routed:
        return torch.ones_like(sample.places, dtype=torch.bool)
    return torch.isin(sample.places, judge.trial.layer._held_ids(sample.places.new_tensor(blamed)))


def _leaning(sample: _Sample, rows: Tensor, weights: Tensor) -> Tensor:
    """[m, n]: how much more of each row [m, n, H] lies along its own experts' down than along the others'."""
    energies = []
    for place in sample.used:
        down = sample.down(place)
        energies.append(product(rows.flatten(0, 1), down.T).square().sum(1) / down.square().sum().clamp(min=_TINY))
    energy = torch.stack(energies, 1).unflatten(0, rows.shape[:2])  # [m, n, experts in use]
    column = torch.searchsorted(sample.places.new_tensor(sample.used), sample.places)
    own = torch.zeros_like(energy[0]).scatter_add(1, column, weights)
    others = (own == 0).float()
    return (energy * (normalize(own, p=1, dim=1, eps=_TINY) - normalize(others, p=1, dim=1))).sum(2) * others.any(1)


def _likeness(sample: _Sample, error: Tensor, hidden: Tensor) -> _Share:
    """The slope of two tokens' errors' cosine on their activations'."""
    count = len(error)
    hidden = normalize(hidden.flatten(1), dim=1, eps=_TINY).view_as(hidden)
    alike, common = error.new_zeros(2, count, count)
    for place in sample.used:
        own = (hidden * (sample.places == place)[..., None]).sum(1)
        size = own.norm(dim=1)
        alike += own @ own.T
        common += size[:, None] * size
    return _slope(sample, alike, error @ error.T, common > 0, common)


def _kinship(sample: _Sample, error: Tensor, hidden: Tensor) -> _Share:
    """Whether each expert's errors keep to directions of its own, which a stale buffer's would not."""
    energy = normalize(hidden.square().sum(2), p=1, dim=1, eps=_TINY)
    by_expert = energy.new_zeros(len(error), max(sample.used) + 1).scatter_add(1, sample.places, energy)
    common = by_expert @ by_expert.T
    return _slope(sample, common, (error @ error.T).square(), common >= 0, torch.ones_like(common))


def _slope(sample: _Sample, cause: Tensor, effect: Tensor, chosen: Tensor, scale: Tensor) -> _Share:
    """Over the chosen pairs of tokens, beyond what their x being alike explains. Each argument is [n, n]."""
    x = normalize(sample.x, dim=1, eps=_TINY)
    cosine, pairs = x @ x.T, chosen.triu(1)
    controls = torch.stack([scale, scale * cosine, scale * cosine**2, cosine, torch.ones_like(cosine)])[:, pairs]
    cause, effect = (each - least_squares(controls, each) @ controls for each in (cause[pairs], effect[pairs]))
    slope = cause @ effect / cause.square().sum()
    return _Share(slope, (cause * (effect - slope * cause)).norm() / cause.square().sum())
