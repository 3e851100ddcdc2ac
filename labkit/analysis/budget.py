"""The error budget: from the original weights to the kernel's output, one cause at a time."""

import math
from dataclasses import dataclass
from html import escape

from torch import Tensor

from ..errors import LabkitError
from ..layer import MoELayer, Routing
from .comparison import compare
from .layers import format_of, limits_of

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
        def row(step: Step) -> str:
            name, *figures = map(escape, _cells(step))
            note = f'<td colspan="{len(figures)}" style="text-align: left">{escape(step.note)}</td>'
            rest = note if step.note else "".join(f"<td>{figure}</td>" for figure in figures)
            return f"<tr><td>{name}</td>{rest}</tr>"

        head = "".join(f"<th>{name}</th>" for name in _HEADER)
        body = "".join(map(row, self.steps))
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>{self.verdict}</p>"


def error_budget(layer: MoELayer, x: Tensor, routing: Routing, *, original: MoELayer | None = None) -> ErrorBudget:
    """What weight quantization, activation rounding and the kernel each add to the routed experts' output.

    The first two compare references. `original` is the layer before it was quantized.
    """
    experts = layer._experts()
    roundings = dict.fromkeys(each.rounding.format for each in (experts.gate, experts.up, experts.down))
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
