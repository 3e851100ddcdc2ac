"""Which layers the user asked for."""

import operator
import re
from collections.abc import Collection, Iterable
from typing import Any

from ...checkpoints.blocks import spans
from ...errors import LabkitError

_SPAN = re.compile(r"([0-9]{1,6})(?:\s*(?:\.\.|-)\s*([0-9]{1,6}))?")


def read_layers(layers: Any) -> set[int] | None:
    """From a number, several, or text such as "0..3, 7", where a range includes both ends."""
    if layers is None:
        return None
    try:
        if isinstance(layers, str):
            asked = {layer for part in layers.split(",") for layer in _span(part)}
        else:
            asked = set(map(operator.index, layers if isinstance(layers, Iterable) else [layers]))
    except (TypeError, ValueError):
        asked = set()
    if not asked:
        raise LabkitError(f"layers is {layers!r}: expected layer numbers, such as 5 or 0..3 or 0,7")
    return asked


def choose_layers(asked: set[int] | None, moe_layers: Collection[int], location: str) -> list[int]:
    """Dense layers may lie inside a range, but no layer past the end may."""
    if asked is None:
        return sorted(moe_layers)
    chosen = sorted(asked.intersection(moe_layers))
    absent = [layer for layer in asked if not 0 <= layer <= max(moe_layers)] if chosen else asked
    if absent:
        raise LabkitError(f"{location} has no MoE layer {spans(absent)}. Its MoE layers are {spans(moe_layers)}")
    return chosen


def _span(text: str) -> range:
    match = _SPAN.fullmatch(text.strip())
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(text)
    return range(int(match[1]), int(match[2] or match[1]) + 1)
