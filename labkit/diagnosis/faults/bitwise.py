"""Mistakes in the clamp that stay within tolerance, told by the output's last bits.

At a limit of 10, clamping after SiLU moves a value by 4.5e-5, a hundredth of a step of bfloat16. No input makes that
larger. But it tips one rounding in a hundred, and a kernel whose roundings are all known can be replayed bit for bit.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference._experts import activate
from ...specs.experts import Activation
from .experts import Expert, take_expert
from .judging import Judge
from .mistakes import CLAMP_MISTAKES, Mistake
from .replaying import Runner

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
            hidden = torch.stack(list(_activations(*run.gate_and_up(variant), variant.activation, dtype)))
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


def _activations(gate: Tensor, up: Tensor, activation: Activation, dtype: torch.dtype) -> Iterator[Tensor]:
    """With each step that a kernel may round. One that rounds SiLU(10) has 10, like the mistake, and is right."""
    exact = activate(gate, up, activation)
    linear = up.clamp(-activation.limit, activation.limit) + (activation.kind == "gpt-oss")
    from_rounded_silu = _rounded((exact / linear).where(linear != 0, 0.0), dtype) * linear
    for product in (exact, from_rounded_silu):
        yield product
        yield _rounded(product, dtype)
    yield activate(gate, up, activation, dtype)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()
