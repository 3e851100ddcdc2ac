"""The sweeps that a GPU recording holds: those of notebooks 04 to 08, on their default models."""

from collections.abc import Iterator

import torch

from ..checkpoints import load_moe
from ..formats import quantize
from ..records import Sweep
from .lab import setup
from .latency import time_fp8_quantizer, time_layers, time_matmul, time_routed_matmul
from .peers import time_beside_transformers
from .weights import values, with_act_order

Named = Iterator[tuple[str, Sweep]]


def sweeps_to_record(device: torch.device) -> Named:
    yield from _on_qwen(device)
    yield from _on_deepseek(device)


def _on_qwen(device: torch.device) -> Named:
    model = "sample:qwen3"
    bf16 = load_moe(model, device=device)
    lab = setup(model, bf16)
    fp8, int4, nvfp4 = (bf16.quantize(format) for format in ("fp8-block", "int4", "nvfp4"))
    yield "formats", time_layers(lab, {"bf16": bf16, "fp8-block": fp8, "int4": int4, "nvfp4": nvfp4})
    yield "transformers", time_beside_transformers(lab, {"bf16": bf16, "nvfp4": nvfp4}, [16, 704])[0]

    few = [16, 704, 8192]
    dense = values(bf16.gate[:8]).flatten(0, 1).to(lab.x.dtype)
    yield "fp8 quantizer", time_fp8_quantizer(lab, {"per token": -1, "groups of 128": 128}, few)
    yield "fp8 matmul", time_matmul(lab, {"bf16": dense, "fp8-block": quantize(dense, "fp8-block")}, few)
    yield "fp8 layer", time_layers(lab, {"bf16": bf16, "fp8-block": fp8}, few)

    integers = {
        "int8, groups of 128": bf16.quantize("int8"),
        "int4, groups of 128": int4,
        "int4, groups of 32": bf16.quantize("int4", group_size=32),
        "int4, groups of 128, act-order": with_act_order(bf16, "int4", group_size=128),
    }
    yield "integer layer", time_layers(lab, {"bf16": bf16} | integers, few)
    yield "integer GEMM", time_routed_matmul(lab, {"bf16": bf16.gate, "int4, groups of 128": int4.gate}, [16, 704])


def _on_deepseek(device: torch.device) -> Named:
    model = "sample:deepseek-v4-nvfp4"
    moe = load_moe(model, device=device, activations="none")
    lab = setup(model, moe)
    shared = moe.shared_expert
    assert shared is not None
    layers = {"W4A16": shared, "W4A4": shared.with_activations("nvfp4", calibrate=lab.x)}
    yield "shared expert", time_layers(lab, layers, [4, 704, 8192], title="Latency of the shared expert")

    routed = moe.replace(shared_expert=None)
    layers = {"W4A16": routed, "W4A4": routed.with_activations("nvfp4", calibrate=lab.x, routing=lab.routing)}
    yield "routed experts", time_layers(lab, layers, [5, 704, 8192], title="Latency of one layer's routed experts")
