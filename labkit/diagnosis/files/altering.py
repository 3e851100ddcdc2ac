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
        changed = self.change(Piece(self.source, self.entry, self.expert).read())
        out.copy_((changed.T if self.transposed else changed)[self.rows or ...])


def values_with(detected: Detected, suffix: str, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` sees an expert's tensor as the writer laid it out, so it need not know the format."""
    piece = detected.matrix[suffix]
    altered = _Altered(piece.source, piece.entry, piece.expert, piece.transposed, piece.rows, change)
    pieces = {**detected.matrix.pieces, suffix: altered}
    return read_values(replace(detected, matrix=replace(detected.matrix, pieces=pieces)))
