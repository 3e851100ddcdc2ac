"""The launches from logits to output. Every entry point comes to `run_experts`, and `_launch_layer` has them in order.

Nothing here waits for the device, and no scratch outlives a call. So calls can be captured in CUDA graphs, overlap on
streams, and be interrupted at any point.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Experts, Logits, Projection, Routing, SharedExpert
from ..errors import LabkitError
from ..formats.act_quant import ActQuant
from ..formats.elements import E4M3
from ..formats.encoding import Encoding
from ..formats.nvfp4 import Nvfp4
from ..formats.plain import Plain
from . import act_quant
from .activations import IDENTITY, Epilogue, epilogue_for
from .combine import combine, routed_choices, stored_choices, sum_splits, weighted
from .config import (
    FP8_GROUP,
    Card,
    Configuring,
    MoEConfig,
    Problem,
    Tile,
    adds_no_launch,
    check_config,
    is_batch_invariant,
    quantizes_for_down,
    select_config,
    slices_of,
)
from .copies import contiguous, in_terms
from .grouped_gemm import run_generic
from .launch import card_of, compile_side_by_side
from .native_fp4 import takes_fp4
from .operands import FLOAT32_TERMS, Gemm, Input, Scales, from_quantized
from .permute import FIRST_QUEUE, Plan, dense_plan, sort_by_expert, to_places, unsorted_plan
from .sm90.decode import ranked_plan, run_decode
from .sm90.pipeline import COPY_BYTES, Handover
from .sm90.prefill import run_prefill
from .topk import RouterArgs, logits_by_gemv, ranks_logits, route, router_of

__all__ = ["dense_product", "encode_tokens", "route", "routed_product", "router_logits", "run_experts"]

# Longer inputs go in chunks of tokens. That bounds the scratch, and keeps offsets into it within 32 bits.
_CHUNK_VALUES = 2**29
_CHUNK_BYTES = 2**31

_MOST_TOKENS_FOR_GEMV = 32

_compiled: set[Hashable] = set()


class _Layer(NamedTuple):
    """The experts as the kernels take them, for tokens of one dtype."""

    gate_up: Gemm
    activation: Epilogue
    down: Gemm
    places: Tensor | None  # of a shard, as `held_ids` takes them
    problem: Problem


class _Run(NamedTuple):
    """The routed experts or the shared one in one call, with the scratch that their GEMMs write."""

    layer: _Layer
    config: MoEConfig
    plan: Plan
    partials: list[Tensor]  # of one [pairs, splits, matrices, I] if gate and up split K
    hidden: list[Tensor]  # [pairs, I]; then their scales, if they leave gate and up in FP8
    results: list[tuple[slice, Tensor]]  # each slice of H, with its [pairs, columns]


def run_experts(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None = None,
    addend: Tensor | SharedExpert | None = None,
    dtype: torch.dtype | None = None,
    config: Configuring = None,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    if experts.up.experts == 0:
        return out.copy_(addend) if isinstance(addend, Tensor) else out.zero_()
    if isinstance(config, MoEConfig) and not isinstance(routing, Logits):
        config = config.replace(fuses_topk=False)  # the caller has chosen the experts
    layer = _describe(experts, routing, places, x.dtype)
    shared = _describe(addend.experts, None, None, x.dtype) if isinstance(addend, SharedExpert) else None
    for chunk in _chunks(len(x), layer.problem):
        tokens = x[chunk]
        chosen = _configure(layer, shared, len(tokens), card_of(x.device), config)
        own = routing.of_tokens(chunk) if isinstance(routing, Logits) else (routing[0][chunk], routing[1][chunk])
        added = addend[chunk] if isinstance(addend, Tensor) else addend
        launch_layer = partial(_launch_layer, tokens, layer, own, chosen, added, out[chunk])
        # A prefill GEMM takes seconds to compile, so they should not wait for each other.
        if (
            chosen.gemm == "prefill"
            and (key := (layer.problem, chosen, isinstance(addend, SharedExpert))) not in _compiled
        ):
            compile_side_by_side(launch_layer, x)
            _compiled.add(key)
        launch_layer()
    return out


def _launch_layer(
    x: Tensor,
    layer: _Layer,
    routing: Logits | Routing,
    config: MoEConfig,
    addend: Tensor | SharedExpert | None,
    out: Tensor,
) -> None:
    x = contiguous(x)
    shared, added = None, weighted(addend, 1.0) if isinstance(addend, Tensor) else None
    if isinstance(addend, SharedExpert):
        shared = _shared_run(x, addend.experts, config)
        added = weighted(shared.results[0][1], _shared_weight(x, addend))

    # 1. Top-k, and 2. permute. Tokens that are too few to sort may need a launch for neither.
    if isinstance(routing, Logits) and config.fuses_topk:
        router = router_of(routing)
        plan, choices = ranked_plan(router), routed_choices(router)
    else:
        # int32 is a third quicker to sort than int64.
        weights, ids = map(contiguous, route(routing, id_dtype=torch.int32) if isinstance(routing, Logits) else routing)
        ids = ids if layer.places is None else to_places(ids, layer.places)
        plan, choices = _permute(ids, layer.problem, config), stored_choices(weights, ids)
    routed = _allocate(x, layer, config, plan)
    leads, beside = ("leads", "beside") if shared and _can_run_side_by_side(x, routed, shared) else ("", "")

    # 3. Quantize the tokens.
    tokens = _quantize_tokens(routed, x)
    shared_tokens = _quantize_tokens(shared, x) if shared else []

    # 4. Gate and up, with the activation.
    if shared:
        _gate_up(shared, shared_tokens, leads)
    _gate_up(routed, tokens, beside)

    # 5. Add up a split K, and quantize the activation.
    hidden = _quantize_hidden(routed)
    shared_hidden = _quantize_hidden(shared) if shared else []

    # 6. Down, and 7. combine. If they go by slices of H, each later slice starts beside the combine before it.
    for index, (columns, results) in enumerate(routed.results):
        _down(routed, hidden, index, "beside" if index else leads)
        if shared and index == 0:
            _down(shared, shared_hidden, 0, beside)
        combine(results, choices, layer.problem.experts, added, out, columns)


def _allocate(x: Tensor, layer: _Layer, config: MoEConfig, plan: Plan) -> _Run:
    """Before any GEMM: they overlap, so none may write over what another has freed."""
    first, splits = layer.gate_up.shape, config.tiles[0].splits
    partials = [x.new_empty(plan.pairs, splits, first.matrices, first.n, dtype=torch.float32)] if splits > 1 else []
    if quantizes_for_down(config, layer.problem):
        scales = x.new_empty(1, plan.pairs, first.n // FP8_GROUP, dtype=torch.float32)
        hidden = [x.new_empty(plan.pairs, first.n, dtype=E4M3), scales]
    else:
        hidden = [x.new_empty(plan.pairs, first.n, dtype=layer.gate_up.out_dtype)]
    results = [
        (columns, x.new_empty(plan.pairs, columns.stop - columns.start, dtype=layer.down.out_dtype))
        for columns in slices_of(layer.down.shape.n, config)
    ]
    return _Run(layer, config, plan, partials, hidden, results)


def _quantize_tokens(run: _Run, x: Tensor) -> list[Input]:
    problem = run.layer.problem
    if run.config.tiles[0].quantizes:
        return run.layer.gate_up.leave_unquantized(x, problem.top_k)
    # The quantizer can run beside the sort if nothing comes between them. Deterministic mode fills each new tensor.
    beside_sort = run.plan.is_sorted and not torch.are_deterministic_algorithms_enabled()
    inputs = run.layer.gate_up.quantize(x, problem.top_k, beside_sort=beside_sort)
    return [each._replace(is_sorted=problem.dense) for each in inputs]


def _gate_up(run: _Run, tokens: Sequence[Input], role: str) -> None:
    epilogue, out = (IDENTITY, run.partials) if run.partials else (run.layer.activation, run.hidden)
    handover = Handover(_experts_ahead(run), _writes_sorted(run), role, FIRST_QUEUE)
    _run_gemm(run.layer.gate_up, tokens, run.plan, run.config, run.config.tiles[0], epilogue, out, handover)


def _quantize_hidden(run: _Run) -> list[Input]:
    for partials in run.partials:
        sum_splits(partials, run.layer.activation, run.hidden)
    values, *scales = run.hidden
    if scales:
        inputs = [Input(values, 1, (Scales(scales[0], (1, FP8_GROUP)),))]
    elif run.config.tiles[1].quantizes:
        inputs = run.layer.down.leave_unquantized(values, 1)
    else:
        inputs = run.layer.down.quantize(values, 1)
    return [each._replace(is_sorted=_writes_sorted(run), just_made=True, ready=_experts_ahead(run)) for each in inputs]


def _down(run: _Run, hidden: Sequence[Input], which_slice: int, role: str) -> None:
    columns, results = run.results[which_slice]
    gemm = run.layer.down.of_outputs(columns)
    _run_gemm(gemm, hidden, run.plan, run.config, run.config.tiles[1], IDENTITY, [results], Handover(role=role))


def _experts_ahead(run: _Run) -> int:
    return run.layer.problem.experts // 2 if run.config.overlaps else 0


def _writes_sorted(run: _Run) -> bool:
    """In sorted order TMA can fetch the activation: up to 7% off down's time."""
    return run.config.gemm == "prefill"


