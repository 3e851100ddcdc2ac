"""`compare`: how far one tensor is from another, and the limits that a right kernel keeps to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..display import Table
from ..errors import LabkitError
from ..formats.checks import choose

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
