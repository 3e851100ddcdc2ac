"""Activation quantization, with exactly the reference's codes: true divisions, and ties to even.

A unit is a run of one token's values under one float32 scale: a group, or else the whole token.
A scale rule gives each unit's scale, and an encoder stores its values.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import elements, nvfp4
from ..formats.act_quant import INT8_MAX, PER_TOKEN, ActQuant
from ..formats.fp8 import Fp8
from .copies import contiguous
from .dequant import in_byte_order
from .launch import launch
from .ptx import (
    INFINITY,
    MAGNITUDE_BITS,
    cast,
    decode_e4m3,
    encode_e4m3,
    end_after_previous_kernel,
    follow_previous_kernel_with_next,
    multiply_add,
    start_beside_previous_kernel,
)

_AMAX_FLOOR = tl.constexpr(elements.AMAX_FLOOR)
_E4M3_MAX = tl.constexpr(elements.E4M3_MAX)
_E2M1_MAX = tl.constexpr(elements.E2M1_MAX)
_E2M1_SIGN = tl.constexpr(elements.E2M1_SIGN)
_INT8_MAX = tl.constexpr(INT8_MAX)
_BLOCK = tl.constexpr(nvfp4.BLOCK)
_MANTISSA_BITS = tl.constexpr(0x007F_FFFF)
# Stands in past a unit's end. It is under the floor of amax, and is not zero, whose true division takes a slow path.
_PADDING = tl.constexpr(2.0**-40)

_LARGEST_CODES = {
    "fp8": elements.E4M3_MAX,
    "mxfp8": elements.E4M3_MAX,
    "nvfp4": nvfp4.LARGEST,
    "mxfp4": elements.E2M1_MAX,
    "int8": INT8_MAX,
    "none": 2.0**15,
}
_VALUES_PER_PROGRAM = 2048
_FEW_VALUES = 2**17  # these are done sooner if more programs share them
_LONGEST_RUN = 8192  # that a program holds in registers
_VALUES_PER_WARP = 1024


class _Step(NamedTuple):
    """A function, and what it needs beyond the values."""

    run: Any
    state: Any


class Quantizer(NamedTuple):
    """For a GEMM that quantizes a token to FP8 itself."""

    rule: _Step
    IN_GROUPS: tl.constexpr  # of FP8_GROUP. Otherwise the token is one unit
    FOR_W4A8: tl.constexpr  # whether the columns go in the order of `in_byte_order`


@triton.jit
def _amax(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """As bits, which order magnitudes as floats do but put NaN on top, where a float maximum would drop it."""
    return tl.max(values.to(tl.int32, bitcast=True) & MAGNITUDE_BITS, AXIS)


# Scale rules


@triton.jit
def _dynamic_scale(largest_code: float, amax: tl.tensor) -> tl.tensor:
    floored = tl.maximum(amax, _AMAX_FLOOR, propagate_nan=tl.PropagateNan.ALL)
    return tl.div_rn(floored, largest_code)


@triton.jit
def _power_of_two_scale(largest_code: float, amax: tl.tensor) -> tl.tensor:
    scale = _dynamic_scale(largest_code, amax)
    rounded_up = (scale.to(tl.int32, bitcast=True) + _MANTISSA_BITS) >> 23 << 23
    return tl.where(scale < INFINITY, rounded_up.to(tl.float32, bitcast=True), scale - scale)


@triton.jit
def _given_scale(scale: float, amax: tl.tensor) -> tl.tensor:
    return tl.where(amax < 0, amax, scale)  # which it never is. Gluon could not broadcast without a layout


@triton.jit
def _stored_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    return _given_scale(tl.load(scale), amax)


# Encoders. Each takes values [units, WIDTH], the offset of each unit's first, and how many of them exist.


@triton.jit
def _store(out: tl.tensor, values: tl.tensor, starts: tl.tensor, counts: tl.tensor, SHARED_BY: tl.constexpr) -> None:
    """Store one entry for each SHARED_BY values."""
    columns = tl.arange(0, values.shape[1])
    tl.store(out + (starts // SHARED_BY)[:, None] + columns, values, columns < (counts // SHARED_BY)[:, None])


@triton.jit
def _divide_rows(values: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """The true quotients in three instructions each, since a row can share one reciprocal. Infinities become NaN.

    Brisebarre, Muller and Raina (2004) prove that one correction is enough, if the reciprocal is correctly rounded.
    Under a divisor below 1e-34, which only a static scale can be, the correction underflows and a tie may go astray.
    """
    reciprocals = tl.div_rn(1.0, divisors)[:, None]
    finite_divisors = tl.where(divisors < INFINITY, divisors, 0.0)[:, None]
    rough = values * reciprocals
    # Negated by multiplying, which unlike Triton's minus also turns the sign of a zero.
    excess = multiply_add(rough, finite_divisors, values * -1.0)
    return multiply_add(excess, reciprocals * -1.0, rough)


@triton.jit
def _store_e4m3(codes: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor) -> None:
    _store(codes, encode_e4m3(_divide_rows(values, scale)), starts, counts, 1)


@triton.jit
def _store_e4m3_for_w4a8(
    codes: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    _store(codes, in_byte_order(encode_e4m3(_divide_rows(values, scale))), starts, counts, 1)


@triton.jit
def quantize_units_to_fp8(values: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tuple:
    """Codes and dynamic scales, for a kernel that holds whole units."""
    amax = _amax(values, 1).to(tl.float32, bitcast=True)
    scales = _power_of_two_scale(_E4M3_MAX, amax) if POWER_OF_TWO else _dynamic_scale(_E4M3_MAX, amax)
    return encode_e4m3(_divide_rows(values, scales)), scales


@triton.jit
def quantize_groups_to_fp8(values: tl.tensor, quantizer: Quantizer) -> tl.tuple:
    """Likewise for one token, [groups, 128]. Each group gets a scale, even if they share it."""
    amax = _amax(values, 1)
    if not quantizer.IN_GROUPS:
        amax = tl.maximum(amax, tl.max(amax, 0))
    scales = quantizer.rule.run(quantizer.rule.state, amax.to(tl.float32, bitcast=True))
    return encode_e4m3(_divide_rows(values, scales)), scales


@triton.jit
def _e2m1_magnitudes(scaled: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(scaled), _E2M1_MAX)
    # Adding a float whose last bit is worth the grid's step (0.5 below 2, then 1 below 4, then 2) rounds to it.
    rounder = tl.where(size < 2, 2.0**22, tl.where(size < 4, 2.0**23, 2.0**24))
    return size + rounder - rounder


@triton.jit
def _quantize_nvfp4(values: tl.tensor, global_scale: tl.tensor) -> tl.tuple:
    """FP4 magnitudes and signs, [units, blocks, 16], and the block scales' bytes, [units, blocks]."""
    blocks = values.reshape(values.shape[0], values.shape[1] // _BLOCK, _BLOCK)
    amax = _amax(blocks, 2).to(tl.float32, bitcast=True)
    scale_codes = encode_e4m3(_divide_rows(amax, global_scale * _E2M1_MAX))
    steps = (decode_e4m3(scale_codes).to(tl.float32) * global_scale[:, None])[:, :, None]
    scaled = tl.where(steps > 0, tl.div_rn(blocks, steps), 0.0)
    return _e2m1_magnitudes(scaled), scaled < 0, scale_codes


@triton.jit
def _store_nvfp4(outputs: tl.tuple, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor) -> None:
    size, negative, scale_codes = _quantize_nvfp4(values, scale)
    codes = tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, size * 0.5 + 4)).to(tl.int32)
    codes = tl.where(negative, codes + _E2M1_SIGN, codes)
    even, odd = codes.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    _store(outputs[0], (even | odd << 4).to(tl.uint8), starts, counts, 2)
    _store(outputs[1], scale_codes, starts, counts, _BLOCK)


