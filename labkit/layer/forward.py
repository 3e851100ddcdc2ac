"""A layer's forward pass. The steps are the same for every back end and for the reference; only the engine differs."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import pick_backend, should_check_ids
from ..kernels.repeats import repeatable
from ..reference import _experts as reference_experts
from ..reference import _routing as reference_routing
from ..reference._operations import read_intermediate
from ..specs.experts import Experts, read_tokens
from ..specs.keywords import checks_keywords
from ..specs.routing import RoutingRule, read_ids, read_weights

if TYPE_CHECKING:
    from .moe import MoELayer

Routing = tuple[Tensor, Tensor]  # topk_weights, topk_ids


class Engine(NamedTuple):
    router_logits: Callable[[Tensor, Tensor], Tensor]
    route: Callable[[Tensor, RoutingRule, Tensor | None], Routing]
    run_experts: Callable[[Tensor, Experts, Tensor, Tensor], Tensor]
    checks_ids: bool  # whether it looks at the caller's expert ids and token ids, which waits for a GPU


def backend_engine(backend: str, device: torch.device, check_ids: bool = False) -> Engine:
    chosen = pick_backend(backend, device)
    return Engine(chosen.router_logits, chosen.route, chosen.run_experts, should_check_ids(backend, device, check_ids))


def reference_engine(intermediate: torch.dtype | None = None) -> Engine:
    run_experts = partial(reference_experts.run_experts, intermediate=read_intermediate(intermediate))
    return Engine(reference_routing.router_logits, reference_routing.route, run_experts, checks_ids=True)


# A layer's router and routed experts, on x and input_ids.
Own = Callable[["MoELayer", Tensor, Tensor | None], Tensor]


def whole(layer: "MoELayer", own: Own, x: Tensor, input_ids: Tensor | None) -> Tensor:
    shared = layer.shared_expert
    if shared is not None and layer._is_only_its_shared_expert:
        return whole(shared, own, x, None)
    out = own(layer, x, input_ids)
    return out if shared is None else out.add_(whole(shared, own, x, None))


def _own(engine: Engine, layer: "MoELayer", x: Tensor, input_ids: Tensor | None) -> Tensor:
    experts = layer._experts()
    x = read_tokens(x, experts.gate, any_leading=True)
    weights, ids = _route_rows(layer, engine, x, input_ids)
    return engine.run_experts(as_rows(x), experts, weights, layer._held_ids(ids)).view(x.shape)


def own_on_backend(backend: str, layer: "MoELayer", x: Tensor, input_ids: Tensor | None) -> Tensor:
    # A layer never changes, but the plain tensors that it was given may, so they count as arguments.
    return _own_repeated(x, input_ids, backend, weakref.ref(layer), (layer.gate, layer.up, layer.down, layer.router))


@repeatable
def _own_repeated(x: Tensor, input_ids: Tensor | None, backend: str, layer_ref: Any, matrices: tuple) -> Tensor:
    layer = layer_ref()
    return _own(backend_engine(backend, layer.device), layer, x, input_ids)


def route(layer: "MoELayer", engine: Engine, x: Tensor, input_ids: Tensor | None) -> Routing:
    x = read_tokens(x, layer._experts().gate, any_leading=True)
    weights, ids = _route_rows(layer, engine, x, input_ids)
    shape = (*x.shape[:-1], layer.top_k)
    return weights.reshape(shape), ids.reshape(shape)


def routed(layer: "MoELayer", engine: Engine, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    experts = layer._experts()
    x = read_tokens(x, experts.gate, any_leading=True)
    ids = read_ids(topk_ids, x, layer.num_experts, check_values=engine.checks_ids)
    weights = read_weights(topk_weights, ids, x)
    return engine.run_experts(as_rows(x), experts, as_rows(weights), layer._held_ids(as_rows(ids))).view(x.shape)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _route_rows(layer: "MoELayer", engine: Engine, x: Tensor, input_ids: Tensor | None) -> Routing:
    rule = layer._traits.routing
    token_ids = rule.read_input_ids(input_ids, x, check_values=engine.checks_ids)
    return engine.route(engine.router_logits(as_rows(x), layer.router.detach()), rule, token_ids)


@dataclass(frozen=True)
class LayerReference:
    """What `layer.reference` gives. `intermediate` is as in `labkit.reference`."""

    _layer: "MoELayer"

    @checks_keywords
    def __call__(
        self, x: Tensor, input_ids: Tensor | None = None, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        return whole(self._layer, partial(_own, reference_engine(intermediate)), x, input_ids)

    @checks_keywords
    def route(self, x: Tensor, input_ids: Tensor | None = None) -> Routing:
        return route(self._layer, reference_engine(), x, input_ids)

    @checks_keywords
    def routed(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        return routed(self._layer, reference_engine(intermediate), x, topk_weights, topk_ids)
