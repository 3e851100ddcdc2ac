"""QuantizedTensor and `quantize`: the public face of every format."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LabkitError
from . import fp8, integer, mx, nvfp4, plain
from .checks import (
    FLOATS,
    as_python,
    choose,
    is_integer,
    read_floats,
    require_all,
    require_shape,
    require_tensor,
    split_shape,
)
from .encoding import Encoding, by_runs


class Format(NamedTuple):
    quantize: Callable[..., Encoding]  # (values [E, N, K], **options)
    from_parts: Callable[..., Encoding]  # (**parts)


FORMATS = {
    **{
        name: Format(partial(plain.quantize, dtype), partial(plain.from_parts, dtype))
        for name, dtype in plain.DTYPES.items()
    },
    "fp8-block": Format(fp8.quantize_blocks, fp8.from_block_parts),
    "fp8-channel": Format(fp8.quantize_channels, fp8.from_channel_parts),
    "fp8-tensor": Format(fp8.quantize_tensors, fp8.from_tensor_parts),
    "nvfp4": Format(nvfp4.quantize, nvfp4.from_parts),
    "mxfp4": Format(mx.quantize_to_fp4, mx.from_fp4_parts),
    "mxfp8": Format(mx.quantize_to_fp8, mx.from_fp8_parts),
    "int4": Format(partial(integer.quantize, 4), partial(integer.from_parts, 4)),
    "int8": Format(partial(integer.quantize, 8), partial(integer.from_parts, 8)),
}
SCALE_BLOCKS = {"nvfp4": nvfp4.BLOCK, "mxfp4": mx.BLOCK, "mxfp8": mx.BLOCK}  # the values under one scale


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """An immutable matrix [N, K], or stack of matrices [E, N, K], in one number format.

    Make one with `labkit.quantize` or `from_parts`. On a GPU it is held in the kernels' packed order.
    """

    format: str
    _encoding: Encoding
    _stacked: bool

    @classmethod
    def from_parts(cls, format: str, **parts: Any) -> "QuantizedTensor":
        """The inverse of `parts`. The tensors are copied."""
        return adopt(format, **_copies(parts))

    def parts(self) -> dict[str, Any]:
        """Copies of the codes, scales and whatever else the format has, laid out as in a checkpoint."""
        return _copies(view_parts(self))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._encoding.shape if self._stacked else self._encoding.shape[1:])

    @property
    def device(self) -> torch.device:
        return self._encoding.device

    @property
    def nbytes(self) -> int:
        """The bytes held on its device."""
        return sum(tensor.nbytes for tensor in self._encoding.tensors().values())

    def dequantize(self) -> Tensor:
        """The values, as float32."""
        values = by_runs(self._encoding, lambda run: plain.Plain(self._encoding.select(run).dequantize())).codes
        return values if self._stacked else values[0]

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        target = read_device(device)
        if target == self.device:
            return self
        source = self._encoding

        def move(run: slice) -> Encoding:
            piece = source.select(run) if target.type == "cuda" else source.select(run).unpacked()
            return _settled(piece.map(lambda tensor: tensor.to(target)))

        return QuantizedTensor(self.format, by_runs(source, move), self._stacked)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, experts: int | slice) -> "QuantizedTensor":
        """One expert's matrix, or the stack of a slice of experts."""
        if not self._stacked:
            raise LabkitError(f"only a stack [E, N, K] can be indexed by expert, and this is {list(self.shape)}")
        if isinstance(experts, slice) and (experts.step is None or experts.step > 0):
            return QuantizedTensor(self.format, self._encoding.select(experts).map(Tensor.contiguous), True)
        expert = as_python(experts.cpu() if isinstance(experts, Tensor) else experts)
        if not is_integer(expert) or getattr(experts, "ndim", 0) != 0:
            raise LabkitError(f"the index is {experts!r}: expected one expert's number, or a rising slice of them")
        if not -len(self) <= expert < len(self):
            raise _NoSuchExpert(f"there is no expert {expert} in a stack of {len(self)}")
        expert %= len(self)
        return QuantizedTensor(self.format, self._encoding.select(slice(expert, expert + 1)), False)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, {list(self.shape)}, {self.nbytes:,} bytes on {self.device})"


class _NoSuchExpert(LabkitError, IndexError):
    """Also an IndexError, which is what ends a loop over a stack."""


def quantize(tensor: Tensor | QuantizedTensor, format: str, **format_options: Any) -> QuantizedTensor:
    """Round a matrix [N, K], or each matrix of a stack [E, N, K], to a format.

    Formats and their options: bf16, fp16, fp32; fp8-block (block=(128, 128)), fp8-channel, fp8-tensor; nvfp4, mxfp4,
    mxfp8; int4, int8 (group_size=128 or -1 for whole rows, symmetric=True, g_idx=None as [K] or [E, K]).
    """
    format = choose("format", format, FORMATS)
    encode = FORMATS[format].quantize
    _check_keywords(format, "option", encode, format_options)
    source = as_quantized("the tensor", read_floats("the tensor", tensor) if isinstance(tensor, Tensor) else tensor)
    stack = source._encoding
    experts, _, columns = stack.shape
    g_idx = format_options.pop("g_idx", None)
    if g_idx is not None:
        g_idx = require_tensor("g_idx", g_idx, [torch.int32, torch.int64])
        require_shape("g_idx", g_idx, (columns,), (experts, columns))

    def convert(run: slice) -> Encoding:
        piece = stack.select(run)
        values = piece.codes if isinstance(piece, plain.Plain) else piece.dequantize()
        _check_values(format, values if source._stacked else values[0], run.start)
        act_order = {} if g_idx is None else {"g_idx": g_idx.expand(experts, -1)[run]}
        return _settled(encode(values, **format_options, **act_order))

    return QuantizedTensor(format, by_runs(stack, convert), source._stacked)


