"""Peak GPU memory of a call at 131,072 tokens, beyond its weights, input and output."""

import torch

import labkit

TOKENS = 131_072
CASES = [  # format, activations, x's dtype, E, k, H, I
    ("bf16", "auto", torch.bfloat16, 64, 6, 1024, 2048),
    ("fp8-block", "auto", torch.float32, 24, 6, 5120, 2048),
    ("int4", "auto", torch.float16, 64, 6, 1024, 2048),
    ("nvfp4", "nvfp4", torch.bfloat16, 48, 6, 7168, 3072),
]


def extra_gib(function, *arguments, **options):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = function(*arguments, **options)
    return (torch.cuda.max_memory_allocated() - before - out.nbytes) / 2**30


def measure(format, activations, dtype, experts, top_k, hidden, inner):
    def weights(rows, columns):
        values = torch.randn(experts, rows, columns, dtype=torch.bfloat16, device="cuda").mul_(columns**-0.5)
        return labkit.quantize(values, format)

    x = torch.randn(TOKENS, hidden, dtype=dtype, device="cuda")
    logits = torch.randn(TOKENS, experts, device="cuda")
    arguments = (x, weights(2 * inner, hidden), weights(hidden, inner), logits, top_k)
    kernels = extra_gib(labkit.fused_moe, *arguments, activations=activations)
    reference = extra_gib(labkit.reference.fused_moe, *arguments, activations=activations)
    sizes = f"k {top_k}, H {hidden}, I {inner}"
    print(f"{format}, activations {activations}, {sizes}: kernels {kernels:.2f} GiB, reference {reference:.2f} GiB")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, {TOKENS:,} tokens")
    for case in CASES:
        measure(*case)
