"""The definition of every operation, in plain float32 PyTorch. It shares no arithmetic with the Triton kernels.

Each function takes the arguments of its namesake in `labkit`, so one can stand in for the other, and returns float32.
`backend`, `config` and `check_ids` therefore change nothing here. The two MoE functions add `intermediate`: a dtype to
which gate, up, SiLU and their product are each rounded, as kernels that do not fuse the activation round them.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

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
from .spec import MoESpec, Scale

__all__ = ["fused_experts", "fused_moe", "matmul", "quantize_activations", "route", "routed_matmul"]

_TOKENS_AT_ONCE = 4096  # bounds the float32 temporaries, whatever the batch


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    return product(x.float(), router.float())


def choose_experts(logits: Tensor, router: Router, input_ids: Tensor | None = None) -> Routing:
    spec = router.spec
    logits = adjusted(logits, router)
    table = router.hash_table
    ids = _best(ranking(logits, router), spec.top_k) if table is None else table[input_ids].long()
    mixed = spec.score == "sparsemixer"
    weights = _sparsemixer(logits, ids, spec.jitter) if mixed else _scores(logits, spec).gather(1, ids)
    if spec.renormalize:
        norm = weights.pow(spec.renormalize_p).sum(1, keepdim=True).pow(1 / spec.renormalize_p)
        weights = weights / (norm + spec.renormalize_eps)
    if router.expert_scale is not None:
        weights = weights * router.expert_scale[ids]
    return weights * spec.scaling, ids


def adjusted(logits: Tensor, router: Router) -> Tensor:
    """With their bias, scale and soft cap."""
    logits = logits.float() if router.logit_bias is None else logits.float() + router.logit_bias
    return _softcap(logits * router.spec.logit_scale, router.spec.logit_softcap)


def ranking(logits: Tensor, router: Router) -> Tensor:
    """What the experts are ranked by, [T, E]. The logits are already `adjusted`."""
    spec = router.spec
    merit = logits if router.ranks_logits else _scores(logits, spec)
    if router.selection_bias is not None:
        merit = merit + router.selection_bias
    if spec.groups == 1:
        return merit
    groups = merit.unflatten(1, (spec.groups, -1))
    group_merit = groups.gather(2, _best(groups, {"top2": 2, "max": 1}[spec.group_score])).sum(2)
    kept = torch.zeros_like(group_merit, dtype=torch.bool).scatter(1, _best(group_merit, spec.kept_groups), True)
    return groups.where(kept[..., None], -torch.inf).flatten(1)


def _sparsemixer(logits: Tensor, ids: Tensor, jitter: float) -> Tensor:
    weights, left = [], logits
    for chosen in ids.split(1, dim=1):
        best = logits.gather(1, chosen)
        far = (best - logits) / logits.abs().maximum(best) > 2 * jitter
        weights.append(left.masked_fill(far, -torch.inf).softmax(1).gather(1, chosen))
        left = left.scatter(1, chosen, -torch.inf)
    return torch.cat(weights, 1)


def _softcap(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * torch.tanh(values / cap)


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
            weight = weights[tokens, slots, None].float()
            before, after = (weight, 1.0) if experts.spec.weight_on_input else (1.0, weight)
            out[tokens] += after * expert_norm(down(first_half(before * x[tokens].float())), experts, expert)
    return out


def add_zero_experts(x: Tensor, weights: Tensor, ids: Tensor, first: int, addend: Tensor | None) -> Tensor:
    """What the experts from `first` on give, each of which returns its input."""
    out = weights.float().where(ids >= first, 0.0).sum(1, keepdim=True) * x.float()
    return out if addend is None else out + addend


def add_rms_norm(x: Tensor, addend: Tensor | None, gain: Tensor | None, eps: float) -> Tensor:
    """The norm of the sum. Without a gain, there is no norm."""
    total = x.float() if addend is None else x.float() + addend
    return total if gain is None else _unit_rms(total, eps) * gain.float()


def _unit_rms(values: Tensor, eps: float) -> Tensor:
    return values / (values.square().mean(1, keepdim=True) + eps).sqrt()


def expert_norm(values: Tensor, experts: Experts, expert: int) -> Tensor:
    if experts.norm is None:
        return values
    gain, eps = experts.norm[expert].float(), experts.spec.expert_norm_eps
    return _unit_rms(values * gain, eps) if experts.spec.expert_norm_gain == "before" else _unit_rms(values, eps) * gain


def activate(gate: Tensor | None, up: Tensor, spec: MoESpec, intermediate: torch.dtype = torch.float32) -> Tensor:
    """`gate` is None for experts that have none."""

    def stored(values: Tensor) -> Tensor:
        return values.to(intermediate).float()

    def capped(values: Tensor) -> Tensor:
        if spec.clamp == "after" and spec.act_fn != "gpt-oss":
            return stored(_nonlinearity(stored(values), spec)).clamp(max=spec.limit)
        return stored(_nonlinearity(stored(values).clamp(max=spec.limit), spec))

    if gate is None:
        return capped(up)
    up = stored(up).clamp(-spec.limit, spec.limit)
    up = up + 1 if spec.act_fn == "gpt-oss" else _softcap(up, spec.up_softcap) if spec.act_fn == "situ" else up
    return stored(capped(gate) * up)


def _nonlinearity(values: Tensor, spec: MoESpec) -> Tensor:
    match spec.act_fn:
        case "swiglu":
            return silu(values)
        case "gpt-oss":
            return values * torch.sigmoid(spec.swiglu_alpha * values)
        case "geglu":
            return gelu(values)
        case "geglu-tanh":
            return gelu(values, approximate="tanh")
        case "situ":
            return _softcap(values, spec.gate_softcap) * torch.sigmoid(values)
        case "relu2":
            return values.relu().square()
    raise spec.unimplemented("act_fn", "the reference")


def _first_half(experts: Experts, expert: int, intermediate: torch.dtype) -> Callable[[Tensor], Tensor]:
    gate = experts.gate and _linear(experts.gate, expert)
    up = _linear(experts.up, expert)
    return lambda tokens: activate(gate(tokens) if gate else None, up(tokens), experts.spec, intermediate)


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


def down_inputs(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor | None = None) -> Iterator[Tensor]:
    """What the down GEMM receives before its rounding, in pieces of [some tokens, I]. `weights` scale the inputs."""
    for expert, chunks in _assignments(ids):
        first_half = _first_half(experts, expert, torch.float32)
        for tokens, slots in chunks:
            yield first_half(x[tokens] if weights is None else weights[tokens, slots, None].float() * x[tokens])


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
    config: object = None,
) -> Tensor:
    """The definition of `labkit.fused_moe`."""
    spec = MoESpec(
        top_k, renormalize, swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales
    )
    experts = describe_experts(w1, w2, spec)
    x = read_tokens(x, experts.up)
    logits, router, _ = describe_logits(router_logits, spec)
    check_logits(logits, x, experts.up.experts)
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
    config: object = None,
) -> Tensor:
    """The definition of `labkit.fused_experts`."""
    spec = MoESpec(swiglu_limit=swiglu_limit, clamp=clamp, activations=activations, input_scales=input_scales)
    experts = describe_experts(w1, w2, spec)
    x = read_tokens(x, experts.up)
    ids = read_ids(topk_ids, x, experts.up.experts, check_values=True)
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
