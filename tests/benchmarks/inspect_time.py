"""How long `labkit.checkup` takes beside reading the same files, both from a warm page cache and imports aside.

    python tests/benchmarks/inspect_time.py [FOLDER ...]

Without a folder it writes checkpoints of real models' matrix sizes, one tensor for each expert and scale.
Exits 1 if a check-up takes more than 4 times as long as reading the bytes.
"""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import labkit
from labkit.checkpoints.quantization import Form, quantization_config
from labkit.checkpoints.schemes import matrix_tensors

LIMIT = 4
REPEATS = 5
LAYERS = 2
MODELS = {
    "Qwen3-30B-A3B, bf16": (2048, 768, 64, Form("bf16")),
    "Qwen3-30B-A3B, FP8": (2048, 768, 128, Form("fp8-block", (128, 128))),
    "Qwen3-30B-A3B, NVFP4": (2048, 768, 128, Form("nvfp4")),
    "Qwen3-30B-A3B, int4": (2048, 768, 128, Form("int4", (1, 128))),
    "Qwen3-Next, NVFP4": (2048, 512, 512, Form("nvfp4")),
    "Granite 1B-A400M, NVFP4": (1024, 512, 256, Form("nvfp4")),
}


def write(folder, hidden, width, experts, form):
    is_nvfp4 = form.format == "nvfp4"
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    gate, down = (labkit.quantize(torch.randn(shapes[n]).bfloat16(), form.format) for n in ("gate_proj", "down_proj"))
    weight_map = {}
    for layer in range(LAYERS):
        block = f"model.layers.{layer}.mlp"
        tensors = {f"{block}.gate.weight": torch.randn(experts, hidden).bfloat16()}
        for expert in range(experts):
            for name, matrix in zip(shapes, (gate, gate, down), strict=True):
                tensors |= matrix_tensors(f"{block}.experts.{expert}.{name}", matrix, 0.01 if is_nvfp4 else None)
        save_file(tensors, folder / f"model-{layer}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
    config = {"model_type": "qwen3_moe", "hidden_size": hidden, "moe_intermediate_size": width}
    config |= {"num_experts": experts, "num_experts_per_tok": 8, "num_hidden_layers": LAYERS}
    if form.format != "bf16":
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)]
        config["quantization_config"] = quantization_config(form, "nvfp4" if is_nvfp4 else "none", is_nvfp4, routers)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def read_bytes(shards):
    """The least that reading can mean: the bytes pass through one small buffer, and nothing is parsed or kept."""
    buffer = bytearray(2**20)
    for shard in shards:
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def read_tensors(shards):
    """The copy is what makes safetensors read: its own tensors are views of a mapped file."""
    for shard in shards:
        with safe_open(shard, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                file.get_tensor(key).clone()


def measure(name, folder):
    shards = sorted(folder.glob("*.safetensors"))
    calls = (lambda: read_bytes(shards), lambda: read_tensors(shards), lambda: labkit.checkup(folder))
    result = labkit.checkup(folder)
    assert result.ok, result
    gc.freeze()  # as `labkit inspect` does once its imports are done
    # Taking turns spreads a busy machine's noise over all three.
    raw, tensors, checkup = map(min, zip(*([seconds(call) for call in calls] for _ in range(REPEATS)), strict=True))
    size = sum(shard.stat().st_size for shard in shards) / 1e9
    times = f"{raw:8.3f} {tensors:12.3f} {checkup:8.3f} {checkup / raw:8.1f} {checkup / tensors:14.1f}"
    print(f"{name:<28} {size:5.2f} {times}   {result.detected['model']}", flush=True)
    return checkup / raw


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    torch.manual_seed(0)
    print(f"{'':<28}    GB  bytes s  safetensors  checkup  / bytes  / safetensors")
    ratios = [measure(Path(folder).name[:28], Path(folder)) for folder in sys.argv[1:]]
    for name, model in ({} if ratios else MODELS).items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), *model)
            ratios.append(measure(name, Path(folder)))
    sys.exit(max(ratios) > LIMIT)


if __name__ == "__main__":
    main()
