"""The layer's launches, in order. Every entry point comes to `run_experts`, and `_launch_layer` lists them.

Nothing here waits for the device, and no scratch outlives a call. So calls can be captured in CUDA graphs, overlap on
streams, and be interrupted at any point.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Experts, Logits, Projection, Routing
from ..formats.act_quant import ActQuant
from ..formats.elements import E4M3
from ..formats.encoding import Encoding
from ..formats.plain import Plain
from . import act_quant
from .activations import IDENTITY, Epilogue, epilogue_for
from .combine import combine, routed_choices, stored_choices, sum_splits
from .config import FP8_GROUP, MoEConfig, Problem, Tile, check_config, quantizes_for_down, select_config
from .grouped_gemm import run_generic
from .launch import card_of, compile_side_by_side
from .operands import Gemm, Input, Scales, from_quantized
from .permute import Plan, contiguous, dense_plan, sort_by_expert, to_places, unsorted_plan
from .sm90.decode import ranked_plan, run_decode
from .sm90.prefill import run_prefill
from .topk import ranks_logits, route, router_of

__all__ = ["dense_product", "encode_tokens", "route", "routed_product", "router_logits", "run_experts"]

# Longer inputs go in chunks of tokens. That bounds the scratch, and keeps offsets into it within 32 bits.
_CHUNK_VALUES = 2**29

_compiled: set[Hashable] = set()


class _Layer(NamedTuple):
    """The experts as the kernels take them, for tokens of one dtype."""

    gate_up: Gemm
    activation: Epilogue
    down: Gemm
    places: Tensor | None  # of a shard, as `held_ids` takes them
    problem: Problem


def run_experts(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
    config: MoEConfig | None = None,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    if experts.gate.experts == 0:
        return out.zero_() if addend is None else out.copy_(addend)
    layer = _describe(experts, routing, places, x.dtype)
    for chunk in _chunks(len(x), layer.problem):
        tokens = x[chunk]
        if config is not None:
            check_config(config, layer.problem, len(tokens), card_of(x.device))
        chosen = config or select_config(layer.problem, len(tokens), card_of(x.device))
        own = routing.of_tokens(chunk) if isinstance(routing, Logits) else (routing[0][chunk], routing[1][chunk])
        launch_layer = partial(
            _launch_layer, tokens, layer, own, chosen, None if addend is None else addend[chunk], out[chunk]
        )
        # A prefill GEMM takes seconds to compile, so the two should not wait for each other.
        if chosen.gemm == "prefill" and (key := (layer.problem, chosen)) not in _compiled:
            compile_side_by_side(launch_layer, x)
            _compiled.add(key)
        launch_layer()
    return out


def _launch_layer(
    x: Tensor, layer: _Layer, routing: Logits | Routing, config: MoEConfig, addend: Tensor | None, out: Tensor
) -> None:
    gate_up, down, top_k = layer.gate_up, layer.down, layer.problem.top_k
    gate_up_tile, down_tile = config.tiles
    x = contiguous(x)

    # 1. Top-k, and 2. permute. Tokens that are too few to sort may need a launch for neither.
    route_now = partial(route, id_dtype=torch.int32)  # a third quicker to sort than int64
    if isinstance(routing, Logits) and config.fuses_topk:
        router = router_of(routing)
        plan, choices = ranked_plan(router, cache(lambda: route_now(routing)[1])), routed_choices(router)
    else:
        weights, ids = map(contiguous, route_now(routing) if isinstance(routing, Logits) else routing)
        ids = ids if layer.places is None else to_places(ids, layer.places)
        plan, choices = _permute(ids, layer.problem, config), stored_choices(weights, ids)
    # Allocated first: the GEMMs overlap, so the second may not write over anything that the first has freed.
    results = x.new_empty(plan.pairs, down.shape.n, dtype=down.out_dtype)

    # 3. Quantize the tokens, beside the sort. Nothing may come between, and deterministic mode fills each new tensor.
    if config.fuses_act_quant and config.gemm == "decode":
        tokens = [Input(x, top_k, awaits_quantization=True)]
    else:
        tokens = gate_up.quantize(
            x, top_k, beside_sort=plan.is_sorted and not torch.are_deterministic_algorithms_enabled()
        )

    # 4. Gate and up, with the activation. In sorted order TMA can fetch the results: up to 7% off down's time.
    ahead = layer.problem.experts // 2 if config.overlaps else 0
    writes_sorted = config.gemm == "prefill" and not down.shape.act_order
    quantizes = quantizes_for_down(config, layer.problem)
    hidden = [x.new_empty(plan.pairs, down.shape.k, dtype=E4M3 if quantizes else gate_up.out_dtype)]
    if quantizes:
        hidden.append(x.new_empty(1, plan.pairs, down.shape.k // FP8_GROUP, dtype=torch.float32))
    _run_gemm(gate_up, tokens, plan, config, gate_up_tile, layer.activation, hidden, ahead, writes_sorted)

    # 5. Quantize those, and 6. down.
    [activated] = (
        [Input(hidden[0], 1, (Scales(hidden[1], (1, FP8_GROUP)),))] if quantizes else down.quantize(hidden[0], 1)
    )
    activated = activated._replace(is_sorted=writes_sorted, just_made=True, ready=ahead)
    _run_gemm(down, [activated], plan, config, down_tile, IDENTITY, [results])

    # 7. Combine.
    combine(results, choices, layer.problem.experts, addend, out)


def _permute(ids: Tensor, problem: Problem, config: MoEConfig) -> Plan:
    return sort_by_expert(ids, problem.experts, config.block_m) if config.sorts else unsorted_plan(ids, problem.experts)


def _run_gemm(
    gemm: Gemm,
    inputs: Sequence[Input],
    plan: Plan,
    config: MoEConfig,
    tile: Tile,
    epilogue: Epilogue,
    out: Sequence[Tensor],
    promised: int = 0,
    writes_sorted: bool = False,
) -> None:
    """`out` has the results, [pairs, N], and after them their scales if they are quantized to FP8.

    The results of the experts below `promised` are stored before the next kernel starts.
    """
    if config.gemm == "prefill":
        [tokens] = [each.sorted_by(plan) for each in inputs] if tile.gathers else inputs
        run_prefill(gemm, tokens, plan, config, tile, epilogue, out, promised, writes_sorted)
    elif tile.splits > 1:
        partials = out[0].new_empty(plan.pairs, tile.splits, gemm.shape.matrices, gemm.shape.n, dtype=torch.float32)
        run_decode(gemm, inputs[0], plan, config, tile, IDENTITY, partials, promised)
        sum_splits(partials, epilogue, out)
    elif config.gemm == "decode":
        run_decode(gemm, inputs[0], plan, config, tile, epilogue, out[0], promised)
    else:
        run_generic(gemm, inputs, plan, config, tile, epilogue, out[0])


def _describe(experts: Experts, routing: Logits | Routing, places: Tensor | None, dtype: torch.dtype) -> _Layer:
    # float16 lacks the range for what lies inside a layer, even where the layer's result fits it.
    results_dtype = torch.float32 if dtype == torch.float16 else dtype
    # An activation that is to be quantized is kept in float32, so that it is rounded only once.
    hidden_dtype = results_dtype if experts.down.act_quant.format == "none" else torch.float32
    gate_up = Gemm([experts.gate, experts.up], dtype, dtype, hidden_dtype)
    down = Gemm([experts.down], hidden_dtype, dtype, results_dtype)
    held = experts.down.experts
    problem = Problem(
        gemms=(gate_up.shape, down.shape),
        experts=held,
        choosable=held if places is None else len(places) - 1,
        top_k=routing.router.spec.top_k if isinstance(routing, Logits) else routing[1].shape[1],
        ranks_logits=isinstance(routing, Logits) and places is None and ranks_logits(routing.router),
    )
    return _Layer(gate_up, epilogue_for(experts.spec), down, places, problem)


def config_for(
    tokens: int,
    dtype: torch.dtype,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None,
    gemm: str | None,
) -> MoEConfig:
    """What `run_experts` would select. Only the kind of `routing` counts, and not its tokens."""
    problem, card = _describe(experts, routing, places, dtype).problem, card_of(experts.down.stack.device)
    tokens = next(_chunks(tokens, problem)).stop
    config = select_config(problem, tokens, card, gemm)
    check_config(config, problem, tokens, card)
    return config


def _chunks(tokens: int, problem: Problem) -> Iterator[slice]:
    """Of nearly equal length, so that the last is not left with a few tokens and tiles of its own."""
    first = problem.gemms[0]
    count = -(-tokens // max(1, _CHUNK_VALUES // (problem.top_k * (first.n + first.k))))
    for index in range(count):
        yield slice(tokens * index // count, tokens * (index + 1) // count)


# One GEMM alone


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    out = x.new_zeros(*ids.shape, projection.rows)  # no program writes the rows of the id -1
    if projection.experts == 0:
        return out
    gemm = Gemm([projection], x.dtype, x.dtype, x.dtype)
    problem = Problem((gemm.shape,), projection.experts, projection.experts, top_k=ids.shape[1])
    for chunk in _chunks(len(x), problem):
        config = select_config(problem, len(ids[chunk]), card_of(x.device))
        plan = _permute(contiguous(ids[chunk]), problem, config)
        tokens = gemm.quantize(x[chunk], problem.top_k)
        _run_gemm(gemm, tokens, plan, config, config.tiles[0], IDENTITY, [out[chunk].flatten(0, 1)])
    return out


def dense_product(x: Tensor | Encoding, projection: Projection, dtype: torch.dtype) -> Tensor:
    out = torch.empty(x.shape[-2], projection.rows, dtype=dtype, device=x.device)
    if len(out) == 0:
        return out
    if isinstance(x, Encoding):
        tokens = from_quantized(x, projection)
        gemm = Gemm([projection], tokens.values.dtype, tokens.form, dtype)
    else:
        gemm = Gemm([projection], x.dtype, x.dtype, dtype)
        [tokens] = gemm.quantize(x, 1)
    config = select_config(Problem((gemm.shape,), 1, 1, top_k=1, dense=True), len(out), card_of(x.device))
    plan = dense_plan(len(out), config.block_m, x.device)
    # With one matrix, pairs and sorted places are the same.
    _run_gemm(gemm, [tokens._replace(is_sorted=True)], plan, config, config.tiles[0], IDENTITY, [out])
    return out


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    """Neither side is rounded, and the sum is float32."""
    tokens = contiguous(x, x.dtype if x.dtype == router.dtype else torch.float32)
    return dense_product(tokens, Projection(Plain(router[None]), 0, len(router), ActQuant()), torch.float32)


def encode_tokens(x: Tensor, how: ActQuant) -> Encoding:
    return act_quant.to_fp8(x, how) if how.format == "fp8" else act_quant.to_nvfp4(x, how)
