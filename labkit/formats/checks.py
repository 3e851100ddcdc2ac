"""Refusals that every format words the same way."""

from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import LabkitError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def as_python(value: object) -> Any:
    """The number inside a numpy scalar or a CPU tensor of one element. Anything else is returned as it is."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return value.item()
    if isinstance(value, Tensor) and value.numel() == 1 and value.device.type == "cpu":
        return value.item()
    return value


def read_pair(name: str, value: object, expected: str) -> tuple[Any, Any]:
    """The items of a tuple, list, array or tensor of two."""
    items = tuple(value) if isinstance(value, Tensor | np.ndarray) and value.shape == (2,) else value
    if not isinstance(items, tuple | list) or len(items) != 2:
        shown = f"a tensor of {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise LabkitError(f"{name} is {shown}: expected {expected}")
    return as_python(items[0]), as_python(items[1])


def read_flag(name: str, value: object) -> bool:
    flag = as_python(value)
    if not isinstance(flag, int) or flag not in (0, 1):
        raise LabkitError(f"{name} is {value!r}: expected True or False")
    return bool(flag)


def choose(name: str, value: object, choices: Collection[str]) -> str:
    """One of `choices`, in whatever letter case it was typed."""
    typed = value.strip().lower() if isinstance(value, str) else None
    if typed is None or typed not in choices:
        raise LabkitError(f"unknown {name} {value!r}: expected one of {', '.join(choices)}")
    return typed


def require_tensor(name: str, value: object, dtypes: Collection[torch.dtype]) -> Tensor:
    if not isinstance(value, Tensor):
        raise LabkitError(f"{name} is a {type(value).__name__}: expected a tensor")
    if value.dtype not in dtypes:
        expected = " or ".join(map(dtype_name, dtypes))
        raise LabkitError(f"{name} has dtype {dtype_name(value.dtype)}: expected {expected}")
    if value.layout != torch.strided or value.is_nested:
        raise LabkitError(f"{name} is a sparse or nested tensor: expected a dense one")
    return value.detach()


def read_floats(name: str, value: object) -> Tensor:
    """A tensor of any float dtype. No arithmetic here is wider than float32, so float64 is narrowed to it."""
    tensor = require_tensor(name, value, (*FLOATS, torch.float64))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def read_matrix_scales(name: str, scales: object, codes: Tensor) -> Tensor:
    """Scales as float32. A single number stands for that of every matrix in `codes`."""
    number = as_python(scales)
    if is_number(number) and getattr(scales, "ndim", 0) == 0:
        return codes.new_full(codes.shape[:-2], number, dtype=torch.float32)
    values = read_floats(name, scales).float()
    return values.expand(codes.shape[:-2]) if values.ndim == 0 else values


def require_shape(name: str, tensor: Tensor, *shapes: Sequence[int]) -> None:
    if tuple(tensor.shape) not in map(tuple, shapes):
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise LabkitError(f"{name} has shape {list(tensor.shape)}: expected {expected}")


def require_multiple(format: str, columns: int, unit: int) -> None:
    if columns % unit:
        raise LabkitError(f"{format} needs rows whose length is a multiple of {unit}, not {columns}")


def require_all(name: str, values: Tensor, good: Tensor, expected: str, *, start: int = 0) -> None:
    """Name the first position where `good` is false. `values` may be a piece, from `start` on along the first axis."""
    if not good.all():
        position = (~good).nonzero()[0].tolist()
        where = f" at {[start + position[0], *position[1:]]}" if position else ""
        raise LabkitError(f"{name} holds {values[tuple(position)].item()}{where}: expected {expected}")


def require_finite(name: str, values: Tensor) -> None:
    require_all(name, values, values.isfinite(), "a finite number")


def require_scales(name: str, scales: Tensor, decode: Callable[[Tensor], Tensor] = Tensor.float) -> None:
    """A stack is checked one matrix at a time: as float32, all its scales would be half the size of FP4 codes."""
    for start, piece in enumerate(scales.split(1) if scales.ndim == 3 else [scales]):
        values = decode(piece)
        good = values.isfinite() & ~values.signbit()
        require_all(name, values, good, "a finite scale that is not negative", start=start)


def as_stack(tensor: Tensor, lead: Sequence[int]) -> Tensor:
    """Give a part of a lone matrix (whose `lead` is empty) the expert axis that encodings have."""
    return (tensor if lead else tensor[None]).contiguous()


def split_shape(name: str, codes: Tensor) -> tuple[tuple[int, ...], int, int]:
    """The leading axis if there is one, the rows and the last axis."""
    if codes.ndim not in (2, 3) or codes.shape[-1] == 0:
        raise LabkitError(f"{name} has shape {list(codes.shape)}: expected a matrix [N, K] or a stack [E, N, K]")
    return tuple(codes.shape[:-2]), codes.shape[-2], codes.shape[-1]
