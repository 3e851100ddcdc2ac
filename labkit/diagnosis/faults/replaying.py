"""The reference, run one expert at a time with many mistakes at once.

A replay is [S, R, H]: for each of S dtypes of the intermediates, a row for each of the R honest routings.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.rounding import Rounding
from ...layer import MoELayer
from ...reference._experts import activate
from ...reference._products import product
from ...specs.experts import Experts
from .experts import Expert, Linear, Matrix, take_expert
from .mistakes import Mistake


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
        self._rounded = cache(lambda rounding: rounding.apply(tokens))
        self._products: dict[tuple[Matrix, Rounding], Tensor] = {}

    def gate_and_up(self, expert: Expert) -> tuple[Tensor, Tensor]:
        return self._first(expert.gate, self._experts.gate.rounding), self._first(expert.up, self._experts.up.rounding)

    def __call__(self, expert: Expert) -> Tensor:
        gate, up = self.gate_and_up(expert)
        hidden = torch.stack([activate(gate, up, expert.activation, dtype) for dtype in self._intermediates])
        return self.down(expert, hidden)

    def down(self, expert: Expert, hidden: Tensor) -> Tensor:
        """[S, n, I] to [S, n, H]."""
        result = self._product(self._experts.down.rounding.apply(hidden.flatten(0, 1)), expert.down) + expert.down.bias
        return result.unflatten(0, hidden.shape[:2])

    def _first(self, linear: Linear, rounding: Rounding) -> Tensor:
        if self._operands != torch.float32:  # the factor is then rounded with the weights, so nothing can be shared
            result = self._product(self._rounded(rounding), linear) + linear.bias
        else:
            key = linear.matrix, rounding
            if key not in self._products:
                self._products[key] = product(self._rounded(rounding), linear.matrix.values)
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
        limit = self.experts.activation.limit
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
