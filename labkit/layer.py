"""MoELayer: a router, its experts and perhaps a shared expert."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference
from .arguments import (
    Experts,
    Logits,
    Projection,
    Router,
    Routing,
    SharedExpert,
    UnknownKeyword,
    Weight,
    as_rows,
    checks_keywords,
    describe_experts,
    held_ids,
    plain_projection,
    read_ids,
    read_tokens,
    read_weights,
)
from .display import counted
from .errors import LabkitError
from .formats import QuantizedTensor, fp8, nvfp4
from .formats.act_quant import int8_scale_for
from .formats.checks import FLOATS, choose, is_integer, read_floats, require_finite, require_shape, require_tensor
from .formats.tensor import as_quantized, merge_global_scales, quantize, read_device, share_order
from .kernels import backend_for, backend_name, config_for, pick_backend, should_check_ids
from .kernels.config import Configuring, MoEConfig, is_batch_invariant
from .kernels.entry_points import entry_point, like_x, routing_like
from .spec import ACTIVATION_FIELDS, CHOICES, NORMS_AND_PROJECTIONS, ROLES, MoESpec, Scale

_ROUTER_EXTRAS = tuple(field.name for field in dataclasses.fields(Router) if field.name != "spec")
_AROUND_EXPERTS = ("latent_down", "input_norm", "output_norm", "latent_up", "final_norm")
_EXTRAS = (*_ROUTER_EXTRAS, *(f"{role}_bias" for role in ROLES), *NORMS_AND_PROJECTIONS)
_SPEC_FIELDS = tuple(field.name for field in dataclasses.fields(MoESpec))
_ALSO_IN_SHARED_EXPERT = (*ACTIVATION_FIELDS, "activations")
SCALE_FOR = {"fp8": fp8.scale_for, "nvfp4": nvfp4.global_scale_for, "int8": int8_scale_for}


@dataclass(frozen=True)
class StoredActivations:
    """What `activations="checkpoint"` stands for."""

    activations: str = "none"  # as in MoESpec
    input_scales: tuple[float, float] | None = None
    problem: str = ""  # why the file's request cannot be met; not raised for a caller who names another rounding


@dataclass(frozen=True)
class Origin:
    """Where a loaded layer came from."""

    held: tuple[int, ...] | None = None  # an expert-parallel shard's experts, in the order of its matrices
    stored: StoredActivations = StoredActivations(problem="this layer was not loaded from a checkpoint")
    follows_file: bool = False  # nobody chose its `activations`, so they last only as long as the file's formats
    model_type: str = ""  # as in the checkpoint's config
    layer_index: int = 0

    UNREAD_BY_CALLS = ("stored", "follows_file", "model_type", "layer_index")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class MoELayer:
    """gate and up are [E, I, H], down is [E, H, I] and router is [E, H]. The options are the fields of `MoESpec`.

    gate is None for an activation that has none.

    `extras` has the tensors that some families add. Each step below exists only if its tensor does:

        logits = rms(x, router_norm) @ router.T + logit_bias      then selection_bias, expert_scale [E] or hash_table
        h = rms(x @ latent_down.T, input_norm)                    so the experts' H may be narrower than the router's
        y = sum of weight * rms(expert(h), expert_norm [E, H])    with gate_bias, up_bias and down_bias [E, N]
        y = rms(y, output_norm) @ latent_up.T                     which is what `routed` gives
        out = rms(y + shared_expert(x), final_norm)

    A shared expert is itself a layer of one expert, whose router may be None for a weight of 1.
    A layer never changes: the methods that would change it return a new one.
    """

    gate: Weight | None
    up: Weight
    down: Weight
    router: Tensor
    spec: MoESpec
    extras: Mapping[str, Tensor]
    shared_expert: "MoELayer | None"
    _origin: Origin
    _places: Tensor | None

    def __init__(
        self,
        gate: Weight | None,
        up: Weight,
        down: Weight,
        router: Weight | None,
        top_k: int,
        *,
        renormalize: bool,
        shared_expert: "MoELayer | None" = None,
        extras: Mapping[str, Tensor] | None = None,
        activations: str = "auto",
        input_scales: Sequence[Scale] | None = None,
        _origin: Origin | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - _SPEC_FIELDS:
            raise UnknownKeyword.of("MoELayer", name, (*_SPEC_FIELDS, "shared_expert", "extras"))
        origin = _origin or Origin()
        spec = _with_activations(MoESpec(top_k, renormalize, **options), activations, input_scales, origin.stored)
        gate, up, down = _read_gate(gate, spec), _read_stack("up", up), _read_stack("down", down)
        first = describe_experts(up if gate is None else (gate, up), down, spec).up
        if isinstance(gate, QuantizedTensor) and isinstance(up, QuantizedTensor):
            up = share_order(gate, up)
        if origin.held is not None and len(origin.held) != first.experts:
            holds = f"the {len(origin.held)} that this shard holds"
            raise LabkitError(f"{spec.roles[0]} has {first.experts} experts: expected {holds}")
        extras = _read_extras(extras or {}, first.stack.device)
        hidden = extras["latent_down"].shape[-1] if "latent_down" in extras else first.columns
        router = _read_router(router, first, hidden, origin.held, spec.zero_experts)
        _check_shared_expert(shared_expert, router)
        vars(self).update(
            gate=gate,
            up=up,
            down=down,
            router=router,
            spec=spec,
            extras=extras,
            shared_expert=shared_expert,
            _origin=origin,
            _places=_places_of(origin.held, router, spec.zero_experts),
        )
        self._router().check(len(router))
        _check_extras(self)

    top_k = property(lambda self: self.spec.top_k)
    renormalize = property(lambda self: self.spec.renormalize)
    swiglu_limit = property(lambda self: self.spec.swiglu_limit)
    clamp = property(lambda self: self.spec.clamp)
    activations = property(lambda self: self.spec.activations)
    input_scales = property(lambda self: self.spec.input_scales)

    @property
    def hidden_size(self) -> int:
        return self.router.shape[1]

    @property
    def num_experts(self) -> int:
        """How many experts the router chooses among, without the zero experts. A shard holds fewer: `len(up)`."""
        return len(self.router) - self.spec.zero_experts

    @property
    def device(self) -> torch.device:
        return self.router.device

    @property
    def nbytes(self) -> int:
        parts = [self.gate, self.up, self.down, self.router, *self.extras.values(), self.shared_expert]
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def reference(self) -> "LayerReference":
        """The layer's definition in float32: call it, or its `route` or `routed`, as you would the layer."""
        return LayerReference(self)

    @checks_keywords
    def __call__(
        self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto", *, config: Configuring = None
    ) -> Tensor:
        """Router, experts and shared expert on x [..., H]. Only hash-routed layers need `input_ids`."""
        return _call_whole(x, self, input_ids, backend, config)

    @checks_keywords
    def route(
        self, x: Tensor, input_ids: Tensor | None = None, backend: str = "auto", *, config: Configuring = None
    ) -> Routing:
        """float32 weights and int64 expert ids, each [..., k]."""
        return _call_route(x, self, input_ids, backend, config)

    @checks_keywords
    def routed(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        backend: str = "auto",
        *,
        check_ids: bool = False,
        config: Configuring = None,
    ) -> Tensor:
        """The routed experts alone. Those that a shard does not hold add nothing."""
        return _call_routed(x, self, topk_weights, topk_ids, backend, check_ids, config)

    @checks_keywords
    def config(
        self, tokens: int, *, dtype: torch.dtype = torch.bfloat16, backend: str = "auto", gemm: str | None = None
    ) -> MoEConfig:
        """How the routed experts are run on so many tokens of this dtype, or would be with another `gemm`."""
        experts, router, dtype = self._experts(), self._router(), self._input_dtype(dtype)
        if experts.works_on_pairs and is_integer(tokens) and tokens > 0:  # each is then run as a token, already routed
            dtype = experts.input_dtype(dtype) if self.spec.weight_on_input else dtype
            tokens, router = tokens * self.top_k, Router(MoESpec(score="sigmoid"))
        unrouted, shared = Logits(self.router[:0], router), self._shared_beside()
        return config_for(
            tokens, dtype, experts.plain(), unrouted, self._places, shared and shared.experts, backend, gemm
        )

    def replace(self, **changes: Any) -> "MoELayer":
        """The layer with other constructor arguments. The activation and `activations` reach the shared expert."""
        own = (*ROLES, "router", "shared_expert", "extras", "_origin")
        arguments = {name: getattr(self, name) for name in own} | vars(self.spec)
        for name in changes.keys() - arguments.keys():
            raise UnknownKeyword.of("MoELayer.replace", name, arguments)
        inherited = {name: changes[name] for name in _ALSO_IN_SHARED_EXPERT if name in changes}
        if inherited and "shared_expert" not in changes:
            arguments["shared_expert"] = self._shared(lambda shared: shared.replace(**inherited))
        return MoELayer(**arguments | changes | _activations_after(arguments, changes))

    def to(self, device: torch.device | str | int) -> "MoELayer":
        target = read_device(device)
        moved = {name: getattr(self, name).to(target) for name in (*self.spec.roles, "router")}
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
        """The layer with the inputs of its GEMMs quantized.

        Each token takes its own scale, unless a batch is given to `calibrate` static ones on. `routing` then stands
        in for the router.
        """
        layer = self.replace(activations=activations)
        if calibrate is None:
            return layer
        if activations.strip().lower() == "checkpoint":
            raise LabkitError('activations="checkpoint" has no scales to calibrate: use "fp8", "nvfp4" or "int8"')
        return _calibrated(layer, calibrate, input_ids, routing)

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
        held, inner, _ = self.up.shape
        experts = counted(held, "expert") if held == self.num_experts else f"{held} of {self.num_experts} experts"
        shared = "" if self.shared_expert is None else " and a shared one"
        sizes = f"top-{self.top_k}, H {self.hidden_size}, I {inner}"
        return f"MoELayer({experts}{shared}, {sizes}, {'/'.join(self._formats)} on {self.device})"

    @property
    def _formats(self) -> list[str]:
        """The distinct formats of gate, up and down."""
        return list(dict.fromkeys(as_quantized(role, getattr(self, role)).format for role in self.spec.roles))

    @property
    def _has_global_scales(self) -> bool:
        return all(each is not None and as_quantized("w1", each).format == "nvfp4" for each in (self.gate, self.up))

    @property
    def _wraps_experts(self) -> bool:
        """Whether a norm or a latent projection lies between the experts and the layer's input or output."""
        return any(name in self.extras for name in _AROUND_EXPERTS)

    @property
    def _is_only_its_shared_expert(self) -> bool:
        """Then there is nothing to route, and a hash layer needs no token ids."""
        return self._origin.held == () and self.shared_expert is not None

    @property
    def _is_plain(self) -> bool:
        """Nothing but its routed experts lies between x and their weighted sum."""
        around = self.extras.keys() & {*NORMS_AND_PROJECTIONS}
        return not (around or self.spec.zero_experts or self.spec.weight_on_input)

    def _shared_beside(self) -> SharedExpert | None:
        """The shared expert, if the kernels can run it beside the routed ones."""
        shared = self.shared_expert
        if shared is None or not (self._is_plain and shared._is_plain) or "hash_table" in shared.extras:
            return None
        is_whole = shared.shared_expert is None and shared._origin.held is None
        return SharedExpert(shared._experts(), shared._router(), shared.router.detach()) if is_whole else None

    def _shared(self, change: Callable[["MoELayer"], "MoELayer"]) -> "MoELayer | None":
        return None if self.shared_expert is None else change(self.shared_expert)

    def _quantized(self, whose: str, format: str, options: dict[str, Any]) -> "MoELayer":
        matrices = {}
        for role in self.spec.roles:
            try:
                matrices[role] = quantize(getattr(self, role), format, **options)
            except LabkitError as error:
                raise LabkitError(f"quantizing {whose}{role}: {error}") from None
        shared = self._shared(lambda shared: shared._quantized("the shared expert's ", format, options))
        scales = {"input_scales": None} if self.activations == "auto" else {}  # "auto" may now mean another rounding
        return self.replace(**matrices, shared_expert=shared, **scales)

    @property
    def _biases(self) -> dict[str, Tensor]:
        return {role: self.extras[f"{role}_bias"] for role in ROLES if f"{role}_bias" in self.extras}

    def _router(self) -> Router:
        return Router(self.spec, *map(self.extras.get, _ROUTER_EXTRAS))

    def _experts(self) -> Experts:
        """Described anew at each call, because plain tensors are used as they are then."""
        experts = describe_experts(self.up if self.gate is None else (self.gate, self.up), self.down, self.spec)
        changes: dict[str, Any] = {
            role: dataclasses.replace(getattr(experts, role), bias=bias) for role, bias in self._biases.items()
        }
        return dataclasses.replace(experts, norm=self.extras.get("expert_norm"), **changes)

    def _read_tokens(self, x: object) -> Tensor:
        return read_tokens(x, plain_projection(self.router), any_leading=True)

    def _input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of what the experts receive, for an x of this dtype."""
        made_here = "latent_down" in self.extras or "input_norm" in self.extras
        return self._experts().input_dtype(dtype) if made_here and dtype in FLOATS else dtype

    def _expert_inputs(self, x: Tensor) -> Tensor:
        """What the experts receive for x [T, H], by the reference."""
        return _enter(self, _reference_engine(), x).float()

    def _held_ids(self, ids: Tensor) -> Tensor:
        """Expert ids as places in this layer's matrices, and -1 for the experts that it does not hold."""
        return held_ids(ids, self._places)

    def _fixed(self) -> tuple[object, ...]:
        """Layers that agree in this, and in the shapes and formats of the rest, share their launch replay."""
        return self.spec, self._origin, self._places, *self.extras

    def _editable(self) -> tuple[object, ...]:
        """A layer never changes, but the plain tensors that it was given may. Launch replay looks at them each time."""
        return self.gate, self.up, self.down, self.router, self.shared_expert, *self.extras.values()


