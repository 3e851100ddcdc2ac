"""Each kernel here does something that Triton's own interpreter gets wrong or refuses."""

import pytest
import torch

import labkit
from tests.golden.cases import Case

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.newest_triton

N = 256


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def arithmetic(a_ptr, b_ptr, out_ptr, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(a_ptr + at), tl.load(b_ptr + at)
    tl.store(out_ptr + at, a + b)
    tl.store(out_ptr + N + at, a * b)
    tl.store(out_ptr + 2 * N + at, -a)
    tl.store(out_ptr + 3 * N + at, a * 1.5)
    tl.store(out_ptr + 4 * N + at, tl.where(a < b, a, b))
    tl.store(out_ptr + 5 * N + at, tl.maximum(a, b))
    tl.store(out_ptr + 6 * N + at, tl.fma(a, b, a))
    tl.store(out_ptr + 7 * N + at, (at * 3).to(tl.bfloat16))


def test_bfloat16_arithmetic_is_torchs_bit_for_bit():
    a, b, out = normal(N), normal(N, seed=1), torch.zeros(8, N, dtype=torch.bfloat16)
    with labkit.interpret():
        arithmetic[(1,)](a, b, out, N, num_warps=8)
    fused = (a.float() * b.float() + a.float()).bfloat16()
    want = [a + b, a * b, -a, a * 1.5, a.minimum(b), a.maximum(b), fused, (torch.arange(N) * 3).bfloat16()]
    assert torch.equal(out, torch.stack(want))


@triton.jit
def convert(source, target, N: tl.constexpr, MODE: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty, fp_downcast_rounding=MODE))


def converted(values, dtype, mode=None):
    out = torch.zeros(len(values), dtype=dtype)
    with labkit.interpret():
        convert[(1,)](values, out, len(values), mode)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_and_widen_exactly(dtype):
    values = normal(N, dtype=torch.float32)
    values[:4] = torch.tensor([1.97, 1.0625, 1e-39, torch.nan])
    want = values.to(dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(converted(values, dtype).float(), want.float(), **exactly)
    torch.testing.assert_close(converted(want, torch.float32), want.float(), **exactly)


def test_fp8_saturates_and_rtz_truncates():
    assert converted(torch.tensor([1e4, -1e4]), torch.float8_e4m3fn).tolist() == [448, -448]
    values = normal(N, dtype=torch.float32)
    truncated = (values.view(torch.int32) & -0x10000).view(torch.float32)
    assert torch.equal(converted(values, torch.bfloat16, "rtz").float(), truncated)


@triton.jit
def reductions(a_ptr, out_ptr, sorted_ptr, N: tl.constexpr):
    at = tl.arange(0, N)
    a = tl.load(a_ptr + at)
    tl.store(out_ptr, tl.sum(a, 0))
    tl.store(out_ptr + 1, tl.max(a, 0))
    tl.store(out_ptr + 2, tl.argmin(a, 0))
    tl.store(sorted_ptr + at, tl.sort(a))


def test_bfloat16_reductions_and_sorting():
    a, out, in_order = normal(8), torch.zeros(3), torch.zeros(8, dtype=torch.bfloat16)
    with labkit.interpret():
        reductions[(1,)](a, out, in_order, 8)
    assert out.tolist() == [a.sum().item(), a.max().item(), a.argmin().item()]
    assert torch.equal(in_order, a.sort().values)


@triton.autotune([triton.Config({"STEP": 16}), triton.Config({"STEP": 32})], key=["depth"])
@triton.heuristics({"SIDE": lambda arguments: arguments["out"].shape[0]})
@triton.jit
def matmul(a, b, out, depth, negate, SIDE: tl.constexpr, STEP: tl.constexpr):
    side, step = tl.arange(0, SIDE), tl.arange(0, STEP)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, STEP):
        at = side[:, None] * depth + start + step[None, :]
        total = tl.dot(tl.load(a + at), tl.load(b + at).T, total)
    if negate:
        total = -total
    tl.store(out + side[:, None] * SIDE + side[None, :], total)


def test_an_autotuned_dot_with_a_run_time_loop_bound():
    a, b, out = normal(16, 64), normal(16, 64, seed=1), torch.zeros(16, 16)
    with labkit.interpret():
        matmul[lambda meta: [meta["depth"] // 64]](a, b, out, 64, True)
    torch.testing.assert_close(out, -a.float() @ b.float().T)
    assert not matmul.cache, "a GPU would inherit a choice that was never timed"


@triton.jit
def scatter_add(values, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.atomic_add(out + at % 2, tl.load(values + at), mask=at < 7)


def test_bfloat16_atomics_with_repeated_addresses():
    out = torch.zeros(2, dtype=torch.bfloat16)
    with labkit.interpret():
        scatter_add[(2,)](torch.arange(8).bfloat16(), out, 8)
    assert out.tolist() == [24, 18]


def test_a_missing_mask_raises_and_triton_is_left_as_it_was():
    run, load = triton.JITFunction.run, tl.load
    with pytest.raises(Exception, match="outside its tensors"), labkit.interpret():
        convert[(1,)](torch.zeros(N), torch.zeros(N - 1), N, None)
    assert triton.JITFunction.run is run and tl.load is load


def test_our_kernels_still_run_inside():
    logits = normal(4, 8)
    with labkit.interpret():
        ids = labkit.route(logits, 2, backend="triton")[1]
    assert torch.equal(ids, labkit.reference.route(logits, 2)[1])


def test_a_kernel_that_lacks_the_interpreter_is_told_of_it():
    def kernel(x, *others):
        arithmetic[(1,)](x, x, torch.empty(8, 16, dtype=x.dtype), 16)

    check = labkit.check_kernel(kernel, Case("qwen3-bf16").load(), replays=None)
    assert "labkit.interpret()" in check.cases["typical"].problem
