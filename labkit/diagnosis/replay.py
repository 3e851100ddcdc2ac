"""The reference, run one expert at a time with many mistakes at once, and how well each replay fits an output.

A replay is [S, R, H]: for each of S dtypes of the intermediates, a row for each of the R routings that rounding allows.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis.comparison import Comparison, Limits, compare, limits_for
from ..arguments import Experts, Projection
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding
from ..formats.fp8 import Fp8
from ..formats.integer import Integer, PackedIntegerCodes
from ..formats.nvfp4 import Nvfp4
from ..layer import MoELayer
from ..reference import activate, product
from ..spec import MoESpec
from .trial import Trial, honest_routings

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
            activations=projection.act_quant.format,
            integer_weights=isinstance(projection.stack, Integer | PackedIntegerCodes),
            backend=backend,
        )
        for experts in parts
        for projection in (experts.gate, experts.up, experts.down)
    ]
    return min(found, key=lambda limits: limits.whole), max(found, key=lambda limits: limits.whole)


Misreading = Callable[["Matrix"], Encoding | None]  # None where the format does not allow it


class Matrix:
    """A stack of one matrix, as a checkpoint stores it. It is dequantized once, and so is each misreading."""

    def __init__(self, stored: Encoding) -> None:
        self.stored = stored
        self._misread: dict[Misreading, Matrix | None] = {}

    @cached_property
    def values(self) -> Tensor:
        return self.stored.dequantize()[0]

    @property
    def global_scale(self) -> Tensor | None:
        """The one scale over all its blocks, as [1]; or [N] where each row has its own."""
        if isinstance(self.stored, Nvfp4):
            return self.stored.global_scale.flatten()
        if isinstance(self.stored, Fp8) and self.stored.name == "fp8-tensor":
            return self.stored.scales.flatten()
        return None

    def misread(self, how: Misreading) -> "Matrix | None":
        if how not in self._misread:
            stored = how(self)
            self._misread[how] = None if stored is None else Matrix(stored)
        return self._misread[how]


class Linear(NamedTuple):
    """tokens @ matrix.T * factor + bias, kept within the bounds if it has any"""

    matrix: Matrix
    factor: Tensor | float
    bias: Tensor | float
    bounds: tuple[float, float] | tuple[()] = ()


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    spec: MoESpec


def take_expert(experts: Experts, place: int) -> Expert:
    """A layer's gate and up are stacks of their own, so each projection is a whole matrix."""

    def linear(projection: Projection) -> Linear:
        stored = projection.stack.select(slice(place, place + 1)).unpacked()
        return Linear(Matrix(stored), 1.0, 0.0 if projection.bias is None else projection.bias[place].float())

    return Expert(linear(experts.gate), linear(experts.up), linear(experts.down), experts.spec)


class Mistake(NamedTuple):
    fault: str
    words: str
    make: Callable[[Expert], Expert | None]  # None where this expert does not allow it
    typical: bool = True  # the form in which it is planted, to prove that a pass means something


class Use(NamedTuple):
    """Where one expert is named, and what it rightly gives."""

    place: int  # in the layer's matrices
    tokens: Tensor  # [n], each once
    rows: Tensor  # [pairs]
    slots: Tensor  # [pairs]
    positions: Tensor  # [pairs]: in `tokens`
    result: Tensor  # [S, n, H], unweighted


class Arithmetic(NamedTuple):
    intermediates: Sequence[torch.dtype]  # each gives a replay of its own
    operands: torch.dtype
    first_outputs: torch.dtype


