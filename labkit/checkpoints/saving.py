"""save_moe: one layer as a checkpoint, with a tensor for each matrix of each expert."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from ..display import spans
from ..errors import LabkitError
from ..files import os_errors, replacing
from ..formats import QuantizedTensor
from ..formats.tensor import as_quantized, view_parts
from ..layer import MoELayer
from ..spec import MoESpec
from .blocks import HASH_TABLE, SELECTION_BIAS, SHARED_GATE
from .checkpoint import (
    INDEX,
    SHARD_SUFFIX,
    SINGLE_SHARD,
    UNREAD_WEIGHTS,
    Folder,
    read_header,
    visible_files,
    write_shard,
)
from .config import ADDITIONS, CONFIG, Config, printable_errors, read_additions
from .families import FAMILIES, SAVED
from .family_options import NOTED_FIELDS, PROJ_NAMES, W_NAMES, Family
from .loading import Location, load_moe, read_path
from .quantization import MIXED_METHOD, SIDE_FILES, WHOLE_ROW, Form, kind_of, quantization_config
from .schemes import matrix_tensors, on_cpu

# Format 1 is a checkpoint of the layer's own family, with notes on what that cannot say. It has only these.
_FORMAT_1_FAMILIES = (
    *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_5_moe", "olmoe", "mixtral", "granitemoe"),
    *("gpt_oss", "deepseek_v3", "deepseek_v4", "glm4_moe"),
)
_FORMAT_1_FIELDS = ("top_k", "renormalize", "score", "scaling", "groups", "kept_groups", "swiglu_limit", "clamp")
_FORMAT_1_EXTRAS = {"logit_bias", "selection_bias", "hash_table", "gate_bias", "up_bias", "down_bias"}

_NEVER_SHARED = ("logit_bias", "selection_bias", "hash_table", "latent_down")
_LOCK = ".save_moe.lock"
_LAYER_KEY = re.compile(r"model\.layers\.[0-9]{1,6}\.\w+\.")

# The relative L2 by which rounding may move a matrix, with room for heavy tails. Unrelated matrices are 1.4 apart.
_ROUNDING = {"fp8": 0.05, "mxfp8": 0.05, "int8": 0.05, "int4": 0.3, "nvfp4": 0.15, "mxfp4": 0.2}
_ROUNDING_OF_FLOATS = 0.005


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
    if layer.shared_expert is not None and layer.shared_expert.extras.keys() & _NEVER_SHARED:
        raise LabkitError(f"no checkpoint can hold a shared expert with any of {', '.join(_NEVER_SHARED)}")
    target = read_path("folder", folder)
    config, tensors = _lay_out(layer)
    with os_errors(f"cannot save to {target}"), _alone_in(target):
        _refuse_foreign_files(target)
        if (target / SINGLE_SHARD).exists() and not overwrite:
            _refuse_another_layer(target, layer)
        with replacing(target / CONFIG) as new_config, replacing(target / SINGLE_SHARD) as new_shard:
            new_config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            write_shard(new_shard, tensors, {ADDITIONS: str(config[ADDITIONS]["format"])})
            # Two files cannot move in one step, and the new weights must never be read with the old config.
            (target / CONFIG).unlink(missing_ok=True)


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
    def act_quant(self) -> tuple[str, bool]:
        """Of its input, and whether the scale is static."""
        return self.owner.activations, self.owner.input_scales is not None

    def tensors(self) -> dict[str, Tensor]:
        origin = self.owner._origin
        scales = self.owner.input_scales
        input_scale = None if scales is None else scales[self.role == "down"]
        tensors: dict[str, Tensor] = {}
        for place, expert in enumerate(range(len(self.weight)) if origin.held is None else origin.held):
            module = self.modules.replace("*", str(expert))
            tensors |= matrix_tensors(module, self.weight[place], input_scale)
            if self.role in self.owner._biases:
                tensors[f"{module}.bias"] = on_cpu(self.owner._biases[self.role][place])
        return tensors

    def note(self) -> dict[str, Any]:
        activations, static = self.act_quant
        return {"format": self.form.format, "block": self.form.block, "activations": activations, "static": static}


def _lay_out(layer: MoELayer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    shared = layer.shared_expert
    model_type = layer._origin.model_type or ("qwen3_moe" if shared is None else "qwen2_moe")
    name = model_type.removesuffix("_text")
    in_format_1 = name in _FORMAT_1_FAMILIES and _fits_format_1(layer) and _fits_format_1(shared)
    family = FAMILIES[name] if in_format_1 else SAVED
    block = f"model.layers.{layer._origin.layer_index}.{family.block}"
    names = W_NAMES if family.w_names else PROJ_NAMES
    stacks = [_Stack(layer, role, f"{block}.experts.*.{names[role]}") for role in layer.spec.roles]
    routers = {f"{block}.{family.router}": layer}
    if shared is not None:
        stacks += [_Stack(shared, role, f"{block}.{family.shared_name}.{names[role]}") for role in shared.spec.roles]
        if _has_gate(shared):
            routers[f"{block}.{SHARED_GATE}"] = shared

    tensors = {key: tensor for stack in stacks for key, tensor in stack.tensors().items()}
    for module, owner in routers.items():
        rule = owner._router()
        named = {
            "weight": owner.router,
            "bias": rule.logit_bias,
            SELECTION_BIAS: rule.selection_bias,
            HASH_TABLE: rule.hash_table,
        }
        tensors |= {f"{module}.{suffix}": on_cpu(tensor) for suffix, tensor in named.items() if tensor is not None}
    extras = {**layer.extras, **{f"shared.{name}": each for name, each in (shared.extras if shared else {}).items()}}
    for name in extras.keys() & family.extras.keys():
        tensors[f"{block}.{family.extras[name]}.weight"] = on_cpu(extras[name])

    config = {"model_type": model_type, **_family_fields(layer, family), **_quantization_fields(stacks, [*routers])}
    return config | {ADDITIONS: _additions(layer, family, config, stacks)}, tensors


def _fits_format_1(layer: MoELayer | None) -> bool:
    if layer is None:
        return True
    spec = layer.spec
    said = replace(MoESpec(act_fn=spec.act_fn), **{name: getattr(spec, name) for name in _FORMAT_1_FIELDS})
    steered_softmax = spec.score == "softmax" and (spec.groups > 1 or "selection_bias" in layer.extras)
    known = spec.act_fn in ("swiglu", "gpt-oss") and spec.score != "sparsemixer" and not steered_softmax
    return known and _noted(said, SAVED) == _noted(spec, SAVED) and layer.extras.keys() <= _FORMAT_1_EXTRAS


def _family_fields(layer: MoELayer, family: Family) -> dict[str, Any]:
    spec = layer.spec
    layers = layer._origin.layer_index + 1
    fields: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        family.width_field: layer.up.shape[1],
        family.experts_field: layer.num_experts,
        "num_experts_per_tok": layer.top_k,
        "num_hidden_layers": layers,
    }
    if family is SAVED:
        return fields | ({"moe_latent_size": layer.up.shape[2]} if "latent_down" in layer.extras else {})
    fields |= {"norm_topk_prob": layer.renormalize, "hidden_act": "silu"}
    if family.shared_field:
        width = 0 if layer.shared_expert is None else layer.shared_expert.up.shape[1]
        fields[family.shared_field] = width if family.gated_shared_expert else math.ceil(width / layer.up.shape[1])
    if family.selection_bias:
        fields["scoring_func"] = spec.score
        fields["routed_scaling_factor"] = spec.scaling
        fields["n_group"] = spec.groups
        fields["topk_group"] = spec.kept_groups
        fields["first_k_dense_replace"] = 0
        fields["num_hash_layers"] = 0 if layer._router().hash_table is None else layers
    if spec.limit < math.inf:
        fields["swiglu_limit"] = spec.swiglu_limit
    return fields


def _quantization_fields(stacks: list[_Stack], routers: list[str]) -> dict[str, Any]:
    quantized = [stack for stack in stacks if kind_of(stack.form.format) != "plain" and len(stack.weight)]
    if not quantized:
        return {}
    schemes = {(_declared_form(stack, quantized), *stack.act_quant) for stack in quantized}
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
    additions: dict[str, Any] = {
        "format": 2 if family is SAVED else 1,
        "routed": _unsaid(layer, family.spec(Config(CONFIG, config | {ADDITIONS: {}})), family),
        "matrices": {stack.modules: stack.note() for stack in stacks},
    }
    if layer.shared_expert is not None:
        usual = family.shared_spec(layer.spec, _has_gate(layer.shared_expert))
        additions["shared"] = _unsaid(layer.shared_expert, usual, family)
    if layer._origin.held is not None:
        additions["held"] = list(layer._origin.held)
    return additions


def _unsaid(layer: MoELayer, said: MoESpec, family: Family) -> dict[str, Any]:
    """What a reader would get wrong from the family's fields and the tensors alone."""
    usual = _noted(said, family)
    changes = {name: value for name, value in _noted(layer.spec, family).items() if value != usual[name]}
    scales = layer.input_scales
    if scales and torch.tensor(scales, dtype=torch.float32).tolist() != list(scales):
        changes["input_scales"] = list(scales)
    return changes


