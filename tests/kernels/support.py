"""What the kernel tests share. They run on the GPU if there is one, and otherwise in the interpreter."""

import torch

import labkit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=BF16, scale=1.0):
    return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(scale)


def shuffled_groups(experts, columns, group_size):
    return torch.stack([torch.randperm(columns, device=DEVICE) // group_size for _ in range(experts)])


def matrices(experts, rows, columns, format, *, dtype=BF16, scale=None, act_order=False, **options):
    """Experts of different magnitudes, so that one expert's scales cannot pass for another's."""
    values = randn(experts, rows, columns, dtype=dtype, scale=scale or columns**-0.5)
    if scale is None:
        values *= torch.linspace(0.5, 1.5, experts, device=DEVICE, dtype=dtype)[:, None, None]
    if act_order:
        options["g_idx"] = shuffled_groups(experts, columns, options["group_size"])
    return labkit.quantize(values, format, **options)


def expert_weights(experts, hidden, inner, format, *, apart=False, **options):
    """(w1, w2), with gate and up in one tensor or `apart`."""
    if apart:
        w1 = tuple(matrices(experts, inner, hidden, format, **options) for _ in range(2))
    else:
        w1 = matrices(experts, 2 * inner, hidden, format, **options)
    return w1, matrices(experts, hidden, inner, format, **options)


def routing(tokens, experts, top_k):
    return labkit.reference.route(randn(tokens, experts, dtype=FP32), top_k)


def hold(got, want, format, activations="auto", backend="triton"):
    """Hold a result to the limits for its dtype, weights and activations."""
    if activations == "auto":
        activations = "fp8" if format.startswith("fp8") else "none"
    comparison = labkit.compare(got, want)
    rounding = activations.removesuffix("-ue8m0")
    comparison.check(activations=rounding, integer_weights=format.startswith("int"), backend=backend)
    return comparison


def check_experts(x, w1, w2, weights, ids, *, backend="triton", **options):
    got = labkit.fused_experts(x, w1, w2, weights, ids, backend=backend, **options)
    assert got.dtype == x.dtype
    want = labkit.reference.fused_experts(x, w1, w2, weights, ids, **options)
    hold(got, want, getattr(w2, "format", "plain"), options.get("activations", "auto"), backend)
    return got


def same_bits(first, second):
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def awkward_tokens(tokens, width, dtype):
    """With negatives, outliers, tiny values, a group of zeros and a token of zeros."""
    x = randn(tokens, width, dtype=FP32)
    x[0, ::37] *= -3000
    x[1] *= 1e-6
    x[2, :128] = 0
    x[3] = 0
    return x.to(dtype)


def assert_same_codes(x, format, **options):
    got = labkit.quantize_activations(x, format, backend="triton", **options)
    want = labkit.reference.quantize_activations(x, format, **options)
    assert got.format == want.format
    ours, theirs = got.parts(), want.parts()
    assert ours.keys() == theirs.keys()
    for name, part in theirs.items():
        if isinstance(part, torch.Tensor):
            assert ours[name].shape == part.shape, name
            assert same_bits(ours[name], part), name
        else:
            assert ours[name] == part, name
