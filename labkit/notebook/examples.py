"""Material for the notebooks: a damaged checkpoint, variants of a layer, and outputs with planted faults."""

import inspect
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..analysis import format_of
from ..arguments import Weight
from ..checkpoints import describe_layer
from ..checkpoints.checkpoint import SINGLE_SHARD
from ..checkpoints.config import CONFIG
from ..checkpoints.loading import Location, read_path
from ..checkpoints.samples import Sample
from ..errors import LabkitError, printable
from ..files import os_errors
from ..formats import FORMATS, QuantizedTensor
from ..formats.checks import choose
from ..formats.tensor import as_quantized, quantize
from ..layer import MoELayer
from ..reference import add_rms_norm
from ..runs.metrics import skip
from ..spec import ACTIVATION_FIELDS, NORMS_AND_PROJECTIONS
from .lab import Lab

_E4M3_NAN = 0x7F
_EXPERT_FIELDS = (*ACTIVATION_FIELDS, "norm_eps", "expert_norm_eps", "expert_norm_gain")
_TILE = 16


def damaged_sample(folder: Location) -> dict[str, str]:
    """Write `sample:qwen3-nvfp4` with seven defects into an empty folder. Gives each one's kind, by its tensor."""
    sample = Sample("qwen3-nvfp4", torch.device("cpu"))
    shards = set(sample.read_config(*sample.weight_files()).values["weight_map"].values())
    tensors = {key: tensor for shard in shards for key, tensor in load_file(sample.fetch(shard)).items()}
    planted = {}

    def plant(kind: str, layer: int, expert: int, name: str) -> str:
        key = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
        planted[key] = kind
        return key

    tensors[plant("nan-scale", 0, 3, "down_proj.weight_scale")].view(torch.uint8)[17, 2] = _E4M3_NAN
    tensors[plant("saturated-scales", 0, 12, "up_proj.weight_scale")][40, :8] = 448
    del tensors[plant("missing-scale", 1, 9, "gate_proj.weight_scale_2")]
    tensors[plant("outlying-input-scale", 2, 14, "down_proj.input_scale")] *= 100

    # These three leave a well-formed file.
    codes = tensors[plant("nibbles-swapped", 2, 5, "up_proj.weight")]
    codes.copy_(codes << 4 | codes >> 4)
    scales = tensors[plant("scales-swizzled", 3, 1, "down_proj.weight_scale")]
    scales.copy_(scales.view(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).reshape(scales.shape))
    gate = plant("gate-up-swapped", 3, 10, "gate_proj.weight")
    up = gate.replace("gate_proj", "up_proj")
    for suffix in ("", "_scale", "_scale_2"):
        tensors[gate + suffix], tensors[up + suffix] = tensors[up + suffix], tensors[gate + suffix]

    path = _empty_folder(folder)
    shutil.copyfile(sample.fetch(CONFIG), path / CONFIG)
    save_file(tensors, path / SINGLE_SHARD)
    return planted


def _empty_folder(folder: Location) -> Path:
    path = read_path("folder", folder)
    with os_errors(f"cannot write to {path}"):
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise LabkitError(f"{path} is not empty: a damaged checkpoint must not replace a good one")
    return path


# A layer's weights: looked at, in other formats, and in part.


def describe_files(
    model: str, layer: int | None = None, *, device: torch.device | None = None
) -> list[dict[str, object]]:
    """Table rows for a layer's tensors, from the files' headers. The experts' tensors of one kind share a row."""
    kinds = defaultdict(list)
    for tensor in describe_layer(model, layer, device=device).tensors:
        kinds[re.sub(r"(?<=experts\.)\d+", "*", tensor.key), tensor.dtype, tensor.shape].append(tensor)
    return [
        {
            "tensor": printable(key),
            "count": len(tensors),
            "dtype": printable(dtype),
            "shape": list(shape),
            "bytes in all": sum(tensor.nbytes for tensor in tensors),
            "file": printable(", ".join(dict.fromkeys(tensor.shard for tensor in tensors))),
        }
        for (key, dtype, shape), tensors in kinds.items()
    ]


def values(weight: Weight) -> Tensor:
    """A plain or quantized weight as float32. Index a large stack first: `values(layer.gate[0])`."""
    return as_quantized("the weight", weight).dequantize()


