"""Reading GPTQ, AWQ and compressed-tensors integers. All three end in compressed-tensors' layout."""

from collections.abc import Callable, Iterator
from math import ceil

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import require_finite
from ..formats.integer import WORD_BITS, join_fields, read_g_idx, split_words
from .matrices import FLOAT_DTYPES, Form, Matrix, Parts, Piece
from .quantization import WHOLE_ROW, Rule
from .refusals import TensorError

PACKED_EXTRAS = ("weight_shape", "weight_zero_point", "weight_g_idx")

_BITS = {"int4": 4, "int8": 8}
_ONE_IN_EACH_FIELD = {4: 0x1111_1111, 8: 0x0101_0101}
_AWQ_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)  # a word's fields hold the outputs 0, 2, 4, 6, 1, 3, 5, 7
_INDEX_DTYPES = ("I32", "I64")

Shapes = dict[str, tuple[int, ...]]  # by suffix


def gptq_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns

    def shapes(bits: int, groups: int) -> Shapes:
        return {
            "qweight": (_words(columns, bits), rows),
            "scales": (groups, rows),
            "qzeros": (groups, _words(rows, bits)),
            "g_idx": (columns,),
        }

    return _fit(matrix, shapes)


def gptq_parts(matrix: Matrix, form: Form) -> Parts:
    zeros = matrix["qzeros"].read()
    if matrix.checkpoint.quantization.zeros_minus_one:
        # To the whole word, because a zero point of 0 borrowed from the next field when it was written.
        zeros += _ONE_IN_EACH_FIELD[_BITS[form.format]]
    return {
        "codes": matrix["qweight"].read().T,
        "scales": matrix["scales"].read_checked(require_finite).T,
        "zeros": zeros.T,
        "g_idx": _groups(matrix, form, matrix.any_of("g_idx")),
    }


def awq_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    words = _words(rows, 4)
    return _fit(
        matrix,
        lambda bits, groups: {"qweight": (columns, words), "scales": (groups, rows), "qzeros": (groups, words)},
        allowed_bits=(4,),
    )


