"""A quantization config against the tensors. labkit takes formats from the tensors, and engines from the config.

The loader refuses a contradiction that leaves the values in doubt, and warns of any other. The check-up lists both.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import printable
from ..formats.integer import WORD_BITS, split_words
from ..formats.tensor import SCALE_BLOCKS
from .checkpoint import Checkpoint, Matrix
from .config import Config, TensorError
from .quantization import MIXED_METHOD, MODELOPT_SKIP_LISTS, WHOLE_ROW, Form, Quantization, kind_of, read_quantization

_MODELOPT_ALONE = (*MODELOPT_SKIP_LISTS, "group_size", "config_groups")
_MODELOPT_FIELDS = (*_MODELOPT_ALONE, "quant_algo", "moe_quant_algo", "quantized_layers")
_PACKINGS_OF = {
    "ModelOpt": ("modelopt", "fp8", "mxfp8"),
    "compressed-tensors": ("compressed-tensors",),
    "GPTQ": ("gptq",),
    "AWQ": ("awq",),
    "gpt-oss": ("mxfp4",),
}
_EXPERT_DTYPES = {"fp4": ("mxfp4", "nvfp4"), "fp8": ("fp8", "nvfp4")}  # NVIDIA's conversions keep DeepSeek's field

# Trained weights average zero to within a few hundredths of an int4 step. An int8 step is too fine to tell by.
_NEARLY_ONE_STEP = 0.15
_MATRICES_AVERAGED = 4


class Contradiction(NamedTuple):
    matrix: Matrix
    suffix: str  # of the tensor at fault. If the matrix lacks it, the message says why it should be there
    message: str
    position: tuple[int, ...] = ()
    kind: str = "config-mismatch"

    def refusal(self) -> TensorError:
        key, piece = f"{self.matrix.module}.{self.suffix}", self.matrix.any_of(self.suffix)
        opening = f"{piece} contradicts the config. " if piece else f"{key} is missing, though "
        return TensorError(opening + self.message, key, self.kind)


class Declaration:
    """What one config file says about quantization."""

    def __init__(self, name: str, quantization: Quantization, *, over_fp8: bool = False) -> None:
        """`over_fp8` is for ModelOpt's fields in a release that was FP8 already: they are about what it converted."""
        self.name = name
        self.quantization = quantization
        self._over_fp8 = over_fp8
        settings = quantization.settings
        self._expert_dtype = settings.word("expert_dtype", "")
        weights = [group.section("weights") for group in settings.sections("config_groups").values()]
        sized = () if quantization.method == "auto-round" else (settings, *weights)  # its FP8 blocks are pairs
        self._group_sizes = {each.integer("group_size", 0, least=WHOLE_ROW) for each in sized} - {0}
        self._strategies = {each.word("strategy", "") for each in weights}
        # ModelOpt gives bits beside quant_algo, which alone made the groups.
        one_algorithm = quantization.method == "modelopt" and settings.word("quant_algo", "") != "mixed_precision"
        self._float_bits = {each.integer("num_bits", 0) for each in weights if one_algorithm}

    @property
    def summary(self) -> str:
        settings = self.quantization.settings
        details = [settings.values.get(field) for field in ("quant_algo", "moe_quant_algo", "format", "packing_format")]
        return " ".join([self.quantization.method, *(str(detail) for detail in details if detail)]) or "none"

    def about_format(self, matrix: Matrix, form: Form, writer: str) -> str | None:
        """What the file says that this matrix is not, worded to follow the file's name."""
        quantization, kind, routed = self.quantization, kind_of(form.format), matrix.expert is not None
        if kind == "plain" or (self._over_fp8 and kind != "nvfp4"):
            if quantization.group_of(matrix.module, routed=routed).kind == "plain":
                return None
            if kind == "plain":
                return "has it quantized, and does not exempt it"
        if not quantization.method:
            return "has no quantization_config"
        if quantization.unread_format(matrix.module):
            return None  # for all that labkit knows, it is stored so
        groups = quantization.groups_for(matrix.module, kind)
        if not groups or quantization.packing not in _PACKINGS_OF.get(writer, (quantization.packing,)):
            return f"declares {self.summary}"
        if groups[0].skipped and groups[0].skipped.has(matrix.module):
            return "lists it among the modules that are not quantized"
        # Under fp8 the table is ModelOpt's, which has a declaration of its own.
        if len(groups) < len(quantization.groups) and quantization.method != "fp8":
            nearest = min(quantization.groups, key=lambda group: group.distance(matrix.module))
            if nearest.targets and nearest.distance(matrix.module) < groups[0].distance(matrix.module):
                return f"gives it {nearest.kind} weights"
        if kind == "fp8" and all(bool(group.block) != (form.format == "fp8-block") for group in groups):
            return "gives no block size" if form.format == "fp8-block" else "gives it a scale for each block"
        if (
            kind in SCALE_BLOCKS
            and self._group_sizes
            and SCALE_BLOCKS[kind] not in self._group_sizes
            and not groups[0].targets
        ):
            return f"gives groups of {min(self._group_sizes)}, not {SCALE_BLOCKS[kind]}"
        if routed and kind not in _EXPERT_DTYPES.get(self._expert_dtype, (kind,)):
            return f"has expert_dtype {self._expert_dtype}"
        bits = 8 if "8" in form.format else 4
        stated = {group.bits for group in groups} if kind == "int" else self._float_bits
        if stated and not stated & {0, bits}:
            return f"gives {min(stated)} bits, not {bits}"
        return self._about_scales(matrix, form, [group.block for group in groups if group.block])

    def _about_scales(self, matrix: Matrix, form: Form, stated: Sequence[tuple[int, int]]) -> str | None:
        """The loader sizes blocks by one file, or by save_moe's own notes, so it does not hold the others to them."""
        kind = kind_of(form.format)
        if kind == "int" or form.format == "fp8-block":
            assert form.block is not None
            if stated and _within(matrix, form.block) not in [_within(matrix, each) for each in stated]:
                return f"gives groups of {stated[0][1]}" if kind == "int" else f"gives blocks of {list(stated[0])}"
        elif kind == "fp8" and self.quantization.method == "compressed-tensors" and matrix.rows > 1:
            agrees = self._strategies & {"", form.format.removeprefix("fp8-")}
            return None if agrees else f"has the strategy {min(self._strategies)}"
        return None

    def about_integers(self, matrix: Matrix, form: Form) -> Iterator[Contradiction]:
        """Engines go by the config on whether to read g_idx and the zero points, and how."""
        if kind_of(form.format) != "int" or not (groups := self.quantization.groups_for(matrix.module, "int")):
            return
        assert form.block is not None
        group = groups[0]
        order = "g_idx" if "qweight" in matrix.pieces else "weight_g_idx"
        if order not in matrix.pieces:
            if group.act_order:
                field = "desc_act true" if order == "g_idx" else "actorder group"
                yield Contradiction(matrix, order, f"{self.name} has {field}")
        elif group.act_order is False and (np.diff(matrix[order].read().numpy()) < 0).any():
            message = f"It shuffles the columns, but {self.name} has desc_act false, so engines ignore it"
            yield Contradiction(matrix, order, message)
        zeros = "qzeros" if "qweight" in matrix.pieces else "weight_zero_point"
        if zeros in matrix.pieces:
            yield from self._about_zeros(matrix, zeros, int(form.format.removeprefix("int")), group.symmetric)
        elif group.symmetric is False:
            yield Contradiction(matrix, zeros, f"{self.name} has symmetric false")

    def _about_zeros(self, matrix: Matrix, suffix: str, bits: int, symmetric: bool | None) -> Iterator[Contradiction]:
        is_gptq = suffix == "qzeros" and self.quantization.packing == "gptq"
        if not (symmetric or is_gptq) or matrix.rows * bits % WORD_BITS:  # a last word's padding may be anything
            return
        stored = matrix[suffix].read().numpy()
        ones = sum(1 << shift for shift in range(0, WORD_BITS, bits))
        minus_one = is_gptq and self.quantization.zeros_minus_one
        usual, other = (ones * (2 ** (bits - 1) - less) for less in (minus_one, not minus_one))
        if stored.dtype == np.int8:  # not packed, and signed
            words, usual = stored.view(np.uint8), 0
        else:
            words = stored.view(np.uint32)
        if is_gptq and (words == other).all():
            version = f"Every word is {other:#010x}, as in symmetric GPTQ v{1 + minus_one}"
            message = f"{version}, but by {self.name} it is v{2 - minus_one}: each weight would be one step off"
            yield Contradiction(matrix, suffix, message, (0,) * words.ndim)
        elif symmetric and (words != usual).any():
            at = tuple(np.argwhere(words != usual)[0].tolist())
            held = f"It holds {words[at]:#010x} at {list(at)}"
            message = f"{held}, but by {self.name} the weights are symmetric and every word is {usual:#010x}"
            yield Contradiction(matrix, suffix, message, at)

    def about_gptq_version(self, stack: Sequence[tuple[Matrix, Form]]) -> Iterator[Contradiction]:
        """Asymmetric zero points look the same in both versions, but the wrong one moves the weights' mean."""
        if self.quantization.packing != "gptq":
            return
        minus_one = self.quantization.zeros_minus_one
        for matrix, form in stack[:_MATRICES_AVERAGED]:
            groups = self.quantization.groups_for(matrix.module, "int")
            if form.format != "int4" or "qzeros" not in matrix.pieces or not groups or groups[0].symmetric:
                return
            codes, zeros = (_mean_field(matrix[suffix].read()) for suffix in ("qweight", "qzeros"))
            if abs(codes - zeros - (not minus_one)) > _NEARLY_ONE_STEP:  # the mean by the other version
                return
        for matrix, _ in stack[:1]:
            read = f"As GPTQ v{2 - minus_one}, which {self.name} declares, the weights average a whole step off zero"
            yield Contradiction(matrix, "qzeros", f"{read}: they are v{1 + minus_one}", kind="zero-point-off-by-one")


