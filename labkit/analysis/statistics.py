"""Summaries that plots are drawn from."""

import math

import torch
from torch import Tensor

from ..errors import LabkitError
from ..records import Histogram

_BINS_PER_DECADE = 12
_DECADES = 7  # below the largest value. What is smaller still lands in the first bin
_LINEAR_BINS = 100


def histogram(values: Tensor, *, log: bool = False) -> Histogram:
    """With `log`, of the magnitudes, on bins that are the same for every histogram. NaN and infinity are in no bin."""
    finite = values.detach().flatten().float()
    finite = finite[finite.isfinite()]
    if log:
        finite = finite[finite != 0].abs().log10() * _BINS_PER_DECADE
    if len(finite) == 0:
        return Histogram((), (), log)
    low, high = finite.min().item(), finite.max().item()
    if log:
        high = math.floor(high) + 1
        low = max(math.floor(low), high - _DECADES * _BINS_PER_DECADE)
    elif low == high:
        low, high = low - 0.5, high + 0.5
    bins = int(high - low) if log else _LINEAR_BINS
    places = ((finite - low) * (bins / (high - low))).long().clamp(0, bins - 1)
    shares = places.bincount(minlength=bins).cpu().double() / values.numel()
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)
    return Histogram(tuple((10 ** (edges / _BINS_PER_DECADE) if log else edges).tolist()), tuple(shares.tolist()), log)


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
