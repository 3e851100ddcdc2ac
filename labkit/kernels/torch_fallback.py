"""The fallback for devices without our kernels: sort the tokens by expert, then one matmul per expert and matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ..arguments import Experts, Logits, Projection, Router, Routing, held_ids
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding
from ..formats.plain import Plain
from ..spec import GPT_OSS_ALPHA, SUM_FLOOR, MoESpec

_SCRATCH_VALUES = 2**28  # the most per-slot outputs that are held at once

_SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    return _linear(x.float(), router.float())


def route(unrouted: Logits) -> Routing:
    logits, router, input_ids = unrouted
    logits = logits.float() if router.logit_bias is None else logits.float() + router.logit_bias
    if router.spec.score not in _SCORES:
        raise router.spec.unimplemented("score", "the PyTorch fallback")
    scores = _SCORES[router.spec.score](logits)
    if router.hash_table is not None:
        ids = router.hash_table[input_ids].long()
    else:
        merit = logits if router.spec.score == "softmax" else scores
        if router.selection_bias is not None:
            merit = merit + router.selection_bias
        ids = _top(_within_best_groups(merit, router), router.spec.top_k)
    weights = scores.gather(1, ids)
    total = weights.sum(1, keepdim=True) + SUM_FLOOR if router.spec.renormalize else 1.0
    return weights / total * router.spec.scaling, ids


def _top(merit: Tensor, count: int) -> Tensor:
    """Unlike topk, max promises the first of equal values. It also takes NaN for the largest."""
    free = torch.ones_like(merit, dtype=torch.uint8)
    places = []
    for _ in range(count):
        best, place = merit.masked_fill(free == 0, -torch.inf).max(1, keepdim=True)
        # Once only -inf is left, what is taken looks no worse, so the first free place is meant.
        places.append(place.where(best != -torch.inf, free.argmax(1, keepdim=True)))
        free.scatter_(1, places[-1], 0)
    return torch.cat(places, 1)


def _within_best_groups(merit: Tensor, router: Router) -> Tensor:
    if router.spec.groups == 1:
        return merit
    groups = merit.unflatten(1, (router.spec.groups, -1))
    worth = groups.topk(2).values.sum(2)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter_(1, _top(worth, router.spec.kept_groups), False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)


def run_experts(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
    config: object = None,
) -> Tensor:
    weights, ids = route(routing) if isinstance(routing, Logits) else routing
    ids = held_ids(ids, places)
    top_k = ids.shape[1]
    working = _working_dtype(x, experts.gate, experts.up, experts.down)
    out = x.new_empty(x.shape, dtype=dtype)
    step = max(1, _SCRATCH_VALUES // (top_k * x.shape[1]))
    for start in range(0, len(x), step):
        chunk = slice(start, start + step)
        slots = x.new_zeros(ids[chunk].numel(), x.shape[1], dtype=torch.float32)
        for expert, pairs in _pairs_by_expert(ids[chunk]):
            tokens = x[chunk][pairs // top_k]
            gate = _project(tokens, experts.gate, expert, working)
            up = _project(tokens, experts.up, expert, working)
            result = _project(_activate(gate, up, experts.spec), experts.down, expert, working)
            slots[pairs] = result * weights[chunk].flatten()[pairs, None].float()
        total = slots.unflatten(0, (-1, top_k)).sum(1)  # in slot order, where index_add_ would race
        out[chunk] = total if addend is None else total + addend[chunk]
    return out


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    dtype = _working_dtype(x, projection)
    out = x.new_zeros(ids.numel(), projection.rows)
    for expert, pairs in _pairs_by_expert(ids):
        out[pairs] = _project(x[pairs // ids.shape[1]], projection, expert, dtype).to(x.dtype)
    return out.unflatten(0, ids.shape)


def dense_product(x: Tensor | Encoding, projection: Projection, dtype: torch.dtype) -> Tensor:
    tokens = x.dequantize()[0] if isinstance(x, Encoding) else x
    working = _working_dtype(tokens, projection) if dtype == tokens.dtype else torch.float32
    return _project(tokens, projection, 0, working).to(dtype)


def encode_tokens(x: Tensor, act_quant: ActQuant) -> Encoding:
    return act_quant.encode(x)


def _working_dtype(x: Tensor, *projections: Projection) -> torch.dtype:
    """A CPU multiplies float32 several times faster than 16 bits, 16-bit sums would flip quantized codes, and float16
    lacks the range for weights and activations.
    """
    rounded = any(projection.act_quant.format != "none" for projection in projections)
    return torch.float32 if rounded or x.device.type == "cpu" or x.dtype == torch.float16 else x.dtype


def _pairs_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert in use, with the pairs (token * k + slot) that name it."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
        if expert >= 0:
            yield expert, pairs


def _project(tokens: Tensor, projection: Projection, expert: int, dtype: torch.dtype) -> Tensor:
    if projection.act_quant.format != "none":
        tokens = projection.act_quant.apply(tokens)
    if isinstance(projection.stack, Plain):
        matrix = projection.stack.codes[expert].narrow(0, projection.first_row, projection.rows)
    else:
        matrix = projection.matrix(expert)
    out = _linear(tokens.to(dtype), matrix.to(dtype))
    return out if projection.bias is None else out.add_(projection.bias[expert])


def _linear(tokens: Tensor, matrix: Tensor) -> Tensor:
    """With `out`, so that a caller's autocast cannot narrow it."""
    return torch.mm(tokens, matrix.T, out=tokens.new_empty(len(tokens), len(matrix)))


def _activate(gate: Tensor, up: Tensor, spec: MoESpec) -> Tensor:
    gate, limit = gate.float(), spec.limit
    up = up.float().clamp_(-limit, limit)
    match spec.act_fn, spec.clamp:
        case "swiglu", "before":
            return silu(gate.clamp_(max=limit)) * up
        case "swiglu", "after":
            return silu(gate).clamp_(max=limit) * up
        case "gpt-oss", _:
            return silu(GPT_OSS_ALPHA * gate.clamp_(max=limit)) / GPT_OSS_ALPHA * (up + 1)
    raise spec.unimplemented("act_fn", "the PyTorch fallback")
