"""Every planted fault is named, and no correct run is accused."""

import pytest
import torch

import labkit
from labkit.analysis import whole_layer_limits
from tests.benchmarks.false_alarms import DTYPES, judged, load
from tests.diagnosis.planting import Engine
from tests.golden.cases import CASES, Case

FAULTS = {
    *("non-finite", "all-zero", "gain", "gate-up-swapped", "nibbles-swapped", "one-global-scale", "no-clamp"),
    *("zero-point-off-by-one", "g-idx-ignored", "clamp-after-silu", "not-renormalized", "shared-expert-missing"),
    *("expert-missing", "rows-dropped"),
}


def test_each_fault_is_named_on_the_golden_checkpoints(request):
    """Once a fault has been named, every eleventh planting of it is judged, unless --whole-grid asks for all."""
    stride = 1 if request.config.getoption("--whole-grid") else 11
    named, mistaken = set(), []
    for index, case in enumerate(CASES):
        layer, expected = load(case, ("none", "checkpoint")[index % 2], "cpu"), case.expected()
        x = expected["x"].to(DTYPES[index % 3])
        if x.dtype == torch.float32:
            x = x * 1.001  # so that it is no widened bfloat16
        engine = Engine(layer, x, expected["input_ids"], sloppy=index % 4 < 2)
        limit = whole_layer_limits(layer, x.dtype).whole
        for count, (fault, part, output) in enumerate(engine.faults(), index):
            fault = fault if output.isfinite().all() else "non-finite"  # an inverted scale overflows float16
            if labkit.compare(output, engine.right).rel_l2 <= 3 * limit:
                continue
            if fault in named and count % stride:
                continue
            found = labkit.diagnose(layer, x, output, input_ids=expected["input_ids"])
            named.add(found.fault)
            if found.fault != fault or found.part not in (None, part):
                mistaken.append((case.name, fault, part, found.fault, found.part))
    assert not mistaken
    assert named == FAULTS


def test_no_false_alarm_in_a_sample_of_right_outputs():
    assert [(seed, found) for seed in range(0, 76, 3) for _, found in [judged(seed)] if not found] == []


def test_a_router_in_16_bits_may_take_other_experts():
    layer = Case("qwen3-bf16").load()
    x = torch.randn(1000, layer.hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = labkit.diagnose(layer, x, Engine(layer, x, None, sloppy=True).right)
    assert found and found.flips


@pytest.mark.parametrize(("format", "dtype"), [("int4", torch.bfloat16), ("fp8-block", torch.float16)])
def test_no_false_alarm_on_the_triton_kernels(format, dtype):
    pytest.importorskip("triton")
    (case,) = (case for case in CASES if case.name == "qwen3-bf16-fused")
    layer, x = case.load(activations="auto").quantize(format), case.expected()["x"].to(dtype)
    assert labkit.diagnose(layer, x, layer(x, backend="triton")).fault is None
