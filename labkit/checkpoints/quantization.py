"""What a config says about quantization, in one form for all writers.

Each matrix's own tensors decide its format. The config adds what they cannot tell: bits, the size of a block or group,
the zero convention, and how activations are quantized. Where there are no tensors, `declared` goes by it alone.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from ..errors import LabkitError
from ..formats import mx, nvfp4
from ..spec import CHOICES
from .config import Config, UnknownFormat

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
WHOLE_ROW = -1
MIXED_METHOD = "labkit-mixed"  # save_moe's, for formats that no one writer puts together
MODELOPT_SKIP_LISTS = ("ignore", "exclude_modules")

_WHOLE_TENSOR = 0
_FP8_SKIP_LISTS = ("ignored_layers", "modules_to_not_convert")
_FP8_GROUP_UNDER_MXFP4 = 128

# A writer may rename these after it has listed the modules.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|backbone|thinker|transformer)\.)+")
_BLOCK_NAMES = re.compile(r"\.(?:ffn|block_sparse_moe|mixer|feed_forward)\.")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_BY_NAME, _BY_PATTERN, _BY_DEFAULT, _ELSEWHERE = range(4)  # how a group targets a module. The first wins


class Form(NamedTuple):
    """What matrices must have in common to be stacked."""

    format: str
    block: tuple[int, int] | None = None  # the rows and columns under one scale, where the format leaves that open


class Modules:
    """A config's list of modules: names, shell wildcards, and regular expressions after `re:`."""

    def __init__(self, entries: Iterable[str] = (), where: str = "") -> None:
        entries = list(entries)
        plain = [_canonical(entry) for entry in entries if not entry.startswith("re:")]
        self._names = {entry for entry in plain if "*" not in entry}
        self._wildcards = _one_pattern([fnmatch.translate(entry) for entry in plain if "*" in entry], where)
        self._expressions = [_one_pattern([entry[3:]], where) for entry in entries if entry.startswith("re:")]

    def has(self, module: str) -> bool:
        """By every engine's reading."""
        return (bool(self._names) and _canonical(module) in self._names) or self.matches(module)

    def mentions(self, module: str) -> bool:
        """By the loosest reading, which takes a name for a substring. But gate is not gate_proj, nor layer 1 10."""
        name = _canonical(module)
        found = (name.partition(entry)[2] for entry in self._names if entry and entry in name)
        return self.matches(module) or any(not re.match(r"_proj|\d", rest) for rest in found)

    def names_above(self, module: str) -> bool:
        """The module's own name, or that of one which holds it."""
        return bool(self._names) and not self._names.isdisjoint(
            accumulate(_canonical(module).split("."), "{}.{}".format)
        )

    def matches(self, module: str) -> bool:
        if self._wildcards and (self._wildcards.match(module) or self._wildcards.match(_canonical(module))):
            return True
        return any(expression and expression.match(module) for expression in self._expressions)


@dataclass(frozen=True)
class ConfigGroup:
    """How some modules were quantized. The term is compressed-tensors'."""

    kind: str  # of the weights: fp8, nvfp4, mxfp4, mxfp8, int or plain
    activations: str = "none"  # one of the spec's, or else the file's words for one that labkit lacks
    static: bool = False  # whether the activations' scale is stored
    bits: int = 0  # of integers
    block: tuple[int, int] | None = None  # FP8's block, or (1, group size) for integers
    per_channel: bool = False  # of FP8 without blocks
    symmetric: bool | None = None  # of integers. This and the next two are None where the file does not say
    act_order: bool | None = None
    input_group: int | None = None  # how many activations share a dynamic FP8 scale
    unread: str = ""  # the weights' format in the file's words, if it is one that labkit does not read
    targets: Modules | None = None  # None for every module that no other group targets
    skipped: Modules | None = None
    routed_only: bool = False

    def distance(self, module: str) -> int:
        if self.targets is None:
            return _BY_DEFAULT
        if self.targets.names_above(module):
            return _BY_NAME
        return _BY_PATTERN if self.targets.matches(module) else _ELSEWHERE

    def aims_at(self, module: str) -> bool:
        return self.distance(module) != _ELSEWHERE

    def unmodelled(self, format: str, block: tuple[int, int] | None, columns: int | None = None) -> str:
        """The activations that it asks for, if a layer with such weights cannot quantize them so.

        A layer's dynamic FP8 scales follow the weights' K-blocks, and are otherwise per token.
        """
        if self.activations not in CHOICES["activations"]:
            return self.activations
        if self.activations != "fp8" or self.static or self.input_group is None:
            return ""
        ours = {"fp8-block": block and block[1], "mxfp4": _FP8_GROUP_UNDER_MXFP4}.get(format) or WHOLE_ROW
        sizes = {WHOLE_ROW if columns and size >= columns else size for size in (ours, self.input_group)}
        unit = {_WHOLE_TENSOR: "tensor", WHOLE_ROW: "token"}.get(self.input_group, f"{self.input_group} values")
        return f"{format} weights with a dynamic FP8 scale per {unit} of the" if len(sizes) > 1 else ""


