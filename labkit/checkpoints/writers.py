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


def matrix_tensors(module: str, matrix: QuantizedTensor, input_scale: float | None = None) -> dict[str, Tensor]:
    """One matrix [N, K] by key, as copies on the CPU."""
    parts = view_parts(matrix)
    tensors = {"weight": parts["codes"]}
    match kind_of(matrix.format):
        case "nvfp4":
            tensors |= {"weight_scale": parts["scales"], "weight_scale_2": parts["global_scale"]}
        case "fp8":
            tensors["weight_scale_inv" if matrix.format == "fp8-block" else "weight_scale"] = parts["scales"]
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
    inputs = None
    if form.format == "fp8-channel":
        layout = "float-quantized"
        weights: dict[str, Any] = {"type": "float", "num_bits": 8, "strategy": "channel"}
        if activations != "none":
            inputs = {
                "type": "float",
                "num_bits": 8,
                "strategy": "tensor" if static else "token",
                "dynamic": not static,
            }
    else:
        assert form.block is not None
        layout = "pack-quantized"
        bits = int(form.format.removeprefix("int"))
        groups = (
            {"strategy": "channel"}
            if form.block[1] == WHOLE_ROW
            else {"strategy": "group", "group_size": form.block[1]}
        )
        weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, **groups}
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