def _shared_run(x: Tensor, experts: Experts, routed: MoEConfig) -> _Run:
    layer = _describe(experts, None, None, x.dtype)
    config = select_config(layer.problem, len(x), card_of(x.device), batch_invariant=routed.batch_invariant)
    return _allocate(x, layer, config, dense_plan(len(x), config.block_m))


def _shared_weight(x: Tensor, shared: SharedExpert) -> RouterArgs | float:
    spec = shared.router.spec
    if spec.score == "softmax" and 1 + spec.renormalize_eps == 1 and not shared.router.tensors():
        return spec.scaling  # the softmax of one logit is 1
    return router_of(Logits(logits_by_gemv(x, contiguous(shared.gate)), shared.router))


def _can_run_side_by_side(x: Tensor, *runs: _Run) -> bool:
    """Nothing may come between two GEMMs: neither the columns of act-order, nor a copy that aligns x."""
    act_order = any(run.layer.problem.act_order for run in runs)
    return all(run.config.gemm == "decode" for run in runs) and not act_order and x.data_ptr() % COPY_BYTES == 0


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
    handover: Handover,
) -> None:
    """`out` has the results, [pairs, N], and after them their scales if they are quantized to FP8."""
    if config.gemm == "prefill":
        [tokens] = [each.sorted_by(plan) for each in inputs] if tile.gathers else inputs
        run_prefill(gemm, tokens, plan, config, tile, epilogue, out, handover)
    elif config.gemm == "decode":
        run_decode(gemm, inputs[0], plan, config, tile, epilogue, out[0], handover)
    else:
        run_generic(gemm, inputs, plan, config, tile, epilogue, out[0])