def _noted(spec: MoESpec, family: Family) -> dict[str, Any]:
    """The inverse of `with_additions`."""
    noted = {name: getattr(spec, name) for name in (NOTED_FIELDS if family is SAVED else _FORMAT_1_FIELDS)}
    noted["swiglu_limit"] = 0.0 if spec.limit == math.inf else spec.limit
    return noted if family is SAVED else noted | {"gpt_oss_activation": spec.act_fn == "gpt-oss"}


def _has_gate(shared: MoELayer) -> bool:
    return shared.spec.score != "softmax" or bool(shared.router.any())


# What save_moe may replace: its own earlier save of the same layer, and nothing else.


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Ranks that save at the same moment would each find the folder empty."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def _refuse_another_layer(folder: Path, layer: MoELayer) -> None:
    advice = "give each layer a folder of its own, or pass overwrite=True"
    try:
        saved = load_moe(folder, activations="none")
    except LabkitError as error:
        raise LabkitError(f"{folder} holds a save that cannot be read ({error}): {advice}") from None
    if saved._origin.layer_index != layer._origin.layer_index or not _places(saved).keys() <= _places(layer).keys():
        held = f"layer {saved._origin.layer_index} with experts {spans(_places(saved))}"
    elif not _has_weights_of(layer, saved):
        held = "a layer with other weights"
    else:
        return
    raise LabkitError(f"{folder} holds {held}, which this save would replace: {advice}")


