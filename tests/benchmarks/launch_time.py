"""Where a call's time goes on a GPU, launch by launch, at the points of `labkit bench`.

The times are torch.profiler's, in a CUDA graph with a cold L2. An overlap counts for the earlier launch.
"""

import argparse
import sys
from functools import partial

import torch

from labkit.bench.implementations import Weights, ours
from labkit.bench.models import find_model
from labkit.bench.timing import profile_calls


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["dsv3-tp8", "qwen3-next"])
    parser.add_argument("--formats", nargs="+", default=["int4"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    for name, model in map(find_model, options.models):
        experts, hidden, inner = model.experts, model.hidden, model.inner
        w1, w2 = normal(experts, 2 * inner, hidden) * hidden**-0.5, normal(experts, hidden, inner) * inner**-0.5
        for format in options.formats:
            run = ours(Weights(w1, w2, model.top_k), format)
            calls = [partial(run, normal(T, hidden), torch.randn(T, experts, device="cuda")) for T in model.tokens]
            for tokens, launches in zip(model.tokens, profile_calls(calls, w1.device), strict=True):
                times = ", ".join(f"{each.kernel} {each.idle_us + each.us:.1f}" for each in launches)
                print(f"{name}, {format}, T = {tokens}, µs: {times}", flush=True)
