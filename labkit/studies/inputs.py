"""The tokens that a layer is studied on: seeded, saved, or captured while the model reads a text."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import FLOATS, require_finite, require_tensor
from ..integrations.activations import capture
from ..layer import MoELayer

# Trained models put a few huge values in their first token. These make it 8 times as long as the others.
_MASSIVE_CHANNELS = 4
_MASSIVE_LENGTH = 8


class Inputs(NamedTuple):
    x: Tensor  # [T, H]
    input_ids: Tensor | None  # [T]
    description: str


def read_inputs(model: str, layer: MoELayer, inputs: str, most: int) -> Inputs:
    """At most `most` tokens, in 16 bits on the layer's device. `inputs` is a file's path, or empty."""
    path = Path(inputs.strip()).expanduser()
    if not inputs.strip():
        x, input_ids, source = _seeded(layer, most)
    elif not path.is_file():
        raise LabkitError(f"inputs: there is no file {path}: expected a text file, a .safetensors file, or nothing")
    elif path.suffix.lower() == ".safetensors":
        x, input_ids, source = _saved(path, layer)
    else:
        x, input_ids, source = _captured(path, model, layer)
    count = f"{len(x):,}" if len(x) <= most else f"the first {most:,} of {len(x):,}"
    dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    return Inputs(
        x[:most].to(layer.device, dtype),
        None if input_ids is None else input_ids[:most].to(layer.device),
        f"{count} {source}",
    )


def _seeded(layer: MoELayer, count: int) -> Inputs:
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(count, layer.hidden_size, generator=seeded)
    channels = torch.randperm(layer.hidden_size, generator=seeded)[:_MASSIVE_CHANNELS]
    x[0, channels] = x[0, channels].sign() * _MASSIVE_LENGTH * math.sqrt(layer.hidden_size / _MASSIVE_CHANNELS)
    table = layer._traits.routing.table
    input_ids = None if table is None else torch.randint(len(table), (count,), generator=seeded)
    return Inputs(x, input_ids, "seeded random tokens, the first one massive")


def _saved(path: Path, layer: MoELayer) -> Inputs:
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise LabkitError(f"inputs: {path} cannot be read as safetensors: {error}") from None
    if "x" not in tensors:
        raise LabkitError(f"inputs: {path} has no tensor x: it has {', '.join(sorted(tensors)[:8]) or 'none'}")
    name = f"inputs: x in {path}"
    x = require_tensor(name, tensors["x"], [*FLOATS, torch.float64])
    if x.shape[-1:] != (layer.hidden_size,) or x.numel() == 0:
        raise LabkitError(f"{name} has shape {list(x.shape)}: expected [T, {layer.hidden_size}] with T at least 1")
    require_finite(name, x)
    x = x.reshape(-1, layer.hidden_size)
    input_ids = tensors.get("input_ids")
    if input_ids is not None and input_ids.numel() != len(x):
        raise LabkitError(f"inputs: {path} has {input_ids.numel()} input_ids for {len(x)} tokens: expected one each")
    return Inputs(x, None if input_ids is None else input_ids.flatten(), f"tokens saved in {path.name}")


def _captured(path: Path, model: str, layer: MoELayer) -> Inputs:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise LabkitError(f"inputs: {path} cannot be read as UTF-8 text: {error}") from None
    x, input_ids = capture(model, text, layer._traits.layer_index)
    return Inputs(x.reshape(-1, x.shape[-1]), input_ids.flatten(), f"real activations, from reading {path.name}")
