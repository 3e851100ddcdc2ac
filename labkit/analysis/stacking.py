"""How error grows through a stack of layers with residuals."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from ..errors import LabkitError
from ..layer import MoELayer, Routing
from ..records import DriftStep
from .comparison import compare
from .statistics import rerouted_share

Variants = Callable[[MoELayer, Tensor, Routing], Mapping[str, MoELayer]]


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
