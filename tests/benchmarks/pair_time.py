"""Every pair of weight and activation formats, then other ways of storing a layer, at Qwen3-30B-A3B's shape on a GPU.

Times are `labkit.time`'s, in µs from the logits, at 1, 128 and 8,192 tokens. Each output is first checked against the
reference.
"""

import argparse
import sys
from functools import partial

import torch

import labkit

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
TOKENS = (1, 128, 8192)
CHECKED = 128  # of a call's tokens
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WEIGHTS = ("bf16", "fp16", "fp32", "fp8-block", "fp8-channel", "mxfp8", "int8", "int4", "nvfp4", "mxfp4")
ACTIVATIONS = ("none", "fp8", "fp8-ue8m0", "mxfp8", "int8", "nvfp4", "mxfp4")

ZEROS = {"symmetric": False, "dtype": FP16}  # integer scales take the dtype that is quantized
# The format, its options, the activations and the tokens' dtype.
OTHERS = {
    "int4, act-order": ("int4", {"orders": 1}, "none", BF16),
    "int4, an act-order each for gate and up": ("int4", {"orders": 2}, "none", BF16),
    "int4, zero points and float16 scales": ("int4", ZEROS, "none", BF16),
    "the same, float16 tokens": ("int4", ZEROS, "none", FP16),
    "the same in groups of 32, int8 activations": ("int4", ZEROS | {"group_size": 32}, "int8", BF16),
    "int4, float32 scales": ("int4", {"dtype": FP32}, "none", BF16),
    "FP8 in blocks of 64, FP8 activations": ("fp8-block", {"block": (64, 64)}, "fp8", BF16),
    "FP8 in blocks of 64, 16-bit activations": ("fp8-block", {"block": (64, 64)}, "none", BF16),
    "bf16, float16 tokens": ("bf16", {}, "none", FP16),
    "bf16, float32 tokens": ("bf16", {}, "none", FP32),
    "int4, float32 tokens": ("int4", {}, "none", FP32),
    "fp32, float32 tokens": ("fp32", {"dtype": FP32}, "none", FP32),
}


def weights(format, dtype=BF16, orders=0, **options):
    def stack(rows, columns):
        order = {"g_idx": torch.rand(EXPERTS, columns, device="cuda").argsort() // 128} if orders else {}
        values = torch.randn(EXPERTS, rows, columns, device="cuda", dtype=dtype).mul_(columns**-0.5)
        return labkit.quantize(values, format, **options, **order)

    w1 = (stack(INNER, HIDDEN), stack(INNER, HIDDEN)) if orders == 2 else stack(2 * INNER, HIDDEN)
    return w1, stack(HIDDEN, INNER)


def microseconds(w1, w2, activations, dtype, tokens):
    x, logits = torch.randn(tokens, HIDDEN, device="cuda", dtype=dtype), torch.randn(tokens, EXPERTS, device="cuda")
    options = {"renormalize": True, "activations": activations}
    call = partial(labkit.fused_moe, x, w1, w2, logits, TOP_K, **options)
    want = labkit.reference.fused_moe(x[:CHECKED], w1, w2, logits[:CHECKED], TOP_K, **options)
    error = labkit.compare(call()[:CHECKED], want)
    error.check(activations=activations.removesuffix("-ue8m0"), integer_weights=w2.format.startswith("int"))
    return labkit.time(call).median_us


def times(w1, w2, activations, dtype=BF16):
    return " / ".join(f"{microseconds(w1, w2, activations, dtype, tokens):,.1f}" for tokens in TOKENS)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    for format in WEIGHTS:
        stacks = weights(format, FP32 if format == "fp32" else BF16)
        for activations in ACTIVATIONS:
            print(f"{format} + {activations}: {times(*stacks, activations)}", flush=True)
    for name, (format, options, *call) in OTHERS.items():
        print(f"{name}: {times(*weights(format, **options), *call)}", flush=True)
