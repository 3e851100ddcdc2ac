"""Refusals that every format words the same way."""

from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor

from ..errors import LabkitError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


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
    return value.detach()


def require_shape(name: str, tensor: Tensor, *shapes: Sequence[int]) -> None:
    if tuple(tensor.shape) not in map(tuple, shapes):
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise LabkitError(f"{name} has shape {list(tensor.shape)}: expected {expected}")


def require_multiple(format: str, columns: int, unit: int) -> None:
    if columns % unit:
        raise LabkitError(f"{format} needs rows whose length is a multiple of {unit}, not {columns}")


def require_all(name: str, values: Tensor, good: Tensor, expected: str) -> None:
    """Name the first position where `good` is false."""
    if not good.all():
        position = (~good).nonzero()[0].tolist()
        where = f" at {position}" if position else ""
        raise LabkitError(f"{name} holds {values[tuple(position)].item()}{where}: expected {expected}")


def require_finite(name: str, values: Tensor) -> None:
    require_all(name, values, values.isfinite(), "a finite number")


def require_scales(name: str, scales: Tensor) -> None:
    values = scales.float()
    require_all(name, values, values.isfinite() & ~values.signbit(), "a finite scale that is not negative")


def as_stack(tensor: Tensor, lead: Sequence[int]) -> Tensor:
    """Give a part of a lone matrix (whose `lead` is empty) the expert axis that encodings have."""
    return (tensor if lead else tensor[None]).contiguous()


def split_shape(name: str, codes: Tensor) -> tuple[tuple[int, ...], int, int]:
    """The leading axis if there is one, the rows and the last axis."""
    if codes.ndim not in (2, 3) or codes.shape[-1] == 0:
        raise LabkitError(f"{name} has shape {list(codes.shape)}: expected a matrix [N, K] or a stack [E, N, K]")
    return tuple(codes.shape[:-2]), codes.shape[-2], codes.shape[-1]
