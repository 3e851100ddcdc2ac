"""The ways in which writers put a matrix on disk: telling them apart, reading each, and writing the usual one.

A new one is a row of `_SCHEMES`, at the end, with a function that checks the headers and one that reads the parts.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LabkitError, printable
from ..formats import QuantizedTensor, mx, nvfp4, plain
from ..formats.checks import require_all, require_finite, require_scales
from ..formats.elements import decode_e8m0
from ..formats.integer import WORD_BITS, join_fields, read_g_idx, split_words
from ..formats.tensor import adopt, view_parts
from .checkpoint import FLOAT_DTYPES, Matrix, Piece
from .config import TensorError, UnknownFormat
from .declarations import require_as_declared
from .quantization import WHOLE_ROW, ConfigGroup, Form, kind_of

INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")
_BESIDE_ANY_WEIGHT = {*INPUT_SCALES, "input_zero_point", "bias"}

_E8M0_DTYPES = ("F8_E8M0", "U8")
_E4M3_NAN = 0x7F  # with either sign
_SWIZZLED_TILE = (128, 4)  # rows and columns of FP4 block scales
_USUAL_FP8_BLOCK = (128, 128)

_INTEGER_EXTRAS = ("weight_zero_point", "weight_g_idx")

_BITS = {"int4": 4, "int8": 8}
_ONE_IN_EACH_FIELD = {4: 0x1111_1111, 8: 0x0101_0101}
_AWQ_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)  # a word's fields hold the outputs 0, 2, 4, 6, 1, 3, 5, 7
_INDEX_DTYPES = ("I32", "I64")

_Parts = dict[str, Tensor | Piece]  # for `from_parts`. A Piece is read straight into its stack
_Shapes = dict[str, tuple[int, ...]]  # by suffix


class Scheme(NamedTuple):
    writer: str
    codes: str  # the tensor that holds the codes, and its possible dtypes
    dtypes: Collection[str]
    others: Collection[str]  # the tensors that must come with it
    form: Callable[[Matrix], Form]  # checks the headers
    parts: Callable[[Matrix, Form], _Parts]  # reads the bytes, as `from_parts` wants them
    optional: Collection[str] = ()
    packing: str = ""  # the config's, where the tensors alone cannot tell
    scale_dtypes: Collection[str] = ()  # of weight_scale, where only that tells it from another with a tensor lost

    def has_its_codes(self, matrix: Matrix) -> bool:
        scales = matrix.any_of("weight_scale") if self.scale_dtypes else None
        return (
            self.codes in matrix.pieces
            and matrix[self.codes].entry.dtype in self.dtypes
            and (scales is None or scales.entry.dtype in self.scale_dtypes)
        )

    def fits(self, matrix: Matrix) -> bool:
        return (
            self.has_its_codes(matrix)
            and (matrix.pieces.keys() - _BESIDE_ANY_WEIGHT).difference(self.optional) == {self.codes, *self.others}
            and (not self.packing or self.packing == matrix.checkpoint.quantization.packing)
        )


@dataclass(eq=False, slots=True)
class Detected:
    """A matrix whose headers make sense."""

    matrix: Matrix
    scheme: Scheme
    form: Form

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.form.format, self.scheme.writer)))

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for suffix, piece in self.matrix.pieces.items() if suffix not in INPUT_SCALES)

    def parts(self) -> _Parts:
        return self.scheme.parts(self.matrix, self.form)


def detect(matrix: Matrix) -> Detected:
    scheme = next((scheme for scheme in _SCHEMES if scheme.fits(matrix)), None)
    if scheme is None:
        raise _unknown(matrix)
    if bias := matrix.any_of("bias"):
        bias.expect(FLOAT_DTYPES, [matrix.rows])
    for suffix in matrix.pieces.keys() & INPUT_SCALES:
        matrix[suffix].expect(FLOAT_DTYPES)
    return Detected(matrix, scheme, scheme.form(matrix))


def _unknown(matrix: Matrix) -> TensorError:
    present = matrix.pieces.keys() - _BESIDE_ANY_WEIGHT
    found = ", ".join(f"{suffix} ({piece.entry.dtype})" for suffix, piece in sorted(matrix.pieces.items()))
    shard = next(iter(matrix.pieces.values())).entry.shard
    opening = f"{matrix.module} in {shard} has {found}, which is no format that labkit reads"

    def differences(scheme: Scheme) -> list[tuple[str, str]]:
        needed = {scheme.codes, *scheme.others}
        missing = [(f"{matrix.module}.{suffix}", "missing") for suffix in sorted(needed - present)]
        extra = [(matrix[suffix].entry.key, "unknown") for suffix in sorted(present - needed - set(scheme.optional))]
        return missing + extra

    has_codes = any(scheme.codes in present for scheme in _SCHEMES)
    packing = matrix.checkpoint.quantization.packing
    schemes = sorted(_SCHEMES, key=lambda scheme: scheme.writer.lower() != packing)
    near = [differences(scheme) for scheme in schemes if scheme.has_its_codes(matrix) or not has_codes]
    nearest = min(near, key=len, default=[])
    if not nearest:
        return UnknownFormat(opening, kind="unknown-format")
    listed = ", ".join(f"{key} is {state}" for key, state in nearest)
    key, state = nearest[0]
    refusal = TensorError if all(state == "missing" for _, state in nearest) else UnknownFormat
    return refusal(f"{opening}: {listed}", key, f"{state}-tensor")


def stack_bytes(matrices: Sequence[Detected]) -> int:
    if can_stack(matrices):
        return sum(each.nbytes for each in matrices)
    return sum(each.matrix.rows * each.matrix.columns * torch.float32.itemsize for each in matrices)


def read_stack(matrices: Sequence[Detected]) -> QuantizedTensor:
    """[E, N, K] on the CPU."""
    require_as_declared(
        matrices[0].matrix.checkpoint, [(each.matrix, each.form, each.scheme.writer) for each in matrices]
    )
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
    if _fills_its_words(detected.form, detected.matrix.columns):
        return _read_as_stored([detected]).dequantize()[0]
    parts = {name: part.read() if isinstance(part, Piece) else part for name, part in detected.parts().items()}
    return _decode_ragged(detected.form, parts)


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
    return all(each.form == matrices[0].form and _fills_its_words(each.form, each.matrix.columns) for each in matrices)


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
    parts: dict[str, Any] = _without_idle_parts(form, stacks) if is_integer else stacks
    if is_integer or form.format == "fp8-block":
        parts["block"] = form.block
    return adopt(form.format, **parts)


def _plain_form(matrix: Matrix) -> Form:
    return Form(plain.NAMES[matrix["weight"].expect(FLOAT_DTYPES, [matrix.rows, matrix.columns]).dtype])


def _plain_parts(matrix: Matrix, form: Form) -> _Parts:
    return {"codes": matrix["weight"]}


def _fp8_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    codes = matrix["weight"].expect(["F8_E4M3"], [rows, columns])
    scales = _fp8_scales(matrix).expect([*FLOAT_DTYPES, *_E8M0_DTYPES])
    groups = matrix.checkpoint.quantization.groups_for(matrix.module, "fp8")
    blocks = [group.block for group in groups if group.block]
    if scales.entry.dtype in _E8M0_DTYPES and (1, mx.BLOCK) not in blocks:
        is_mxfp8 = matrix.checkpoint.quantization.group_of(matrix.module, routed=True).kind == "mxfp8"
        if is_mxfp8 or scales.shape == (rows, columns / mx.BLOCK):
            _require_blocks(matrix, mx.BLOCK)
            _expect_row_major(scales, (rows, columns // mx.BLOCK))
            return Form("mxfp8")
    if not blocks and scales.shape != (1, 1) and scales.shape != (rows, 1):
        blocks = [_USUAL_FP8_BLOCK]
    for block in blocks:
        down, across = _grid(matrix, block)
        if scales.shape in ((down, across), (down, 1, across, 1)):
            if codes.rows and (codes.rows.step or (rows % block[0] and scales.rows)):
                raise LabkitError(f"{scales} has blocks that gate and up share: expected a whole number for each")
            return Form("fp8-block", block)
    # A lone scale that is laid out as a grid is a block's, and contradicts a config that gives a smaller one.
    if prod(scales.shape) == 1 and not (len(scales.shape) > 1 and groups and all(group.block for group in groups)):
        return Form("fp8-tensor")
    if scales.shape in ((rows,), (rows, 1)):
        return Form("fp8-channel")
    block = (blocks or [_USUAL_FP8_BLOCK])[0]
    raise scales.wrong_shape(f"{list(_grid(matrix, block))} for blocks of {list(block)}, [{rows}, 1] or one number")


def _fp8_parts(matrix: Matrix, form: Form) -> _Parts:
    if form.format == "mxfp8":
        scales = _fp8_scales(matrix).read_checked(_require_scales).view(torch.uint8)
        return {"codes": matrix["weight"].read_checked(_require_fp8_numbers), "scales": scales}
    shape = _grid(matrix, form.block) if form.block else (matrix.rows, 1) if form.format == "fp8-channel" else ()
    scales = _as_float(_fp8_scales(matrix).read_checked(_require_scales))
    return {"codes": matrix["weight"], "scales": scales.reshape(shape)}


def _nvfp4_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    _require_blocks(matrix, nvfp4.BLOCK)
    _one_of(matrix, "weight", "weight_packed").expect(["U8"], [rows, columns // 2])
    _expect_row_major(matrix["weight_scale"].expect(["F8_E4M3"]), (rows, columns // nvfp4.BLOCK))
    global_scale = _one_of(matrix, "weight_scale_2", "weight_global_scale").expect(FLOAT_DTYPES, [], [1], [rows, 1])
    return Form("nvfp4", (1, columns) if len(global_scale.shape) == 2 else None)


def _nvfp4_parts(matrix: Matrix, form: Form) -> _Parts:
    if "weight_scale_2" in matrix.pieces:
        global_scale = matrix["weight_scale_2"].read_checked(require_scales).float()
    else:
        global_scale = 1 / matrix["weight_global_scale"].read_checked(_require_divisor).float()
    return {
        "codes": _one_of(matrix, "weight", "weight_packed"),
        "scales": matrix["weight_scale"].read_checked(require_scales),
        "global_scale": global_scale if form.block else global_scale.reshape(()),
    }


def _mxfp4_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    _require_blocks(matrix, mx.BLOCK)
    grid = (rows, columns // mx.BLOCK)
    codes_shape = (*grid, mx.BLOCK // 2) if "blocks" in matrix.pieces else (rows, columns // 2)
    _one_of(matrix, "weight", "weight_packed", "blocks").expect(["I8", "U8"], codes_shape)
    _expect_row_major(_one_of(matrix, "scale", "weight_scale", "scales").expect(_E8M0_DTYPES), grid)
    return Form("mxfp4")


def _mxfp4_parts(matrix: Matrix, form: Form) -> _Parts:
    scales = _one_of(matrix, "scale", "weight_scale", "scales").read_checked(_require_scales)
    codes = matrix.any_of("weight", "weight_packed") or matrix["blocks"].read().flatten(1)
    return {"codes": codes, "scales": scales.view(torch.uint8)}


def _one_of(matrix: Matrix, *suffixes: str) -> Piece:
    return matrix.any_of(*suffixes) or matrix[suffixes[0]]


def _fp8_scales(matrix: Matrix) -> Piece:
    """All three multiply, whatever their names say."""
    return _one_of(matrix, "weight_scale_inv", "scale", "weight_scale")


def _grid(matrix: Matrix, block: tuple[int, int]) -> tuple[int, int]:
    return ceil(matrix.rows / block[0]), ceil(matrix.columns / block[1])


def _require_blocks(matrix: Matrix, block: int) -> None:
    if matrix.columns % block:
        raise LabkitError(f"{matrix.module} needs {matrix.columns} columns, which do not fill blocks of {block}")


def _expect_row_major(scales: Piece, grid: tuple[int, int]) -> None:
    if scales.shape == grid:
        return
    padded = tuple(ceil(size / tile) * tile for size, tile in zip(grid, _SWIZZLED_TILE, strict=True))
    if scales.shape not in (padded, (prod(padded),)):
        raise scales.wrong_shape(str(list(grid)))
    refusal = scales.wrong_shape(f"{list(grid)}, row-major. Scales that are swizzled for Blackwell have that shape")
    raise TensorError(str(refusal), scales.entry.key, "scales-swizzled")


def _as_float(scales: Tensor) -> Tensor:
    return decode_e8m0(scales.view(torch.uint8)) if scales.dtype.itemsize == 1 else scales.float()


def _require_scales(name: str, scales: Tensor) -> None:
    require_scales(name, _as_float(scales))


def _require_fp8_numbers(name: str, codes: Tensor) -> None:
    require_all(name, codes, codes.view(torch.uint8) & _E4M3_NAN != _E4M3_NAN, "a finite number")


def _require_divisor(name: str, scale: Tensor) -> None:
    values = scale.float()
    require_all(name, values, values.isfinite() & (values > 0) & (1 / values).isfinite(), "a positive, finite scale")


def _gptq_form(matrix: Matrix) -> Form:
    """This and the other writers' integers all end in compressed-tensors' packed layout."""
    rows, columns = matrix.rows, matrix.columns

    def shapes(bits: int, groups: int) -> _Shapes:
        return {
            "qweight": (_words(columns, bits), rows),
            "scales": (groups, rows),
            "qzeros": (groups, _words(rows, bits)),
            "g_idx": (columns,),
        }

    return _fit(matrix, shapes)


def _gptq_parts(matrix: Matrix, form: Form) -> _Parts:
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


def _awq_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    words = _words(rows, 4)
    return _fit(
        matrix,
        lambda bits, groups: {"qweight": (columns, words), "scales": (groups, rows), "qzeros": (groups, words)},
        allowed_bits=(4,),
    )


def _awq_parts(matrix: Matrix, form: Form) -> _Parts:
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


def _packed_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns

    def shapes(bits: int, groups: int) -> _Shapes:
        return {
            "weight_packed": (rows, _words(columns, bits)),
            "weight_scale": (rows, groups),
            "weight_zero_point": (_words(rows, bits), groups),
            "weight_g_idx": (columns,),
            "weight_shape": (2,),
        }

    return _fit(matrix, shapes)


def _packed_parts(matrix: Matrix, form: Form) -> _Parts:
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


def _unpacked_form(matrix: Matrix) -> Form:
    """compressed-tensors' int-quantized: a signed byte for each code, also of 4 bits."""
    rows, columns = matrix.rows, matrix.columns
    per_tensor = prod(matrix["weight_scale"].shape) == 1

    def shapes(bits: int, groups: int) -> _Shapes:
        grid = matrix["weight_scale"].shape if per_tensor and groups == 1 else (rows, groups)
        return {"weight": (rows, columns), "weight_scale": grid, "weight_zero_point": grid, "weight_g_idx": (columns,)}

    return _fit(matrix, shapes, allowed_bits=(8, 4), codes="I8")


