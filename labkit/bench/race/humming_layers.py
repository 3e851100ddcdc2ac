# mypy: disable-error-code="import-not-found"
"""Humming 0.1.21's two kinds of expert GEMM, with vLLM's routing and combining around them."""

import json
from typing import Any

import torch
from torch import Tensor

from .layers import Run, Weights
from .vllm_layers import router

_WEIGHTS = {
    "int4": {"dtype": "int4", "group_size": 128},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "fp8-block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
_INPUTS = {"fp8-block": {"dtype": "float8e4m3", "group_size": 128}}
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "b * __fdividef(a, 1.0f + __expf(-a))"}


class _Gemm:
    def __init__(self, w: Tensor, format: str, kind: str) -> None:
        from humming.forward import may_process_input
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, rows, columns = w.shape
        schemes = dict(_WEIGHTS[format]), _INPUTS.get(format)
        with w.device:  # or its empty weights, gigabytes of them, are made on the host and copied
            self._layer = HummingLayer(rows, columns, *schemes, num_experts=experts, torch_dtype=w.dtype)
        self._layer.load_from_unquantized(w)
        self._layer.transform()
        self._process = may_process_input
        self._tuning = get_heuristics_config(self._layer.humming_config, gemm_type=kind)
        self._compute = json.dumps({"gemm_type": kind})
        # Humming compiles every entry of the table that it is given, so a call gives only the one that it will use.
        self._tables = [json.dumps([entry]) for entry in self._tuning]

    def _entry_for(self, rows: int) -> int:
        return next(index for index, (low, high, _) in enumerate(self._tuning) if low < rows <= high)

    def tile_rows(self, rows: int) -> int:
        _, _, config = self._tuning[self._entry_for(rows)]
        return config["block_shape"][0]

    def __call__(self, x: Tensor, valid_shape_m: int, **layout: Any) -> Tensor:
        table = self._tables[self._entry_for(valid_shape_m)]
        return self._layer(x, valid_shape_m=valid_shape_m, compute_config=self._compute, tuning_config=table, **layout)

    def after_swiglu(self, h: Tensor, **layout: Any) -> Tensor:
        h, scale, _ = self._process(self._layer.humming_config, h, **_SWIGLU)
        return self(h, input_scale=scale, **layout)


def indexed(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    up, down = (_Gemm(w, format, "indexed") for w in (weights.w1, weights.w2))
    route = router(weights.top_k)

    def sort(ids: Tensor, tile_rows: int) -> dict[str, Tensor]:
        tables = moe_align_block_size(ids, tile_rows, len(weights.w1))
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        rows = ids.numel()
        up_tile, down_tile = up.tile_rows(rows), down.tile_rows(rows)
        tables = {tile: sort(ids, tile) for tile in {up_tile, down_tile}}
        h = up(x, top_k=weights.top_k, valid_shape_m=rows, **tables[up_tile])
        y = down.after_swiglu(h, top_k=1, valid_shape_m=rows, **tables[down_tile])
        return moe_fused_mul_sum(y.view(len(x), weights.top_k, -1), shares)

    return run


def grouped(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute, moe_unpermute

    up, down = (_Gemm(w, format, "grouped_contiguous") for w in (weights.w1, weights.w2))
    route = router(weights.top_k)
    experts = len(weights.w1)

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        rows, _, offsets, inverse, _ = moe_permute(x, None, ids, experts, experts)
        h = up(rows, expert_layout=offsets, valid_shape_m=ids.numel())
        y = down.after_swiglu(h, expert_layout=offsets, valid_shape_m=ids.numel())
        out = torch.empty_like(x)
        moe_unpermute(out, y.view(len(x), weights.top_k, -1), shares, inverse, offsets)
        return out

    return run
