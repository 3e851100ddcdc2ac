"""bf16, fp16 and fp32: the values themselves, row-major."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import require_tensor, split_shape
from .encoding import Encoding, Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Plain(Encoding):
    codes: Tensor  # [E, N, K], with any strides

    @property
    def shape(self) -> Shape:
        experts, rows, columns = self.codes.shape
        return experts, rows, columns

    def dequantize(self) -> Tensor:
        return self.codes.to(torch.float32, copy=True)


def from_parts(dtype: torch.dtype, /, *, codes: Tensor) -> Plain:
    codes = require_tensor("codes", codes, [dtype])
    lead, _, _ = split_shape("codes", codes)
    return Plain(codes if lead else codes[None])


def quantize(dtype: torch.dtype, values: Tensor, /) -> Plain:
    return Plain(values.to(dtype, copy=True, memory_format=torch.contiguous_format))
