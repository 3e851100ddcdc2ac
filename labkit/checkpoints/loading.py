"""load_moe: check every header of a layer, see that it fits, and only then read its bytes."""

import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..display import spans
from ..errors import LabkitError, printable
from ..files import os_errors
from ..formats import QuantizedTensor, quantize
from ..formats.checks import choose
from ..formats.tensor import read_device
from ..layer import MoELayer, Origin, StoredActivations
from ..spec import CHOICES, MoESpec
from .blocks import Block, detect_router, read_rule
from .checkpoint import (
    FLOAT_DTYPES,
    SHARD_SUFFIX,
    Checkpoint,
    Folder,
    Matrix,
    Source,
    prefetch,
    refuse_unread_weights,
    stays_inside,
)
from .config import CONFIG, UnusableRounding, printable_errors
from .quantization import ConfigGroup, kind_of
from .samples import PREFIX, Sample
from .schemes import INPUT_SCALES, Detected, can_stack, detect, read_biases, read_stack, read_values, stack_bytes

Location = str | os.PathLike[str]
Device = torch.device | str | int | None
Roles = Mapping[str, Sequence[Detected]]  # gate, up and down, each with one matrix for every expert

_URL = re.compile(r"[a-z][a-z0-9+.-]*://|(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_OF_THE_MODEL = re.compile(r"config\.json|README\.md|model(?:-[0-9]+-of-[0-9]+)?\.safetensors(?:\.index\.json)?")
_NOT_ADDITIVE = "this family normalizes the sum over its experts, so the outputs of shards do not add up"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@printable_errors()
def load_moe(
    source: Location,
    layer: int | None = None,
    *,
    experts: Iterable[int] | None = None,
    device: Device = None,
    activations: str | None = None,
) -> MoELayer:
    """One MoE layer (by default the first) of a folder, a .safetensors file, a hub id or `sample:NAME`.

    From the hub only that layer's bytes are fetched, and `owner/name@REVISION` names a branch, a tag or a commit.

    `experts` loads an expert-parallel shard. The one that holds expert 0 has the shared expert too, and
    `experts=()` is the shared expert alone.

    Activations are quantized as the file asks, for as long as the weights keep the file's formats. A format that is
    named in `activations`, such as "none" for weight-only, lasts through any change of format.
    """
    activations = read_rounding(activations)
    target = read_device("cpu" if device is None else device)
    block = _open_block(source, layer, target)
    held = choose_held(experts, block.stored_experts, block.prefix)
    with_shared = block.needs_shared_expert and (experts is None or 0 in held or not held)
    if not held and not with_shared:
        raise LabkitError(
            f"no experts were asked for, and {block.prefix} has no shared expert: nothing is left to load"
        )
    if len(held) < len(block.stored_experts) and block.has_norm_after_sum:
        warnings.warn(f"{_NOT_ADDITIVE}: this one gives the layer's output without the other experts", stacklevel=3)
    return _load(block, held, with_shared, target, activations)


@printable_errors()
def load_share(
    source: Location, layer: int | None, rank: int, ranks: int, device: torch.device, activations: str | None
) -> MoELayer:
    """One of `ranks` shards whose outputs sum to the layer's. Their sizes differ by one at most, and may be zero."""
    activations = read_rounding(activations)
    block = _open_block(source, layer, device)
    each, left_over = divmod(len(block.stored_experts), ranks)
    start, stop = (at * each + min(at, left_over) for at in (rank, rank + 1))
    held = tuple(block.stored_experts[start:stop])
    if ranks > 1 and block.has_norm_after_sum:
        raise LabkitError(f"{block.checkpoint.source.location} cannot be split over ranks: {_NOT_ADDITIVE}")
    return _load(block, held, rank == 0 and block.needs_shared_expert, device, activations)


def read_rounding(activations: str | None) -> str | None:
    return None if activations is None else choose("activations", activations, (*CHOICES["activations"], "checkpoint"))


def _open_block(source: Location, layer: int | None, device: torch.device) -> Block:
    block = Block(Checkpoint(locate(source, device)), layer)
    block.require_built()
    block.require_declared()
    block.checkpoint.require_indexed(block.prefix, block.keys)
    detect_router(block)  # its shape refutes an absurd count of experts in the config, before anything lists them
    return block


def _load(
    block: Block, held: tuple[int, ...], with_shared: bool, target: torch.device, activations: str | None
) -> MoELayer:
    router = detect_router(block)
    rule = read_rule(block, block.spec)
    with block.config.blamed():
        rule.check(router.matrix.rows)

    routed = {role: [detect(block.expert(expert, role)) for expert in held] for role in block.roles}
    shared = {role: [detect(block.shared(role))] for role in block.shared_spec.roles} if with_shared else {}
    if with_shared:
        block.require_shared_width_declared()
    _require_room(block, [*routed.values(), *shared.values()], len(held), target)

    def all_matrices() -> dict[str, list[Matrix]]:
        return {role: [block.expert(expert, role) for expert in block.stored_experts] for role in block.roles}

    stored = _stored(block, "routed", routed, all_matrices, activations) if held else StoredActivations()
    whole = held == tuple(range(block.num_experts))
    origin = Origin(held=None if whole else held, stored=stored)
    shared_expert = _load_shared(block, shared, target, activations) if shared else None
    extras = rule.tensors() | block.extras("", held) | _read_biases(block, routed, required=block.family.biases)
    return _assemble(block, routed, read_values(router), block.spec, extras, origin, target, activations, shared_expert)


def _load_shared(block: Block, matrices: Roles, device: torch.device, activations: str | None) -> MoELayer:
    spec = block.shared_spec
    gate = read_values(detect(block.shared_gate())) if block.has_shared_gate or spec.score != "softmax" else None
    stored = _stored(block, "shared", matrices, lambda: {role: [block.shared(role)] for role in matrices}, activations)
    extras = block.extras("shared.", [0]) | _read_biases(block, matrices, required=False)
    return _assemble(block, matrices, gate, spec, extras, Origin(stored=stored), device, activations)


def _read_biases(block: Block, matrices: Roles, *, required: bool) -> dict[str, Tensor]:
    prefetch(piece for role in matrices.values() for each in role for piece in each.matrix.pieces.values())
    block.require_biases_declared(each.matrix for role in matrices.values() for each in role)
    found = {
        role: read_biases(stack, required=required and not block.is_saved) for role, stack in matrices.items() if stack
    }
    return {f"{role}_bias": bias for role, bias in found.items() if bias is not None}


def _assemble(
    block: Block,
    matrices: Roles,
    router: Tensor | None,
    spec: MoESpec,
    extras: Mapping[str, Tensor],
    origin: Origin,
    device: torch.device,
    activations: str | None,
    shared_expert: MoELayer | None = None,
) -> MoELayer:
    # Each stack moves before the next is read, so the host never holds more than one on its way to a GPU.
    stacks = {role: (read_stack(each) if each else _empty(block, role)).to(device) for role, each in matrices.items()}
    options: dict[str, Any] = vars(spec) | {"activations": activations or "checkpoint"}
    return MoELayer(
        stacks.get("gate"),
        stacks["up"],
        stacks["down"],
        None if router is None else router.to(device),
        **options,
        shared_expert=shared_expert,
        extras=extras,
        _origin=replace(
            origin,
            follows_file=activations is None,
            model_type=block.checkpoint.config.word("model_type"),
            layer_index=block.layer,
        ),
    )


def _empty(block: Block, role: str) -> QuantizedTensor:
    """The stack of no experts, in the format that they would have had."""
    format = detect(block.expert(block.stored_experts[0], role)).form.format if block.stored_experts else "bf16"
    return quantize(torch.empty(0, *block.shape(role, block.width), dtype=torch.bfloat16, device="cpu"), format)


def _stored(
    block: Block,
    part: str,
    loaded: Roles,
    all_matrices: Callable[[], Mapping[str, Sequence[Matrix]]],
    activations: str | None,
) -> StoredActivations:
    exact_scales = block.checkpoint.additions.section(part).scales("input_scales", None)
    stored = _read_stored_activations(loaded, all_matrices, exact_scales)
    if stored.problem and activations in (None, "checkpoint"):  # the layer would say so too, but after all the reading
        cause = f"cannot quantize activations as {block.checkpoint.source.location} asks: {stored.problem}"
        raise UnusableRounding(f'{cause}. To run weight-only, pass activations="none"', stored.problem)
    return stored


def choose_held(experts: Any, available: Sequence[int], where: str) -> tuple[int, ...]:
    """The argument `experts`, checked."""
    if experts is None:
        return tuple(available)
    stored = set(available)
    held: dict[int, None] = {}
    try:
        for expert in map(operator.index, experts):
            if expert not in stored:
                raise LabkitError(f"there is no expert {expert} in {where}: it has {spans(stored)}")
            if expert in held:
                raise LabkitError(f"experts names expert {expert} twice")
            held[expert] = None
    except TypeError:
        raise LabkitError(f"experts is {experts!r}: expected expert numbers, such as range(48)") from None
    return tuple(held)


def _require_room(block: Block, stacks: Sequence[Sequence[Detected]], experts: int, device: torch.device) -> None:
    sizes = [stack_bytes(stack) for stack in stacks]
    what = f"layer {block.layer} of {block.checkpoint.source.location}"
    require_room(what, sum(sizes), experts, device)
    if device.type != "cpu":
        require_room(f"reading {what}", max(sizes), experts, torch.device("cpu"))


# What a checkpoint holds for one layer, from its headers alone.


@dataclass(frozen=True)
class TensorDescription:
    key: str
    shard: str
    dtype: str  # as safetensors spells it, such as BF16 or F8_E4M3
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class LayerDescription:
    source: str  # a hub id, sample:NAME, or the last part of a path
    is_sample: bool
    model_type: str
    layer_index: int
    moe_layers: tuple[int, ...]
    formats: dict[str, str]  # "router", "experts" and perhaps "shared expert", each to such as "nvfp4, ModelOpt"
    tensors: tuple[TensorDescription, ...]  # the MoE block's, with experts in the order of their numbers


@printable_errors()
def describe_layer(source: Location, layer: int | None = None, *, device: Device = None) -> LayerDescription:
    """The device matters only to a sample, whose size follows it."""
    located = locate(source, read_device("cpu" if device is None else device))
    block = Block(Checkpoint(located), layer)
    detected = {
        "router": [detect_router(block)],
        "experts": [detect(block.expert(expert, role)) for expert in block.stored_experts for role in block.roles],
        "shared expert": [detect(block.shared(role)) for role in block.shared_spec.roles if block.has_shared_expert],
    }
    entries = map(block.checkpoint.entry, sorted(block.keys, key=_by_number))
    return LayerDescription(
        source=located.label,
        is_sample=isinstance(located, Sample),
        model_type=block.checkpoint.config.word("model_type"),
        layer_index=block.layer,
        moe_layers=tuple(block.moe_layers),
        formats={part: "; ".join(dict.fromkeys(map(str, found))) for part, found in detected.items() if found},
        tensors=tuple(TensorDescription(each.key, each.shard, each.dtype, each.shape, each.nbytes) for each in entries),
    )


def _by_number(key: str) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in key.split(".")]


