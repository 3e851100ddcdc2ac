"""A matrix against its original. A mistake is named only if undoing it brings the two together.

AWQ and SmoothQuant multiply a matrix's channels by factors, and divide them out next door: in the norm before the
block, or in up's rows for down's columns. So the original first takes the factors that the release divides out.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoints.blocks import Block
from ...checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint, Piece
from ...checkpoints.schemes import Detected, detect, read_values
from ...errors import LabkitError
from ...formats.tensor import SCALE_BLOCKS
from ...spec import MoESpec
from ..faults import with_nibbles_swapped
from .findings import Findings, codes_of
from .headers import Slot, matrix_at
from .values import BLOCK_SCALES, scale_of, values_with

# Relative L2 that rounding alone stays under on ordinary weights. Past it mistakes are looked for, and past twice
# as much the matrix is reported even if none fits.
_USUAL = {"nvfp4": 0.13, "mxfp4": 0.18, "int4": 0.2, "int8": 0.025, "fp8": 0.04, "mxfp8": 0.04}
_USUAL_IN_16_BITS = 0.01
_LEFT_BY_A_FIT = 0.6  # of the distance, at most
_LOST_CHANNEL = 0.8  # of its norm, or the usual one if larger. Zeros give 1; int4 in whole rows gave Granite 0.52
_SHORTEST_CHANNEL = 32  # values; in fewer, rounding may come that far by chance
_OTHER_ROLE = {"gate": "up", "up": "gate"}
_PLAIN_GAIN = 0.2  # a channel whose gain is further from 1 may have been rescaled
_UNRELATED = 0.4  # a matrix that is further than this at the best factors is no rescaling of the original
_ZEROED_OR_SHIFTED = 0.05  # of the norm's output, in relative L2

_INCONSISTENT = "rescaled-inconsistently"

# What a decoder layer calls the norm before its MoE block. The first that it has counts.
_NORMS = (
    "pre_mlp_layernorm", "pre_feedforward_layernorm", "pre_ff_layernorm", "ffn_norm", "mlp_norm",
    "norm_attn_norm.norm_2", "post_attention_layernorm", "post_attention_layernorm.0", "norm", "input_layernorm",
)  # fmt: skip
_GEMMA_NORMS = {"experts": ("pre_feedforward_layernorm_2",), "shared expert": ("pre_feedforward_layernorm",)}
_STORES_GAIN_MINUS_ONE = re.compile("qwen3_next|qwen3_5|qwen4|minimax_m3|step3|muse_spark")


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


class Norm(NamedTuple):
    """It gives normalize(h) * gain + bias."""

    gain: Tensor  # [H], as is the bias
    bias: Tensor


class Rescaling(NamedTuple):
    """Where the original's block receives x, the release's receives x * scale + shift."""

    scale: Tensor  # [H], as is the shift
    shift: Tensor


def compare_with_original(detected: Detected, slot: Slot, original: Block, findings: Findings) -> float:
    """The relative L2 between them, or NaN if the matrix cannot be decoded."""
    matrix = detected.matrix
    try:
        got = read_values(detected).float()
    except LabkitError:
        return math.nan  # the other checks say why
    pair = _pair(matrix.checkpoint, original)
    want = pair.original_values(slot)
    if got.shape != want.shape:
        shapes = f"{list(got.shape)}, and {list(want.shape)} in the original"
        raise LabkitError(f"{matrix.module} is {shapes}: expected the model that this one was quantized from")
    usual = max(_usual(detected), _usual(detect(matrix_at(original, slot))))
    want = pair.with_inner_factors(slot, got, want, usual)
    pair.report(findings)
    distance = _distance(got, want)
    if not distance > usual:
        _check_channels(detected, got, want, findings)
        return distance
    other = slot._replace(role=_OTHER_ROLE.get(slot.role, "") if original.spec.gated else "")
    case = _Case(detected, got, want, (lambda: pair.original_values(other)) if other.role else None)
    away = f"It is {distance:.3g} from the original in relative L2"
    for kind, trials in MISTAKES.items():
        for trial in trials(case):
            if trial.distance < min(_LEFT_BY_A_FIT * distance, 2 * usual):
                message = f"{trial.finding}. {away}, and {trial.distance:.3g} once that is undone."
                findings.about(matrix, trial.piece, kind, message)
                return distance
    if distance > 2 * usual:
        message = f"{away}, where rounding gives under {usual:g}. No known mistake explains it."
        findings.about(matrix, codes_of(matrix), "far-from-original", message)
    else:
        _check_channels(detected, got, want, findings)
    return distance


def read_norm(block: Block, part: str = "router") -> Norm | None:
    """The norm whose output that part of the block receives, if the files hold one."""
    checkpoint = block.checkpoint
    family = checkpoint.config.word("model_type")
    layer = re.split(rf"(?<=\.{block.layer})\.", f"{block.prefix}.")[0]
    # Gemma's norms are inside its block, and FlexOlmo's follow it.
    names = _GEMMA_NORMS.get(part, ()) if "gemma" in family else () if family == "flex_olmo" else _NORMS
    if part == "experts" and block.family.latent_size(block.config):
        return None  # a projection lies in between
    module = next((f"{layer}.{name}" for name in names if f"{layer}.{name}.weight" in checkpoint.shard_of), None)
    if module is None:
        return None

    def read(key: str) -> Tensor:
        if key not in checkpoint.shard_of:
            return torch.zeros(block.hidden_size)
        piece = Piece(checkpoint.source, checkpoint.entry(key))
        return piece.expect(FLOAT_DTYPES, [block.hidden_size]).read().float()

    return Norm(read(f"{module}.weight") + bool(_STORES_GAIN_MINUS_ONE.match(family)), read(f"{module}.bias"))


def read_rescaling(release: Block, original: Block, part: str = "router") -> Rescaling:
    """From the two norms. A saved layer has none, so there the router's columns say what it would have been."""
    ours, theirs = read_norm(release, part), read_norm(original, part)
    scale, shift = torch.ones(original.hidden_size), torch.zeros(original.hidden_size)
    if ours and theirs:
        scale = (ours.gain / theirs.gain).where(theirs.gain != 0, 1.0)
        shift = ours.bias - theirs.bias * scale
    elif ours or theirs:
        got, want = (read_values(detect(matrix_at(each, Slot("router")))).float() for each in (release, original))
        scale = 1 / _factors(got, want, 0).flatten()
    return Rescaling(scale, shift)


