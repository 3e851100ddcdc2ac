"""MoELayer: a router, its experts and perhaps a shared expert."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .errors import LabkitError
from .formats import QuantizedTensor, fp8, nvfp4
from .formats.checks import FLOATS, choose, require_finite, require_shape, require_tensor
from .formats.tensor import adopt, as_quantized, quantize, read_device
from .kernels import pick_backend, should_check_ids
from .reference import _experts as reference_experts
from .reference import _routing as reference_routing
from .reference._operations import read_intermediate
from .specs.experts import ACTIVATIONS, Activation, Experts, Scale, Weight, describe_experts, read_tokens
from .specs.routing import read_ids, read_weights
from .specs.traits import Traits

Routing = tuple[Tensor, Tensor]  # topk_weights, topk_ids

_ROLES = ("gate", "up", "down")
_ALSO_IN_SHARED_EXPERT = ("swiglu_limit", "clamp", "activations")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class MoELayer:
    """gate and up are [E, I, H], down is [E, H, I] and router is [E, H]. The options are those of `fused_experts`.

    A shared expert is itself a layer of one expert, whose router may be None for a weight of 1.
    A layer never changes: the methods that would change it return a new one.
    """

    gate: Weight
    up: Weight
    down: Weight
    router: Tensor
    top_k: int
    renormalize: bool
    shared_expert: "MoELayer | None"
    swiglu_limit: float | None
    clamp: str
    activations: str
    input_scales: tuple[float, float] | None
    _traits: Traits

    def __init__(
        self,
        gate: Weight,
        up: Weight,
        down: Weight,
        router: Weight | None,
        top_k: int,
        *,
        renormalize: bool,
        shared_expert: "MoELayer | None" = None,
        swiglu_limit: float | None = None,
        clamp: str = "before",
        activations: str = "auto",
        input_scales: Sequence[Scale] | None = None,
        _traits: Traits | None = None,
    ) -> None:
        traits = _traits or Traits()
        activations = choose("activations", activations, (*ACTIVATIONS, "checkpoint"))
        if activations == "checkpoint":
            if traits.stored.problem:
                raise LabkitError(f'activations="checkpoint" cannot be met: {traits.stored.problem}')
            activations, input_scales = traits.stored.activations, traits.stored.input_scales
        first = describe_experts(
            (gate, up), down, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
        ).gate
        router = _read_router(router, first.experts, first.columns, first.stack.device, traits)
        rule = dataclasses.replace(traits.routing, top_k=top_k, renormalize=renormalize)
        rule.check(len(router))
        _check_shared_expert(shared_expert, router)
        vars(self).update(
            gate=gate,
            up=up,
            down=down,
            router=router,
            top_k=int(top_k),
            renormalize=renormalize,
            shared_expert=shared_expert,
            swiglu_limit=swiglu_limit,
            clamp=clamp.strip().lower(),
            activations=activations,
            input_scales=None if input_scales is None else (float(input_scales[0]), float(input_scales[1])),
            _traits=dataclasses.replace(traits, routing=dataclasses.replace(rule, top_k=int(top_k))).to(router.device),
            _places=_places_of(traits.held, router),
        )

    @property
    def hidden_size(self) -> int:
        return self.router.shape[1]

    @property
    def num_experts(self) -> int:
        """How many experts the router chooses among. A shard holds fewer: `gate.shape[0]`."""
        return len(self.router)

    @property
    def device(self) -> torch.device:
        return self.router.device

    @property
    def nbytes(self) -> int:
        extras = [*self._traits.biases.values(), *self._traits.routing.tensors().values()]
        parts = [self.gate, self.up, self.down, self.router, *extras, self.shared_expert]
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def reference(self) -> "_Reference":
        """The layer's definition in float32: call it, or its `route` or `routed`, as you would the layer."""
        return _Reference(self)

    def __call__(self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto") -> Tensor:
        """Router, experts and shared expert on x [..., H]. Only hash-routed layers need `input_ids`."""
        if self._is_only_its_shared_expert:
            assert self.shared_expert is not None
            return self.shared_expert(x, backend=backend)
        weights, ids = self.route(x, input_ids, backend)
        out = self._run(pick_backend(backend, self.device).run_experts, x, weights, ids, check_ids=False)
        return out if self.shared_expert is None else out.add_(self.shared_expert(x, backend=backend))

    def route(self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto") -> Routing:
        """float32 weights and int64 expert ids, each [..., k]."""
        return self._route(pick_backend(backend, self.device), x, input_ids)

    def routed(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, backend: str = "auto", *, check_ids: bool = False
    ) -> Tensor:
        """The routed experts alone. Those that a shard does not hold add nothing."""
        run = pick_backend(backend, self.device).run_experts
        return self._run(run, x, topk_weights, topk_ids, check_ids=should_check_ids(backend, self.device, check_ids))

    def replace(self, **changes: Any) -> "MoELayer":
        """The layer with other constructor arguments. The limit, clamp and activations reach the shared expert too."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - names:
            raise LabkitError(f"a layer has no {name!r}: it has {', '.join(n for n in names if n[0] != '_')}")
        arguments = {name: getattr(self, name) for name in names}
        if "activations" in changes:
            arguments["input_scales"] = None  # they belonged to the old rounding
        inherited = {name: changes[name] for name in _ALSO_IN_SHARED_EXPERT if name in changes}
        if self.shared_expert is not None and inherited and "shared_expert" not in changes:
            arguments["shared_expert"] = self.shared_expert.replace(**inherited)
        return MoELayer(**arguments | changes)

    def to(self, device: torch.device | str | int) -> "MoELayer":
        target = read_device(device)
        moved = {name: getattr(self, name).to(target) for name in (*_ROLES, "router")}
        return self.replace(**moved, shared_expert=self._shared(lambda shared: shared.to(target)))

    def quantize(self, format: str, **format_options: Any) -> "MoELayer":
        """The routed and shared experts in another format, each matrix on its own. The router is left alone."""
        matrices = {role: quantize(getattr(self, role), format, **format_options) for role in _ROLES}
        shared = self._shared(lambda shared: shared.quantize(format, **format_options))
        scales = None if self.activations == "auto" else self.input_scales  # "auto" may now mean another rounding
        return self.replace(**matrices, shared_expert=shared, input_scales=scales)

    def with_activations(
        self,
        activations: str,
        calibrate: Tensor | None = None,
        input_ids: Tensor | None = None,
        routing: Routing | None = None,
    ) -> "MoELayer":
        """The layer with the inputs of its GEMMs rounded. Each token takes its own scale, unless a batch is given
        to `calibrate` static ones on; `routing` then stands in for the router.
        """
        layer = self.replace(activations=activations)
        if calibrate is None:
            return layer
        formats = {getattr(layer._experts(), role).rounding.format for role in _ROLES} - {"none"}
        if not formats or activations.strip().lower() == "checkpoint":
            raise LabkitError(f'activations={activations!r} has no scales to calibrate here: use "fp8" or "nvfp4"')
        scale_for = nvfp4.global_scale_for if formats == {"nvfp4"} else fp8.scale_for
        scales = [scale_for(amax) for amax in self._largest_inputs(calibrate, input_ids, routing)]
        shared = self._shared(lambda shared: shared.with_activations(activations, calibrate))
        return layer.replace(input_scales=scales, shared_expert=shared)

    def merge_global_scales(self) -> "MoELayer":
        """Give NVFP4 gate and up the larger of their global scales, as engines with one scale for both must.

        The other's block scales are rounded again, which is lossy.
        """
        if not (self._has_global_scales or (self.shared_expert and self.shared_expert._has_global_scales)):
            raise LabkitError("only NVFP4 has global scales to merge, and this layer's gate and up are not NVFP4")
        shared = self._shared(lambda shared: shared.merge_global_scales() if shared._has_global_scales else shared)
        if not self._has_global_scales:
            return self.replace(shared_expert=shared)
        gate, up = (nvfp4.Nvfp4(**as_quantized(role, getattr(self, role))._encoding.parts()) for role in ("gate", "up"))
        larger = torch.maximum(gate.global_scale, up.global_scale)
        return self.replace(
            gate=adopt("nvfp4", **gate.rescaled(larger).parts()),
            up=adopt("nvfp4", **up.rescaled(larger).parts()),
            shared_expert=shared,
        )

    def __repr__(self) -> str:
        held, inner, _ = self._experts().gate.stack.shape
        experts = f"{held}" if held == self.num_experts else f"{held} of {self.num_experts}"
        shared = "" if self.shared_expert is None else " and a shared one"
        sizes = f"top-{self.top_k}, H {self.hidden_size}, I {inner}"
        return f"MoELayer({experts} experts{shared}, {sizes}, {'/'.join(self._formats)} on {self.device})"

    @property
    def _formats(self) -> list[str]:
        """The distinct formats of gate, up and down."""
        return list(dict.fromkeys(as_quantized(role, getattr(self, role)).format for role in _ROLES))

    @property
    def _has_global_scales(self) -> bool:
        return all(isinstance(each, QuantizedTensor) and each.format == "nvfp4" for each in (self.gate, self.up))

    @property
    def _is_only_its_shared_expert(self) -> bool:
        """Then there is nothing to route, and a hash layer needs no token ids."""
        return self._traits.held == () and self.shared_expert is not None

    def _shared(self, change: Callable[["MoELayer"], "MoELayer"]) -> "MoELayer | None":
        return None if self.shared_expert is None else change(self.shared_expert)

    def _experts(self) -> Experts:
        experts = describe_experts(
            (self.gate, self.up),
            self.down,
            swiglu_limit=self.swiglu_limit,
            clamp=self.clamp,
            activations=self.activations,
            input_scales=self.input_scales,
        )
        changes: dict[str, Any] = {
            role: dataclasses.replace(getattr(experts, role), bias=bias) for role, bias in self._traits.biases.items()
        }
        if self._traits.gpt_oss_activation:
            changes["activation"] = Activation("gpt-oss", experts.activation.limit)
        return dataclasses.replace(experts, **changes) if changes else experts

    def _held_ids(self, ids: Tensor) -> Tensor:
        """Expert ids as places in this layer's matrices, and -1 for the experts that it does not hold."""
        places: Tensor | None = vars(self)["_places"]
        return ids if places is None else places[ids.clamp(-1, self.num_experts)]

    def _route(self, engine: Any, x: Tensor, input_ids: Tensor | None) -> Routing:
        x = read_tokens(x, self._experts().gate, any_leading=True)
        rule = self._traits.routing
        token_ids = rule.read_input_ids(input_ids, x)
        weights, ids = engine.route(engine.router_logits(_rows(x), self.router.detach()), rule, token_ids)
        shape = (*x.shape[:-1], self.top_k)
        return weights.reshape(shape), ids.reshape(shape)

    def _run(self, run: Callable[..., Tensor], x: Tensor, weights: Tensor, ids: Tensor, *, check_ids: bool) -> Tensor:
        experts = self._experts()
        x = read_tokens(x, experts.gate, any_leading=True)
        ids = read_ids(ids, x, self.num_experts, check_values=check_ids)
        weights = read_weights(weights, ids, x)
        return run(_rows(x), experts, _rows(weights), _rows(self._held_ids(ids))).view(x.shape)

    def _largest_inputs(self, x: Tensor, input_ids: Tensor | None, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """The amax that enters each GEMM when nothing is rounded."""
        experts = self.replace(activations="none")._experts()
        x = read_tokens(x, experts.gate, any_leading=True)
        if x.numel() == 0:
            raise LabkitError("calibrate has no tokens: expected a batch of the layer's inputs")
        require_finite("calibrate", x)
        largest = x.abs().max()
        if self._is_only_its_shared_expert:
            return largest, largest  # there is no routed GEMM to use them
        _, ids = self.reference.route(x, input_ids) if routing is None else routing
        ids = _rows(self._held_ids(read_ids(ids, x, self.num_experts, check_values=True)))
        peaks = [piece.abs().max() for piece in reference_experts.down_inputs(_rows(x), experts, ids)]
        if not peaks:
            raise LabkitError("no token of calibrate is routed to an expert that this layer holds")
        return largest, torch.stack(peaks).max()


@dataclasses.dataclass(frozen=True)
class _Reference:
    _layer: MoELayer

    def __call__(
        self, x: Tensor, input_ids: Tensor | None = None, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        shared = self._layer.shared_expert
        if shared is None:
            return self.routed(x, *self.route(x, input_ids), intermediate=intermediate)
        out = shared.reference(x, intermediate=intermediate)
        if self._layer._is_only_its_shared_expert:
            return out
        return self.routed(x, *self.route(x, input_ids), intermediate=intermediate) + out

    def route(self, x: Tensor, input_ids: Tensor | None = None) -> Routing:
        return self._layer._route(reference_routing, x, input_ids)

    def routed(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, intermediate: torch.dtype | None = None
    ) -> Tensor:
        run = partial(reference_experts.run_experts, intermediate=read_intermediate(intermediate))
        return self._layer._run(run, x, topk_weights, topk_ids, check_ids=True)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _read_router(router: Weight | None, held: int, hidden: int, device: torch.device, traits: Traits) -> Tensor:
    if router is None and held == 1:
        return torch.zeros(1, hidden, dtype=torch.bfloat16, device=device)  # the softmax of one logit is 1
    matrix = router.dequantize() if isinstance(router, QuantizedTensor) else router
    checked = require_tensor("router", matrix, FLOATS)
    experts = held if traits.held is None else len(checked)
    require_shape("router", checked, (experts, hidden))
    if checked.device != device:
        raise LabkitError(f"the router is on {checked.device} and the experts on {device}: expected one device")
    assert matrix is not None
    return matrix


def _check_shared_expert(shared: object, router: Tensor) -> None:
    if shared is None:
        return
    if (
        not isinstance(shared, MoELayer)
        or shared.router.shape != (1, router.shape[1])
        or shared.device != router.device
    ):
        expected = f"an MoELayer of one expert with H {router.shape[1]} on {router.device}"
        raise LabkitError(f"shared_expert is {shared!r}: expected {expected}")


def _places_of(held: tuple[int, ...] | None, router: Tensor) -> Tensor | None:
    """For a shard: each expert's place in its matrices. One more entry, -1, serves the ids -1 and E."""
    if held is None:
        return None
    places = torch.full((len(router) + 1,), -1)
    places[list(held)] = torch.arange(len(held))
    return places.to(router.device)
