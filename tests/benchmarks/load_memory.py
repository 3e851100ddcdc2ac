"""Peak memory of loading one layer of a many-layer checkpoint, over that layer's bytes. It should stay under 1.5.

    python tests/benchmarks/load_memory.py [SOURCE ...]

Without a source it writes checkpoints of Granite 3.1 1B-A400M's layer size in several layouts and formats. Each is
loaded in a new process, and the peak is counted from after the imports. Linux only, as it reads /proc.
"""

import json
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors.torch import save_file

from labkit.checkpoints import describe_layer, load_moe

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.checkpoints import handmade

LIMIT = 1.5
EXPERTS, HIDDEN, WIDTH, LAYERS = 32, 1024, 512, 4
MIB = 2**20


def per_expert(writer):
    shapes = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    parts = {f"{name}.{suffix}": part for name, shape in shapes.items() for suffix, part in writer(*shape)[0].items()}
    return {f"experts.{expert}.{name}": part for expert in range(EXPERTS) for name, part in parts.items()}


def fused(first, second, turn=lambda weights: weights):
    shapes = {first: (EXPERTS, 2 * WIDTH, HIDDEN), second: (EXPERTS, HIDDEN, WIDTH)}
    return {name: turn(torch.ones(shape, dtype=torch.bfloat16)) for name, shape in shapes.items()}


CHECKPOINTS = {
    "bf16, per expert": lambda: per_expert(handmade.plain()),
    "bf16, Granite's fused": lambda: fused("input_linear.weight", "output_linear.weight"),
    "bf16, fused and transposed": lambda: fused("experts.gate_up_proj", "experts.down_proj", lambda w: w.mT),
    "fp8-block": lambda: per_expert(handmade.fp8("weight_scale_inv", (128, 128))),
    "nvfp4": lambda: per_expert(handmade.nvfp4(input_scale=0.01)),
    "mxfp4": lambda: per_expert(handmade.mxfp4()),
    "int4, GPTQ act-order": lambda: per_expert(handmade.gptq(4, 128, act_order=True)),
    "int4, AWQ": lambda: per_expert(handmade.awq(128)),
    "int4, compressed-tensors": lambda: per_expert(handmade.packed(4, 128)),
}


def write(folder, block):
    block["gate.weight"] = torch.ones(EXPERTS, HIDDEN, dtype=torch.bfloat16)
    keys = {f"model.layers.{layer}.mlp.{name}": name for layer in range(LAYERS) for name in block}
    save_file({key: block[name].contiguous().clone() for key, name in keys.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(handmade.qwen3_config(HIDDEN, WIDTH, num_experts=EXPERTS)))


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(source, layer):
    before = status_bytes("VmRSS")
    nbytes = load_moe(source, layer).nbytes
    return nbytes, status_bytes("VmHWM") - before


def report(name, source):
    layers = describe_layer(source).moe_layers
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        nbytes, peak = fresh.submit(measure, source, layers[len(layers) // 2]).result()
    print(f"{name:44} layer {nbytes / MIB:7.1f} MiB   peak {peak / MIB:7.1f} MiB   {peak / nbytes:.2f}x", flush=True)
    return peak / nbytes


def main():
    ratios = [report(source, source) for source in sys.argv[1:]]
    for name, make in ({} if ratios else CHECKPOINTS).items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), make())
            ratios.append(report(name, folder))
    return int(max(ratios) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
