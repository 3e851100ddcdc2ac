"""Reading plain, FP8, NVFP4 and MXFP4 matrices: for each, a check of the headers and then the parts."""

from math import ceil, prod

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import mxfp4, nvfp4, plain
from ..formats.checks import require_all, require_scales
from ..formats.elements import decode_e8m0
from .matrices import FLOAT_DTYPES, Form, Matrix, Parts, Piece
from .refusals import TensorError

_E8M0_DTYPES = ("F8_E8M0", "U8")
_SWIZZLED_TILE = (128, 4)  # rows and columns of FP4 block scales
_USUAL_FP8_BLOCK = (128, 128)


def plain_form(matrix: Matrix) -> Form:
    return Form(plain.NAMES[matrix["weight"].expect(FLOAT_DTYPES, [matrix.rows, matrix.columns]).dtype])


def plain_parts(matrix: Matrix, form: Form) -> Parts:
    return {"codes": matrix["weight"]}


def fp8_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    codes = matrix["weight"].expect(["F8_E4M3"], [rows, columns])
    scales = _fp8_scales(matrix).expect([*FLOAT_DTYPES, *_E8M0_DTYPES])
    rules = matrix.checkpoint.quantization.rules_for(matrix.module, "fp8")
    blocks = [rule.block for rule in rules if rule.block]
    if not blocks and scales.shape != (1, 1) and scales.shape != (rows, 1):
        blocks = [_USUAL_FP8_BLOCK]
    for block in blocks:
        down, across = _grid(matrix, block)
        if scales.shape in ((down, across), (down, 1, across, 1)):
            if codes.rows and (codes.rows.step or (rows % block[0] and scales.rows)):
                raise LabkitError(f"{scales} has blocks that gate and up share: expected a whole number for each")
            return Form("fp8-block", block)
    # A lone scale that is laid out as a grid is a block's, and contradicts a config that gives a smaller one.
    if prod(scales.shape) == 1 and not (len(scales.shape) > 1 and rules and all(rule.block for rule in rules)):
        return Form("fp8-tensor")
    if scales.shape in ((rows,), (rows, 1)):
        return Form("fp8-channel")
    block = (blocks or [_USUAL_FP8_BLOCK])[0]
    raise scales.wrong_shape(f"{list(_grid(matrix, block))} for blocks of {list(block)}, [{rows}, 1] or one number")


def fp8_parts(matrix: Matrix, form: Form) -> Parts:
    shape = _grid(matrix, form.block) if form.block else (matrix.rows, 1) if form.format == "fp8-channel" else ()
    scales = _as_float(_fp8_scales(matrix).read_checked(_require_scales))
    return {"codes": matrix["weight"], "scales": scales.reshape(shape)}


def nvfp4_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    _require_blocks(matrix, nvfp4.BLOCK)
    _one_of(matrix, "weight", "weight_packed").expect(["U8"], [rows, columns // 2])
    _expect_row_major(matrix["weight_scale"].expect(["F8_E4M3"]), (rows, columns // nvfp4.BLOCK))
    global_scale = _one_of(matrix, "weight_scale_2", "weight_global_scale").expect(FLOAT_DTYPES, [], [1], [rows, 1])
    return Form("nvfp4", (1, columns) if len(global_scale.shape) == 2 else None)


def nvfp4_parts(matrix: Matrix, form: Form) -> Parts:
    if "weight_scale_2" in matrix.pieces:
        global_scale = matrix["weight_scale_2"].read_checked(require_scales).float()
    else:
        global_scale = 1 / matrix["weight_global_scale"].read_checked(_require_divisor).float()
    return {
        "codes": _one_of(matrix, "weight", "weight_packed"),
        "scales": matrix["weight_scale"].read_checked(require_scales),
        "global_scale": global_scale if form.block else global_scale.reshape(()),
    }


def mxfp4_form(matrix: Matrix) -> Form:
    rows, columns = matrix.rows, matrix.columns
    _require_blocks(matrix, mxfp4.BLOCK)
    grid = (rows, columns // mxfp4.BLOCK)
    codes_shape = (*grid, mxfp4.BLOCK // 2) if "blocks" in matrix.pieces else (rows, columns // 2)
    _one_of(matrix, "weight", "blocks").expect(["I8", "U8"], codes_shape)
    _expect_row_major(_one_of(matrix, "scale", "scales").expect(_E8M0_DTYPES), grid)
    return Form("mxfp4")


def mxfp4_parts(matrix: Matrix, form: Form) -> Parts:
    scales = _one_of(matrix, "scale", "scales").read_checked(_require_scales)
    codes = matrix.any_of("weight") or matrix["blocks"].read().flatten(1)
    return {"codes": codes, "scales": scales.view(torch.uint8)}


def _one_of(matrix: Matrix, usual: str, other: str) -> Piece:
    return matrix.any_of(usual) or matrix[other]


def _fp8_scales(matrix: Matrix) -> Piece:
    """All three multiply, whatever their names say."""
    return matrix.any_of("weight_scale_inv", "scale") or matrix["weight_scale"]


def _grid(matrix: Matrix, block: tuple[int, int]) -> tuple[int, int]:
    return ceil(matrix.rows / block[0]), ceil(matrix.columns / block[1])


def _require_blocks(matrix: Matrix, block: int) -> None:
    if matrix.columns % block:
        raise LabkitError(f"{matrix.module} needs {matrix.columns} columns, which do not fill FP4 blocks of {block}")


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


def _require_divisor(name: str, scale: Tensor) -> None:
    values = scale.float()
    require_all(name, values, values.isfinite() & (values > 0) & (1 / values).isfinite(), "a positive, finite scale")
