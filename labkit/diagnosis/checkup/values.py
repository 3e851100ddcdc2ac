"""Checks of a matrix's numbers, alone and against the rest of its layer.

One quick pass clears a healthy tensor, and a second locates a fault. To run at the speed of memory, floats are read
into one small buffer as integers, whose order is that of the magnitudes.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from io import RawIOBase
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...checkpoints.checkpoint import DTYPES, Entry, Matrix, Piece, Source
from ...checkpoints.declarations import Declaration
from ...checkpoints.quantization import kind_of
from ...checkpoints.schemes import INPUT_SCALES, Detected, read_values
from ...errors import LabkitError
from ...files import os_errors
from ...formats.elements import E2M1_MAX, E4M3_MAX
from ...spec import ROLES
from .findings import Findings, Severity, codes_of
from .headers import Slot

BLOCK_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_DIVISORS = ("weight_global_scale", "input_global_scale")  # compressed-tensors stores these as reciprocals

_LARGEST_CODE = {"nvfp4": E2M1_MAX, "mxfp4": E2M1_MAX, "int4": 8.0, "int8": 128.0}
_E4M3_SATURATED = 0x7E
# A quantizer puts a matrix's largest block at 448, and by chance a few others round to it.
_SATURATED_RUN = 4
_SATURATED_SHARE = 0.05
_FEWEST_FOR_A_SHARE = 16

# Factors from the layer's median. Trained experts differ from each other by a few times.
_OUTLYING_INPUT_SCALE = 8
_OUTLYING_WEIGHTS = 50
_OUTLYING_RATIO = 3
_LARGE_RATIO = 5  # between gate and up, or between either and its like in the other experts
_SAME = 1.001

_BUFFER_BYTES = 2**18  # stays in a core's own cache between the read and the two passes over it
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()


class _Element(NamedTuple):
    """A float type, by its bit patterns."""

    sign: int  # the sign bit, or 0 if it has none
    nonfinite: int  # the smallest pattern that is NaN or infinite
    normal: int  # the smallest pattern that is not subnormal
    value: Callable[[int], float]

    def magnitudes(self, patterns: np.ndarray) -> np.ndarray:
        return patterns & (self.sign - 1) if self.sign else patterns


def _ieee(letter: str, shift: int = 0) -> Callable[[int], float]:
    layout = struct.Struct(f"<{letter}")
    return lambda pattern: layout.unpack((pattern << shift).to_bytes(layout.size, "little"))[0]


ELEMENTS = {
    "F32": _Element(1 << 31, 0x7F80_0000, 0x0080_0000, _ieee("f")),
    "F16": _Element(1 << 15, 0x7C00, 0x0400, _ieee("e")),
    "BF16": _Element(1 << 15, 0x7F80, 0x0080, _ieee("f", 16)),
    "F8_E4M3": _Element(1 << 7, 0x7F, 0x08, _E4M3_VALUES.__getitem__),
    "F8_E8M0": _Element(0, 0xFF, 0, lambda pattern: 2.0 ** (pattern - 127) if pattern < 0xFF else float("nan")),
}
_SIGNED = {size: np.dtype(f"<i{size}") for size in (1, 2, 4)}


class _Found(NamedTuple):
    position: tuple[int, ...]  # of the first
    pattern: int
    total: int


class Reader:
    """Keeps the last shard open: opening it for each tensor would take longer than reading most of them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._shard = ""
        self._file: RawIOBase | None = None
        buffer = np.empty(_BUFFER_BYTES, np.uint8)
        self._buffers = {name: buffer.view(f"<u{dtype.itemsize}") for name, dtype in DTYPES.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def chunks(self, entry: Entry, extent: range) -> Iterator[np.ndarray]:
        """Those elements as unsigned integers. Each chunk overwrites the one before."""
        buffer = self._buffers[entry.dtype]
        for start in extent[:: len(buffer)]:
            chunk = buffer[: extent.stop - start]
            if self._at(entry, start).readinto(chunk) != chunk.nbytes:  # type: ignore[arg-type]
                raise LabkitError(f"{self._source.where(entry.shard)} ended inside {entry.key} while it was read")
            yield chunk

    def pattern(self, entry: Entry, index: int) -> int:
        """One element. Most scale tensors are no more, and numpy would cost more than reading it."""
        return int.from_bytes(self._at(entry, index).read(DTYPES[entry.dtype].itemsize), "little")

    def find(self, entry: Entry, extent: range, test: Callable[[np.ndarray], np.ndarray]) -> _Found | None:
        """Where the test holds. This is the slow pass, for a tensor that is known to have something to find."""
        found = None
        start = extent.start
        for chunk in self.chunks(entry, extent):
            hits = test(chunk)
            if count := int(np.count_nonzero(hits)):
                at = int(hits.argmax())
                found = found or _Found(_position_of(entry, start + at), int(chunk[at]), 0)
                found = found._replace(total=found.total + count)
            start += len(chunk)
        return found

    def _at(self, entry: Entry, index: int) -> RawIOBase:
        if self._file is None or entry.shard != self._shard:
            self.close()
            with os_errors(f"cannot read {self._source.where(entry.shard)}"):
                self._file = self._source.open(entry.shard)
            self._shard = entry.shard
        self._file.seek(entry.start + index * DTYPES[entry.dtype].itemsize)
        return self._file


def _position_of(entry: Entry, index: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, entry.shape)))


