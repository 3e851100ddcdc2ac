"""The sums that follow a GEMM: each token's weighted sum of its experts' results, and the parts of a split K."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .act_quant import quantize_units_to_fp8
from .activations import Epilogue, activate
from .config import FP8_GROUP
from .launch import card_of, launch
from .ptx import LINE_BYTES, cast, discard_lines, follow_previous_kernel, follow_previous_kernel_with_next, forget_loads
from .topk import RouterArgs, choose_experts

_GROUP = tl.constexpr(FP8_GROUP)


class Choices(NamedTuple):
    """Where the tokens' experts and weights come from."""

    find: Any  # (state, token, TOP_K) -> each slot's weight and expert, once the kernel before has ended
    state: tuple


class _Stored(NamedTuple):
    weights: Any
    ids: Any


@triton.jit
def _load_choices(state: _Stored, token: int, TOP_K: tl.constexpr) -> tl.tuple:
    follow_previous_kernel()
    choices: tl.tuple = ()
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        choices = choices + ((cast(tl.load(state.weights + pair), tl.float32), tl.load(state.ids + pair)),)
    return choices


def stored_choices(weights: Tensor, ids: Tensor) -> Choices:
    return Choices(_load_choices, _Stored(weights, ids))


@triton.jit
def _make_choices(router: RouterArgs, token: int, TOP_K: tl.constexpr) -> tl.tuple:
    """While the kernel before is still running. That is a GEMM, which started after the logits were written."""
    forget_loads()
    weights, ids = choose_experts(router, token + tl.arange(0, 1))
    choices: tl.tuple = ()
    for slot in tl.static_range(TOP_K):
        is_slot = tl.arange(0, router.SLOTS) == slot
        choices = choices + ((tl.sum(tl.where(is_slot, weights, 0.0)), tl.sum(tl.where(is_slot, ids, 0))),)
    follow_previous_kernel()
    return choices


def routed_choices(router: RouterArgs) -> Choices:
    return Choices(_make_choices, router)


class Addend(NamedTuple):
    """A shared expert's results, or anything else that is added to each token's sum."""

    rows: Any  # [T, H]
    find_weight: Any  # (state, token) -> its factor
    state: Any


@triton.jit
def _same_weight(weight: float, token: int) -> float:
    return weight


@triton.jit
def _gated_weight(router: RouterArgs, token: int) -> tl.tensor:
    return tl.sum(choose_experts(router, token + tl.arange(0, 1))[0])


def weighted(rows: Tensor, weight: RouterArgs | float) -> Addend:
    return Addend(rows, _gated_weight if isinstance(weight, RouterArgs) else _same_weight, weight)


@triton.jit
def _discard(results: tl.tensor, token: int, first: int, H: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Nothing reads the results again, so those that are still in L2 need never reach DRAM: up to 4% off a layer."""
    PER_LINE: tl.constexpr = 8 * LINE_BYTES // results.dtype.element_ty.primitive_bitwidth
    slots = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
    columns = first + PER_LINE * tl.arange(0, BLOCK // PER_LINE)[None, :]
    discard_lines(results + (token * TOP_K + slots) * H + columns, (slots < TOP_K) & (columns < H))


@triton.jit
def combine_pairs(
    results: tl.tensor,
    choices: Choices,
    addend: Addend,
    out: tl.tensor,
    E: int,
    H: int,
    stride: int,  # of the rows of `out` and of the addend
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DISCARDS: tl.constexpr,
    ADDS: tl.constexpr,  # whether there is an addend
) -> None:
    """Adding in slot order, not by atomics, gives the same bits every time."""
    blocks = tl.cdiv(H, BLOCK)
    token = tl.program_id(0) // blocks
    first = tl.program_id(0) % blocks * BLOCK
    columns = first + tl.arange(0, BLOCK)
    chosen = choices.find(choices.state, token, TOP_K)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        weight, expert = chosen[slot]
        # Loaded whether or not a GEMM wrote it, so that the load need not wait for the id.
        result = tl.load(results + (token * TOP_K + slot) * H + columns, columns < H, eviction_policy="evict_first")
        total += tl.where((expert >= 0) & (expert < E), weight * cast(result, tl.float32), 0.0)
    if ADDS:
        added = cast(tl.load(addend.rows + token * stride + columns, columns < H), tl.float32)
        total += added * addend.find_weight(addend.state, token)
    tl.store(out + token * stride + columns, cast(total, out.dtype.element_ty), columns < H)
    if DISCARDS:
        _discard(results, token, first, H, TOP_K, BLOCK)


def combine(
    results: Tensor, choices: Choices, experts: int, addend: Addend | None, out: Tensor, columns: slice = slice(None)
) -> None:
    """`results` are for these columns of `out`. This spoils them."""
    tokens, hidden = len(out), results.shape[1]
    block = 64 if tokens <= 16 else 256 if tokens <= 256 else 512  # few tokens need more programs to share the work
    if card_of(out.device).interpreted:  # where programs take turns
        block = 512
    starts_at_a_line = results.data_ptr() % LINE_BYTES.value == 0
    in_whole_lines = starts_at_a_line and hidden * results.itemsize % LINE_BYTES.value == 0
    launch(
        combine_pairs,
        (tokens * triton.cdiv(hidden, block),),
        out.device,
        results=results,
        choices=choices,
        addend=addend._replace(rows=addend.rows[:, columns]) if addend else (),
        out=out[:, columns],
        E=experts,
        H=hidden,
        stride=out.shape[1],
        TOP_K=len(results) // tokens,
        BLOCK=block,
        DISCARDS=in_whole_lines and tokens > 16,  # fewer gained nothing by it
        ADDS=addend is not None,
        num_warps=1,
    )


# The sums of a GEMM whose K was split


@triton.jit
def sum_partials(
    partials: tl.tensor,
    epilogue: Epilogue,
    out: tl.tuple,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    MATRICES: tl.constexpr,
) -> None:
    """In the order of K, which gives the same bits every time."""
    follow_previous_kernel_with_next()
    pair = tl.program_id(0).to(tl.int64)
    columns = (tl.program_id(1) * _GROUP + tl.arange(0, _GROUP))[None, :]
    sums: tl.tuple = ()
    for matrix in tl.static_range(MATRICES):
        total = tl.zeros((1, _GROUP), tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(partials + ((pair * SPLITS + split) * MATRICES + matrix) * N + columns, columns < N, 0.0)
        sums = sums + (total,)
    results = activate(sums, epilogue)
    if len(out) == 2:
        codes, scales = quantize_units_to_fp8(results, epilogue.POWER_OF_TWO)
        tl.store(out[0] + pair * N + columns, codes.to(tl.float8e4nv, bitcast=True))
        tl.store(out[1] + pair * (N // _GROUP) + tl.program_id(1) + tl.arange(0, 1), scales)
    else:
        tl.store(out[0] + pair * N + columns, cast(results, out[0].dtype.element_ty), columns < N)


def sum_splits(partials: Tensor, epilogue: Epilogue, out: Sequence[Tensor]) -> None:
    """`out` has the results, [pairs, N], and after them their scales if they are to be quantized to FP8."""
    pairs, splits, matrices, outputs = partials.shape
    launch(
        sum_partials,
        (pairs, triton.cdiv(outputs, FP8_GROUP)),
        partials.device,
        partials=partials,
        epilogue=epilogue,
        out=tuple(out),
        N=outputs,
        SPLITS=splits,
        MATRICES=matrices,
        num_warps=1,
    )
