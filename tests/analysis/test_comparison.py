import math

import numpy as np
import pytest
import torch

import labkit
from labkit import LabkitError, compare


def rows_off_by(errors, width=8):
    """A pair whose rows have exactly these relative errors."""
    want = torch.ones(len(errors), width, dtype=torch.float64)
    return want * (1 + torch.tensor(errors, dtype=torch.float64)[:, None]), want


def test_figures_worked_out_by_hand():
    found = compare(torch.tensor([[3.0, 5.0], [0.0, 10.0]]), torch.tensor([[3.0, 4.0], [0.0, 12.0]]))
    assert found.rel_l2 == pytest.approx(math.sqrt(5) / 13)
    assert found.gain == pytest.approx(149 / 169)
    assert found.cosine == pytest.approx(149 / (13 * math.sqrt(134)))
    assert found.mse == 5 / 4
    assert found.mean_abs_ratio == pytest.approx(3 / 19)
    assert found.max_abs == 2
    assert found.nonfinite == 0
    assert found.row_errors.tolist() == pytest.approx([1 / 5, 1 / 6])
    assert found.median_row == pytest.approx(11 / 60)


def test_many_chunks_and_leading_dimensions_agree_with_numpy():
    got, want = torch.randn(2, 3, 700, 511, generator=torch.Generator().manual_seed(0)).transpose(1, 2)
    miss = got.double().numpy() - want.double().numpy()
    expected = np.linalg.norm(miss, axis=-1) / np.linalg.norm(want.double().numpy(), axis=-1)
    np.testing.assert_allclose(compare(got, want).row_errors, expected.ravel(), rtol=1e-12)


def test_sums_do_not_overflow_float32():
    want = torch.full((4, 4), 1e30)
    assert compare(2 * want, want).rel_l2 == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "whole", "worst_row"),
    [
        ({"dtype": torch.float32}, 1e-5, 1e-4),
        ({"dtype": torch.float32, "backend": "torch"}, 1e-5, 1e-4),
        ({"dtype": torch.float16}, 1e-3, 3e-3),
        ({"dtype": torch.float16, "integer_weights": True}, 1e-3, 3e-3),
        ({"dtype": torch.float16, "backend": "torch"}, 2.5e-3, 7.5e-3),
        ({"dtype": torch.bfloat16}, 6e-3, 2e-2),
        ({"dtype": torch.bfloat16, "integer_weights": True}, 8e-3, 2e-2),
        ({"dtype": torch.bfloat16, "backend": "torch"}, 1.5e-2, 5e-2),
        ({"dtype": torch.float32, "activations": "fp8"}, 2e-2, 0.15),
        ({"dtype": torch.bfloat16, "activations": "fp8", "backend": "torch"}, 2e-2, 0.15),
        ({"dtype": torch.bfloat16, "activations": "NVFP4"}, 4e-2, 0.3),
    ],
)
def test_each_limit_from_both_sides(options, whole, worst_row):
    compare(*rows_off_by([0.99 * whole] * 4)).check(**options)
    with pytest.raises(LabkitError, match="whole output"):
        compare(*rows_off_by([1.01 * whole] * 4)).check(**options)
    compare(*rows_off_by([0.0] * 999 + [0.99 * worst_row])).check(**options)
    with pytest.raises(LabkitError, match=r"^worst row.*row 999"):
        compare(*rows_off_by([0.0] * 999 + [1.01 * worst_row])).check(**options)


@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
def test_the_median_is_held_from_16_rows(activations):
    options = {"dtype": torch.bfloat16, "activations": activations}
    compare(*rows_off_by([6.1e-3] * 15)).check(**options)
    compare(*rows_off_by([5.9e-3] * 16)).check(**options)
    with pytest.raises(LabkitError, match="median row"):
        compare(*rows_off_by([6.1e-3] * 16)).check(**options)


def test_the_limit_follows_gots_dtype():
    want = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    compare(want.bfloat16(), want).check()
    with pytest.raises(LabkitError):
        compare(want.bfloat16().float(), want).check()


def test_values_that_underflow_pass_by_the_smallest_step_but_zeros_for_small_values_do_not():
    want = torch.full((4, 8), 2e-8)
    compare(want.half(), want).check()
    with pytest.raises(LabkitError, match="gain is 0"):
        compare(torch.zeros(4, 8).half(), torch.full((4, 8), 1e-6)).check()


def test_a_row_that_should_be_zero_is_judged_by_the_smallest_step_alone():
    want = torch.ones(3, 8)
    want[1] = 0
    got = want.half()
    got[1, 5] = 2**-24
    compare(got, want).check()
    got[1, 5] = 2**-23
    with pytest.raises(LabkitError, match=r"should be zero.*row 1, column 5"):
        compare(got, want).check()


def test_zero_rows_do_not_flatter_the_median():
    got, want = rows_off_by([0.1] * 5)
    got[:3] = want[:3] = 0
    assert compare(got, want).median_row == pytest.approx(0.1)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_value_fails_and_is_located(bad):
    want = torch.ones(2, 3, 4)
    got = want.clone()
    got[1, 2, 0] = bad
    found = compare(got, want)
    assert (found.nonfinite, found.median_row, math.isfinite(found.rel_l2)) == (1, 0, False)
    with pytest.raises(LabkitError, match=r"row \[1, 2\]; want has none"):
        found.check()
    with pytest.raises(LabkitError, match="1 of them in want"):
        compare(got, got).check()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0,)])
def test_no_data_never_passes(shape):
    found = compare(torch.zeros(shape), torch.zeros(shape))
    assert "no data" in repr(found)
    assert all(math.isnan(getattr(found, name)) for name in ("rel_l2", "median_row", "mse", "max_abs", "cosine"))
    with pytest.raises(LabkitError, match="no data"):
        found.check()


def test_it_says_when_one_row_dominates():
    want = torch.ones(101, 4)
    assert compare(want, want).dominance == ""
    want[7] = 70  # 4900 of 5000
    assert "Row 7 holds 98% of the energy" in repr(compare(want, want))
    want[2] = 60
    assert compare(want, want).dominance.startswith("Rows 2, 7 hold")


def test_bad_arguments_are_named():
    with pytest.raises(LabkitError, match=r"\[2, 3\] and want \[3\]"):
        compare(torch.ones(2, 3), torch.ones(3))
    with pytest.raises(LabkitError, match="got is a QuantizedTensor"):
        compare(labkit.quantize(torch.ones(2, 16), "nvfp4"), torch.ones(2, 16))
    with pytest.raises(LabkitError, match="activations"):
        compare(torch.ones(2), torch.ones(2)).check(activations="int3")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_huge_output_needs_little_memory():
    want = torch.ones(131072, 5120, device="cuda")
    got = want.bfloat16()
    got[-1] = 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert compare(got, want).rel_l2 == pytest.approx(131072**-0.5)
    assert torch.cuda.max_memory_allocated() - before < 2**30


def test_an_error_that_cannot_be_computed_does_not_pass():
    want = torch.full((2, 4), 1e200, dtype=torch.float64)  # its squares overflow
    with pytest.raises(labkit.LabkitError):
        labkit.compare(2 * want, want).check(dtype=torch.float32)
