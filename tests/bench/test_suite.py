import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import labkit
import labkit.formats
from labkit import LabkitError
from labkit.bench import implementations, results, suite
from labkit.bench.implementations import IMPLEMENTATIONS, Implementation, ours
from labkit.bench.models import Format
from labkit.bench.results import Benchmark, Point, Result
from labkit.bench.roofline import Ceilings
from labkit.bench.timing import CudaClock
from labkit.cli import app
from labkit.spec import CHOICES
from tests.golden.cases import GOLDEN

CPU = torch.device("cpu")
CARD = Ceilings(bytes_per_us=1e3, flops_per_us=7e4, fp8_flops_per_us=4e4)
E, K, H, INNER = 4, 2, 128, 128
TOKENS = 64  # which makes four batches


class CountingClock:
    """Its rounds take 4, 8, ... 28 µs on the GPU, and ten times the median of those in eager calls."""

    captured = True

    def __init__(self, calls):
        self.output = calls()
        self.rounds = 0

    def gpu_us(self):
        self.rounds += 1
        return 4.0 * self.rounds

    def eager_us(self):
        return 160.0


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setitem(results.MODELS, "tiny", results.Model("Tiny", E, K, H, INNER, (TOKENS,)))


@pytest.fixture
def points(monkeypatch):
    """Of labkit and these peers, on the CPU unless the clock is the real one."""

    def measure(peers, formats=("bf16",), tokens=(), clock=CountingClock, skew=0.0, model="tiny", whole_layer=False):
        monkeypatch.setattr(suite, "IMPLEMENTATIONS", {"labkit": IMPLEMENTATIONS["labkit"], **peers})
        monkeypatch.setattr(suite, "CudaClock", clock)
        monkeypatch.setattr(suite, "ceilings", lambda device: CARD)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
        chosen = suite.read_suite([str(model)], formats, tokens, [], [], skew, whole_layer)
        return list(suite.run(chosen, torch.device("cuda") if clock is CudaClock else CPU))[-1].points

    return measure


def peer(change):
    def build(weights, format):
        run = ours(weights, format)
        return lambda x, logits: change(run(x, logits))

    return Implementation(build, ("bf16",))


def test_every_format_is_checked_and_timed_per_call_beside_its_bound(points):
    found = points({}, [])
    assert [(point.results["labkit"].us, point.results["labkit"].eager_us) for point in found] == [(4, 40)] * 4
    bf16, fp8, int4, _ = found
    assert 0 < bf16.results["labkit"].error < fp8.results["labkit"].error < int4.results["labkit"].error
    assert bf16.floor_us == pytest.approx((E * 3 * H * INNER * 2 + 4 * TOKENS * H) / 1e3)
    assert int4.floor_us == pytest.approx(6 * TOKENS * K * H * INNER / 7e4)
    assert fp8.floor_us == pytest.approx(6 * TOKENS * K * H * INNER / 4e4)


def test_each_limit_passes_its_format_and_would_notice_three_times_the_error(points):
    weights = [*labkit.formats.FORMATS]
    pairs = [f"mxfp4+{each}" for each in CHOICES["activations"] if each not in ("auto", "none")]
    found = points({}, [*weights, *pairs, "W4A8", "fp8-block+none"], [20], model="4,2,128,256")
    assert [point.format for point in found] == [*weights, *pairs, "int4+fp8", "fp8-block+none"]
    for point in found:
        format = Format.read(point.format)
        assert format.bits >= 16 or point.results["labkit"].error > format.worst_error / 3, point


def test_w4a8_rounds_the_activations_and_is_bound_by_the_fp8_rate(points):
    weight_only, w4a8 = points({}, ["int4", "int4+fp8"])
    assert w4a8.results["labkit"].error > weight_only.results["labkit"].error
    assert w4a8.floor_us == pytest.approx(6 * TOKENS * K * H * INNER / 4e4)


def test_the_suites_have_their_52_and_50_points():
    for name, count in {"standard": 52, "served": 50}.items():
        chosen = suite.read_suite([name], [], [], [], [], 0, False)
        assert sum(len(model.tokens) * len(chosen.formats[key]) for key, model in chosen.models.items()) == count


