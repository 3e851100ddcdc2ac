"""Checks of the config against the tensors. labkit's loader takes formats from the tensors, engines from the config."""

import fnmatch
import re

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.config import Config
from ...checkpoints.matrices import Matrix
from ...checkpoints.quantization import (
    MIXED_METHOD,
    SIDE_FILES,
    WHOLE_ROW,
    Quantization,
    Rule,
    kind_of,
    read_quantization,
)
from ...checkpoints.refusals import UnknownFormat
from ...checkpoints.schemes import INPUT_SCALES, Detected
from ...errors import LabkitError
from ...formats import mxfp4, nvfp4
from .findings import Findings, codes_of

_SKIP_LISTS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_MODELOPT_ALONE = ("ignore", "exclude_modules", "group_size", "config_groups")
_MODELOPT_FIELDS = (*_MODELOPT_ALONE, "quant_algo", "moe_quant_algo", "quantized_layers")
_METHODS_OF = {
    "ModelOpt": ("modelopt", "fp8"),
    "compressed-tensors": ("compressed-tensors",),
    "GPTQ": ("gptq",),
    "AWQ": ("awq",),
    "gpt-oss": ("mxfp4",),
}
_FP4_BLOCKS = {"nvfp4": nvfp4.BLOCK, "mxfp4": mxfp4.BLOCK}
_EXPERT_DTYPES = {"fp4": ("mxfp4", "nvfp4"), "fp8": ("fp8", "nvfp4")}  # NVIDIA's conversions keep DeepSeek's field


class Declaration:
    """What one config file says about quantization."""

    def __init__(self, name: str, quantization: Quantization, expert_dtype: str, *, over_fp8: bool = False) -> None:
        """`over_fp8` is for ModelOpt's fields in a release that was FP8 already: they are about what it converted."""
        self.name = name
        self.quantization = quantization
        self._expert_dtype = expert_dtype
        self._over_fp8 = over_fp8
        settings = quantization.settings
        groups = [group.section("weights") for group in settings.sections("config_groups").values()]
        self._group_sizes = {each.integer("group_size", 0, least=-1) for each in (settings, *groups)} - {0}
        self._kinds = {rule.kind for rule in quantization.rules}
        self._fp8_blocks = {bool(rule.block) for rule in quantization.rules if rule.kind == "fp8"}
        self._strategies = {group.word("strategy", "") for group in groups}
        # ModelOpt gives bits beside quant_algo, which alone made the rules.
        one_algorithm = quantization.method == "modelopt" and settings.word("quant_algo", "") != "mixed_precision"
        self._float_bits = {group.integer("num_bits", 0) for group in groups if one_algorithm}
        overrides = settings.section("dynamic").values
        self._skipped = [entry for field in _SKIP_LISTS for entry in settings.strings(field)]
        self._skipped += [f"re:{pattern[2:]}" for pattern in overrides if pattern.startswith("-:")]
        self._skip_names = set(self._skipped)
        self._skip_pattern = _one_pattern(settings, self._skipped)
        # None where the file does not say, or says it module by module.
        uniform = not any(overrides.values())
        stated = {_stated(each, "symmetric") for each in groups} or {_stated(settings, "sym")}
        self.symmetric = stated.pop() if uniform and len(stated) == 1 else None
        self.act_order = _stated(settings, "desc_act") if uniform else None

    def contradiction(self, detected: Detected) -> str | None:
        """What the file says that this matrix is not, worded to follow the file's name."""
        matrix, format = detected.matrix, detected.form.format
        kind, method = kind_of(format), self.quantization.method
        if kind == "plain":
            return "has it quantized" if matrix.expert is not None and self._covers(matrix.module) else None
        if self._over_fp8 and kind != "nvfp4" and not self._covers(matrix.module):
            return None
        if not method:
            return "has no quantization_config"
        if kind not in self._kinds or method not in _METHODS_OF.get(detected.scheme.writer, (method,)):
            return f"declares {self.summary}"
        if self._skips(matrix.module):
            return "lists it among the modules that are not quantized"
        if kind == "fp8" and (format == "fp8-block") not in self._fp8_blocks:
            return "gives no block size" if format == "fp8-block" else "gives it a scale for each block"
        if kind in _FP4_BLOCKS and self._group_sizes and _FP4_BLOCKS[kind] not in self._group_sizes:
            return f"gives groups of {min(self._group_sizes)}, not {_FP4_BLOCKS[kind]}"
        if matrix.expert is not None and kind not in _EXPERT_DTYPES.get(self._expert_dtype, (kind,)):
            return f"has expert_dtype {self._expert_dtype}"
        return self._other_bits(detected, kind) or self._other_scales(detected, kind)

    def _other_bits(self, detected: Detected, kind: str) -> str | None:
        if kind == "int":
            held = int(detected.form.format.removeprefix("int"))
            stated = {rule.bits for rule in self.quantization.rules if rule.kind == kind}
        else:
            held = 8 if kind == "fp8" else 4
            stated = self._float_bits
        return None if not stated or stated & {0, held} else f"gives {min(stated)} bits, not {held}"

    def _other_scales(self, detected: Detected, kind: str) -> str | None:
        """The loader sizes blocks by one file, or by save_moe's own notes, so it does not hold the others to them."""
        matrix, (format, block) = detected.matrix, detected.form
        if kind == "int" or format == "fp8-block":
            stated = [rule.block for rule in self.quantization.rules if rule.kind == kind and rule.block]
            if block and stated and _within(matrix, block) not in {_within(matrix, each) for each in stated}:
                return f"gives groups of {stated[0][1]}" if kind == "int" else f"gives blocks of {list(stated[0])}"
        elif kind == "fp8" and self.quantization.method == "compressed-tensors" and matrix.rows > 1:
            agrees = self._strategies & {"", format.removeprefix("fp8-")}
            return None if agrees else f"has the strategy {min(self._strategies)}"
        return None

    @property
    def summary(self) -> str:
        settings = self.quantization.settings
        details = [settings.values.get(field) for field in ("quant_algo", "moe_quant_algo", "format")]
        return " ".join([self.quantization.method, *(str(detail) for detail in details if detail)]) or "none"

    def _skips(self, module: str) -> bool:
        return module in self._skip_names or bool(self._skip_pattern and self._skip_pattern.match(module))

    def _covers(self, module: str) -> bool:
        """Engines match skip lists in different ways, so the loosest reading is taken."""
        if self.quantization.settings.has("modules_in_block_to_quantize"):
            return False
        aimed_at = any(rule.distance(module) < 2 for rule in self.quantization.rules)
        return aimed_at and not self._skips(module) and not any(entry in module for entry in self._skipped)


