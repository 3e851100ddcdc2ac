"""The activation quantization that a checkpoint asks for, which is what a loaded layer does by default."""

from collections.abc import Callable, Mapping, Sequence

import torch

from ..errors import LabkitError, printable
from ..layer import StoredActivations
from .checkpoint import FLOAT_DTYPES, Matrix, prefetch
from .quantization import ConfigGroup, kind_of
from .schemes import INPUT_SCALES, Detected, can_stack

_FLOAT32 = torch.finfo(torch.float32)
_NAMES = {"nvfp4": "W4A4", "fp8": "static FP8 activations", "int8": "static int8 activations"}


def read_stored_activations(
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
        asked = _NAMES.get(activations, "static activations")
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
