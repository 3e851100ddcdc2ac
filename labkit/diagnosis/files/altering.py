"""Decoding a matrix as if one of its tensors held other bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from ...checkpoints.matrices import Piece
from ...checkpoints.schemes import Detected
from ...checkpoints.stacks import read_values


@dataclass(eq=False)
class _Altered(Piece):
    change: Callable[[Tensor], Tensor] = Tensor.clone

    def read_into(self, out: Tensor) -> None:
        super().read_into(out)
        out.copy_(self.change(out))


def values_with(detected: Detected, suffix: str, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` sees the tensor as the writer laid it out, so it need not know the format."""
    piece = detected.matrix[suffix]
    altered = _Altered(piece.source, piece.entry, piece.expert, piece.transposed, piece.rows, change)
    pieces = {**detected.matrix.pieces, suffix: altered}
    return read_values(replace(detected, matrix=replace(detected.matrix, pieces=pieces)))
