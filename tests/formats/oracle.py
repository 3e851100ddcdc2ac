"""The number formats from their definitions, one value at a time. Nothing here comes from labkit."""

import bisect
import math

import numpy as np
import torch
from hypothesis import settings

F32 = np.float32
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
# The bytes 0 to 126: four bits of exponent with a bias of 7, and three of mantissa. 127 is NaN.
E4M3 = [(byte % 8) / 8 * 2**-6 if byte < 8 else (1 + byte % 8 / 8) * 2.0 ** (byte // 8 - 7) for byte in range(127)]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def nearest(grid, value):
    """The place in a rising grid that is nearest to |value|. A tie goes to the even place."""
    size = abs(float(value))
    above = min(bisect.bisect_left(grid, size), len(grid) - 1)
    return min({max(above - 1, 0), above}, key=lambda place: (abs(grid[place] - min(size, grid[-1])), place % 2))


def e2m1(value):
    return F32(math.copysign(E2M1[nearest(E2M1[:8], value)], value))


def e4m3(value):
    return F32(math.copysign(E4M3[nearest(E4M3, value)], value))


def amax(values):
    return max(F32(np.abs(values).max()), F32(1e-10))


def fp8(matrix, block, scale=None, power_of_two=False):
    """What a float32 matrix becomes, with `scale` or else each block's own."""
    out = np.zeros_like(matrix)
    for (row, column), value in np.ndenumerate(matrix):
        top, left = row - row % block[0], column - column % block[1]
        step = F32(scale) if scale else amax(matrix[top : top + block[0], left : left + block[1]]) / F32(448)
        step = F32(2.0 ** math.ceil(math.log2(step))) if power_of_two else step
        out[row, column] = e4m3(value / step) * step
    return out


def nvfp4(matrix, global_scale=None):
    outer = F32(global_scale) if global_scale else amax(matrix) / F32(2688)
    out = np.zeros_like(matrix)
    for block, target in zip(matrix.reshape(-1, 16), out.reshape(-1, 16), strict=True):
        scale = e4m3(np.abs(block).max() / (F32(6) * outer))
        if scale:
            target[:] = [e2m1(value / (scale * outer)) * scale * outer for value in block]
    return out


def mxfp4(matrix):
    out = np.zeros_like(matrix)
    for block, target in zip(matrix.reshape(-1, 32), out.reshape(-1, 32), strict=True):
        scale = F32(2.0 ** math.ceil(math.log2(amax(block) / 6)))
        target[:] = [e2m1(value / scale) * scale for value in block]
    return out


def integer(matrix, bits, groups, symmetric):
    """`groups` has each column's group."""
    top = 2**bits - 1
    out = np.zeros_like(matrix)
    for row, target in zip(matrix, out, strict=True):
        for group in set(groups):
            columns = [column for column, its in enumerate(groups) if its == group]
            low, high = min(row[columns].min(), F32(0)), max(row[columns].max(), F32(0))
            step = max(2 * max(high, -low) if symmetric else high - low, F32(2e-10)) / F32(top)
            zero = 2 ** (bits - 1) if symmetric else min(round(-low / step), top)
            target[columns] = [F32(min(max(round(v / step) + zero, 0), top) - zero) * step for v in row[columns]]
    return out


def words(fields, bits):
    """Unsigned fields as signed 32-bit words, the first in the lowest bits."""
    runs = [fields[start : start + 32 // bits] for start in range(0, len(fields), 32 // bits)]
    unsigned = [sum(field << bits * place for place, field in enumerate(run)) for run in runs]
    return [word - 2**32 * (word >= 2**31) for word in unsigned]


def random(*shape, seed=0):
    """Heavy-tailed float32, so that blocks differ in scale."""
    return torch.from_numpy(np.random.default_rng(seed).standard_t(3, shape).astype(F32))


def as_e4m3(bytes):
    return torch.tensor(bytes, dtype=torch.uint8).view(torch.float8_e4m3fn)


def as_bytes(tensor):
    return tensor.flatten().contiguous().view(torch.uint8).tolist()


def described(parts):
    """Parts in a form that == compares bit for bit."""
    return {
        name: (part.dtype, part.shape, as_bytes(part)) if isinstance(part, torch.Tensor) else part
        for name, part in parts.items()
    }