# What the user typed, as a source.


def locate(source: Location, device: torch.device) -> Source:
    """The device matters only to a sample, whose size follows it."""
    if isinstance(source, str) and source.strip().lower().startswith(PREFIX):
        return Sample(source.strip()[len(PREFIX) :], device)
    path = read_path("source", source)
    with os_errors(f"cannot read {path}"):
        if path.is_dir():
            return Folder(path)
        if path.is_file():
            return _beside(path)
    found = read_hub_id(source) if isinstance(source, str) else None
    if found is None:
        expected = f"a folder, a {SHARD_SUFFIX} file, a hub id such as owner/name, or {PREFIX}NAME"
        here = "" if path.is_absolute() else f" in {Path.cwd()}"
        message = f"{path} does not exist{here}: expected {expected}"
        if isinstance(source, str) and _is_hub_id(source.strip()):
            message += f". It was taken for a path because {path.parent} is a folder: the hub's is hf://{path}"
        raise LabkitError(message)
    from .hub import Hub

    return Hub(*found)


def read_hub_id(text: str) -> tuple[str, str] | None:
    """The repository and revision of `owner/name[@REVISION]` or of a hub URL. None for a path."""
    text = text.strip()
    if _URL.match(text):
        repository, revision = _read_url(text)
    else:
        repository, at, revision = (word.strip() for word in text.partition("@"))
        # A misspelt path must not be sent to the hub, where a stranger may have a model of that name.
        if not _is_hub_id(repository) or (not at and os.path.isdir(repository.partition("/")[0])):
            return None
        revision = revision if at else "main"
    if not stays_inside(revision):  # it becomes a file's name in the hub's cache
        expected = "a branch, a tag or a commit after the @"
        raise LabkitError(f"{repository}@{revision} names no revision: expected {expected}")
    return repository, revision


