"""What `labkit bench` can be asked to time: layers by name, sizes or config, and formats of weights and activations."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch

from ..analysis import format_of
from ..arguments import describe_projection
from ..checkpoints import random_layer
from ..checkpoints.loading import read_hub_id
from ..errors import LabkitError, printable
from ..formats import quantize
from ..formats.checks import choose
from ..layer import MoELayer, activation_format
from .results import MODELS, SERVED_TOKENS, Model

_DEFAULT_FORMATS = ("bf16", "fp8-block", "int4", "nvfp4")

_GROUP = 128  # of FP8 blocks and integer groups

# The bits of a weight, scales included, and the limit on the output's relative L2 against the unquantized weights.
# That catches gross faults, not a kernel's rounding. The limits for FP8 weights allow for FP8 activations.
_WEIGHTS = {
    "bf16": (16, 0.01),
    "fp16": (16, 0.01),
    "fp32": (32, 0.01),
    "fp8-block": (8, 0.08),
    "fp8-channel": (8, 0.08),
    "fp8-tensor": (8, 0.08),
    "mxfp8": (8.25, 0.08),
    "int8": (8.125, 0.03),
    "int4": (4.125, 0.25),
    "nvfp4": (4.5, 0.2),
    "mxfp4": (4.25, 0.25),
}
# The bits of an activation, and the limit that it adds, as an independent error does.
_ACTIVATIONS = {
    "none": (16, 0.0),
    "fp8": (8, 0.06),
    "fp8-ue8m0": (8, 0.06),
    "mxfp8": (8, 0.06),
    "int8": (8, 0.06),
    "nvfp4": (4, 0.2),
    "mxfp4": (4, 0.25),
}
_ALIASES = {"w4a8": "int4+fp8"}


class Format(NamedTuple):
    weights: str
    activations: str

    @classmethod
    def read(cls, name: str) -> "Format":
        """`int4`, with the activations that such weights take by default, or `int4+fp8`."""
        weights, plus, activations = _ALIASES.get(name.strip().lower(), name).partition("+")
        weights = choose("format", weights, _WEIGHTS)
        return cls(weights, choose("activations", activations, _ACTIVATIONS) if plus else _usual_activations(weights))

    def __str__(self) -> str:
        return self.weights if self._is_usual else "+".join(self)

    @property
    def bits(self) -> float:
        return _WEIGHTS[self.weights][0]

    @property
    def worst_error(self) -> float:
        return math.hypot(_WEIGHTS[self.weights][1], 0 if self._is_usual else _ACTIVATIONS[self.activations][1])

    @property
    def eight_bit_arithmetic(self) -> bool:
        return self.bits < 16 and _ACTIVATIONS[self.activations][0] == 8

    @property
    def _is_usual(self) -> bool:
        return self.activations == _usual_activations(self.weights)

    def why_not_for(self, model: Model) -> str:
        """Empty if a layer of these sizes can be put in this format."""
        try:
            for columns in (model.hidden, model.inner, model.shared or model.inner):
                matrix = quantize(torch.zeros(columns, dtype=torch.bfloat16)[None], self.weights)
                describe_projection("w", matrix, self.activations)
        except LabkitError as error:
            return str(error)
        return ""


def _usual_activations(weights: str) -> str:
    return "fp8" if weights.startswith("fp8") else "none"


def find_model(word: str) -> tuple[str, Model]:
    """The name that results give it, and its sizes. Of a folder or a hub id, only the config is read."""
    word = word.strip()
    if word.lower() in MODELS:
        return word.lower(), MODELS[word.lower()]
    path = Path(word).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.exists():
        return _from_config(printable(path.resolve().name), str(path))  # results are shared, and folders above private
    for name, model in MODELS.items():
        if word.lower() == model.title.lower():
            return name, model
    if found := read_hub_id(word):
        return _from_config("@".join(found).removesuffix("@main"), word)
    if "/" in word:
        raise LabkitError(f"--models has {word!r}, and there is no folder {printable(str(path.absolute()))}")
    if not re.fullmatch(r"[1-9]\d*( *, *[1-9]\d*){3,4}", word):
        expected = f"sizes as E,k,H,I, a model's folder, a hub id, or one of {', '.join(MODELS)}"
        raise LabkitError(f"--models has {word!r}: expected {expected}")
    experts, top_k, hidden, inner, *shared = sizes = [int(size) for size in word.split(",")]
    if top_k > experts:
        raise LabkitError(f"--models has {word}, which picks {top_k} of {experts} experts: expected E,k,H,I")
    name = ",".join(map(str, sizes))
    return name, Model(name, experts, top_k, hidden, inner, SERVED_TOKENS, sum(shared))


def _from_config(name: str, source: str) -> tuple[str, Model]:
    layer = random_layer(source, experts=range(1), device="cpu")
    _, hidden, inner = layer.down.shape
    shared = layer.shared_expert.down.shape[2] if layer.shared_expert else 0
    sizes = layer.num_experts, layer.top_k, hidden, inner
    return name, Model(name, *sizes, SERVED_TOKENS, shared, source, _declared_format(layer))


def _declared_format(layer: MoELayer) -> str:
    weights = format_of(layer)
    activations = layer.activations if layer.activations in _ACTIVATIONS else activation_format(layer) or "none"
    return str(Format(weights, activations)) if weights in _WEIGHTS else ""  # its three matrices may differ


def default_formats(model: Model) -> list[Format]:
    """The usual four and the model's own. The peers need whole groups in block FP8 and int4."""
    whole_groups = model.hidden % _GROUP == model.inner % _GROUP == 0
    names = [name for name in _DEFAULT_FORMATS if whole_groups or name in ("bf16", "nvfp4")]
    formats = map(Format.read, dict.fromkeys([*names, model.declared or "bf16"]))
    return [format for format in formats if not format.why_not_for(model)]
