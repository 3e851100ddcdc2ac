"""save_moe: one layer as a checkpoint, with a tensor for each matrix of each expert."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.tensor import as_quantized, view_parts
from ..layer import MoELayer
from .blocks import ROLES, SHARED_GATE
from .config import ADDITIONS, ADDITIONS_FORMAT, CONFIG, Config
from .families import FAMILIES, PROJ_NAMES, W_NAMES, Family, Habits
from .locating import Location, read_path
from .matrices import Form
from .overwriting import alone_in, refuse_another_layer, refuse_foreign_files
from .quantization import MIXED_METHOD, WHOLE_ROW, kind_of
from .refusals import printable_errors
from .routers import HASH_TABLE, SELECTION_BIAS
from .sources import SINGLE_SHARD, os_errors
from .writers import matrix_tensors, on_cpu, quantization_config, replacing, write_shard


@dataclass(frozen=True)
class _Stack:
    """One role of the routed experts or of the shared one."""

    owner: MoELayer
    role: str
    modules: str  # their name, with a * for the expert's number

    @property
    def weight(self) -> QuantizedTensor:
        return as_quantized(self.role, getattr(self.owner, self.role))

    @property
    def form(self) -> Form:
        encoding: Any = self.weight._encoding
        if kind_of(self.weight.format) == "int":
            return Form(self.weight.format, (1, encoding.group_size))
        return Form(self.weight.format, encoding.block if self.weight.format == "fp8-block" else None)

    @property
    def has_one_group(self) -> bool:
        return self.form.block == (1, self.weight.shape[2])

    @property
    def rounding(self) -> tuple[str, bool]:
        """Of its input, and whether the scale is static."""
        return self.owner.activations, self.owner.input_scales is not None

    def tensors(self) -> dict[str, Tensor]:
        traits = self.owner._traits
        scales = self.owner.input_scales
        input_scale = None if scales is None else scales[self.role == "down"]
        tensors: dict[str, Tensor] = {}
        for place, expert in enumerate(range(len(self.weight)) if traits.held is None else traits.held):
            module = self.modules.replace("*", str(expert))
            tensors |= matrix_tensors(module, self.weight[place], input_scale)
            if self.role in traits.biases:
                tensors[f"{module}.bias"] = on_cpu(traits.biases[self.role][place])
        return tensors

    def note(self) -> dict[str, Any]:
        activations, static = self.rounding
        return {"format": self.form.format, "block": self.form.block, "activations": activations, "static": static}


@printable_errors()
def save_moe(layer: MoELayer, folder: Location, *, overwrite: bool = False) -> None:
    """Write config.json and model.safetensors, from which `load_moe(folder)` gives a layer with the same output.

    A folder holds one layer. An earlier save of the same weights, in any format, is replaced. One of another layer or
    another shard is replaced only with `overwrite`, and a file that save_moe did not write never is.
    """
    if not isinstance(layer, MoELayer):
        raise LabkitError(f"layer is a {type(layer).__name__}: expected an MoELayer")
    if layer.shared_expert is not None and layer.shared_expert.shared_expert is not None:
        raise LabkitError("no checkpoint can hold a shared expert that has a shared expert of its own")
    target = read_path("folder", folder)
    config, tensors = _lay_out(layer)
    with os_errors(f"cannot save to {target}"), alone_in(target):
        refuse_foreign_files(target)
        if (target / SINGLE_SHARD).exists() and not overwrite:
            refuse_another_layer(target, layer)
        with replacing(target / CONFIG) as new_config, replacing(target / SINGLE_SHARD) as new_shard:
            new_config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            write_shard(new_shard, tensors, {ADDITIONS: str(ADDITIONS_FORMAT)})
            # Two files cannot move in one step, and the new weights must never be read with the old config.
            (target / CONFIG).unlink(missing_ok=True)


def _lay_out(layer: MoELayer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    shared = layer.shared_expert
    model_type = layer._traits.model_type or ("qwen3_moe" if shared is None else "qwen2_moe")
    family = FAMILIES[model_type.removesuffix("_text")]
    block = f"model.layers.{layer._traits.layer_index}.{family.block}"
    names = W_NAMES if family.w_names else PROJ_NAMES
    stacks = [_Stack(layer, role, f"{block}.experts.*.{names[role]}") for role in ROLES]
    routers = {f"{block}.{family.router}": layer}
    if shared is not None:
        stacks += [_Stack(shared, role, f"{block}.{family.shared_name}.{names[role]}") for role in ROLES]
        if _has_gate(shared):
            routers[f"{block}.{SHARED_GATE}"] = shared

    tensors = {key: tensor for stack in stacks for key, tensor in stack.tensors().items()}
    for module, owner in routers.items():
        rule = owner._traits.routing
        named = {
            "weight": owner.router,
            "bias": rule.logit_bias,
            SELECTION_BIAS: rule.selection_bias,
            HASH_TABLE: rule.table,
        }
        tensors |= {f"{module}.{suffix}": on_cpu(tensor) for suffix, tensor in named.items() if tensor is not None}

    config = {"model_type": model_type, **_family_fields(layer, family), **_quantization_fields(stacks, [*routers])}
    return config | {ADDITIONS: _additions(layer, family, config, stacks)}, tensors


def _family_fields(layer: MoELayer, family: Family) -> dict[str, Any]:
    habits = _habits(layer)
    layers = layer._traits.layer_index + 1
    fields: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        family.width_field: layer.gate.shape[1],
        family.experts_field: layer.num_experts,
        "num_experts_per_tok": layer.top_k,
        "norm_topk_prob": layer.renormalize,
        "num_hidden_layers": layers,
        "hidden_act": "silu",
    }
    if family.shared_field:
        width = 0 if layer.shared_expert is None else layer.shared_expert.gate.shape[1]
        fields[family.shared_field] = width if family.gated_shared_expert else math.ceil(width / layer.gate.shape[1])
    if family.selection_bias:
        fields["scoring_func"] = habits.score
        fields["routed_scaling_factor"] = habits.scaling
        fields["n_group"] = habits.groups
        fields["topk_group"] = habits.kept_groups
        fields["first_k_dense_replace"] = 0
        fields["num_hash_layers"] = 0 if layer._traits.routing.table is None else layers
    if habits.swiglu_limit:
        fields["swiglu_limit"] = habits.swiglu_limit
    return fields


def _quantization_fields(stacks: list[_Stack], routers: list[str]) -> dict[str, Any]:
    quantized = [stack for stack in stacks if kind_of(stack.form.format) != "plain" and len(stack.weight)]
    if not quantized:
        return {}
    schemes = {(_declared_form(stack, quantized), *stack.rounding) for stack in quantized}
    if len(schemes) > 1:
        return {"quantization_config": {"quant_method": MIXED_METHOD}}
    form, activations, static = schemes.pop()
    ignore = routers + [stack.modules for stack in stacks if kind_of(stack.form.format) == "plain"]
    symmetric = all("zeros" not in view_parts(stack.weight[0]) for stack in quantized)
    fields = {"quantization_config": quantization_config(form, activations, static, ignore, symmetric=symmetric)}
    return {**fields, "expert_dtype": "fp4"} if form.format == "mxfp4" else fields


def _declared_form(stack: _Stack, quantized: list[_Stack]) -> Form:
    """A matrix whose rows are one group each goes with any group size that is as long as they are."""
    if kind_of(stack.form.format) != "int" or not stack.has_one_group:
        return stack.form
    blocks = [other.form.block for other in quantized if other.form.block and not other.has_one_group]
    longer = [block for block in blocks if block[1] >= stack.weight.shape[2]]
    return Form(stack.form.format, longer[0] if longer else (1, WHOLE_ROW))


def _additions(layer: MoELayer, family: Family, config: dict[str, Any], stacks: list[_Stack]) -> dict[str, Any]:
    additions = {
        "format": ADDITIONS_FORMAT,
        "routed": _unsaid(layer, family.habits(Config(CONFIG, config | {ADDITIONS: {}}))),
        "matrices": {stack.modules: stack.note() for stack in stacks},
    }
    if layer.shared_expert is not None:
        usual = family.shared_habits(_habits(layer), _has_gate(layer.shared_expert))
        additions["shared"] = _unsaid(layer.shared_expert, usual)
    if layer._traits.held is not None:
        additions["held"] = list(layer._traits.held)
    return additions


def _unsaid(layer: MoELayer, said: Habits) -> dict[str, Any]:
    """What a reader would get wrong from the family's fields and the tensors alone."""
    changes = {name: value for name, value in asdict(_habits(layer)).items() if value != getattr(said, name)}
    scales = layer.input_scales
    if scales and torch.tensor(scales, dtype=torch.float32).tolist() != list(scales):
        changes["input_scales"] = list(scales)
    return changes


def _habits(layer: MoELayer) -> Habits:
    rule = layer._traits.routing
    limit = 0.0 if layer.swiglu_limit in (None, math.inf) else float(layer.swiglu_limit or 0)
    routing = (rule.top_k, rule.renormalize, rule.score, rule.scaling, rule.groups, rule.kept_groups)
    return Habits(*routing, limit, layer.clamp, layer._traits.gpt_oss_activation)


def _has_gate(shared: MoELayer) -> bool:
    return shared._traits.routing.score != "softmax" or bool(shared.router.any())
