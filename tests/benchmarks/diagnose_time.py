"""How long `diagnose` takes for a layer of Qwen3-30B-A3B's size. It exits 1 if any diagnosis takes over 10 s on a GPU.

    python tests/benchmarks/diagnose_time.py [--device cuda] [--experts 128] [--tokens 256] [--formats bf16 nvfp4]

Noise a little over the limit is its worst case: every replay and fit is tried, and so are other kinds of rounding.
"""

import argparse
import time

import torch

import labkit

HIDDEN, INTERMEDIATE, TOP_K, MOST_SECONDS = 2048, 768, 8, 10
LAYERS = {
    "bf16": lambda layer: layer,
    "fp8-block": lambda layer: layer.quantize("fp8-block"),
    "int4": lambda layer: layer.quantize("int4", symmetric=False),
    "nvfp4": lambda layer: layer.quantize("nvfp4"),
    "nvfp4-w4a4": lambda layer: layer.quantize("nvfp4").with_activations("nvfp4"),
}


def outputs(layer, x):
    """By name, each with the step that it should get."""
    reference, (weights, ids) = layer.reference, layer.reference.route(x)
    right = reference(x)
    return {
        "right": (None, right),
        "swapped": ("gate-up", layer.replace(gate=layer.up, up=layer.gate).reference(x)),
        "other experts": ("routing", reference.routed(x, weights, (ids + 1) % layer.num_experts)),
        "short K": ("gate-up", reference.routed(x * (torch.arange(HIDDEN, device=x.device) >= 128), weights, ids)),
        "scaled x": ("gate-up", reference.routed(x / 2, weights, ids)),
        "shifted channels": ("down", right.roll(1, 1)),
        "noise": (None, right * (1 + 0.07 * torch.randn_like(right))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--formats", nargs="+", choices=LAYERS, default=list(LAYERS))
    arguments = parser.parse_args()
    device, experts = torch.device(arguments.device), arguments.experts
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    gate, up = (normal(experts, INTERMEDIATE, HIDDEN) for _ in range(2))
    down, router = normal(experts, HIDDEN, INTERMEDIATE), normal(experts, HIDDEN)
    original = labkit.MoELayer(gate, up, down, router, TOP_K, renormalize=True)
    x = normal(arguments.tokens, HIDDEN) * HIDDEN**0.5
    on_gpu, slowest, misjudged = device.type == "cuda", 0.0, 0
    print(f"{torch.cuda.get_device_name(device) if on_gpu else device}, {experts} experts, {len(x)} tokens")
    for name in arguments.formats:
        layer = LAYERS[name](original)
        for case, (step, output) in outputs(layer, x).items():
            began = time.perf_counter()
            found = labkit.diagnose(layer, x, output.to(x.dtype))  # its verdict is on the host, so it has waited
            seconds = time.perf_counter() - began
            as_expected = (found.step, bool(found)) == (step, case == "right")
            slowest, misjudged = max(slowest, seconds), misjudged + (not as_expected)
            print(f"{name:12}{case:18}{seconds:6.2f} s  {found.fault}, {found.step}{'  MISJUDGED' * (not as_expected)}")
    print(f"The slowest took {slowest:.2f} s.")
    raise SystemExit(misjudged > 0 or (on_gpu and slowest > MOST_SECONDS))


if __name__ == "__main__":
    main()
