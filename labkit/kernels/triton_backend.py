"""The layer as a sequence of launches: route, sort, gate and up with the activation, down, combine.

Nothing here waits for the device, and no scratch outlives a call. So calls can be captured in CUDA graphs, overlap on
streams, and be interrupted at any point.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from ..formats.encoding import Encoding
from ..formats.plain import Plain
from ..formats.rounding import Rounding
from ..specs.experts import Experts, Projection
from ..specs.routing import RoutingRule
from . import quantizers
from .combining import Choices, combine, routed_choices, stored_choices
from .epilogues import IDENTITY, epilogue_for
from .launching import card_of, compile_side_by_side
from .products import Product
from .routing import route, router_of
from .schedules import Plan, experts_seldom_repeat, plan_dense, plan_routed
from .tiles import Gemm, Load, describe_load
from .tokens import from_quantized
from .weights import decoding_of

__all__ = [
    "dense_product",
    "encode_tokens",
    "route",
    "routed_product",
    "router_logits",
    "run_experts",
    "run_softmax_experts",
]

# Longer inputs go in chunks of tokens. That bounds the scratch, and keeps offsets into it within 32 bits.
_CHUNK_VALUES = 2**29

_compiled_regimes: set[Hashable] = set()


class _Layer:
    """The experts' two GEMMs, for tokens of one dtype."""

    def __init__(self, experts: Experts, dtype: torch.dtype, top_k: int) -> None:
        self._experts = experts
        self._top_k = top_k
        # An activation that is to be quantized is kept in float32, so that it is rounded only once.
        self._inner_dtype = dtype if experts.down.rounding.format == "none" else torch.float32
        self._gate_and_up = Product.of([experts.gate, experts.up], dtype)
        self._down = Product.of([experts.down], self._inner_dtype)

    def load_of(self, x: Tensor) -> Load:
        works = [self._gate_and_up.work, self._down.work]
        return describe_load(len(x), self._top_k, self._experts.gate.experts, works, card_of(x.device))

    def run(self, x: Tensor, plan: Plan, load: Load, choices: Choices, out: Tensor) -> None:
        # Allocated first: the GEMMs overlap, so the second may not write over anything that the first has freed.
        results = x.new_empty(plan.pairs, x.shape[1])
        tokens = self._gate_and_up.prepare_after(plan, load, x, self._top_k)
        activation = epilogue_for(self._experts.activation)
        activated = self._gate_and_up.feed(self._down, tokens, plan, load, activation, self._inner_dtype)
        self._down.run(activated, plan, load, IDENTITY, results)
        combine(results, choices, load.experts, out)

    def run_routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        out = x.new_empty(x.shape)

        def run_chunk(chunk: slice, load: Load) -> None:
            some_ids = ids[chunk].contiguous()
            choices = stored_choices(weights[chunk], some_ids)
            self.run(x[chunk], plan_routed(some_ids, load.experts, load.cut.stride), load, choices, out[chunk])

        for chunk in _chunks(len(x), self._top_k * (self._experts.down.rows + self._experts.gate.rows)):
            load = self.load_of(x[chunk])
            if load.gemm == Gemm.PIPELINED:
                self._compile_once(partial(run_chunk, chunk, load), x, load)
            run_chunk(chunk, load)
        return out

    def _compile_once(self, call: Callable[[], None], x: Tensor, load: Load) -> None:
        """A pipelined GEMM takes seconds to compile, so the two should not wait for each other.

        A regime only roughly tells what is compiled. If it misses a difference, the two compile in turn.
        """
        pairs_per_expert = -(-load.pairs // load.experts)
        regime = (self._gate_and_up.work, self._down.work, x.dtype, load.experts, pairs_per_expert)
        if regime not in _compiled_regimes:
            compile_side_by_side(call, x)
            _compiled_regimes.add(regime)


def run_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
    if experts.gate.experts == 0:
        return x.new_zeros(x.shape)
    return _Layer(experts, x.dtype, ids.shape[1]).run_routed(x, weights, ids)


def run_softmax_experts(x: Tensor, experts: Experts, logits: Tensor, rule: RoutingRule) -> Tensor:
    """`route`, then `run_experts`. Tokens that are too few to sort are routed without a launch."""
    assert rule.score == "softmax" and rule.logit_bias is None and rule.table is None
    layer = _Layer(experts, x.dtype, rule.top_k)
    if len(x) > 0 and experts_seldom_repeat(len(x), rule.top_k, experts.gate.experts):
        load = layer.load_of(x)
        if load.gemm == Gemm.STREAMING:
            from .hopper.ranking import plan_ranked  # Gluon differs from one Triton release to the next

            router = router_of(logits, rule)
            out = x.new_empty(x.shape)
            ids = cache(lambda: route(logits, rule)[1])  # only weights with an order of columns ask for them
            layer.run(x, plan_ranked(router, ids), load, routed_choices(router), out)
            return out
    return layer.run_routed(x, *route(logits, rule, id_dtype=torch.int32))  # a third quicker to sort than int64


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    out = x.new_zeros(*ids.shape, projection.rows)  # no program writes the rows of the id -1
    if projection.experts == 0:
        return out
    product = Product.of([projection], x.dtype)
    top_k = ids.shape[1]
    for chunk in _chunks(len(x), top_k * (projection.rows + projection.columns)):
        some_ids = ids[chunk].contiguous()
        load = describe_load(len(some_ids), top_k, projection.experts, [product.work], card_of(x.device))
        plan = plan_routed(some_ids, projection.experts, load.cut.stride)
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
    tokens = x if x.dtype == router.dtype else x.float()
    return dense_product(tokens, Projection(Plain(router[None]), 0, len(router), Rounding()), torch.float32)


def encode_tokens(x: Tensor, rounding: Rounding) -> Encoding:
    return quantizers.to_fp8(x, rounding) if rounding.format == "fp8" else quantizers.to_nvfp4(x, rounding)


def _chunks(tokens: int, values_per_token: int) -> Iterator[slice]:
    """Of nearly equal length, so that the last is not left with a few tokens and tiles of its own."""
    count = -(-tokens // max(1, _CHUNK_VALUES // values_per_token))
    for index in range(count):
        yield slice(tokens * index // count, tokens * (index + 1) // count)
