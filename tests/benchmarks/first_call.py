"""What a loaded Qwen3-30B-A3B layer costs at first: compile time, compiled variants and GPU memory.

Each format has a new process and an empty compile cache. Exits 1 if a bar is missed, or if an output is wrong.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

import labkit
from labkit import notebook
from labkit.bench.timing import wall_us

FORMATS = ["bf16", "fp8-block", "int4", "nvfp4"]
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768

FIRST_TOKENS = 2000  # its kernels are among the slowest to compile
# Triton compiles apart for 1 and for multiples of 16, so the sweep has both those and odd counts throughout.
SWEEP = sorted({*range(1, 257), *range(256, 8193, 64), *range(257, 8193, 62)})

MOST_SECONDS = 15
MOST_VARIANTS = 40
MOST_MEMORY = 1.15  # times the bytes on disk


class Costs(NamedTuple):
    first_s: float
    slowest_later_s: float
    first_variants: int
    variants: Counter  # by kernel
    disk_bytes: int
    gpu_bytes: int

    @property
    def within_bars(self):
        return (
            max(self.first_s, self.slowest_later_s) < MOST_SECONDS
            and 0 < self.variants.total() <= MOST_VARIANTS
            and self.gpu_bytes <= MOST_MEMORY * self.disk_bytes
        )


def save_layer(format, scratch):
    device = notebook.pick_device()
    torch.manual_seed(0)

    def weights(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    gate, up, down = weights(EXPERTS, INNER, HIDDEN), weights(EXPERTS, INNER, HIDDEN), weights(EXPERTS, HIDDEN, INNER)
    layer = labkit.MoELayer(gate, up, down, weights(EXPERTS, HIDDEN), TOP_K, renormalize=True)
    labkit.save_moe(layer.quantize(format), scratch / format)


def compiled(cache):
    return Counter(path.stem for path in cache.rglob("*.cubin"))


def measure(format, scratch, first_tokens):
    device = notebook.pick_device()
    torch.manual_seed(0)
    cache, folder = scratch / f"{format}-cache", scratch / format
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    disk_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    x = torch.randn(SWEEP[-1], HIDDEN, device=device, dtype=torch.bfloat16)

    before = torch.cuda.memory_allocated()
    layer = labkit.load_moe(folder, device=device)

    def seconds(tokens):
        return wall_us(partial(layer, x[:tokens]), device) / 1e6

    first_s = seconds(first_tokens)
    gpu_bytes = torch.cuda.memory_allocated() - before
    first_variants = compiled(cache).total()
    costs = Costs(first_s, max(map(seconds, SWEEP)), first_variants, compiled(cache), disk_bytes, gpu_bytes)

    first = x[:first_tokens]
    error = labkit.compare(layer(first), layer.reference.routed(first, *layer.route(first)))
    assert all(each.used <= 1 for each in error.criteria(notebook.limits_of(layer, x.dtype))), f"{format} is wrong"
    return costs


def report(format, costs):
    print(
        f"{format}: first call {costs.first_s:.1f} s for {costs.first_variants} kernels,",
        f"slowest later call {costs.slowest_later_s:.1f} s;",
        f"{costs.gpu_bytes / 2**20:,.0f} MiB on the GPU, {costs.gpu_bytes / costs.disk_bytes:.3f} times the file",
    )
    kernels = ", ".join(f"{count} {name}" for name, count in costs.variants.most_common())
    print(f"  {costs.variants.total()} variants: {kernels}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", type=int, default=FIRST_TOKENS, help="of the first call")
    options = parser.parse_args()
    formats, tokens = options.formats, options.tokens
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}: {tokens:,} tokens, then {len(SWEEP)} counts from 1 to {SWEEP[-1]:,}")
    print(f"Bars: {MOST_SECONDS} s, {MOST_VARIANTS} variants, {MOST_MEMORY} times the file")
    missed = []
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(len(formats), max_tasks_per_child=1) as pool:
        # All are on disk first, so that no format is timed while another is being quantized or written.
        list(pool.map(partial(save_layer, scratch=Path(scratch)), formats))
        os.sync()
        measured = pool.map(partial(measure, scratch=Path(scratch), first_tokens=tokens), formats)
        for format, costs in zip(formats, measured, strict=True):
            report(format, costs)
            if not costs.within_bars:
                missed.append(format)
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
