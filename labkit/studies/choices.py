"""Which format should I use? Each one's error beside its latency."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..analysis.comparison import Comparison, compare
from ..analysis.layers import format_of
from ..bench.sweeps import run_sweep
from ..errors import LabkitError
from ..formats import FORMATS
from ..formats.checks import choose
from ..layer import MoELayer
from ..records import Sweep
from .lab import Lab
from .latency import layer_cases


@dataclass(frozen=True)
class Choices:
    errors: dict[str, Comparison]  # for each format, its reference against the stored weights', on the lab's tokens
    sweep: Sweep  # each format at one count of tokens

    @property
    def unbeaten(self) -> list[str]:
        """The formats that no other is both faster and more accurate than, the fastest first."""
        times = {point.series: point.timing.median_us for point in self.sweep.points if point.timing}
        front: list[str] = []
        for name in sorted(times, key=times.__getitem__):
            if not front or self.errors[name].median_row < self.errors[front[-1]].median_row:
                front.append(name)
        return front


def weigh_formats(lab: Lab, layer: MoELayer, formats: Sequence[str], tokens: int) -> Choices:
    """The layer as stored and in each format that its sizes allow, checked and then timed on that many tokens.

    One count of tokens only, since on a GPU each pair of format and count may need a compilation.
    """
    layers = {format_of(layer): layer}
    names = [choose("format", format, FORMATS) for format in formats]
    for name in names:
        with suppress(LabkitError):
            layers[name] = layers.get(name) or layer.quantize(name)
    outputs = {name: each.reference.routed(lab.x, *lab.routing) for name, each in layers.items()}
    errors = {name: compare(output, outputs[format_of(layer)]) for name, output in outputs.items()}
    basis = lab.basis
    if lab.backend == "torch":
        basis += " This back end decodes quantized weights at every call, so a GPU ranks them differently."
    if unfit := [name for name in names if name not in layers]:
        basis += f" These weights cannot be put in {' or '.join(unfit)}."
    cases = [case for name, each in layers.items() for case in layer_cases(lab, name, each, [tokens])]
    return Choices(errors, run_sweep("Error against latency", basis, cases, lab.device))
