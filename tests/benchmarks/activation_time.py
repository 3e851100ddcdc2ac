"""Each activation's time beside SwiGLU's for the same bytes and FLOPs, on a GPU. Exits 1 if one is over 5% slower.

Times are `labkit.time`'s: GPU time in a CUDA graph, with a cold L2. Each output is first checked against the reference.
"""

import argparse
import sys
from functools import partial

import torch

import labkit

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
BAR = 1.05
GATED = {
    "gpt-oss": {"swiglu_limit": 7.0},
    "geglu": {},
    "geglu-tanh": {},
    "situ": {"gate_softcap": 4.0, "up_softcap": 25.0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8-block", "nvfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 4096])
    arguments, slowest = parser.parse_args(), 0.0
    for format in arguments.formats:
        # Two matrices that are half as wide again have the weights of three.
        swiglu, wide = (
            labkit.random_layer(f"{EXPERTS},{TOP_K},{HIDDEN},{width}", format=format, device="cuda")
            for width in (WIDTH, WIDTH * 3 // 2)
        )
        layers = {name: swiglu.replace(act_fn=name, **options) for name, options in GATED.items()}
        layers["relu2"] = wide.replace(gate=None, act_fn="relu2")
        for tokens in arguments.tokens:
            x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
            for layer in (swiglu, *layers.values()):  # a kernel that skips work would otherwise look fast
                routing, rounding = layer.reference.route(x), "fp8" if format.startswith("fp8") else "none"
                got, want = layer.routed(x, *routing), layer.reference.routed(x, *routing)
                labkit.compare(got, want).check(activations=rounding, integer_weights=format.startswith("int"))
            base = labkit.time(partial(swiglu, x)).median_us
            ratios = {name: labkit.time(partial(layer, x)).median_us / base for name, layer in layers.items()}
            slowest = max(slowest, *ratios.values())
            print(f"{format:10}{tokens:5} tokens {base:7.1f} us ", *(f" {name} {r:.3f}" for name, r in ratios.items()))
    return int(slowest > BAR)


if __name__ == "__main__":
    sys.exit(main())
