"""The MoE implementations that `labkit bench` times: labkit, its peers, and a user's own kernel.

A builder starts from bfloat16 weights and makes its own copy. Quantizing and repacking are not timed.
"""

# mypy: disable-error-code="import-not-found"

import json
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import reference
from ..analysis import compare
from ..errors import LabkitError
from ..formats import quantize
from ..formats.plain import DTYPES
from ..formats.tensor import as_quantized, view_parts
from ..layer import MoELayer
from ..ops import fused_moe
from .models import Format
from .results import OURS
from .timing import Call, capture, flusher

_DISTRIBUTIONS = {  # by module
    "transformers": "transformers",
    "vllm": "vllm",
    "humming": "humming-kernels",
    "flashinfer": "flashinfer-python",
}
PACKAGES = tuple(_DISTRIBUTIONS.values())


# From x [T, H] and router logits [T, E]: softmax, top-k, renormalise, SwiGLU experts, weighted sum.
Run = Callable[[Tensor, Tensor], Tensor]
Kernel = Callable[..., Tensor]  # of x, w1, w2, topk_weights and topk_ids


class Weights(NamedTuple):
    w1: Tensor  # [E, 2I, H], gate first
    w2: Tensor  # [E, H, I]
    top_k: int


class Implementation(NamedTuple):
    build: Callable[[Weights, str], Run]
    formats: tuple[str, ...] | None  # None for all
    modules: tuple[str, ...] = ()

    def takes(self, format: str) -> bool:
        return self.formats is None or format in self.formats

    def missing(self) -> list[str]:
        """As pip names them."""
        return [_DISTRIBUTIONS[module] for module in self.modules if find_spec(module) is None]


def ours(weights: Weights, format: str) -> Run:
    stored, activations = Format.read(format)
    w1, w2 = (quantize(w.clone(), stored) for w in (weights.w1, weights.w2))
    return lambda x, logits: fused_moe(x, w1, w2, logits, weights.top_k, renormalize=True, activations=activations)


