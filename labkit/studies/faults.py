"""Outputs with a fault planted in them, for showing `diagnose` at work.

They are made by the layer's own back end from altered weights and routing, and share nothing with its replays.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats import QuantizedTensor
from ..formats.tensor import as_quantized
from ..layer import MoELayer
from .lab import Lab

Plant = Callable[[], Tensor]

_ROLES = ("gate", "up", "down")
_TILE = 16


def planted_faults(lab: Lab, layer: MoELayer) -> dict[str, Plant]:
    """For each fault that the layer can have, a function that gives its output on the lab's tokens.

    The key "none" plants nothing, and "unknown" a mistake that `diagnose` has no name for.
    """
    x, input_ids = lab.x, lab.input_ids
    weights, ids = layer.route(x, input_ids)
    routed = layer.routed(x, weights, ids)
    shared = torch.zeros_like(x) if layer.shared_expert is None else layer.shared_expert(x)
    right = routed + shared
    last_tile = torch.arange(len(x), device=x.device)[-min(_TILE, max(1, len(x) // 2)) :]
    some_channels = torch.arange(layer.hidden_size, device=x.device)[-_TILE:]
    busiest = ids[layer._held_ids(ids) >= 0].bincount(minlength=1).argmax()
    scaling = layer._traits.routing.scaling

    def run(change: Callable[[], MoELayer]) -> Tensor:
        return change().replace(shared_expert=layer.shared_expert)(x, input_ids)

    plants: dict[str, Plant] = {"none": lambda: right}
    plants |= {fault: partial(run, change) for fault, change in _faulty_layers(layer)}
    if layer.shared_expert is not None:
        plants["shared-expert-missing"] = lambda: routed
    return plants | {
        "gain": lambda: routed * (2 if scaling == 1 else scaling) + shared,
        "expert-missing": lambda: layer.routed(x, weights, ids.where(ids != busiest, -1)) + shared,
        "rows-dropped": lambda: right.index_fill(0, last_tile, 0),
        "non-finite": lambda: right.index_fill(0, last_tile, torch.nan),
        "all-zero": lambda: torch.zeros_like(right),
        "unknown": lambda: right.index_fill(1, some_channels, 0),
    }


def _faulty_layers(layer: MoELayer) -> Iterator[tuple[str, Callable[[], MoELayer]]]:
    formats = set(layer._formats)

    def each(change: Callable[[QuantizedTensor], Any]) -> Callable[[], MoELayer]:
        return lambda: layer.replace(**{role: change(as_quantized(role, getattr(layer, role))) for role in _ROLES})

    yield "gate-up-swapped", lambda: layer.replace(gate=layer.up, up=layer.gate)
    if formats <= {"nvfp4", "mxfp4", "int4"}:
        yield "nibbles-swapped", each(_with_nibbles_swapped)
    if formats == {"nvfp4"}:
        gate, up = as_quantized("gate", layer.gate), as_quantized("up", layer.up)
        yield "one-global-scale", lambda: layer.replace(up=_with(up, global_scale=gate.parts()["global_scale"]))
    if formats <= {"int4", "int8"}:
        yield "zero-point-off-by-one", each(_with_zero_points_raised)
        if "g_idx" in as_quantized("gate", layer.gate)[:1].parts():
            yield "g-idx-ignored", each(partial(_with, g_idx=None))
    if layer.swiglu_limit is not None:
        yield "no-clamp", lambda: layer.replace(swiglu_limit=None)
        if layer._experts().activation.kind == "before":
            yield "clamp-after-silu", lambda: layer.replace(clamp="after")
    if layer.renormalize:
        yield "not-renormalized", lambda: layer.replace(renormalize=False)


def _with(weight: QuantizedTensor, **changes: Any) -> QuantizedTensor:
    return QuantizedTensor.from_parts(weight.format, **weight.parts() | changes)


def _with_nibbles_swapped(weight: QuantizedTensor) -> QuantizedTensor:
    codes = weight.parts()["codes"]
    pairs = codes.view(torch.uint8)
    return _with(weight, codes=(pairs >> 4 | pairs << 4).view(codes.dtype))


def _with_zero_points_raised(weight: QuantizedTensor) -> QuantizedTensor:
    parts = weight.parts()
    bits = 4 if weight.format == "int4" else 8
    ones = 0xFFFF_FFFF // (2**bits - 1)  # 1 in each field of a word
    if "zeros" in parts:
        return _with(weight, zeros=parts["zeros"] + ones)
    experts, rows, groups = parts["scales"].shape
    word = ones * (2 ** (bits - 1) + 1) - 2**32  # as a signed integer
    return _with(weight, zeros=parts["codes"].new_full((experts, -(-rows * bits // 32), groups), word))
