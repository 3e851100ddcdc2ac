"""What a config says about quantization, in one form for all writers.

Each matrix's own tensors decide its format, which makes the writers' skip lists needless. The config adds what the
tensors cannot tell: bits, the size of a block or group, the zero convention, and how activations are rounded.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from ..errors import LabkitError
from ..formats import mxfp4, nvfp4
from .config import Config

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
WHOLE_ROW = -1
WHOLE_TENSOR = 0
MIXED_METHOD = "labkit-mixed"  # save_moe's, for formats that no one writer puts together

_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+")  # which a writer may add or drop after it listed modules


@dataclass(frozen=True)
class Rule:
    """How some modules were quantized."""

    kind: str  # of the weights: fp8, nvfp4, mxfp4, int or plain
    activations: str = "none"
    static: bool = False  # whether the activations' scale is stored
    bits: int = 0
    block: tuple[int, int] | None = None  # FP8's block, or (1, group size) for integers
    names: frozenset[str] = frozenset()  # modules, with all below them. No names and no patterns: the default rule
    patterns: tuple[re.Pattern[str], ...] = ()
    input_group: int | None = None  # how many activations share a dynamic FP8 scale, if the file says
    unread: str = ""  # the weights' format in the file's words, if it is one that labkit does not read

    def distance(self, module: str) -> int:
        if not self.names and not self.patterns:
            return 1
        parents = accumulate(_unwrapped(module).split("."), "{}.{}".format)
        named = not self.names.isdisjoint(parents) or any(pattern.match(module) for pattern in self.patterns)
        return 0 if named else 2


@dataclass(frozen=True)
class Quantization:
    method: str
    rules: tuple[Rule, ...]
    zeros_minus_one: bool  # GPTQ v1
    settings: Config  # as the file has them

    @property
    def where(self) -> str:
        return self.settings.where

    def rules_for(self, module: str, kind: str) -> list[Rule]:
        """The likeliest first. Rules for other modules come last, as a writer may rename modules when it saves."""
        return sorted((rule for rule in self.rules if rule.kind == kind), key=lambda rule: rule.distance(module))

    def unread_format(self, module: str) -> str:
        """What the config gives this module, if labkit does not read that."""
        if not any(rule.unread for rule in self.rules):
            return ""
        nearest = min(self.rules, key=lambda rule: (rule.distance(module), bool(rule.unread)))
        return nearest.unread if nearest.distance(module) < 2 else ""


def read_quantization(settings: Config, additions: Config, default_method: str = "") -> Quantization:
    settings = settings.section("quantization") if settings.has("quantization") else settings
    method = settings.word("quant_method", "modelopt" if settings.has("quant_algo") else default_method)
    method = "modelopt" if method.startswith("modelopt") else method.replace("_", "-")
    if method not in _READERS and settings.values:
        raise settings.unknown("quant_method", f"a quantizer that labkit reads: {', '.join(_READERS)}")
    rules = tuple(_READERS[method](settings)) if settings.values else ()
    return Quantization(
        method,
        tuple(_saved_rules(additions)) or rules,
        zeros_minus_one=method != "gptq" or _gptq_format(settings) == "gptq",
        settings=settings,
    )


@cache
def kind_of(format: str) -> str:
    kinds = ("fp8", "nvfp4", "mxfp4", "int")
    return next((kind for kind in kinds if format.startswith(kind)), "plain")


_MODELOPT_ALGORITHMS = {
    "nvfp4": Rule("nvfp4", "nvfp4", static=True),
    "w4a16_nvfp4": Rule("nvfp4"),
    "fp8": Rule("fp8", "fp8", static=True),
    "fp8_per_channel_per_token": Rule("fp8", "fp8"),
    "fp8_pb_wo": Rule("fp8", block=(128, 128)),
    "fp8_pb": Rule("fp8", "fp8", block=(128, 128)),
}


def _modelopt(settings: Config) -> Iterator[Rule]:
    modules: dict[str, list[str]] = {}
    for module, layer in settings.sections("quantized_layers").items():
        modules.setdefault(layer.word("quant_algo", ""), []).append(module)
    # An algorithm that is unknown here may well be the attention's alone.
    for algorithm in modules:
        rule = _MODELOPT_ALGORITHMS.get(algorithm, Rule("unknown", unread=algorithm.upper()))
        wildcards = [fnmatch.translate(module) for module in modules[algorithm] if "*" in module]
        names = frozenset(map(_unwrapped, modules[algorithm]))
        yield replace(rule, names=names, patterns=_compile(settings, wildcards))
    for field in ("moe_quant_algo", "quant_algo"):
        algorithm = settings.word(field, "mixed_precision")
        if algorithm in _MODELOPT_ALGORITHMS:
            yield _MODELOPT_ALGORITHMS[algorithm]
        elif algorithm != "mixed_precision":
            raise settings.unknown(field, f"one of {', '.join(_MODELOPT_ALGORITHMS).upper()}, MIXED_PRECISION")


def _fp8(settings: Config) -> Iterator[Rule]:
    settings.not_null("activation_scheme")
    dynamic = "fp8-ue8m0" if settings.word("scale_fmt", "") == "ue8m0" else "fp8"
    scheme = settings.word("activation_scheme", "dynamic")
    rounding = {"dynamic": dynamic, "static": "fp8"}.get(scheme, f"activation_scheme {scheme!r} for its")
    yield Rule("fp8", rounding, scheme == "static", block=settings.block("weight_block_size", None))
    yield Rule("mxfp4", "fp8-ue8m0")  # DeepSeek-V4's experts
    yield from _modelopt(settings)  # NVIDIA's version of it has NVFP4 experts under this same method


def _compressed_tensors(settings: Config) -> Iterator[Rule]:
    if settings.values.get("transform_config"):
        raise settings.unknown("transform_config", "none, as labkit does not apply rotations to the activations")
    if "marlin" in settings.word("format", ""):
        raise settings.unknown("format", "weights that are not repacked for Marlin")
    for group in settings.sections("config_groups").values():
        targets = group.strings("targets")
        yield replace(
            _compressed_tensors_group(group, group.word("format", settings.word("format", ""))),
            names=frozenset(_unwrapped(each) for each in targets if "." in each and not each.startswith("re:")),
            patterns=_compile(group, (target[3:] for target in targets if target.startswith("re:"))),
        )


def _compressed_tensors_group(group: Config, layout: str) -> Rule:
    weights, inputs = group.section("weights"), group.section("input_activations")
    element, strategy = _element(weights), weights.word("strategy", "group")
    kind = "nvfp4" if element == "mxfp4" else kind_of(element)  # the tensors tell the two apart
    rule = Rule(kind, bits=weights.integer("num_bits", 8))
    if kind == "int":
        rule = replace(rule, block=(1, WHOLE_ROW if strategy == "channel" else _group_size(weights, WHOLE_ROW)))
        is_read = rule.bits in (4, 8) and layout not in ("int-quantized", "naive-quantized")
    else:
        rule = replace(rule, block=weights.block("block_structure", None))
        is_read = element == "nvfp4" or (element == "fp8" and _group_size(weights, WHOLE_ROW) == WHOLE_ROW)
    if weights.values and not is_read:
        rule = replace(rule, unread=f"{element} {layout}".strip())
    if group.has("output_activations"):
        return replace(rule, activations="rounded output")
    if not inputs.values:
        return rule
    groups = {"tensor": WHOLE_TENSOR, "token": WHOLE_ROW, "group": _group_size(inputs, WHOLE_ROW)}
    return replace(
        rule,
        activations=_element(inputs),
        static=inputs.values.get("dynamic") is not True,  # NVFP4's "local" is for its block scales alone
        input_group=groups.get(inputs.word("strategy", "")),
    )


def _element(arguments: Config) -> str:
    name = f"{arguments.word('type', 'int')}{arguments.integer('num_bits', 8)}"
    if name == "float4":
        return "mxfp4" if _group_size(arguments, nvfp4.BLOCK) == mxfp4.BLOCK else "nvfp4"
    return "fp8" if name == "float8" else name


def _gptq(settings: Config) -> Iterator[Rule]:
    if settings.flag("is_marlin_format", False):
        raise settings.unknown("is_marlin_format", "weights that are not repacked for Marlin")
    bits = _bits(settings, 4, 8)
    group_size = _group_size(settings, 128)
    for pattern, changes in settings.section("dynamic").values.items():
        if not pattern.startswith("-:") and changes:
            override = settings.section("dynamic").section(pattern)
            block = (1, _group_size(override, group_size))
            patterns = _compile(settings, [pattern.removeprefix("+:")])
            own_bits = override.integer("bits", bits)
            unread = "" if own_bits in (4, 8) else f"int{own_bits}"
            yield Rule("int", bits=own_bits, block=block, patterns=patterns, unread=unread)
    yield Rule("int", bits=bits, block=(1, group_size))


def _gptq_format(settings: Config) -> str:
    field = settings.spelling("checkpoint_format", "format")
    if settings.word(field, "gptq") not in ("gptq", "gptq_v2"):
        raise settings.unknown(field, "gptq or gptq_v2, and not weights repacked for one kernel")
    return settings.word(field, "gptq")


def _awq(settings: Config) -> Iterator[Rule]:
    field = settings.spelling("version", "format")
    if settings.word(field, "gemm") != "gemm":
        raise settings.unknown(field, "gemm, the only AWQ packing that labkit reads")
    yield Rule("int", bits=_bits(settings, 4), block=(1, _group_size(settings, 128)))


def _saved_rules(additions: Config) -> Iterator[Rule]:
    for modules, saved in additions.sections("matrices").items():
        format = saved.word("format")
        yield Rule(
            kind_of(format),
            saved.word("activations"),
            saved.flag("static"),
            bits={"int4": 4, "int8": 8}.get(format, 0),
            block=saved.block("block", None),
            patterns=_compile(additions, [fnmatch.translate(modules)]),
        )


def _bits(settings: Config, *allowed: int) -> int:
    if settings.integer("bits", 4) not in allowed:
        raise settings.unknown("bits", " or ".join(map(str, allowed)))
    return settings.integer("bits", 4)


def _group_size(settings: Config, default: int) -> int:
    return settings.integer("group_size", default, least=WHOLE_ROW) or WHOLE_ROW


def _unwrapped(module: str) -> str:
    return _WRAPPERS.sub("", module)


def _compile(settings: Config, patterns: Iterable[str]) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(map(re.compile, patterns))
    except re.error as error:
        raise LabkitError(f"{settings.where}: {error.pattern!r} is not a regular expression: {error}") from None


_READERS: dict[str, Callable[[Config], Iterable[Rule]]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda settings: [Rule("mxfp4")],
    MIXED_METHOD: lambda settings: [],
}
