"""Every dot, narrowing cast and PTX snippet, each beside its branch for the interpreter.

The interpreter has no PTX, does BF16 arithmetic on the raw bits, truncates where it should round to BF16, and
misrounds to e4m3. Its branches therefore compute in float32 and round with integer arithmetic.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..formats import nvfp4
from .launch import current_card
from .triton_compat import own_copy

MAGNITUDE_BITS = tl.constexpr(0x7FFF_FFFF)  # of a float32
INFINITY = tl.constexpr(float("inf"))
FP4_BLOCK = tl.constexpr(nvfp4.BLOCK)
LINE_BYTES = tl.constexpr(128)  # of L2

_E4M3_NAN = tl.constexpr(0x7F)
_E4M3_MAX = tl.constexpr(448.0)
_E4M3_SMALLEST_NORMAL = tl.constexpr(2.0**-6)

# Two values at a time, by way of float32. The compiler would convert each directly, in eight times an FMA's time.
_FP16_TO_BF16 = tl.constexpr("""{
    .reg .b16 low, high; .reg .f32 first, second;
    mov.b32 {low, high}, $1; cvt.f32.f16 first, low; cvt.f32.f16 second, high;
    cvt.rn.bf16x2.f32 $0, second, first;
}""")
_BF16_TO_FP16 = tl.constexpr("""{
    .reg .b32 first, second;
    shl.b32 first, $1, 16; and.b32 second, $1, 0xFFFF0000;
    cvt.rn.f16x2.f32 $0, second, first;
}""")


@triton.constexpr_function
def _interpreted() -> bool:
    return current_card().interpreted


@triton.constexpr_function
def _compiled_for(lowest: int, highest: int = 999) -> bool:
    card = current_card()
    return not card.interpreted and lowest <= card.capability <= highest


@triton.constexpr_function
def leading_power_of_two(width: int) -> int:
    return 1 << (width.bit_length() - 1)


@triton.jit
def follow_previous_kernel() -> None:
    """Wait for the kernel before, which may still be running if this one was launched with PDL. The next may start."""
    if _compiled_for(90):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def follow_previous_kernel_with_next() -> None:
    """As above, but the next may start at once. For a short kernel, which would not cover that one's start."""
    if _compiled_for(90):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def start_beside_previous_kernel() -> None:
    """For a kernel that needs nothing from the one before, if that one has itself waited for all that came earlier."""
    if _compiled_for(90):
        gdc_launch_dependents()
        forget_loads()


@triton.jit
def is_last_program() -> tl.tensor:
    """If others do not wait for the previous kernel, this one must, or its kernel could end before that one."""
    return tl.program_id(0) == tl.num_programs(0) - 1


@triton.jit
def end_after_previous_kernel() -> None:
    """So that the next kernel, in waiting for this one, waits for both."""
    if _compiled_for(90) and is_last_program():
        gdc_wait()