def awq_parts(matrix: Matrix, form: Form) -> Parts:
    def outputs(suffix: str) -> Iterator[Tensor]:
        """Each word's first output, then its second, and so on: unpacked whole, they take too much memory."""
        words = matrix[suffix].read().view(torch.uint8).unflatten(1, (-1, 4))
        return (words[..., field // 2] >> 4 * (field % 2) & 0xF for field in _AWQ_FIELD_OF_OUTPUT)

    codes = [join_fields(fields.T, 4) for fields in outputs("qweight")]
    zeros = torch.stack(list(outputs("qzeros")), -1).flatten(1)
    return {
        "codes": torch.stack(codes, 1).flatten(0, 1)[: matrix.rows],
        "scales": matrix["scales"].read_checked(require_finite).T,
        "zeros": join_fields(zeros, 4).T,
        "g_idx": _groups(matrix, form, None),
    }


def packed_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns

    def shapes(bits: int, groups: int) -> Shapes:
        return {
            "weight_packed": (rows, _words(columns, bits)),
            "weight_scale": (rows, groups),
            "weight_zero_point": (_words(rows, bits), groups),
            "weight_g_idx": (columns,),
            "weight_shape": (2,),
        }

    return _fit(matrix, shapes)


def packed_parts(matrix: Matrix, form: Form) -> Parts:
    shape = matrix.any_of("weight_shape")
    if shape and shape.read().tolist() != [matrix.rows, matrix.columns]:
        raise LabkitError(f"{shape} holds {shape.read().tolist()}: expected {[matrix.rows, matrix.columns]}")
    bits = _BITS[form.format]
    scales = matrix["weight_scale"].read_checked(require_finite)
    zeros = matrix.any_of("weight_zero_point")
    return {
        "codes": matrix["weight_packed"],
        "scales": scales,
        "zeros": zeros or _middle_word(bits).expand(_words(matrix.rows, bits), scales.shape[1]),
        "g_idx": _groups(matrix, form, matrix.any_of("weight_g_idx")),
    }


def without_idle_parts(form: Form, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop a stack's zero points and g_idx if they say nothing, since either costs a kernel time."""
    assert form.block is not None
    idle = {
        "zeros": _middle_word(_BITS[form.format]),
        "g_idx": torch.arange(parts["g_idx"].shape[-1], dtype=torch.int32, device="cpu") // form.block[1],
    }
    return {name: part for name, part in parts.items() if name not in idle or not (part == idle[name]).all()}


def fills_its_words(form: Form, columns: int) -> bool:
    return form.format not in _BITS or columns * _BITS[form.format] % WORD_BITS == 0


def decode_ragged(form: Form, parts: dict[str, Tensor]) -> Tensor:
    """The values of a matrix whose rows end inside a word, which a QuantizedTensor cannot hold."""
    bits = _BITS[form.format]
    groups = parts["g_idx"].long()
    codes = split_words(parts["codes"], bits)[:, : len(groups)]
    zeros = split_words(parts["zeros"].T, bits).T[: len(codes)]
    return (codes.float() - zeros[:, groups]) * parts["scales"].float()[:, groups]


def _fit(matrix: Matrix, shapes: Callable[[int, int], Shapes], allowed_bits: tuple[int, ...] = (4, 8)) -> Form:
    """The first of the config's rules under which the tensors have the right shapes."""
    quantization = matrix.checkpoint.quantization
    rules = quantization.rules_for(matrix.module, "int")
    refusals = []
    for rule in rules or _unambiguous_rules(matrix.columns):
        size = rule.block[1] if rule.block else WHOLE_ROW
        group_size = matrix.columns if size == WHOLE_ROW else min(size, matrix.columns)
        if rule.bits not in allowed_bits:
            expected = " or ".join(map(str, allowed_bits))
            message = f"{quantization.where} gives {matrix.module} {rule.bits} bits: expected {expected}"
            refusals.append(TensorError(message, kind="config-mismatch"))
            continue
        try:
            for suffix, shape in shapes(rule.bits, ceil(matrix.columns / group_size)).items():
                if piece := matrix.any_of(suffix):
                    piece.expect(_dtypes_of(suffix), shape)
        except TensorError as error:
            basis = "by the config" if rules else "guessed, as the config gives none"
            message = f"{error} for {rule.bits} bits in groups of {group_size} ({basis})"
            refusals.append(TensorError(message, error.key, error.kind))
        else:
            return Form(f"int{rule.bits}", (1, group_size))
    raise refusals[0]


def _unambiguous_rules(columns: int) -> list[Rule]:
    sizes = [size for size in (128, 64, 32, 16, 256) if columns % size == 0]
    return [Rule("int", bits=bits, block=(1, size)) for bits in (4, 8) for size in (*sizes, WHOLE_ROW)]


def _dtypes_of(suffix: str) -> tuple[str, ...]:
    if "scale" in suffix:
        return FLOAT_DTYPES
    return _INDEX_DTYPES if suffix.endswith(("g_idx", "shape")) else ("I32",)


def _groups(matrix: Matrix, form: Form, g_idx: Piece | None) -> Tensor:
    assert form.block is not None
    if g_idx is None:
        return torch.arange(matrix.columns, dtype=torch.int32, device="cpu") // form.block[1]
    values = g_idx.read()
    try:
        return read_g_idx(values, 1, matrix.columns, form.block[1])[0]
    except LabkitError as error:
        raise LabkitError(f"{g_idx}: {error}") from None


def _words(fields: int, bits: int) -> int:
    return ceil(fields * bits / WORD_BITS)


def _middle_word(bits: int) -> Tensor:
    """The zero points of symmetric weights."""
    return join_fields(torch.full((WORD_BITS // bits,), 2 ** (bits - 1), device="cpu"), bits)
