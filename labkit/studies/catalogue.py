"""What a GPU recording holds: the sweeps of notebooks 04 to 08 on their default models, and 04's breakdown."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from ..bench.breakdown import Breakdown
from ..checkpoints import load_moe
from ..formats import quantize
from ..layer import MoELayer
from ..records import Sweep
from .breakdowns import profile_layers, roofline, routings, time_routings
from .lab import Lab, setup
from .latency import time_fp8_quantizer, time_layers, time_matmul, time_routed_matmul
from .peers import time_beside_transformers
from .weights import values, with_act_order

_QWEN = "sample:qwen3"
_DEEPSEEK = "sample:deepseek-v4-nvfp4"
_FORMATS = ("fp8-block", "int4", "nvfp4")
_DECODE_AND_PREFILL = (16, 704)
_FEW = (16, 704, 8192)
_MANY = (1, 16, 128, 704, 8192)


class Experiment(NamedTuple):
    model: str
    tokens: tuple[int, ...]
    measure: Callable[[Lab, MoELayer, Sequence[int]], Sweep | Breakdown]

    def run(self, device: torch.device) -> Sweep | Breakdown:
        return self.measure(*load(self.model, device), self.tokens)


@cache
def load(model: str, device: torch.device) -> tuple[Lab, MoELayer]:
    layer = load_moe(model, device=device, activations="auto")  # each experiment names the rounding that it times
    return setup(model, layer), layer


@cache
def _quantized(layer: MoELayer, format: str) -> MoELayer:
    return layer.quantize(format)


def _beside_bf16(layer: MoELayer, *formats: str) -> dict[str, MoELayer]:
    return {"bf16": layer} | {format: _quantized(layer, format) for format in formats}


@cache  # the breakdown rests on it too
def _formats(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, *_FORMATS), tokens)


def _transformers(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_beside_transformers(lab, _beside_bf16(layer, "nvfp4"), tokens)[0]


def _fp8_quantizer(lab: Lab, _layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_fp8_quantizer(lab, {"per token": -1, "groups of 128": 128}, tokens)


def _fp8_matmul(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    dense = values(layer.gate[:8]).flatten(0, 1).to(lab.x.dtype)
    return time_matmul(lab, {"bf16": dense, "fp8-block": quantize(dense, "fp8-block")}, tokens)


def _fp8_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, "fp8-block"), tokens)


def _integer_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    layers = {
        "bf16": layer,
        "int8, groups of 128": layer.quantize("int8"),
        "int4, groups of 128": _quantized(layer, "int4"),
        "int4, groups of 32": layer.quantize("int4", group_size=32),
        "int4, groups of 128, act-order": with_act_order(layer, "int4", group_size=128),
    }
    return time_layers(lab, layers, tokens)


def _integer_gemm(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_routed_matmul(lab, {"bf16": layer.gate, "int4, groups of 128": _quantized(layer, "int4").gate}, tokens)


def _shared_expert(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    shared = layer.shared_expert
    assert shared is not None
    layers = {"W4A16": shared, "W4A4": shared.with_activations("nvfp4", calibrate=lab.x)}
    return time_layers(lab, layers, tokens, title="Latency of the shared expert")


def _routed_experts(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    routed = layer.replace(shared_expert=None)
    layers = {"W4A16": routed, "W4A4": routed.with_activations("nvfp4", calibrate=lab.x, routing=lab.routing)}
    return time_layers(lab, layers, tokens, title="Latency of one layer's routed experts")


def _breakdown(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Breakdown:
    layers = _beside_bf16(layer, *_FORMATS)
    curves = _formats(lab, layer, tokens)
    by_routing = time_routings(lab, layer, routings(lab, layer), _DECODE_AND_PREFILL)
    return Breakdown(profile_layers(lab, layers, curves), roofline(lab, layers, curves), by_routing)


EXPERIMENTS = {
    "formats": Experiment(_QWEN, _MANY, _formats),
    "transformers": Experiment(_QWEN, _DECODE_AND_PREFILL, _transformers),
    "fp8 quantizer": Experiment(_QWEN, _FEW, _fp8_quantizer),
    "fp8 matmul": Experiment(_QWEN, _FEW, _fp8_matmul),
    "fp8 layer": Experiment(_QWEN, _FEW, _fp8_layer),
    "integer layer": Experiment(_QWEN, _FEW, _integer_layer),
    "integer GEMM": Experiment(_QWEN, _DECODE_AND_PREFILL, _integer_gemm),
    "shared expert": Experiment(_DEEPSEEK, (4, 704, 8192), _shared_expert),
    "routed experts": Experiment(_DEEPSEEK, (5, 704, 8192), _routed_experts),
    "breakdown": Experiment(_QWEN, _MANY, _breakdown),  # last, since the profiler can slow what follows it
}