def load_kernel(place: str) -> tuple[str, Kernel]:
    """The name that results give it, and the function that `file.py:function` names."""
    file, colon, function = place.strip().rpartition(":")
    path = Path(file).expanduser()
    if not (colon and function.isidentifier() and path.suffix == ".py"):
        raise LabkitError(f"--kernel is {place!r}: expected file.py:function")
    if not path.is_file():
        raise LabkitError(f"--kernel: there is no file {path.absolute()}")
    spec = spec_from_file_location(f"labkit_kernel_{len(sys.modules)}", path.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise LabkitError(f"--kernel: importing {path} raised {type(error).__name__}: {error}") from error
    if not callable(kernel := getattr(module, function, None)):
        raise LabkitError(f"--kernel: {path} has no function {function}")
    return f"{path.name}:{function}", kernel


def on_weights_of(layer: MoELayer, kernel: Kernel) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The kernel as a function of x and the routing, with the weights as `check_kernel` gives them."""
    first = [as_quantized("w1", matrix) for matrix in (layer.gate, layer.up) if matrix is not None]
    w1: Any = tuple(first) if len(first) > 1 else first[0]
    w2: Any = as_quantized("w2", layer.down)
    if all(matrix.format in DTYPES for matrix in (*first, w2)):
        w1, w2 = torch.cat([view_parts(matrix)["codes"] for matrix in first], 1), view_parts(w2)["codes"]
    return lambda x, weights, ids: kernel(x, w1, w2, weights, ids)


def _transformers(implementation: str, weights: Weights, _format: str) -> Run:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    count, hidden, inner = weights.w2.shape
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": weights.w1.clone(), "down_proj": weights.w2.clone()}, assign=True)

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = logits.softmax(-1, dtype=torch.float32).topk(weights.top_k)
        return experts(x, ids, (shares / shares.sum(-1, keepdim=True)).to(x.dtype))

    return run


# The kernels that vLLM 0.26 and 0.36 ship, each set up as vLLM's own layers do it.


def _vllm_router(top_k: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    return lambda x, logits: fused_topk(x, logits, top_k, True)[:2]


def _parts(w: Tensor, format: str) -> tuple[Tensor, ...]:
    """Codes, scales and any global scales, laid out as in a checkpoint."""
    parts = quantize(w, format).parts()
    return tuple(parts[name] for name in ("codes", "scales", "global_scale") if name in parts)


def _vllm_triton(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    route = _vllm_router(weights.top_k)
    if format == "fp8-block":
        (w1, scales1), (w2, scales2) = _parts(weights.w1, format), _parts(weights.w2, format)
        config = fp8_w8a8_moe_quant_config(scales1, scales2, block_shape=[128, 128])
    else:
        w1, w2, config = weights.w1.clone(), weights.w2.clone(), None
    return lambda x, logits: fused_experts(x, w1, w2, *route(x, logits), quant_config=config)


def _openai_triton(weights: Weights, _format: str) -> Run:
    if weights.top_k.bit_count() != 1:
        raise LabkitError(f"it cannot route top-{weights.top_k}, which is not a power of two")
    # This puts vLLM's copy of triton_kernels under that name.
    import_module("vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    experts, _, inner = weights.w2.shape
    interleaved = torch.stack(weights.w1.chunk(2, 1), 2).flatten(1, 2).mT
    w2 = weights.w2.clone().mT
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, None), 2)
    bias = torch.tensor([0.0, -1.0], device=w2.device).repeat(experts, inner)  # its SwiGLU adds 1 to up

    def run(x: Tensor, logits: Tensor) -> Tensor:
        routes, gather, scatter = routing(logits, weights.top_k)
        h = matmul_ogs(x, interleaved, bias, routes, gather_indx=gather, fused_activation=swiglu)
        return matmul_ogs(h, w2, None, routes, scatter_indx=scatter, gammas=routes.gate_scal)

    return run


def _deepgemm(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import deepgemm_moe_permute, deepgemm_unpermute_and_reduce
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

    experts, hidden, inner = weights.w2.shape
    route = _vllm_router(weights.top_k)
    w1, w2 = _parts(weights.w1, format), _parts(weights.w2, format)
    # 0.36 skips the padding, by giving where each expert's rows end in place of each row's expert.
    by_ends = {"use_psum_layout": True} if "use_psum_layout" in signature(deepgemm_moe_permute).parameters else {}

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
        permuted = deepgemm_moe_permute(codes, scales, ids, experts, None, None, **by_ends)
        codes, scales, layout, inverse, alignment = permuted
        ends = {"expert_ends": layout, "expert_alignment": alignment} if by_ends else {}
        h, y, out = x.new_empty(len(codes), 2 * inner), x.new_empty(len(codes), hidden), torch.empty_like(x)
        with mk_alignment_scope(alignment):
            m_grouped_fp8_gemm_nt_contiguous((codes, scales), w1, h, layout, **by_ends)
            activated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False, **ends)
            m_grouped_fp8_gemm_nt_contiguous(activated, w2, y, layout, **by_ends)
        deepgemm_unpermute_and_reduce(y, ids, shares, inverse, None, out)
        return out

    return run


def _marlin(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    route = _vllm_router(weights.top_k)
    if format == "int4":
        kind = scalar_types.uint4b8
        w1, scales1, outer1, w2, scales2, outer2 = *_marlin_int4(weights.w1), *_marlin_int4(weights.w2)
    else:
        kind = scalar_types.float4_e2m1f
        w1, scales1, outer1, w2, scales2, outer2 = _marlin_nvfp4(weights)
    workspace = marlin_make_workspace_new(w1.device, 4)
    options = {"global_scale1": outer1, "global_scale2": outer2, "workspace": workspace}
    return lambda x, logits: fused_marlin_moe(
        x, w1, w2, None, None, scales1, scales2, *route(x, logits), kind.id, **options
    )


def _marlin_int4(w: Tensor) -> tuple[Tensor, Tensor, None]:
    from vllm._custom_ops import gptq_marlin_moe_repack
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    experts, rows, columns = w.shape
    codes, scales = (part.mT.contiguous() for part in _parts(w, "int4"))  # GPTQ's layout
    no_act_order = torch.empty(experts, 0, dtype=torch.int32, device=w.device)
    order = {"perm": no_act_order} if "perm" in signature(gptq_marlin_moe_repack).parameters else {}  # not in 0.36
    repacked = gptq_marlin_moe_repack(codes, size_k=columns, size_n=rows, num_bits=4, **order)
    return repacked, marlin_moe_permute_scales(scales, columns, rows, 128), None


def _marlin_nvfp4(weights: Weights) -> tuple[Tensor, ...]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin

    experts, hidden, inner = weights.w2.shape
    layer = SimpleNamespace(
        num_experts=experts, hidden_size=hidden, intermediate_size_per_partition=inner, params_dtype=weights.w2.dtype
    )
    return prepare_nvfp4_moe_layer_for_marlin(layer, *_parts(weights.w1, "nvfp4"), *_parts(weights.w2, "nvfp4"), True)


# The two kinds of expert GEMM in Humming 0.1.20 and 0.1.21, with vLLM's routing and combining around them.


_WEIGHTS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "int4", "group_size": 128},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8-block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
_INPUTS: dict[str, dict[str, Any]] = {  # with the groups that labkit uses: none means a scale for each token
    "fp8-block": {"dtype": "float8e4m3", "group_size": 128},
    "int4+fp8": {"dtype": "float8e4m3"},
    "mxfp4+fp8": {"dtype": "float8e4m3", "group_size": 128},
}
_HUMMING_FORMATS = tuple(_WEIGHTS | _INPUTS)
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # vLLM's
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "b * __fdividef(a, 1.0f + __expf(-a))"}


class _HummingGemm:
    def __init__(self, w: Tensor, format: str, kind: str) -> None:
        from humming.forward import may_process_input
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, rows, columns = w.shape
        schemes = dict(_WEIGHTS[Format.read(format).weights]), dict(_INPUTS.get(format, {}))
        with w.device:  # or its empty weights, gigabytes of them, are made on the host and copied
            self._layer = HummingLayer(rows, columns, *schemes, num_experts=experts, torch_dtype=w.dtype, **_PADDING)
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
        config = self._layer.humming_config
        h, by_group, by_token = self._process(config, h, **_SWIGLU)
        return self(h, input_scale=by_token if config.is_token_input_scale else by_group, **layout)


def _humming_indexed(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    up, down = (_HummingGemm(w, format, "indexed") for w in (weights.w1, weights.w2))
    route = _vllm_router(weights.top_k)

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


def _humming_grouped(weights: Weights, format: str) -> Run:
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute, moe_unpermute

    up, down = (_HummingGemm(w, format, "grouped_contiguous") for w in (weights.w1, weights.w2))
    route = _vllm_router(weights.top_k)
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


# FlashInfer 0.7's CUTLASS and CuTe kernels for Hopper, after vLLM's routing. Both take up before gate.


_CUTLASS_FLAGS: dict[str, dict[str, bool]] = {
    "bf16": {},
    "fp8-block": {"use_deepseek_fp8_block_scale": True},
    "mxfp4": {"use_w4_group_scaling": True},
    "int4+fp8": {"use_w4_group_scaling": True, "use_packed_weights": True},
    "mxfp4+fp8": {"use_w4_group_scaling": True, "use_wfp4afp8_humming": True},
}


def _autotuned(run: Run) -> Run:
    """FlashInfer keeps to a default tile unless it has been tuned, which an engine does as it warms up."""
    from flashinfer.autotuner import AutoTuner, autotune

    tuner = AutoTuner.get()
    tuned: set[int] = set()

    def tuned_run(x: Tensor, logits: Tensor) -> Tensor:
        if len(x) not in tuned:
            tuner.reset_statistics()
            with autotune(True, tuning_buckets=(len(x),)):  # or it tunes some twenty batch sizes
                run(x, logits)
            # It would go on with the default tile, whose time would flatter the others.
            if failed := tuner.stats.failed_profiling_count.keys() - tuner.stats.tuned_op_successful_configs.keys():
                raise LabkitError(
                    f"its autotuner could run no tactic of {min(failed)}: FLASHINFER_LOGGING_LEVEL=debug shows why"
                )
            tuned.add(len(x))
        return run(x, logits)

    return tuned_run


def _flashinfer_cute(weights: Weights, _format: str) -> Run:
    from flashinfer import cute_dsl_fused_moe_bf16

    experts, _, inner = weights.w2.shape
    if inner % 32:
        raise LabkitError(f"it takes up and gate by turns in 32 rows, which do not divide {inner}")
    route = _vllm_router(weights.top_k)
    w1 = weights.w1.unflatten(1, (2, -1, 32)).flip(1).transpose(1, 2).flatten(1, 3)
    w2 = weights.w2.clone()

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        return cute_dsl_fused_moe_bf16(x, ids, shares, w1, w2, experts, weights.top_k)

    return _autotuned(run)


def _flashinfer_cutlass(weights: Weights, format: str) -> Run:
    from flashinfer.fused_moe import cutlass_fused_moe

    _, hidden, inner = weights.w2.shape
    route = _vllm_router(weights.top_k)
    # Its quantized formats need multiples of 128, so vLLM pads gpt-oss's weights and tokens with zeros.
    more_hidden, more_inner = (0, 0) if format == "bf16" else (-hidden % 128, -inner % 128)
    w1, w2, scales = _cutlass_operands(
        pad(weights.w1.unflatten(1, (2, -1)).flip(1), (0, more_hidden, 0, more_inner)).flatten(1, 2),
        pad(weights.w2, (0, more_inner, 0, more_hidden)),
        format,
    )

    def run(x: Tensor, logits: Tensor) -> Tensor:
        shares, ids = route(x, logits)
        x = pad(x, (0, more_hidden)) if more_hidden else x
        out = torch.empty_like(x)
        cutlass_fused_moe(x, ids, shares, w1, w2, x.dtype, scales, output=out, **_CUTLASS_FLAGS[format])
        return out[:, :hidden]

    return _autotuned(run)


def _cutlass_operands(w1: Tensor, w2: Tensor, format: str) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The two weights, and `quant_scales`, whose order differs with the format."""
    if format == "bf16":
        return w1, w2, []
    experts, hidden, inner = w2.shape
    (codes1, scales1, *outer1), (codes2, scales2, *outer2) = (_cutlass_weight(w, format) for w in (w1, w2))
    ones = w2.new_ones(experts, dtype=torch.float32)
    if format == "mxfp4+fp8":
        return codes1, codes2, [scales1, *outer1, ones[0], scales2, *outer2]
    if format == "int4+fp8":
        # Its activation scales are static: 1 suits these tokens. Then no zero points, and 1 for each expert's output.
        none = w2.new_empty(0)
        return codes1, codes2, [scales1, scales2, w2.new_ones(hidden), w2.new_ones(inner), none, none, ones, ones]
    return codes1, codes2, [scales1, scales2]


def _cutlass_weight(w: Tensor, format: str) -> tuple[Tensor, ...]:
    from flashinfer import fused_moe as kernels

    codes, scales = _parts(w, Format.read(format).weights)
    if format == "fp8-block":
        return codes, scales
    if format == "mxfp4+fp8":
        # An expert at a time, since it takes some 20 bytes of scratch for a weight.
        each = map(kernels.preprocess_moe_weights_for_sm90_mixed_gemm_humming, codes.split(1), scales.split(1))
        codes, scales, residual = map(torch.cat, zip(*each, strict=True))
        return codes, scales.view(torch.int32), 64 * residual  # which undoes the bias of FP4 codes read as FP8
    if format == "int4+fp8":
        signed = codes.view(torch.uint8) ^ 0x88  # two's complement, from an offset of 8
        codes = kernels.interleave_moe_weights_for_sm90_mixed_gemm(signed, "int4")
        return codes, kernels.interleave_moe_scales_for_sm90_mixed_gemm(scales, 128)
    codes = kernels.interleave_moe_weights_for_sm90_mixed_gemm(codes, "fp4")
    return codes, kernels.interleave_moe_scales_for_sm90_mixed_gemm(scales, 32).view(torch.int32)


# FlashInfer's two kernels for thin experts, which do gate, up and down in one launch.


_MONO_SIZES = (256, 2048, 512)  # E, H, I
_MONO_MOST = 8  # tokens, and experts for each


def _flashinfer_mono(weights: Weights, format: str) -> Run:
    if weights.w2.shape != _MONO_SIZES or weights.top_k > _MONO_MOST:
        raise LabkitError(f"it is built only for E,k,H,I = 256,k,2048,512 with k up to {_MONO_MOST}")
    from flashinfer.fused_moe.monomoe import interleave_for_tma_wgmma_up, mono_moe

    (w1, scales1), (w2, scales2) = _parts(weights.w1, format), _parts(weights.w2, format)
    operands = interleave_for_tma_wgmma_up(w1), scales1, w2, scales2
    options = {"scratchpad": _mono_scratchpad(w2.device), "interleave_up": False}
    # It takes the 16-bit logits that an engine's router gives, so each batch's are converted once, outside the timing.
    narrowed = cache(partial(_in_bfloat16, top_k=weights.top_k))

    def run(x: Tensor, logits: Tensor) -> Tensor:
        if len(x) > _MONO_MOST:
            raise LabkitError(f"it takes at most {_MONO_MOST} tokens")
        return mono_moe(x, narrowed(logits), *operands, weights.top_k, **options)

    return run


@cache
def _mono_scratchpad(device: torch.device) -> Tensor:
    """One for all copies of the weights, since the launcher clears it whenever it is given another."""
    from flashinfer.fused_moe.monomoe import alloc_scratchpad

    return alloc_scratchpad(device)


def _in_bfloat16(logits: Tensor, top_k: int) -> Tensor:
    """With the last chosen logit moved to zero, where rounding cannot tie it with the next. Softmax ignores a shift."""
    return (logits - logits.topk(top_k).values[:, -1:]).bfloat16()


_SWIGLU_KIND = 0  # as Colonels numbers its activations
_MOST_GEMV_TOKENS = 16  # as in FlashInfer's own search
_CHECKED_TOKENS = 16
_TRIAL_ROUNDS = 5
_MARGIN = 0.95  # of the benchmark's limit, since it checks another batch

_chosen_tactics: dict[tuple, Any] = {}  # shared by the copies of a layer's weights


def _colonels_tactics(format: str) -> list[Any]:
    """An eighth of FlashInfer's catalogue, in which each is a module to compile: deep pipelines, and fewer heights."""
    from flashinfer.fused_moe import get_colonels_tactics

    def is_tried(tactic: Any) -> bool:
        if tactic.variant == "bf16_gemv":
            return tactic.warp_n in (4, 8)
        if tactic.block_m not in (8, 16, 32, 48, 64, 96, 128):
            return False
        if (tactic.block_n, tactic.warp_n) == (32, 8):
            return tactic.stages == 4 or (tactic.stages == 5 and tactic.block_m <= 32)
        return tactic.block_m <= 64 and tactic.stages == (2 if tactic.warp_n == 8 and tactic.block_m > 32 else 3)

    return list(filter(is_tried, get_colonels_tactics(90, fp8=format != "bf16")))


class _Colonels:
    """Through its `launch`, after vLLM's routing and sort. FlashInfer's own sort needs headers that it downloads."""

    def __init__(self, weights: Weights, format: str) -> None:
        _, hidden, inner = weights.w2.shape
        if hidden % (step := 128 if format == "bf16" else 256) or inner % 128:
            raise LabkitError(f"it needs H to be a multiple of {step} and I of 128")
        if find_spec("flashinfer.fused_moe.backends.colonels") is None:
            raise LabkitError("this release of FlashInfer lacks it: install 0.7.8")
        from flashinfer.fused_moe.backends.colonels import runtime
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
        from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

        self._weights, self._format, self._runtime = weights, format, runtime
        self._route = _vllm_router(weights.top_k)
        self._sort = partial(moe_align_block_size, num_experts=len(weights.w1), pad_sorted_ids=True)
        self._quantize = partial(per_token_group_quant_fp8, group_size=128, use_ue8m0=False)
        self._unread = weights.w2.new_zeros(1, dtype=torch.int32)
        if format == "bf16":
            w1, self._w2, self._scales = weights.w1, weights.w2.clone(), {}
        else:
            (w1, scales1), (self._w2, scales2) = _parts(weights.w1, format), _parts(weights.w2, format)
            self._scales = {"w1_scale": _by_turns(scales1, 1), "w2_scale": scales2}
        self._w1 = _by_turns(w1, 8)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        point = self._w2.shape, self._weights.top_k, self._format, len(x)
        if point not in _chosen_tactics:
            _chosen_tactics[point] = self._tune(x, logits)
        out = self._launch(_chosen_tactics[point], x, logits)
        assert out is not None
        return out

    def _launch(self, tactic: Any, x: Tensor, logits: Tensor) -> Tensor | None:
        """None if the tactic does not fit these sizes or the card."""
        shares, ids = self._route(x, logits)
        out, scales = torch.empty_like(x), self._scales
        if scales:
            x, by_group = self._quantize(x)
            scales = scales | {"x_scale": by_group}
        tables = (ids, self._unread, self._unread) if tactic.variant == "bf16_gemv" else self._sort(ids, tactic.block_m)
        fits = self._runtime.launch(tactic, _SWIGLU_KIND, x, self._w1, self._w2, tables, shares, out, **scales)
        return out if fits else None

    def _tune(self, x: Tensor, logits: Tensor) -> Any:
        """The fastest tactic that the benchmark will accept, or else the closest.

        It adds each slice of each expert to the output in bfloat16, so narrower slices have a larger error.
        """
        (w1, w2, top_k), few = self._weights, slice(_CHECKED_TOKENS)
        tactics = [each for each in _colonels_tactics(self._format) if self._suits(each, len(x))]
        self._runtime.precompile_kernels(tactics, _SWIGLU_KIND, 90)
        want = reference.fused_moe(x[few], w1, w2, logits[few], top_k, renormalize=True)
        outputs = ((each, self._launch(each, x, logits)) for each in tactics)
        errors = {each: compare(out[few], want).median_row for each, out in outputs if out is not None}
        if not errors:
            raise LabkitError("none of its tiles fits these sizes")
        right = [each for each, error in errors.items() if error < _MARGIN * Format.read(self._format).worst_error]
        if not right:
            return min(errors, key=errors.__getitem__)
        flush = flusher(x.device)
        return min(right, key=lambda each: _cold_ms(partial(self._launch, each, x, logits), flush))

    def _suits(self, tactic: Any, tokens: int) -> bool:
        """Without the tiles that are far lower or higher than an expert has tokens."""
        experts, hidden, inner = self._w2.shape
        rows = tokens * self._weights.top_k / experts
        if not tactic.supports_shape(hidden, inner, True):
            return False
        if tactic.variant == "bf16_gemv":
            return tokens <= _MOST_GEMV_TOKENS
        return min(rows / 2, 32) <= tactic.block_m <= max(4 * rows, 16)


def _by_turns(stack: Tensor, rows: int) -> Tensor:
    """A copy with that many rows of gate, then as many of up, and so on."""
    return stack.unflatten(1, (2, -1, rows)).transpose(1, 2).clone(memory_format=torch.contiguous_format).flatten(1, 3)


def _cold_ms(call: Call, flush: Call) -> float:
    """Rougher than `labkit.time`, and quick enough for thousands of trials."""
    graph = capture(call)
    rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TRIAL_ROUNDS)]
    for start, end in rounds:
        flush()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in rounds)


