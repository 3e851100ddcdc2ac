"""The definition of every operation, in plain float32 PyTorch. It shares no arithmetic with the kernels.

Each function takes the arguments of its namesake in `labkit`, so one can stand in for the other, and returns float32.
`backend` and `check_ids` therefore change nothing here. The two MoE functions add `intermediate`: a dtype to which
gate, up, SiLU and their product are each rounded, as kernels that do not fuse the activation round them.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from .arguments import (
    Experts,
    Projection,
    Router,
    Routing,
    Weight,
    check_logits,
    checks_keywords,
    describe_experts,
    describe_logits,
    describe_matmul,
    describe_projection,
    describe_quantizer,
    read_ids,
    read_tokens,
    read_weights,
    wrap_tokens,
)
from .errors import LabkitError
from .formats import QuantizedTensor
from .formats.checks import FLOATS
from .formats.encoding import Encoding
from .spec import GPT_OSS_ALPHA, SUM_FLOOR, MoESpec, Scale

__all__ = ["fused_experts", "fused_moe", "matmul", "quantize_activations", "route", "routed_matmul"]

_TOKENS_AT_ONCE = 4096  # bounds the float32 temporaries, whatever the batch


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    return product(x.float(), router.float())


def choose_experts(logits: Tensor, router: Router, input_ids: Tensor | None = None) -> Routing:
    spec = router.spec
    logits = logits.float()
    if router.logit_bias is not None:
        logits = logits + router.logit_bias
    ids = (
        _best(ranking(logits, router), spec.top_k) if router.hash_table is None else router.hash_table[input_ids].long()
    )
    weights = _scores(logits, spec).gather(1, ids)
    if spec.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + SUM_FLOOR)
    return weights * spec.scaling, ids


def ranking(logits: Tensor, router: Router) -> Tensor:
    """What the experts are ranked by, [T, E]. The logits already have their bias."""
    spec = router.spec
    if spec.score == "softmax":
        return logits  # two logits that differ can round to the same score
    merit = _scores(logits, spec)
    if router.selection_bias is not None:
        merit = merit + router.selection_bias
    if spec.groups == 1:
        return merit
    groups = merit.unflatten(1, (spec.groups, -1))
    group_merit = groups.gather(2, _best(groups, 2)).sum(2)
    kept = torch.zeros_like(group_merit, dtype=torch.bool).scatter(1, _best(group_merit, spec.kept_groups), True)
    return groups.where(kept[..., None], -torch.inf).flatten(1)


def _scores(logits: Tensor, spec: MoESpec) -> Tensor:
    match spec.score:
        case "softmax":
            return logits.softmax(1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return softplus(logits).sqrt()
    raise spec.unimplemented("score", "the reference")


def _best(values: Tensor, count: int) -> Tensor:
    """The places of the largest values, best first. A tie goes to the lower place, and NaN beats every number."""
    # A GPU sorts by bit pattern, so every NaN is made the positive one, and the sum turns -0.0 into 0.0.
    comparable = (values + 0.0).where(~values.isnan(), torch.nan)
    return comparable.argsort(dim=-1, descending=True, stable=True)[..., :count]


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


def activate(gate: Tensor, up: Tensor, spec: MoESpec, intermediate: torch.dtype = torch.float32) -> Tensor:
    def stored(values: Tensor) -> Tensor:
        return values.to(intermediate).float()

    limit = spec.limit
    gate = stored(gate)
    up = stored(up).clamp(-limit, limit)
    match spec.act_fn, spec.clamp:
        case "swiglu", "before":
            return stored(stored(silu(gate.clamp(max=limit))) * up)
        case "swiglu", "after":
            return stored(stored(silu(gate)).clamp(max=limit) * up)
        case "gpt-oss", _:
            gate = gate.clamp(max=limit)
            return stored(stored(gate * torch.sigmoid(GPT_OSS_ALPHA * gate)) * (up + 1))
    raise spec.unimplemented("act_fn", "the reference")


def _first_half(experts: Experts, expert: int, intermediate: torch.dtype) -> Callable[[Tensor], Tensor]:
    gate = _linear(experts.gate, expert)
    up = _linear(experts.up, expert)
    return lambda tokens: activate(gate(tokens), up(tokens), experts.spec, intermediate)


def _linear(projection: Projection, expert: int) -> Callable[[Tensor], Tensor]:
    matrix = projection.matrix(expert)
    bias = 0.0 if projection.bias is None else projection.bias[expert].float()
    return lambda tokens: product(projection.act_quant.apply(tokens), matrix) + bias


def product(tokens: Tensor, matrix: Tensor) -> Tensor:
    """tokens @ matrix.T, in float32 whatever the caller's program has asked of torch."""
    dtype = torch.float64 if _float32_is_cut_short(tokens.device) else torch.float32
    out = tokens.new_empty(len(tokens), len(matrix), dtype=dtype)
    return torch.mm(tokens.to(dtype), matrix.to(dtype).T, out=out).float()  # autocast leaves calls with `out` alone


