"""Measuring error: `compare`, the limits that a right kernel keeps to, and where a layer's error comes from."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import Projection
from .display import Table
from .errors import LabkitError
from .formats import nvfp4
from .formats.act_quant import INT8_MAX
from .formats.checks import choose
from .formats.elements import E4M3_MAX
from .formats.integer import Integer, PackedIntegerCodes
from .formats.tensor import QuantizedTensor
from .kernels import backend_name
from .layer import MoELayer, Routing
from .records import DriftStep, Histogram
from .reference import down_inputs

FEWEST_ROWS_FOR_A_MEDIAN = 16

# Relative L2 of the whole output, and of the worst row.
_BY_DTYPE = {torch.float32: (1e-5, 1e-4), torch.float16: (1e-3, 3e-3), torch.bfloat16: (6e-3, 2e-2)}
_BY_ROUNDING = {"fp8": (2e-2, 0.15), "fp8-ue8m0": (2e-2, 0.15), "nvfp4": (4e-2, 0.3)}
_BY_ROUNDING |= {"mxfp8": _BY_ROUNDING["fp8"], "int8": _BY_ROUNDING["fp8"], "mxfp4": _BY_ROUNDING["nvfp4"]}
_WHOLE_FOR_INTEGERS_IN_BFLOAT16 = 8e-3  # code times scale does not fit bfloat16's 8 bits
_MEDIAN_WHEN_ROUNDED = 6e-3  # a rounding that flips one code moves one row a lot, and leaves the median alone
_TORCH_ALLOWANCE = 2.5  # that back end may round to 16 bits between steps


_VALUES_AT_ONCE = {"cuda": 2**24}  # bounds the float64 temporaries
_VALUES_AT_ONCE_ELSEWHERE = 2**19

# Rows dominate when at most one in 16, and at most 8, hold this share of the energy.
_DOMINANT_SHARE = 0.9
_DOMINANT_ONE_IN = 16
_MOST_DOMINANT_ROWS = 8


def compare(got: Tensor, want: Tensor) -> "Comparison":
    """Measure `got` against `want`: two tensors of one shape, in any dtypes and on any devices. Sums are float64."""
    for name, tensor in (("got", got), ("want", want)):
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise LabkitError(f"{name} is a {getattr(tensor, 'dtype', type(tensor).__name__)}: expected a real tensor")
    if got.shape != want.shape:
        raise LabkitError(f"got has shape {list(got.shape)} and want {list(want.shape)}: expected one shape")
    if got.numel() == 0:
        return Comparison(got.shape, got.dtype, _Rows(*torch.zeros(len(_Rows._fields), 0, dtype=torch.float64)))
    width = got.shape[-1] if got.ndim else 1
    device = got.device if got.is_cuda else torch.device("cpu")  # not every accelerator has float64
    step = max(1, _VALUES_AT_ONCE.get(device.type, _VALUES_AT_ONCE_ELSEWHERE) // width)
    chunks = [tensor.detach().reshape(-1, width).split(step) for tensor in (got, want)]
    sums = [
        _sum_rows(ours.to(device).double(), theirs.to(device).double()) for ours, theirs in zip(*chunks, strict=True)
    ]
    return Comparison(got.shape, got.dtype, _Rows(*torch.cat(sums, 1).cpu()))


@dataclass(frozen=True)
class Limits:
    """How far a right kernel may be from the reference, on the same weights, routing and activation quantization."""

    whole: float
    median_row: float | None
    worst_row: float
    step: float  # the dtype's smallest, which is allowed in every value on top of the relative limits


def limits_for(
    dtype: torch.dtype, *, activations: str = "none", integer_weights: bool = False, backend: str = "triton"
) -> Limits:
    if dtype not in _BY_DTYPE:
        raise LabkitError(f"there are no limits for {dtype}: give dtype=torch.bfloat16, torch.float16 or torch.float32")
    activations = choose("activations", activations, ("none", *_BY_ROUNDING))
    backend = choose("backend", backend, ("triton", "torch"))
    step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    if activations != "none":
        whole, worst_row = _BY_ROUNDING[activations]
        return Limits(whole, _MEDIAN_WHEN_ROUNDED, worst_row, step)
    whole, worst_row = _BY_DTYPE[dtype]
    if integer_weights and dtype == torch.bfloat16:
        whole = _WHOLE_FOR_INTEGERS_IN_BFLOAT16
    allowance = _TORCH_ALLOWANCE if backend == "torch" and dtype != torch.float32 else 1.0
    return Limits(whole * allowance, None, worst_row * allowance, step)


def share_used(comparison: "Comparison", limits: Limits) -> float:
    """Of the limit that it comes nearest to: above 1 it is wrong."""
    return max(criterion.used for criterion in comparison.criteria(limits))


def limits_of_gemm(projection: Projection, dtype: torch.dtype, backend: str) -> Limits:
    integers = isinstance(projection.stack, Integer | PackedIntegerCodes)
    return limits_for(dtype, activations=projection.act_quant.format, integer_weights=integers, backend=backend)


class _Rows(NamedTuple):
    """Sums over each row, as float64 [rows] on the CPU."""

    miss_squared: Tensor
    got_squared: Tensor
    want_squared: Tensor
    got_times_want: Tensor
    miss_abs: Tensor
    want_abs: Tensor
    largest_miss: Tensor
    its_column: Tensor
    nonfinite: Tensor
    nonfinite_in_want: Tensor


class Criterion(NamedTuple):
    """One thing that `check` holds. The value is what is left once the dtype's smallest step has been allowed."""

    name: str
    value: float
    limit: float
    row: int  # where to look first

    @property
    def used(self) -> float:
        """The share of the limit that is taken up: above 1 fails."""
        return self.value / self.limit


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` found. A row is the last axis. With no data, or a non-finite value, the figures are not finite."""

    shape: torch.Size
    dtype: torch.dtype  # got's
    _rows: _Rows

    @property
    def rel_l2(self) -> float:
        """‖got - want‖ / ‖want‖"""
        if self._is_empty:
            return math.nan
        return _relative(self._rows.miss_squared.sum().sqrt(), self._rows.want_squared.sum().sqrt()).item()

    @property
    def gain(self) -> float:
        """The g that brings g * want closest to got."""
        return (self._rows.got_times_want.sum() / self._rows.want_squared.sum()).item()

    @property
    def cosine(self) -> float:
        lengths = self._rows.got_squared.sum().sqrt() * self._rows.want_squared.sum().sqrt()
        return (self._rows.got_times_want.sum() / lengths).clamp(-1, 1).item()

    @property
    def mse(self) -> float:
        return (self._rows.miss_squared.sum() / self.shape.numel()).item()

    @property
    def mean_abs_ratio(self) -> float:
        """mean |got - want| / mean |want|"""
        return math.nan if self._is_empty else _relative(self._rows.miss_abs.sum(), self._rows.want_abs.sum()).item()

    @property
    def max_abs(self) -> float:
        return math.nan if self._is_empty else self._rows.largest_miss.max().item()

    @property
    def nonfinite(self) -> int:
        """In how many places either tensor has a NaN or an infinity."""
        return int(self._rows.nonfinite.sum())

    @property
    def row_errors(self) -> Tensor:
        """Each row's relative L2, as float64 [rows] on the CPU. A row that should be zero has 0 or infinity."""
        return _relative(self._rows.miss_squared.sqrt(), self._rows.want_squared.sqrt())

    @property
    def median_row(self) -> float:
        """Rows that are rightly zero are left out, since they would flatter it."""
        counted = (self._rows.want_squared != 0) | (self._rows.miss_squared != 0)
        return _median(self.row_errors[counted] if counted.any() else self.row_errors)

    @property
    def dominance(self) -> str:
        """A sentence if a few rows hold nearly all of want's energy, so that `rel_l2` describes them alone."""
        energy, order = self._rows.want_squared.sort(descending=True)
        shares = energy.cumsum(0) / energy.sum()
        few = min(_MOST_DOMINANT_ROWS, int((energy > 0).sum()) // _DOMINANT_ONE_IN)
        for count, share in enumerate(shares[:few].tolist(), start=1):
            if share >= _DOMINANT_SHARE:
                names = ", ".join(self._row_name(row) for row in sorted(order[:count].tolist()))
                subject = f"Row {names} holds" if count == 1 else f"Rows {names} hold"
                return f"{subject} {100 * share:.5g}% of the energy, so go by the median row."
        return ""

    def check(
        self,
        *,
        dtype: torch.dtype | None = None,
        activations: str = "none",
        integer_weights: bool = False,
        backend: str = "triton",
    ) -> None:
        """Raise LabkitError, saying where, unless this is within a right kernel's distance of the reference.

        `dtype` is the one that the kernel ran in (by default got's), and `activations` says how the inputs of its
        GEMMs were rounded: "none", "fp8" or "nvfp4". `backend="torch"` allows for rounding between steps.
        """
        limits = limits_for(
            dtype or self.dtype, activations=activations, integer_weights=integer_weights, backend=backend
        )
        if self._is_empty:
            raise LabkitError(f"no data: the tensors have shape {list(self.shape)}, so nothing was checked")
        if self.nonfinite:
            raise LabkitError(self._describe_nonfinite())
        failures = [self._describe(criterion) for criterion in self.criteria(limits) if not criterion.used <= 1]
        if failures:
            raise LabkitError(f"{'; '.join(failures)}. The gain is {self.gain:.4g}. {self.dominance}".strip())

    def criteria(self, limits: Limits) -> list[Criterion]:
        """All that `check` holds this to. Without finite data there is one criterion, which fails."""
        if self._is_empty or self.nonfinite:
            return [Criterion("whole output", math.inf, limits.whole, 0)]
        rows = self._rows
        slack = limits.step * math.sqrt(self.shape.numel() / len(rows.miss_squared))
        live = rows.want_squared > 0
        errors = ((rows.miss_squared.sqrt() - slack).clamp(min=0) / rows.want_squared.sqrt()).where(live, 0.0)
        worst = int(errors.argmax())
        found = []
        if live.any():
            miss = (rows.miss_squared[live].sum().sqrt() - slack * math.sqrt(int(live.sum()))).clamp(min=0)
            whole = (miss / rows.want_squared.sum().sqrt()).item()
            found.append(Criterion("whole output", whole, limits.whole, int(rows.miss_squared.argmax())))
            found.append(Criterion("worst row", errors[worst].item(), limits.worst_row, worst))
        if limits.median_row is not None and live.sum() >= FEWEST_ROWS_FOR_A_MEDIAN:
            found.append(Criterion("median row", _median(errors[live]), limits.median_row, worst))
        if not live.all():
            stray = rows.largest_miss.where(~live, 0.0)
            found.append(Criterion("rows that should be zero", stray.max().item(), limits.step, int(stray.argmax())))
        return found

    def __repr__(self) -> str:
        if self._is_empty:
            return "Comparison(no data)"
        figures = ", ".join(f"{name} {value}" for name, value in self._figures().items())
        return f"Comparison({figures}) {self.dominance}".strip()

    def _repr_html_(self) -> str:
        if self._is_empty:
            return "<p>No data.</p>"
        figures = self._figures()
        return Table(list(figures), [list(figures.values())], self.dominance)._repr_html_()

    def _figures(self) -> dict[str, str]:
        return {
            "median row": f"{self.median_row:.3g}",
            "worst row": f"{self.row_errors.max().item():.3g}",
            "relative L2": f"{self.rel_l2:.3g}",
            "gain": f"{self.gain:.5f}",
            "cosine": f"{self.cosine:.6f}",
            "max abs": f"{self.max_abs:.3g}",
            "non-finite": f"{self.nonfinite:,}",
        }

    @property
    def _is_empty(self) -> bool:
        return self.shape.numel() == 0

    def _row_name(self, row: int) -> str:
        if len(self.shape) <= 2:
            return str(row)
        return str([int(index) for index in torch.unravel_index(torch.tensor(row), self.shape[:-1])])

    def _describe(self, criterion: Criterion) -> str:
        row = criterion.row
        place = f"row {self._row_name(row)}, column {int(self._rows.its_column[row])}"
        miss = self._rows.largest_miss[row].item()
        return f"{criterion.name}: error {criterion.value:.3g}, limit {criterion.limit:.3g} ({place} is {miss:.3g} off)"

    def _describe_nonfinite(self) -> str:
        rows = self._rows.nonfinite.nonzero().flatten()
        in_want = int(self._rows.nonfinite_in_want.sum())
        whose = f"{in_want:,} of them in want" if in_want else "want has none"
        first = self._row_name(int(rows[0]))
        return f"{self.nonfinite:,} non-finite value(s) in {len(rows):,} row(s), first in row {first}; {whose}"


def _sum_rows(got: Tensor, want: Tensor) -> Tensor:
    miss = (got - want).abs()
    largest_miss, its_column = miss.max(1)
    rows = _Rows(
        miss_squared=miss.square().sum(1),
        got_squared=got.square().sum(1),
        want_squared=want.square().sum(1),
        got_times_want=(got * want).sum(1),
        miss_abs=miss.sum(1),
        want_abs=want.abs().sum(1),
        largest_miss=largest_miss,
        its_column=its_column.double(),
        nonfinite=(~miss.isfinite()).sum(1).double(),
        nonfinite_in_want=(~want.isfinite()).sum(1).double(),
    )
    return torch.stack(rows)


def _relative(miss: Tensor, size: Tensor) -> Tensor:
    return (miss / size).where(miss != 0, 0.0)


def _median(errors: Tensor) -> float:
    """NaN sorts last, so a broken row counts as the worst and no more."""
    if len(errors) == 0:
        return math.nan
    ordered = errors.sort().values
    return ((ordered[(len(errors) - 1) // 2] + ordered[len(errors) // 2]) / 2).item()


# A layer's numerics: the limits that it is held to, and what its static scales clip.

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


def bits_per_weight(stacks: Sequence[QuantizedTensor | Tensor]) -> float:
    """With their scales, as a checkpoint stores them. Packed for a GPU, some formats take more."""
    weights = sum(stack.shape.numel() for stack in stacks)
    return 8 * sum(map(_stored_bytes, stacks)) / weights


def stored_bytes(layer: MoELayer) -> int:
    """The layer's size with its weights as a checkpoint stores them. On a GPU, `layer.nbytes` can be more."""
    stacks = [stack for stack in (layer.gate, layer.up, layer.down) if stack is not None]
    shared = 0 if layer.shared_expert is None else stored_bytes(layer.shared_expert)
    return shared + sum(map(_stored_bytes, [*stacks, layer.router, *layer.extras.values()]))


def _stored_bytes(stack: QuantizedTensor | Tensor) -> int:
    if isinstance(stack, Tensor):
        return stack.nbytes
    first = stack[:1].parts().values()  # unpacking one expert is enough
    return len(stack) * sum(part.nbytes for part in first if isinstance(part, Tensor))


def limits_of(layer: MoELayer, dtype: torch.dtype, backend: str = "auto") -> Limits:
    """The limits for the routed experts' kernel error on inputs of this dtype: those of their coarsest GEMM."""
    each = (limits_of_gemm(gemm, dtype, backend_name(backend, layer.device)) for gemm in layer._experts().projections)
    return max(each, key=lambda limits: (limits.worst_row, limits.whole))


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
        share_used(compare(output, exact), limits_of(layer, x.dtype)),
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
