"""The small floats that several formats are built from, and the arithmetic that all quantizers agree on."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0

# E2M1 (FP4): the codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign.
# Two codes share a byte along K, the even column in the low nibble.
E2M1_MAX = 6.0
E2M1_SIGN = 8

# E8M0: the byte b stands for 2^(b - 127).
E8M0_BIAS = 127
E8M0_NAN = 255

AMAX_FLOOR = 1e-10  # keeps the scale of an all-zero block above zero

_FLOAT32_MANTISSA_BITS = 23


def divide(values: Tensor, constant: float) -> Tensor:
    """A true division. On a GPU, torch divides by a Python number through its reciprocal, which moves some codes."""
    return values / values.new_full((), constant)


def encode_e4m3(values: Tensor) -> Tensor:
    """Round to nearest even and saturate. An infinity becomes NaN, so that it cannot pass for 448."""
    saturated = values.clamp(-E4M3_MAX, E4M3_MAX)
    return saturated.where(values.isfinite(), torch.nan).to(E4M3)


def encode_e2m1(values: Tensor) -> Tensor:
    """Round [..., K] to nearest even and saturate, giving bytes [..., K/2]."""
    size = values.abs().nan_to_num(nan=0.0).clamp(max=E2M1_MAX)
    # The grid's step is 0.5 below 2, then 1 below 4, then 2. Even counts of a step are the even codes.
    codes = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), codes)
    codes = (codes + E2M1_SIGN * (values < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode_e2m1(codes: Tensor) -> Tensor:
    """Bytes [..., K/2] to float32 [..., K]."""
    # The table is computed on the device: copying one from the host would wait for a GPU, and break a CUDA graph.
    code = torch.arange(E2M1_SIGN, dtype=torch.float32, device=codes.device)
    magnitudes = torch.maximum(torch.maximum(code * 0.5, code - 2), 2 * code - 8)  # steps of 0.5, then 1, then 2
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # row b: the values of b's low and high nibble
    return torch.nn.functional.embedding(codes.int(), pairs).flatten(-2)


def decode_e8m0(codes: Tensor) -> Tensor:
    """Bytes to float32."""
    values = (codes.int() << _FLOAT32_MANTISSA_BITS).view(torch.float32)
    values = values.where(codes != 0, 2.0**-E8M0_BIAS)  # the only one that float32 holds as a subnormal
    return values.where(codes != E8M0_NAN, torch.nan)


def encode_e8m0(values: Tensor) -> Tensor:
    """The byte of the smallest power of two that is not below each positive float32."""
    any_mantissa_carries = (1 << _FLOAT32_MANTISSA_BITS) - 1
    exponents = (values.view(torch.int32).long() + any_mantissa_carries) >> _FLOAT32_MANTISSA_BITS
    return exponents.where(values.isfinite(), E8M0_NAN).to(torch.uint8)