class Runner:
    """Runs variants of one expert on its tokens. Each first GEMM is done once, however many variants have it."""

    def __init__(self, experts: Experts, tokens: Tensor, arithmetic: Arithmetic) -> None:
        self._experts = experts
        self._intermediates, self._operands, self._first_outputs = arithmetic
        self._rounded = cache(lambda act_quant: act_quant.apply(tokens))
        self._products: dict[tuple[Matrix, ActQuant], Tensor] = {}

    def gate_and_up(self, expert: Expert) -> tuple[Tensor, Tensor]:
        return self._first(expert.gate, self._experts.gate.act_quant), self._first(
            expert.up, self._experts.up.act_quant
        )

    def __call__(self, expert: Expert) -> Tensor:
        gate, up = self.gate_and_up(expert)
        hidden = torch.stack([activate(gate, up, expert.spec, dtype) for dtype in self._intermediates])
        return self.down(expert, hidden)

    def down(self, expert: Expert, hidden: Tensor) -> Tensor:
        """[S, n, I] to [S, n, H]."""
        result = self._product(self._experts.down.act_quant.apply(hidden.flatten(0, 1)), expert.down) + expert.down.bias
        return result.unflatten(0, hidden.shape[:2])

    def _first(self, linear: Linear, act_quant: ActQuant) -> Tensor:
        if self._operands != torch.float32:  # the factor is then rounded with the weights, so nothing can be shared
            result = self._product(self._rounded(act_quant), linear) + linear.bias
        else:
            key = linear.matrix, act_quant
            if key not in self._products:
                self._products[key] = product(self._rounded(act_quant), linear.matrix.values)
            result = self._products[key] * linear.factor + linear.bias
        result = result.to(self._first_outputs).float()
        return result.clamp(*linear.bounds) if linear.bounds else result

    def _product(self, tokens: Tensor, linear: Linear) -> Tensor:
        if self._operands == torch.float32:
            return product(tokens, linear.matrix.values) * linear.factor
        matrix = (linear.matrix.values.T * linear.factor).T
        return product(tokens.to(self._operands).float(), matrix.to(self._operands).float())


class Part:
    """The routed experts or the shared one. `token` [R] is each row's token, and `ids` and `weights` are [R, k]."""

    def __init__(
        self,
        layer: MoELayer,
        x: Tensor,
        token: Tensor,
        ids: Tensor,
        weights: Tensor,
        arithmetic: Arithmetic,
    ) -> None:
        self.experts = layer._experts()
        self.weights = weights
        self._x = x
        self.arithmetic = arithmetic
        self.uses: dict[int, Use] = {}  # by the expert's id
        clamped = torch.zeros(2, dtype=torch.int64, device=x.device)
        limit = self.experts.spec.limit
        named = ids[layer._held_ids(ids) >= 0].unique()
        for number, place in zip(named.tolist(), layer._held_ids(named).tolist(), strict=True):
            rows, slots = torch.where(ids == number)
            tokens, positions = token[rows].unique(return_inverse=True)
            expert = take_expert(self.experts, place)
            run = Runner(self.experts, x[tokens], arithmetic)
            self.uses[number] = Use(place, tokens, rows, slots, positions, run(expert))
            gate, up = run.gate_and_up(expert)
            clamped += torch.stack([(gate > limit).sum(), (up.abs() > limit).sum()])
        self.clamped_gates, self.clamped_ups = clamped.tolist()
        self.right = self.total(weights)

    def total(self, weights: Tensor, without: Collection[int] = ()) -> Tensor:
        styles = len(self.arithmetic.intermediates)
        out = self._x.new_zeros(styles, len(weights), self._x.shape[1], dtype=torch.float32)
        for number, use in self.uses.items():
            if number not in without:
                out.index_add_(1, use.rows, weighted(use, use.result, weights))
        return out

    def replay(self, mistakes: Sequence[Mistake]) -> dict[Mistake, Tensor]:
        """Those of the mistakes that some expert in use allows."""
        replays: dict[Mistake, Tensor] = {}
        for use in self.uses.values():
            expert = take_expert(self.experts, use.place)
            run = Runner(self.experts, self._x[use.tokens], self.arithmetic)
            for mistake in mistakes:
                if (mistaken := mistake.make(expert)) is None:
                    continue
                if mistake not in replays:
                    replays[mistake] = self.right.clone()
                replays[mistake].index_add_(1, use.rows, weighted(use, run(mistaken) - use.result, self.weights))
        return replays


def weighted(use: Use, result: Tensor, weights: Tensor) -> Tensor:
    """An expert's share of each row that names it, as [S, pairs, H]."""
    return result[:, use.positions] * weights[use.rows, use.slots, None]
