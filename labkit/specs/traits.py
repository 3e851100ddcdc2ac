"""What a layer knows beyond MoELayer's public arguments: its model family's habits, and what its file said."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from .routing import RoutingRule


@dataclass(frozen=True)
class StoredActivations:
    """What `activations="checkpoint"` stands for."""

    activations: str = "none"  # none, fp8, fp8-ue8m0 or nvfp4
    input_scales: tuple[float, float] | None = None
    problem: str = ""  # why the file's request cannot be met; not raised for a caller who names another rounding


@dataclass(frozen=True, eq=False)
class Traits:
    routing: RoutingRule = field(default_factory=lambda: RoutingRule(top_k=1))  # but for the layer's top_k, renormalize
    gpt_oss_activation: bool = False
    biases: Mapping[str, Tensor] = field(default_factory=dict)  # "gate", "up" or "down" to [experts held, N]
    held: tuple[int, ...] | None = None  # an expert-parallel shard's experts, in the order of its matrices
    stored: StoredActivations = StoredActivations(problem="this layer was not loaded from a checkpoint")
    follows_file: bool = False  # nobody chose the layer's rounding, so it lasts only as long as the file's formats
    model_type: str = ""  # as in the checkpoint's config
    layer_index: int = 0

    UNREAD_BY_CALLS = ("stored", "follows_file", "model_type", "layer_index")

    def to(self, device: torch.device) -> Self:
        biases = {role: bias.to(device) for role, bias in self.biases.items()}
        return replace(self, routing=self.routing.to(device), biases=biases)