def read_declarations(checkpoint: Checkpoint, findings: Findings) -> list[Declaration]:
    """The config's, and that of any side file: some engines read one, and some the other."""
    source, config = checkpoint.source, checkpoint.config
    files = {"config.json": (config.section("quantization_config"), "")} if config.has("quantization_config") else {}
    for name, method in SIDE_FILES.items():
        if (not files or source.is_at_hand(name)) and source.first_of(name):
            with findings.catching("broken-file", "", shard=name):
                files[name] = source.read_config(name), method
    declarations = []
    expert_dtype = config.word("expert_dtype", config.section("quantization_config").word("expert_dtype", ""))
    is_fp8 = config.section("quantization_config").word("quant_method", "") == "fp8"
    for name, (settings, method) in (files or {"config.json": (Config("", {}), "")}).items():
        with findings.catching("config-mismatch", "", shard=name):
            try:
                layers = [read_quantization(each, Config("", {}), method) for each in _layers_of(settings)]
            except UnknownFormat as error:
                findings.not_checked.append(str(error))
                continue
            for quantization in layers:
                if quantization.method != MIXED_METHOD:
                    over_fp8 = is_fp8 and quantization.method == "modelopt"
                    declarations.append(Declaration(name, quantization, expert_dtype, over_fp8=over_fp8))
    return declarations


def _layers_of(settings: Config) -> list[Config]:
    """NVIDIA's conversion of an FP8 release adds ModelOpt's fields to the release's own, in one object."""
    if settings.word("quant_method", "") != "fp8" or not (settings.has("quant_algo") or settings.has("moe_quant_algo")):
        return [settings]
    release = {name: value for name, value in settings.values.items() if name not in _MODELOPT_ALONE}
    conversion = {name: value for name, value in settings.values.items() if name in _MODELOPT_FIELDS}
    return [Config(settings.where, release), Config(settings.where, conversion | {"quant_method": "modelopt"})]


def check_declarations(detected: Detected, declarations: list[Declaration], findings: Findings) -> None:
    matrix = detected.matrix
    for declaration in declarations:
        if contradiction := declaration.contradiction(detected):
            message = f"It is stored as {detected}, but {declaration.name} {contradiction}."
            findings.about(matrix, codes_of(matrix), "config-mismatch", message)
            return


def check_for_input_scale(detected: Detected, declarations: list[Declaration], findings: Findings) -> None:
    """Whichever asks for one: what the loader goes by, or a file that only engines read."""
    matrix, kind = detected.matrix, kind_of(detected.form.format)
    if kind == "plain" or matrix.any_of(*INPUT_SCALES):
        return

    def likeliest_rule(quantization: Quantization) -> Rule:
        return next(iter(quantization.rules_for(matrix.module, kind)), Rule(kind))

    loaders_rule = likeliest_rule(matrix.checkpoint.quantization)
    rules = {"the config": loaders_rule}
    # ModelOpt has no word for dynamic NVFP4, so there only save_moe's own notes can tell.
    if loaders_rule.activations != "nvfp4":
        rules |= {each.name: likeliest_rule(each.quantization) for each in declarations}
    for name, rule in rules.items():
        if rule.static:
            suffix = "input_global_scale" if "weight_global_scale" in matrix.pieces else "input_scale"
            findings.missing(matrix, suffix, f"{name} asks for static {rule.activations} activations")
            return


def _within(matrix: Matrix, block: tuple[int, int]) -> tuple[int, int]:
    """Blocks that reach past the matrix's edge all mean the same."""
    rows, columns = block
    return min(rows, matrix.rows), matrix.columns if columns == WHOLE_ROW else min(columns, matrix.columns)


def _one_pattern(settings: Config, skipped: list[str]) -> re.Pattern[str] | None:
    patterns = [entry[3:] for entry in skipped if entry.startswith("re:")]
    patterns += [fnmatch.translate(entry) for entry in skipped if "*" in entry and not entry.startswith("re:")]
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns)) if patterns else None
    except re.error as error:
        raise LabkitError(f"{settings.where}: a skipped module is not a regular expression: {error}") from None


def _stated(settings: Config, field: str) -> bool | None:
    return settings.flag(field) if settings.has(field) else None
