"""Statistics of error: histograms, medians by expert, drift through a stack of layers, and a model's predictions."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import LabkitError
from ..layer import MoELayer, Routing
from ..records import DriftStep, Histogram
from .comparison import compare

_DECADES = 7  # below the largest value. What is smaller still lands in the first bin
_LINEAR_BINS = 100

Variants = Callable[[MoELayer, Tensor, Routing], Mapping[str, MoELayer]]


def histogram(values: Tensor, *, span: float | None = None, per_decade: int = 30) -> Histogram:
    """Of the magnitudes, on a log scale; or, given `span`, of the values from -span to span.

    Equal arguments give bins in the same places, so histograms can be laid over each other.
    NaN and infinity are in no bin, nor is zero on a log scale.
    """
    log = span is None
    kept = values.detach().flatten().float()
    kept = kept[kept.isfinite()]
    if log:
        kept = kept[kept != 0].abs().log10() * per_decade
    if len(kept) == 0 or span == 0:
        return Histogram((), (), log)
    if span is None:
        top = math.floor(kept.max().item()) + 1
        bins = min(top - math.floor(kept.min().item()), _DECADES * per_decade)
        low, high = float(top - bins), float(top)
    else:
        low, high, bins = -float(span), float(span), _LINEAR_BINS
    places = ((kept - low) * (bins / (high - low))).long().clamp(0, bins - 1)
    shares = places.bincount(minlength=bins).cpu().double() / values.numel()
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)
    return Histogram(tuple((10 ** (edges / per_decade) if log else edges).tolist()), tuple(shares.tolist()), log)


def median_by_expert(values: Tensor, ids: Tensor, experts: int) -> Tensor:
    """The median of the values that belong to each expert, [E]. One that no id names has NaN."""
    if values.numel() != ids.numel():
        raise LabkitError(f"there are {values.numel()} values for {ids.numel()} ids: expected one each")
    values, ids = values.flatten().cpu().double(), ids.flatten().cpu()
    groups = (values[ids == expert] for expert in range(experts))
    return torch.tensor([group.quantile(0.5).item() if len(group) else math.nan for group in groups])


def rerouted_share(ids: Tensor, other_ids: Tensor) -> float:
    """The share of tokens whose set of experts differs between two routings."""
    return (ids.sort().values != other_ids.sort().values).any(-1).float().mean().item()


def drift(
    layers: Iterable[MoELayer],
    variants: Variants,
    x: Tensor,
    input_ids: Tensor | None = None,
    routing: Routing | None = None,
) -> dict[str, list[DriftStep]]:
    """Run state += routed experts(norm(state)) through each layer's reference, and through each of its variants.

    `variants(layer, inputs, routing)` names the versions of a layer to try, and sees what the reference feeds it.
    Each has a residual stream of its own, in x's dtype, and stops at its first non-finite value. `routing` stands in
    for every router. Layers are taken one at a time, so with a generator memory does not grow with the depth.
    """
    lengths = x.float().norm(dim=-1, keepdim=True)

    def normalized(state: Tensor) -> Tensor:
        # An RMSNorm that gives each token the size it came in with, so that the first layer sees x itself.
        return (torch.nn.functional.normalize(state.float(), dim=-1) * lengths).to(x.dtype)

    want_state = x.float()
    states: dict[str, Tensor] = {}
    steps: dict[str, list[DriftStep]] = {}
    for layer in layers:
        want_input = normalized(want_state)
        want_routing = routing or layer.reference.route(want_input, input_ids)
        want_output = layer.reference.routed(want_input, *want_routing)
        want_state = want_state + want_output
        for name, variant in variants(layer, want_input, want_routing).items():
            if _has_stopped(steps.setdefault(name, [])):
                continue
            state = states.get(name, x)
            inputs = normalized(state)
            weights, ids = routing or variant.route(inputs, input_ids)
            output = variant.routed(inputs, weights, ids)
            states[name] = state + output
            local = compare(variant.routed(want_input, *want_routing), want_output)
            of_output = compare(output, want_output)
            of_state = compare(states[name], want_state)
            step = DriftStep(
                local_error=local.median_row,
                output_error=of_output.median_row,
                state_error=of_state.median_row,
                state_row_errors=tuple(of_state.row_errors.tolist()),
                output_cosine=of_output.cosine,
                state_cosine=of_state.cosine,
                mean_abs_ratio=of_output.mean_abs_ratio,
                gain=of_output.gain,
                amax=states[name].abs().max().item(),
                rerouted=rerouted_share(ids, want_routing[1]),
                nonfinite=of_state.nonfinite,
            )
            steps[name].append(step)
        if all(map(_has_stopped, steps.values())):
            break
    if not steps:
        raise LabkitError("there is nothing to stack: expected at least one layer, with at least one variant")
    return steps


def _has_stopped(steps: list[DriftStep]) -> bool:
    return bool(steps) and steps[-1].nonfinite > 0


@dataclass(frozen=True, eq=False)
class Predictions:
    perplexity: float  # of the text: exp of the mean negative log-probability of each next token
    kl_by_token: Tensor  # [T], KL(original ‖ this) in nats
    top1_agreement: float  # the share of tokens after which both find the same one likeliest

    @property
    def kl(self) -> float:
        return self.kl_by_token.mean().item()


def compare_predictions(logits: Tensor, original: Tensor, input_ids: Tensor) -> Predictions:
    """Logits [T, vocabulary] for input_ids [T]."""
    # In float64, because an 8-bit format's KL is a small difference of large sums.
    got, want = logits.cpu().double().log_softmax(1), original.cpu().double().log_softmax(1)
    next_tokens = got[:-1].gather(1, input_ids[1:, None].cpu())
    return Predictions(
        perplexity=(-next_tokens.mean()).exp().item(),
        kl_by_token=(want.exp() * (want - got)).sum(1),
        top1_agreement=(got.argmax(1) == want.argmax(1)).double().mean().item(),
    )
