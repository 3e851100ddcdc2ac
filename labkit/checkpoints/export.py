"""Each format as its usual writer puts it on disk: the tensors of one matrix, and the quantization_config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.tensor import view_parts
from .checkpoint import Form
from .quantization import WHOLE_ROW, kind_of

_INTEGER_SUFFIXES = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "zeros": "weight_zero_point",
    "g_idx": "weight_g_idx",
}
# In compressed-tensors' words. It has none for NVFP4 activations beside these weights.
_MX_BLOCKS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INPUT_ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: {"type": "float", "num_bits": 8} for name in ("fp8", "fp8-ue8m0")},
    "int8": {"type": "int", "num_bits": 8},
    "mxfp8": {"type": "float", "num_bits": 8, **_MX_BLOCKS},
    "mxfp4": {"type": "float", "num_bits": 4, **_MX_BLOCKS},
}


def matrix_tensors(module: str, matrix: QuantizedTensor, input_scale: float | None = None) -> dict[str, Tensor]:
    """One matrix [N, K] by key, as copies on the CPU."""
    parts = view_parts(matrix)
    tensors = {"weight": parts["codes"]}
    match kind_of(matrix.format):
        case "nvfp4":
            tensors |= {"weight_scale": parts["scales"], "weight_scale_2": parts["global_scale"]}
        case "fp8":
            tensors["weight_scale_inv" if matrix.format == "fp8-block" else "weight_scale"] = parts["scales"]
        case "mxfp8":
            tensors["weight_scale"] = parts["scales"]
        case "mxfp4":
            tensors = {"weight": parts["codes"].view(torch.int8), "scale": parts["scales"].view(torch.float8_e8m0fnu)}
        case "int":
            tensors = {suffix: parts[name] for name, suffix in _INTEGER_SUFFIXES.items() if name in parts}
            tensors["weight_shape"] = torch.tensor(matrix.shape)
    if input_scale is not None:
        tensors["input_scale"] = torch.tensor(input_scale, dtype=torch.float32)
    return {f"{module}.{suffix}": on_cpu(tensor) for suffix, tensor in tensors.items()}


def on_cpu(tensor: Tensor) -> Tensor:
    """Always a copy, as safetensors refuses tensors that share memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def quantization_config(
    form: Form, activations: str, static: bool, ignore: list[str], *, symmetric: bool = True
) -> dict[str, Any]:
    """For matrices of one quantized form. `ignore` names the modules that are left plain."""
    if form.format == "nvfp4":
        algorithm = "NVFP4" if activations == "nvfp4" else "W4A16_NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": ignore}
    if form.format in ("fp8-block", "fp8-tensor", "mxfp4"):
        block = (128, 128) if form.format == "mxfp4" else form.block
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if static else "dynamic",
            **({"weight_block_size": list(block)} if block else {}),
            **({"scale_fmt": "ue8m0"} if activations == "fp8-ue8m0" else {}),
            "modules_to_not_convert": ignore,
        }
    weights: dict[str, Any]
    if form.format == "fp8-channel":
        layout, weights = "float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}
    elif form.format == "mxfp8":
        layout, weights = "mxfp8-quantized", {"type": "float", "num_bits": 8, **_MX_BLOCKS}
    else:
        assert form.block is not None
        layout = "pack-quantized"
        weights = {"type": "int", "num_bits": int(form.format.removeprefix("int")), "symmetric": symmetric}
        size = form.block[1]
        weights |= {"strategy": "channel"} if size == WHOLE_ROW else {"strategy": "group", "group_size": size}
    is_fp8 = activations == "auto" and form.format == "fp8-channel"
    inputs = _INPUT_ACTIVATIONS.get("fp8" if is_fp8 else activations)
    if inputs is not None:
        inputs = {"strategy": "tensor" if static else "token", "dynamic": not static, **inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": ignore,
    }


def write_shard(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # what the user's umask gives; safetensors makes its files private
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise LabkitError(f"cannot write to {path.parent}: {error}") from error
    path.chmod(mode)
