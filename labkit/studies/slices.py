"""A piece of a layer's work that is small enough for Triton's interpreter."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layer import MoELayer, Routing

_TOKENS = 16  # the fewest whose median row is held to a limit
_MOST_EXPERTS = 3
_WEIGHTS = 2_000_000  # about a second and a half
_LARGEST_EXPERT = 20_000_000


class Slice(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor  # -1 for the experts that are left out
    description: str


def fits_the_interpreter(layer: MoELayer) -> bool:
    return _expert_size(layer) <= _LARGEST_EXPERT


def slice_of(layer: MoELayer, x: Tensor, routing: Routing) -> Slice:
    """The busiest few experts, and the first tokens that use one of them."""
    weights, ids = routing
    load = ids[layer._held_ids(ids) >= 0].bincount(minlength=layer.num_experts)
    count = max(1, min(_MOST_EXPERTS, _WEIGHTS // _expert_size(layer), int(load.count_nonzero())))
    kept = torch.isin(ids, load.argsort(descending=True, stable=True)[:count])
    rows = kept.any(1).nonzero().flatten()[:_TOKENS]
    description = f"{len(rows)} of {len(x):,} tokens on {count} of {layer.num_experts} experts"
    return Slice(x[rows], weights[rows], ids.where(kept, -1)[rows], description)


def _expert_size(layer: MoELayer) -> int:
    return 3 * layer.gate.shape[1] * layer.hidden_size
