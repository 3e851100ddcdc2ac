"""load_moe: check every header of a layer, see that it fits, and only then read its bytes."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor, quantize
from ..formats.checks import choose
from ..formats.tensor import read_device
from ..layer import MoELayer
from ..specs.experts import ACTIVATIONS
from ..specs.routing import RoutingRule
from ..specs.traits import StoredActivations, Traits
from .blocks import ROLES, Block, spans
from .checkpoint import Checkpoint
from .families import Habits
from .input_scales import read_stored_activations
from .locating import Location, locate
from .matrices import Matrix, prefetch
from .refusals import UnusableRounding, printable_errors
from .room import require_room
from .routers import detect_router, plain_rule, read_rule
from .schemes import Detected, detect
from .stacks import read_biases, read_stack, read_values, stack_bytes

Device = torch.device | str | int | None
Roles = Mapping[str, Sequence[Detected]]  # gate, up and down, each with one matrix for every expert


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

    Activations are rounded as the file asks, for as long as the weights keep the file's formats. A rounding that is
    named in `activations`, such as "none" for weight-only, lasts through any change of format.
    """
    activations = read_rounding(activations)
    target = read_device("cpu" if device is None else device)
    block = _open_block(source, layer, target)
    held = _choose_experts(block, experts)
    with_shared = _has_shared_expert(block) and (experts is None or 0 in held or not held)
    if not held and not with_shared:
        raise LabkitError(
            f"no experts were asked for, and {block.prefix} has no shared expert: nothing is left to load"
        )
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
    return _load(block, held, rank == 0 and _has_shared_expert(block), device, activations)


def read_rounding(activations: str | None) -> str | None:
    return None if activations is None else choose("activations", activations, (*ACTIVATIONS, "checkpoint"))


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
    habits = block.family.habits(block.checkpoint.config).changed(block.checkpoint.additions.section("routed"))
    router = detect_router(block)
    rule = read_rule(block, habits)
    _check_rule(block, rule)

    routed = {role: [detect(block.expert(expert, role)) for expert in held] for role in ROLES}
    shared = {role: [detect(block.shared(role))] for role in ROLES} if with_shared else {}
    if with_shared:
        block.require_shared_width_declared()
    _require_room(block, [*routed.values(), *shared.values()], len(held), target)

    def all_matrices() -> dict[str, list[Matrix]]:
        return {role: [block.expert(expert, role) for expert in block.stored_experts] for role in ROLES}

    stored = _stored(block, "routed", routed, all_matrices, activations) if held else StoredActivations()
    whole = held == tuple(range(block.num_experts))
    traits = Traits(rule, held=None if whole else held, stored=stored)
    shared_expert = _load_shared(block, shared, habits, target, activations) if shared else None
    return _assemble(block, routed, read_values(router), habits, traits, target, activations, shared_expert)


def _load_shared(
    block: Block, matrices: Roles, routed: Habits, device: torch.device, activations: str | None
) -> MoELayer:
    habits = block.family.shared_habits(routed, block.has_shared_gate)
    habits = habits.changed(block.checkpoint.additions.section("shared"))
    gated = block.has_shared_gate or habits.score != "softmax"
    gate = read_values(detect(block.shared_gate())) if gated else None
    stored = _stored(block, "shared", matrices, lambda: {role: [block.shared(role)] for role in ROLES}, activations)
    return _assemble(block, matrices, gate, habits, Traits(plain_rule(habits), stored=stored), device, activations)


def _assemble(
    block: Block,
    matrices: Roles,
    router: Tensor | None,
    habits: Habits,
    traits: Traits,
    device: torch.device,
    activations: str | None,
    shared_expert: MoELayer | None = None,
) -> MoELayer:
    prefetch(piece for role in matrices.values() for each in role for piece in each.matrix.pieces.values())
    block.require_biases_declared(each.matrix for role in matrices.values() for each in role)
    # Each stack moves before the next is read, so the host never holds more than one on its way to a GPU.
    gate, up, down = (
        (read_stack(matrices[role]) if matrices[role] else _empty(block, role)).to(device) for role in ROLES
    )
    biases = {role: read_biases(matrices[role], required=habits.gpt_oss_activation) for role in ROLES if matrices[role]}
    return MoELayer(
        gate,
        up,
        down,
        None if router is None else router.to(device),
        habits.top_k,
        renormalize=habits.renormalize,
        shared_expert=shared_expert,
        swiglu_limit=habits.swiglu_limit or None,
        clamp=habits.clamp,
        activations=activations or "checkpoint",
        _traits=replace(
            traits,
            follows_file=activations is None,
            gpt_oss_activation=habits.gpt_oss_activation,
            biases={role: bias for role, bias in biases.items() if bias is not None},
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
    stored = read_stored_activations(loaded, all_matrices, exact_scales)
    if stored.problem and activations in (None, "checkpoint"):  # the layer would say so too, but after all the reading
        cause = f"cannot round activations as {block.checkpoint.source.location} asks: {stored.problem}"
        raise UnusableRounding(f'{cause}. To run weight-only, pass activations="none"', stored.problem)
    return stored


def _check_rule(block: Block, rule: RoutingRule) -> None:
    try:
        rule.check(block.num_experts)
    except LabkitError as error:
        raise LabkitError(f"{block.checkpoint.config.where}: {error}") from None


def _has_shared_expert(block: Block) -> bool:
    """Also if only the config says so, since leaving it out quietly would give plausible wrong numbers."""
    field = block.family.shared_field
    promised = bool(field and block.checkpoint.config.integer(field, 0, least=0))
    return promised or block.has_shared_expert or block.has_shared_gate


def _choose_experts(block: Block, experts: Any) -> tuple[int, ...]:
    if experts is None:
        return tuple(block.stored_experts)
    stored = set(block.stored_experts)
    held: dict[int, None] = {}
    try:
        for expert in map(operator.index, experts):
            if expert not in stored:
                raise LabkitError(f"there is no expert {expert} in {block.prefix}: it has {spans(stored)}")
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
