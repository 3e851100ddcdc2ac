"""An expert-parallel layer beside the same layer on one device, and beside its reference.

torchrun --nproc-per-node 1 tests/benchmarks/expert_parallel.py [MODEL [LAYER]]
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import labkit

MODEL = Path(__file__).parents[1] / "golden" / "mixtral-bf16"  # small, and with few kernels to compile
TOKENS = 64


def main(model=MODEL, index=None):
    index = index and int(index)
    layer = labkit.load_expert_parallel(model, index, activations="none")
    whole = labkit.load_moe(model, index, device=layer.device, activations="none")
    x = torch.randn(TOKENS, layer.hidden_size, generator=torch.Generator().manual_seed(0))
    x = x.to(layer.device, torch.bfloat16)
    out = layer(x)
    one_device, reference = (labkit.compare(out, want) for want in (whole(x), whole.reference(x)))
    print(f"{dist.get_backend_config()}, torch {torch.__version__}, {layer}")
    print(f"relative L2: {one_device.rel_l2:.1e} from one device, {reference.rel_l2:.1e} from the reference")
    integers = layer.shard.gate.format.startswith("int")
    reference.check(integer_weights=integers, backend="triton" if x.is_cuda else "torch")


if __name__ == "__main__":
    dist.init_process_group()
    main(*sys.argv[1:])
    dist.destroy_process_group()