def _unpacked_parts(matrix: Matrix, form: Form) -> _Parts:
    bits = _BITS[form.format]
    middle = 2 ** (bits - 1)

    def in_range(name: str, codes: Tensor) -> None:
        require_all(name, codes, (codes >= -middle) & (codes <= middle - 1), f"a code of the config's {bits} bits")

    def fields(piece: Piece) -> Tensor:
        return piece.read_checked(in_range).view(torch.uint8) + middle  # which wraps, and so drops the sign

    def by_row(values: Tensor) -> Tensor:
        return torch.atleast_2d(values).expand(matrix.rows, -1)

    scales = by_row(matrix["weight_scale"].read_checked(require_finite))
    stored = matrix.any_of("weight_zero_point")
    zeros = by_row(fields(stored)) if stored else torch.full(scales.shape, middle, device="cpu")
    return {
        "codes": join_fields(fields(matrix["weight"]), bits),
        "scales": scales,
        "zeros": join_fields(zeros.T, bits).T,
        "g_idx": _groups(matrix, form, matrix.any_of("weight_g_idx")),
    }


def _without_idle_parts(form: Form, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop a stack's zero points and g_idx if they say nothing, since either costs a kernel time."""
    assert form.block is not None
    idle = {
        "zeros": _middle_word(_BITS[form.format]),
        "g_idx": torch.arange(parts["g_idx"].shape[-1], dtype=torch.int32, device="cpu") // form.block[1],
    }
    return {name: part for name, part in parts.items() if name not in idle or not (part == idle[name]).all()}


def _fills_its_words(form: Form, columns: int) -> bool:
    return form.format not in _BITS or columns * _BITS[form.format] % WORD_BITS == 0


def _decode_ragged(form: Form, parts: dict[str, Tensor]) -> Tensor:
    """The values of a matrix whose rows end inside a word, which a QuantizedTensor cannot hold."""
    bits = _BITS[form.format]
    groups = parts["g_idx"].long()
    codes = split_words(parts["codes"], bits)[:, : len(groups)]
    zeros = split_words(parts["zeros"].T, bits).T[: len(codes)]
    return (codes.float() - zeros[:, groups]) * parts["scales"].float()[:, groups]


def _fit(
    matrix: Matrix, shapes: Callable[[int, int], _Shapes], allowed_bits: tuple[int, ...] = (4, 8), codes: str = "I32"
) -> Form:
    """The first of the config's groups under which the tensors have the right shapes."""
    quantization = matrix.checkpoint.quantization
    groups = quantization.groups_for(matrix.module, "int")
    sizes = [*(size for size in (128, 64, 32, 16, 256) if matrix.columns % size == 0), WHOLE_ROW]
    guesses = (ConfigGroup("int", bits=bits, block=(1, size)) for bits in allowed_bits for size in sizes)
    refusals = []
    for group in groups or guesses:
        size = group.block[1] if group.block else WHOLE_ROW
        group_size = matrix.columns if size == WHOLE_ROW else min(size, matrix.columns)
        if group.bits not in allowed_bits:
            expected = " or ".join(map(str, sorted(allowed_bits)))
            message = f"{quantization.where} gives {matrix.module} {group.bits} bits: expected {expected}"
            refusals.append(TensorError(message, kind="config-mismatch"))
            continue
        try:
            for suffix, shape in shapes(group.bits, ceil(matrix.columns / group_size)).items():
                if piece := matrix.any_of(suffix):
                    is_index = suffix.endswith(("g_idx", "shape"))
                    piece.expect(FLOAT_DTYPES if "scale" in suffix else _INDEX_DTYPES if is_index else [codes], shape)
        except TensorError as error:
            basis = "by the config" if groups else "guessed, as the config gives none"
            message = f"{error} for {group.bits} bits in groups of {group_size} ({basis})"
            refusals.append(TensorError(message, error.key, error.kind))
        else:
            return Form(f"int{group.bits}", (1, group_size))
    raise refusals[0]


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


_FP8 = (_fp8_form, _fp8_parts)
_NVFP4 = (_nvfp4_form, _nvfp4_parts)
_MXFP4 = (_mxfp4_form, _mxfp4_parts)
_GPTQ = (_gptq_form, _gptq_parts)
_AWQ = (_awq_form, _awq_parts)
_PACKED = (_packed_form, _packed_parts)
_UNPACKED = (_unpacked_form, _unpacked_parts)
_CT = "compressed-tensors"

_SCHEMES = (
    Scheme("", "weight", FLOAT_DTYPES, [], _plain_form, _plain_parts),
    Scheme("ModelOpt", "weight", ["U8"], ["weight_scale", "weight_scale_2"], *_NVFP4),
    Scheme(_CT, "weight_packed", ["U8"], ["weight_scale", "weight_global_scale"], *_NVFP4),
    Scheme("DeepSeek", "weight", ["F8_E4M3"], ["weight_scale_inv"], *_FP8),
    Scheme("DeepSeek", "weight", ["F8_E4M3"], ["scale"], *_FP8),
    Scheme("ModelOpt", "weight", ["F8_E4M3"], ["weight_scale"], *_FP8, packing="modelopt"),
    Scheme(_CT, "weight", ["F8_E4M3"], ["weight_scale"], *_FP8, packing=_CT),
    Scheme("", "weight", ["F8_E4M3"], ["weight_scale"], *_FP8),
    Scheme("GPTQ", "qweight", ["I32"], ["qzeros", "scales", "g_idx"], *_GPTQ),
    Scheme("GPTQ", "qweight", ["I32"], ["qzeros", "scales"], *_GPTQ, packing="gptq"),
    Scheme("AWQ", "qweight", ["I32"], ["qzeros", "scales"], *_AWQ),
    Scheme(_CT, "weight_packed", ["I32"], ["weight_scale"], *_PACKED, (*_INTEGER_EXTRAS, "weight_shape")),
    Scheme("DeepSeek", "weight", ["I8", "U8"], ["scale"], *_MXFP4),
    Scheme(_CT, "weight", ["I8"], ["weight_scale"], *_UNPACKED, _INTEGER_EXTRAS, scale_dtypes=FLOAT_DTYPES),
    Scheme(_CT, "weight_packed", ["U8"], ["weight_scale"], *_MXFP4, scale_dtypes=_E8M0_DTYPES),
    Scheme("ModelOpt", "weight", ["U8"], ["weight_scale"], *_MXFP4, scale_dtypes=_E8M0_DTYPES),
    Scheme("gpt-oss", "blocks", ["U8"], ["scales"], *_MXFP4),
)


# Writing a matrix, in the scheme that is usual for its format.

_INTEGER_SUFFIXES = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "g_idx": "weight_g_idx",
}