def _read_url(url: str) -> tuple[str, str]:
    from huggingface_hub import constants, parse_hf_uri

    address = re.sub(r"[?#].*|(?<=://)[^/]*@|(?<![^/])www\.", "", url)  # a query or a user's name may hold a token
    expected = "expected a model's page, such as https://huggingface.co/owner/name or its /tree/REVISION"
    try:
        uri = parse_hf_uri(address.removesuffix(".git").replace("/commit/", "/tree/"), constants.ENDPOINT)
    except ValueError:
        raise LabkitError(f"{address} is no model on the Hugging Face hub: {expected}") from None
    if uri.type != "model":
        raise LabkitError(f"{address} is a {uri.type}: {expected}")
    if uri.path_in_repo and not _OF_THE_MODEL.fullmatch(uri.path_in_repo):
        raise LabkitError(f"{address} names {uri.path_in_repo}, and only a repository's own model is read: {expected}")
    return uri.id, uri.revision or "main"


def read_path(name: str, typed: object) -> Path:
    text = os.fspath(typed) if isinstance(typed, os.PathLike) else typed
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise LabkitError(f"{name} is {typed!r}: expected a path")
    return Path(os.path.expanduser(text if os.path.exists(text) else text.strip()))


def _beside(file: Path) -> Folder:
    refuse_unread_weights(file)
    if file.suffix.lower() != SHARD_SUFFIX:
        raise LabkitError(f"{file} is not a {SHARD_SUFFIX} file: give one, or the folder that holds {CONFIG}")
    return Folder(file.parent, file.name)


