"""The tokens that a layer is studied on: seeded, saved, or captured while the model reads a text."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..checkpoints.refusals import printable_errors
from ..errors import LabkitError, printable
from ..formats.checks import FLOATS, require_finite, require_tensor
from ..integrations.activations import capture_first
from ..layer import MoELayer

# Trained models put a few huge values in their first token. These make it 8 times as long as the others.
_MASSIVE_CHANNELS = 4
_MASSIVE_LENGTH = 8

_LONGEST_TOKEN = 256  # characters
_SPARE_CHARACTERS = 2**17


class Inputs(NamedTuple):
    x: Tensor  # [T, H]
    input_ids: Tensor | None  # [T]
    description: str


@printable_errors()
def read_inputs(model: str, layer: MoELayer, inputs: str, most: int) -> Inputs:
    """At most `most` tokens, in 16 bits on the layer's device. `inputs` is a file's path, or empty."""
    path = Path(inputs.strip()).expanduser()
    if not inputs.strip():
        x, input_ids, description = _seeded(layer, most)
    elif not path.is_file():
        expected = "a text file, a .safetensors file, or nothing"
        raise LabkitError(f"inputs: there is no file {path.absolute()}: expected {expected}")
    elif path.suffix.lower() == ".safetensors":
        x, input_ids, description = _saved(path, layer, most)
    else:
        x, input_ids, description = _captured(path, model, layer, most)
    dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    input_ids = None if input_ids is None else input_ids.to(layer.device)
    return Inputs(x.to(layer.device, dtype), input_ids, printable(description))


def _seeded(layer: MoELayer, count: int) -> Inputs:
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(count, layer.hidden_size, generator=seeded)
    channels = torch.randperm(layer.hidden_size, generator=seeded)[:_MASSIVE_CHANNELS]
    x[0, channels] = x[0, channels].sign() * _MASSIVE_LENGTH * math.sqrt(layer.hidden_size / _MASSIVE_CHANNELS)
    table = layer._traits.routing.table
    input_ids = None if table is None else torch.randint(len(table), (count,), generator=seeded)
    return Inputs(x, input_ids, f"{count:,} seeded random tokens, the first one massive")


def _saved(path: Path, layer: MoELayer, most: int) -> Inputs:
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
    description = f"{counted(min(most, len(x)), len(x))} tokens saved in {path.name}"
    return Inputs(x[:most], None if input_ids is None else input_ids.flatten()[:most], description)


def _captured(path: Path, model: str, layer: MoELayer, most: int) -> Inputs:
    text, is_whole = read_text(path, most)
    x, (input_ids, total) = capture_first(model, text, layer._traits.layer_index, most)
    count = counted(len(input_ids), total if is_whole else None)
    return Inputs(x, input_ids, f"{count} real activations, from reading {path.name}")


def read_text(path: Path, tokens: int) -> tuple[str, bool]:
    """Ample for that many tokens, and whether it is all of the file."""
    length = _SPARE_CHARACTERS + tokens * _LONGEST_TOKEN
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(length)
    except (UnicodeDecodeError, OSError) as error:
        raise LabkitError(f"inputs: {path} cannot be read as UTF-8 text: {error}") from None
    return text, len(text) < length


def counted(used: int, total: int | None) -> str:
    if used == total:
        return f"{used:,}"
    return f"the first {used:,}" + ("" if total is None else f" of {total:,}")
