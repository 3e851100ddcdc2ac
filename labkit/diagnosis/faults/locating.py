"""Where an error sits, for when no known fault explains it."""

from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ..display import named, percent
from .judging import Fit, Judge

MOST_FROM_ROUNDING = 0.3  # in the median row

_STEEP = 4  # a fall in energy from one channel to the next
_NOTHING = 1e-12
_NEARLY_ALL = 0.9


class Place(NamedTuple):
    tokens: tuple[int, ...]
    experts: tuple[int, ...]
    channels: tuple[int, ...]
    words: str


def wrong_tokens(judge: Judge, fit: Fit) -> Tensor:
    """A mask [T]. With rounded activations a flipped code moves a row, so beside a gross error more is excused."""
    errors = fit.comparison.row_errors.float().to(fit.row.device)
    limits = judge.limits
    if limits.median_row is not None and errors.median() > limits.median_row:
        return errors > limits.median_row
    over = ~(errors <= limits.whole)
    return over if limits.median_row is None or not (errors > limits.worst_row).any() else errors > 2 * limits.whole


def locate(judge: Judge, fit: Fit) -> Place:
    trial = judge.trial
    wrong = wrong_tokens(judge, fit)
    tokens = trial.numbered(wrong)
    if not tokens:
        return Place((), (), (), "")
    experts = _experts_to_blame(judge.routings.ids[fit.row], wrong)
    got, want = trial.output[wrong], fit.want[wrong]
    channels = _channels_to_blame(got, want)
    everywhere = len(tokens) == len(wrong)
    words = ["Every token is wrong." if everywhere else f"Wrong: {named('token', tokens)}, of {len(wrong):,}."]
    if experts:
        words.append(f"They are the tokens of {named('expert', experts)}.")
    if channels:
        words.append(f"Over {percent(_NEARLY_ALL)} of the error is in {named('channel', channels)}.")
    elif _only_lengths_differ(got, want, judge.limits.whole):
        words.append("Each is right but for a factor of its own: look at the routing weights and per-token scales.")
    elif everywhere and median(fit.comparison.row_errors.tolist()) <= MOST_FROM_ROUNDING:
        words.append("No channel stands out. Does the layer round its activations as the kernel does?")
    elif everywhere:
        words.append("No channel stands out, and it is too much for rounding.")
        words.append("Are the weights this layer's, is x taken after the norm, and the output before the residual?")
    return Place(tokens, experts, channels, " ".join(words))


def _experts_to_blame(ids: Tensor, wrong: Tensor) -> tuple[int, ...]:
    """A few experts that no right token uses, and that between them reach all the wrong ones."""
    if wrong.all():
        return ()
    cleared = set(ids[~wrong].flatten().tolist()) | {-1}
    unexplained = [set(row) - cleared for row in ids[wrong].tolist()]
    if not all(unexplained):
        return ()
    blamed = []
    while unexplained:
        blamed.append(
            max(sorted(set.union(*unexplained)), key=lambda number: sum(number in row for row in unexplained))
        )
        unexplained = [row for row in unexplained if blamed[-1] not in row]
    # With an expert for each token, that would only say the same thing again.
    return tuple(sorted(blamed)) if 2 * len(blamed) <= int(wrong.sum()) else ()


def _channels_to_blame(got: Tensor, want: Tensor) -> tuple[int, ...]:
    """With the channels in order of their error, those before its steepest fall."""
    miss = got - want
    energy, order = (miss / miss.abs().amax(1, keepdim=True)).square().sum(0).sort(descending=True)
    fall = energy / energy.roll(-1).clamp(min=_NOTHING * energy[0])
    fall[energy.cumsum(0) < _NEARLY_ALL * energy.sum()] = 0
    fall[int(_NEARLY_ALL * len(fall)) :] = 0  # chance leaves the last few far quieter than the rest
    last = int(fall.argmax())
    return tuple(sorted(order[: last + 1].tolist())) if fall[last] > _STEEP else ()


def _only_lengths_differ(got: Tensor, want: Tensor, limit: float) -> bool:
    directions = [torch.nn.functional.normalize(each, dim=1, eps=1e-30) for each in (got, want)]
    return bool(((directions[0] - directions[1]).norm(dim=1) <= limit).all())
