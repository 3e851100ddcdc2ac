"""Where a call's time goes on a GPU, launch by launch, at the points of `labkit bench`.

The times are torch.profiler's, in a CUDA graph with a cold L2. An overlap counts for the earlier launch.
"""

import argparse
import sys
from functools import partial

import torch

from labkit.bench.implementations import ours
from labkit.bench.models import find_model
from labkit.bench.suite import _draw_weights
from labkit.bench.timing import profile_calls

DEVICE = torch.device("cuda")


def batch(model, tokens):
    x = torch.randn(tokens, model.hidden, device=DEVICE, dtype=torch.bfloat16)
    return x, torch.randn(tokens, model.experts, device=DEVICE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["dsv3-tp8", "qwen3-next"])
    parser.add_argument("--formats", nargs="+", default=["int4"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    for name, model in map(find_model, options.models):
        weights = _draw_weights(model, DEVICE)
        for format in options.formats:
            run = ours(weights, format)
            calls = [partial(run, *batch(model, T)) for T in model.tokens]
            for tokens, launches in zip(model.tokens, profile_calls(calls, DEVICE), strict=True):
                times = ", ".join(f"{each.kernel} {each.idle_us + each.us:.1f}" for each in launches)
                print(f"{name}, {format}, T = {tokens}, µs: {times}", flush=True)