def test_the_whole_layer_counts_the_router_and_the_shared_expert_and_is_held_to_the_limits(points, monkeypatch):
    (point,) = points({}, tokens=[2 * TOKENS], model=f"{E}, {E}, {H}, {INNER}, 64", whole_layer=True)
    assert point.floor_us == pytest.approx(12 * TOKENS * H * (E * INNER + 64) / 7e4)
    (point,) = points({}, tokens=[1], model=f"{E},{K},{H},{INNER},64", whole_layer=True)
    assert point.floor_us == pytest.approx(2 * H * (3 * (K * INNER + 64) + E + 2) / 1e3)
    right = labkit.MoELayer.__call__
    monkeypatch.setattr(
        labkit.MoELayer, "__call__", lambda layer, *rest: right(layer.replace(shared_expert=None), *rest)
    )
    (point,) = points({}, ["int4"], [1], model=f"{E},{K},{H},{INNER},64", whole_layer=True)
    assert "wrong output" in point.failures["labkit"]


@pytest.mark.parametrize("whole_layer", [False, True])
def test_a_config_alone_gives_the_sizes_and_the_declared_format(points, tmp_path, whole_layer):
    shutil.copy(GOLDEN / "deepseek-v4-mxfp4-hash/config.json", tmp_path)
    found = points({}, [], [20], model=tmp_path, whole_layer=whole_layer)
    assert {point.model for point in found} == {tmp_path.name}
    assert found[-1].format.startswith("mxfp4")
    assert all(point.results.keys() == {"labkit"} for point in found)


def test_skew_leaves_experts_unused(points):
    (point,) = points({}, skew=1e3)
    assert point.floor_us == pytest.approx((K * 3 * H * INNER * 2 + 4 * TOKENS * H) / 1e3)


@pytest.mark.parametrize(
    "change",
    [
        lambda out: 1.02 * out,
        lambda out: torch.cat([out[:-1], 1.05 * out[-1:]]),  # too little to show in the whole output's error
        lambda out: out.index_fill(0, torch.tensor(3), torch.nan),
    ],
)
def test_a_wrong_output_gets_no_time(change, points):
    (point,) = points({"wrong": peer(change), "right": peer(lambda out: out)})
    assert list(point.results) == ["labkit", "right"]
    assert "wrong output" in point.failures["wrong"]


def test_a_failure_costs_only_its_own_cells(points):
    def refuse(weights, format):
        raise ImportError("undefined symbol")

    peers = {"unbuilt": Implementation(refuse, ("bf16",)), "picky": peer(lambda out: out.view(TOKENS, H))}
    few, many, int4, _ = points(peers, ["bf16", "int4"], [20, TOKENS])
    assert (list(few.results), list(few.failures)) == (["labkit"], ["unbuilt", "picky"])
    assert (list(many.results), list(many.failures)) == (["labkit", "picky"], ["unbuilt"])
    assert many.failures["unbuilt"].startswith("ImportError: undefined symbol (test_suite.py, line ")
    assert (list(int4.results), int4.failures) == (["labkit"], {})


def test_a_failure_while_timing_costs_only_its_own_cell(points):
    class Breaking(CountingClock):
        def eager_us(self):
            return 1 / (self.output.dtype == torch.bfloat16 or self.rounds < 3)

    (point,) = points({"late": peer(lambda out: out.float())}, clock=Breaking)
    assert (list(point.results), list(point.failures)) == (["labkit"], ["late"])