@triton.jit
def forget_loads() -> None:
    """Empty L1, whose lines may be older than what another SM has published. For code that has not waited."""
    if _compiled_for(90):
        tl.inline_asm_elementwise("fence.acquire.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_into_l2(pointers: tl.tensor) -> None:
    """Safe before the wait for the previous kernel, since L2 is where that one's stores go."""
    if _compiled_for(90):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def discard_lines(starts: tl.tensor, wanted: tl.tensor) -> None:
    """Let L2 drop these lines without writing them to DRAM, once the program's loads are done. They then hold junk."""
    if _compiled_for(90, 90):
        tl.debug_barrier()
        code: tl.constexpr = "{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; @wanted discard.global.L2 [$1], 128; }"
        tl.inline_asm_elementwise(code, "=r,l,r", [starts, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, in float32."""
    if _interpreted():
        return tl.dot(cast(a, tl.float32), cast(b, tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        # On Hopper, three products of TF32 terms take a quarter of the time of FMAs, and have half their error.
        return tl.dot(a, b, total, input_precision="tf32x3" if _compiled_for(90, 90) else "ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def dot_fp4(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a @ b.T on Blackwell. Each is bytes: pairs of codes, and block scales. The interpreter's own is wrong."""
    if _interpreted():
        return dot(decode_nvfp4(a[0], a[1]), decode_nvfp4(b[0], b[1]).T, total)
    else:
        a_scales = a[1].to(tl.float8e4nv, bitcast=True)
        b_scales = own_copy(b[1]).to(tl.float8e4nv, bitcast=True)
        return tl.dot_scaled(a[0], a_scales, "e2m1", b[0].T, b_scales, "e2m1", total)


# Hopper's dots run in the background, and Triton 3.6 lets the next step of a loop overwrite operand registers that
# one is still reading. A loop whose weights pass through registers must finish or drain its dots in every step.


@triton.jit
def finish_dot(total: tl.tensor) -> tl.tensor:
    """Touch a dot's result, so that Triton issues the step's MMAs as one batch and waits for it."""
    if _compiled_for(90, 90):
        return tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=True, pack=1)
    else:
        return total


@triton.jit
def drain_dots(WANTED: tl.constexpr) -> None:
    """Wait for earlier steps' MMAs. Triton then goes on to overlap this step's dequantization with its own.

    LLVM may move arithmetic ahead of the wait, but not a load. So every weight must depend on a load that follows it.
    """
    if WANTED and _compiled_for(90, 90):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Have the sum done here. LLVM would put it off until after the next dot, which then needs registers of its own."""
    return tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=False, pack=1)


@triton.jit
def mask_or(word: tl.tensor, MASK: tl.constexpr, other: tl.tensor) -> tl.tensor:
    """word & MASK | other. Left alone, the compiler spends two instructions on it."""
    if _interpreted():
        return word & MASK | other
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [word, MASK, other], tl.uint32, is_pure=True, pack=1)


@triton.jit
def blend(word: tl.tensor, MASK: tl.constexpr, other: tl.tensor) -> tl.tensor:
    """The bits of `word` under MASK, and the rest of `other`. Likewise."""
    if _interpreted():
        return other ^ (word ^ other) & MASK
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE2;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [word, MASK, other], tl.uint32, is_pure=True, pack=1)


@triton.jit
def halves(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats in each word, low one first, on a new last axis. Integer casts would add shuffles."""
    if _interpreted():
        return tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        code: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        low, high = tl.inline_asm_elementwise(code, "=h,=h,r", [word], (tl.uint16, tl.uint16), is_pure=True, pack=1)
        return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def quarters(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The four 8-bit floats in each word, lowest first, on two new last axes."""
    even = tl.join(word.to(tl.uint8), (word >> 16).to(tl.uint8))
    odd = tl.join((word >> 8).to(tl.uint8), (word >> 24).to(tl.uint8))
    return tl.join(even, odd).to(DTYPE, bitcast=True)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Four of the two words' eight bytes. The lowest four nibbles of `picks` say which, and each is under 8."""
    if _interpreted():
        picked = tl.zeros_like(low)
        for i in tl.static_range(4):
            pick = picks >> 4 * i & 7
            picked |= (tl.where(pick < 4, low, high) >> pick % 4 * 8 & 0xFF) << 8 * i
        return picked
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, picks], tl.uint32, is_pure=True, pack=1)


@triton.jit
def byte_distances(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """|a - b| in each byte of the words."""
    if _interpreted():
        distances = tl.zeros_like(a)
        for shift in tl.static_range(0, 32, 8):
            difference = (a >> shift & 0xFF).to(tl.int32) - (b >> shift & 0xFF).to(tl.int32)
            distances |= tl.abs(difference).to(tl.uint32) << shift
        return distances
    else:
        code: tl.constexpr = "{ .reg .b32 unused; mov.b32 unused, 0; vabsdiff4.u32.u32.u32 $0, $1, $2, unused; }"
        return tl.inline_asm_elementwise(code, "=r,r,r", [a, b], tl.uint32, is_pure=True, pack=1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b in their own dtype."""
    if _interpreted():
        return cast(cast(a, tl.float32) * cast(b, tl.float32), a.dtype)
    else:
        return a * b


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once to their own dtype. The interpreter rounds the sum to float64 first."""
    if _interpreted():
        exact_product = cast(a, tl.float32).to(tl.float64) * cast(b, tl.float32).to(tl.float64)
        return cast((exact_product + cast(c, tl.float32)).to(tl.float32), a.dtype)
    else:
        return tl.fma(a, b, c)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a - b in their own dtype."""
    if _interpreted():
        return cast(cast(a, tl.float32) - cast(b, tl.float32), a.dtype)
    else:
        return a - b


@triton.jit
def subtract_from_halves(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """From both of a word's float16 halves, the float16 that has these bits."""
    if _interpreted():
        constant = tl.cast(BITS, tl.uint16).to(tl.float16, bitcast=True)
        low, high = (halves(word, tl.float16) - constant).to(tl.uint16, bitcast=True).to(tl.uint32).split()
        return low | high << 16
    else:
        code: tl.constexpr = "sub.f16x2 $0, $1, $2;"
        return tl.inline_asm_elementwise(code, "=r,r,r", [word, BITS * 0x1_0001], tl.uint32, is_pure=True, pack=1)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """1 / values to within one step of float32, if both are normal. A division spends five more instructions."""
    if _interpreted():
        return 1 / values
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [values], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def quick_tanh(values: tl.tensor) -> tl.tensor:
    """One instruction, for which PTX promises a relative error of 2^-11."""
    if _interpreted():
        return (2 / (1 + tl.exp(-2 * values.to(tl.float64))) - 1).to(tl.float32)
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [values], tl.float32, is_pure=True, pack=1)


@triton.jit
def cast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert between floats, rounding to nearest even."""
    if values.dtype == DTYPE:
        return values
    elif not _interpreted():
        if values.dtype == tl.float16 and DTYPE == tl.bfloat16:
            return tl.inline_asm_elementwise(_FP16_TO_BF16, "=r,r", [values], tl.bfloat16, is_pure=True, pack=2)
        elif values.dtype == tl.bfloat16 and DTYPE == tl.float16:
            return tl.inline_asm_elementwise(_BF16_TO_FP16, "=r,r", [values], tl.float16, is_pure=True, pack=2)
        else:
            return values.to(DTYPE)
    elif values.dtype == tl.float8e4nv:
        return cast(decode_e4m3(values.to(tl.uint8, bitcast=True)), DTYPE)
    elif values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return cast(bits.to(tl.float32, bitcast=True), DTYPE)
    elif DTYPE == tl.bfloat16:
        wide = values.to(tl.float32)
        rounded = _round_away_bits(wide.to(tl.uint32, bitcast=True), 16)
        BF16_NAN: tl.constexpr = 0x7FC0
        return tl.where(wide == wide, rounded, BF16_NAN).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def _round_away_bits(bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """bits / 2^COUNT, to nearest even."""
    JUST_UNDER_HALF: tl.constexpr = (1 << (COUNT - 1)) - 1
    return (bits + JUST_UNDER_HALF + (bits >> COUNT & 1)) >> COUNT


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to float16, which holds every e4m3 value. They travel as bytes because sm_80 rejects the type."""
    if _compiled_for(89):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        magnitude = bits & 0x7F
        FP16_NAN: tl.constexpr = 0x7E00
        moved = tl.where(magnitude == _E4M3_NAN, FP16_NAN, magnitude << 7 | (bits & 0x80) << 8)
        BIAS_DIFFERENCE: tl.constexpr = 2.0**8
        return moved.to(tl.uint16).to(tl.float16, bitcast=True) * BIAS_DIFFERENCE


@triton.jit
def decode_nvfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes [rows, K / 2] and [rows, K / 16] to each code times its block scale, which float16 holds exactly."""
    ROWS: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    codes = tl.join(pairs & 0xF, pairs >> 4).to(tl.uint16).reshape(ROWS, BLOCKS, FP4_BLOCK)
    BIAS_DIFFERENCE: tl.constexpr = 2.0**14
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True) * BIAS_DIFFERENCE
    return (values * decode_e4m3(scales)[:, :, None]).reshape(ROWS, BLOCKS * FP4_BLOCK)


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """float32 to bytes: to nearest even, saturating. The caller turns infinities to NaN, lest they pass for 448."""
    if _compiled_for(90):
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.abs(values)
        clipped = tl.minimum(size, _E4M3_MAX)
        EXPONENT_BIASES: tl.constexpr = (127 - 7) << 3
        normal = _round_away_bits(clipped.to(tl.uint32, bitcast=True), 20) - EXPONENT_BIASES
        # Adding 2^14, whose last bit is worth e4m3's smallest step, makes the adder count those steps.
        subnormal = (clipped + 2.0**14).to(tl.uint32, bitcast=True) & 0xF
        sign = values.to(tl.uint32, bitcast=True) >> 24 & 0x80
        codes = (tl.where(clipped < _E4M3_SMALLEST_NORMAL, subnormal, normal) | sign).to(tl.uint8)
        return tl.where(size < INFINITY, codes, _E4M3_NAN).to(tl.uint8)
