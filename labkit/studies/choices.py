"""Which format should I use? Each one's error beside its latency."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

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

_WEIGHTS_WITHOUT_KERNELS = 8_000_000  # about a second for each format on a CPU


@dataclass(frozen=True)
class Choices:
    errors: dict[str, Comparison]  # for each format, its reference against the stored weights', on the lab's tokens
    basis: str  # of the errors
    sweep: Sweep  # each format at one count of tokens

    @property
    def unbeaten(self) -> list[str]:
        """The formats that no other is both faster and more accurate than, the fastest first."""
        return self.unbeaten_in(self.sweep, self.sweep.tokens[0])

    def unbeaten_in(self, sweep: Sweep, tokens: int) -> list[str]:
        """The same by another sweep's times, such as a GPU's recorded ones."""
        points = [point for point in sweep.points if point.tokens == tokens and point.series in self.errors]
        times = {point.series: point.timing.median_us for point in points if point.timing}
        front: list[str] = []
        for name in sorted(times, key=times.__getitem__):
            if not front or self.errors[name].median_row < self.errors[front[-1]].median_row:
                front.append(name)
        return front


def weigh_formats(lab: Lab, layer: MoELayer, formats: Sequence[str], tokens: int) -> Choices:
    """The layer as stored and in each format that its sizes allow, checked and then timed on that many tokens.

    One count of tokens only, since on a GPU each pair of format and count may need a compilation.
    """
    basis, part = lab.basis, ""
    if lab.backend == "torch":
        basis += " This back end decodes quantized weights at every call, so a GPU ranks them differently."
        affordable = max(1, _WEIGHTS_WITHOUT_KERNELS // (3 * layer.gate.shape[1] * layer.hidden_size))
        if affordable < len(layer.gate):
            part = f" Only the first {affordable} of {len(layer.gate)} experts are used."
            layer = _first_experts(layer, affordable)
    layers = {format_of(layer): layer}
    names = [choose("format", format, FORMATS) for format in formats]
    for name in names:
        with suppress(LabkitError):
            layers[name] = layers.get(name) or layer.replace(activations="auto").quantize(name)
    outputs = {name: each.reference.routed(lab.x, *lab.routing) for name, each in layers.items()}
    # The stored format may round its activations, which is its own error and none of the others'.
    unrounded = layer.replace(activations="none").reference.routed(lab.x, *lab.routing)
    errors = {name: compare(output, unrounded) for name, output in outputs.items()}
    if unfit := [name for name in names if name not in layers]:
        basis += f" These weights cannot be put in {' or '.join(unfit)}."
    cases = [case for name, each in layers.items() for case in layer_cases(lab, name, each, [tokens])]
    sweep = run_sweep("Latency of each format", basis + part, cases, lab.device)
    return Choices(
        errors, f"Against the stored weights, with activations unrounded. {lab.reference_basis}{part}", sweep
    )


def _first_experts(layer: MoELayer, count: int) -> MoELayer:
    """As an expert-parallel shard: the routing is the whole layer's."""
    traits = layer._traits
    held = tuple(traits.held or range(layer.num_experts))[:count]
    biases = {role: bias[:count] for role, bias in traits.biases.items()}
    matrices = {role: getattr(layer, role)[:count] for role in ("gate", "up", "down")}
    return layer.replace(**matrices, _traits=replace(traits, held=held, biases=biases))
