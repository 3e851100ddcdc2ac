"""A checkpoint with known defects, to show a check-up at work."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..checkpoints.config import CONFIG
from ..checkpoints.locating import Location, read_path
from ..checkpoints.samples import Sample
from ..checkpoints.sources import SINGLE_SHARD, os_errors
from ..errors import LabkitError

_E4M3_NAN = 0x7F


def damaged_sample(folder: Location) -> dict[str, str]:
    """Write `sample:qwen3-nvfp4` with seven defects into an empty folder. Gives each one's kind, by its tensor."""
    sample = Sample("qwen3-nvfp4", torch.device("cpu"))
    shards = set(sample.read_config(*sample.weight_files()).values["weight_map"].values())
    tensors = {key: tensor for shard in shards for key, tensor in load_file(sample.fetch(shard)).items()}
    planted = {}

    def plant(kind: str, layer: int, expert: int, name: str) -> str:
        key = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
        planted[key] = kind
        return key

    tensors[plant("nan-scale", 0, 3, "down_proj.weight_scale")].view(torch.uint8)[17, 2] = _E4M3_NAN
    tensors[plant("saturated-scales", 0, 12, "up_proj.weight_scale")][40, :8] = 448
    del tensors[plant("missing-scale", 1, 9, "gate_proj.weight_scale_2")]
    tensors[plant("outlying-input-scale", 2, 14, "down_proj.input_scale")] *= 100

    # These three leave a well-formed file.
    codes = tensors[plant("nibbles-swapped", 2, 5, "up_proj.weight")]
    codes.copy_(codes << 4 | codes >> 4)
    scales = tensors[plant("scales-swizzled", 3, 1, "down_proj.weight_scale")]
    scales.copy_(scales.view(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).reshape(scales.shape))
    gate = plant("gate-up-swapped", 3, 10, "gate_proj.weight")
    up = gate.replace("gate_proj", "up_proj")
    for suffix in ("", "_scale", "_scale_2"):
        tensors[gate + suffix], tensors[up + suffix] = tensors[up + suffix], tensors[gate + suffix]

    path = _empty_folder(folder)
    shutil.copyfile(sample.fetch(CONFIG), path / CONFIG)
    save_file(tensors, path / SINGLE_SHARD)
    return planted


def _empty_folder(folder: Location) -> Path:
    path = read_path("folder", folder)
    with os_errors(f"cannot write to {path}"):
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise LabkitError(f"{path} is not empty: a damaged checkpoint must not replace a good one")
    return path