IMPLEMENTATIONS = {
    OURS: Implementation(ours, None),
    "hf-eager": Implementation(partial(_transformers, "eager"), ("bf16",), ("transformers",)),
    "hf-grouped": Implementation(partial(_transformers, "grouped_mm"), ("bf16",), ("transformers",)),
    "vllm-triton": Implementation(_vllm_triton, ("bf16", "fp8-block"), ("vllm",)),
    "openai-triton": Implementation(_openai_triton, ("bf16",), ("vllm",)),
    "deepgemm": Implementation(_deepgemm, ("fp8-block",), ("vllm",)),
    "marlin": Implementation(_marlin, ("int4", "nvfp4"), ("vllm",)),
    "humming": Implementation(_humming_indexed, _HUMMING_FORMATS, ("vllm", "humming")),
    "humming-grouped": Implementation(_humming_grouped, _HUMMING_FORMATS, ("vllm", "humming")),
    "flashinfer-cutlass": Implementation(_flashinfer_cutlass, tuple(_CUTLASS_FLAGS), ("vllm", "flashinfer")),
    "flashinfer-cute": Implementation(_flashinfer_cute, ("bf16",), ("vllm", "flashinfer")),
    "flashinfer-colonels": Implementation(_Colonels, ("bf16", "fp8-block"), ("vllm", "flashinfer")),
    "flashinfer-mono": Implementation(_flashinfer_mono, ("fp8-block",), ("flashinfer",)),
}
