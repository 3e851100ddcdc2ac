"""What `labkit bench` cannot name, at Qwen3-30B-A3B's shape on a GPU: other scales, act-order and float16 tokens.

Times are `labkit.time`'s, in µs from the logits. Each output is first checked against the reference.
"""

import argparse
import sys
from functools import partial

import torch

import labkit

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
TOKENS = (1, 128, 8192)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The format and its options, the dtype that is quantized (which integer scales take), and the tokens' dtype.
CASES = {
    "int4": ("int4", {}, BF16, BF16),
    "int4, act-order": ("int4", {"g_idx": None}, BF16, BF16),
    "int4, zero points and float16 scales": ("int4", {"symmetric": False}, FP16, BF16),
    "the same, float16 tokens": ("int4", {"symmetric": False}, FP16, FP16),
    "int4, float32 scales": ("int4", {}, FP32, BF16),
    "FP8 in blocks of 64": ("fp8-block", {"block": (64, 64)}, BF16, BF16),
    "bf16, float16 tokens": ("bf16", {}, BF16, FP16),
    "fp32": ("fp32", {}, FP32, BF16),
}


def stack(rows, columns, format, options, dtype):
    if "g_idx" in options:
        options = {"g_idx": torch.rand(EXPERTS, columns, device="cuda").argsort() // 128}
    values = torch.randn(EXPERTS, rows, columns, device="cuda", dtype=dtype).mul_(columns**-0.5)
    return labkit.quantize(values, format, **options)


def microseconds(w1, w2, tokens, dtype):
    x, logits = torch.randn(tokens, HIDDEN, device="cuda", dtype=dtype), torch.randn(tokens, EXPERTS, device="cuda")
    call = partial(labkit.fused_moe, x, w1, w2, logits, TOP_K, renormalize=True)
    error = labkit.compare(call(), labkit.reference.fused_moe(*call.args, **call.keywords))
    error.check(activations="fp8" if w2.format == "fp8-block" else "none", integer_weights=w2.format == "int4")
    return labkit.time(call).median_us


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    for name, (*stored, dtype) in CASES.items():
        w1, w2 = stack(2 * INNER, HIDDEN, *stored), stack(HIDDEN, INNER, *stored)
        print(f"{name:40}", *(f"{microseconds(w1, w2, tokens, dtype):9.1f}" for tokens in TOKENS), flush=True)
