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
from .config import Config

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
WHOLE_ROW = -1
MIXED_METHOD = "labkit-mixed"  # save_moe's, for formats that no one writer puts together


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

    def distance(self, module: str) -> int:
        if not self.names and not self.patterns:
            return 1
        parents = accumulate(module.split("."), "{}.{}".format)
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


def read_quantization(settings: Config, additions: Config, default_method: str = "") -> Quantization:
    settings = settings.section("quantization") if settings.has("quantization") else settings
    method = settings.word("quant_method", "modelopt" if settings.has("quant_algo") else default_method)
    method = "modelopt" if method.startswith("modelopt") else method.replace("_", "-")
    if method not in _READERS and settings.values:
        raise settings.refusal("quant_method", f"a quantizer that labkit reads: {', '.join(_READERS)}")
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
    for algorithm in filter(_MODELOPT_ALGORITHMS.__contains__, modules):
        wildcards = [fnmatch.translate(module) for module in modules[algorithm] if "*" in module]
        names = frozenset(modules[algorithm])
        yield replace(_MODELOPT_ALGORITHMS[algorithm], names=names, patterns=_compile(settings, wildcards))
    for field in ("moe_quant_algo", "quant_algo"):
        algorithm = settings.word(field, "mixed_precision")
        if algorithm in _MODELOPT_ALGORITHMS:
            yield _MODELOPT_ALGORITHMS[algorithm]
        elif algorithm != "mixed_precision":
            raise settings.refusal(field, f"one of {', '.join(_MODELOPT_ALGORITHMS).upper()}, MIXED_PRECISION")


def _fp8(settings: Config) -> Iterator[Rule]:
    rounding = "fp8-ue8m0" if settings.word("scale_fmt", "") == "ue8m0" else "fp8"
    static = settings.word("activation_scheme", "dynamic") == "static"
    yield Rule("fp8", "fp8" if static else rounding, static, block=settings.block("weight_block_size", None))
    yield Rule("mxfp4", "fp8-ue8m0")  # DeepSeek-V4's experts
    yield from _modelopt(settings)  # NVIDIA's version of it has NVFP4 experts under this same method


def _compressed_tensors(settings: Config) -> Iterator[Rule]:
    if settings.values.get("transform_config"):
        raise settings.refusal("transform_config", "none, as labkit does not apply rotations to the activations")
    if "marlin" in settings.word("format", ""):
        raise settings.refusal("format", "weights that are not repacked for Marlin")
    for group in settings.sections("config_groups").values():
        targets = group.strings("targets")
        yield replace(
            _compressed_tensors_group(group.section("weights"), group.section("input_activations")),
            names=frozenset(target for target in targets if "." in target and not target.startswith("re:")),
            patterns=_compile(group, (target[3:] for target in targets if target.startswith("re:"))),
        )


def _compressed_tensors_group(weights: Config, inputs: Config) -> Rule:
    def element(arguments: Config) -> str:
        name = f"{arguments.word('type', 'int')}{arguments.integer('num_bits', 8)}"
        return {"float8": "fp8", "float4": "nvfp4"}.get(name, name)

    rule = Rule(kind_of(element(weights)), bits=weights.integer("num_bits", 8))
    if inputs.values:
        # NVFP4's "local" means that only the block scales are dynamic.
        rule = replace(rule, activations=element(inputs), static=inputs.values.get("dynamic") is not True)
    if rule.kind == "int":
        whole_row = weights.word("strategy", "group") == "channel"
        return replace(rule, block=(1, WHOLE_ROW if whole_row else _group_size(weights, WHOLE_ROW)))
    return replace(rule, block=weights.block("block_structure", None))


def _gptq(settings: Config) -> Iterator[Rule]:
    if settings.flag("is_marlin_format", False):
        raise settings.refusal("is_marlin_format", "weights that are not repacked for Marlin")
    bits = _bits(settings, 4, 8)
    group_size = _group_size(settings, 128)
    for pattern, changes in settings.section("dynamic").values.items():
        if not pattern.startswith("-:") and changes:
            override = settings.section("dynamic").section(pattern)
            block = (1, _group_size(override, group_size))
            patterns = _compile(settings, [pattern.removeprefix("+:")])
            yield Rule("int", bits=override.integer("bits", bits), block=block, patterns=patterns)
    yield Rule("int", bits=bits, block=(1, group_size))


def _gptq_format(settings: Config) -> str:
    field = settings.spelling("checkpoint_format", "format")
    if settings.word(field, "gptq") not in ("gptq", "gptq_v2"):
        raise settings.refusal(field, "gptq or gptq_v2, and not weights repacked for one kernel")
    return settings.word(field, "gptq")


def _awq(settings: Config) -> Iterator[Rule]:
    field = settings.spelling("version", "format")
    if settings.word(field, "gemm") != "gemm":
        raise settings.refusal(field, "gemm, the only AWQ packing that labkit reads")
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
        raise settings.refusal("bits", " or ".join(map(str, allowed)))
    return settings.integer("bits", 4)


def _group_size(settings: Config, default: int) -> int:
    return settings.integer("group_size", default, least=WHOLE_ROW) or WHOLE_ROW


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