def test_a_kernel_that_leaves_the_gpu_unusable_is_named_and_what_was_timed_is_kept(bench, monkeypatch, tmp_path):
    sizes = []

    def synchronize():
        if TOKENS in sizes:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nand advice")

    monkeypatch.setitem(IMPLEMENTATIONS, "marlin", peer(lambda out: sizes.append(len(out)) or out))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(sizes))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    done = bench("--formats", "bf16", "int4", "--tokens", 20, TOKENS, "--out", tmp_path / "out.json")
    assert done.exit_code == 1
    assert "Stopped on tiny: after marlin, this process cannot use the GPU (CUDA error: an illegal" in done.stdout
    kept = Benchmark.read(tmp_path / "out.json")
    assert (kept.failed, kept.shapes) == (True, [("tiny", 20)])


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["16,4,512,256", "8,4,2880,2880"])  # the second, gpt-oss's sizes, has to be padded
@pytest.mark.parametrize(
    ("name", "format"), [(name, format) for name, each in IMPLEMENTATIONS.items() for format in each.formats or ()]
)
def test_on_a_gpu_each_installed_peer_is_right(points, name, format, model):
    if lacking := IMPLEMENTATIONS[name].missing():
        pytest.skip(f"needs {' and '.join(lacking)}")
    if model.endswith("2880") and format not in ("bf16", "nvfp4", "mxfp4"):
        pytest.skip("its groups of 128 do not divide these sizes")
    if model.endswith("2880") and name == "flashinfer-colonels":
        pytest.skip("it does not pad")
    model, tokens = ("256,8,2048,512", [1, 8]) if name == "flashinfer-mono" else (model, [1, 300])
    found = points({name: IMPLEMENTATIONS[name]}, [format], tokens, clock=CudaClock, model=model)
    assert [point.failures for point in found] == [{}, {}]
    assert name == "hf-eager" or all(point.results[name].captured for point in found)


def test_transformers_does_the_same_job(points):
    pytest.importorskip("transformers")
    (point,) = points({name: IMPLEMENTATIONS[name] for name in ("hf-eager", "hf-grouped")})
    assert (len(point.results), point.failures) == (3, {})


@pytest.fixture
def bench(monkeypatch):
    """The command, with the CPU standing in for a card on which no peer is installed."""
    monkeypatch.setattr(suite, "require_gpu", lambda: CPU)
    monkeypatch.setattr(suite, "ceilings", lambda device: CARD)
    monkeypatch.setattr(suite, "CudaClock", CountingClock)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
    monkeypatch.setattr(implementations, "find_spec", lambda module: None)
    return lambda *words: CliRunner().invoke(
        app, ["bench", "--models", "tiny", *map(str, words)], catch_exceptions=False
    )


def test_the_command_prints_tables_and_writes_json(bench, tmp_path):
    out = tmp_path / "new folder" / "benchmark.json"
    done = bench("--tokens", 40, 20, "--formats=BF16", "int4", "--skew", 1, "--out", out)
    assert done.exit_code == 0
    assert "Not installed: humming, humming-grouped (needs vllm and humming-kernels)" in done.stdout
    benchmark = Benchmark.read(out)
    assert results.report(benchmark) + "\n" == done.stdout
    assert (benchmark.card, benchmark.skew, benchmark.formats) == ("Some Card", 1, ["bf16", "int4"])
    assert benchmark.shapes == [("tiny", 20), ("tiny", 40)]
    assert json.loads(out.read_text())["format"] == 2


KERNELS = """
import labkit
from beside_it import GAIN

def right(x, w1, w2, topk_weights, topk_ids):
    return labkit.fused_experts(x, w1, w2, topk_weights, topk_ids)

def slightly_off(*arguments):
    return GAIN * right(*arguments)

def spoils_x(x, *rest):
    return x.zero_()

def asserts(x, *rest):
    assert len(x) == 1

def exits(*arguments):
    raise SystemExit(3)

def returns_nothing(*arguments):
    right(*arguments)

def keeps_a_buffer(x, *rest, buffers={}):
    return buffers.setdefault(x.shape, x.clone()).copy_(right(x, *rest))
"""


@pytest.fixture
def kernel_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_it.py").write_text("GAIN = 1.04")  # far less than int4's own error
    (path := tmp_path / "my kernel.py").write_text(KERNELS)
    return path