def inner_factors(got_up: Tensor, want_up: Tensor, spec: MoESpec) -> tuple[Tensor, Tensor]:
    """The factors [I, 1] on up's rows, and those [1, I] on down's columns that would leave the output as it was."""
    factors = _factors(got_up, want_up, 1)
    # gpt-oss's up + 1 lets no factor through.
    if spec.act_fn == "gpt-oss" or not _distance(got_up, want_up * factors) < _UNRELATED:
        factors = torch.ones_like(factors)
    return factors, factors.T ** (-1 if spec.gated else -2)  # without a gate, the activation squares them


class _Pair:
    """One layer of a release, and of its original."""

    def __init__(self, release: Checkpoint, original: Block) -> None:
        self._original = original
        self._release: Block | None = None
        self._inputs: dict[str, Rescaling] = {}
        with suppress(LabkitError):  # the other checks say why
            self._release = block = Block(release, original.layer)
            if block.hidden_size == original.hidden_size:
                parts = ("router", "experts", "shared expert", "shared gate")
                self._inputs = {part: read_rescaling(block, original, part) for part in parts}
        self._is_rescaled = any((each.scale - 1).abs().max() > _PLAIN_GAIN for each in self._inputs.values())

    def original_values(self, slot: Slot) -> Tensor:
        """With the factors that the release's norm divides out."""
        try:
            values = read_values(detect(matrix_at(self._original, slot))).float()
        except LabkitError as error:
            raise LabkitError(f"the original cannot be read: {error}") from None
        if slot.part not in self._inputs or slot.role == "down" or values.shape[1] != self._original.hidden_size:
            return values
        scale = self._inputs[slot.part].scale
        return values / scale.where(scale != 0, 1.0)

    def with_inner_factors(self, slot: Slot, got: Tensor, want: Tensor, usual: float) -> Tensor:
        """`want` with the factors between up and down, unless down shows that it was left alone."""
        if slot.role not in ("up", "down") or self._release is None:
            return want
        own = _factors(got, want, int(slot.role == "up"))
        if not _distance(got, want) > usual and not (own - 1).abs().max() > _PLAIN_GAIN:
            return want
        other = slot._replace(role="down" if slot.role == "up" else "up")
        try:
            partner = read_values(detect(matrix_at(self._release, other))).float(), self.original_values(other)
        except LabkitError:
            return want
        if partner[0].shape != partner[1].shape:
            return want
        values = {slot.role: (got, want), other.role: partner}
        (got_up, want_up), (got_down, want_down) = values["up"], values["down"]
        rows, columns = inner_factors(got_up, want_up, self._original.spec)
        if _distance(got_down, want_down) < min(usual, _distance(got_down, want_down * columns)):
            return want
        self._is_rescaled |= bool((rows - 1).abs().max() > _PLAIN_GAIN)
        return want * (rows if slot.role == "up" else columns)

    def report(self, findings: Findings) -> None:
        if self._release is None:
            return
        key, norm = self._release.keys[0], self._inputs.get("router")
        if self._is_rescaled:
            message = "Its channels are rescaled, as AWQ and SmoothQuant do. Each matrix was compared with that undone."
            findings.add("channels-rescaled", self._release.prefix, message, "note", shard=findings.shard_of[key])
        if norm and not ((norm.scale == 0) + norm.shift).norm() <= _ZEROED_OR_SHIFTED * norm.scale.norm():
            message = "The norm before the block zeroes channels, or its bias lacks the factors that its weight has."
            findings.add(_INCONSISTENT, self._release.prefix, message, shard=findings.shard_of[key])


