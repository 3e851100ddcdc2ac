"""The clock is a fake one here: these tests check the arithmetic and the method, never how long anything takes."""

from contextlib import nullcontext

import pytest
import torch

import labkit
from labkit.bench import timing

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_median_and_spread_leave_out_the_warm_up(monkeypatch):
    now = 0.0
    durations = iter([9.0, 0.03, 0.01, 0.02, 0.015, 0.05])  # the last one exhausts the budget

    def work():
        nonlocal now
        now += next(durations)
        return torch.zeros(1)

    monkeypatch.setattr(timing, "perf_counter", lambda: now)
    found = labkit.time(work)
    assert (found.median_us, found.spread_us) == pytest.approx((20_000, 15_000))
    assert found.method == "wall-clock"


def test_autograd_is_off():
    seen = set()
    labkit.time(lambda: seen.add(torch.is_grad_enabled()), device="cpu")
    assert seen == {False}


def test_a_result_in_place_of_a_function_is_named():
    with pytest.raises(labkit.LabkitError, match="fn is a Tensor"):
        labkit.time(torch.zeros(1))


def test_the_functions_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        labkit.time(lambda: 1 / 0)


@pytest.mark.gpu
@needs_gpu
def test_methods_on_a_gpu():
    x = torch.ones(1024, device="cuda")
    assert labkit.time(lambda: x * 2).method == "cuda-graph"
    assert labkit.time(lambda: x * 2, graph=False).method == "eager"
    assert labkit.time(lambda: sum(range(10))).method == "wall-clock"


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()])
def test_a_call_that_cannot_be_captured_is_eager_and_leaves_the_gpu_usable(wait):
    x = torch.ones(1024, device="cuda")
    stream = torch.cuda.current_stream()
    found = labkit.time(lambda: (x * 2, wait(x)))
    assert found.method == "eager"
    assert "could not be captured" in repr(found)
    assert torch.cuda.current_stream() == stream
    assert torch.randn(8, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    assert labkit.time(lambda: x * 2).method == "cuda-graph"


@pytest.mark.parametrize(
    ("samples", "doubted"), [([0, 0, 0, 0, 90], True), ([0, 5, 30, 80, 90], True), ([9, 10], False)]
)
def test_a_time_that_other_work_on_the_gpu_swamped_says_so(samples, doubted):
    assert ("another program" in repr(timing._summarize(samples, "cuda-graph"))) == doubted


@pytest.mark.parametrize(("swamped", "method"), [(1, "cuda-graph"), (3, "eager")])
def test_a_swamped_time_is_taken_again_and_never_returned(swamped, method, monkeypatch):
    attempts = iter([[0, 0, 0, 0, 90]] * swamped + [[9, 10]])
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(timing, "_device_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(timing, "flusher", lambda _: None)
    monkeypatch.setattr(timing, "_replay", lambda *_: next(attempts))
    monkeypatch.setattr(timing, "_sample", lambda *_, **__: [20, 21])
    found = labkit.time(lambda: None)
    assert found.method == method and found.median_us > 0