def in_formats(layer: MoELayer, formats: Iterable[str]) -> dict[str, MoELayer]:
    """The layer as stored and in each format, by name. One that its sizes do not allow is noted as a skip."""
    layers = {format_of(layer): layer}
    for name in [choose("format", format, FORMATS) for format in formats]:
        try:
            layers[name] = layers.get(name) or layer.quantize(name)
        except LabkitError as reason:
            skip(f"This layer cannot be put in {name}: {reason}.")
    return layers


def with_act_order(layer: MoELayer, format: str, *, group_size: int) -> MoELayer:
    """The layer as integers, with columns grouped by their size and not by their place.

    Gate and up get one order, as they do from GPTQ, which goes by their common input.
    """

    def squares(stack: Weight) -> Tensor:
        return torch.stack([values(stack[expert]).square().sum(0) for expert in range(len(stack))])

    def regrouped(*roles: str) -> dict[str, Any]:
        stacks = {role: getattr(layer, role) for role in roles}
        sizes = torch.stack([squares(stack) for stack in stacks.values()]).sum(0)
        g_idx = sizes.argsort(descending=True, stable=True).argsort() // group_size
        return {role: quantize(stack, format, group_size=group_size, g_idx=g_idx) for role, stack in stacks.items()}

    shared = layer.shared_expert and with_act_order(layer.shared_expert, format, group_size=group_size)
    *first, down = layer.spec.roles
    return layer.replace(**regrouped(*first), **regrouped(down), shared_expert=shared)


def first_experts(layer: MoELayer, count: int) -> MoELayer:
    """As an expert-parallel shard: the routing is the whole layer's."""
    origin = layer._origin
    held = tuple(origin.held or range(layer.num_experts))[:count]
    by_expert = ("expert_norm", *(f"{role}_bias" for role in layer.spec.roles))
    extras = {name: each[:count] if name in by_expert else each for name, each in layer.extras.items()}
    matrices = {role: getattr(layer, role)[:count] for role in layer.spec.roles}
    return layer.replace(**matrices, extras=extras, _origin=replace(origin, held=held))


def lone_expert(layer: MoELayer) -> MoELayer:
    """The first routed expert as a layer that sends it every token with a weight of 1, as a shared expert is."""
    first = first_experts(layer, 1)
    kept = {*NORMS_AND_PROJECTIONS, *(f"{role}_bias" for role in layer.spec.roles)}
    extras = {name: each for name, each in first.extras.items() if name in kept}
    options = {name: value for name, value in vars(layer.spec).items() if name in _EXPERT_FIELDS}
    return MoELayer(
        first.gate, first.up, first.down, None, 1, renormalize=False, extras=extras, activations="none", **options
    )


# The reader's own kernels.


def new_kernels(namespace: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Callable[..., Tensor]]:
    """What `namespace` has gained since `before` that takes a kernel's five arguments, and is no other's helper."""
    old = set(map(id, before.values()))
    new = {name: each for name, each in namespace.items() if id(each) not in old and _is_kernel(each)}
    codes = {name: getattr(inspect.unwrap(each), "__code__", None) for name, each in new.items()}
    called = {name for caller, code in codes.items() for name in _names_in(code) if name != caller}
    return {name: each for name, each in new.items() if name not in called and not re.fullmatch(r"_+\d*", name)}


def _is_kernel(value: Any) -> bool:
    if isinstance(value, type) or not callable(value) or hasattr(value, "warmup"):  # Triton's kernels have that
        return False
    try:
        inspect.signature(value.forward if isinstance(value, torch.nn.Module) else value).bind(*range(5))
    except (TypeError, ValueError):
        return False
    return not str(getattr(value, "__module__", "")).startswith(("torch.", "triton."))  # an import, such as einsum


def _names_in(code: CodeType | None) -> Iterator[str]:
    if code is not None:
        yield from code.co_names
        for inner in code.co_consts:
            yield from _names_in(inner if isinstance(inner, CodeType) else None)


# Outputs with a fault planted in them, for showing `diagnose` at work.
#
# They are made by the layer's own back end from altered weights and routing, and share nothing with its replays.


Plant = Callable[[], Tensor]