class Declared(NamedTuple):
    format: str | None  # None if the module is not quantized
    options: dict[str, Any]  # for `quantize`
    activations: str = "none"
    static: bool = False
    act_order: bool = False


@dataclass(frozen=True)
class Quantization:
    method: str
    packing: str  # the method whose tensors it writes. AutoRound has none of its own
    groups: tuple[ConfigGroup, ...]
    zeros_minus_one: bool  # GPTQ v1
    settings: Config  # as the file has them

    @property
    def where(self) -> str:
        return self.settings.where

    def declared(self, module: str, *, routed: bool) -> Declared:
        """How a module is quantized by the config alone. `routed` says that it is a routed expert's."""
        group = self.group_of(module, routed=routed)
        if group.unread:
            raise UnknownFormat(f"{self.where} gives {module} the format {group.unread}, which labkit does not read")
        if group.kind == "plain":
            return Declared(None, {})
        options: dict[str, Any] = {}
        format = group.kind
        if group.kind == "int":
            format = f"int{group.bits}"
            options = {"group_size": (group.block or (1, WHOLE_ROW))[1], "symmetric": group.symmetric is not False}
        elif group.kind == "fp8":
            format = "fp8-block" if group.block else "fp8-channel" if group.per_channel else "fp8-tensor"
            options = {"block": group.block} if group.block else {}
        if asked := group.unmodelled(format, group.block):
            raise UnknownFormat(f"{self.where} asks for {asked} activations in {module}, which labkit does not model")
        shuffled = bool(group.act_order) and options.get("group_size", WHOLE_ROW) != WHOLE_ROW
        return Declared(format, options, group.activations, group.static, shuffled)

    def likeliest(self, names: Iterable[str]) -> str:
        """Of the names that a module may have had for the writer, the one that most of the config's lists know."""
        lists = [each for group in self.groups for each in (group.targets, group.skipped) if each]
        return max(names, key=lambda name: sum(each.mentions(name) for each in lists))

    def group_of(self, module: str, *, routed: bool) -> ConfigGroup:
        """The one that an engine would build the module by. Skip lists are read loosely, as some engines do."""
        for group in sorted(self.groups, key=lambda group: group.distance(module)):
            applies = group.aims_at(module) and (routed or not group.routed_only)
            if applies and not (group.skipped and group.skipped.mentions(module)):
                return group
        return ConfigGroup("plain")

    def groups_for(self, module: str, kind: str) -> list[ConfigGroup]:
        """For a matrix whose kind is known, the likeliest first. A writer may rename modules, so none is left out."""
        groups = [group for group in self.groups if group.kind == kind]
        return sorted(groups, key=lambda group: group.distance(module)) if len(groups) > 1 else groups

    def unread_format(self, module: str) -> str:
        """What the config gives this module, if labkit does not read that."""
        if not self._has_unread:
            return ""
        nearest = min(self.groups, key=lambda group: (group.distance(module), bool(group.unread)))
        return nearest.unread if nearest.aims_at(module) else ""

    @cached_property
    def _has_unread(self) -> bool:
        return any(group.unread for group in self.groups)


