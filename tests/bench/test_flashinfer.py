"""What labkit does around FlashInfer's kernels for thin experts. `test_suite.py` runs the kernels on a GPU."""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from labkit import LabkitError, ops, reference
from labkit.bench import implementations
from labkit.bench.implementations import IMPLEMENTATIONS, Weights


@pytest.mark.parametrize(
    ("name", "format", "sizes", "reason"),
    [
        ("flashinfer-mono", "fp8-block", (512, 8, 2048, 512), "only for E,k,H,I = 256,k,2048,512"),
        ("flashinfer-mono", "fp8-block", (256, 10, 2048, 512), "k up to 8"),
        ("flashinfer-colonels", "bf16", (32, 4, 2880, 2880), "H to be a multiple of 128"),
        ("flashinfer-colonels", "bf16", (8, 2, 256, 192), "I of 128"),
        ("flashinfer-colonels", "fp8-block", (8, 2, 384, 128), "H to be a multiple of 256"),
    ],
)
def test_sizes_that_a_kernel_lacks_are_refused_with_the_reason(name, format, sizes, reason):
    experts, top_k, hidden, inner = sizes
    with torch.device("meta"):
        weights = Weights(torch.empty(experts, 2 * inner, hidden), torch.empty(experts, hidden, inner), top_k)
    with pytest.raises(LabkitError, match=reason):
        IMPLEMENTATIONS[name].build(weights, format)


def test_logits_in_bfloat16_choose_the_same_experts():
    logits = torch.randn(1000, 256, generator=torch.Generator().manual_seed(0))

    def shares(logits):
        best, ids = logits.float().topk(8)
        return torch.zeros(logits.shape).scatter(1, ids, best.softmax(1))

    assert (shares(logits.bfloat16()) - shares(logits)).abs().max() > 0.05
    assert (shares(implementations._in_bfloat16(logits, 8)) - shares(logits)).abs().max() < 0.003


@pytest.mark.parametrize(
    ("rows", "order"), [(1, [0, 4, 1, 5, 2, 6, 3, 7]), (2, [0, 1, 4, 5, 2, 3, 6, 7]), (4, range(8))]
)
def test_gate_and_up_take_turns_in_a_copy(rows, order):
    stack = torch.arange(48).view(2, 8, 3)
    turns = implementations._by_turns(stack, rows)
    assert torch.equal(turns, stack[:, list(order)])
    assert turns.is_contiguous() and turns.data_ptr() != stack.data_ptr()


@dataclass(frozen=True)
class Tactic:
    ms: float
    error: float = 0.0
    fits: bool = True
    variant: str = "bf16"
    block_m: int = 8

    def supports_shape(self, hidden, inner, gated):
        return True


@pytest.fixture
def launches(monkeypatch):
    """The tactics launched by each of two copies of a layer, with stand-ins for FlashInfer and vLLM."""
    seeded = torch.Generator().manual_seed(0)
    w1, w2, x, logits = (
        torch.randn(each, generator=seeded) for each in [(4, 256, 128), (4, 128, 128), (3, 128), (3, 4)]
    )
    weights, x = Weights(w1.bfloat16(), w2.bfloat16(), 2), x.bfloat16()
    want = reference.fused_moe(x, weights.w1, weights.w2, logits, 2, renormalize=True)
    launched = []

    def launch(tactic, activation, x, w1, w2, tables, shares, out):
        launched.append(tactic)
        out.copy_(want * (1 + tactic.error))
        return tactic.fits

    runtime = SimpleNamespace(launch=launch, precompile_kernels=lambda *_: None)
    for module, name, value in [
        ("flashinfer.fused_moe.backends.colonels", "runtime", runtime),
        ("vllm.model_executor.layers.fused_moe.moe_align_block_size", "moe_align_block_size", lambda *_, **__: ()),
        ("vllm.model_executor.layers.quantization.utils.fp8_utils", "per_token_group_quant_fp8", print),
    ]:
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{name: value}))
    monkeypatch.setattr(implementations, "find_spec", lambda module: True)
    monkeypatch.setattr(implementations, "_vllm_router", lambda top_k: lambda x, logits: ops.route(logits, top_k))
    monkeypatch.setattr(implementations, "flusher", lambda device: None)
    monkeypatch.setattr(implementations, "_cold_ms", lambda call, flush: call.args[0].ms)
    monkeypatch.setattr(implementations, "_chosen_tactics", {})

    def run(tactics):
        monkeypatch.setattr(implementations, "_colonels_tactics", lambda format: tactics)
        for _ in range(2):
            launched.clear()
            IMPLEMENTATIONS["flashinfer-colonels"].build(weights, "bf16")(x, logits)
            yield list(launched)

    return run


@pytest.mark.parametrize(
    ("best", "others"),
    [
        (Tactic(2), [Tactic(3), Tactic(1, error=0.02), Tactic(1, fits=False), Tactic(1, block_m=128)]),
        (Tactic(2, error=0.02), [Tactic(1, error=0.04)]),
    ],
    ids=["the fastest that is right", "or else the closest"],
)
def test_colonels_is_tuned_once_for_all_copies(launches, best, others):
    first, second = launches([*others, best])
    assert (first[-1], second) == (best, [best])


def test_colonels_says_when_no_tactic_fits(launches):
    with pytest.raises(LabkitError, match="none of its tiles fits"):
        list(launches([Tactic(1, fits=False)]))


def test_colonels_names_the_release_that_has_it(launches, monkeypatch):
    monkeypatch.setattr(implementations, "find_spec", lambda module: None)
    with pytest.raises(LabkitError, match=r"install 0\.7\.8"):
        list(launches([]))


@pytest.mark.parametrize(
    ("failed", "tuned", "refused"),
    [([], [], None), (["gemm1"], ["gemm1", "gemm2"], None), (["gemm1", "gemm2"], ["gemm1"], "gemm2")],
    ids=["found in its cache", "some tactics fail", "all of one GEMM's fail"],
)
def test_flashinfer_is_not_timed_untuned(monkeypatch, failed, tuned, refused):
    tuner = SimpleNamespace()

    def record(failed=(), tuned=()):
        counts = {"failed_profiling_count": failed, "tuned_op_successful_configs": tuned}
        tuner.stats = SimpleNamespace(**{name: dict.fromkeys(ops, 1) for name, ops in counts.items()})

    @contextmanager
    def autotune(mode, tuning_buckets):
        yield
        record([*tuner.stats.failed_profiling_count, *failed], [*tuner.stats.tuned_op_successful_configs, *tuned])

    tuner.reset_statistics = record
    record(["gemm1"], ["gemm2"])  # at an earlier point
    module = SimpleNamespace(AutoTuner=SimpleNamespace(get=lambda: tuner), autotune=autotune)
    monkeypatch.setitem(sys.modules, "flashinfer.autotuner", module)
    run, x = implementations._autotuned(torch.add), torch.ones(3)
    with pytest.raises(LabkitError, match=f"no tactic of {refused}") if refused else nullcontext():
        assert torch.equal(run(x, x), 2 * x)
