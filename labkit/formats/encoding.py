"""What every format has in common: a record of tensors that stands for a stack of matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

Shape = tuple[int, int, int]  # E, N, K

# Conversions make float32 temporaries, so a large stack is worked through this many weights at a time.
_WEIGHTS_AT_ONCE = {"cpu": 2**21}
_WEIGHTS_AT_ONCE_ELSEWHERE = 2**26


@dataclass(frozen=True, eq=False)
class Encoding(ABC):
    """E matrices of [N, K]. Every tensor field has the expert as its first axis, so a lone matrix is a stack of one."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """A new float32 tensor of [E, N, K]."""

    def parts(self) -> dict[str, Any]:
        """What `QuantizedTensor.parts` hands out, with the expert axis still on."""
        return self.tensors()

    def packed(self) -> "Encoding":
        """The same values in the order that the kernels read."""
        return self

    def unpacked(self) -> "Encoding":
        """The same values in the order that checkpoints store."""
        return self

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def select(self, experts: slice) -> Self:
        return self.map(lambda tensor: tensor[experts])

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors().values())).device


@dataclass(frozen=True, eq=False)
class Packed(Encoding):
    """An encoding in the kernels' order. All else is answered by unpacking it."""

    words: Tensor  # int32 codes, in the order of packing.py
    rows: int  # N and K before padding
    columns: int

    @property
    def shape(self) -> Shape:
        return len(self.words), self.rows, self.columns

    @abstractmethod
    def unpacked(self) -> Encoding: ...

    def dequantize(self) -> Tensor:
        return self.unpacked().dequantize()

    def parts(self) -> dict[str, Any]:
        return by_runs(self, lambda run: self.select(run).unpacked()).parts()


def runs_of_experts(stack: Encoding) -> Iterator[slice]:
    """Cut the expert axis into runs whose temporaries stay small. An empty stack has one empty run."""
    experts, rows, columns = stack.shape
    budget = _WEIGHTS_AT_ONCE.get(stack.device.type, _WEIGHTS_AT_ONCE_ELSEWHERE)
    length = max(1, budget // max(1, rows * columns))
    for start in range(0, max(1, experts), length):
        yield slice(start, start + length)


Converted = TypeVar("Converted", bound=Encoding)


def by_runs(stack: Encoding, convert: Callable[[slice], Converted]) -> Converted:
    """Convert a stack one run of experts at a time, and gather the results. A flag holds if it does in each run."""
    first, *others = runs_of_experts(stack)
    head = convert(first)
    if not others:
        return head
    whole = head.map(lambda tensor: tensor.new_empty(stack.shape[0], *tensor.shape[1:]))
    for run in (first, *others):
        piece = head if run is first else convert(run)
        for name, tensor in piece.tensors().items():
            getattr(whole, name)[run] = tensor
        whole = replace(whole, **{name: value for name, value in vars(piece).items() if value is False})
    return whole
