"""The inputs that a kernel is put through. Each stands for a way in which MoE kernels break."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...layer import MoELayer

TYPICAL = "typical"
OUTLIERS = "outliers"

_TOKENS = 64
_RAGGED_TOKENS = 67  # a prime, just past a tile
_CROWD = 131  # more than any one tile of an expert's rows holds
_DECISIVE = 1e4  # added to a logit, to force or forbid an expert
_MASSIVE_CHANNELS = 4
_MASSIVE_LENGTH = 8  # times that of the other tokens, as the first token of a text has


class Case(NamedTuple):
    name: str
    x: Tensor  # [T, H]
    weights: Tensor  # float32 [T, k]
    ids: Tensor  # int64 [T, k], as the layer numbers its experts


def hard_cases(layer: MoELayer, dtype: torch.dtype) -> list[Case]:
    """Seeded. The routing is drawn, not taken from the router, so that each case is what its name says."""
    held = torch.tensor(layer._traits.held or range(layer.num_experts))
    count, hidden = len(held), layer.hidden_size
    top_k = min(layer.top_k, count)
    seeded = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")

    def case(name: str, x: Tensor, preference: Tensor | float = 0.0) -> Case:
        places = (normal(len(x), count) + preference).topk(top_k).indices
        weights = (normal(len(x), top_k) / 2).softmax(1) * layer._traits.routing.scaling
        return Case(name, x.to(layer.device, dtype), weights.to(layer.device), held[places].to(layer.device))

    place = torch.arange(count)
    cases = [case(TYPICAL, normal(_TOKENS, hidden)), case("one token", normal(1, hidden))]
    if count > top_k:
        empty = torch.tensor([count // 2, 0, count - 1][: count - top_k])
        cases.append(case("an empty expert", normal(_TOKENS // 2, hidden), -_DECISIVE * torch.isin(place, empty)))
    cases.append(case("all on one expert", normal(_CROWD, hidden), _DECISIVE * (place >= count - top_k)))
    cases.append(case("ragged sizes", normal(_RAGGED_TOKENS, hidden), -3.0 * place / count))

    outliers = normal(_TOKENS, hidden)
    outliers[0, :_MASSIVE_CHANNELS] = _MASSIVE_LENGTH * math.sqrt(hidden / _MASSIVE_CHANNELS)
    outliers[1] = 0  # its dynamic scale is 0 / 0 unless the kernel floors it
    outliers[2:4] *= _MASSIVE_LENGTH  # these reach the clamp
    return [*cases, case(OUTLIERS, outliers)]
