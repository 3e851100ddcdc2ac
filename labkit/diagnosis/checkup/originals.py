"""A matrix against its original. A mistake is named only if undoing it brings the two together."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoints.blocks import Block
from ...checkpoints.checkpoint import Piece
from ...checkpoints.schemes import Detected, detect, read_values
from ...errors import LabkitError
from ...formats import mxfp4, nvfp4
from .findings import Findings, Severity, codes_of
from .headers import Slot, matrix_at
from .values import BLOCK_SCALES, scale_of, values_with

# Relative L2 that rounding alone stays under on ordinary weights. Past it mistakes are looked for, and past twice
# as much the matrix is reported even if none fits.
_USUAL = {"nvfp4": 0.13, "mxfp4": 0.18, "int4": 0.2, "int8": 0.025, "fp8": 0.04}
_USUAL_IN_16_BITS = 0.01
_LEFT_BY_A_FIT = 0.6  # of the distance, at most
_LOST_CHANNEL = 0.8  # of its norm, or the usual one if larger. Zeros give 1; int4 in whole rows gave Granite 0.52
_SHORTEST_CHANNEL = 32  # values; in fewer, rounding may come that far by chance
_FP4_BLOCKS = {"nvfp4": nvfp4.BLOCK, "mxfp4": mxfp4.BLOCK}
_OTHER_ROLE = {"gate": "up", "up": "gate"}


@dataclass(frozen=True)
class _Case:
    detected: Detected
    got: Tensor
    want: Tensor
    other_half: Callable[[], Tensor] | None  # the original's up for a gate, and its gate for an up


class _Trial(NamedTuple):
    piece: Piece  # where the mistake would be
    distance: float  # once it is undone
    finding: str


def compare_with_original(detected: Detected, slot: Slot, original: Block, findings: Findings) -> float:
    """The relative L2 between them, or NaN if the matrix cannot be decoded."""
    matrix = detected.matrix
    try:
        got = read_values(detected).float()
    except LabkitError:
        return math.nan  # the other checks say why
    want = _original_values(original, slot)
    if got.shape != want.shape:
        shapes = f"{list(got.shape)}, and {list(want.shape)} in the original"
        raise LabkitError(f"{matrix.module} is {shapes}: expected the model that this one was quantized from")
    distance = _distance(got, want)
    usual = max(_usual(detected), _usual(detect(matrix_at(original, slot))))
    if not distance > usual:
        _check_channels(detected, got, want, findings)
        return distance
    other = slot._replace(role=_OTHER_ROLE.get(slot.role, ""))
    case = _Case(detected, got, want, (lambda: _original_values(original, other)) if other.role else None)
    away = f"It is {distance:.3g} from the original in relative L2"
    for kind, (trials, severity) in _MISTAKES.items():
        for trial in trials(case):
            if trial.distance < min(_LEFT_BY_A_FIT * distance, 2 * usual):
                message = f"{trial.finding}. {away}, and {trial.distance:.3g} once that is undone."
                findings.about(matrix, trial.piece, kind, message, severity)
                return distance
    if distance > 2 * usual:
        message = f"{away}, where rounding gives under {usual:g}. No known mistake explains it."
        findings.about(matrix, codes_of(matrix), "far-from-original", message)
    else:
        _check_channels(detected, got, want, findings)
    return distance


def _check_channels(detected: Detected, got: Tensor, want: Tensor, findings: Findings) -> None:
    """A row or a column that is lost or overwritten hardly moves a large matrix, but it is a whole channel."""
    if min(want.shape) < _SHORTEST_CHANNEL:
        return
    is_integer = detected.form.format.startswith("int")
    for name, axis in (("Row", 1), ("Column", 0)):
        fitted = got * _fitted_gains(want, got, (axis,)).abs() if is_integer else got  # AWQ rescales channels
        sizes = want.norm(dim=axis)
        # Rounding may wipe out a channel that is small beside those it shares its scales with.
        misses = (fitted - want).norm(dim=axis) / sizes.clamp(min=sizes.square().mean().sqrt().item())
        if (miss := misses.max().item()) > _LOST_CHANNEL:
            place = f"{name} {int(misses.argmax())} of the matrix"
            message = f"{place} is {miss:.3g} from the original's in relative L2, though the whole is close."
            findings.about(detected.matrix, codes_of(detected.matrix), "far-from-original", message)
            return


def _gate_up_swapped(case: _Case) -> Iterator[_Trial]:
    if case.other_half:
        codes, other = codes_of(case.detected.matrix), case.other_half()
        yield _Trial(codes, _distance(case.got, other), "Gate and up are swapped")
        distance = _distance_at_the_best_scales(case, other)
        yield _Trial(codes, distance, "Gate's and up's codes are swapped, but not all of their scales")


def _nibbles_swapped(case: _Case) -> Iterator[_Trial]:
    def swapped(codes: Tensor) -> Tensor:
        pairs = codes.view(torch.uint8)
        return (pairs << 4 | pairs >> 4).view(codes.dtype)

    detected = case.detected
    if detected.form.format.endswith("4"):
        distance = _distance(values_with(detected, detected.scheme.codes, swapped), case.want)
        yield _Trial(codes_of(detected.matrix), distance, "The two codes in each byte are swapped")


def _scales_swizzled(case: _Case) -> Iterator[_Trial]:
    def unswizzled(scales: Tensor) -> Tensor:
        """Blackwell's tensor cores read tiles of 128 rows by 4 scales, with every 32nd row side by side."""
        tiles = scales.view(len(scales) // 128, -1, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape)

    detected = case.detected
    for suffix, piece in detected.matrix.pieces.items():
        is_fp4_scale = suffix in BLOCK_SCALES and detected.form.format in _FP4_BLOCKS
        if is_fp4_scale and piece.entry.shape[-2] % 128 == 0 and piece.entry.shape[-1] % 4 == 0:
            distance = _distance(values_with(detected, suffix, unswizzled), case.want)
            yield _Trial(piece, distance, "The block scales are swizzled into 128 by 4 tiles, not row-major")


def _zero_point_off_by_one(case: _Case) -> Iterator[_Trial]:
    detected = case.detected
    ones = 0x1111_1111 if detected.form.format == "int4" else 0x0101_0101
    for suffix in detected.matrix.pieces.keys() & {"qzeros", "weight_zero_point"}:
        for step, way in ((ones, "low"), (-ones, "high")):
            distance = _distance(values_with(detected, suffix, torch.tensor(step, dtype=torch.int32).add), case.want)
            yield _Trial(detected.matrix[suffix], distance, f"The zero points are one too {way}")


def _gain(case: _Case) -> Iterator[_Trial]:
    gain = _fitted_gains(case.got, case.want, (0, 1)).item()
    yield _Trial(scale_of(case.detected), _distance(case.got / gain, case.want), f"It is {gain:.4g} times the original")


def _wrong_scales(case: _Case) -> Iterator[_Trial]:
    """The catch-all for any other order of the scales, so it is tried after those that can be named."""
    if piece := case.detected.matrix.any_of(*BLOCK_SCALES):
        distance = _distance_at_the_best_scales(case, case.want)
        yield _Trial(piece, distance, "The codes fit but the scales do not: they may be swizzled or transposed")


def _channels_rescaled(case: _Case) -> Iterator[_Trial]:
    if case.detected.form.format.startswith("int"):
        fitted = case.got
        for axis in (0, 1, 0, 1):
            fitted = fitted * _fitted_gains(case.want, fitted, (axis,))
        finding = "Its channels are rescaled, as AWQ does on purpose; the factors were not checked"
        yield _Trial(codes_of(case.detected.matrix), _distance(fitted, case.want), finding)


# In the order in which they are tried: the fewer numbers a mistake fits, the earlier.
_MISTAKES: dict[str, tuple[Callable[[_Case], Iterator[_Trial]], Severity]] = {
    "gate-up-swapped": (_gate_up_swapped, "error"),
    "nibbles-swapped": (_nibbles_swapped, "error"),
    "scales-swizzled": (_scales_swizzled, "error"),
    "zero-point-off-by-one": (_zero_point_off_by_one, "error"),
    "gain": (_gain, "error"),
    "wrong-scales": (_wrong_scales, "error"),
    "channels-rescaled": (_channels_rescaled, "warning"),
}


def _original_values(original: Block, slot: Slot) -> Tensor:
    try:
        return read_values(detect(matrix_at(original, slot))).float()
    except LabkitError as error:
        raise LabkitError(f"the original cannot be read: {error}") from None


def _usual(detected: Detected) -> float:
    return _USUAL.get(detected.form.format.partition("-")[0], _USUAL_IN_16_BITS)


def _distance(got: Tensor, want: Tensor) -> float:
    # Rows first: one float32 sum over millions of squares would drift.
    miss, size = (values.flatten(1).norm(dim=1).double().norm() for values in (got - want, want))
    return (miss / size).item() if miss else 0.0


def _distance_at_the_best_scales(case: _Case, want: Tensor) -> float:
    """What the codes alone are to blame for."""
    form = case.detected.form
    block = (1, _FP4_BLOCKS[form.format]) if form.format in _FP4_BLOCKS else form.block or (1, want.shape[1])
    got, want = (_in_blocks(values, block) for values in (case.got, want))
    return _distance(got * _fitted_gains(want, got, (1, 3)), want)


def _fitted_gains(got: Tensor, want: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The g that brings g * want closest to got, over those axes."""
    return ((got * want).sum(axes, keepdim=True) / want.square().sum(axes, keepdim=True)).nan_to_num()


def _in_blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = values.shape
    height, width = min(block[0], rows), min(block[1], columns)
    padded = torch.nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
