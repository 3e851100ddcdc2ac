import runpy
import warnings

import pytest
import torch
import typer

import labkit
from labkit import LabkitError, notebook
from labkit.bench import timing
from labkit.bench.recording import Recording, bundled_recordings, installed_versions
from labkit.bench.roofline import Ceilings, layer_work
from labkit.bench.timing import Span
from labkit.kernels import torch_fallback
from labkit.notebook import latency
from labkit.records import Breakdown, Launch, Point, Profile, Rates, Roofline, Sweep, Timeline, Timing

CARD = Ceilings(bytes_per_us=10, flops_per_us=100, fp8_flops_per_us=200)
SWEEP = Sweep("Latency", "Basis.", (Point("bf16", 2, 0.3, Timing(4, 0.5, "cuda-graph"), 1),))
BREAKDOWN = Breakdown(
    Profile("Kernels", "Basis.", (Timeline("bf16", 2, (Launch("gemm", 0, 3),)),)),
    Roofline("Roofline", "Basis.", (Rates("bf16", 2, 1, 2, 3, 4),)),
    SWEEP,
)


def small_layer(device="cpu"):
    gate, up, down = torch.randn(3, 16, 32, 64, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    return labkit.MoELayer(gate, up, down.mT, gate[:, 0], 2, renormalize=True).to(device)


def test_launches_are_medians_between_the_flushes_and_add_up_to_the_call():
    def call(start, length):
        return [
            Span(start - 50, start - 1, "flush"),
            Span(start, start + length, "gemm"),
            Span(start + length - 2, start + length + 5, "gemm"),  # it starts before the first has ended
            Span(start + length + 6, start + length + 9, "void at::(anonymous namespace)::add<float, a::b>(int)"),
        ]

    spans = [*call(100, 10)[2:], *call(200, 30), *call(300, 10), *call(400, 12)]
    found = timing.launches_between(spans[::-1], {"flush"})
    assert found == (Launch("gemm", 0, 12), Launch("gemm", 0, 5), Launch("add", 1, 3))
    assert Timeline("bf16", 1, found).us == 12 + 9


def test_a_profiler_that_sees_nothing_is_named():
    with pytest.raises(LabkitError, match="saw no kernels"):
        timing.launches_between([], set())


def test_the_roofline_divides_the_bounds_work_by_the_time(monkeypatch):
    monkeypatch.setattr(latency, "ceilings", lambda device: CARD)
    layers = {"bf16": small_layer(), "fp8": small_layer().quantize("fp8-tensor")}
    lab = notebook.setup("mine", layers["bf16"])
    points = (*SWEEP.points, Point("fp8", 2, 0.3, Timing(8, 0, "cuda-graph"), 1), Point("fp8", 3, 9, None, 1))
    bf16, fp8 = notebook.roofline(lab, layers, Sweep("", "", points)).points
    work = layer_work(layers["bf16"], lab.batch(2)[0], lab.routing[1][lab.rows(2)])
    assert bf16 == Rates("bf16", 2, work.bytes / 4, work.flops / 4, 10, pytest.approx(100))
    assert (fp8.flops_per_us, fp8.peak_flops_per_us) == pytest.approx((work.flops / 8, 200))


def test_routings_are_even_skewed_and_the_routers_own():
    layer = small_layer()
    lab = notebook.setup("mine", layer)
    even, skewed, own = (ids for _, ids in notebook.routings(lab, layer, 2).values())
    mean_load = even.numel() / layer.num_experts
    assert even.flatten().bincount().max() < 2 * mean_load < skewed.flatten().bincount().max()
    assert torch.equal(own, layer.reference.route(lab.x)[1])
    with pytest.raises(LabkitError, match="skew is -1"):
        notebook.routings(lab, layer, -1)


def test_each_routing_has_its_own_bound_and_a_wrong_output_no_time(monkeypatch):
    layer = small_layer()
    lab = notebook.setup("mine", layer)
    routings = notebook.routings(lab, layer, 1e3)
    right = torch_fallback.run_experts
    monkeypatch.setattr(torch_fallback, "run_experts", lambda *arguments: 1.05 * right(*arguments))
    monkeypatch.setattr("labkit.bench.roofline.ceilings", lambda device: Ceilings(1, 1e9, 1e9))
    sweep = notebook.time_routings(lab, layer, routings, [8])
    assert [point.timing for point in sweep.points] == [None] * 3
    assert sweep.floor_us("even", 8) > sweep.floor_us("skewed by 1000", 8) == 2 * (2 * 3 * 32 * 64 + 2 * 8 * 64)


def test_a_recorded_breakdown_is_marked_and_its_lack_is_said(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("labkit.bench.recording.bundled", lambda _: tmp_path)
    lab = notebook.setup("mine", small_layer())
    header = {"card": "Some Card", "versions": {}, "date": "2026-01-02", "command": "", "ceilings": {}}
    Recording(**header, sweeps={"formats": SWEEP}).write(tmp_path / "latency-old.json")
    assert notebook.recorded_breakdowns(lab) == []
    labkit.finish()
    assert "the recording lacks them" in capsys.readouterr().out

    Recording(**header, sweeps={}, breakdown=BREAKDOWN).write(tmp_path / "latency-new.json")
    assert [each.breakdown for each in bundled_recordings()] == [BREAKDOWN, None]
    (shown,) = notebook.recorded_breakdowns(lab)
    for figure in (shown.kernels, shown.roofline, shown.routing):
        assert figure.title.endswith("recorded on Some Card")
        assert figure.basis.startswith("Not this run: recorded 2026-01-02.")


def test_recording_one_sweep_keeps_the_others_and_never_mixes_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(latency, "ceilings", lambda device: CARD)
    monkeypatch.setattr(latency.Experiment, "run", lambda self, device: SWEEP)
    path = tmp_path / "latency.json"
    versions = installed_versions()
    Recording("the CPU", versions, "2020-01-02", "first", {}, {"formats": SWEEP}, BREAKDOWN).write(path)
    with pytest.raises(typer.Exit):
        latency.record_curves(path, "cpu", ["Integer GEMM"])
    both = Recording.read(path)
    assert (list(both.sweeps), both.breakdown) == (["formats", "integer GEMM"], BREAKDOWN)
    assert both.date.startswith("2020-01-02 to ")
    assert both.command.startswith("first; python")

    monkeypatch.setattr(latency, "name_of_device", lambda device: "Another Card")
    with pytest.raises(LabkitError, match="is from the CPU with"):
        latency.record_curves(path, "cpu", ["formats"])
    assert Recording.read(path) == both


@pytest.mark.parametrize("text", ['{"accuracy": 0.93}', "[" * 5000], ids=["other", "deep"])
def test_a_recording_replaces_no_other_file(tmp_path, text):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(LabkitError, match="is not a latency recording"):
        Recording("the CPU", {}, "2020-01-02", "first", {}, {}).write(path)
    assert path.read_text() == text


def test_the_documented_command_starts_the_recorder(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["", "--out", str(tmp_path / "l.json"), "--device", "cpu", "--only", "breakdown"])
    with pytest.raises(SystemExit, match="profiles a GPU's kernels"), warnings.catch_warnings(action="ignore"):
        runpy.run_module("labkit.bench.recording", run_name="__main__")


@pytest.mark.gpu
def test_the_profiler_finds_a_calls_kernels_without_the_flush():
    x = torch.ones(2**20, device="cuda")
    one, three = timing.profile_calls([x.sin, lambda: x.sin().cos().sin()], x.device)
    assert (len(one), len(three)) == (1, 3)