def _float32_is_cut_short(device: torch.device) -> bool:
    """By TF32, or by `set_float32_matmul_precision`. The setting is global, so it is sidestepped and never changed."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision not in ("ieee", "none")


def _assignments(ids: Tensor) -> Iterator[tuple[int, Iterator[tuple[Tensor, Tensor]]]]:
    """Each expert in use, with chunks of the (tokens, slots) that name it."""
    for expert in ids[ids >= 0].unique().tolist():
        yield expert, _chunks(ids == expert)


def _chunks(chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """No chunk has a token twice, so a token that names an expert twice is added twice."""
    occurrence = chosen.cumsum(1) * chosen
    for nth in range(1, int(occurrence.max()) + 1):
        tokens, slots = torch.where(occurrence == nth)
        yield from zip(tokens.split(_TOKENS_AT_ONCE), slots.split(_TOKENS_AT_ONCE), strict=True)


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
    return torch.cat([linear(chunk) for chunk in tokens.split(_TOKENS_AT_ONCE)])


@checks_keywords
def route(
    router_logits: Tensor, top_k: int, *, renormalize: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The definition of `labkit.route`."""
    return choose_experts(*describe_logits(router_logits, MoESpec(top_k, renormalize)))


@checks_keywords
def fused_moe(
    x: Tensor,
    w1: Weight | Sequence[Weight],
    w2: Weight,
    router_logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = False,
    swiglu_limit: float | None = None,
    clamp: str = "before",
    activations: str = "auto",
    input_scales: Sequence[Scale] | None = None,
    intermediate: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.fused_moe`."""
    spec = MoESpec(
        top_k, renormalize, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
    )
    experts = describe_experts(w1, w2, spec)
    x = read_tokens(x, experts.gate)
    logits, router, _ = describe_logits(router_logits, spec)
    check_logits(logits, x, experts.gate.experts)
    weights, ids = choose_experts(logits, router)
    return run_experts(x, experts, weights, ids, read_intermediate(intermediate))


@checks_keywords
def fused_experts(
    x: Tensor,
    w1: Weight | Sequence[Weight],
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    swiglu_limit: float | None = None,
    clamp: str = "before",
    activations: str = "auto",
    input_scales: Sequence[Scale] | None = None,
    intermediate: torch.dtype | None = None,
    check_ids: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.fused_experts`."""
    spec = MoESpec(swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales)
    experts = describe_experts(w1, w2, spec)
    x = read_tokens(x, experts.gate)
    ids = read_ids(topk_ids, x, experts.gate.experts, check_values=True)
    return run_experts(x, experts, read_weights(topk_weights, ids, x), ids, read_intermediate(intermediate))


@checks_keywords
def routed_matmul(
    x: Tensor, w: Weight, topk_ids: Tensor, *, activations: str = "auto", check_ids: bool = False, backend: str = "auto"
) -> Tensor:
    """The definition of `labkit.routed_matmul`."""
    projection = describe_projection("w", w, activations)
    x = read_tokens(x, projection)
    return routed_product(x, projection, read_ids(topk_ids, x, projection.experts, check_values=True))


@checks_keywords
def quantize_activations(
    x: Tensor, format: str, *, group_size: int | None = None, scale: Scale | None = None, backend: str = "auto"
) -> QuantizedTensor:
    """The definition of `labkit.quantize_activations`."""
    x, act_quant = describe_quantizer(x, format, group_size, scale)
    return wrap_tokens(act_quant.encode(x))


@checks_keywords
def matmul(
    x: Tensor | QuantizedTensor,
    w: Weight,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """The definition of `labkit.matmul`. It is float32 whatever `out_dtype` says."""
    tokens, projection, _ = describe_matmul(x, w, out_dtype, activations)
    return dense_product(tokens, projection)


def read_intermediate(intermediate: torch.dtype | None) -> torch.dtype:
    if intermediate is not None and intermediate not in FLOATS:
        raise LabkitError(f"intermediate is {intermediate!r}: expected None, torch.bfloat16 or torch.float16")
    return intermediate or torch.float32
