"""`sample:NAME`: seeded checkpoints, generated into the user's cache one layer at a time as they are asked for."""

import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..files import os_errors, replacing
from ..formats import nvfp4, quantize
from ..formats.checks import choose
from ..reference import activate
from ..spec import ROLES, MoESpec
from .blocks import SELECTION_BIAS
from .checkpoint import INDEX, Source, write_shard
from .config import CONFIG
from .families import FAMILIES
from .family_options import PROJ_NAMES, W_NAMES
from .quantization import Form, quantization_config
from .schemes import matrix_tensors, on_cpu

PREFIX = "sample:"

_VERSION = 1  # part of the cache's path: raise it with any change to what is generated
_CALIBRATION_TOKENS = 512


class Size(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int


@dataclass(frozen=True)
class Model:
    model_type: str
    small: Size  # runs in Triton's interpreter within seconds
    full: Size  # the real model's layer
    layers: int
    fields: dict[str, Any]
    token_rms: float = 1.0  # of the tokens that the input scales are calibrated on
    down_gain: float = 1.0


_QWEN3 = Model("qwen3_moe", Size(256, 128, 16, 4), Size(2048, 768, 128, 8), 4, {"norm_topk_prob": True})
_MIXTRAL = Model("mixtral", Size(256, 256, 8, 2), Size(4096, 14336, 8, 2), 4, {})
_DEEPSEEK_V4 = Model(
    "deepseek_v4",
    Size(256, 128, 16, 6),
    Size(7168, 3072, 48, 6),
    8,
    {
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 10.0,
        "num_hash_layers": 0,
    },
    token_rms=2.0,
    down_gain=0.15,  # so that a residual stream through all the layers keeps its order of magnitude
)

# Samples of one model are quantized from the same weights.
SAMPLES = {
    "qwen3": (_QWEN3, Form("bf16")),
    "qwen3-nvfp4": (_QWEN3, Form("nvfp4")),
    "qwen3-fp8": (_QWEN3, Form("fp8-block", (128, 128))),
    "mixtral": (_MIXTRAL, Form("bf16")),
    "deepseek-v4-nvfp4": (_DEEPSEEK_V4, Form("nvfp4")),
}


class Sample(Source):
    """Processes that generate the same file at once write the same bytes, so they need no lock."""

    def __init__(self, name: str, device: torch.device) -> None:
        name = choose("sample", name, SAMPLES)
        self.label = self.location = PREFIX + name
        self._model, self._form = SAMPLES[name]
        self._family = FAMILIES[self._model.model_type]
        small = device.type in ("cpu", "meta")
        self._size = self._model.small if small else self._model.full
        self._device = torch.device("cpu") if small else device
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._folder = cache / "labkit" / f"samples-{_VERSION}" / f"{name}-{self._device.type}"
        count = self._model.layers
        self._shards = [f"model-{layer + 1:05}-of-{count:05}.safetensors" for layer in range(count)]

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in (CONFIG, INDEX, *self._shards)), None)

    def where(self, name: str) -> str:
        return str(self._folder / name)

    def fetch(self, name: str) -> Path:
        path = self._folder / name
        with os_errors(f"cannot write {self.label} to {self._folder} (XDG_CACHE_HOME moves it)"):
            if not path.exists() and self.first_of(name):
                self._folder.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    self._write(name, draft)
        return path

    def _write(self, name: str, path: Path) -> None:
        if name in self._shards:
            write_shard(path, self._draw_layer(self._shards.index(name)))
        else:
            path.write_text(json.dumps(self._config() if name == CONFIG else self._index(), indent=2))

    def _config(self) -> dict[str, Any]:
        config = {
            "model_type": self._model.model_type,
            "hidden_size": self._size.hidden,
            self._family.width_field: self._size.width,
            self._family.experts_field: self._size.experts,
            "num_experts_per_tok": self._size.top_k,
            "num_hidden_layers": self._model.layers,
            "hidden_act": "silu",
            **self._model.fields,
        }
        if self._form.format == "bf16":
            return config
        routers = [self._router(layer) for layer in range(self._model.layers)]
        rounding = "nvfp4" if self._is_calibrated else "fp8"
        return config | {"quantization_config": quantization_config(self._form, rounding, self._is_calibrated, routers)}

    def _index(self) -> dict[str, Any]:
        any_matrix = quantize(torch.ones(1, nvfp4.BLOCK), self._form.format)
        suffixes = list(matrix_tensors("", any_matrix, 1.0 if self._is_calibrated else None))
        router_suffixes = ["weight", SELECTION_BIAS] if self._family.selection_bias else ["weight"]
        weight_map: dict[str, str] = {}
        for layer, shard in enumerate(self._shards):
            keys = [f"{self._router(layer)}.{suffix}" for suffix in router_suffixes]
            keys += [module + suffix for expert in self._experts(layer) for module in expert for suffix in suffixes]
            weight_map |= dict.fromkeys(keys, shard)
        return {"metadata": {}, "weight_map": weight_map}

    @property
    def _is_calibrated(self) -> bool:
        return self._form.format == "nvfp4"

    def _router(self, layer: int) -> str:
        return f"model.layers.{layer}.{self._family.block}.{self._family.router}"

    def _experts(self, layer: int) -> Iterator[list[str]]:
        """For each expert, the modules of its gate, up and down."""
        names = W_NAMES if self._family.w_names else PROJ_NAMES
        experts = [f"experts.{expert}" for expert in range(self._size.experts)]
        for expert in experts + [self._family.shared_name] * bool(self._family.shared_field):
            yield [f"model.layers.{layer}.{self._family.block}.{expert}.{names[role]}" for role in ROLES]

    def _draw_layer(self, layer: int) -> dict[str, Tensor]:
        hidden, width, experts, _ = self._size
        seed = zlib.crc32(f"{self._model.model_type} {layer}".encode())
        generator = torch.Generator(self._device).manual_seed(seed)
        # Tokens have no mean, so an expert is popular when its logit swings widely.
        router = _normal(generator, experts, hidden) * _log_normal(generator, 0.5, experts, 1) / hidden**0.5
        tensors = {f"{self._router(layer)}.weight": on_cpu(router.bfloat16())}
        if self._family.selection_bias:
            tensors[f"{self._router(layer)}.{SELECTION_BIAS}"] = on_cpu(0.05 * _normal(generator, experts))
        tokens = self._model.token_rms * _normal(generator, _CALIBRATION_TOKENS, hidden)
        for modules in self._experts(layer):
            gate = _draw_matrix(generator, width, hidden, gain=1.25)
            up = _draw_matrix(generator, width, hidden, gain=0.8)
            down = _draw_matrix(generator, hidden, width, self._model.down_gain)
            scales = self._calibrate(tokens, gate, up) if self._is_calibrated else [None] * len(ROLES)
            for module, matrix, scale in zip(modules, (gate, up, down), scales, strict=True):
                tensors |= matrix_tensors(module, quantize(matrix, self._form.format), scale)
        return tensors

    def _calibrate(self, tokens: Tensor, gate: Tensor, up: Tensor) -> list[Any]:
        """One expert's input scales for gate, up and down."""
        activation = MoESpec(swiglu_limit=self._model.fields.get("swiglu_limit"))
        inner = activate(tokens @ gate.float().T, tokens @ up.float().T, activation)
        return [nvfp4.global_scale_for(values.abs().max()).item() for values in (tokens, tokens, inner)]


def _draw_matrix(generator: torch.Generator, rows: int, columns: int, gain: float) -> Tensor:
    """Heavy tails, and rows and columns of uneven size, as in trained weights. It multiplies an RMS by `gain`."""
    values = _normal(generator, rows, columns) * _log_normal(generator, 0.3, rows, columns)
    values *= _log_normal(generator, 0.2, rows, 1)
    values *= _log_normal(generator, 0.2, columns)
    return values.mul_(gain / columns**0.5).bfloat16()


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)


def _log_normal(generator: torch.Generator, spread: float, *shape: int) -> Tensor:
    """With a mean square of 1."""
    return _normal(generator, *shape).mul_(spread).sub_(spread**2).exp_()
