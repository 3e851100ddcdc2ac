"""The honest replays of a trial, and how well any replay fits its output."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...analysis.comparison import Comparison, compare
from ...analysis.limits import Limits, limits_for
from ...formats.integer import Integer, PackedIntegerCodes
from .replaying import Arithmetic, Part
from .routings import honest_routings
from .trial import Trial

# With rounded activations, a kernel that keeps some intermediates in 16 bits and not others flips other codes than
# any replay does. It lands about as far away as the replays are from each other.
_ALLOWANCE_WHEN_ROUNDED = 1.5  # times the limit for the whole output
_SPREADS_IN_THE_MEDIAN = 2

# A row other than the reference's own must be clearly nearer, or chance alone would report it.
_HANDICAP = 1.03
_HANDICAP_OF_A_FLIP = 1.2


class Fit(NamedTuple):
    style: Tensor  # [T]: each token's place in `intermediates`
    row: Tensor  # [T]: its routing
    want: Tensor  # [T, H]
    comparison: Comparison
    used: float  # of what honest rounding allows: above 1 it does not fit


class Judge:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.routings = routings = honest_routings(trial)
        layer, x, token = trial.layer, trial.x, routings.token
        # The shared expert may be in a coarser format than the routed ones, or in a finer one.
        self.finest, self.strict = _limits(trial, "triton")
        rounded = trial.rounds_activations
        # Unless their product is quantized, 16-bit intermediates are just a little more noise.
        self.intermediates = list(dict.fromkeys([torch.float32, torch.bfloat16, trial.dtype][: 3 if rounded else 1]))
        arithmetic = Arithmetic(self.intermediates, trial.operands, trial.first_outputs)
        self.routed = Part(layer, x, token, routings.ids, routings.weights, arithmetic)
        self.shared = None
        self.right = self.routed.right
        if shared := layer.shared_expert:
            weights, ids = shared.reference.route(x)
            self.shared = Part(shared, x, token, ids[token], weights[token], arithmetic)
            self.right = self.right + self.shared.right
        self.reference = self.own_rows(self.right)
        self.limits = self._allowed_when_rounded() if rounded else _limits(trial, "torch")[1]
        self._output = trial.output[token]
        self._size = self._output.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)

    def own_rows(self, replay: Tensor) -> Tensor:
        """[T, H]: in float32 throughout, and on the reference's own routing."""
        return replay[0, : len(self.trial.x)]

    def fit(self, replay: Tensor) -> Fit:
        style, row = self.nearest(replay)
        want = replay[style, row]
        comparison = compare(self.trial.output, want)
        return Fit(style, row, want, comparison, share_used(comparison, self.limits))

    def nearest(self, replay: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, the style and the row of the replay that come closest to the output."""
        routings = self.routings
        # Dividing first keeps the squares of a wildly wrong output finite.
        distances = ((replay - self._output) / self._size).norm(dim=2).nan_to_num(nan=torch.inf)
        distances[1:] *= _HANDICAP
        distance, style = distances.min(0)
        distance = distance * _HANDICAP**routings.narrow * _HANDICAP_OF_A_FLIP**routings.flipped
        count = len(distance)
        is_least = distance == self.least_by_token(distance)[routings.token]
        row = self.least_by_token(torch.arange(count, device=distance.device).where(is_least, count))
        return style[row], row

    def least_by_token(self, values: Tensor) -> Tensor:
        """[R] to [T]."""
        return values[: len(self.trial.x)].scatter_reduce(0, self.routings.token, values, "amin")

    def visibility(self, output: Tensor) -> float:
        """The share of the limit that an output [T, H] would use: above 1 it would be caught."""
        return share_used(compare(output, self.reference), self.limits)

    def _allowed_when_rounded(self) -> Limits:
        strict = self.strict
        assert strict.median_row is not None
        spread = compare(self.own_rows(self.right[1:]), self.reference).median_row
        whole = _ALLOWANCE_WHEN_ROUNDED * strict.whole
        median = min(whole, max(strict.median_row, _SPREADS_IN_THE_MEDIAN * spread))
        return replace(strict, whole=whole, median_row=median)


def share_used(comparison: Comparison, limits: Limits) -> float:
    return max(criterion.used for criterion in comparison.criteria(limits))


def _limits(trial: Trial, backend: str) -> tuple[Limits, Limits]:
    """The tightest and the loosest among the layer's matrices."""
    parts = [part._experts() for part in (trial.layer, trial.layer.shared_expert) if part is not None]
    found = [
        limits_for(
            trial.dtype,
            activations=projection.rounding.format,
            integer_weights=isinstance(projection.stack, Integer | PackedIntegerCodes),
            backend=backend,
        )
        for experts in parts
        for projection in (experts.gate, experts.up, experts.down)
    ]
    return min(found, key=lambda limits: limits.whole), max(found, key=lambda limits: limits.whole)