def _describe(experts: Experts, routing: Logits | Routing | None, places: Tensor | None, dtype: torch.dtype) -> _Layer:
    if experts.works_on_pairs:
        raise LabkitError("weight_on_input and expert_norm are not implemented in these launches: see run_pairs")
    # float16 lacks the range for what lies inside a layer, even where the layer's result fits it.
    results_dtype = torch.float32 if dtype == torch.float16 else dtype
    # An activation that is to be quantized is kept in float32, so that it is rounded only once.
    hidden_dtype = results_dtype if experts.down.act_quant.format == "none" else torch.float32
    gate_up = Gemm(experts.first, dtype, dtype, hidden_dtype, takes_fp4(experts.first))
    down = Gemm([experts.down], hidden_dtype, dtype, results_dtype, takes_fp4([experts.down]))
    held = experts.down.experts
    problem = Problem((gate_up.shape, down.shape), held, held if places is None else len(places) - 1, top_k=1)
    if isinstance(routing, Logits):
        ranks = places is None and ranks_logits(routing.router)
        problem = problem._replace(top_k=routing.router.spec.top_k, ranks_logits=ranks)
    else:
        problem = problem._replace(dense=True) if routing is None else problem._replace(top_k=routing[1].shape[1])
    activation = epilogue_for(experts.spec, dtype, experts.down.act_quant.power_of_two)
    return _Layer(gate_up, activation, down, places, problem)


def _configure(
    layer: _Layer, shared: _Layer | None, tokens: int, card: Card, asked: Configuring, gemm: str | None = None
) -> MoEConfig:
    select = partial(select_config, tokens=tokens, card=card, batch_invariant=is_batch_invariant(asked))
    is_interrupted = shared is not None and not adds_no_launch(select(shared.problem), shared.problem)
    if not isinstance(asked, MoEConfig):
        config = select(layer.problem, gemm=gemm)
        return config.replace(overlaps=False) if is_interrupted else config
    check_config(asked, layer.problem, tokens, card)
    if asked.overlaps and is_interrupted:
        raise LabkitError("config is refused: the shared expert has a launch between the GEMMs. Set overlaps=False")
    return asked


def config_for(
    tokens: int,
    dtype: torch.dtype,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None,
    shared: Experts | None,
    gemm: str | None,
) -> MoEConfig:
    """What `run_experts` would select. Only the kind of `routing` counts, and not its tokens."""
    layer, card = _describe(experts, routing, places, dtype), card_of(experts.down.stack.device)
    tokens = next(_chunks(tokens, layer.problem)).stop
    beside = None if shared is None else _describe(shared, None, None, dtype)
    config = _configure(layer, beside, tokens, card, None, gemm)
    check_config(config, layer.problem, tokens, card)
    return config


