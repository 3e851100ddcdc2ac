"""Static input scales, from the largest value that enters each GEMM on a batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import fp8, nvfp4
from ..formats.checks import read_floats, require_finite
from ..reference._experts import down_inputs
from ..specs.experts import read_tokens
from ..specs.routing import Routing, read_ids
from .forward import as_rows

if TYPE_CHECKING:
    from .moe import MoELayer

_SCALE_FOR = {"fp8": fp8.scale_for, "nvfp4": nvfp4.global_scale_for}


def calibrated(layer: "MoELayer", batch: Tensor, input_ids: Tensor | None, routing: Routing | None) -> "MoELayer":
    """Under "auto" the routed or the shared experts may round nothing. Those are left without scales."""
    shared = layer.shared_expert
    if not any(rounded_to(part) for part in (layer, shared) if part is not None):
        raise LabkitError(f'activations={layer.activations!r} has no scales to calibrate here: use "fp8" or "nvfp4"')
    scales = None
    if format := rounded_to(layer):
        scales = [_SCALE_FOR[format](amax) for amax in _largest_inputs(layer, batch, input_ids, routing)]
    if shared is not None and rounded_to(shared):
        shared = calibrated(shared, batch, None, None)
    return layer.replace(input_scales=scales, shared_expert=shared)


def rounded_to(layer: "MoELayer") -> str | None:
    """No choice of `activations` rounds one matrix's input to FP8 and another's to NVFP4."""
    experts = layer._experts()
    formats = (each.rounding.format for each in (experts.gate, experts.up, experts.down))
    return next((format for format in formats if format != "none"), None)


def _largest_inputs(
    layer: "MoELayer", batch: Tensor, input_ids: Tensor | None, routing: Routing | None
) -> tuple[Tensor, Tensor]:
    """The amax that enters each GEMM when nothing is rounded."""
    experts = layer.replace(activations="none")._experts()
    x = read_tokens(read_floats("calibrate", batch), experts.gate, any_leading=True)
    if x.numel() == 0:
        raise LabkitError("calibrate has no tokens: expected a batch of the layer's inputs")
    require_finite("calibrate", x)
    largest = x.abs().max()
    if layer._is_only_its_shared_expert:
        return largest, largest  # there is no routed GEMM to use them
    ids = layer._held_ids(as_rows(_expert_ids(layer, x, input_ids, routing)))
    peaks = [piece.abs().max() for piece in down_inputs(as_rows(x), experts, ids)]
    if not peaks:
        raise LabkitError("no token of calibrate is routed to an expert that this layer holds")
    peak = torch.stack(peaks).max()
    require_finite("the input of down on calibrate", peak)
    return largest, peak


def _expert_ids(layer: "MoELayer", x: Tensor, input_ids: Tensor | None, routing: Routing | None) -> Tensor:
    if routing is None:
        return layer.reference.route(x, input_ids)[1]
    if not isinstance(routing, tuple | list) or len(routing) != 2:
        raise LabkitError(f"routing is a {type(routing).__name__}: expected the pair (topk_weights, topk_ids)")
    return read_ids(routing[1], x, layer.num_experts, check_values=True)
