"""The dense paths against their bars, on a Hopper GPU. Exits 1 if one is missed, or if an output is wrong.

Times are `labkit.time`'s: GPU time in a CUDA graph, with a cold L2. DeepGEMM takes part if vLLM is installed, and
compiles for some seconds at each new shape.
"""

import argparse
import math
import sys
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

import torch
from torch.nn.functional import ScalingType, pad, scaled_mm

import labkit
from labkit import notebook
from labkit.bench.roofline import ceilings

DEVICE = notebook.pick_device()

MATMUL_BAR = 0.9  # of a peer's speed, as a geometric mean
MATMUL_TOKENS = [1, 64, 128, 1024, 4096]
MATMUL_SHAPES = [  # DeepSeek-V3's N and K
    (1536, 7168),
    (3072, 1536),
    (24576, 7168),
    (4096, 512),
    (7168, 2048),
    (4608, 7168),
    (512, 7168),
    (7168, 2304),
    (7168, 512),
]
PEER_ERROR = 1e-2  # relative L2: enough to show that a peer was given its scales in the right layout

QUANTIZER_BAR = 0.8  # of the read bandwidth
QUANTIZER_SHAPES = [(8192, 4096), (8192, 7168), (8192, 13824)]  # 64 MiB and more
QUANTIZER_MODES = {"groups of 128": {"group_size": 128}, "per token": {"group_size": -1}, "static": {"scale": 0.02}}

W4A4_BAR = 1.15  # times W4A16's time
W4A4_BAR_FROM_TOKENS = 128
LAYER_TOKENS = [5, 128, 1024, 8192]
EXPERTS, TOP_K, HIDDEN, INNER = 48, 6, 7168, 3072


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def fp8_parts(tensor):
    parts = tensor.parts()
    return parts["codes"], parts["scales"]


def column_major(matrix):
    return matrix.new_empty(matrix.shape[::-1]).T.copy_(matrix)


def cublas(x, w):
    """It needs multiples of 4, both of tokens and of scales along K. The padding is done here, and not timed."""
    (codes, scales), (w_codes, w_scales) = fp8_parts(x), fp8_parts(w)
    tokens = len(codes)
    extra_rows = (0, 0, 0, -tokens % 4)
    codes = pad(codes.view(torch.uint8), extra_rows).view(codes.dtype)
    scales = column_major(pad(scales, extra_rows, value=1))
    w_scales = pad(w_scales, (0, -w_scales.shape[1] % 4), value=1).T
    recipes = (scales, ScalingType.BlockWise1x128, w_scales, ScalingType.BlockWise128x128)
    return lambda: scaled_mm(codes, w_codes.T, *recipes)[:tokens]


def deepgemm(x, w):
    from vllm.utils.deep_gemm import fp8_gemm_nt, get_col_major_tma_aligned_tensor

    (codes, scales), weights = fp8_parts(x), fp8_parts(w)
    scales = get_col_major_tma_aligned_tensor(scales)
    out = torch.empty(len(x), len(w), dtype=torch.bfloat16, device=DEVICE)

    def call():
        fp8_gemm_nt((codes, scales), weights, out, is_deep_gemm_e8m0_used=False)
        return out

    return call


def gpu_us(call):
    timing = labkit.time(call)
    if timing.note:
        raise RuntimeError(f"not timed in a graph: {timing.note}")
    return timing.median_us


def peer_us(peer, x, w, want):
    """NaN if it fails, so that the other points are still measured."""
    try:
        call = peer(x, w)
        if not (error := labkit.compare(call(), want).rel_l2) < PEER_ERROR:
            raise ArithmeticError(f"relative error {error:.3g}")
        return gpu_us(call)
    except Exception as error:
        print(f"{peer.__name__} failed at {len(x)} tokens by {list(w.shape)}: {str(error)[:200]}")
        return math.nan


