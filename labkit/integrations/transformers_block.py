"""transformers' own sparse MoE block holding a layer's weights, to time and to compare against."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import FLOATS, choose, dtype_name
from ..formats.tensor import as_quantized
from ..layer import MoELayer, activation_format
from ..spec import MoESpec
from .pretrained import import_transformers

IMPLEMENTATIONS = ("eager", "grouped_mm")

_IMMATERIAL = ("norm_eps", "expert_norm_eps", "renormalize_eps")  # without the norms; beside a softmax's sum
_GROUPED_ROW_BYTES = 16  # torch's grouped_mm needs rows that are a multiple of this


def transformers_block(
    layer: MoELayer, implementation: str = "eager", dtype: torch.dtype = torch.bfloat16
) -> Callable[[Tensor], Tensor]:
    """Mixtral's block for a Mixtral layer and otherwise Qwen3's, router included, as a function of x [T, H].

    It holds the dequantized weights as `dtype` on the layer's device. It routes in that dtype too, so in 16 bits
    a few tokens go to other experts than in the layer.
    """
    implementation = choose("implementation", implementation, IMPLEMENTATIONS)
    if dtype not in FLOATS:
        raise LabkitError(f"dtype is {dtype!r}: expected {' or '.join(map(dtype_name, FLOATS))}")
    _require_expressible(layer)
    width = layer.up.shape[1]
    if implementation == "grouped_mm" and any(
        n * dtype.itemsize % _GROUPED_ROW_BYTES for n in (layer.hidden_size, width)
    ):
        sizes = f"H {layer.hidden_size} and I {width}"
        raise LabkitError(
            f'grouped_mm needs rows of a multiple of {_GROUPED_ROW_BYTES} bytes, not {sizes}: use "eager"'
        )

    block = _empty_block(layer, implementation).to(dtype).to_empty(device=layer.device).requires_grad_(False).eval()
    experts = block.get_submodule("experts")
    gate_up = experts.get_parameter("gate_up_proj")
    targets = {"gate": gate_up[:, :width], "up": gate_up[:, width:], "down": experts.get_parameter("down_proj")}
    block.get_parameter("gate.weight").copy_(layer.router.detach())
    for role, target in targets.items():
        stack = as_quantized(role, getattr(layer, role))
        for expert in range(layer.num_experts):  # one at a time, since all in float32 may not fit
            target[expert] = stack[expert].dequantize()

    @torch.no_grad()
    def run(x: Tensor) -> Tensor:
        return block(x.to(dtype).reshape(1, -1, layer.hidden_size)).reshape(x.shape)

    return run


def _empty_block(layer: MoELayer, implementation: str) -> torch.nn.Module:
    transformers = import_transformers("transformers' block")
    width = layer.up.shape[1]
    common = {"hidden_size": layer.hidden_size, "num_experts_per_tok": layer.top_k}
    if layer._origin.model_type == "mixtral" and layer.renormalize:
        config = transformers.MixtralConfig(**common, intermediate_size=width, num_local_experts=layer.num_experts)
        make = import_module("transformers.models.mixtral.modeling_mixtral").MixtralSparseMoeBlock
    else:
        config = transformers.Qwen3MoeConfig(
            **common, moe_intermediate_size=width, num_experts=layer.num_experts, norm_topk_prob=layer.renormalize
        )
        make = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe").Qwen3MoeSparseMoeBlock
    config._experts_implementation = implementation
    with torch.device("meta"):
        return make(config)


def _require_expressible(layer: MoELayer) -> None:
    plain = MoESpec(layer.top_k, layer.renormalize, activations=layer.activations, input_scales=layer.input_scales)
    obstacles = {
        "a shared expert": layer.shared_expert is not None,
        "only some of its experts": layer._origin.held is not None,
        **{
            f"{name}={value!r}": value != getattr(plain, name)
            for name, value in vars(layer.spec).items()
            if name not in _IMMATERIAL
        },
        **dict.fromkeys(layer.extras, True),
        'quantized activations (with_activations("none") turns them off)': activation_format(layer) is not None,
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise LabkitError(f"transformers' Qwen3 and Mixtral blocks cannot express a layer with {', '.join(found)}")
