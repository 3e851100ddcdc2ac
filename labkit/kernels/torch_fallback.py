"""The fallback for devices without our kernels: sort the tokens by expert, then one matmul per expert and matrix.

The activation is the reference's own: in plain PyTorch there is no faster way to write it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, softplus

from ..arguments import Experts, Logits, Projection, Routing, held_ids
from ..errors import LabkitError
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding
from ..formats.plain import Plain
from ..reference import activate
from ..spec import MoESpec
from .config import Configuring, is_batch_invariant

_SCRATCH_VALUES = 2**28  # the most per-slot outputs that are held at once

_SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
    "sparsemixer": lambda logits: logits,  # which are scored once the choice is made
}


def router_logits(x: Tensor, router: Tensor, config: Configuring = None) -> Tensor:
    _refuse_batch_invariance(config)
    return _linear(x.float(), router.float())


def route(unrouted: Logits) -> Routing:
    logits, router, input_ids = unrouted
    spec = router.spec
    if spec.score not in _SCORES:
        raise spec.unimplemented("score", "the PyTorch fallback")
    logits = logits.float() if router.logit_bias is None else logits.float() + router.logit_bias
    logits = _softcapped(logits if spec.logit_scale == 1 else logits * spec.logit_scale, spec.logit_softcap)
    scores = _SCORES[spec.score](logits)
    if router.hash_table is not None:
        ids = router.hash_table[input_ids].long()
    else:
        merit = logits if router.ranks_logits else scores
        if router.selection_bias is not None:
            merit = merit + router.selection_bias
        ids = _top(_within_best_groups(merit, spec), spec.top_k)
    weights = _sparsemixer(logits, ids, spec.jitter) if spec.score == "sparsemixer" else scores.gather(1, ids)
    if spec.renormalize:
        weights /= torch.linalg.vector_norm(weights, spec.renormalize_p, 1, keepdim=True) + spec.renormalize_eps
    return weights * (
        spec.scaling if router.expert_scale is None else spec.scaling * router.expert_scale[ids].float()
    ), ids


def _sparsemixer(logits: Tensor, ids: Tensor, jitter: float) -> Tensor:
    """[T, k, E] at once: each slot's rivals are the experts near it that no earlier slot took."""
    best, others = logits.gather(1, ids)[:, :, None], logits[:, None, :]
    own = ids[:, :, None] == torch.arange(logits.shape[1], device=ids.device)
    out = (own.cumsum(1) > own) | ((best - others) / torch.maximum(others.abs(), best) > 2 * jitter)
    return 1 / (others - best).exp().masked_fill(out, 0).sum(2)


def _softcapped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else values.div(cap).tanh_().mul_(cap)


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


def _within_best_groups(merit: Tensor, spec: MoESpec) -> Tensor:
    if spec.groups == 1:
        return merit
    groups = merit.unflatten(1, (spec.groups, -1))
    worth = groups.topk({"top2": 2, "max": 1}[spec.group_score]).values.sum(2)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter_(1, _top(worth, spec.kept_groups), False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)


def run_experts(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
    config: Configuring = None,
) -> Tensor:
    _refuse_batch_invariance(config)
    weights, ids = route(routing) if isinstance(routing, Logits) else routing
    ids = held_ids(ids, places)
    top_k = ids.shape[1]
    working = _working_dtype(x, *experts.projections)
    out = x.new_empty(x.shape, dtype=dtype)
    step = max(1, _SCRATCH_VALUES // (top_k * x.shape[1]))
    for start in range(0, len(x), step):
        chunk = slice(start, start + step)
        slots = x.new_zeros(ids[chunk].numel(), x.shape[1], dtype=torch.float32)
        for expert, pairs in _pairs_by_expert(ids[chunk]):
            tokens, weight = x[chunk][pairs // top_k], weights[chunk].flatten()[pairs, None].float()
            if experts.spec.weight_on_input:
                slots[pairs] = _run_expert(tokens * weight, experts, expert, working)
            else:
                slots[pairs] = _run_expert(tokens, experts, expert, working) * weight
        total = slots.unflatten(0, (-1, top_k)).sum(1)  # in slot order, where index_add_ would race
        out[chunk] = total if addend is None else total + addend[chunk]
    return out


run_pairs = run_experts  # which takes every pair on its own anyway


def _run_expert(tokens: Tensor, experts: Experts, expert: int, dtype: torch.dtype) -> Tensor:
    spec = experts.spec
    *gate, up = (_project(tokens, projection, expert, dtype) for projection in experts.first)
    result = _project(activate(gate[0] if gate else None, up, spec), experts.down, expert, dtype).float()
    if experts.norm is None:
        return result
    if spec.expert_norm_gain == "before":
        return rms_norm(result * experts.norm[expert], result.shape[1:], eps=spec.expert_norm_eps)
    return rms_norm(result, result.shape[1:], experts.norm[expert].float(), spec.expert_norm_eps)


def add_zero_experts(x: Tensor, weights: Tensor, ids: Tensor, first: int, addend: Tensor | None) -> Tensor:
    out = x * weights.float().masked_fill(ids < first, 0).sum(1, keepdim=True)
    return out if addend is None else out.add_(addend)


def add_rms_norm(x: Tensor, addend: Tensor | None, gain: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    total = x.float() if addend is None else x + addend
    return (total if gain is None else rms_norm(total, gain.shape, gain.float(), eps)).to(dtype)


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


def _refuse_batch_invariance(config: Configuring) -> None:
    if is_batch_invariant(config):
        raise LabkitError('torch orders its sums by the size of a batch: config="batch-invariant" needs the kernels')
