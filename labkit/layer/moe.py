"""MoELayer: a router, its experts and perhaps a shared expert."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.tensor import as_quantized, merge_global_scales, quantize, read_device
from ..specs.experts import Activation, Experts, Scale, Weight, describe_experts
from ..specs.keywords import UnknownKeyword, checks_keywords
from ..specs.routing import Routing, held_ids
from ..specs.traits import Traits
from . import forward
from .arguments import check_traits, places_of, read_activations, read_router, read_stack, rounding_after
from .calibration import calibrated
from .forward import LayerReference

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
    _places: Tensor | None = dataclasses.field(init=False)

    @checks_keywords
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
        gate, up, down = map(read_stack, _ROLES, (gate, up, down))
        activations, scales = read_activations(activations, input_scales, traits.stored)
        experts = describe_experts(
            (gate, up), down, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=scales
        )
        check_traits(traits, experts)
        router = read_router(router, experts.gate, traits.held)
        rule = traits.routing.choosing(top_k, renormalize, len(router))
        _check_shared_expert(shared_expert, router)
        vars(self).update(
            gate=gate,
            up=up,
            down=down,
            router=router,
            top_k=rule.top_k,
            renormalize=rule.renormalize,
            shared_expert=shared_expert,
            swiglu_limit=None if swiglu_limit is None else experts.activation.limit,
            clamp=clamp.strip().lower(),
            activations=activations,
            input_scales=scales,
            _traits=dataclasses.replace(traits, routing=rule).to(router.device),
            _places=places_of(traits.held, router),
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
    def reference(self) -> LayerReference:
        """The layer's definition in float32: call it, or its `route` or `routed`, as you would the layer."""
        return LayerReference(self)

    @checks_keywords
    def __call__(self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto") -> Tensor:
        """Router, experts and shared expert on x [..., H]. Only hash-routed layers need `input_ids`."""
        return forward.call_whole(x, self, input_ids, backend)

    @checks_keywords
    def route(self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto") -> Routing:
        """float32 weights and int64 expert ids, each [..., k]."""
        return forward.call_route(x, self, input_ids, backend)

    @checks_keywords
    def routed(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, backend: str = "auto", *, check_ids: bool = False
    ) -> Tensor:
        """The routed experts alone. Those that a shard does not hold add nothing."""
        return forward.call_routed(x, self, topk_weights, topk_ids, backend, check_ids)

    def replace(self, **changes: Any) -> "MoELayer":
        """The layer with other constructor arguments. The limit, clamp and activations reach the shared expert too."""
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}
        for name in changes:
            if name not in arguments:
                raise UnknownKeyword.of("MoELayer.replace", name, arguments)
        inherited = {name: changes[name] for name in _ALSO_IN_SHARED_EXPERT if name in changes}
        if inherited and "shared_expert" not in changes:
            arguments["shared_expert"] = self._shared(lambda shared: shared.replace(**inherited))
        return MoELayer(**arguments | changes | rounding_after(arguments, changes))

    def to(self, device: torch.device | str | int) -> "MoELayer":
        target = read_device(device)
        moved = {name: getattr(self, name).to(target) for name in (*_ROLES, "router")}
        return self.replace(**moved, shared_expert=self._shared(lambda shared: shared.to(target)))

    def quantize(self, format: str, **format_options: Any) -> "MoELayer":
        """The routed and shared experts in another format, each matrix on its own. The router is left alone."""
        return self._quantized("", format, format_options)

    @checks_keywords
    def with_activations(
        self,
        activations: str,
        calibrate: Tensor | None = None,
        input_ids: Tensor | None = None,
        routing: Routing | None = None,
    ) -> "MoELayer":
        """The layer with the inputs of its GEMMs rounded.

        Each token takes its own scale, unless a batch is given to `calibrate` static ones on. `routing` then stands
        in for the router.
        """
        layer = self.replace(activations=activations)
        if calibrate is None:
            return layer
        if activations.strip().lower() == "checkpoint":
            raise LabkitError('activations="checkpoint" has no scales to calibrate: use "fp8" or "nvfp4"')
        return calibrated(layer, calibrate, input_ids, routing)

    def merge_global_scales(self) -> "MoELayer":
        """Give NVFP4 gate and up the larger of their global scales, as engines with one scale for both must.

        The other's block scales are rounded again, which is lossy.
        """
        changes: dict[str, Any] = {}
        if self._has_global_scales:
            pair = as_quantized("gate", self.gate), as_quantized("up", self.up)
            changes["gate"], changes["up"] = merge_global_scales(*pair)
        if self.shared_expert is not None and self.shared_expert._has_global_scales:
            changes["shared_expert"] = self.shared_expert.merge_global_scales()
        if not changes:
            raise LabkitError("only NVFP4 has global scales to merge, and this layer's gate and up are not NVFP4")
        return self.replace(**changes)

    def __repr__(self) -> str:
        held, inner, _ = self.gate.shape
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
        return as_quantized("gate", self.gate).format == as_quantized("up", self.up).format == "nvfp4"

    @property
    def _is_only_its_shared_expert(self) -> bool:
        """Then there is nothing to route, and a hash layer needs no token ids."""
        return self._traits.held == () and self.shared_expert is not None

    def _shared(self, change: Callable[["MoELayer"], "MoELayer"]) -> "MoELayer | None":
        return None if self.shared_expert is None else change(self.shared_expert)

    def _quantized(self, whose: str, format: str, options: dict[str, Any]) -> "MoELayer":
        matrices = {}
        for role in _ROLES:
            try:
                matrices[role] = quantize(getattr(self, role), format, **options)
            except LabkitError as error:
                raise LabkitError(f"quantizing {whose}{role}: {error}") from None
        shared = self._shared(lambda shared: shared._quantized("the shared expert's ", format, options))
        scales = {"input_scales": None} if self.activations == "auto" else {}  # "auto" may now mean another rounding
        return self.replace(**matrices, shared_expert=shared, **scales)

    def _experts(self) -> Experts:
        """Described anew at each call, because plain tensors are used as they are then."""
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
        return held_ids(ids, self._places)

    def _editable(self) -> tuple[object, ...]:
        """A layer never changes, but the plain tensors that it was given may. Launch replay looks at them each time."""
        return self.gate, self.up, self.down, self.router, self.shared_expert


def _check_shared_expert(shared: object, router: Tensor) -> None:
    if shared is None:
        return
    hidden = router.shape[1]
    if not (isinstance(shared, MoELayer) and shared.router.shape == (1, hidden) and shared.device == router.device):
        expected = f"an MoELayer of one expert with H {hidden} on {router.device}"
        raise LabkitError(f"shared_expert is {shared!r}: expected {expected}")
