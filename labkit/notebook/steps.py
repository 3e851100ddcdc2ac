"""The parts of a notebook that cannot run everywhere. Each notes a skip, with the reason, where it cannot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from ..analysis.comparison import Comparison, Limits, compare
from ..analysis.layers import limits_of
from ..bench.archive import Recording, bundled_recordings
from ..bench.profiling import Breakdown, Profile, Roofline
from ..checkpoints import load_moe
from ..checkpoints.config import UnusableRounding
from ..checkpoints.loading import Device
from ..errors import LabkitError
from ..kernels import why_not_triton
from ..layer import MoELayer, Routing
from ..records import Sweep
from ..runs.metrics import record, skip
from . import latency
from .examples import fits_the_interpreter, slice_of
from .lab import Lab, pick_device
from .latency import profile_layers
from .whole_model import NoOriginal, Reading, start_reading

# MERGED A checkpoint in a notebook: one layer of it, or the whole model.


def load_layer(
    model: str,
    layer: int | None = None,
    *,
    experts: Iterable[int] | None = None,
    device: Device = None,
    activations: str = "",
) -> MoELayer:
    """As `load_moe`. Where the file's own rounding of activations cannot be used, weight-only and noted as a skip."""
    held = None if experts is None else list(experts)
    named = str(activations or "").strip() or None
    try:
        return load_moe(model, layer, experts=held, device=device, activations=named)
    except UnusableRounding as reason:
        if named:
            raise
        skip(f"The layer runs weight-only, which is not what its checkpoint asks for: {reason.problem}.")
        return load_moe(model, layer, experts=held, device=device, activations="none")


def read_with_model(model: str, device: str, inputs: str, text: str, *, most_tokens: int = 512) -> Reading | None:
    """Load the whole model and have it read the text file `inputs`, or `text` if that is empty.

    A sample or a quantized checkpoint has no original to compare with, which is noted as a skip.
    """
    try:
        return start_reading(model, pick_device(device), str(inputs or ""), text, most_tokens)
    except NoOriginal as reason:
        skip(str(reason))
        return None


# MERGED The breakdowns of a layer's time that need a GPU, or else a recording of one.


Figure = TypeVar("Figure", Profile, Roofline, Sweep)


def time_by_kernel(lab: Lab, layers: Mapping[str, MoELayer], sweep: Sweep) -> list[Profile]:
    """One profile of the calls in a sweep of `time_layers`. Without the Triton kernels on a GPU, none."""
    if lab.backend != "triton":
        return []
    try:
        return [profile_layers(lab, layers, sweep)]
    except LabkitError as reason:
        skip(f"No time by kernel: {reason}")
        return []


def recorded_breakdowns(lab: Lab) -> list[Breakdown]:
    """The `.kernels`, `.roofline` and `.routing` of each GPU recording that has them. With a GPU at hand, none."""
    if lab.backend == "triton":
        return []
    found = [
        Breakdown(_marked(parts.kernels, each), _marked(parts.roofline, each), _marked(parts.routing, each))
        for each in bundled_recordings()
        if (parts := each.breakdown)
    ]
    if not found:
        skip("No GPU figures by kernel, roofline or routing: there is no GPU here, and the recording lacks them.")
    return found


def _marked(figure: Figure, recording: Recording) -> Figure:
    title = f"{figure.title}, recorded on {recording.card}"
    return replace(figure, title=title, basis=f"Not this run: recorded {recording.date}. {figure.basis}")


# MERGED Comparisons and sweeps as a notebook's metrics.


# A right kernel's error is rounding, which another CPU or tile draws anew. One row can set these figures.
_ROUNDING_NOISE = 0.1


def record_error(name: str, comparison: Comparison, limits: Limits) -> None:
    """Record all that `comparison.check` would hold, each with its limit."""
    for criterion in comparison.criteria(limits):
        tolerance = _baseline_tolerance(criterion.name, limits)
        record(
            f"{name}, {criterion.name}", criterion.value, at_most=criterion.limit, better="lower", tolerance=tolerance
        )


def _baseline_tolerance(criterion: str, limits: Limits) -> float | None:
    if criterion == "median row":
        return None
    # With rounded activations, one flipped code multiplies a row's error. Only the median row says anything there.
    return _ROUNDING_NOISE if limits.median_row is None else math.inf


def record_times(name: str, sweep: Sweep) -> None:
    """Record that every output was right, and each series' time at the fewest and the most tokens."""
    worst = max(point.tolerance_used for point in sweep.points)
    record(f"{name}, share of the error limit that the worst timed call used", worst, at_most=1, tolerance=math.inf)
    for point in sweep.points:
        if point.timing and point.tokens in (sweep.tokens[0], sweep.tokens[-1]):
            record(f"{name}, {point.series}, T = {point.tokens}", point.timing)


# MERGED The parts of a notebook that cannot run everywhere. Each notes a skip, with the reason, where it cannot.


def check_in_interpreter(lab: Lab, name: str, layer: MoELayer, routing: Routing | None = None) -> None:
    """On a CPU, run the Triton kernels themselves on a slice of the work, and record their error.

    Where the kernels are the back end already, this does nothing.
    """
    if lab.backend == "triton":
        return
    if obstacle := why_not_triton(lab.device):
        return skip(f"The Triton kernels were not checked: {obstacle}.")
    if not fits_the_interpreter(layer):
        return skip("The Triton kernels were not checked: even one expert is too large for the interpreter.")
    x, weights, ids, description = slice_of(layer, lab.x, routing or lab.routing)
    print(f"{name}: the Triton kernels in the interpreter, on {description}.")
    error = compare(layer.routed(x, weights, ids, backend="triton"), layer.reference.routed(x, weights, ids))
    record_error(f"{name} in the interpreter", error, limits_of(layer, x.dtype, "triton"))


def transformers_output(lab: Lab, layer: MoELayer) -> Tensor | None:
    """What transformers' own float32 block makes of the lab's tokens, with this layer's weights."""
    try:
        return latency.float32_output(lab, layer)
    except LabkitError as reason:
        skip(f"No comparison with transformers: {reason}")
        return None


def time_beside_transformers(lab: Lab, layers: Mapping[str, MoELayer], tokens: Sequence[int]) -> Sweep:
    """Eager calls of each named layer, and of transformers' blocks with the first layer's weights in 16 bits."""
    sweep, obstacles = latency.time_beside_transformers(lab, layers, tokens)
    for obstacle in obstacles:
        skip(f"Not timed beside transformers: {obstacle}")
    return sweep


def recorded(lab: Lab, name: str) -> list[Sweep]:
    """The sweep of that name from each GPU recording that ships with labkit. With a GPU at hand, none."""
    if lab.backend == "triton":
        return []
    sweeps = []
    for recording in bundled_recordings():
        if sweep := recording.sweeps.get(name):
            title = f"{sweep.title}, recorded on {recording.card}"
            sweeps.append(replace(sweep, title=title, basis=f"Not this run: recorded {recording.date}. {sweep.basis}"))
    if not sweeps:
        skip(f"No GPU curves for {name!r}: there is no GPU here, and no recording of one.")
    return sweeps
