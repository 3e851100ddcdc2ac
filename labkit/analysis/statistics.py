"""Summaries that plots are drawn from."""

import math

import torch
from torch import Tensor

from ..errors import LabkitError
from ..records import Histogram

_DECADES = 7  # below the largest value. What is smaller still lands in the first bin
_LINEAR_BINS = 100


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
