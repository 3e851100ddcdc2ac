"""Whether NVFP4 by NVFP4 goes to Blackwell's FP4 tensor cores, or is emulated in 16 bits as on other cards.

That path of the generic GEMM is compiled only: no such card has run it. So on each card it must first agree with the
emulation on a small product.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments import Projection
from ..formats import nvfp4
from ..formats.act_quant import ActQuant
from ..spec import MoESpec
from .activations import epilogue_for
from .config import FP4_WIDTHS, Problem, select_config
from .grouped_gemm import run_generic
from .launch import card_of
from .operands import Gemm
from .permute import sort_by_expert

_MOST_ERROR = 1e-3  # of a row. The products are exact on both paths, and a misplaced scale costs tens of percent
_ROWS, _COLUMNS = 192, 1024  # more than one tile, and more steps than stages

_trusted: dict[torch.device, bool] = {}


def takes_fp4(projections: Sequence[Projection], tokens: nvfp4.Nvfp4 | None = None) -> bool:
    """The projections quantize their input, unless the caller has made the `tokens`."""
    both_are_nvfp4 = all(
        isinstance(each.stack, nvfp4.Nvfp4) and (tokens is not None or each.act_quant.format == "nvfp4")
        for each in projections
    )
    return both_are_nvfp4 and has_trusted_cores(projections[0].stack.device)


def has_trusted_cores(device: torch.device) -> bool:
    if card_of(device).capability // 10 not in nvfp4.BLACKWELL:
        return False
    if device not in _trusted:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # the comparison waits for the device
        if fault := _fault_on(device):
            warnings.warn(f"This card's FP4 tensor cores are not used, since {fault}. W4A4 is emulated.", stacklevel=1)
        _trusted[device] = not fault
    return _trusted[device]


def _fault_on(device: torch.device) -> str:
    """Each expert has pairs for one width of tile."""
    ids = torch.tensor([expert for expert, width in enumerate(FP4_WIDTHS) for _ in range(width - 3)], device=device)
    seeded = torch.Generator().manual_seed(0)

    def uneven(*shape: int) -> Tensor:
        values, sizes = (torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu") for _ in range(2))
        return (values * sizes.exp()).to(device)  # so that neighbouring blocks differ in their scales

    weights = nvfp4.quantize(uneven(len(FP4_WIDTHS), 2 * _ROWS, _COLUMNS) / _COLUMNS)
    gate_and_up = [Projection(weights, first, _ROWS, ActQuant("nvfp4")) for first in (0, _ROWS)]
    x = uneven(len(ids), _COLUMNS)
    want = _product(gate_and_up, x, ids, in_fp4=False)
    try:
        got = _product(gate_and_up, x, ids, in_fp4=True)
    except Exception as error:  # Triton's compiler has no common class for its failures
        return f"their kernel failed with {type(error).__name__}"
    worst = ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()
    return "" if worst <= _MOST_ERROR else f"a test product differed from the emulated one by {worst:.2%}"


def _product(projections: Sequence[Projection], x: Tensor, ids: Tensor, in_fp4: bool) -> Tensor:
    gemm, experts = Gemm(projections, x.dtype, x.dtype, x.dtype, in_fp4), projections[0].experts
    config = select_config(Problem((gemm.shape,), experts, experts, top_k=1), len(x), card_of(x.device), "generic")
    if in_fp4:
        config = config.replace(widths=FP4_WIDTHS)
    plan, out = sort_by_expert(ids, experts, config.block_m), x.new_zeros(len(x), _ROWS)
    run_generic(gemm, gemm.quantize(x, 1), plan, config, config.tiles[0], epilogue_for(MoESpec(), x.dtype), out)
    return out