@pytest.mark.parametrize("options", [[], ["--whole-layer"]])
def test_a_users_kernel_is_held_to_the_kernel_limits_before_it_is_timed(bench, kernel_file, tmp_path, options):
    kernels = [f"{kernel_file}:{name}" for name in ("spoils_x", "right", "slightly_off")]
    done = bench("--kernel", *kernels, "--formats", "bf16", "int4", *options, "--out", tmp_path / "out.json")
    assert done.exit_code == 1
    assert "No time for my kernel.py:slightly_off on tiny, int4, T = 64: wrong output" in done.stdout
    found = Benchmark.read(tmp_path / "out.json")
    assert [list(point.results) for point in found.points] == [["labkit", "my kernel.py:right"]] * 2
    assert bench("--kernel", kernels[1], *options).exit_code == 0


def test_a_users_kernel_is_told_how_it_failed_and_may_reuse_its_output(bench, kernel_file, tmp_path):
    reasons = {
        "spoils_x": "it writes to x, so its calls cannot be repeated",
        "asserts": "AssertionError (my kernel.py, line 15)",
        "exits": "SystemExit: 3 (my kernel.py, line 18)",
        "returns_nothing": "it returned a NoneType: expected a tensor of x's shape, [64, 128]",
    }
    kernels = [f"{kernel_file}:{name}" for name in (*reasons, "keeps_a_buffer")]
    assert bench("--kernel", *kernels, "--out", tmp_path / "out.json").exit_code == 1
    (point,) = Benchmark.read(tmp_path / "out.json").points
    assert point.failures == {f"my kernel.py:{name}": reason for name, reason in reasons.items()}


def test_options_are_read_as_people_type_them():
    folder = GOLDEN / "deepseek-v4-mxfp4-hash"

    def read(models, formats, names):
        return suite.read_suite(models, formats, [], names, [], 0, False)

    typed = read(
        ["8,", "2,", "128,", "64", "Mixtral-8x7B", str(folder / "config.json")],
        ["bf16,", "nvfp4,mxfp4"],
        ["labkit,marlin"],
    )
    assert typed == read(["8,2,128,64", "mixtral", str(folder)], ["bf16", "nvfp4", "mxfp4"], ["labkit", "marlin"])


def test_a_kernel_file_that_cannot_be_imported_is_named(bench, kernel_file):
    kernel_file.write_text("import no_such_module")
    with pytest.raises(LabkitError, match=r"kernel\.py raised ModuleNotFoundError"):
        bench("--kernel", f"{kernel_file}:right")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--whole-layer"]])
def test_on_a_gpu_a_shape_is_timed_in_w4a8_and_with_a_users_kernel(kernel_file, tmp_path, options):
    words = ["--models", "8,2,256,128,128", "--tokens", "1", "40", "--contenders", "labkit", *options]
    for more in (["--formats", "w4a8", "mxfp4+fp8"], ["--kernel", f"{kernel_file}:right"]):
        done = CliRunner().invoke(app, ["bench", *words, *more, "--out", str(tmp_path / "out.json")])
        assert done.exit_code == 0, done.output
        points = Benchmark.read(tmp_path / "out.json").points
        assert all(result.captured for point in points for result in point.results.values())


@pytest.mark.parametrize(("name", "code"), [("labkit", 1), ("marlin", 0)])
def test_only_labkits_own_failure_fails_the_command(bench, monkeypatch, name, code):
    monkeypatch.setitem(IMPLEMENTATIONS, name, peer(torch.zeros_like))
    done = bench("--formats", "bf16")
    assert done.exit_code == code
    assert f"No time for {name} on tiny, bf16, T = 64: wrong output" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--formats", "fp4"], "unknown format 'fp4': expected one of bf16"),
        (["--tokens", 4, -1], "--tokens has -1"),
        (["--skew", "nan"], "--skew is nan"),
        (["--contenders", "marlin"], "marlin needs vllm"),
        (["--out", "."], "cannot write"),
        (["--formats", "int4+fp4"], "unknown activations 'fp4'"),
        (["--models", "8,2,128"], "expected sizes as E,k,H,I, a model's folder"),
        (["--models", "./no/such"], "there is no folder"),
        (["--models", "2,8,128,128"], "picks 8 of 2 experts"),
        (["--models", "8,2,128,72", "--formats", "nvfp4"], "8,2,128,72 cannot be put in nvfp4"),
        (["--whole-layer", "--skew", 1], "leave one out"),
        (["--whole-layer", "--contenders", "marlin"], "marlin has only the routed experts"),
        (["--kernel", "mine.py"], "expected file.py:function"),
        (["--kernel", "no such.py:moe"], "there is no file"),
        (["--kernel", f"{__file__}:no_such"], "has no function no_such"),
    ],
)
def test_bad_usage_is_named_and_spares_an_earlier_file(bench, tmp_path, words, message):
    (tmp_path / "benchmark.json").write_text("earlier")
    with pytest.raises(LabkitError, match=message):
        bench("--out", tmp_path / "benchmark.json", *words)
    assert (tmp_path / "benchmark.json").read_text() == "earlier"