_pair = lru_cache(maxsize=1)(_Pair)  # a check-up goes layer by layer


def _check_channels(detected: Detected, got: Tensor, want: Tensor, findings: Findings) -> None:
    """A row or a column that is lost or overwritten hardly moves a large matrix, but it is a whole channel."""
    if min(want.shape) < _SHORTEST_CHANNEL:
        return
    for name, axis in (("Row", 1), ("Column", 0)):
        sizes = want.norm(dim=axis)
        # Rounding may wipe out a channel that is small beside those it shares its scales with.
        misses = (got - want).norm(dim=axis) / sizes.clamp(min=sizes.square().mean().sqrt().item())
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
    detected = case.detected
    one_to_a_byte = detected.form.format == "int4" and codes_of(detected.matrix).entry.dtype == "I8"
    if detected.form.format.endswith("4") and not one_to_a_byte:
        distance = _distance(values_with(detected, detected.scheme.codes, with_nibbles_swapped), case.want)
        yield _Trial(codes_of(detected.matrix), distance, "The two codes in each byte are swapped")


def _scales_swizzled(case: _Case) -> Iterator[_Trial]:
    def unswizzled(scales: Tensor) -> Tensor:
        """Blackwell's tensor cores read tiles of 128 rows by 4 scales, with every 32nd row side by side."""
        tiles = scales.view(len(scales) // 128, -1, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape)

    detected = case.detected
    for suffix, piece in detected.matrix.pieces.items():
        is_block_scale = suffix in BLOCK_SCALES and detected.form.format in SCALE_BLOCKS
        if is_block_scale and piece.entry.shape[-2] % 128 == 0 and piece.entry.shape[-1] % 4 == 0:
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


def _rescaled_inconsistently(case: _Case) -> Iterator[_Trial]:
    fitted = case.want
    for axis in (0, 1) * 4:
        fitted = fitted * _factors(case.got, fitted, axis)
    finding = "Its channels have factors that neither the norm before the block nor the next matrix divides out"
    yield _Trial(codes_of(case.detected.matrix), _distance(case.got, fitted), finding)


# In the order in which they are tried: the fewer numbers a mistake fits, the earlier.
MISTAKES: dict[str, Callable[[_Case], Iterator[_Trial]]] = {
    "gate-up-swapped": _gate_up_swapped,
    "nibbles-swapped": _nibbles_swapped,
    "scales-swizzled": _scales_swizzled,
    "zero-point-off-by-one": _zero_point_off_by_one,
    "gain": _gain,
    _INCONSISTENT: _rescaled_inconsistently,
    "wrong-scales": _wrong_scales,
}


def _usual(detected: Detected) -> float:
    return _USUAL.get(detected.form.format.partition("-")[0], _USUAL_IN_16_BITS)


def _distance(got: Tensor, want: Tensor) -> float:
    # Rows first: one float32 sum over millions of squares would drift.
    miss, size = (values.flatten(1).norm(dim=1).double().norm() for values in (got - want, want))
    return (miss / size).item() if miss else 0.0


def _distance_at_the_best_scales(case: _Case, want: Tensor) -> float:
    """What the codes alone are to blame for."""
    form = case.detected.form
    block = (1, SCALE_BLOCKS[form.format]) if form.format in SCALE_BLOCKS else form.block or (1, want.shape[1])
    got, want = (_in_blocks(values, block) for values in (case.got, want))
    return _distance(got * _fitted_gains(want, got, (1, 3)), want)


def _fitted_gains(got: Tensor, want: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The g that brings g * want closest to got, over those axes."""
    return ((got * want).sum(axes, keepdim=True) / want.square().sum(axes, keepdim=True)).nan_to_num()


def _factors(got: Tensor, want: Tensor, axis: int) -> Tensor:
    """Each channel's. One that is not positive is no rescaling, and counts as 1."""
    gains = _fitted_gains(got, want, (axis,))
    return gains.where(gains > 0, 1.0)


def _in_blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = values.shape
    height, width = min(block[0], rows), min(block[1], columns)
    padded = torch.nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
