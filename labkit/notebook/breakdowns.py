"""The breakdowns of a layer's time that need a GPU, or else a recording of one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from ..bench.archive import Recording, bundled_recordings
from ..bench.breakdown import Breakdown, Profile, Roofline
from ..errors import LabkitError
from ..layer import MoELayer
from ..records import Sweep
from ..runs.metrics import skip
from ..studies.breakdowns import profile_layers
from ..studies.lab import Lab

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
