"""The arguments of a layer that no operation has: whole stacks, a router, and the file's own activation rounding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.checks import FLOATS, choose, require_shape, require_tensor
from ..formats.tensor import as_quantized
from ..specs.experts import ACTIVATIONS, Experts, Projection, Weight, read_input_scales
from ..specs.traits import StoredActivations, Traits


def read_stack(name: str, weight: Weight) -> Weight:
    """A lone matrix becomes a stack of one expert. A plain tensor is never copied, so that edits show through."""
    checked = as_quantized(name, weight)
    if len(checked.shape) == 3:
        return weight
    if isinstance(weight, QuantizedTensor):
        return QuantizedTensor(weight.format, weight._encoding, True)
    return weight.detach()[None]


def read_activations(
    activations: str, input_scales: object, stored: StoredActivations
) -> tuple[str, tuple[float, float] | None]:
    """The rounding that is meant, with its static scales as Python numbers."""
    activations = choose("activations", activations, (*ACTIVATIONS, "checkpoint"))
    if activations == "checkpoint":
        if stored.problem:
            raise LabkitError(f'activations="checkpoint" cannot be met: {stored.problem}. For weight-only, use "none"')
        if input_scales is not None:
            raise LabkitError('activations="checkpoint" brings its own input_scales: to give others, name the format')
        return stored.activations, stored.input_scales
    if input_scales is None:
        return activations, None
    first, second = read_input_scales(input_scales)
    return activations, (float(first), float(second))


def rounding_after(arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """What a layer's `changes` imply for the arguments that say how its activations are rounded."""
    traits: Traits = changes.get("_traits") or arguments["_traits"]
    replaced = [role for role in ("gate", "up", "down") if role in changes]
    outlived = traits.follows_file and any(
        as_quantized(role, changes[role]).format != as_quantized(role, arguments[role]).format for role in replaced
    )
    if "activations" not in changes and not outlived:
        return {}
    return {
        "activations": changes.get("activations", "auto"),
        "input_scales": changes.get("input_scales"),  # the old ones belonged to the old rounding
        "_traits": replace(traits, follows_file=False),
    }


def read_router(router: Weight | None, gate: Projection, held: tuple[int, ...] | None) -> Tensor:
    device = gate.stack.device
    if router is None:
        if gate.experts != 1 or held is not None:
            raise LabkitError("router is None: expected [E, H], which only a layer of one expert can do without")
        return torch.zeros(1, gate.columns, dtype=torch.bfloat16, device=device)  # the softmax of one logit is 1
    matrix = router.dequantize() if isinstance(router, QuantizedTensor) else router
    require_tensor("router", matrix, FLOATS)
    experts = gate.experts if held is None or matrix.ndim != 2 else max(len(matrix), max(held, default=0) + 1)
    require_shape("router", matrix, (experts, gate.columns))
    if matrix.device != device:
        raise LabkitError(f"the router is on {matrix.device} and the experts on {device}: expected one device")
    return matrix


def check_traits(traits: Traits, experts: Experts) -> None:
    """Matrices that replace those of a loaded layer must still fit what came with them."""
    count = experts.gate.experts
    if traits.held is not None and len(traits.held) != count:
        raise LabkitError(f"gate has {count} experts: expected the {len(traits.held)} that this shard holds")
    for role, bias in traits.biases.items():
        require_shape(f"the bias of {role}", bias, (count, getattr(experts, role).rows))


def places_of(held: tuple[int, ...] | None, router: Tensor) -> Tensor | None:
    """For a shard: each expert's place in its matrices. One more entry, -1, serves the ids -1 and E."""
    if held is None:
        return None
    places = {expert: place for place, expert in enumerate(held)}
    return torch.tensor([places.get(expert, -1) for expert in range(len(router) + 1)], device=router.device)
