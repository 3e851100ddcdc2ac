"""A layer's numerics: the limits that it is held to, where its error lies and comes from, and how that grows."""

import math
from collections.abc import Callable, Iterable, Mapping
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
from ..records import DriftStep, Histogram
from ..reference import down_inputs
from .comparison import Limits, compare, limits_for

_LARGEST_CODE = {"nvfp4": nvfp4.LARGEST, "fp8": E4M3_MAX, "int8": INT8_MAX}
_ROUNDING_SLACK = 1 + 1e-6  # amax / 2688 * 2688 may come out just under amax
_DECADES = 7  # below the largest value. What is smaller still lands in the first bin
_LINEAR_BINS = 100

Variants = Callable[[MoELayer, Tensor, Routing], Mapping[str, MoELayer]]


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


# How error is spread over values and experts, and how it grows through a stack of layers.


def histogram(values: Tensor, *, span: float | None = None, per_decade: int = 30) -> Histogram:
    """Of the magnitudes, on a log scale; or, given `span`, of the values from -span to span.

    Equal arguments give bins in the same places, so histograms can be laid over each other.
    NaN and infinity are in no bin, nor is zero on a log scale.
    """
    log = span is None
    kept = values.detach().flatten().float()
    kept = kept[kept.isfinite()]
    if log:
        kept = kept[kept != 0].abs().log10() * per_decade
    if len(kept) == 0 or span == 0:
        return Histogram((), (), log)
    if span is None:
        top = math.floor(kept.max().item()) + 1
        bins = min(top - math.floor(kept.min().item()), _DECADES * per_decade)
        low, high = float(top - bins), float(top)
    else:
        low, high, bins = -float(span), float(span), _LINEAR_BINS
    places = ((kept - low) * (bins / (high - low))).long().clamp(0, bins - 1)
    shares = places.bincount(minlength=bins).cpu().double() / values.numel()
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)
    return Histogram(tuple((10 ** (edges / per_decade) if log else edges).tolist()), tuple(shares.tolist()), log)


def median_by_expert(values: Tensor, ids: Tensor, experts: int) -> Tensor:
    """The median of the values that belong to each expert, [E]. One that no id names has NaN."""
    if values.numel() != ids.numel():
        raise LabkitError(f"there are {values.numel()} values for {ids.numel()} ids: expected one each")
    values, ids = values.flatten().cpu().double(), ids.flatten().cpu()
    groups = (values[ids == expert] for expert in range(experts))
    return torch.tensor([group.quantile(0.5).item() if len(group) else math.nan for group in groups])


def rerouted_share(ids: Tensor, other_ids: Tensor) -> float:
    """The share of tokens whose set of experts differs between two routings."""
    return (ids.sort().values != other_ids.sort().values).any(-1).float().mean().item()


def drift(
    layers: Iterable[MoELayer],
    variants: Variants,
    x: Tensor,
    input_ids: Tensor | None = None,
    routing: Routing | None = None,
) -> dict[str, list[DriftStep]]:
    """Run state += routed experts(norm(state)) through each layer's reference, and through each of its variants.

    `variants(layer, inputs, routing)` names the versions of a layer to try, and sees what the reference feeds it.
    Each has a residual stream of its own, in x's dtype, and stops at its first non-finite value. `routing` stands in
    for every router. Layers are taken one at a time, so with a generator memory does not grow with the depth.
    """
    lengths = x.float().norm(dim=-1, keepdim=True)

    def normalized(state: Tensor) -> Tensor:
        # An RMSNorm that gives each token the size it came in with, so that the first layer sees x itself.
        return (torch.nn.functional.normalize(state.float(), dim=-1) * lengths).to(x.dtype)

    want_state = x.float()
    states: dict[str, Tensor] = {}
    steps: dict[str, list[DriftStep]] = {}
    for layer in layers:
        want_input = normalized(want_state)
        want_routing = routing or layer.reference.route(want_input, input_ids)
        want_output = layer.reference.routed(want_input, *want_routing)
        want_state = want_state + want_output
        for name, variant in variants(layer, want_input, want_routing).items():
            if _has_stopped(steps.setdefault(name, [])):
                continue
            state = states.get(name, x)
            inputs = normalized(state)
            weights, ids = routing or variant.route(inputs, input_ids)
            output = variant.routed(inputs, weights, ids)
            states[name] = state + output
            local = compare(variant.routed(want_input, *want_routing), want_output)
            of_output = compare(output, want_output)
            of_state = compare(states[name], want_state)
            step = DriftStep(
                local_error=local.median_row,
                output_error=of_output.median_row,
                state_error=of_state.median_row,
                state_row_errors=tuple(of_state.row_errors.tolist()),
                output_cosine=of_output.cosine,
                state_cosine=of_state.cosine,
                mean_abs_ratio=of_output.mean_abs_ratio,
                gain=of_output.gain,
                amax=states[name].abs().max().item(),
                rerouted=rerouted_share(ids, want_routing[1]),
                nonfinite=of_state.nonfinite,
            )
            steps[name].append(step)
        if all(map(_has_stopped, steps.values())):
            break
    if not steps:
        raise LabkitError("there is nothing to stack: expected at least one layer, with at least one variant")
    return steps


def _has_stopped(steps: list[DriftStep]) -> bool:
    return bool(steps) and steps[-1].nonfinite > 0
