"""One role's matrices, such as every expert's gate, read into one QuantizedTensor."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError, printable
from ..formats import QuantizedTensor
from ..formats.tensor import adopt
from .integer_schemes import decode_ragged, fills_its_words, without_idle_parts
from .matrices import Piece
from .quantization import kind_of
from .schemes import Detected


def stack_bytes(matrices: Sequence[Detected]) -> int:
    if can_stack(matrices):
        return sum(each.nbytes for each in matrices)
    return sum(each.matrix.rows * each.matrix.columns * torch.float32.itemsize for each in matrices)


def read_stack(matrices: Sequence[Detected]) -> QuantizedTensor:
    """[E, N, K] on the CPU."""
    if can_stack(matrices):
        return _read_as_stored(matrices)
    first = matrices[0].matrix
    forms = " and ".join(dict.fromkeys(map(str, matrices)))
    message = f"{printable(first.module)} and its like in the other experts ({forms}) cannot share one packed stack"
    warnings.warn(f"{message}, so they are held as float32: the values are exact, but not the timings", stacklevel=2)
    values = torch.empty(len(matrices), first.rows, first.columns, dtype=torch.float32, device="cpu")
    for place, each in enumerate(matrices):
        values[place] = read_values(each)
    return adopt("fp32", codes=values)


def read_values(detected: Detected) -> Tensor:
    """One matrix as a plain tensor: as stored, or float32 if it is stored quantized."""
    if kind_of(detected.form.format) == "plain":
        return detected.matrix["weight"].read()
    if fills_its_words(detected.form, detected.matrix.columns):
        return _read_as_stored([detected]).dequantize()[0]
    parts = {name: part.read() if isinstance(part, Piece) else part for name, part in detected.parts().items()}
    return decode_ragged(detected.form, parts)


def read_biases(matrices: Sequence[Detected], *, required: bool) -> Tensor | None:
    """[E, N]"""
    pieces = [each.matrix.any_of("bias") for each in matrices]
    if not required and not any(pieces):
        return None
    for each in matrices:
        if "bias" not in each.matrix.pieces:
            raise LabkitError(f"{each.matrix.checkpoint.source.location} has no bias for {each.matrix.module}")
    biases = torch.stack([piece.read() for piece in pieces if piece])
    return biases if required or biases.any() else None  # old GPTQ writers give every matrix a bias of zeros


def can_stack(matrices: Sequence[Detected]) -> bool:
    return all(each.form == matrices[0].form and fills_its_words(each.form, each.matrix.columns) for each in matrices)


def _read_as_stored(matrices: Sequence[Detected]) -> QuantizedTensor:
    stacks: dict[str, Tensor] = {}
    for place, each in enumerate(matrices):
        for name, part in each.parts().items():
            if name not in stacks:
                stacks[name] = torch.empty(len(matrices), *part.shape, dtype=part.dtype, device="cpu")
            if part.dtype != stacks[name].dtype and part.dtype.is_floating_point:
                stacks[name] = stacks[name].float()  # so that no expert's scales are rounded to another's dtype
            if isinstance(part, Piece):
                part.read_into(stacks[name][place])
            else:
                stacks[name][place] = part
    form = matrices[0].form
    is_integer = kind_of(form.format) == "int"
    parts: dict[str, Any] = without_idle_parts(form, stacks) if is_integer else stacks
    if is_integer or form.format == "fp8-block":
        parts["block"] = form.block
    return adopt(form.format, **parts)
