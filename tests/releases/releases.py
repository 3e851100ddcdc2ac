"""Whole tiny checkpoints, and releases of them that are rescaled and quantized as AWQ does it."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

import labkit

GROUP = 32
FAULTS = {  # what is left without its factors
    "norm": r"post_attention_layernorm",
    "router": r"mlp\.gate\.",
    "gate and up": r"(gate|up)_proj",
    "down": r"down_proj",
}


def release(original, folder, *, spread=0.0, but=None, bits=4, offset=0, edit=None):
    """With factors between the norm and the block and between up and down, except on the tensors that match `but`."""
    shutil.copytree(original, folder)
    tensors, seeded = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)

    def multiply(key, factors, offset=0):
        if not (but and re.search(but, key)):
            tensors[key] = (tensors[key] + offset) * factors - offset

    def draw(count):
        return (spread * torch.randn(count, generator=seeded)).exp()

    for router in sorted(key for key in tensors if key.endswith("mlp.gate.weight")):
        block, factors = router.removesuffix("gate.weight"), draw(tensors[router].shape[1])
        multiply(block.replace("mlp.", "post_attention_layernorm.weight"), 1 / factors, offset)
        for key in sorted(key for key in tensors if key.startswith(block) and "down_proj" not in key):
            multiply(key, factors)
            if "up_proj" in key:
                inner = draw(len(tensors[key]))
                multiply(key, 1 / inner[:, None])
                multiply(key.replace("up_proj", "down_proj"), inner)
    if edit:
        edit(tensors)
    if bits:
        for key in [key for key in tensors if ".experts." in key]:
            parts = labkit.quantize(tensors.pop(key), f"int{bits}", group_size=GROUP).parts()
            tensors |= {f"{key}_packed": parts["codes"], f"{key}_scale": parts["scales"]}
        groups = {"all": {"targets": [r"re:.*\.experts\."], "weights": {"num_bits": bits, "group_size": GROUP}}}
        edit_config(folder, quantization_config={"quant_method": "compressed-tensors", "config_groups": groups})
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
