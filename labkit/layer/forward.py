"""A layer's forward pass. The steps are the same for every back end and for the reference; only the engine differs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..kernels import pick_backend, should_check_ids
from ..kernels.custom_ops import entry_point, like_x, routing_like
from ..reference import _experts as reference_experts
from ..reference import _routing as reference_routing
from ..reference._operations import read_intermediate
from ..specs.experts import Experts, read_tokens
from ..specs.keywords import checks_keywords
from ..specs.routing import Logits, Routing, held_ids, read_ids, read_weights

if TYPE_CHECKING:
    from .moe import MoELayer


class _Engine(NamedTuple):
    """The functions are those of a `Backend`."""

    router_logits: Callable[[Tensor, Tensor], Tensor]
    route: Callable[[Logits], Routing]
    run_experts: Callable[[Tensor, Experts, Logits | Routing, Tensor | None, Tensor | None, torch.dtype | None], Tensor]
    checks_ids: bool  # whether it looks at the caller's expert ids and token ids, which waits for a GPU


def _backend_engine(backend: str, device: torch.device, check_ids: bool = False) -> _Engine:
    chosen = pick_backend(backend, device)
    return _Engine(chosen.router_logits, chosen.route, chosen.run_experts, should_check_ids(backend, device, check_ids))


def _reference_engine(intermediate: torch.dtype | None = None) -> _Engine:
    inner_dtype = read_intermediate(intermediate)

    def route(logits: Logits) -> Routing:
        return reference_routing.route(*logits)

    def run_experts(
        x: Tensor, experts: Experts, routing: Logits | Routing, places: Tensor | None, addend: Tensor | None, _: object
    ) -> Tensor:
        weights, ids = route(routing) if isinstance(routing, Logits) else routing
        out = reference_experts.run_experts(x, experts, weights, held_ids(ids, places), inner_dtype)
        return out if addend is None else out.add_(addend)

    return _Engine(reference_routing.router_logits, route, run_experts, checks_ids=True)


@entry_point("layer", like_x)
def call_whole(x: Tensor, layer: "MoELayer", input_ids: Tensor | None, backend: str) -> Tensor:
    return _whole(layer, _backend_engine(backend, layer.device), x, input_ids).to(x.dtype)


@entry_point("layer_route", lambda x, layer, *others: routing_like(x, layer.top_k))
def call_route(x: Tensor, layer: "MoELayer", input_ids: Tensor | None, backend: str) -> Routing:
    return _route(layer, _backend_engine(backend, layer.device), x, input_ids)


@entry_point("layer_routed", like_x)
def call_routed(x: Tensor, layer: "MoELayer", weights: Tensor, ids: Tensor, backend: str, check_ids: bool) -> Tensor:
    return _routed(layer, _backend_engine(backend, layer.device, check_ids), x, weights, ids).to(x.dtype)


def _whole(
    layer: "MoELayer", engine: _Engine, x: Tensor, input_ids: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    shared = layer.shared_expert
    if shared is not None and layer._is_only_its_shared_expert:
        return _whole(shared, engine, x, None, dtype)
    experts = layer._experts()
    x = read_tokens(x, experts.gate, any_leading=True)
    addend = None if shared is None else _whole(shared, engine, as_rows(x), None, torch.float32)
    logits = _logits(layer, engine, x, input_ids)
    return engine.run_experts(as_rows(x), experts, logits, layer._places, addend, dtype).view(x.shape)


def _route(layer: "MoELayer", engine: _Engine, x: Tensor, input_ids: Tensor | None) -> Routing:
    x = read_tokens(x, layer._experts().gate, any_leading=True)
    weights, ids = engine.route(_logits(layer, engine, x, input_ids))
    shape = (*x.shape[:-1], layer.top_k)
    return weights.reshape(shape), ids.reshape(shape)


def _routed(layer: "MoELayer", engine: _Engine, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    experts = layer._experts()
    x = read_tokens(x, experts.gate, any_leading=True)
    ids = read_ids(topk_ids, x, layer.num_experts, check_values=engine.checks_ids)
    routing = as_rows(read_weights(topk_weights, ids, x)), as_rows(ids)
    return engine.run_experts(as_rows(x), experts, routing, layer._places, None, None).view(x.shape)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _logits(layer: "MoELayer", engine: _Engine, x: Tensor, input_ids: Tensor | None) -> Logits:
    rule = layer._traits.routing
    token_ids = rule.read_input_ids(input_ids, x, check_values=engine.checks_ids)
    return Logits(engine.router_logits(as_rows(x), layer.router.detach()), rule, token_ids)


@dataclass(frozen=True)
class LayerReference:
    """What `layer.reference` gives. `intermediate` is as in `labkit.reference`."""

    _layer: "MoELayer"

    @checks_keywords
    def __call__(
        self, x: Tensor, input_ids: Tensor | None = None, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        return _whole(self._layer, _reference_engine(intermediate), x, input_ids)

    @checks_keywords
    def route(self, x: Tensor, input_ids: Tensor | None = None) -> Routing:
        return _route(self._layer, _reference_engine(), x, input_ids)

    @checks_keywords
    def routed(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        return _routed(self._layer, _reference_engine(intermediate), x, topk_weights, topk_ids)