def declarations_in(name: str, quantization: Quantization, config: Config) -> list[Declaration]:
    """NVIDIA's conversion of an FP8 release adds ModelOpt's fields to the release's own, in one object."""
    settings, parts = quantization.settings, [quantization]
    if quantization.method == "fp8" and (settings.has("quant_algo") or settings.has("moe_quant_algo")):
        release = {field: value for field, value in settings.values.items() if field not in _MODELOPT_ALONE}
        conversion = {field: value for field, value in settings.values.items() if field in _MODELOPT_FIELDS}
        both = (release, conversion | {"quant_method": "modelopt"})
        parts = [read_quantization(Config(settings.where, values), Config("", {})) for values in both]
    is_fp8 = config.section("quantization_config").word("quant_method", "") == "fp8"
    known = (part for part in parts if part.method != MIXED_METHOD)
    return [Declaration(name, part, over_fp8=is_fp8 and part.method == "modelopt") for part in known]


def require_as_declared(checkpoint: Checkpoint, stack: Sequence[tuple[Matrix, Form, str]]) -> None:
    """For the loader: one role's matrices, each with its form and its writer."""
    is_plain = all(kind_of(form.format) == "plain" for _, form, _ in stack)
    if checkpoint.additions.values or (is_plain and not checkpoint.config.has("quantization_config")):
        return  # save_moe's own notes say more than its config can, and no side file is fetched for plain weights
    for declaration in declarations_in("the config", checkpoint.quantization, checkpoint.config):
        for matrix, form, _ in stack:
            for contradiction in declaration.about_integers(matrix, form):
                raise contradiction.refusal()
        for contradiction in declaration.about_gptq_version([(matrix, form) for matrix, form, _ in stack]):
            raise contradiction.refusal()
        for matrix, form, writer in stack:
            if says := declaration.about_format(matrix, form, writer):
                message = f"{matrix.module} is stored as {form.format}, but the config {says}"
                advice = "labkit goes by the tensors, and an engine would not. `labkit inspect` lists all of these"
                warnings.warn(f"{printable(message)}: {advice}", stacklevel=2)
                return


def _mean_field(words: torch.Tensor) -> float:
    return float(split_words(words, 4).numpy().mean())


def _within(matrix: Matrix, block: tuple[int, int]) -> tuple[int, int]:
    """Blocks that reach past the matrix's edge all mean the same."""
    rows, columns = block
    return min(rows, matrix.rows), matrix.columns if columns == WHOLE_ROW else min(columns, matrix.columns)
