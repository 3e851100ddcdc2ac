"""A layer's numerics: its formats, the limits that it is held to, what its scales clip, and its error budget."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..display import Table
from ..errors import LabkitError
from ..formats import nvfp4
from ..formats.act_quant import INT8_MAX
from ..formats.elements import E4M3_MAX
from ..formats.integer import Integer, PackedIntegerCodes
from ..kernels import backend_name
from ..layer import MoELayer, Routing
from ..reference import down_inputs
from .comparison import Limits, compare, limits_for

_LARGEST_CODE = {"nvfp4": nvfp4.LARGEST, "fp8": E4M3_MAX, "int8": INT8_MAX}
_ROUNDING_SLACK = 1 + 1e-6  # amax / 2688 * 2688 may come out just under amax


class Clipped(NamedTuple):
    gate_and_up: float
    down: float


def format_of(layer: MoELayer) -> str:
    """The routed experts' format, such as "nvfp4"; "int4/bf16" if the three matrices differ."""
    return "/".join(layer._formats)


def expert_size(layer: MoELayer) -> int:
    """The weights of one routed expert."""
    return len(layer.spec.roles) * layer.up.shape[1:].numel()


def limits_of(layer: MoELayer, dtype: torch.dtype, backend: str = "auto") -> Limits:
    """The limits for the routed experts' kernel error on inputs of this dtype."""
    projections = layer._experts().projections
    quantized = [each.act_quant.format for each in projections if each.act_quant.format != "none"]
    return limits_for(
        dtype,
        activations=quantized[0] if quantized else "none",
        integer_weights=any(isinstance(projection.stack, Integer | PackedIntegerCodes) for projection in projections),
        backend=backend_name(backend, layer.device),
    )


def whole_layer_limits(layer: MoELayer, dtype: torch.dtype) -> Limits:
    """The shared expert may be in a coarser format than the routed ones."""
    parts = [part for part in (layer, layer.shared_expert) if part is not None]
    return max((limits_of(part, dtype) for part in parts), key=lambda limits: limits.whole)


def whole_layer_reference(layer: MoELayer, x: Tensor, routing: Routing) -> Tensor:
    """`layer.reference(x)` on a given routing."""
    routed = layer.reference.routed(x, *routing)
    summed = routed if layer.shared_expert is None else routed + layer.shared_expert.reference(x)
    gain = layer.extras.get("final_norm")
    return summed if gain is None else torch.rms_norm(summed, gain.shape, gain.float(), layer.spec.norm_eps)


def clipped_shares(layer: MoELayer, x: Tensor, input_ids: Tensor | None = None) -> Clipped:
    """The share of each GEMM's input that lies beyond its static scale. A scale per token clips nothing."""
    experts = layer._experts()
    if layer.input_scales is None:
        return Clipped(0.0, 0.0)
    weights, ids = layer.reference.route(x, input_ids)
    x = layer._expert_inputs(x)
    pieces = down_inputs(x, experts, layer._held_ids(ids), weights if layer.spec.weight_on_input else None)
    first, second = (scale * _LARGEST_CODE[experts.up.act_quant.format] for scale in layer.input_scales)
    return Clipped(_share_above([x], first), _share_above(pieces, second))


def _share_above(pieces: Iterable[Tensor], largest: float) -> float:
    above = total = 0
    for piece in pieces:
        above += int((piece.float().abs() > largest * _ROUNDING_SLACK).sum())
        total += piece.numel()
    return above / total if total else 0.0


# The error budget: from the original weights to the kernel's output, one cause at a time.


_HEADER = ("step", "median row", "dB", "whole output", "dB", "median row, all steps so far")
_LINE = "{}: median row {} ({} dB), whole output {} ({} dB); so far {}"


@dataclass(frozen=True)
class Step:
    """Relative L2 against the step before. A step that did not happen, or cannot be seen, has NaN and a note."""

    name: str
    median_row: float = math.nan
    rel_l2: float = math.nan
    so_far: float = math.nan  # the median row against the first output that is known
    note: str = ""

    @property
    def median_row_db(self) -> float:
        """Signal over error, as is `db`."""
        return _decibels(self.median_row)

    @property
    def db(self) -> float:
        return _decibels(self.rel_l2)


@dataclass(frozen=True, repr=False)
class ErrorBudget:
    weights: Step
    activations: Step
    kernel: Step
    tolerance_used: float  # by the kernel's step, the only one that is held to a limit: above 1 it is wrong

    @property
    def steps(self) -> tuple[Step, Step, Step]:
        return self.weights, self.activations, self.kernel

    def __bool__(self) -> bool:
        """Whether the kernel is right."""
        return self.tolerance_used <= 1

    @property
    def verdict(self) -> str:
        state = "right" if self else "WRONG"
        return (
            f"Only the last step judges the kernel, which is {state}: it uses {self.tolerance_used:.0%} of its limit."
        )

    def __repr__(self) -> str:
        lines = [f"{step.name}: {step.note}" if step.note else _LINE.format(*_cells(step)) for step in self.steps]
        return "\n".join([*lines, self.verdict])

    def _repr_html_(self) -> str:
        rows = [(step.name, step.note, *[""] * 4) if step.note else _cells(step) for step in self.steps]
        return Table(_HEADER, rows, self.verdict)._repr_html_()


def error_budget(layer: MoELayer, x: Tensor, routing: Routing, *, original: MoELayer | None = None) -> ErrorBudget:
    """What weight quantization, activation quantization and the kernel each add to the routed experts' output.

    The first two compare references. `original` is the layer before it was quantized.
    """
    experts = layer._experts()
    roundings = dict.fromkeys(each.act_quant.format for each in experts.projections)
    rounding = "/".join(name for name in roundings if name != "none")
    exact = layer.reference.routed(x, *routing)
    if exact.numel() == 0:
        raise LabkitError(f"no data: x has shape {list(x.shape)}, so there is nothing to judge")
    if not exact.isfinite().all():
        raise LabkitError("the reference is not finite, so the kernel cannot be judged: check x and the weights")
    unrounded = layer.replace(activations="none").reference.routed(x, *routing) if rounding else exact
    first = unrounded if original is None else original.replace(activations="none").reference.routed(x, *routing)
    output = layer.routed(x, *routing)

    def step(name: str, got: Tensor, before: Tensor) -> Step:
        error = compare(got, before)
        return Step(name, error.median_row, error.rel_l2, compare(got, first).median_row)

    weights = f"weights to {format_of(layer)}"
    unseen = Step(weights, note="unknown without the original weights")
    idle = Step("activations", note="not rounded")
    return ErrorBudget(
        unseen if original is None else step(weights, unrounded, first),
        step(f"activations to {rounding}", exact, unrounded) if rounding else idle,
        step("kernel", output, exact),
        max(criterion.used for criterion in compare(output, exact).criteria(limits_of(layer, x.dtype))),
    )


def _decibels(error: float) -> float:
    return -20 * math.log10(error) if error else math.inf


def _cells(step: Step) -> tuple[str, ...]:
    median_row, whole, so_far = (f"{100 * value:.3g}%" for value in (step.median_row, step.rel_l2, step.so_far))
    return step.name, median_row, f"{step.median_row_db:.1f}", whole, f"{step.db:.1f}", so_far
