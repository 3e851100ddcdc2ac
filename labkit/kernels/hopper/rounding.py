"""The streaming GEMM's own rounding of a few tokens to FP8, with the quantizer's codes.

Every program repeats that work, which for the narrowest tile costs less than a launch.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..quantizers import round_units_to_fp8
from ..triton_compat import barrier
from . import FP8_GROUP
from .dots import sums_layout
from .ring import IN_ORDER, SWIZZLE_BYTES, THREADS

_GROUP = gl.constexpr(FP8_GROUP)


@gluon.constexpr_function
def _one_run_each(tokens: int, columns: int) -> gl.BlockedLayout:
    """A thread's values all lie in one group, so it works out just one scale."""
    lanes = THREADS.value // tokens
    return gl.BlockedLayout([1, columns // lanes], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def round_tokens(staged: "Any") -> gl.tuple:
    """Codes in shared memory, [tokens, columns], and for each group of columns the scales, [1, tokens]."""
    TOKENS: gl.constexpr = staged.shape[0]
    COLUMNS: gl.constexpr = staged.shape[1]
    GROUPS: gl.constexpr = COLUMNS // _GROUP
    values = staged.load(_one_run_each(TOKENS, COLUMNS)).to(gl.float32)
    codes, scales = round_units_to_fp8(values.reshape(TOKENS * GROUPS, _GROUP))
    codes = codes.to(gl.float8e4nv, bitcast=True).reshape(TOKENS, COLUMNS)
    scales = scales.reshape(TOKENS, GROUPS).permute(1, 0).reshape(GROUPS * TOKENS)

    barrier()  # every warp has finished the dots that read the step before's codes
    shared_codes = gl.allocate_shared_memory(codes.dtype, codes.shape, gl.NVMMASharedLayout(SWIZZLE_BYTES, 8), codes)
    shared_scales = gl.allocate_shared_memory(gl.float32, scales.shape, IN_ORDER, scales)
    fence_async_shared()  # an MMA has a view of shared memory of its own
    barrier()
    BESIDE_SUMS: gl.constexpr = gl.SliceLayout(0, sums_layout(TOKENS, gl.float8e4nv))
    by_group: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        by_group = by_group + (shared_scales.slice(group * TOKENS, TOKENS).load(BESIDE_SUMS)[None, :],)
    return shared_codes, by_group