@triton.jit
def _store_nvfp4_values(
    out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    size, negative, scale_codes = _quantize_nvfp4(values, scale)
    products = tl.where(negative, -size, size) * decode_e4m3(scale_codes).to(tl.float32)[:, :, None]
    _store(out, cast(products.reshape(values.shape[0], values.shape[1]), out.dtype.element_ty), starts, counts, 1)


@triton.jit
def _store_e2m1_values(
    out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    """Under a scale that is a power of two, so that BF16 holds each product."""
    size = _e2m1_magnitudes(values * tl.div_rn(1.0, scale)[:, None]) * scale[:, None]
    _store(out, cast(tl.where(values < 0, -size, size), out.dtype.element_ty), starts, counts, 1)


@triton.jit
def _store_e4m3_values(
    out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    """Likewise."""
    codes = encode_e4m3(values * tl.div_rn(1.0, scale)[:, None])
    _store(out, cast(decode_e4m3(codes).to(tl.float32) * scale[:, None], out.dtype.element_ty), starts, counts, 1)


@triton.jit
def _store_e4m3_levels(
    out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    _store(out, cast(decode_e4m3(encode_e4m3(_divide_rows(values, scale))), out.dtype.element_ty), starts, counts, 1)


@triton.jit
def _store_int8_levels(
    out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor
) -> None:
    levels = tl.clamp(_divide_rows(values, scale), -_INT8_MAX - 1, _INT8_MAX, propagate_nan=tl.PropagateNan.ALL)
    ROUNDER: tl.constexpr = 1.5 * 2.0**23  # whose last bit is worth 1
    _store(out, cast(levels + ROUNDER - ROUNDER, out.dtype.element_ty), starts, counts, 1)


@triton.jit
def _store_fp16(out: tl.tensor, values: tl.tensor, scale: tl.tensor, starts: tl.tensor, counts: tl.tensor) -> None:
    _store(out, (values * tl.div_rn(1.0, scale)[:, None]).to(tl.float16), starts, counts, 1)


@triton.jit
def _load(x: tl.tensor, starts: tl.tensor, counts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, WIDTH)
    return cast(tl.load(x + starts[:, None] + columns, columns < counts[:, None], _PADDING), tl.float32)


@triton.constexpr_function
def _common_power_of_two(first: int, second: int) -> int:
    return (first | second) & -(first | second)


@triton.jit(do_not_specialize=["unit_count"])
def quantize_units(
    x: tl.tensor,
    scales: tl.tensor,
    rule: _Step,
    encoder: _Step,
    unit_count: int,
    K: tl.constexpr,
    UNIT: tl.constexpr,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BESIDE_SORT: tl.constexpr,
) -> None:
    """A program takes UNITS units. It holds their first WIDTH columns, and reads any others twice."""
    if BESIDE_SORT:
        start_beside_previous_kernel()
    else:
        follow_previous_kernel_with_next()
    PER_ROW: tl.constexpr = (K + UNIT - 1) // UNIT
    units = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)
    first_columns = units % PER_ROW * UNIT
    starts = units // PER_ROW * K + first_columns
    counts = tl.where(units < unit_count, tl.minimum(K - first_columns, UNIT), 0).to(tl.int32)
    # Triton 3.8 does not work this out, and would load and store one value at a time.
    counts = tl.multiple_of(counts, _common_power_of_two(K, UNIT))

    held = _load(x, starts, counts, WIDTH)
    amax = _amax(held, 1)
    for done in range(WIDTH, UNIT, WIDTH):
        amax = tl.maximum(amax, _amax(_load(x, starts + done, counts - done, WIDTH), 1))
    scale = rule.run(rule.state, amax.to(tl.float32, bitcast=True))
    tl.store(scales + units, scale, units < unit_count)
    encoder.run(encoder.state, held, scale, starts, counts)
    for done in range(WIDTH, UNIT, WIDTH):
        encoder.run(encoder.state, _load(x, starts + done, counts - done, WIDTH), scale, starts + done, counts - done)
    if BESIDE_SORT:
        end_after_previous_kernel()


def _scale_rule(act_quant: ActQuant, device: torch.device) -> _Step:
    if isinstance(act_quant.static_scale, Tensor):
        return _Step(_stored_scale, act_quant.scale_on(device))
    if act_quant.static_scale is not None:
        return _Step(_given_scale, act_quant.static_scale)
    return _Step(_power_of_two_scale if act_quant.power_of_two else _dynamic_scale, _LARGEST_CODES[act_quant.format])


def quantizer_for(act_quant: ActQuant, device: torch.device, *, in_groups: bool, for_w4a8: bool) -> Quantizer:
    return Quantizer(_scale_rule(act_quant, device), tl.constexpr(in_groups), tl.constexpr(for_w4a8))


def _quantize(x: Tensor, act_quant: ActQuant, encoder: _Step, *, beside_sort: bool = False) -> Tensor:
    """Run the encoder over x, and return the scales, [T, groups per token]."""
    rows, columns = x.shape
    is_static = act_quant.static_scale is not None
    if is_static:  # no value depends on the rest of its token, so a few tokens can keep many programs busy
        unit = min(columns, _VALUES_PER_PROGRAM)
    else:
        unit = columns if act_quant.group_size == PER_TOKEN else min(columns, act_quant.group_size)
    width = min(triton.next_power_of_2(unit), _LONGEST_RUN)
    values_per_program = _VALUES_PER_PROGRAM if x.numel() > _FEW_VALUES else _VALUES_PER_PROGRAM // 4
    units = triton.cdiv(values_per_program, width)
    scales = x.new_empty(rows, triton.cdiv(columns, unit), dtype=torch.float32)
    launch(
        quantize_units,
        (triton.cdiv(scales.numel(), units),),
        x.device,
        makes_room=False,  # which made FP8 layers up to 4% slower
        x=contiguous(x),
        scales=scales,
        rule=_scale_rule(act_quant, x.device),
        encoder=encoder,
        unit_count=scales.numel(),
        K=columns,
        UNIT=unit,
        UNITS=units,
        WIDTH=width,
        BESIDE_SORT=beside_sort and not is_static,  # a static scale may have just been copied
        num_warps=max(4, width // _VALUES_PER_WARP),
    )
    return scales[:, :1] if is_static else scales


def to_fp8(x: Tensor, act_quant: ActQuant, *, beside_sort: bool = False, for_w4a8: bool = False) -> Fp8:
    """Straight after the sort, x is known to be written, so the two can run side by side. That saves 1 to 3 µs."""
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    encoder = _Step(_store_e4m3_for_w4a8 if for_w4a8 else _store_e4m3, codes)
    scales = _quantize(x, act_quant, encoder, beside_sort=beside_sort)
    if act_quant.static_scale is not None:
        scales = scales[:1] if len(x) else act_quant.scale_on(x.device).view(1, 1)
    return Fp8(codes.view(elements.E4M3)[None], scales[None], *act_quant.fp8_layout(*x.shape))


def to_nvfp4(x: Tensor, act_quant: ActQuant, *, beside_sort: bool = False) -> nvfp4.Nvfp4:
    """Each token has a global scale, even if they share a static one."""
    rows, columns = x.shape
    codes = x.new_empty(rows, columns // 2, dtype=torch.uint8)
    scales = x.new_empty(rows, columns // nvfp4.BLOCK, dtype=torch.uint8)
    global_scale = _quantize(x, act_quant, _Step(_store_nvfp4, (codes, scales)), beside_sort=beside_sort)[None]
    return nvfp4.Nvfp4(codes[None], scales.view(elements.E4M3)[None], global_scale)


def to_16_bits(
    x: Tensor, act_quant: ActQuant, dtype: torch.dtype, *, beside_sort: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Quantized tokens as values that 16 bits hold exactly, and their scales [T, groups] unless those are in them.

    That is how a format is emulated where no tensor core multiplies it by the weights'. Tokens that are not to be
    quantized go to the top of float16's range instead.
    """
    hold_scales = act_quant.static_scale is None and PER_TOKEN < act_quant.group_size and act_quant.power_of_two
    if hold_scales and dtype == torch.float16:
        return to_16_bits(to_16_bits(x, act_quant, torch.bfloat16)[0], ActQuant(), dtype)
    encoder = {
        "fp8": _store_e4m3_values if hold_scales else _store_e4m3_levels,
        "nvfp4": _store_nvfp4_values,
        "mxfp4": _store_e2m1_values,
        "mxfp8": _store_e4m3_values,
        "int8": _store_int8_levels,
        "none": _store_fp16,
    }[act_quant.format]
    values = x.new_empty(x.shape, dtype=dtype)
    how = ActQuant(power_of_two=True) if act_quant.format == "none" else act_quant
    scales = _quantize(x, how, _Step(encoder, values), beside_sort=beside_sort)
    return values, None if hold_scales else scales
