"""How far a right kernel may be from the reference, on the same weights, routing and activation rounding."""

from dataclasses import dataclass

import torch

from ..errors import LabkitError
from ..formats.checks import choose

FEWEST_ROWS_FOR_A_MEDIAN = 16

# Relative L2 of the whole output, and of the worst row.
_BY_DTYPE = {torch.float32: (1e-5, 1e-4), torch.float16: (1e-3, 3e-3), torch.bfloat16: (6e-3, 2e-2)}
_BY_ROUNDING = {"fp8": (2e-2, 0.15), "fp8-ue8m0": (2e-2, 0.15), "nvfp4": (4e-2, 0.3)}
_WHOLE_FOR_INTEGERS_IN_BFLOAT16 = 8e-3  # code times scale does not fit bfloat16's 8 bits
_MEDIAN_WHEN_ROUNDED = 6e-3  # a rounding that flips one code moves one row a lot, and leaves the median alone
_TORCH_ALLOWANCE = 2.5  # that back end may round to 16 bits between steps


@dataclass(frozen=True)
class Limits:
    whole: float
    median_row: float | None
    worst_row: float
    step: float  # the dtype's smallest, which is allowed in every value on top of the relative limits


def limits_for(
    dtype: torch.dtype, *, activations: str = "none", integer_weights: bool = False, backend: str = "triton"
) -> Limits:
    if dtype not in _BY_DTYPE:
        raise LabkitError(f"there are no limits for {dtype}: give dtype=torch.bfloat16, torch.float16 or torch.float32")
    activations = choose("activations", activations, ("none", *_BY_ROUNDING))
    backend = choose("backend", backend, ("triton", "torch"))
    step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    if activations != "none":
        whole, worst_row = _BY_ROUNDING[activations]
        return Limits(whole, _MEDIAN_WHEN_ROUNDED, worst_row, step)
    whole, worst_row = _BY_DTYPE[dtype]
    if integer_weights and dtype == torch.bfloat16:
        whole = _WHOLE_FOR_INTEGERS_IN_BFLOAT16
    allowance = _TORCH_ALLOWANCE if backend == "torch" and dtype != torch.float32 else 1.0
    return Limits(whole * allowance, None, worst_row * allowance, step)
