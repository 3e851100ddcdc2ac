import math

import pytest
import torch

import labkit
from labkit import notebook, views
from labkit.notebook.latency import Choices
from labkit.records import Point, Sweep, Timing
from tests.golden.cases import Case, relative_error

CASE = Case("qwen3-bf16")


@pytest.fixture(scope="module")
def setting():
    original = CASE.load()
    x = CASE.expected()["x"]
    return original, x, original.reference.route(x)


def test_each_step_is_measured_against_the_one_before(setting):
    original, x, routing = setting
    weight_only = original.quantize("nvfp4")
    rounded = weight_only.with_activations("nvfp4")
    outputs = [layer.reference.routed(x, *routing) for layer in (original, weight_only, rounded)]
    outputs.append(rounded.routed(x, *routing))
    budget = notebook.error_budget(rounded, x, routing, original=original)
    for step, before, after in zip(budget.steps, outputs, outputs[1:], strict=False):
        assert step.rel_l2 == pytest.approx(relative_error(after, before))
        assert 10 ** (-step.db / 20) == pytest.approx(step.rel_l2)
        assert step.so_far == pytest.approx(labkit.compare(after, outputs[0]).median_row)
    assert budget.tolerance_used < 1


def test_steps_that_cannot_be_seen_say_so(setting):
    original, x, routing = setting
    budget = notebook.error_budget(original.quantize("int4"), x, routing)
    assert math.isnan(budget.weights.rel_l2)
    for shown in (str(budget), budget._repr_html_()):
        assert "without the original" in shown
        assert "not rounded" in shown
    assert "which is right" in views.waterfall(budget, title="", basis="").description


def test_a_kernel_that_is_off_by_less_than_the_format_is_still_wrong(setting, monkeypatch):
    original, x, routing = setting
    honest = labkit.MoELayer.routed
    monkeypatch.setattr(labkit.MoELayer, "routed", lambda *arguments: 1.05 * honest(*arguments))
    budget = notebook.error_budget(original.quantize("nvfp4"), x, routing, original=original)
    assert budget.kernel.rel_l2 < budget.weights.rel_l2
    assert "WRONG" in budget.verdict


def test_a_format_is_beaten_by_one_that_is_faster_and_more_accurate():
    formats = {"exact": (0.0, 9), "beaten": (0.2, 5), "good": (0.1, 4), "fast": (0.3, 2), "wrong": (0.01, None)}
    errors = {name: labkit.compare(torch.ones(1) + error, torch.ones(1)) for name, (error, _) in formats.items()}
    points = [Point(name, 16, 0, time and Timing(time, 0, "eager"), 1) for name, (_, time) in formats.items()]
    choices = Choices(errors, "", Sweep("Formats", "", tuple(points)), {})
    assert choices.unbeaten == ["fast", "good", "exact"]
    elsewhere = [("good", 16, 1), ("fast", 16, 2), ("fast", 1, 0.5), ("not weighed", 16, 0.5)]
    points = [Point(name, tokens, 0, Timing(time, 0, "eager"), 1) for name, tokens, time in elsewhere]
    assert choices.unbeaten_in(Sweep("Recorded", "", tuple(points)), 16) == ["good"]
    points = [Point(name, 16, 0, Timing(time, 0.5, "eager"), 1) for name, time in (("fast", 3.9), ("good", 4))]
    assert choices.unbeaten_in(Sweep("Within the noise", "", tuple(points)), 16) == ["good"]
    costs = {name: error for name, (error, _) in formats.items()}
    picture = views.tradeoff(choices.sweep, costs, 16, title="", basis="", front=choices.unbeaten)
    assert "not timed: wrong" in picture.description


def test_a_layer_too_large_for_a_cpu_is_weighed_on_its_first_experts(monkeypatch):
    case = Case("gpt-oss-mxfp4")
    layer, shard = case.load(), case.load(experts=range(3))
    monkeypatch.setattr("labkit.notebook.latency._WEIGHTS_WITHOUT_KERNELS", 3 * (3 * 64 * 128))
    lab = notebook.setup(str(case.folder), layer, most_tokens=32)
    choices = notebook.weigh_formats(lab, layer, ["INT8"], 4)
    got, want = (each.reference.routed(lab.x, *lab.routing) for each in (shard.quantize("int8"), shard))
    assert choices.errors["int8"].rel_l2 == pytest.approx(relative_error(got, want))
    assert "first 3 of 8 experts" in choices.sweep.basis