def _is_hub_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return "/" in text and not text.lower().endswith(SHARD_SUFFIX)


# Refusing a layer that will not fit, before anything is allocated.


def require_room(what: str, nbytes: int, experts: int, device: torch.device) -> None:
    free = free_bytes(device)
    if free is None or nbytes <= free:
        return
    fitting = experts * free // nbytes
    way_out = f"Load a shard of it, such as experts=range({fitting})" if fitting else "Use a device with more memory"
    raise LabkitError(
        f"{what} needs {nbytes / 2**30:,.2f} GiB and {device} has {free / 2**30:,.2f} GiB free. {way_out}"
    )


def free_bytes(device: torch.device) -> int | None:
    """None for a device that does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    available: int = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available


# The activation quantization that a checkpoint asks for, which is what a loaded layer does by default.

_FLOAT32 = torch.finfo(torch.float32)
_STATIC_NAMES = {"nvfp4": "W4A4", "fp8": "static FP8 activations", "int8": "static int8 activations"}


def _read_stored_activations(
    loaded: Mapping[str, Sequence[Detected]],
    all_matrices: Callable[[], Mapping[str, Sequence[Matrix]]],
    exact_scales: tuple[float, float] | None,
) -> StoredActivations:
    """Scales are the largest over all the file's experts, loaded or not, so that shards agree with the whole."""
    try:
        activations, static = _asked_for([each for role in loaded.values() for each in role])
        if static:
            return StoredActivations(activations, exact_scales or _largest_scales(activations, all_matrices()))
        for role in loaded.values():
            _require_formats_kept(role, activations)
        return StoredActivations(activations)
    except LabkitError as error:
        return StoredActivations(problem=printable(str(error)))  # the weights are still of use without it


