"""The layer as a sequence of launches: route, sort, gate and up with the activation, down, combine.

Every entry point comes to `run_experts`. Nothing here waits for the device, and no scratch outlives a call. So calls
can be captured in CUDA graphs, overlap on streams, and be interrupted at any point.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from ..arguments import Experts, Logits, Projection, Routing
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding
from ..formats.plain import Plain
from . import quantizers
from .combining import Choices, combine, routed_choices, stored_choices
from .epilogues import IDENTITY, epilogue_for
from .hopper.ranking import can_rank, plan_ranked
from .launching import card_of, compile_side_by_side
from .moving import contiguous
from .products import Product
from .routing import route, router_of, to_places
from .schedules import Plan, experts_seldom_repeat, plan_dense, plan_routed
from .tiles import Gemm, Load, describe_load
from .tokens import from_quantized
from .weights import decoding_of

__all__ = ["dense_product", "encode_tokens", "route", "routed_product", "router_logits", "run_experts"]

# Longer inputs go in chunks of tokens. That bounds the scratch, and keeps offsets into it within 32 bits.
_CHUNK_VALUES = 2**29

_compiled_regimes: set[Hashable] = set()


class _Layer:
    """The experts' two GEMMs, for tokens of one dtype."""

    def __init__(self, experts: Experts, dtype: torch.dtype, top_k: int, places: Tensor | None) -> None:
        self._experts = experts
        self._top_k = top_k
        self._places = places
        self._choosable = experts.gate.experts if places is None else len(places) - 1
        # float16 lacks the range for what lies inside a layer, even where the layer's result fits it.
        self._results_dtype = torch.float32 if dtype == torch.float16 else dtype
        # An activation that is to be quantized is kept in float32, so that it is rounded only once.
        self._inner_dtype = self._results_dtype if experts.down.act_quant.format == "none" else torch.float32
        self._gate_and_up = Product.of([experts.gate, experts.up], dtype)
        self._down = Product.of([experts.down], dtype)

    def load_of(self, x: Tensor) -> Load:
        works, held = [self._gate_and_up.work, self._down.work], self._experts.gate.experts
        return describe_load(len(x), self._top_k, held, works, card_of(x.device), share=held / self._choosable)

    def run(self, x: Tensor, routing: Logits | Routing, load: Load, addend: Tensor | None, out: Tensor) -> None:
        x = contiguous(x)
        plan, choices = self._plan(routing, load, len(x))
        # Allocated first: the GEMMs overlap, so the second may not write over anything that the first has freed.
        results = x.new_empty(plan.pairs, x.shape[1], dtype=self._results_dtype)
        tokens = self._gate_and_up.prepare_after(plan, load, x, self._top_k)
        activation = epilogue_for(self._experts.spec)
        activated = self._gate_and_up.feed(self._down, tokens, plan, load, activation, self._inner_dtype)
        self._down.run(activated, plan, load, IDENTITY, results)
        combine(results, choices, load.experts, addend, out)

    def _plan(self, routing: Logits | Routing, load: Load, tokens: int) -> tuple[Plan, Choices]:
        """Route and sort. Tokens that are too few to sort are routed without a launch, where the rule allows."""
        few = experts_seldom_repeat(tokens, self._top_k, self._choosable)
        if isinstance(routing, Logits):
            route_now = partial(route, routing, id_dtype=torch.int32)  # a third quicker to sort than int64
            if few and load.gemm == Gemm.STREAMING and self._places is None and can_rank(routing.router):
                router = router_of(routing)
                ids_if_asked = cache(lambda: route_now()[1])  # by weights with an order of columns
                return plan_ranked(router, ids_if_asked), routed_choices(router)
            routing = route_now()
        weights, ids = map(contiguous, routing)
        if self._places is not None:
            ids = to_places(ids, self._places)
        plan = plan_routed(ids, load.experts, load.cut.stride, sorts=not few)
        return plan, stored_choices(weights, ids)

    def compile_once(self, call: Callable[[], None], x: Tensor, load: Load) -> None:
        """A pipelined GEMM takes seconds to compile, so the two should not wait for each other.

        A regime only roughly tells what is compiled. If it misses a difference, the two compile in turn.
        """
        pairs_per_expert = -(-load.pairs // load.experts)
        regime = (self._gate_and_up.work, self._down.work, x.dtype, load.experts, pairs_per_expert)
        if regime not in _compiled_regimes:
            compile_side_by_side(call, x)
            _compiled_regimes.add(regime)


def run_experts(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    if experts.gate.experts == 0:
        return out.zero_() if addend is None else out.copy_(addend)
    top_k = routing.router.spec.top_k if isinstance(routing, Logits) else routing[1].shape[1]
    layer = _Layer(experts, x.dtype, top_k, places)
    for chunk in _chunks(len(x), top_k * (experts.down.rows + experts.gate.rows)):
        own = routing.of_tokens(chunk) if isinstance(routing, Logits) else (routing[0][chunk], routing[1][chunk])
        load = layer.load_of(x[chunk])
        run_chunk = partial(layer.run, x[chunk], own, load, None if addend is None else addend[chunk], out[chunk])
        if load.gemm == Gemm.PIPELINED:
            layer.compile_once(run_chunk, x, load)
        run_chunk()
    return out


def is_tuned(x: Tensor, experts: Experts, top_k: int, places: Tensor | None) -> bool:
    """Whether these tokens would take the GEMMs that are tuned for Hopper."""
    return experts.gate.experts > 0 and _Layer(experts, x.dtype, top_k, places).load_of(x).gemm != Gemm.PLAIN


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    out = x.new_zeros(*ids.shape, projection.rows)  # no program writes the rows of the id -1
    if projection.experts == 0:
        return out
    product = Product.of([projection], x.dtype)
    top_k = ids.shape[1]
    for chunk in _chunks(len(x), top_k * (projection.rows + projection.columns)):
        some_ids = contiguous(ids[chunk])
        load = describe_load(len(some_ids), top_k, projection.experts, [product.work], card_of(x.device))
        few = experts_seldom_repeat(len(some_ids), top_k, load.experts)
        plan = plan_routed(some_ids, load.experts, load.cut.stride, sorts=not few)
        product.run(product.prepare(x[chunk], top_k), plan, load, IDENTITY, out[chunk].flatten(0, 1))
    return out


def dense_product(x: Tensor | Encoding, projection: Projection, dtype: torch.dtype) -> Tensor:
    out = torch.empty(x.shape[-2], projection.rows, dtype=dtype, device=x.device)
    if len(out) == 0:
        return out
    if isinstance(x, Encoding):
        inputs = [from_quantized(x, decoding_of(projection.stack))]
        product = Product([projection], [inputs[0].form])
    else:
        product = Product.of([projection], x.dtype)
        inputs = product.prepare(x, 1)
    load = describe_load(len(out), 1, 1, [product.work], card_of(x.device))
    inputs = [each._replace(is_sorted=True) for each in inputs]  # with one matrix, pairs and places are the same
    product.run(inputs, plan_dense(len(out), load.cut.stride, x.device), load, IDENTITY, out)
    return out


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    """Neither side is rounded, and the sum is float32."""
    tokens = contiguous(x, x.dtype if x.dtype == router.dtype else torch.float32)
    return dense_product(tokens, Projection(Plain(router[None]), 0, len(router), ActQuant()), torch.float32)


def encode_tokens(x: Tensor, act_quant: ActQuant) -> Encoding:
    return quantizers.to_fp8(x, act_quant) if act_quant.format == "fp8" else quantizers.to_nvfp4(x, act_quant)


def _chunks(tokens: int, values_per_token: int) -> Iterator[slice]:
    """Of nearly equal length, so that the last is not left with a few tokens and tiles of its own."""
    count = -(-tokens // max(1, _CHUNK_VALUES // values_per_token))
    for index in range(count):
        yield slice(tokens * index // count, tokens * (index + 1) // count)