def _places(layer: MoELayer) -> dict[int, int]:
    """Each expert's place in the layer's matrices."""
    held = layer._origin.held
    return {expert: place for place, expert in enumerate(range(layer.num_experts) if held is None else held)}


def _has_weights_of(layer: MoELayer | None, saved: MoELayer | None) -> bool:
    """Layers may share a router, or have none, so only the experts tell them apart."""
    if layer is None or saved is None:
        return saved is None
    if layer.spec.roles != saved.spec.roles:
        return False
    places = _places(layer)
    pairs = (
        (as_quantized(role, getattr(layer, role))[places[expert]], as_quantized(role, getattr(saved, role))[place])
        for expert, place in _places(saved).items()
        for role in layer.spec.roles
    )
    return (
        torch.equal(layer.router.cpu().float(), saved.router.float())
        and all(_is_same_matrix(*pair) for pair in pairs)
        and _has_weights_of(layer.shared_expert, saved.shared_expert)
    )


def _is_same_matrix(new: QuantizedTensor, old: QuantizedTensor) -> bool:
    """Equal, or if they are stored in different ways, no further apart than their rounding explains."""
    if new.shape != old.shape:
        return False
    ours, theirs = new.dequantize().cpu(), old.dequantize()
    if _storage(new) == _storage(old):
        return torch.equal(ours.nan_to_num(), theirs.nan_to_num())
    allowed = sum(_ROUNDING.get(each.format.partition("-")[0], _ROUNDING_OF_FLOATS) for each in (new, old))
    return bool((ours - theirs).norm() <= allowed * theirs.norm())


def _storage(matrix: QuantizedTensor) -> tuple[str, dict[str, torch.Size]]:
    """The parts' shapes tell groups and blocks of different sizes apart."""
    return matrix.format, {name: part.shape for name, part in view_parts(matrix).items() if torch.is_tensor(part)}


def _refuse_foreign_files(folder: Path) -> None:
    for file in visible_files(folder):
        if _is_foreign(Folder(folder), file):
            raise LabkitError(f"{folder} holds {file.name}, which save_moe did not write: choose another folder")


def _is_foreign(source: Folder, file: Path) -> bool:
    """Whether the file is part of some other checkpoint. Notes and files of inputs are not."""
    try:
        if file.name.lower() == CONFIG:
            return not read_additions(source.read_config(file.name)).has("matrices")
        if file.name.lower() == SINGLE_SHARD:
            entries, metadata = read_header(source, file.name)
            return ADDITIONS not in metadata or not all(map(_LAYER_KEY.match, entries))
        if file.suffix.lower() == SHARD_SUFFIX:
            return any("layers." in key for key in read_header(source, file.name).entries)
    except LabkitError:
        return True
    is_weights = file.suffix.lower() in UNREAD_WEIGHTS and file.suffix.lower() != ".pt"  # which is as often inputs
    return is_weights or file.name in (INDEX, *SIDE_FILES)
