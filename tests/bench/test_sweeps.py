import json
import math

import pytest
import torch

import labkit
from labkit import notebook
from labkit.bench import roofline
from labkit.bench.recording import Recording, bundled_recordings
from labkit.bench.roofline import Ceilings, Work, layer_work
from labkit.kernels import torch_fallback
from labkit.records import Point, Sweep, Timing

CPU = torch.device("cpu")
E, H, INNER = 4, 64, 32


def small_layer(experts=E, **options):
    gate, up, down = torch.randn(3, experts, INNER, H, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    router = gate[:, 0] if experts > 1 else None
    return labkit.MoELayer(gate, up, down.mT, router, min(2, experts), renormalize=True, **options)


def test_the_bound_is_the_slower_of_memory_and_arithmetic():
    card = Ceilings(bytes_per_us=10, flops_per_us=100, fp8_flops_per_us=200)
    assert card.bound_us(Work(bytes=50, flops=100)) == 5
    assert card.bound_us(Work(bytes=50, flops=400, fp8_flops=600)) == 7


def test_a_layers_work_counts_each_expert_in_use_once():
    x = torch.zeros(3, H, dtype=torch.bfloat16)
    ids = torch.tensor([[0, 1], [1, 0], [1, -1]])
    weights = 3 * INNER * H
    around = 2 * (2 * 3 * H + E * H)  # x, the output and the router
    assert layer_work(small_layer(), x, ids) == Work(around + 2 * weights * 2, flops=2 * 5 * weights)
    with_shared = small_layer(shared_expert=small_layer(1))
    assert layer_work(with_shared, x, ids) == Work(around + 3 * weights * 2, flops=2 * 8 * weights)
    in_fp8 = small_layer().quantize("fp8-tensor")
    assert layer_work(in_fp8, x, ids) == Work(around + 2 * (weights + 3 * 4), fp8_flops=2 * 5 * weights)


def test_a_wrong_output_gets_no_time(monkeypatch):
    layer = small_layer()
    lab = notebook.setup("mine", layer)
    assert notebook.time_layers(lab, {"bf16": layer}, [2]).points[0].timing is not None
    right = torch_fallback.run_experts
    monkeypatch.setattr(torch_fallback, "run_experts", lambda *arguments: 1.05 * right(*arguments))
    sweep = notebook.time_layers(lab, {"bf16": layer}, [2])
    assert math.isnan(sweep.median_us("bf16", 2))
    notebook.record_times("latency", sweep)
    with pytest.raises(labkit.LabkitError, match="share of the error limit"):
        labkit.finish()


def test_a_layer_without_a_gate_between_latent_projections_and_a_final_norm_is_checked_and_timed():
    up, down, around = torch.randn(3, E, H, H, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    wide = around[:2].flatten(0, 1)
    extras = {"latent_down": wide.T, "latent_up": wide, "final_norm": 1 + wide[:, 0]}
    layer = labkit.MoELayer(None, up, down, wide.T[:E], 2, renormalize=True, act_fn="relu2", extras=extras)
    lab = notebook.setup("mine", layer, most_tokens=16)
    assert all(point.timing for point in notebook.weigh_formats(lab, layer, ["nvfp4"], 2).sweep.points)
    assert layer_work(layer, lab.x[:1], torch.tensor([[0, 1]])).flops == 2 * (2 * 2 * H * H + 2 * wide.numel())
    calibrated = layer.with_activations("fp8", calibrate=lab.x[1:])
    assert notebook.clipped_shares(calibrated, lab.x[1:]) == (0, 0) < notebook.clipped_shares(calibrated, lab.x)


def test_one_call_that_cannot_be_captured_makes_the_whole_sweep_eager(monkeypatch):
    monkeypatch.setattr(roofline, "time", lambda fn, device, graph: Timing(1, 0, fn() if graph else "eager"))
    cases = [roofline.Case(method, 1, lambda method=method: method, 0, Work(1)) for method in ("cuda-graph", "eager")]
    assert [point.timing.method for point in roofline.run_sweep("", "", cases, CPU).points] == ["eager", "eager"]


def test_a_recording_is_read_back_and_shown_as_recorded(tmp_path, monkeypatch, capsys):
    points = (Point("bf16", 1, 0.3, Timing(20.5, 0.5, "cuda-graph"), 10), Point("int4", 1, math.inf, None, 3))
    sweep = Sweep("Latency", "Weights: some.", points)
    recording = Recording("Some Card", {"torch": "2"}, "2026-01-02", "record", {}, {"formats": sweep})
    recording.write(tmp_path / "latency-some.json")
    monkeypatch.setattr("labkit.bench.recording.bundled", lambda _: tmp_path)
    assert bundled_recordings() == [recording]

    lab = notebook.setup("mine", small_layer())
    (shown,) = notebook.recorded(lab, "formats")
    assert shown.title == "Latency, recorded on Some Card"
    assert shown.basis.startswith("Not this run: recorded 2026-01-02. It leaves out the host's time, your own layer")
    assert notebook.recorded(lab, "another") == []
    labkit.finish()
    assert "Skipped (No GPU curves for 'another'" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', json.dumps({"format": 2})])
def test_a_file_that_is_no_recording_is_named(tmp_path, text):
    (tmp_path / "latency.json").write_text(text)
    with pytest.raises(labkit.LabkitError, match=r"latency\.json is not a latency recording"):
        Recording.read(tmp_path / "latency.json")
