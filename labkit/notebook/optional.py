"""The parts of a notebook that cannot run everywhere. Each notes a skip, with the reason, where it cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ..analysis.comparison import compare
from ..analysis.layers import limits_of
from ..bench.archive import bundled_recordings
from ..errors import LabkitError
from ..kernels import why_not_triton
from ..layer import MoELayer, Routing
from ..records import Sweep
from ..runs.metrics import skip
from ..studies import peers
from ..studies.lab import Lab
from ..studies.slices import fits_the_interpreter, slice_of
from .verdicts import record_error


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
        return peers.float32_output(lab, layer)
    except LabkitError as reason:
        skip(f"No comparison with transformers: {reason}")
        return None


def time_beside_transformers(lab: Lab, layers: Mapping[str, MoELayer], tokens: Sequence[int]) -> Sweep:
    """Eager calls of each named layer, and of transformers' blocks with the first layer's weights in 16 bits."""
    sweep, obstacles = peers.time_beside_transformers(lab, layers, tokens)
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
