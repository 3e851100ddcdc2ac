"""The activation quantization that a checkpoint asks for, which is what a loaded layer does by default."""

from collections.abc import Callable, Mapping, Sequence

import torch

from ..errors import LabkitError, printable
from ..layer import StoredActivations
from ..spec import CHOICES
from .checkpoint import FLOAT_DTYPES, Matrix, prefetch
from .quantization import WHOLE_ROW, WHOLE_TENSOR, Rule, kind_of
from .schemes import INPUT_SCALES, Detected, can_stack

_FLOAT32 = torch.finfo(torch.float32)
_NAMES = {"nvfp4": "W4A4", "fp8": "static FP8 activations"}


def read_stored_activations(
    loaded: Mapping[str, Sequence[Detected]],
    all_matrices: Callable[[], Mapping[str, Sequence[Matrix]]],
    exact_scales: tuple[float, float] | None,
) -> StoredActivations:
    """Scales are the largest over all the file's experts, loaded or not, so that shards agree with the whole."""
    try:
        rounding, static = _asked_for([each for role in loaded.values() for each in role])
        if static:
            return StoredActivations(rounding, exact_scales or _largest_scales(rounding, all_matrices()))
        for role in loaded.values():
            _require_formats_kept(role, rounding)
        return StoredActivations(rounding)
    except LabkitError as error:
        return StoredActivations(problem=printable(str(error)))  # the weights are still of use without it


def _asked_for(loaded: Sequence[Detected]) -> tuple[str, bool]:
    has_scales = any(each.matrix.any_of(*INPUT_SCALES) for each in loaded)
    rules = {each: _rule_of(each, has_scales) for each in loaded}
    for each, rule in rules.items():
        _require_modelled(each, rule)
    requests = {(rule.activations, rule.static): each.matrix.module for each, rule in rules.items()}
    if len(requests) == 1:
        return next(iter(requests))
    if all(
        not rule.static and rule.activations == ("fp8" if rule.kind == "fp8" else "none") for rule in rules.values()
    ):
        return "auto", False
    listed = " and ".join(f"{'static ' * static}{name} in {module}" for (name, static), module in requests.items())
    raise LabkitError(f"the file asks for {listed}, but a layer rounds all its activations one way")


def _rule_of(detected: Detected, has_scales: bool) -> Rule:
    kind = kind_of(detected.form.format)
    checkpoint, module = detected.matrix.checkpoint, detected.matrix.module
    if kind == "plain" and not checkpoint.additions.values:
        return Rule(kind)
    if unread := checkpoint.quantization.unread_format(module):
        return Rule(kind, unread)
    if rules := checkpoint.quantization.rules_for(module, kind):
        if len({(rule.activations, rule.static) for rule in rules}) > 1 and rules[0].distance(module) == 2:
            raise LabkitError(f"the file rounds activations in several ways, and names none for {module}")
        return rules[0]
    if kind == "fp8" or (kind == "nvfp4" and has_scales):
        return Rule(kind, kind, static=has_scales)
    return Rule(kind)


def _require_modelled(detected: Detected, rule: Rule) -> None:
    """A layer's dynamic FP8 scales follow the K-blocks of FP8 weights, and are otherwise per token."""
    matrix, (format, block) = detected.matrix, detected.form
    asked = rule.activations
    if asked == "fp8" and not rule.static and rule.input_group is not None:
        ours = block[1] if block and format == "fp8-block" else WHOLE_ROW
        theirs = rule.input_group
        if theirs != ours and not all(size == WHOLE_ROW or size >= matrix.columns for size in (ours, theirs)):
            unit = {WHOLE_TENSOR: "tensor", WHOLE_ROW: "token"}.get(theirs, f"{theirs} values")
            asked = f"{format} weights with a dynamic FP8 scale per {unit} of the"
    if asked not in CHOICES["activations"]:
        raise LabkitError(f"the file asks for {asked} activations in {matrix.module}, which labkit does not model")


def _require_formats_kept(stack: Sequence[Detected], rounding: str) -> None:
    """Dynamic FP8 goes by the weights' format, which a stack that is held as float32 has lost."""
    if rounding in ("none", "nvfp4") or can_stack(stack):
        return
    for each in stack:
        if each.form.format in ("fp8-block", "mxfp4") or (rounding == "auto" and kind_of(each.form.format) == "fp8"):
            cause = f"{each.matrix.module} is {each.form.format} and its like in another expert is not"
            raise LabkitError(f"{cause}, but a layer rounds all its activations one way")


def _largest_scales(rounding: str, matrices: Mapping[str, Sequence[Matrix]]) -> tuple[float, float]:
    first = matrices["gate"][0]
    pieces = [piece for role in matrices.values() for matrix in role if (piece := matrix.any_of(*INPUT_SCALES))]
    if not pieces:
        asked = _NAMES.get(rounding, "static activations")
        raise LabkitError(f"the file has no input scales for the {asked} that it asks for, from {first.module} on")
    prefetch(pieces)
    largest = {role: max(map(_read_scale, of_role)) for role, of_role in matrices.items()}
    return max(largest["gate"], largest["up"]), largest["down"]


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
