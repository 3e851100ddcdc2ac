"""Checks of what only integer matrices have: zero points, groups of columns, and a stated shape."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...checkpoints.matrices import Piece
from ...checkpoints.schemes import Detected
from ...formats.integer import WORD_BITS
from .bits import Reader
from .declarations import Declaration
from .findings import Findings


def check_integers(detected: Detected, declarations: Sequence[Declaration], reader: Reader, findings: Findings) -> None:
    matrix = detected.matrix
    if shape := matrix.any_of("weight_shape"):
        held, expected = _read(shape, reader).tolist(), [matrix.rows, matrix.columns]
        if held != expected:
            findings.about(matrix, shape, "config-mismatch", f"It holds {held}: expected {expected}.")
    _check_groups(detected, declarations, reader, findings)
    for declaration in declarations:
        if declaration.symmetric is not None:
            _check_zeros(detected, declaration, reader, findings)


def _check_groups(detected: Detected, declarations: Sequence[Declaration], reader: Reader, findings: Findings) -> None:
    matrix = detected.matrix
    piece = matrix.any_of("g_idx", "weight_g_idx")
    if piece is None:
        if any(declaration.act_order for declaration in declarations):
            findings.missing(matrix, "g_idx", "the config has desc_act true")
        return
    assert detected.form.block is not None
    size = detected.form.block[1]
    groups, in_order = _read(piece, reader), _groups_in_order(matrix.columns, size)
    if np.array_equal(groups, in_order):
        return
    if not np.array_equal(np.sort(groups), in_order):
        stray = np.flatnonzero(groups > in_order[-1])[:1].tolist()
        message = f"It must put {size} columns in each of the groups 0 to {in_order[-1]}, in any order."
        findings.add("bad-g-idx", piece.entry.key, message, position=stray, expert=matrix.expert)
    for declaration in declarations:
        if declaration.act_order is False:
            message = f"It shuffles the columns, but {declaration.name} has desc_act false, so engines ignore it."
            findings.about(matrix, piece, "config-mismatch", message)


def _check_zeros(detected: Detected, declaration: Declaration, reader: Reader, findings: Findings) -> None:
    matrix = detected.matrix
    piece = matrix.any_of("qzeros", "weight_zero_point")
    if piece is None:
        if not declaration.symmetric:
            findings.missing(matrix, "weight_zero_point", f"{declaration.name} has symmetric false")
        return
    bits = int(detected.form.format.removeprefix("int"))
    if not declaration.symmetric or matrix.rows * bits % WORD_BITS:  # a last word's padding may be anything
        return
    minus_one = detected.scheme.writer == "GPTQ" and matrix.checkpoint.quantization.zeros_minus_one
    field = 2 ** (bits - 1) - minus_one
    word = sum(field << shift for shift in range(0, WORD_BITS, bits))
    if found := reader.find(piece.entry, piece.extent, lambda words: words != word):
        held = f"It holds {found.pattern:#010x} at {list(found.position)}"
        message = f"{held}, but by {declaration.name} the weights are symmetric and every word is {word:#010x}."
        findings.add("config-mismatch", piece.entry.key, message, position=found.position, expert=matrix.expert)


def _read(piece: Piece, reader: Reader) -> np.ndarray:
    return np.concatenate([chunk.copy() for chunk in reader.chunks(piece.entry, piece.extent)])


@cache
def _groups_in_order(columns: int, size: int) -> np.ndarray:
    return np.arange(columns, dtype=np.uint32) // size