def _largest_magnitude(patterns: np.ndarray, element: _Element) -> int:
    """Read as unsigned, the largest is a negative number if there is one; read as signed, a positive one."""
    top = int(np.maximum.reduce(patterns))
    if not element.sign or top < element.sign:
        return top
    return max(top - element.sign, int(np.maximum.reduce(patterns.view(_SIGNED[patterns.itemsize]))))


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
            elif suffix in BLOCK_SCALES or suffix in _GLOBAL_SCALES:
                largest *= (scale := self._scales(detected, suffix))
                if format == "fp8-tensor" or (suffix in _GLOBAL_SCALES and not detected.form.block):
                    figures.matrix_scale = scale
            elif suffix == "bias":
                self.largest(piece.entry, piece.extent, matrix.expert)
        figures.largest_weight = largest
        return figures

    def largest(self, entry: Entry, extent: range, expert: int | None = None) -> float:
        """The largest magnitude among some floats; NaN, with a finding, if one is not finite."""
        element = ELEMENTS[entry.dtype]
        top = max((_largest_magnitude(chunk, element) for chunk in self._reader.chunks(entry, extent)), default=0)
        if top < element.nonfinite:
            return element.value(top)
        self._locate(entry, extent, expert, element, "nan-weight", "NaN or infinite", _is_nonfinite(element))
        return math.nan

    def _codes(self, matrix: Matrix, piece: Piece, format: str) -> float:
        """The largest magnitude of float codes. Any bits are valid as packed ones, so a glance at those will do."""
        entry, extent = matrix.checkpoint.entry(piece.entry.key), piece.extent  # as stored: DBRX's piece is reshaped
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

    def _suspect_scales(self, detected: Detected, suffix: str, element: _Element) -> float:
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
        return element.value(max((_largest_magnitude(chunk, element) for chunk in chunks), default=0))

    def _zero_block_scales(self, detected: Detected, suffix: str, element: _Element) -> None:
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
            position = _position_of(entry, run.start)
            self._findings.add(
                "saturated-scales", entry.key, message, "warning", position=position, expert=matrix.expert
            )

    def _locate(
        self,
        entry: Entry,
        extent: range,
        expert: int | None,
        element: _Element,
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


def _is_nonfinite(element: _Element) -> Callable[[np.ndarray], np.ndarray]:
    return lambda patterns: element.magnitudes(patterns) >= element.nonfinite


def _is_zero(element: _Element) -> Callable[[np.ndarray], np.ndarray]:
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


class _Pair(NamedTuple):
    gate: Slot
    up: Slot
    ratio: float


def check_neighbours(matrices: Mapping[Slot, Detected], figures: Mapping[Slot, Figures], findings: Findings) -> None:
    for role in ROLES:
        slots = [slot for slot in figures if slot.expert is not None and slot.role == role]
        shared = Slot("shared expert", None, role)
        if shared in figures and slots and matrices[shared].form == matrices[slots[0]].form:
            slots.append(shared)  # in another format its scales mean something else
        for slot, factor in _outliers({slot: figures[slot].input_scale for slot in slots}, _OUTLYING_INPUT_SCALE):
            matrix = matrices[slot].matrix
            effect = "It coarsens every input that is rounded with it" if factor > 1 else "It may clip"
            message = f"This input scale is {factor:.3g} times the median of the layer's {role} matrices. {effect}."
            piece = matrix.any_of(*INPUT_SCALES) or codes_of(matrix)
            findings.about(matrix, piece, "outlying-input-scale", message, "warning")
        for slot, factor in _outliers({slot: figures[slot].largest_weight for slot in slots}, _OUTLYING_WEIGHTS):
            message = f"The largest weight is {factor:.3g} times the median of the layer's {role} matrices."
            findings.about(matrices[slot].matrix, scale_of(matrices[slot]), "outlying-weights", message, "warning")
    _check_pairs(matrices, figures, findings)


def scale_of(detected: Detected) -> Piece:
    """The tensor that sets the size of the whole matrix."""
    return detected.matrix.any_of(*_GLOBAL_SCALES, *BLOCK_SCALES) or codes_of(detected.matrix)


def _outliers(values: Mapping[Slot, float], limit: float) -> list[tuple[Slot, float]]:
    middle = _median(values.values())
    return [(slot, value / middle) for slot, value in values.items() if value > 0 and _apart(value, middle) > limit]


def _check_pairs(matrices: Mapping[Slot, Detected], figures: Mapping[Slot, Figures], findings: Findings) -> None:
    """Gate and up may each have a scale of their own, but engines that fuse them keep only one."""
    scales = {slot: each.matrix_scale for slot, each in figures.items() if each.matrix_scale > 0}
    ups = {gate: Slot(gate.part, gate.expert, "up") for gate in scales if gate.role == "gate"}
    pairs = [_Pair(gate, up, scales[up] / scales[gate]) for gate, up in ups.items() if up in scales]
    differing = [pair for pair in pairs if _apart(pair.ratio, 1) > _SAME]
    if not differing:
        return
    usual_ratio = _median(pair.ratio for pair in pairs)
    usual = {role: _median(scale for slot, scale in scales.items() if slot.role == role) for role in ("gate", "up")}
    rare = 2 * len(differing) < len(pairs)  # then the writer meant them to be equal

    def oddness(slot: Slot) -> float:
        return _apart(scales[slot], usual[slot.role])

    def stands_out(pair: _Pair) -> bool:
        large = max(_apart(pair.ratio, 1), oddness(pair.gate), oddness(pair.up)) > _LARGE_RATIO
        return rare or large or _apart(pair.ratio, usual_ratio) > _OUTLYING_RATIO

    def report(pair: _Pair, kind: str, rest: str) -> None:
        odd, other = sorted((pair.up, pair.gate), key=oddness, reverse=True)
        factor = scales[odd] / scales[other]
        message = f"As a multiplier it is {factor:.3g} times {scale_of(matrices[other]).entry.key}. {rest}"
        severity: Severity = "warning" if stands_out(pair) else "note"
        findings.about(matrices[odd].matrix, scale_of(matrices[odd]), kind, message, severity)

    effect = "labkit keeps both; an engine with one scale for gate and up mis-scales one, or rounds it again."
    for pair in filter(stands_out, differing):
        report(pair, "gate-up-scale-ratio", f"The layer's usual up/gate is {usual_ratio:.3g}. {effect}")
    if mild := [pair for pair in differing if not stands_out(pair)]:
        widest = max(mild, key=lambda pair: _apart(pair.ratio, 1))
        report(widest, "gate-up-scales-differ", f"They differ in {len(differing)} of {len(pairs)} experts. {effect}")


def _median(values: Iterable[float]) -> float:
    return median([value for value in values if value > 0] or [math.nan])


def _apart(first: float, second: float) -> float:
    return max(first / second, second / first)


def check_integers(detected: Detected, declarations: Sequence[Declaration], reader: Reader, findings: Findings) -> None:
    matrix = detected.matrix
    if shape := matrix.any_of("weight_shape"):
        held, expected = _read(shape, reader).tolist(), [matrix.rows, matrix.columns]
        if held != expected:
            findings.about(matrix, shape, "config-mismatch", f"It holds {held}: expected {expected}.")
    if piece := matrix.any_of("g_idx", "weight_g_idx"):
        assert detected.form.block is not None
        size = detected.form.block[1]
        groups, in_order = _read(piece, reader), _groups_in_order(matrix.columns, size)
        if not np.array_equal(groups, in_order) and not np.array_equal(np.sort(groups), in_order):
            stray = np.flatnonzero(groups > in_order[-1])[:1].tolist()
            message = f"It must put {size} columns in each of the groups 0 to {in_order[-1]}, in any order."
            findings.add("bad-g-idx", piece.entry.key, message, position=stray, expert=matrix.expert)
    codes = codes_of(matrix)
    in_bytes = codes.entry.dtype == "I8" and detected.form.format == "int4"
    # Shifted by 8, the bytes -8 to 7 are those below 16.
    if in_bytes and (found := reader.find(codes.entry, codes.extent, lambda patterns: patterns + np.uint8(8) > 15)):
        message = f"By the config it has 4 bits, but {found.total:,} of its codes lie outside -8 to 7."
        findings.add("config-mismatch", codes.entry.key, message, position=found.position, expert=matrix.expert)
    for declaration in declarations:
        for contradiction in declaration.about_integers(matrix, detected.form):
            findings.contradicted(contradiction)


def _read(piece: Piece, reader: Reader) -> np.ndarray:
    return np.concatenate([chunk.copy() for chunk in reader.chunks(piece.entry, piece.extent)])


@cache
def _groups_in_order(columns: int, size: int) -> np.ndarray:
    return np.arange(columns, dtype=np.uint32) // size


@dataclass(eq=False)
class _Altered(Piece):
    change: Callable[[Tensor], Tensor] = Tensor.clone

    def read_into(self, out: Tensor) -> None:
        changed = self.change(Piece(self.source, self.entry, self.expert).read())
        out.copy_((changed.T if self.transposed else changed)[self.rows or ...])


def values_with(detected: Detected, suffix: str, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` sees an expert's tensor as the writer laid it out, so it need not know the format."""
    piece = detected.matrix[suffix]
    altered = _Altered(piece.source, piece.entry, piece.expert, piece.transposed, piece.rows, change)
    pieces = {**detected.matrix.pieces, suffix: altered}
    return read_values(replace(detected, matrix=replace(detected.matrix, pieces=pieces)))