def read_quantization(
    settings: Config, additions: Config, default_method: str = "", expert_dtype: str = ""
) -> Quantization:
    """`expert_dtype` is DeepSeek's field, which lies outside the quantization_config."""
    settings = settings.section("quantization") if settings.has("quantization") else settings
    method = settings.word("quant_method", "modelopt" if settings.has("quant_algo") else default_method)
    method = "modelopt" if method.startswith("modelopt") else method.replace("_", "-").removeprefix("intel/")
    if method not in _READERS and settings.values:
        raise settings.unknown("quant_method", f"a quantizer that labkit reads: {', '.join(_READERS)}")
    if expert_dtype and settings.values:
        settings = Config(settings.where, {**settings.values, "expert_dtype": expert_dtype})
    groups = tuple(_READERS[method](settings)) if settings.values else ()
    packing, zeros_minus_one = _auto_round_packing(settings) if method == "auto-round" else (method, True)
    if method == "gptq":
        zeros_minus_one = _gptq_format(settings) == "gptq"
    return Quantization(method, packing, tuple(_saved_groups(additions)) or groups, zeros_minus_one, settings)


@cache
def kind_of(format: str) -> str:
    kinds = ("fp8", "nvfp4", "mxfp4", "mxfp8", "int")
    return next((kind for kind in kinds if format.startswith(kind)), "plain")


_MODELOPT_ALGORITHMS = {
    "nvfp4": ConfigGroup("nvfp4", "nvfp4", static=True),
    "w4a16_nvfp4": ConfigGroup("nvfp4"),
    "mxfp4": ConfigGroup("mxfp4", "mxfp4"),
    "w4a16_mxfp4": ConfigGroup("mxfp4"),
    "mxfp8": ConfigGroup("mxfp8", "mxfp8"),
    "fp8": ConfigGroup("fp8", "fp8", static=True),
    "fp8_per_channel_per_token": ConfigGroup("fp8", "fp8", per_channel=True),
    "fp8_pb_wo": ConfigGroup("fp8", block=(128, 128)),
    "fp8_pb": ConfigGroup("fp8", "fp8", block=(128, 128)),
}


def _modelopt(settings: Config) -> Iterator[ConfigGroup]:
    """Its config_groups only repeat quant_algo, and give activations to weight-only layers too."""
    skipped = _listed(settings, *MODELOPT_SKIP_LISTS)
    modules = defaultdict(list)
    for module, layer in settings.sections("quantized_layers").items():
        modules[layer.word("quant_algo", ""), layer.integer("group_size", 0, least=WHOLE_ROW)].append(module)
    # An algorithm that is unknown here may well be the attention's alone.
    for (algorithm, size), names in modules.items():
        yield replace(_modelopt_group(algorithm, size), targets=Modules(names, settings.where), skipped=skipped)
    for field in ("moe_quant_algo", "quant_algo"):
        algorithm = settings.word(field, "mixed_precision")
        if algorithm in _MODELOPT_ALGORITHMS:
            group = _modelopt_group(algorithm, settings.integer("group_size", 0, least=WHOLE_ROW))
            yield replace(group, skipped=skipped, routed_only=field == "moe_quant_algo")
        elif algorithm != "mixed_precision":
            raise settings.unknown(field, f"one of {', '.join(_MODELOPT_ALGORITHMS).upper()}, MIXED_PRECISION")


def _modelopt_group(algorithm: str, size: int) -> ConfigGroup:
    group = _MODELOPT_ALGORITHMS.get(algorithm) or ConfigGroup("unknown", unread=algorithm.upper())
    return replace(group, block=(size, size)) if group.block and size > 0 else group


def _fp8(settings: Config) -> Iterator[ConfigGroup]:
    settings.not_null("activation_scheme")
    dynamic = "fp8-ue8m0" if settings.word("scale_fmt", "") == "ue8m0" else "fp8"
    scheme = settings.word("activation_scheme", "dynamic")
    activations = {"dynamic": dynamic, "static": "fp8"}.get(scheme, f"activation_scheme {scheme!r} for its")
    converted = list(_modelopt(settings))  # NVIDIA's conversions of FP8 releases stay under this method
    skipped = _listed(settings, *_FP8_SKIP_LISTS, *(() if converted else MODELOPT_SKIP_LISTS))
    yield from converted
    targets = None if settings.word("expert_dtype", "") == "fp4" else Modules()  # DeepSeek-V4's experts
    yield ConfigGroup("mxfp4", "fp8-ue8m0", targets=targets, skipped=skipped, routed_only=True)
    block = settings.block("weight_block_size", None)
    yield ConfigGroup("fp8", activations, scheme == "static", block=block, skipped=skipped)


def _mxfp8(settings: Config) -> Iterator[ConfigGroup]:
    """MiniMax's name for ModelOpt's layout."""
    yield from _modelopt(settings)
    yield ConfigGroup("mxfp8", "mxfp8", skipped=_listed(settings, *_FP8_SKIP_LISTS, *MODELOPT_SKIP_LISTS))


