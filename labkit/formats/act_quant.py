"""Activation quantization: the format of a GEMM's input, which unlike a weight is quantized at every call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import fp8, mx, nvfp4
from .elements import AMAX_FLOOR, divide
from .encoding import Encoding

PER_TOKEN = -1
INT8_MAX = 127.0


@dataclass(frozen=True, eq=False)
class ActQuant:
    format: str = "none"  # none, fp8, nvfp4, mxfp4, mxfp8 or int8
    group_size: int = PER_TOKEN  # how many of a token's values share a dynamic FP8 scale
    static_scale: float | Tensor | None = None  # one scale for all tokens; without it each token takes its own
    power_of_two: bool = False  # round dynamic FP8 scales up, as checkpoints with `scale_fmt: ue8m0` ask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActQuant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        """A scale that is a tensor counts by identity, because reading its value would wait for a GPU."""
        scale = ("tensor", id(self.static_scale)) if isinstance(self.static_scale, Tensor) else self.static_scale
        return self.format, self.group_size, scale, self.power_of_two

    def scale_on(self, device: torch.device) -> Tensor:
        """The static scale as float32 [1], made without a copy from the host so that a CUDA graph can hold it."""
        assert self.static_scale is not None
        if isinstance(self.static_scale, Tensor):
            return self.static_scale.to(device, torch.float32).reshape(1)
        return torch.full((1,), self.static_scale, dtype=torch.float32, device=device)

    def fp8_layout(self, rows: int, columns: int) -> tuple[fp8.Block, str]:
        """The block and the format's name that tokens rounded to FP8 have."""
        if self.static_scale is not None:
            return fp8.whole(rows, columns), "fp8-tensor"
        if self.group_size == PER_TOKEN:
            return (1, columns), "fp8-channel"
        return (1, self.group_size), "fp8-block"

    def encode(self, tokens: Tensor) -> Encoding:
        """Tokens [T, K] in FP8 or NVFP4, as a stack of one matrix."""
        values = tokens[None]
        # The result keeps the scale, so it takes a copy that the caller cannot edit.
        static = None if self.static_scale is None else self.scale_on(values.device).clone()
        if self.format == "nvfp4":
            if static is not None:
                return nvfp4.encode(values, static)
            return nvfp4.encode(values, nvfp4.global_scale_for(values.abs().amax(2, keepdim=True)))
        block, name = self.fp8_layout(*tokens.shape)
        if static is not None:
            return fp8.encode(values, static.view(1, 1, 1), block, name)
        return fp8.encode(values, fp8.block_scales(values, block, power_of_two=self.power_of_two), block, name)

    def apply(self, tokens: Tensor) -> Tensor:
        """The values that the GEMM sees, as float32."""
        match self.format:
            case "none":
                return tokens.float()
            case "mxfp4":
                return mx.quantize_to_fp4(tokens[None]).dequantize()[0]
            case "mxfp8":
                return mx.quantize_to_fp8(tokens[None]).dequantize()[0]
            case "int8":
                dynamic = self.static_scale is None
                scale = int8_scale_for(tokens.abs().amax(1, keepdim=True)) if dynamic else self.scale_on(tokens.device)
                levels = tokens.float() / scale
                return levels.round().clamp(-INT8_MAX - 1, INT8_MAX).where(levels.isfinite(), torch.nan) * scale
        return self.encode(tokens).dequantize()[0]


def int8_scale_for(amax: Tensor) -> Tensor:
    return divide(amax.float().clamp(min=AMAX_FLOOR), INT8_MAX)
