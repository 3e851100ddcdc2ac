"""One expert, taken apart so that a mistake can be made in it. Its variants share whatever they leave alone."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ...formats.encoding import Encoding
from ...formats.fp8 import Fp8
from ...formats.nvfp4 import Nvfp4
from ...specs.experts import Activation, Experts, Projection

Misreading = Callable[["Matrix"], Encoding | None]  # None where the format does not allow it


class Matrix:
    """A stack of one matrix, as a checkpoint stores it. It is dequantized once, and so is each misreading."""

    def __init__(self, stored: Encoding) -> None:
        self.stored = stored
        self._misread: dict[Misreading, Matrix | None] = {}

    @cached_property
    def values(self) -> Tensor:
        return self.stored.dequantize()[0]

    @property
    def global_scale(self) -> Tensor | None:
        """The one scale over all its blocks, as [1]; or [N] where each row has its own."""
        if isinstance(self.stored, Nvfp4):
            return self.stored.global_scale.flatten()
        if isinstance(self.stored, Fp8) and self.stored.name == "fp8-tensor":
            return self.stored.scales.flatten()
        return None

    def misread(self, how: Misreading) -> "Matrix | None":
        if how not in self._misread:
            stored = how(self)
            self._misread[how] = None if stored is None else Matrix(stored)
        return self._misread[how]


class Linear(NamedTuple):
    """tokens @ matrix.T * factor + bias, kept within the bounds if it has any"""

    matrix: Matrix
    factor: Tensor | float
    bias: Tensor | float
    bounds: tuple[float, float] | tuple[()] = ()


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation


def take_expert(experts: Experts, place: int) -> Expert:
    """A layer's gate and up are stacks of their own, so each projection is a whole matrix."""

    def linear(projection: Projection) -> Linear:
        stored = projection.stack.select(slice(place, place + 1)).unpacked()
        return Linear(Matrix(stored), 1.0, 0.0 if projection.bias is None else projection.bias[place].float())

    return Expert(linear(experts.gate), linear(experts.up), linear(experts.down), experts.activation)