def as_quantized(name: str, weight: object) -> QuantizedTensor:
    """Either kind of weight as a QuantizedTensor. A plain tensor is not copied, so later edits show through."""
    if isinstance(weight, QuantizedTensor):
        return weight
    tensor = require_tensor(name, weight, FLOATS)
    lead, rows, _ = split_shape(name, tensor)
    if rows == 0:
        raise LabkitError(f"{name} has shape {list(tensor.shape)}: expected at least one row")
    return QuantizedTensor(plain.NAMES[tensor.dtype], plain.Plain(tensor if lead else tensor[None]), bool(lead))


def merge_global_scales(first: QuantizedTensor, second: QuantizedTensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Two NVFP4 stacks, with each expert's matrices under the larger of their global scales."""
    merged = nvfp4.under_one_global_scale(*(nvfp4.Nvfp4(**each._encoding.parts()) for each in (first, second)))
    return adopt("nvfp4", **merged[0].parts()), adopt("nvfp4", **merged[1].parts())


def share_order(gate: QuantizedTensor, up: QuantizedTensor) -> QuantizedTensor:
    """`up`, holding gate's order of columns if its own is equal, which a call could not wait to find out.

    Act-order follows the statistics of a matrix's input, so GPTQ gives the two one order.
    """
    first, second = gate._encoding, up._encoding
    if not (isinstance(first, integer.PackedIntegerCodes) and isinstance(second, integer.PackedIntegerCodes)):
        return up
    if first.order is None or second.order is None or first.order is second.order:
        return up
    return replace(up, _encoding=replace(second, order=first.order)) if first.order.equal(second.order) else up


def adopt(format: str, **parts: Any) -> QuantizedTensor:
    """`from_parts` without the copy, for a caller who gives the tensors up."""
    format = choose("format", format, FORMATS)
    read = FORMATS[format].from_parts
    _check_keywords(format, "part", read, parts)
    stack = read(**parts)
    devices = {str(tensor.device) for tensor in stack.tensors().values()}
    if len(devices) > 1:
        raise LabkitError(f"the parts are on {' and '.join(sorted(devices))}: expected one device")
    return QuantizedTensor(format, packed(stack) if _is_held_packed(stack) else stack, parts["codes"].ndim == 3)


def view_parts(weight: QuantizedTensor) -> dict[str, Any]:
    """`parts` without the copy, for a caller who only reads."""
    parts = weight._encoding.parts()
    if weight._stacked:
        return parts
    return {name: part[0] if isinstance(part, Tensor) else part for name, part in parts.items()}


def packed(stack: Encoding) -> Encoding:
    """The stack in the kernels' order; itself if it already is."""
    if type(stack).packed is Encoding.packed:
        return stack
    return by_runs(stack, lambda run: stack.select(run).packed())


def read_device(device: torch.device | str | int) -> torch.device:
    """The device with its index filled in, once torch has shown that it can use it."""
    try:
        typed = device.strip().lower() if isinstance(device, str) else device
        return torch.empty(0, device=torch.device(typed)).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise LabkitError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None


def pick_device(device: torch.device | str | int | None = "auto") -> torch.device:
    """The device of that name. "auto" is the GPU if there is one, and else the CPU."""
    if device is None or str(device).strip().lower() == "auto":
        return read_device("cuda" if torch.cuda.is_available() else "cpu")
    return read_device(device)


def _settled(stack: Encoding) -> Encoding:
    return stack.packed() if _is_held_packed(stack) else stack


def _is_held_packed(stack: Encoding) -> bool:
    if stack.device.type != "cuda":
        return False
    is_nvidias_fp4 = isinstance(stack, nvfp4.Nvfp4) and torch.version.cuda is not None
    return not (is_nvidias_fp4 and torch.cuda.get_device_capability(stack.device)[0] in nvfp4.BLACKWELL)


def _copies(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: part.clone(memory_format=torch.contiguous_format) if isinstance(part, Tensor) else part
        for name, part in parts.items()
    }


def _check_values(format: str, values: Tensor, first_expert: int) -> None:
    """Only the plain formats can hold NaN and Inf, and they must not make new ones."""
    if format not in plain.DTYPES:
        require_all("the tensor", values, values.isfinite(), "a finite number", start=first_expert)
    elif torch.finfo(plain.DTYPES[format]).max < torch.finfo(values.dtype).max:
        fits = values.to(plain.DTYPES[format]).isfinite() | ~values.isfinite()
        require_all("the tensor", values, fits, f"a value that fits {format}", start=first_expert)


def _check_keywords(format: str, kind: str, function: Callable[..., Encoding], given: Mapping[str, Any]) -> None:
    keywords = [each for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY]
    known = [each.name for each in keywords]
    for name in given.keys() - known:
        raise LabkitError(f"{format} has no {kind} {name!r}: it takes {', '.join(known) or 'none'}")
    for each in keywords:
        if each.default is each.empty and each.name not in given:
            raise LabkitError(f"{format} needs the {kind} {each.name!r}")