def _mxfp4(settings: Config) -> Iterator[ConfigGroup]:
    """gpt-oss's."""
    yield ConfigGroup("mxfp4", skipped=_listed(settings, *_FP8_SKIP_LISTS), routed_only=True)


def _compressed_tensors(settings: Config) -> Iterator[ConfigGroup]:
    if settings.values.get("transform_config"):
        raise settings.unknown("transform_config", "none, as labkit does not apply rotations to the activations")
    if "marlin" in settings.word("format", ""):
        raise settings.unknown("format", "weights that are not repacked for Marlin")
    skipped = _listed(settings, "ignore")
    for section in settings.sections("config_groups").values():
        group = _compressed_weights(section.section("weights"), section.word("format", settings.word("format", "")))
        targets = section.strings("targets")
        by_class = not targets or any(re.fullmatch(r"\w*(Linear|Expert|MLP|Mo[Ee])\w*", each) for each in targets)
        group = replace(group, targets=None if by_class else Modules(targets, section.where), skipped=skipped)
        if section.has("output_activations"):
            group = replace(group, activations="quantized output")
        elif section.section("input_activations").values:
            group = _with_compressed_inputs(group, section.section("input_activations"))
        yield group


def _compressed_weights(weights: Config, layout: str) -> ConfigGroup:
    if not weights.values:
        return ConfigGroup("plain")
    element = "nvfp4" if layout.startswith("nvfp4") else _element(weights)
    strategy = weights.word("strategy", "group")
    size = _group_size(weights, WHOLE_ROW) if strategy not in ("channel", "tensor") else WHOLE_ROW
    group = ConfigGroup(kind_of(element))
    if group.kind == "int":
        order = weights.values.get("actorder")  # "weight" and "static" leave no trace on disk
        group = replace(group, bits=weights.integer("num_bits", 8), block=(1, size))
        group = replace(
            group, symmetric=_stated(weights, "symmetric"), act_order=order in ("group", "dynamic", True) or None
        )
        is_read = group.bits in (4, 8) and strategy != "block"
    elif group.kind == "fp8":
        group = replace(group, block=weights.block("block_structure", None), per_channel=strategy == "channel")
        is_read = size == WHOLE_ROW
    else:
        is_read = group.kind != "plain"
    return group if is_read else replace(group, unread=f"{element} {layout}".strip())


def _with_compressed_inputs(group: ConfigGroup, inputs: Config) -> ConfigGroup:
    element, strategy = _element(inputs), inputs.word("strategy", "")
    static = inputs.values.get("dynamic") is not True  # NVFP4's "local" is for its block scales alone
    if not inputs.flag("symmetric", True):
        element = f"asymmetric {element}"
    elif element == "int8" and strategy not in ("", "tensor" if static else "token"):
        element = f"{'static' if static else 'dynamic'} per-{strategy} int8"
    elif element.startswith("mx") and static:
        element = f"static {element}"
    sizes = {"tensor": _WHOLE_TENSOR, "token": WHOLE_ROW, "group": _group_size(inputs, WHOLE_ROW)}
    return replace(group, activations=element, static=static, input_group=sizes.get(strategy))


def _element(arguments: Config) -> str:
    name = f"{arguments.word('type', 'int')}{arguments.integer('num_bits', 8)}"
    in_mx_blocks = _group_size(arguments, nvfp4.BLOCK) == mx.BLOCK
    if name == "float4":
        return "mxfp4" if in_mx_blocks else "nvfp4"
    if name == "float8":
        return "mxfp8" if in_mx_blocks and arguments.word("scale_dtype", "").endswith("uint8") else "fp8"
    return name


def _gptq(settings: Config) -> Iterator[ConfigGroup]:
    if settings.flag("is_marlin_format", False):
        raise settings.unknown("is_marlin_format", "weights that are not repacked for Marlin")
    _require_bits(settings, 4, 8)
    dynamic = settings.section("dynamic")
    skipped = Modules((f"re:{pattern[2:]}" for pattern in dynamic.values if pattern.startswith("-:")), dynamic.where)
    for pattern, changes in dynamic.values.items():
        if not pattern.startswith("-:") and changes:
            own = Config(dynamic.where, {**settings.values, **dynamic.section(pattern).values})
            targets = Modules([f"re:{pattern.removeprefix('+:')}"], dynamic.where)
            yield replace(_integers(own), targets=targets, skipped=skipped)
    yield replace(_integers(settings), targets=_gptq_targets(settings), skipped=skipped)


