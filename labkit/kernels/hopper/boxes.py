"""How the copy engine sees codes and tokens: as one matrix, from which it takes boxes of a fixed size."""

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...formats import packing
from .ring import SWIZZLE_BYTES

_LINE_WORDS = 64  # packed codes are seen as lines of this many words


def is_packed(codes: Tensor) -> bool:
    return codes.dtype == torch.int32


def code_boxes(codes: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Packed codes are seen as [strips of 64 rows, lines, words], in which a strip's tiles lie one after another."""
    if not is_packed(codes):
        return row_boxes(codes, rows, depth)
    lines_per_tile = codes[0, 0, 0].numel() // _LINE_WORDS
    strips = codes.view(-1, codes.shape[2] * lines_per_tile, _LINE_WORDS)
    box = [rows // packing.TILE, depth // packing.TILE * lines_per_tile, _LINE_WORDS]
    return TensorDescriptor.from_tensor(strips, box, gl.NVMMASharedLayout(0, 32, rank=3))


def row_boxes(stack: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """Sees a stack of matrices, which may have gaps between them, as one."""
    matrices, matrix_rows, columns = stack.shape
    shape = [(matrices - 1) * stack.stride(0) // columns + matrix_rows, columns]
    swizzled = gl.NVMMASharedLayout(SWIZZLE_BYTES.value, 8 * stack.itemsize)
    return TensorDescriptor(stack, shape, [columns, 1], [rows, depth], swizzled)
