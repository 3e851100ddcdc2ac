"""The definition of the experts: one at a time, on dequantized weights, in float32."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..formats.encoding import Encoding
from ..specs.experts import GPT_OSS_SHARPNESS, Activation, Experts, Projection
from ._products import product

TOKENS_AT_ONCE = 4096  # bounds the float32 temporaries, whatever the batch


def run_experts(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, intermediate: torch.dtype = torch.float32
) -> Tensor:
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert, chunks in _assignments(ids):
        first_half = _first_half(experts, expert, intermediate)
        down = _linear(experts.down, expert)
        for tokens, slots in chunks:
            out[tokens] += weights[tokens, slots, None].float() * down(first_half(x[tokens]))
    return out


def down_inputs(x: Tensor, experts: Experts, ids: Tensor) -> Iterator[Tensor]:
    """What the down GEMM receives before its rounding, in pieces of [some tokens, I]."""
    for expert, chunks in _assignments(ids):
        first_half = _first_half(experts, expert, torch.float32)
        for tokens, _ in chunks:
            yield first_half(x[tokens])


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    out = torch.zeros(*ids.shape, projection.rows, dtype=torch.float32, device=x.device)
    for expert, chunks in _assignments(ids):
        linear = _linear(projection, expert)
        for tokens, slots in chunks:
            out[tokens, slots] = linear(x[tokens])
    return out


def dense_product(x: Tensor | Encoding, projection: Projection) -> Tensor:
    tokens = x.dequantize()[0] if isinstance(x, Encoding) else x
    linear = _linear(projection, 0)
    return torch.cat([linear(chunk) for chunk in tokens.split(TOKENS_AT_ONCE)])


def activate(gate: Tensor, up: Tensor, activation: Activation, intermediate: torch.dtype = torch.float32) -> Tensor:
    def stored(values: Tensor) -> Tensor:
        return values.to(intermediate).float()

    limit = activation.limit
    gate = stored(gate)
    up = stored(up).clamp(-limit, limit)
    if activation.kind == "gpt-oss":
        gate = gate.clamp(max=limit)
        return stored(stored(gate * torch.sigmoid(GPT_OSS_SHARPNESS * gate)) * (up + 1))
    if activation.kind == "after":
        return stored(stored(torch.nn.functional.silu(gate)).clamp(max=limit) * up)
    return stored(stored(torch.nn.functional.silu(gate.clamp(max=limit))) * up)


def _linear(projection: Projection, expert: int) -> Callable[[Tensor], Tensor]:
    matrix = projection.matrix(expert)
    bias = 0.0 if projection.bias is None else projection.bias[expert].float()
    return lambda tokens: product(projection.rounding.apply(tokens), matrix) + bias


def _first_half(experts: Experts, expert: int, intermediate: torch.dtype) -> Callable[[Tensor], Tensor]:
    gate = _linear(experts.gate, expert)
    up = _linear(experts.up, expert)
    return lambda tokens: activate(gate(tokens), up(tokens), experts.activation, intermediate)


def _assignments(ids: Tensor) -> Iterator[tuple[int, Iterator[tuple[Tensor, Tensor]]]]:
    """Each expert in use, with chunks of the (tokens, slots) that name it."""
    for expert in ids[ids >= 0].unique().tolist():
        yield expert, _chunks(ids == expert)


def _chunks(chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """No chunk has a token twice, so a token that names an expert twice is added twice."""
    occurrence = chosen.cumsum(1) * chosen
    for nth in range(1, int(occurrence.max()) + 1):
        tokens, slots = torch.where(occurrence == nth)
        yield from zip(tokens.split(TOKENS_AT_ONCE), slots.split(TOKENS_AT_ONCE), strict=True)
