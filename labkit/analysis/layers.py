"""What a layer's numerics are: its formats, the limits that it is held to, and what its static scales clip."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import nvfp4
from ..formats.elements import E4M3_MAX
from ..formats.integer import Integer, PackedIntegerCodes
from ..kernels import backend_name
from ..layer import MoELayer, Routing
from ..reference._experts import down_inputs
from .limits import Limits, limits_for

_LARGEST_CODE = {"nvfp4": nvfp4.LARGEST, "fp8": E4M3_MAX}
_ROUNDING_SLACK = 1 + 1e-6  # amax / 2688 * 2688 may come out just under amax


class Clipped(NamedTuple):
    gate_and_up: float
    down: float


def format_of(layer: MoELayer) -> str:
    """The routed experts' format, such as "nvfp4"; "int4/bf16" if the three matrices differ."""
    return "/".join(layer._formats)


def limits_of(layer: MoELayer, dtype: torch.dtype, backend: str = "auto") -> Limits:
    """The limits for the routed experts' kernel error on inputs of this dtype."""
    experts = layer._experts()
    projections = (experts.gate, experts.up, experts.down)
    roundings = {projection.rounding.format for projection in projections}
    return limits_for(
        dtype,
        activations=next(name for name in ("nvfp4", "fp8", "none") if name in roundings),
        integer_weights=any(isinstance(projection.stack, Integer | PackedIntegerCodes) for projection in projections),
        backend=backend_name(backend, layer.device),
    )


def whole_layer_limits(layer: MoELayer, dtype: torch.dtype) -> Limits:
    """The shared expert may be in a coarser format than the routed ones."""
    parts = [part for part in (layer, layer.shared_expert) if part is not None]
    return max((limits_of(part, dtype) for part in parts), key=lambda limits: limits.whole)


def whole_layer_reference(layer: MoELayer, x: Tensor, routing: Routing) -> Tensor:
    """`layer.reference(x)` on a given routing."""
    routed = layer.reference.routed(x, *routing)
    return routed if layer.shared_expert is None else routed + layer.shared_expert.reference(x)


def clipped_shares(layer: MoELayer, x: Tensor, input_ids: Tensor | None = None) -> Clipped:
    """The share of each GEMM's input that lies beyond its static scale. A scale per token clips nothing."""
    experts = layer._experts()
    if layer.input_scales is None:
        return Clipped(0.0, 0.0)
    _, ids = layer.reference.route(x, input_ids)
    first, second = (scale * _LARGEST_CODE[experts.gate.rounding.format] for scale in layer.input_scales)
    return Clipped(_share_above([x], first), _share_above(down_inputs(x, experts, layer._held_ids(ids)), second))


def _share_above(pieces: Iterable[Tensor], largest: float) -> float:
    above = total = 0
    for piece in pieces:
        above += int((piece.float().abs() > largest * _ROUNDING_SLACK).sum())
        total += piece.numel()
    return above / total if total else 0.0
