"""Format detection: the ways in which writers put a matrix on disk. A new one is one row of SCHEMES."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from . import float_schemes as floats
from . import integer_schemes as integers
from .matrices import FLOAT_DTYPES, Form, Matrix, Parts
from .refusals import TensorError, UnknownFormat

INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")
_BESIDE_ANY_WEIGHT = {*INPUT_SCALES, "bias"}


class Scheme(NamedTuple):
    writer: str
    codes: str  # the tensor that holds the codes, and its possible dtypes
    dtypes: Collection[str]
    others: Collection[str]  # the tensors that must come with it
    form: Callable[[Matrix], Form]  # checks the headers
    parts: Callable[[Matrix, Form], Parts]  # reads the bytes, as `from_parts` wants them
    optional: Collection[str] = ()
    method: str = ""  # the config's quant_method, where the tensors alone cannot tell

    def has_its_codes(self, matrix: Matrix) -> bool:
        return self.codes in matrix.pieces and matrix[self.codes].entry.dtype in self.dtypes

    def fits(self, matrix: Matrix) -> bool:
        return (
            self.has_its_codes(matrix)
            and (matrix.pieces.keys() - _BESIDE_ANY_WEIGHT).difference(self.optional) == {self.codes, *self.others}
            and (not self.method or self.method == matrix.checkpoint.quantization.method)
        )


_FP8 = (floats.fp8_form, floats.fp8_parts)
_NVFP4 = (floats.nvfp4_form, floats.nvfp4_parts)
_MXFP4 = (floats.mxfp4_form, floats.mxfp4_parts)
_GPTQ = (integers.gptq_form, integers.gptq_parts)
_AWQ = (integers.awq_form, integers.awq_parts)
_PACKED = (integers.packed_form, integers.packed_parts)
_CT = "compressed-tensors"

SCHEMES = (
    Scheme("", "weight", FLOAT_DTYPES, [], floats.plain_form, floats.plain_parts),
    Scheme("ModelOpt", "weight", ["U8"], ["weight_scale", "weight_scale_2"], *_NVFP4),
    Scheme(_CT, "weight_packed", ["U8"], ["weight_scale", "weight_global_scale"], *_NVFP4),
    Scheme("DeepSeek", "weight", ["F8_E4M3"], ["weight_scale_inv"], *_FP8),
    Scheme("DeepSeek", "weight", ["F8_E4M3"], ["scale"], *_FP8),
    Scheme("ModelOpt", "weight", ["F8_E4M3"], ["weight_scale"], *_FP8, method="modelopt"),
    Scheme(_CT, "weight", ["F8_E4M3"], ["weight_scale"], *_FP8, method=_CT),
    Scheme("", "weight", ["F8_E4M3"], ["weight_scale"], *_FP8),
    Scheme("GPTQ", "qweight", ["I32"], ["qzeros", "scales", "g_idx"], *_GPTQ),
    Scheme("GPTQ", "qweight", ["I32"], ["qzeros", "scales"], *_GPTQ, method="gptq"),
    Scheme("AWQ", "qweight", ["I32"], ["qzeros", "scales"], *_AWQ),
    Scheme(_CT, "weight_packed", ["I32"], ["weight_scale"], *_PACKED, integers.PACKED_EXTRAS),
    Scheme("gpt-oss", "blocks", ["U8"], ["scales"], *_MXFP4),
    Scheme("DeepSeek", "weight", ["I8", "U8"], ["scale"], *_MXFP4),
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

    def parts(self) -> Parts:
        return self.scheme.parts(self.matrix, self.form)


def detect(matrix: Matrix) -> Detected:
    scheme = next((scheme for scheme in SCHEMES if scheme.fits(matrix)), None)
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

    has_codes = any(scheme.codes in present for scheme in SCHEMES)
    near = [differences(scheme) for scheme in SCHEMES if scheme.has_its_codes(matrix) or not has_codes]
    nearest = min(near, key=len, default=[])
    if not nearest:
        return UnknownFormat(opening, kind="unknown-format")
    listed = ", ".join(f"{key} is {state}" for key, state in nearest)
    key, state = nearest[0]
    refusal = TensorError if all(state == "missing" for _, state in nearest) else UnknownFormat
    return refusal(f"{opening}: {listed}", key, f"{state}-tensor")
