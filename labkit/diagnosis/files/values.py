"""Checks of the numbers in one matrix's tensors. One quick pass clears a healthy tensor; a second locates a fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...checkpoints.headers import Entry
from ...checkpoints.matrices import Matrix, Piece
from ...checkpoints.quantization import kind_of
from ...checkpoints.schemes import INPUT_SCALES, Detected
from ...checkpoints.stacks import read_values
from ...errors import LabkitError
from ...formats.elements import E2M1_MAX, E4M3_MAX
from .altering import values_with
from .bits import ELEMENTS, Element, Reader, largest_magnitude, position_of
from .findings import Findings
from .results import Severity

BLOCK_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")
GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_DIVISORS = ("weight_global_scale", "input_global_scale")  # compressed-tensors stores these as reciprocals

_LARGEST_CODE = {"nvfp4": E2M1_MAX, "mxfp4": E2M1_MAX, "int4": 8.0, "int8": 128.0}
_E4M3_SATURATED = 0x7E
# A quantizer puts a matrix's largest block at 448, and by chance a few others round to it.
_SATURATED_RUN = 4
_SATURATED_SHARE = 0.05
_FEWEST_FOR_A_SHARE = 16


@dataclass(slots=True)
class Figures:
    """What the neighbours are compared by. NaN where there is no such number, or it is broken."""

    largest_weight: float = math.nan
    matrix_scale: float = math.nan  # NVFP4's global one or FP8's per-tensor one, as a multiplier
    input_scale: float = math.nan
    distance: float = math.nan


class _Run(NamedTuple):
    start: int
    length: int


class ValueChecks:
    def __init__(self, reader: Reader, findings: Findings) -> None:
        self._reader = reader
        self._findings = findings

    def of_matrix(self, detected: Detected) -> Figures:
        matrix, format = detected.matrix, detected.form.format
        figures = Figures()
        largest = _LARGEST_CODE.get(format, 1.0)
        for suffix, piece in matrix.pieces.items():
            if suffix == detected.scheme.codes:
                largest *= self._codes(matrix, piece, format)
            elif suffix in INPUT_SCALES:
                figures.input_scale = self._scales(detected, suffix)
            elif suffix in BLOCK_SCALES or suffix in GLOBAL_SCALES:
                largest *= (scale := self._scales(detected, suffix))
                if format == "fp8-tensor" or (suffix in GLOBAL_SCALES and not detected.form.block):
                    figures.matrix_scale = scale
            elif suffix == "bias":
                self.largest(piece.entry, piece.extent, matrix.expert)
        figures.largest_weight = largest
        return figures

    def largest(self, entry: Entry, extent: range, expert: int | None = None) -> float:
        """The largest magnitude among some floats; NaN, with a finding, if one is not finite."""
        element = ELEMENTS[entry.dtype]
        top = max((largest_magnitude(chunk, element) for chunk in self._reader.chunks(entry, extent)), default=0)
        if top < element.nonfinite:
            return element.value(top)
        self._locate(entry, extent, expert, element, "nan-weight", "NaN or infinite", _is_nonfinite(element))
        return math.nan

    def _codes(self, matrix: Matrix, piece: Piece, format: str) -> float:
        """The largest magnitude of float codes. Any bits are valid as packed ones, so a glance at those will do."""
        entry, extent = piece.entry, piece.extent
        if format in _LARGEST_CODE:
            largest = 1.0
            empty = not self._reader.pattern(entry, extent.start) and not any(
                map(np.any, self._reader.chunks(entry, extent))
            )
        else:
            largest = self.largest(entry, extent, matrix.expert)
            empty = largest == 0
        if empty:
            message = "The whole matrix is zeros: it was pruned, or never written."
            self._findings.about(matrix, piece, "all-zero", message, "warning")
        return largest

    def _scales(self, detected: Detected, suffix: str) -> float:
        """The largest, as a multiplier; NaN if the matrix cannot be used with them."""
        piece = detected.matrix.pieces[suffix]
        entry, extent = piece.entry, piece.extent
        element = ELEMENTS.get(entry.dtype) or ELEMENTS["F8_E8M0"]  # which some writers store as bytes
        if len(extent) == 1:
            low = high = self._reader.pattern(entry, extent.start)
        else:
            low, high = self._extremes(detected.matrix, piece, extent)
        if low == 0 or high >= element.nonfinite:  # a set sign bit is above that too
            return self._suspect_scales(detected, suffix, element)
        return 1 / element.value(low) if suffix in _DIVISORS else element.value(high)

    def _extremes(self, matrix: Matrix, piece: Piece, extent: range) -> tuple[int, int]:
        """The smallest and the largest pattern. The same pass looks for saturation."""
        low, high = 1 << 32, 0
        saturated: list[np.ndarray] = []  # indices, for each chunk
        start = extent.start
        for chunk in self._reader.chunks(piece.entry, extent):
            # On a small tensor these take half as long as min and max.
            low, high = min(low, chunk.item(chunk.argmin())), max(high, chunk.item(chunk.argmax()))
            if high >= _E4M3_SATURATED and piece.entry.dtype == "F8_E4M3":
                saturated.append(start + (chunk == _E4M3_SATURATED).nonzero()[0])
            start += len(chunk)
        if sum(map(len, saturated)) >= _SATURATED_RUN:
            self._saturation(matrix, piece, np.concatenate(saturated))
        return low, high

    def _suspect_scales(self, detected: Detected, suffix: str, element: Element) -> float:
        piece, expert = detected.matrix[suffix], detected.matrix.expert
        place = (piece.entry, piece.extent, expert, element)
        noun = "input-scale" if suffix in INPUT_SCALES else "scale"
        broken = self._locate(*place, f"nan-{noun}", "NaN or infinite", _is_nonfinite(element))
        # Some integer writers use negative scales, to put the longer side of the range to use.
        if element.sign and kind_of(detected.form.format) != "int":
            negative = _within(element.sign, element.sign + element.nonfinite)
            broken |= self._locate(*place, f"negative-{noun}", "negative", negative)
        if suffix not in BLOCK_SCALES or len(piece.extent) == 1:
            broken |= self._locate(*place, f"zero-{noun}", "zero", _is_zero(element))
        elif self._reader.find(piece.entry, piece.extent, _is_zero(element)):
            self._zero_block_scales(detected, suffix, element)
        if broken or suffix in _DIVISORS:
            return math.nan
        chunks = self._reader.chunks(piece.entry, piece.extent)
        return element.value(max((largest_magnitude(chunk, element) for chunk in chunks), default=0))

    def _zero_block_scales(self, detected: Detected, suffix: str, element: Element) -> None:
        piece = detected.matrix[suffix]
        place = (piece.entry, piece.extent, detected.matrix.expert, element, "zero-scale")
        if self._reader.find(piece.entry, piece.extent, _within(1, element.normal)):
            state = "zero, and others nearly so: tiny weights may have underflowed"
            self._locate(*place, state, _is_zero(element), "warning")
        elif _has_weights_under_zero_scales(detected, suffix):
            self._locate(*place, "zero, and the weights under them are lost", _is_zero(element))

    def _saturation(self, matrix: Matrix, piece: Piece, saturated: np.ndarray) -> None:
        entry, total = piece.entry, len(piece.extent)
        width = entry.shape[-1]
        too_many = len(saturated) >= max(_FEWEST_FOR_A_SHARE, _SATURATED_SHARE * total)
        if not too_many and not _has_neighbours(saturated, width):
            return
        runs = {"side by side": _longest_run(saturated, 1), "in a column": _longest_run(saturated, width)}
        way, run = max(runs.items(), key=lambda each: each[1].length)
        if too_many or run.length >= _SATURATED_RUN:
            share = f"{len(saturated):,} of {total:,} block scales are {E4M3_MAX:g}, {run.length:,} {way} here"
            message = f"{share}. One is normal; many suggest too small a global scale, which clips the weights."
            position = position_of(entry, run.start)
            self._findings.add(
                "saturated-scales", entry.key, message, "warning", position=position, expert=matrix.expert
            )

    def _locate(
        self,
        entry: Entry,
        extent: range,
        expert: int | None,
        element: Element,
        kind: str,
        state: str,
        test: Callable[[np.ndarray], np.ndarray],
        severity: Severity = "error",
    ) -> bool:
        found = self._reader.find(entry, extent, test)
        if found:
            message = f"It holds {element.value(found.pattern):g}"
            if len(extent) > 1:
                share = f"{found.total:,} of {len(extent):,} values {'is' if found.total == 1 else 'are'}"
                message += f" at {list(found.position)}; {share} {state}"
            self._findings.add(kind, entry.key, f"{message}.", severity, position=found.position, expert=expert)
        return found is not None


def _has_neighbours(indices: np.ndarray, width: int) -> bool:
    """A healthy matrix's few have none, and this is much quicker than measuring the runs."""
    places = set(indices.tolist())
    return any(place + 1 in places or place + width in places for place in places)


