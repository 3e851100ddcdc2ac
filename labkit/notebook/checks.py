"""Checks of a layer as a notebook's metrics. One that cannot run here notes a skip, with the reason."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from ..analysis.comparison import Comparison, Limits, compare
from ..analysis.layers import limits_of
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import free_bytes, locate
from ..diagnosis.checkup import checkup
from ..diagnosis.checkup.findings import Checkup
from ..errors import LabkitError
from ..integrations.transformers_block import transformers_block
from ..kernels import why_not_triton
from ..layer import MoELayer, Routing
from ..records import Sweep
from ..runs.metrics import record, skip
from .examples import fits_the_interpreter, slice_of
from .lab import Lab, introduce

# A right kernel's error is rounding, which another CPU or tile draws anew. One row can set these figures.
_ROUNDING_NOISE = 0.1


def check_files(model: str, layer: int | None = None, original: str = "", *, whole_checkpoint: bool = False) -> Checkup:
    """`labkit.checkup` of one layer, by default the first MoE layer, without loading it.

    If the files are too broken to say which layer that is, all are checked.
    """
    cpu = torch.device("cpu")
    if layer is None:
        with suppress(LabkitError):
            layer = Block(Checkpoint(locate(model, cpu)), None).layer
    found = checkup(model, str(original or "").strip() or None, None if whole_checkpoint else layer)
    introduce(model, layer)
    return found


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
    # With quantized activations, one flipped code multiplies a row's error. Only the median row says anything there.
    return _ROUNDING_NOISE if limits.median_row is None else math.inf


def record_times(name: str, sweep: Sweep) -> None:
    """Record that every output was right, and each series' time at the fewest and the most tokens."""
    worst = max(point.tolerance_used for point in sweep.points)
    record(f"{name}, share of the error limit that the worst timed call used", worst, at_most=1, tolerance=math.inf)
    for point in sweep.points:
        if point.timing and point.tokens in (sweep.tokens[0], sweep.tokens[-1]):
            record(f"{name}, {point.series}, T = {point.tokens}", point.timing)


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
    """What transformers' own float32 block makes of the lab's tokens, with this layer's weights, unrounded."""
    try:
        require_room(layer, torch.float32)
        return transformers_block(layer.replace(activations="none"), "eager", torch.float32)(lab.x)
    except LabkitError as reason:
        skip(f"No comparison with transformers: {reason}")
        return None


def require_room(layer: MoELayer, dtype: torch.dtype) -> None:
    needed = 3 * layer.up.shape.numel() * dtype.itemsize
    free = free_bytes(layer.device)
    if free is not None and needed > free / 2:
        raise LabkitError(f"its block needs {needed / 2**30:.1f} GiB for decoded weights, over half the free memory")