def _chunks(tokens: int, problem: Problem) -> Iterator[slice]:
    """Of nearly equal length, so that the last is not left with a few tokens and tiles of its own."""
    first, *later = problem.gemms
    pair_bytes = sum(each.n * each.output_bytes for each in problem.gemms)
    pair_bytes += sum(ceil(each.k * each.token_bytes) for each in later if not each.input_as_it_is)
    pairs = min(_CHUNK_VALUES // (first.n + first.k), _CHUNK_BYTES // pair_bytes)
    count = -(-tokens // max(1, pairs // problem.top_k))
    for index in range(count):
        yield slice(tokens * index // count, tokens * (index + 1) // count)


# One GEMM alone


def routed_product(x: Tensor, projection: Projection, ids: Tensor) -> Tensor:
    out = x.new_zeros(*ids.shape, projection.rows)  # no program writes the rows of the id -1
    if projection.experts == 0:
        return out
    gemm = Gemm([projection], x.dtype, x.dtype, x.dtype, takes_fp4([projection]))
    problem = Problem((gemm.shape,), projection.experts, projection.experts, top_k=ids.shape[1])
    for chunk in _chunks(len(x), problem):
        config = select_config(problem, len(ids[chunk]), card_of(x.device), batch_invariant=True)
        plan = _permute(contiguous(ids[chunk]), problem, config)
        tokens = gemm.quantize(x[chunk], problem.top_k)
        _run_gemm(gemm, tokens, plan, config, config.tiles[0], IDENTITY, [out[chunk].flatten(0, 1)], Handover())
    return out


def dense_product(
    x: Tensor | Encoding, projection: Projection, dtype: torch.dtype, batch_invariant: bool = True
) -> Tensor:
    out = torch.empty(x.shape[-2], projection.rows, dtype=dtype, device=x.device)
    if len(out) == 0:
        return out
    if isinstance(x, Encoding):
        in_fp4 = isinstance(x, Nvfp4) and takes_fp4([projection], x)
        tokens = from_quantized(x, projection, in_fp4)
        gemm = Gemm([projection], tokens.values.dtype, tokens.form, dtype, in_fp4)
    else:
        gemm = Gemm([projection], x.dtype, x.dtype, dtype, takes_fp4([projection]))
        [tokens] = gemm.quantize(x, 1)
    config = select_config(
        Problem((gemm.shape,), 1, 1, top_k=1, dense=True), len(out), card_of(x.device), batch_invariant=batch_invariant
    )
    plan = dense_plan(len(out), config.block_m)
    tokens = tokens._replace(is_sorted=True)  # with one matrix, pairs and sorted places are the same
    [tile] = config.tiles
    sums = out if tile.splits == 1 else out.new_empty(len(out), tile.splits, 1, projection.rows, dtype=torch.float32)
    _run_gemm(gemm, [tokens], plan, config, tile, IDENTITY, [sums], Handover())
    if tile.splits > 1:
        sum_splits(sums, IDENTITY, [out])
    return out


def router_logits(x: Tensor, router: Tensor, config: Configuring = None) -> Tensor:
    """Both sides keep their precision, and the sum is float32."""
    invariant = is_batch_invariant(config)
    if len(x) <= _MOST_TOKENS_FOR_GEMV and not invariant:
        return logits_by_gemv(contiguous(x), contiguous(router))

    def times(rows: Tensor) -> Tensor:
        return dense_product(x, Projection(Plain(rows[None]), 0, len(rows), ActQuant()), torch.float32, invariant)

    if x.dtype in (router.dtype, torch.float32) or router.dtype == torch.bfloat16:
        return times(router)
    # The GEMM would round this router to the tokens' dtype, so each of its terms is a set of rows.
    logits = x.new_empty(len(x), len(router), dtype=torch.float32)
    by_term = times(in_terms(router, FLOAT32_TERMS).flatten(0, 1))
    sum_splits(by_term.view(len(x), FLOAT32_TERMS, 1, len(router)), IDENTITY, [logits])
    return logits


def encode_tokens(x: Tensor, how: ActQuant) -> Encoding:
    if how.format == "fp8":
        return act_quant.to_fp8(x, how)
    tokens = act_quant.to_nvfp4(x, how)
    return tokens if how.static_scale is None else replace(tokens, global_scale=how.scale_on(x.device).clone())