def matmul_keeps_up(token_counts):
    peers = {"cuBLAS": cublas} | ({"DeepGEMM": deepgemm} if find_spec("vllm") else {})
    speedups = {name: [] for name in peers}
    print(f"\nBlock-FP8 matmul of quantized tokens: µs (speed-up over {', '.join(peers)})")
    print(f"{'N x K':>13}", *(f"{f'T = {tokens}':>20}" for tokens in token_counts))
    for rows, columns in MATMUL_SHAPES:
        w = labkit.quantize(normal(rows, columns), "fp8-block")
        cells = []
        for tokens in token_counts:
            x = labkit.quantize_activations(normal(tokens, columns), "fp8", group_size=128)
            want = labkit.reference.matmul(x, w, out_dtype=torch.float32)
            call = partial(labkit.matmul, x, w)
            labkit.compare(call(), want).check()
            ours = gpu_us(call)
            for name, peer in peers.items():
                speedups[name].append(peer_us(peer, x, w, want) / ours)
            cells.append(f"{ours:.1f} ({', '.join(f'{each[-1]:.2f}' for each in speedups.values())})")
        print(f"{rows:>6} x {columns:<4}", *(f"{cell:>20}" for cell in cells), flush=True)
    means = {name: math.nan if math.isnan(sum(each)) else geometric_mean(each) for name, each in speedups.items()}
    print("Geometric mean:", ", ".join(f"{mean:.2f} of {name}" for name, mean in means.items()), f"(bar {MATMUL_BAR})")
    return any(mean >= MATMUL_BAR for mean in means.values())


def quantizer_keeps_up():
    bandwidth = ceilings(DEVICE).bytes_per_us
    shares = []
    print(f"\nFP8 quantizer: µs (bytes read and written, as a share of {bandwidth / 1e3:,.0f} GB/s)")
    print(f"{'T x K':>13}", *(f"{mode:>20}" for mode in QUANTIZER_MODES))
    for tokens, columns in QUANTIZER_SHAPES:
        x = normal(tokens, columns)
        cells = []
        for options in QUANTIZER_MODES.values():
            call = partial(labkit.quantize_activations, x, "fp8", **options)
            want = labkit.reference.quantize_activations(x, "fp8", **options)
            assert torch.equal(call().dequantize(), want.dequantize()), f"wrong codes with {options}"
            time = gpu_us(call)
            shares.append((x.nbytes + want.nbytes) / time / bandwidth)
            cells.append(f"{time:.1f} ({shares[-1]:.0%})")
        print(f"{tokens:>6} x {columns:<5}", *(f"{cell:>19}" for cell in cells), flush=True)
    print(f"Lowest: {min(shares):.0%} (bar {QUANTIZER_BAR:.0%})")
    return min(shares) >= QUANTIZER_BAR


def nvfp4_layer(experts, top_k):
    gate, up, down = (
        labkit.quantize(normal(experts, rows, columns).mul_(columns**-0.5), "nvfp4")
        for rows, columns in [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    )
    router = normal(experts, HIDDEN) * HIDDEN**-0.5 if experts > 1 else None
    return labkit.MoELayer(gate, up, down, router, top_k, renormalize=True, swiglu_limit=10, activations="none")


def w4a4_keeps_up():
    kept_up = True
    print(f"\nDeepSeek-V4 in NVFP4: µs of W4A16, of W4A4 with static scales (their ratio; bar {W4A4_BAR})")
    print(f"{'':>14}", *(f"{f'T = {tokens}':>24}" for tokens in LAYER_TOKENS))
    for name, sizes in {"shared expert": (1, 1), "routed experts": (EXPERTS, TOP_K)}.items():
        layer = nvfp4_layer(*sizes)
        lab = notebook.setup("random", layer)
        layers = {"W4A16": layer, "W4A4": layer.with_activations("nvfp4", calibrate=lab.x)}
        sweep = notebook.time_layers(lab, layers, LAYER_TOKENS)
        cells = []
        for tokens in LAYER_TOKENS:
            plain, rounded = (sweep.median_us(series, tokens) for series in layers)  # NaN where the output was wrong
            kept_up &= rounded / plain <= (W4A4_BAR if tokens >= W4A4_BAR_FROM_TOKENS else math.inf)
            cells.append(f"{plain:.1f}, {rounded:.1f} ({rounded / plain:.2f})")
        print(f"{name:>14}", *(f"{cell:>24}" for cell in cells), f" {sweep.method}", flush=True)
    return kept_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["matmul", "quantizer", "w4a4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=MATMUL_TOKENS, help="for the matmul")
    options = parser.parse_args()
    if DEVICE.type != "cuda":
        sys.exit("This benchmark needs a GPU.")
    parts = {"matmul": partial(matmul_keeps_up, options.tokens), "quantizer": quantizer_keeps_up, "w4a4": w4a4_keeps_up}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    if missed := [name for name in options.only or parts if not parts[name]()]:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
