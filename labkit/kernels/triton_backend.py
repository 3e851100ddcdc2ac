"""The layer as a sequence of launches: route, sort, gate and up with the activation, down, combine.

Nothing here waits for the device or outlives a call, so calls can be captured in CUDA graphs, overlap on
streams, and be interrupted at any point.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats.encoding import Encoding
from ..formats.plain import Plain
from ..formats.rounding import Rounding
from ..specs.experts import Experts, Projection
from . import quantizers
from .epilogues import IDENTITY, epilogue_for
from .launching import card_of
from .moving import combine
from .products import Product
from .routing import route
from .schedules import plan_dense, plan_routed
from .tiles import describe_load
from .tokens import from_quantized
from .weights import decoding_of

__all__ = ["dense_product", "encode_tokens", "route", "routed_product", "router_logits", "run_experts"]

# Longer inputs go in chunks of tokens. That bounds the scratch, and keeps offsets into it within 32 bits.
_CHUNK_VALUES = 2**29


def run_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
    count, inner, hidden = experts.gate.experts, experts.gate.rows, experts.down.rows
    if count == 0:
        return x.new_zeros(x.shape)
    # An activation that is to be quantized is kept in float32, so that it is rounded only once.
    inner_dtype = x.dtype if experts.down.rounding.format == "none" else torch.float32
    gate_and_up = Product.of([experts.gate, experts.up], x.dtype)
    down = Product.of([experts.down], inner_dtype)
    activation = epilogue_for(experts.activation)
    top_k = ids.shape[1]
    out = x.new_empty(x.shape)

    def run_chunk(chunk: slice) -> None:
        some_ids = ids[chunk].contiguous()
        load = describe_load(len(some_ids), top_k, count, [gate_and_up.work, down.work], card_of(x.device))
        plan = plan_routed(some_ids, count, load.cut.stride)
        activated = gate_and_up.feed(down, gate_and_up.prepare(x[chunk], top_k), plan, load, activation, inner_dtype)
        results = x.new_empty(plan.pairs, hidden)
        down.run(activated, plan, load, IDENTITY, results, follows_gemm=True)
        combine(results, weights[chunk].contiguous(), some_ids, count, out[chunk])

    for chunk in _chunks(len(x), top_k * (hidden + inner)):
        run_chunk(chunk)
    return out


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