def _asked_for(loaded: Sequence[Detected]) -> tuple[str, bool]:
    has_scales = any(each.matrix.any_of(*INPUT_SCALES) for each in loaded)
    groups = {each: _group_of(each, has_scales) for each in loaded}
    for each, group in groups.items():
        if asked := group.unmodelled(*each.form, each.matrix.columns):
            module = each.matrix.module
            raise LabkitError(f"the file asks for {asked} activations in {module}, which labkit does not model")
    requests = {(group.activations, group.static): each.matrix.module for each, group in groups.items()}
    if len(requests) == 1:
        return next(iter(requests))
    if all(
        (each.activations, each.static) == ("fp8" if each.kind == "fp8" else "none", False) for each in groups.values()
    ):
        return "auto", False
    listed = " and ".join(f"{'static ' * static}{name} in {module}" for (name, static), module in requests.items())
    raise LabkitError(f"the file asks for {listed}, but a layer quantizes all its activations one way")


def _group_of(detected: Detected, has_scales: bool) -> ConfigGroup:
    kind = kind_of(detected.form.format)
    checkpoint, module = detected.matrix.checkpoint, detected.matrix.module
    if kind == "plain" and not checkpoint.additions.values:
        return ConfigGroup(kind)
    if unread := checkpoint.quantization.unread_format(module):
        return ConfigGroup(kind, unread)
    if groups := checkpoint.quantization.groups_for(module, kind):
        if len({(group.activations, group.static) for group in groups}) > 1 and not groups[0].aims_at(module):
            raise LabkitError(f"the file quantizes activations in several ways, and names none for {module}")
        return groups[0]
    if kind == "fp8" or (kind == "nvfp4" and has_scales):
        return ConfigGroup(kind, kind, static=has_scales)
    return ConfigGroup(kind)


def _require_formats_kept(stack: Sequence[Detected], activations: str) -> None:
    """Dynamic FP8 goes by the weights' format, which a stack that is held as float32 has lost."""
    if activations not in ("auto", "fp8", "fp8-ue8m0") or can_stack(stack):
        return
    for each in stack:
        if each.form.format in ("fp8-block", "mxfp4") or (activations == "auto" and kind_of(each.form.format) == "fp8"):
            cause = f"{each.matrix.module} is {each.form.format} and its like in another expert is not"
            raise LabkitError(f"{cause}, but a layer quantizes all its activations one way")


def _largest_scales(activations: str, matrices: Mapping[str, Sequence[Matrix]]) -> tuple[float, float]:
    first = next(iter(matrices.values()))[0]
    pieces = [piece for role in matrices.values() for matrix in role if (piece := matrix.any_of(*INPUT_SCALES))]
    if not pieces:
        asked = _STATIC_NAMES.get(activations, "static activations")
        raise LabkitError(f"the file has no input scales for the {asked} that it asks for, from {first.module} on")
    prefetch(pieces)
    largest = {role: max(map(_read_scale, of_role)) for role, of_role in matrices.items()}
    down = largest.pop("down")
    return max(largest.values()), down


def _read_scale(matrix: Matrix) -> float:
    piece = matrix.any_of(*INPUT_SCALES)
    if piece is None:
        name = "input_global_scale" if "weight_global_scale" in matrix.pieces else "input_scale"
        raise LabkitError(f"{matrix.owner} has no input scale: {matrix.module}.{name} is absent")
    stored = piece.expect(FLOAT_DTYPES, [], [1], [1, 1]).read().float()
    scale = 1 / stored if "input_global_scale" in matrix.pieces else stored
    if not _FLOAT32.smallest_normal <= scale.item() <= _FLOAT32.max:
        raise LabkitError(f"{matrix.owner} has no usable input scale: {piece} holds {stored.item()}")
    return scale.item()
