"""How long `diagnose` takes for a layer of Qwen3-30B-A3B's size and 64 tokens.

    python tests/benchmarks/diagnose_time.py [--device cuda] [--experts 128] [--formats bf16 nvfp4]

Noise a little over the limit is its worst case, since other kinds of honest rounding are then replayed too.
"""

import argparse
import time

import torch

import labkit

HIDDEN, INTERMEDIATE, TOP_K, TOKENS = 2048, 768, 8, 64
LAYERS = {
    "bf16": lambda layer: layer,
    "fp8-block": lambda layer: layer.quantize("fp8-block"),
    "int4": lambda layer: layer.quantize("int4", symmetric=False),
    "nvfp4": lambda layer: layer.quantize("nvfp4"),
    "nvfp4-w4a4": lambda layer: layer.quantize("nvfp4").with_activations("nvfp4"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--formats", nargs="+", choices=LAYERS, default=list(LAYERS))
    arguments = parser.parse_args()
    device, experts = torch.device(arguments.device), arguments.experts
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    gate, up = (normal(experts, INTERMEDIATE, HIDDEN) for _ in range(2))
    down, router = normal(experts, HIDDEN, INTERMEDIATE), normal(experts, HIDDEN)
    original = labkit.MoELayer(gate, up, down, router, TOP_K, renormalize=True)
    x = normal(TOKENS, HIDDEN) * HIDDEN**0.5
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, {experts} experts")
    for name in arguments.formats:
        layer = LAYERS[name](original)
        right = layer.reference(x).to(x.dtype)
        swapped = layer.replace(gate=layer.up, up=layer.gate).reference(x).to(x.dtype)
        cases = {
            "right": (None, right),
            "named": ("gate-up-swapped", swapped),
            "unknown": ("unknown", right.roll(1, 1)),
            "noise": ("unknown", right * (1 + 0.07 * torch.randn_like(right))),
        }
        figures = []
        for case, (fault, output) in cases.items():
            began = time.perf_counter()
            found = labkit.diagnose(layer, x, output)  # its verdict is on the host, so it has waited for the device
            figures.append(f"{case} {time.perf_counter() - began:.2f} s")
            assert found.fault == fault, found
        print(f"{name:12}{', '.join(figures)}")


if __name__ == "__main__":
    main()