def matrix_tensors(module: str, matrix: QuantizedTensor, input_scale: float | None = None) -> dict[str, Tensor]:
    """One matrix [N, K] by key, as copies on the CPU."""
    parts = view_parts(matrix)
    tensors = {"weight": parts["codes"]}
    match kind_of(matrix.format):
        case "nvfp4":
            tensors |= {"weight_scale": parts["scales"], "weight_scale_2": parts["global_scale"]}
        case "fp8":
            tensors["weight_scale_inv" if matrix.format == "fp8-block" else "weight_scale"] = parts["scales"]
        case "mxfp8":
            tensors["weight_scale"] = parts["scales"]
        case "mxfp4":
            tensors = {"weight": parts["codes"].view(torch.int8), "scale": parts["scales"].view(torch.float8_e8m0fnu)}
        case "int":
            tensors = {suffix: parts[name] for name, suffix in _INTEGER_SUFFIXES.items() if name in parts}
            tensors["weight_shape"] = torch.tensor(matrix.shape)
    if input_scale is not None:
        tensors["input_scale"] = torch.tensor(input_scale, dtype=torch.float32)
    return {f"{module}.{suffix}": on_cpu(tensor) for suffix, tensor in tensors.items()}


def on_cpu(tensor: Tensor) -> Tensor:
    """Always a copy, as safetensors refuses tensors that share memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
