"""How a warpgroup holds the operands and sums of weights @ tokens.T, for 64 rows of weights."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

_MMA_DEPTH_BITS = 256


@gluon.constexpr_function
def sums_layout(pairs: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """For operands of this dtype."""
    depth = _MMA_DEPTH_BITS // dtype.primitive_bitwidth
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, pairs, depth])


@gluon.constexpr_function
def operand_layout(pairs: int) -> gl.DotOperandLayout:
    """Of 16-bit weights. The same registers for any number of pairs, but Triton tells them apart."""
    return gl.DotOperandLayout(0, sums_layout(pairs, gl.bfloat16), k_width=2)


@gluon.jit
def finished(started: gl.tuple) -> gl.tuple:
    sums = warpgroup_mma_wait(0, deps=started)
    return (sums,) if len(started) == 1 else sums