@dataclass(frozen=True)
class LayerReference:
    """What `layer.reference` gives. `intermediate` is as in `labkit.reference`."""

    _layer: MoELayer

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


# The forward pass. Its steps are the same for every back end and for the reference; only the engine differs.


class _Engine(NamedTuple):
    """The functions are those of a `Backend` and of kernels/rowwise.py. The reference's always give float32."""

    router_logits: Callable[[Tensor, Tensor], Tensor]
    route: Callable[[Logits], Routing]
    run_experts: Callable[..., Tensor]
    run_pairs: Callable[..., Tensor]
    dense_product: Callable[[Tensor, Projection, torch.dtype], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor | None, Tensor | None, float, torch.dtype], Tensor]
    add_zero_experts: Callable[[Tensor, Tensor, Tensor, int, Tensor | None], Tensor]
    checks_ids: bool  # whether it looks at the caller's expert ids and token ids, which waits for a GPU
    config: Configuring = None  # of the routed experts
    fuses_shared_expert: bool = False  # whether `run_experts` takes one as its addend


@entry_point("layer", like_x)
def _call_whole(x: Tensor, layer: MoELayer, input_ids: Tensor | None, backend: str, config: Configuring) -> Tensor:
    return _whole(layer, _backend_engine(backend, layer.device, config), x, input_ids).to(x.dtype)


