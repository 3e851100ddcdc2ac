"""Each way into the kernels at Qwen3-30B-A3B's shape: wall time of an eager call, and GPU time in a CUDA graph.

Then what a number of tokens that is new costs each of a model's layers. Exits 1 if a one-token call misses a bar.
"""

import argparse
import sys
from functools import partial
from statistics import median
from time import perf_counter

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import labkit
from labkit.bench.timing import wall_us
from labkit.integrations.experts import QuantizedExperts
from labkit.layer import Origin

FORMATS = ["bf16", "fp8-block", "int4", "nvfp4"]
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
MOST_EAGER_US = 80
MOST_ROUTED_EXTRA_US = 3  # over fused_moe, in a graph
NO_BAR = ("layer(x), shared expert", "layer(x), float32 router", "layer(x), compiled", "fused_moe, float16")
CALLS = 16
NEW_COUNTS = range(35, 64, 2)  # all of which take the same kernels


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def make_layer(experts, format, router):
    matrices = normal(experts, INNER, HIDDEN), normal(experts, INNER, HIDDEN), normal(experts, HIDDEN, INNER)
    return labkit.MoELayer(*matrices, router, min(TOP_K, experts), renormalize=True).quantize(format)


def transformers_experts(format):
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INNER}
    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="labkit"))
    weights = {"gate_up_proj": normal(EXPERTS, 2 * INNER, HIDDEN), "down_proj": normal(EXPERTS, HIDDEN, INNER)}
    module.load_state_dict(weights, assign=True)
    return module if format == "bf16" else QuantizedExperts(module, format, "auto", {})


def shard_of(layer, count):
    held = {role: getattr(layer, role)[:count] for role in ("gate", "up", "down")}
    return layer.replace(**held, _origin=Origin(held=tuple(range(count))))


def entry_points(layer, shard, shared, module, tokens):
    x = normal(tokens, HIDDEN) * HIDDEN**0.5
    logits = x.float() @ layer.router.float().T
    weights, ids = layer.route(x)
    matrices = (layer.gate, layer.up), layer.down
    in_float16 = layer.quantize("fp16") if layer.down.format == "bf16" else layer
    fused_moe = partial(labkit.fused_moe, router_logits=logits, top_k=TOP_K, renormalize=True)
    return {
        "fused_moe": partial(fused_moe, x, *matrices),
        "fused_experts": partial(labkit.fused_experts, x, *matrices, weights, ids),
        "layer.routed": partial(layer.routed, x, weights, ids),
        "layer(x)": partial(layer, x),
        "shard.routed": partial(shard.routed, x, weights, ids),
        "shard(x)": partial(shard, x),
        "transformers": partial(module, x, ids, weights.bfloat16()),
        "layer(x), shared expert": partial(layer.replace(shared_expert=shared), x),
        "layer(x), float32 router": partial(layer.replace(router=layer.router.float()), x),
        "layer(x), compiled": partial(torch.compile(layer, fullgraph=True, dynamic=False), x),
        "fused_moe, float16": partial(fused_moe, x.half(), (in_float16.gate, in_float16.up), in_float16.down),
    }


def eager_us(call):
    def calls():
        for _ in range(CALLS):
            call()

    return median(wall_us(calls, torch.device("cuda")) for _ in range(25)) / CALLS


def host_us(call):
    torch.cuda.synchronize()
    began = perf_counter()
    call()
    return (perf_counter() - began) * 1e6


def measure_new_counts(format):
    layers = [make_layer(EXPERTS, format, normal(EXPERTS, HIDDEN)) for _ in range(4)]
    batches = [normal(tokens, HIDDEN) for tokens in NEW_COUNTS]
    times = [[host_us(partial(layer, x)) for layer in layers] for x in batches]
    by_layer = ", ".join(f"{median(each):,.0f}" for each in zip(*times, strict=True))
    print(f"{format}, a new T, the host's µs in each layer: {by_layer}", flush=True)


@torch.no_grad()
def measure(format, token_counts):
    """Prints each time, and returns the bars that were missed."""
    layer = make_layer(EXPERTS, format, normal(EXPERTS, HIDDEN))
    parts = shard_of(layer, EXPERTS // 4), make_layer(1, format, None), transformers_experts(format)
    missed = []
    for tokens in token_counts:
        torch.compiler.reset()
        calls = entry_points(layer, *parts, tokens)
        in_graph = {name: labkit.time(call).median_us for name, call in calls.items()}
        for name, call in calls.items():
            eager = eager_us(call) if tokens == 1 else None
            shown = "" if eager is None else f", eager {eager:.0f} µs"
            print(f"{format}, T = {tokens}, {name}: graph {in_graph[name]:.1f} µs{shown}", flush=True)
            if eager is not None and eager > MOST_EAGER_US and name not in NO_BAR:
                missed.append(f"eager {name} in {format}")
        if tokens == 1 and in_graph["layer.routed"] > in_graph["fused_moe"] + MOST_ROUTED_EXTRA_US:
            missed.append(f"layer.routed in {format}")
    measure_new_counts(format)
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    if missed := [bar for format in options.formats for bar in measure(format, options.tokens)]:
        sys.exit(f"Missed: {', '.join(missed)}")
