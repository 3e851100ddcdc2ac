"""How a checkpoint asks for its activations to be rounded, which is what `activations="checkpoint"` stands for."""

import math
from collections.abc import Callable, Mapping, Sequence

from ..errors import LabkitError
from ..specs.experts import ACTIVATIONS
from ..specs.traits import StoredActivations
from .matrices import FLOAT_DTYPES, Matrix, prefetch
from .quantization import Rule, kind_of
from .schemes import INPUT_SCALES, Detected

_NAMES = {"nvfp4": "W4A4", "fp8": "static FP8 activations"}


def read_stored_activations(
    loaded: Sequence[Detected],
    all_matrices: Callable[[], Mapping[str, Sequence[Matrix]]],
    exact_scales: tuple[float, float] | None,
) -> StoredActivations:
    """Scales are the largest over all the file's experts, loaded or not, so that shards agree with the whole."""
    try:
        rounding, static = _asked_for(loaded)
        if not static:
            return StoredActivations(rounding)
        return StoredActivations(rounding, exact_scales or _largest_scales(rounding, all_matrices()))
    except LabkitError as error:
        return StoredActivations(problem=str(error))  # the weights are still of use without it


def _asked_for(loaded: Sequence[Detected]) -> tuple[str, bool]:
    has_scales = any(each.matrix.any_of(*INPUT_SCALES) for each in loaded)
    rules = {each: _rule_of(each, has_scales) for each in loaded}
    requests = {(rule.activations, rule.static): each.matrix.module for each, rule in rules.items()}
    for (rounding, _), module in requests.items():
        if rounding not in ACTIVATIONS:
            raise LabkitError(f"the file asks for {rounding} activations in {module}, which labkit does not model")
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
    checkpoint = detected.matrix.checkpoint
    if kind == "plain" and not checkpoint.additions.values:
        return Rule(kind)
    if rules := checkpoint.quantization.rules_for(detected.matrix.module, kind):
        return rules[0]
    if kind == "fp8" or (kind == "nvfp4" and has_scales):
        return Rule(kind, kind, static=has_scales)
    return Rule(kind)


def _largest_scales(rounding: str, matrices: Mapping[str, Sequence[Matrix]]) -> tuple[float, float]:
    first = matrices["gate"][0]
    pieces = [piece for role in matrices.values() for matrix in role if (piece := matrix.any_of(*INPUT_SCALES))]
    if not pieces:
        asked = _NAMES.get(rounding, "static activations")
        lack = f"the file has no input scales for the {asked} that it asks for, from {first.module} on"
        raise LabkitError(f'{lack}. Calibrate them with with_activations, or run weight-only with activations="none"')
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
    if not 0 < scale.item() < math.inf:
        raise LabkitError(f"{matrix.owner} has no usable input scale: {piece} holds {stored.item()}")
    return scale.item()