@entry_point("layer_route", lambda x, layer, *others: routing_like(x, layer.top_k))
def _call_route(x: Tensor, layer: MoELayer, input_ids: Tensor | None, backend: str, config: Configuring) -> Routing:
    return _route(layer, _backend_engine(backend, layer.device, config), x, input_ids)


@entry_point("layer_routed", like_x)
def _call_routed(
    x: Tensor, layer: MoELayer, weights: Tensor, ids: Tensor, backend: str, check_ids: bool, config: Configuring
) -> Tensor:
    return _routed(layer, _backend_engine(backend, layer.device, config, check_ids), x, weights, ids).to(x.dtype)


def _whole(
    layer: MoELayer, engine: _Engine, x: Tensor, input_ids: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    x = layer._read_tokens(x)
    rows, dtype, gain = as_rows(x), dtype or x.dtype, layer.extras.get("final_norm")
    shared, summed = layer.shared_expert, dtype if gain is None else torch.float32
    for_shared = engine._replace(config="batch-invariant" if is_batch_invariant(engine.config) else None)
    if shared is not None and layer._is_only_its_shared_expert:
        y = _whole(shared, for_shared, rows, None, summed)
    elif engine.fuses_shared_expert and (beside := layer._shared_beside()):
        logits = _logits(layer, engine, x, input_ids)
        y = engine.run_experts(rows, layer._experts(), logits, layer._places, beside, summed, engine.config)
    else:
        addend = None if shared is None else _whole(shared, for_shared, rows, None, torch.float32)
        y = _run(layer, engine, rows, _logits(layer, engine, x, input_ids), addend, summed)
    return (y if gain is None else engine.add_rms_norm(y, None, gain, layer.spec.norm_eps, dtype)).view(x.shape)


def _route(layer: MoELayer, engine: _Engine, x: Tensor, input_ids: Tensor | None) -> Routing:
    x = layer._read_tokens(x)
    weights, ids = engine.route(_logits(layer, engine, x, input_ids))
    shape = (*x.shape[:-1], layer.top_k)
    return weights.reshape(shape), ids.reshape(shape)


def _routed(layer: MoELayer, engine: _Engine, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    x = layer._read_tokens(x)
    ids = read_ids(topk_ids, x, len(layer.router), check_values=engine.checks_ids)
    routing = as_rows(read_weights(topk_weights, ids, x)), as_rows(ids)
    return _run(layer, engine, as_rows(x), routing, None, x.dtype).view(x.shape)


def _logits(layer: MoELayer, engine: _Engine, x: Tensor, input_ids: Tensor | None) -> Logits:
    router, rows = layer._router(), as_rows(x)
    token_ids = router.read_input_ids(input_ids, x, check_values=engine.checks_ids)
    if "router_norm" in layer.extras:
        rows = engine.add_rms_norm(rows, None, layer.extras["router_norm"], layer.spec.norm_eps, torch.float32)
    return Logits(engine.router_logits(rows, layer.router.detach()), router, token_ids)


def _run(
    layer: MoELayer, engine: _Engine, x: Tensor, routing: Logits | Routing, addend: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The routed experts with what lies around them, plus `addend`. Most layers have nothing there."""
    gain, projection = layer.extras.get("output_norm"), layer.extras.get("latent_up")
    tokens, eps = _enter(layer, engine, x), layer.spec.norm_eps
    if gain is None and projection is None:
        return _sum_experts(layer, engine, tokens, routing, addend, dtype)
    last = dtype if addend is None else torch.float32
    y = _sum_experts(layer, engine, tokens, routing, None, x.dtype if gain is None else torch.float32)
    if gain is not None:
        y = engine.add_rms_norm(y, None, gain, eps, last if projection is None else x.dtype)
    if projection is not None:
        y = engine.dense_product(y, plain_projection(projection), last)
    return y if addend is None else engine.add_rms_norm(y, addend, None, eps, dtype)


def _enter(layer: MoELayer, engine: _Engine, x: Tensor) -> Tensor:
    projection, gain, dtype = (
        layer.extras.get("latent_down"),
        layer.extras.get("input_norm"),
        layer._input_dtype(x.dtype),
    )
    if projection is not None:
        x = engine.dense_product(x, plain_projection(projection), dtype if gain is None else torch.float32)
    return x if gain is None else engine.add_rms_norm(x, None, gain, layer.spec.norm_eps, dtype)


def _sum_experts(
    layer: MoELayer, engine: _Engine, x: Tensor, routing: Logits | Routing, addend: Tensor | None, dtype: torch.dtype
) -> Tensor:
    held, experts = layer._origin.held, layer._experts()
    if layer.spec.zero_experts and (held is None or 0 in held):  # as with the shared expert, one shard has them
        routing = engine.route(routing) if isinstance(routing, Logits) else routing
        addend = engine.add_zero_experts(x, *routing, layer.num_experts, addend)
    run = engine.run_pairs if experts.works_on_pairs else engine.run_experts
    return run(x, experts, routing, layer._places, addend, dtype, engine.config)


def _backend_engine(backend: str, device: torch.device, config: Configuring = None, check_ids: bool = False) -> _Engine:
    backend = backend_for(config, backend)
    chosen = pick_backend(backend, device)
    in_triton = backend_name(backend, device) == "triton"
    rowwise: Any = import_module(".kernels.rowwise", __package__) if in_triton else chosen
    return _Engine(
        partial(chosen.router_logits, config=config),
        chosen.route,
        chosen.run_experts,
        rowwise.run_pairs,
        chosen.dense_product,
        rowwise.add_rms_norm,
        rowwise.add_zero_experts,
        should_check_ids(backend, device, check_ids),
        config,
        fuses_shared_expert=in_triton,
    )


def _reference_engine(intermediate: torch.dtype | None = None) -> _Engine:
    inner_dtype = reference.read_intermediate(intermediate)

    def route(logits: Logits) -> Routing:
        return reference.choose_experts(*logits)

    def run_experts(
        x: Tensor, experts: Experts, routing: Logits | Routing, places: Tensor | None, addend: Tensor | None, *_: object
    ) -> Tensor:
        weights, ids = route(routing) if isinstance(routing, Logits) else routing
        out = reference.run_experts(x, experts, weights, held_ids(ids, places), inner_dtype)
        return out if addend is None else out.add_(addend)

    return _Engine(
        reference.router_logits,
        route,
        run_experts,
        run_experts,
        lambda x, projection, _: reference.dense_product(x, projection),
        lambda x, addend, gain, eps, _: reference.add_rms_norm(x, addend, gain, eps),
        reference.add_zero_experts,
        checks_ids=True,
    )


# Calibration: static input scales, from the largest value that enters each GEMM on a batch.

# A clamp makes many of down's inputs one exact fraction of the largest, which can be a rounding tie: in gpt-oss,
# 42 / 56 of 448 lies midway between 320 and 352. A sigmoid's last bit would then decide them all, so the scale is
# raised by 32 steps of float32.
_OFF_THE_TIES = 1 + 2**-18


def _calibrated(layer: MoELayer, batch: Tensor, input_ids: Tensor | None, routing: Routing | None) -> MoELayer:
    """Under "auto" the routed or the shared experts may round nothing. Those are left without scales."""
    shared = layer.shared_expert
    if not any(activation_format(part) in SCALE_FOR for part in (layer, shared) if part is not None):
        raise LabkitError(f'activations={layer.activations!r} has no scales to calibrate: use "fp8", "nvfp4" or "int8"')
    scales = None
    if format := activation_format(layer):
        scales = [SCALE_FOR[format](amax) for amax in _largest_inputs(layer, batch, input_ids, routing)]
    if shared is not None and activation_format(shared):
        shared = _calibrated(shared, batch, None, None)
    return layer.replace(input_scales=scales, shared_expert=shared)


def activation_format(layer: MoELayer) -> str | None:
    """No choice of `activations` rounds one matrix's input to FP8 and another's to NVFP4."""
    experts = layer._experts()
    formats = (each.act_quant.format for each in experts.projections)
    return next((format for format in formats if format != "none"), None)


def _largest_inputs(
    layer: MoELayer, batch: Tensor, input_ids: Tensor | None, routing: Routing | None
) -> tuple[Tensor, Tensor]:
    """The amax that enters each GEMM when nothing is rounded."""
    experts = layer.replace(activations="none")._experts()
    x = layer._read_tokens(read_floats("calibrate", batch))
    if x.numel() == 0:
        raise LabkitError("calibrate has no tokens: expected a batch of the layer's inputs")
    require_finite("calibrate", x)
    tokens = layer._expert_inputs(as_rows(x))
    largest = tokens.abs().max()
    if layer._is_only_its_shared_expert:
        return largest, largest  # there is no routed GEMM to use them
    weights, ids = _routing_for(layer, x, input_ids, routing)
    factors = as_rows(read_weights(weights, ids, x)) if layer.spec.weight_on_input else None
    if factors is not None:
        largest = (tokens.abs().amax(1) * factors.abs().amax(1)).max()
    peaks = [
        piece.abs().max() for piece in reference.down_inputs(tokens, experts, layer._held_ids(as_rows(ids)), factors)
    ]
    if not peaks:
        raise LabkitError("no token of calibrate is routed to an expert that this layer holds")
    peak = torch.stack(peaks).max()
    require_finite("the input of down on calibrate", peak)
    return largest, peak if layer.swiglu_limit is None else peak * _OFF_THE_TIES


def _routing_for(layer: MoELayer, x: Tensor, input_ids: Tensor | None, routing: Routing | None) -> Routing:
    if routing is None:
        return layer.reference.route(x, input_ids)
    if not isinstance(routing, tuple | list) or len(routing) != 2:
        raise LabkitError(f"routing is a {type(routing).__name__}: expected the pair (topk_weights, topk_ids)")
    return routing[0], read_ids(routing[1], x, len(layer.router), check_values=True)


# The constructor's arguments.


def _read_gate(gate: Weight | None, spec: MoESpec) -> Weight | None:
    if spec.gated != (gate is not None):
        needs = "needs a gate [E, I, H]" if spec.gated else "has no gate: expected gate=None"
        raise LabkitError(f"act_fn={spec.act_fn!r} {needs}")
    return None if gate is None else _read_stack("gate", gate)


def _read_stack(name: str, weight: Weight) -> Weight:
    """A lone matrix becomes a stack of one expert. A plain tensor is never copied, so that edits show through."""
    checked = as_quantized(name, weight)
    if len(checked.shape) == 3:
        return weight
    if isinstance(weight, QuantizedTensor):
        return QuantizedTensor(weight.format, weight._encoding, True)
    return weight.detach()[None]


def _with_activations(spec: MoESpec, activations: str, input_scales: Any, stored: StoredActivations) -> MoESpec:
    """With the quantization that is meant, and its static scales as Python numbers."""
    activations = choose("activations", activations, (*CHOICES["activations"], "checkpoint"))
    if activations == "checkpoint":
        if stored.problem:
            raise LabkitError(f'activations="checkpoint" cannot be met: {stored.problem}. For weight-only, use "none"')
        if input_scales is not None:
            raise LabkitError('activations="checkpoint" brings its own input_scales: to give others, name the format')
        activations, input_scales = stored.activations, stored.input_scales
    if input_scales is not None:
        input_scales = [float(each) for each in MoESpec(input_scales=input_scales).input_scales or ()]
    return dataclasses.replace(spec, activations=activations, input_scales=input_scales)


def _activations_after(arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """What a layer's `changes` imply for the arguments that say how its activations are quantized."""
    origin: Origin = changes.get("_origin") or arguments["_origin"]
    replaced = [role for role in ROLES if changes.get(role) is not None and arguments[role] is not None]
    outlived = origin.follows_file and any(
        as_quantized(role, changes[role]).format != as_quantized(role, arguments[role]).format for role in replaced
    )
    if "activations" not in changes and not outlived:
        return {}
    return {
        "activations": changes.get("activations", "auto"),
        "input_scales": changes.get("input_scales"),  # the old ones belonged to the old format
        "_origin": dataclasses.replace(origin, follows_file=False),
    }


def _read_router(router: Weight | None, up: Projection, hidden: int, held: tuple[int, ...] | None, zero: int) -> Tensor:
    device = up.stack.device
    if router is None:
        if up.experts != 1 or held is not None:
            raise LabkitError("router is None: expected [E, H], which only a layer of one expert can do without")
        return torch.zeros(1, hidden, dtype=torch.bfloat16, device=device)  # the softmax of one logit is 1
    matrix = router.dequantize() if isinstance(router, QuantizedTensor) else router
    require_tensor("router", matrix, FLOATS)
    whole = held is None or matrix.ndim != 2
    rows = up.experts + zero if whole else max(len(matrix), max(held or (), default=0) + 1 + zero)
    require_shape("router", matrix, (rows, hidden))
    if matrix.device != device:
        raise LabkitError(f"the router is on {matrix.device} and the experts on {device}: expected one device")
    return matrix


def _read_extras(extras: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    if not isinstance(extras, Mapping):
        raise LabkitError(f"extras is a {type(extras).__name__}: expected a dict of tensors by name")
    for name in extras.keys() - _EXTRAS:
        raise LabkitError(f"extras has {name!r}: expected some of {', '.join(_EXTRAS)}")
    dtypes = {name: (torch.int32, torch.int64) if name == "hash_table" else FLOATS for name in extras}
    return {name: require_tensor(name, extras[name], dtypes[name]).detach().to(device).contiguous() for name in extras}


def _check_extras(layer: MoELayer) -> None:
    """Those of the router are its own to check."""
    held, _, latent = layer.up.shape
    hidden = layer.hidden_size
    if ("latent_down" in layer.extras) != ("latent_up" in layer.extras):
        raise LabkitError("extras has one of latent_down and latent_up: expected both or neither")
    for role, bias in layer._biases.items():
        if role not in layer.spec.roles:
            raise LabkitError(f"extras has {role}_bias, but act_fn={layer.spec.act_fn!r} has no {role}")
        require_shape(f"the bias of {role}", bias, getattr(layer, role).shape[:2])
    shapes = {
        "router_norm": (hidden,),
        "latent_down": (latent, hidden),
        "input_norm": (latent,),
        "expert_norm": (held, latent),
        "output_norm": (latent,),
        "latent_up": (hidden, latent),
        "final_norm": (hidden,),
    }
    for name in shapes.keys() & layer.extras.keys():
        require_shape(name, layer.extras[name], shapes[name])


def _places_of(held: tuple[int, ...] | None, router: Tensor, zero_experts: int) -> Tensor | None:
    """Each expert's place in the matrices, if some have none. One more entry, -1, serves the ids -1 and E."""
    if held is None and not zero_experts:
        return None
    places = {expert: place for place, expert in enumerate(range(len(router) - zero_experts) if held is None else held)}
    return torch.tensor([places.get(expert, -1) for expert in range(len(router) + 1)], device=router.device)


def _check_shared_expert(shared: object, router: Tensor) -> None:
    if shared is None:
        return
    hidden = router.shape[1]
    if not (isinstance(shared, MoELayer) and shared.router.shape == (1, hidden) and shared.device == router.device):
        expected = f"an MoELayer of one expert with H {hidden} on {router.device}"
        raise LabkitError(f"shared_expert is {shared!r}: expected {expected}")