def _gptq_targets(settings: Config) -> Modules | None:
    """The field lists parts of names, in one list or in a list of them."""
    listed = settings.values.get("modules_in_block_to_quantize")
    if not isinstance(listed, list) or not listed:
        return None
    names = [name for each in listed for name in (each if isinstance(each, list) else [each])]
    return Modules(f"*{name}" for name in names)


def _gptq_format(settings: Config) -> str:
    field = settings.spelling("checkpoint_format", "format")
    if settings.word(field, "gptq") not in ("gptq", "gptq_v2"):
        raise settings.unknown(field, "gptq or gptq_v2, and not weights repacked for one kernel")
    return settings.word(field, "gptq")


def _awq(settings: Config) -> Iterator[ConfigGroup]:
    field = settings.spelling("version", "format")
    if settings.word(field, "gemm") != "gemm":
        raise settings.unknown(field, "gemm, the only AWQ packing that labkit reads")
    _require_bits(settings, 4)
    group = _integers(settings)
    symmetric = False if settings.flag("zero_point", True) else None
    yield replace(group, symmetric=symmetric, act_order=None, skipped=_listed(settings, "modules_to_not_convert"))


def _auto_round(settings: Config) -> Iterator[ConfigGroup]:
    """extra_config has the settings of single modules, by name or by a regular expression that is searched for."""
    for field in ("rotation_config", "spinquant_config"):
        if settings.values.get(field):
            raise settings.unknown(field, "none, as labkit does not apply rotations to the activations")
    modules = defaultdict(list)
    for name, changes in settings.sections("extra_config").items():
        group = _auto_round_group(Config(changes.where, {**settings.values, **changes.values}))
        modules[group].append(f"re:.*(?:{name})" if re.search(r"[*+?^$()\[\]{}|\\]", name) else name)
    for group, names in modules.items():
        yield replace(group, targets=Modules(names, settings.where))
    field = "block_name_to_quantize"
    text = settings.values.get(field)
    blocks = text.split(",") if isinstance(text, str) else settings.strings(field)
    # A pattern, so that the modules of extra_config come first.
    targets = Modules(f"{block.strip()}.*" for block in blocks) if blocks else None
    yield replace(_auto_round_group(settings), targets=targets)


def _auto_round_group(settings: Config) -> ConfigGroup:
    weights, inputs = (_auto_round_element(settings, prefix) for prefix in ("", "act_"))
    group = ConfigGroup(kind_of(weights), unread="" if weights == "none" or kind_of(weights) != "plain" else weights)
    if weights == "none":
        return group
    if group.kind == "int":
        group = _integers(settings)
        inputs = inputs if inputs == "none" else f"AutoRound's {inputs}"
    elif group.kind == "fp8" and isinstance(settings.values.get("group_size"), list):
        group = replace(group, block=settings.block("group_size"))
    elif group.kind == "fp8":
        group = replace(group, per_channel=settings.integer("group_size", 0, least=WHOLE_ROW) == WHOLE_ROW)
    static = inputs == "nvfp4" or (inputs == "fp8" and not settings.flag("act_dynamic", True))
    size = settings.integer("act_group_size", None, least=WHOLE_ROW) if inputs == "fp8" else None
    return replace(group, activations=inputs, static=static, input_group=size)


def _auto_round_element(settings: Config, prefix: str) -> str:
    bits = settings.integer(f"{prefix}bits", 16 if prefix else 4)
    name = settings.word(f"{prefix}data_type", "int")
    family = next((each for each in ("mx_fp", "nv_fp", "fp", "int") if name.startswith(each)), f"{name} of ")
    return "none" if bits >= 16 else f"{family.replace('_', '')}{bits}"


def _auto_round_packing(settings: Config) -> tuple[str, bool]:
    """Whose tensors it writes, and whether zero points are stored less one. Old releases called the field backend."""
    name = settings.word(settings.spelling("packing_format", "backend"), "auto_round:auto_gptq")
    if kind_of(_auto_round_element(settings, "")) != "int":
        return "compressed-tensors", False
    return "awq" if "awq" in name else "gptq", "gptq" in name and "gptqmodel" not in name


