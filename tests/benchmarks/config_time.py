"""How far the selected config is from its neighbours on a GPU, on layers that the rules were not fitted to.

At each number of tokens, the default is timed beside the configs for half and for twice as many. Times are
`labkit.time`'s, in µs from the logits. Each default's output is first checked against the reference.
"""

import argparse
import sys
from contextlib import suppress
from functools import partial
from statistics import geometric_mean

import torch

import labkit
from labkit.bench.models import Format, find_model

# Qwen3.5-122B, Qwen3-Coder-480B at TP4, GLM-5 at TP8 and Mixtral-8x22B at TP8
MODELS = ["256,8,3072,1024", "160,8,6144,640", "256,8,6144,256", "8,2,6144,2048"]
FORMATS = ["bf16", "fp8-block", "int4"]
TOKENS = [1, *(3 * 2**power for power in range(12))]
CHECKED = 8  # of a call's tokens


def times(layer, tokens):
    """The default's, then each neighbour's that can run so many tokens."""
    experts, hidden = layer.router.shape
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    logits = torch.randn(tokens, experts, device="cuda")
    matrices, options = ((layer.gate, layer.up), layer.down), {"activations": layer.activations}
    call = partial(labkit.fused_moe, x, *matrices, logits, layer.top_k, **options)
    want = labkit.reference.fused_moe(x[:CHECKED], *matrices, logits[:CHECKED], layer.top_k, **options)
    labkit.compare(call()[:CHECKED], want).check(**options, integer_weights=layer.down.format.startswith("int"))

    measured = [labkit.time(call).median_us]
    for config in {layer.config(max(1, tokens // 2)), layer.config(2 * tokens)} - {layer.config(tokens)}:
        with suppress(labkit.LabkitError):
            measured.append(labkit.time(partial(call, config=config)).median_us)
    return measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="as for labkit bench")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}: the default's time over the best, at {TOKENS} tokens")
    ratios = []
    for name, model in map(find_model, options.models):
        for format in map(Format.read, options.formats):
            sizes = model.experts, model.top_k, model.hidden, model.inner
            layer = labkit.random_layer(sizes, format=format.weights, device="cuda")
            layer = layer.replace(renormalize=False, activations=format.activations)
            row = [each[0] / min(each) for each in (times(layer, tokens) for tokens in TOKENS)]
            print(f"{name}, {format}:", *(f"{each:.2f}" for each in row), flush=True)
            ratios += row
    print(f"{len(ratios)} points: geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")
