"""Every planted fault is named, and no honest run is accused."""

import random
from functools import cache

import pytest
import torch

import labkit
from labkit.analysis.layers import whole_layer_limits
from tests.diagnosis.planting import Engine
from tests.golden.cases import CASES

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FAULTS = {
    *("non-finite", "all-zero", "gain", "gate-up-swapped", "nibbles-swapped", "one-global-scale", "no-clamp"),
    *("zero-point-off-by-one", "g-idx-ignored", "clamp-after-silu", "not-renormalized", "shared-expert-missing"),
    *("expert-missing", "rows-dropped"),
}
FORMATS = ("fp16", "fp32", "fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4", "int8")


@cache
def load(case, activations):
    return case.load(activations=activations)


def test_each_fault_is_named_on_the_golden_checkpoints(request):
    """Once a fault has been named, every fifth planting of it is judged, unless --whole-grid asks for all."""
    stride = 1 if request.config.getoption("--whole-grid") else 5
    named, mistaken = set(), []
    for index, case in enumerate(CASES):
        layer, expected = load(case, ("none", "checkpoint")[index % 2]), case.expected()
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


def test_no_false_alarm_in_200_honest_runs():
    alarms, rerouted = [], 0
    for seed in range(200):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        case = CASES[seed % len(CASES)]
        layer = load(case, draw.choice(["none", "checkpoint"]))
        if "bf16" in case.name:
            layer = layer.quantize(draw.choice(FORMATS)).with_activations(draw.choice(["auto", "fp8", "nvfp4"]))
        tokens = draw.choice([1, 3, 16, 40])
        x = torch.randn(tokens, layer.hidden_size)
        x[0, :4] *= draw.choice([1, 30])
        x = x.to(draw.choice(DTYPES))
        input_ids = case.expected()["input_ids"]
        input_ids = None if input_ids is None else input_ids.flatten()[torch.arange(tokens) % input_ids.numel()]
        output = Engine(layer, x, input_ids, sloppy=draw.random() < 0.5).right
        found = labkit.diagnose(layer, x, output, input_ids=input_ids)
        rerouted += len(found.flips)
        if found.fault:
            alarms.append((seed, found))
    assert not alarms
    assert rerouted, "no 16-bit router fell the other way, so that went untested"


@pytest.mark.parametrize(("format", "dtype"), [("int4", torch.bfloat16), ("fp8-block", torch.float16)])
def test_no_false_alarm_on_the_triton_kernels(format, dtype):
    pytest.importorskip("triton")
    (case,) = (case for case in CASES if case.name == "qwen3-bf16-fused")
    layer, x = case.load(activations="auto").quantize(format), case.expected()["x"].to(dtype)
    assert labkit.diagnose(layer, x, layer(x, backend="triton")).fault is None
