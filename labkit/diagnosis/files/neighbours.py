"""Checks of each expert against the rest of its layer."""

import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple

from ...checkpoints.blocks import ROLES
from ...checkpoints.matrices import Piece
from ...checkpoints.schemes import INPUT_SCALES, Detected
from .findings import Findings, codes_of
from .inventory import Slot
from .results import Severity
from .values import BLOCK_SCALES, GLOBAL_SCALES, Figures

# Factors from the layer's median. Trained experts differ from each other by a few times.
_OUTLYING_INPUT_SCALE = 8
_OUTLYING_WEIGHTS = 50
_OUTLYING_RATIO = 3
_LARGE_RATIO = 5  # between gate and up, or between either and its like in the other experts
_SAME = 1.001


class _Pair(NamedTuple):
    gate: Slot
    up: Slot
    ratio: float


def check_neighbours(matrices: Mapping[Slot, Detected], figures: Mapping[Slot, Figures], findings: Findings) -> None:
    for role in ROLES:
        slots = [slot for slot in figures if slot.expert is not None and slot.role == role]
        shared = Slot("shared expert", None, role)
        if shared in figures and slots and matrices[shared].form == matrices[slots[0]].form:
            slots.append(shared)  # in another format its scales mean something else
        for slot, factor in _outliers({slot: figures[slot].input_scale for slot in slots}, _OUTLYING_INPUT_SCALE):
            matrix = matrices[slot].matrix
            effect = "It coarsens every input that is rounded with it" if factor > 1 else "It may clip"
            message = f"This input scale is {factor:.3g} times the median of the layer's {role} matrices. {effect}."
            piece = matrix.any_of(*INPUT_SCALES) or codes_of(matrix)
            findings.about(matrix, piece, "outlying-input-scale", message, "warning")
        for slot, factor in _outliers({slot: figures[slot].largest_weight for slot in slots}, _OUTLYING_WEIGHTS):
            message = f"The largest weight is {factor:.3g} times the median of the layer's {role} matrices."
            findings.about(matrices[slot].matrix, scale_of(matrices[slot]), "outlying-weights", message, "warning")
    _check_pairs(matrices, figures, findings)


def scale_of(detected: Detected) -> Piece:
    """The tensor that sets the size of the whole matrix."""
    return detected.matrix.any_of(*GLOBAL_SCALES, *BLOCK_SCALES) or codes_of(detected.matrix)


def _outliers(values: Mapping[Slot, float], limit: float) -> list[tuple[Slot, float]]:
    middle = _median(values.values())
    return [(slot, value / middle) for slot, value in values.items() if value > 0 and _apart(value, middle) > limit]


def _check_pairs(matrices: Mapping[Slot, Detected], figures: Mapping[Slot, Figures], findings: Findings) -> None:
    """Gate and up may each have a scale of their own, but engines that fuse them keep only one."""
    scales = {slot: each.matrix_scale for slot, each in figures.items() if each.matrix_scale > 0}
    ups = {gate: Slot(gate.part, gate.expert, "up") for gate in scales if gate.role == "gate"}
    pairs = [_Pair(gate, up, scales[up] / scales[gate]) for gate, up in ups.items() if up in scales]
    differing = [pair for pair in pairs if _apart(pair.ratio, 1) > _SAME]
    if not differing:
        return
    usual_ratio = _median(pair.ratio for pair in pairs)
    usual = {role: _median(scale for slot, scale in scales.items() if slot.role == role) for role in ("gate", "up")}
    rare = 2 * len(differing) < len(pairs)  # then the writer meant them to be equal

    def oddness(slot: Slot) -> float:
        return _apart(scales[slot], usual[slot.role])

    def stands_out(pair: _Pair) -> bool:
        large = max(_apart(pair.ratio, 1), oddness(pair.gate), oddness(pair.up)) > _LARGE_RATIO
        return rare or large or _apart(pair.ratio, usual_ratio) > _OUTLYING_RATIO

    def report(pair: _Pair, kind: str, rest: str) -> None:
        odd, other = sorted((pair.up, pair.gate), key=oddness, reverse=True)
        factor = scales[odd] / scales[other]
        message = f"As a multiplier it is {factor:.3g} times {scale_of(matrices[other]).entry.key}. {rest}"
        severity: Severity = "warning" if stands_out(pair) else "note"
        findings.about(matrices[odd].matrix, scale_of(matrices[odd]), kind, message, severity)

    effect = "labkit keeps both; an engine with one scale for gate and up mis-scales one, or rounds it again."
    for pair in filter(stands_out, differing):
        report(pair, "gate-up-scale-ratio", f"The layer's usual up/gate is {usual_ratio:.3g}. {effect}")
    if mild := [pair for pair in differing if not stands_out(pair)]:
        widest = max(mild, key=lambda pair: _apart(pair.ratio, 1))
        report(widest, "gate-up-scales-differ", f"They differ in {len(differing)} of {len(pairs)} experts. {effect}")


def _median(values: Iterable[float]) -> float:
    return median([value for value in values if value > 0] or [math.nan])


def _apart(first: float, second: float) -> float:
    return max(first / second, second / first)