def _longest_run(indices: np.ndarray, step: int) -> _Run:
    """Of ascending indices that are `step` apart."""
    by_column = indices[np.argsort(indices % step, kind="stable")]
    breaks = np.flatnonzero(np.diff(by_column) != step) + 1
    edges = np.concatenate([[0], breaks, [len(indices)]])
    lengths = np.diff(edges)
    return _Run(int(by_column[edges[lengths.argmax()]]), int(lengths.max()))


def _is_nonfinite(element: Element) -> Callable[[np.ndarray], np.ndarray]:
    return lambda patterns: element.magnitudes(patterns) >= element.nonfinite


def _is_zero(element: Element) -> Callable[[np.ndarray], np.ndarray]:
    """E8M0 has no zero, and writes 2^-127 for it."""
    return lambda patterns: element.magnitudes(patterns) == 0


def _within(start: int, stop: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda patterns: (patterns >= start) & (patterns < stop)


def _has_weights_under_zero_scales(detected: Detected, suffix: str) -> bool:
    """A block of zeros may well have a zero scale. If it does, raising that scale changes no weight."""

    def raised(scales: Tensor) -> Tensor:
        if scales.dtype.itemsize == 1:
            return scales.view(torch.uint8).clamp(min=1).view(scales.dtype)
        return scales.masked_fill(scales == 0, 1)

    try:
        return not torch.equal(values_with(detected, suffix, raised), read_values(detected))
    except LabkitError:
        return True  # its other faults keep it from being decoded, so the zeros cannot be cleared