@pytest.mark.parametrize("text", ['{"accuracy": 0.93}', "[" * 5000], ids=["other", "deep"])
def test_a_file_that_holds_no_benchmark_is_refused_and_left(bench, tmp_path, text):
    (out := tmp_path / "benchmark.json").write_text(text)
    with pytest.raises(LabkitError, match="was not written by labkit bench"):
        bench("--out", out)
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], text)


def test_an_earlier_failure_is_kept_and_an_earlier_pass_replaced(bench, tmp_path):
    failure = Benchmark(
        card="Card",
        date="",
        versions={},
        skew=0,
        ceilings={},
        points=[Point("tiny", "bf16", 1, 1.0, {}, {"labkit": "wrong output"})],
    )
    failure.write(out := tmp_path / "benchmark.json")
    assert [bench("--formats", "bf16", "--out", out).exit_code for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["benchmark-failed-1.json", "benchmark.json"]
    assert Benchmark.read(tmp_path / "benchmark-failed-1.json") == failure


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LabkitError, match="needs an NVIDIA GPU"):
        CliRunner().invoke(app, ["bench"], catch_exceptions=False)


def test_the_summary_uses_each_points_best_peer_and_marks_losses():
    won = Point("mixtral", "bf16", 1, 5, {"labkit": Result(10), "a": Result(80), "b": Result(90)})
    lost = Point("mixtral", "bf16", 4096, 500, {"labkit": Result(4000), "a": Result(9000), "b": Result(2000)})
    failed = Point("mixtral", "int4", 1, 5, {"a": Result(7)}, {"labkit": "wrong"})
    lines = results.summary(
        Benchmark(card="Card", date="", versions={}, skew=0, ceilings={}, points=[lost, won, failed])
    ).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]] == [
        ["Mixtral-8x7B", "1", "10 (8.00)", "no time"],
        ["", "4,096", "4,000 (**0.50**)", ""],
        ["Speed-up, geometric mean", "", "2.00", ""],
        ["Time over the bound, geometric mean", "", "4.00", ""],
    ]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 3}'])
def test_a_file_that_is_no_benchmark_is_named(tmp_path, text):
    (tmp_path / "benchmark.json").write_text(text)
    with pytest.raises(LabkitError, match=r"benchmark\.json (is not a benchmark file|has format 3)"):
        Benchmark.read(tmp_path / "benchmark.json")


def test_the_benchmarks_that_ship_open():
    benchmarks = {path.stem: Benchmark.read(path) for path in (Path(__file__).parents[2] / "data").glob("race*.json")}
    assert benchmarks
    for name, benchmark in benchmarks.items():
        assert name.endswith("-alone") or all(point.speedup for point in benchmark.points)
        assert all(point.over_bound for point in benchmark.points)


@pytest.mark.gpu
def test_on_a_gpu_an_implementation_that_waits_for_the_device_is_marked(points):
    waiting = peer(lambda out: out + 0 * out.sum().item())
    (point,) = points({"waiting": waiting}, clock=CudaClock)
    assert {name: result.captured for name, result in point.results.items()} == {"labkit": True, "waiting": False}
