"""The router's logits for a few tokens or for one expert, where a GEMM would leave all to one or two programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import card_of, launch
from .ptx import cast, follow_previous_kernel, prefetch_into_l2

_LONGEST_RUN = 8192  # that a program holds in registers


@triton.jit(do_not_specialize=["T"])
def router_gemv(
    x: tl.tensor,
    router: tl.tensor,
    logits: tl.tensor,
    T: int,
    E: tl.constexpr,
    H: tl.constexpr,
    BT: tl.constexpr,
    BE: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    experts = tl.program_id(1) * BE + tl.arange(0, BE)
    columns = tl.arange(0, BH)
    rows = router + tl.minimum(experts, E - 1)[None, :, None] * H
    prefetch_into_l2(rows + tl.minimum(64 * tl.arange(0, triton.next_power_of_2((H + 63) // 64)), H - 1))
    follow_previous_kernel()
    total = tl.zeros((BT, BE), tl.float32)
    for first in tl.static_range(0, H, BH):
        wanted = (columns < H - first)[None, None, :]
        weights = tl.load(rows + first + columns, wanted, 0.0)
        values = tl.load(x + tl.minimum(tokens, T - 1)[:, None, None] * H + first + columns, wanted, 0.0)
        total += tl.sum(cast(values, tl.float32) * cast(weights, tl.float32), 2)
    tl.store(logits + tokens[:, None] * E + experts, total, (tokens < T)[:, None] & (experts < E))


def logits_by_gemv(x: Tensor, router: Tensor) -> Tensor:
    """Of contiguous operands, in float32. For one token that takes 1 to 2 µs, where the GEMM takes 4 to 11."""
    (tokens, hidden), experts = x.shape, len(router)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    # With more programs, the next GEMM's would crowd onto the few SMs that are left: up to 6 µs more.
    on_gpu = min(tokens, 2), min(triton.next_power_of_2(experts), 4)
    block_t, block_e = (8, 16) if card_of(x.device).interpreted else on_gpu
    launch(
        router_gemv,
        (triton.cdiv(tokens, block_t), triton.cdiv(experts, block_e)),
        x.device,
        x=x,
        router=router,
        logits=logits,
        T=tokens,
        E=experts,
        H=hidden,
        BT=block_t,
        BE=block_e,
        BH=min(triton.next_power_of_2(hidden), _LONGEST_RUN),
        num_warps=8,
    )
    return logits
