"""A float32 matrix product that stays one, whatever the caller's program has asked of torch."""

import torch
from torch import Tensor


def product(tokens: Tensor, matrix: Tensor) -> Tensor:
    """tokens @ matrix.T, of float32 operands."""
    dtype = torch.float64 if _float32_is_cut_short(tokens.device) else torch.float32
    out = tokens.new_empty(len(tokens), len(matrix), dtype=dtype)
    return torch.mm(tokens.to(dtype), matrix.to(dtype).T, out=out).float()  # autocast leaves calls with `out` alone


def _float32_is_cut_short(device: torch.device) -> bool:
    """By TF32, or by `set_float32_matmul_precision`. The setting is global, so it is sidestepped and never changed."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision not in ("ieee", "none")