def planted_faults(lab: Lab, layer: MoELayer) -> dict[str, Plant]:
    """For each fault that the layer can have, a function that gives its output on the lab's tokens.

    The key "none" plants nothing, and "unknown" a mistake that `diagnose` has no name for.
    """
    x, input_ids = lab.x, lab.input_ids
    weights, ids = layer.route(x, input_ids)
    routed = layer.routed(x, weights, ids)
    shared = torch.zeros_like(x) if layer.shared_expert is None else layer.shared_expert(x)

    def with_shared(routed: Tensor, shared: Tensor = shared) -> Tensor:
        return add_rms_norm(routed + shared, None, layer.extras.get("final_norm"), layer.spec.norm_eps).to(x.dtype)

    right = with_shared(routed)
    last_tile = torch.arange(len(x), device=x.device)[-min(_TILE, max(1, len(x) // 2)) :]
    some_channels = torch.arange(layer.hidden_size, device=x.device)[-_TILE:]
    busiest = ids[layer._held_ids(ids) >= 0].bincount(minlength=1).argmax()
    scaling = layer.spec.scaling

    def run(change: Callable[[], MoELayer]) -> Tensor:
        return change().replace(shared_expert=layer.shared_expert)(x, input_ids)

    plants: dict[str, Plant] = {"none": lambda: right}
    plants |= {fault: partial(run, change) for fault, change in _faulty_layers(layer)}
    if layer.shared_expert is not None:
        plants["shared-expert-missing"] = lambda: with_shared(routed, 0 * shared)
    return plants | {
        "gain": lambda: with_shared(routed * (2 if scaling == 1 else scaling)),
        "expert-missing": lambda: with_shared(layer.routed(x, weights, ids.where(ids != busiest, -1))),
        "rows-dropped": lambda: right.index_fill(0, last_tile, 0),
        "non-finite": lambda: right.index_fill(0, last_tile, torch.nan),
        "all-zero": lambda: torch.zeros_like(right),
        "unknown": lambda: right.index_fill(1, some_channels, 0),
    }


def _faulty_layers(layer: MoELayer) -> Iterator[tuple[str, Callable[[], MoELayer]]]:
    formats = set(layer._formats)

    def each(change: Callable[[QuantizedTensor], Any]) -> Callable[[], MoELayer]:
        return lambda: layer.replace(
            **{role: change(as_quantized(role, getattr(layer, role))) for role in layer.spec.roles}
        )

    if layer.gate is not None:
        yield "gate-up-swapped", lambda: layer.replace(gate=layer.up, up=layer.gate)
    if formats <= {"nvfp4", "mxfp4", "int4"}:
        yield "nibbles-swapped", each(_with_nibbles_swapped)
    if formats == {"nvfp4"} and layer.gate is not None:
        gate, up = as_quantized("gate", layer.gate), as_quantized("up", layer.up)
        yield "one-global-scale", lambda: layer.replace(up=_with(up, global_scale=gate.parts()["global_scale"]))
    if formats <= {"int4", "int8"}:
        yield "zero-point-off-by-one", each(_with_zero_points_raised)
        if "g_idx" in as_quantized("up", layer.up)[:1].parts():
            yield "g-idx-ignored", each(partial(_with, g_idx=None))
    if layer.swiglu_limit is not None:
        yield "no-clamp", lambda: layer.replace(swiglu_limit=None)
        if (layer.spec.act_fn, layer.clamp) == ("swiglu", "before"):
            yield "clamp-after-silu", lambda: layer.replace(clamp="after")
    if layer.renormalize and not layer.spec.weight_on_input:
        yield "not-renormalized", lambda: layer.replace(renormalize=False)


def _with(weight: QuantizedTensor, **changes: Any) -> QuantizedTensor:
    return QuantizedTensor.from_parts(weight.format, **weight.parts() | changes)


def _with_nibbles_swapped(weight: QuantizedTensor) -> QuantizedTensor:
    codes = weight.parts()["codes"]
    pairs = codes.view(torch.uint8)
    return _with(weight, codes=(pairs >> 4 | pairs << 4).view(codes.dtype))


def _with_zero_points_raised(weight: QuantizedTensor) -> QuantizedTensor:
    parts = weight.parts()
    bits = 4 if weight.format == "int4" else 8
    ones = 0xFFFF_FFFF // (2**bits - 1)  # 1 in each field of a word
    if "zeros" in parts:
        return _with(weight, zeros=parts["zeros"] + ones)
    experts, rows, groups = parts["scales"].shape
    word = ones * (2 ** (bits - 1) + 1) - 2**32  # as a signed integer
    return _with(weight, zeros=parts["codes"].new_full((experts, -(-rows * bits // 32), groups), word))