def _saved_groups(additions: Config) -> Iterator[ConfigGroup]:
    for modules, saved in additions.sections("matrices").items():
        format = saved.word("format")
        yield ConfigGroup(
            kind_of(format),
            saved.word("activations"),
            saved.flag("static"),
            bits={"int4": 4, "int8": 8}.get(format, 0),
            block=saved.block("block", None),
            per_channel=format == "fp8-channel",
            targets=Modules([modules]),
        )


def _integers(settings: Config) -> ConfigGroup:
    """From GPTQ's fields, which AWQ and AutoRound have too."""
    bits = settings.integer("bits", 4)
    return ConfigGroup(
        "int",
        bits=bits,
        block=(1, _group_size(settings, 128)),
        symmetric=_stated(settings, "sym"),
        act_order=_stated(settings, "desc_act"),
        unread="" if bits in (4, 8) else f"int{bits}",
    )


def _require_bits(settings: Config, *allowed: int) -> None:
    if settings.integer("bits", 4) not in allowed:
        raise settings.unknown("bits", " or ".join(map(str, allowed)))


def _group_size(settings: Config, default: int) -> int:
    return settings.integer("group_size", default, least=WHOLE_ROW) or WHOLE_ROW


def _stated(settings: Config, field: str) -> bool | None:
    return settings.flag(field) if settings.has(field) else None


def _listed(settings: Config, *fields: str) -> Modules:
    return Modules((entry for field in fields for entry in settings.strings(field)), settings.where)


@lru_cache(maxsize=16)  # each group asks about the same module in turn
def _canonical(module: str) -> str:
    above, dot, last = _BLOCK_NAMES.sub(".mlp.", _WRAPPERS.sub("", module)).rpartition(".")
    return above + dot + _PROJECTIONS.get(last, last)


def _one_pattern(patterns: list[str], where: str) -> re.Pattern[str] | None:
    try:
        return re.compile("|".join(patterns)) if patterns else None
    except re.error as error:
        raise LabkitError(f"{where}: {error.pattern!r} is not a regular expression: {error}") from None


# A quantizer that lays out its tensors as another does also needs its `packing` in `read_quantization`.
_READERS: dict[str, Callable[[Config], Iterable[ConfigGroup]]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    MIXED_METHOD: lambda settings: [],
}


# Writing a quantization_config, as the usual writer of each format does.

# In compressed-tensors' words. It has none for NVFP4 activations beside these weights.
_MX_BLOCKS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INPUT_ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: {"type": "float", "num_bits": 8} for name in ("fp8", "fp8-ue8m0")},
    "int8": {"type": "int", "num_bits": 8},
    "mxfp8": {"type": "float", "num_bits": 8, **_MX_BLOCKS},
    "mxfp4": {"type": "float", "num_bits": 4, **_MX_BLOCKS},
}


def quantization_config(
    form: Form, activations: str, static: bool, ignore: list[str], *, symmetric: bool = True
) -> dict[str, Any]:
    """For matrices of one quantized form. `ignore` names the modules that are left plain."""
    if form.format == "nvfp4":
        algorithm = "NVFP4" if activations == "nvfp4" else "W4A16_NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": ignore}
    if form.format in ("fp8-block", "fp8-tensor", "mxfp4"):
        block = (128, 128) if form.format == "mxfp4" else form.block
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if static else "dynamic",
            **({"weight_block_size": list(block)} if block else {}),
            **({"scale_fmt": "ue8m0"} if activations == "fp8-ue8m0" else {}),
            "modules_to_not_convert": ignore,
        }
    weights: dict[str, Any]
    if form.format == "fp8-channel":
        layout, weights = "float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}
    elif form.format == "mxfp8":
        layout, weights = "mxfp8-quantized", {"type": "float", "num_bits": 8, **_MX_BLOCKS}
    else:
        assert form.block is not None
        layout = "pack-quantized"
        weights = {"type": "int", "num_bits": int(form.format.removeprefix("int")), "symmetric": symmetric}
        size = form.block[1]
        weights |= {"strategy": "channel"} if size == WHOLE_ROW else {"strategy": "group", "group_size": size}
    is_fp8 = activations == "auto" and form.format == "fp8-channel"
    inputs = _INPUT_ACTIVATIONS.get("fp8" if is_fp8 else activations)
    if inputs is not None:
        inputs = {"strategy": "tensor" if static else "token", "dynamic": not static, **inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": ignore,
    }
