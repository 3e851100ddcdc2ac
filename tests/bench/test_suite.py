import json
from functools import partial
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from labkit import LabkitError
from labkit.bench import implementations, results, suite
from labkit.bench.implementations import IMPLEMENTATIONS, Implementation, ours
from labkit.bench.results import Benchmark, Point, Result
from labkit.bench.roofline import Ceilings
from labkit.bench.suite import Runner
from labkit.cli.bench import commands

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


def points(peers, formats=("bf16",), tokens=(TOKENS,), clock=CountingClock, **options):
    runner = Runner({"labkit": IMPLEMENTATIONS["labkit"], **peers}, CPU, CARD, clock=clock, **options)
    return list(runner.points("tiny", formats, tokens))


def peer(change):
    def build(weights, format):
        run = ours(weights, format)
        return lambda x, logits: change(run(x, logits))

    return Implementation(build, ("bf16",))


def test_every_format_is_checked_and_timed_per_call_beside_its_bound():
    found = points({}, results.FORMATS)
    assert [(point.results["labkit"].us, point.results["labkit"].eager_us) for point in found] == [(4, 40)] * 4
    bf16, fp8, int4, _ = found
    assert 0 < bf16.results["labkit"].error < fp8.results["labkit"].error < int4.results["labkit"].error
    assert bf16.floor_us == pytest.approx((E * 3 * H * INNER * 2 + 4 * TOKENS * H) / 1e3)
    assert int4.floor_us == pytest.approx(6 * TOKENS * K * H * INNER / 7e4)
    assert fp8.floor_us == pytest.approx(6 * TOKENS * K * H * INNER / 4e4)


def test_skew_leaves_experts_unused():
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
def test_a_wrong_output_gets_no_time(change):
    (point,) = points({"wrong": peer(change), "right": peer(lambda out: out)})
    assert list(point.results) == ["labkit", "right"]
    assert "wrong output" in point.failures["wrong"]


def test_a_failure_costs_only_its_own_cells():
    def refuse(weights, format):
        raise ImportError("undefined symbol")

    peers = {"unbuilt": Implementation(refuse, ("bf16",)), "picky": peer(lambda out: out.view(TOKENS, H))}
    few, many, int4, _ = points(peers, ["bf16", "int4"], [20, TOKENS])
    assert (list(few.results), list(few.failures)) == (["labkit"], ["unbuilt", "picky"])
    assert (list(many.results), many.failures) == (["labkit", "picky"], {"unbuilt": "ImportError: undefined symbol"})
    assert (list(int4.results), int4.failures) == (["labkit"], {})


def test_a_failure_while_timing_costs_only_its_own_cell():
    class Breaking(CountingClock):
        def eager_us(self):
            return 1 / (self.output.dtype == torch.bfloat16 or self.rounds < 3)

    (point,) = points({"late": peer(lambda out: out.float())}, clock=Breaking)
    assert (list(point.results), list(point.failures)) == (["labkit"], ["late"])


def test_transformers_does_the_same_job():
    pytest.importorskip("transformers")
    (point,) = points({name: IMPLEMENTATIONS[name] for name in ("hf-eager", "hf-grouped")})
    assert (len(point.results), point.failures) == (3, {})


@pytest.fixture
def bench(monkeypatch):
    """The command, with the CPU standing in for a card on which no peer is installed."""
    monkeypatch.setattr(suite, "require_gpu", lambda: CPU)
    monkeypatch.setattr(suite, "ceilings", lambda device: CARD)
    monkeypatch.setattr(suite, "Runner", partial(Runner, clock=CountingClock))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
    monkeypatch.setattr(implementations, "find_spec", lambda module: None)
    return lambda *words: CliRunner().invoke(commands, ["--models", "tiny", *map(str, words)], catch_exceptions=False)


def test_the_command_prints_tables_and_writes_json(bench, tmp_path):
    out = tmp_path / "new folder" / "benchmark.json"
    done = bench("--tokens", 40, 20, "--formats=BF16", "int4", "--skew", 1, "--out", out)
    assert done.exit_code == 0
    assert "Not installed: humming (needs vllm and humming-kernels)" in done.stdout
    benchmark = Benchmark.read(out)
    assert results.report(benchmark) + "\n" == done.stdout
    assert (benchmark.card, benchmark.skew, benchmark.formats) == ("Some Card", 1, ["bf16", "int4"])
    assert benchmark.shapes == [("tiny", 20), ("tiny", 40)]
    assert json.loads(out.read_text())["format"] == 2


@pytest.mark.parametrize(("name", "code"), [("labkit", 1), ("marlin", 0)])
def test_only_labkits_own_failure_fails_the_command(bench, monkeypatch, name, code):
    monkeypatch.setitem(IMPLEMENTATIONS, name, peer(torch.zeros_like))
    done = bench("--formats", "bf16")
    assert done.exit_code == code
    assert f"No time for {name} on tiny, bf16, T = 64: ArithmeticError: wrong output" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--formats", "fp4"], "unknown format 'fp4': expected one of bf16"),
        (["--tokens", 4, -1], "--tokens has -1"),
        (["--skew", "nan"], "--skew is nan"),
        (["--contenders", "marlin"], "marlin needs vllm"),
        (["--out", "."], "cannot write"),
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
        CliRunner().invoke(commands, [], catch_exceptions=False)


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
        with_peers = benchmarks[name.partition("-triton-")[0]]  # with another Triton, labkit runs alone
        assert all(point.speedup for point in with_peers.points)
        assert all(point.over_bound for point in benchmark.points)
        assert [(point.model, point.format, point.tokens) for point in benchmark.points] == [
            (point.model, point.format, point.tokens) for point in with_peers.points
        ]


@pytest.mark.gpu
def test_on_a_gpu_an_implementation_that_waits_for_the_device_is_marked():
    waiting = peer(lambda out: out + 0 * out.sum().item())
    runner = Runner({"labkit": IMPLEMENTATIONS["labkit"], "waiting": waiting}, torch.device("cuda"), CARD)
    (point,) = runner.points("tiny", ["bf16"], [TOKENS])
    assert {name: result.captured for name, result in point.results.items()} == {"labkit": True, "waiting": False}
