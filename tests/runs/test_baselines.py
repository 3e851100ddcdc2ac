import json
import math
import os
import shlex
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

from labkit import LabkitError
from labkit.runs.baselines import read_baseline, update_baseline
from labkit.runs.results import Ending, Results, Run, Status, compare_ledgers
from labkit.runs.run_log import Ledger, Metric

RELEASED = Path(__file__).parent / "released"
STORED = Path(__file__).parent / "stored"  # an earlier release wrote these too: never regenerate them
H200 = {"card": "NVIDIA H200", "cpu": "Xeon", "driver": "580", "torch": "2.11"}
LOWER = {"better": "lower"}
GRAPH = {"unit": "µs", "better": "lower", "method": "cuda-graph", "spread": 0.05}


def test_a_regression_inside_the_bounds_fails_and_is_named(workspace):
    cells = ["labkit.record('error', float(open('kernel').read()), at_most=1)", "labkit.record('gain', 1)"]
    source = workspace.notebook("a", *cells, "labkit.finish()")
    kernel, baseline = workspace.folder / "kernel", workspace.folder / "my baselines" / "b.json"

    def run(error, *options):
        kernel.write_text(str(error))
        return workspace.run(source, "--baseline", baseline, *options)

    assert run(0.1, "--update-baseline").returncode == 0
    stored = baseline.read_bytes()
    assert run(0.1).returncode == 0

    done = run(0.12)
    message = "error is 0.12, worse than the baseline (was 0.1: +20.0%, noise 5.0%)"
    assert (done.returncode, workspace.runs["a"]["status"], workspace.runs["a"]["message"]) == (1, "failed", message)
    assert workspace.runs["a"]["metrics"]["error"]["passed"] is True
    assert message in done.stdout
    assert message in workspace.page.select_one(".objection").text
    assert ElementTree.parse(workspace.out / "junit.xml").find(".//failure").get("message") == message

    # Judged again, by its own numbers.
    again = workspace.labkit("report", workspace.out, "--baseline", workspace.out / "results.json", "--out", "again")
    assert "no run that passed" in again.stdout
    baseline.with_name("loose.json").write_bytes(stored.replace(b"0.1,", b"0.12,"))
    options = ["--baseline", baseline.with_name("loose.json"), "--out", "again"]
    assert workspace.labkit("report", workspace.out, *options).returncode == 0

    assert run(2, "--update-baseline").returncode == 1
    assert baseline.read_bytes() == stored


def test_a_regression_still_fails_when_merged_with_a_run_of_other_parameters(workspace):
    source = workspace.notebook(
        "a", "labkit.record('error', size, at_most=9)", "labkit.finish()", parameters="size = 1"
    )
    assert workspace.run(source, "--baseline", "b.json", "--update-baseline", "--out", "good").returncode == 0
    assert workspace.run(source, "-p", "size", 2, "--baseline", "b.json", "--out", "bad").returncode == 1

    assert workspace.labkit("report", "good", "bad", "--baseline", "b.json", "--out", workspace.out).returncode == 1
    judged = [(run["status"], run["swept"]) for run in workspace.results["runs"]]
    assert judged == [("passed", []), ("failed", [])]
    assert [plot["alt"] for plot in workspace.page.select(".plots img")] == ["error against size"]

    assert workspace.labkit("report", workspace.out, "--baseline", "b.json", "--out", "again").returncode == 1
    assert json.loads((workspace.folder / "again" / "results.json").read_text())["runs"] == workspace.results["runs"]


def test_merged_runs_serve_as_a_baseline_each_for_its_own_parameters(tmp_path):
    merged = Results([a_run(layer, layer=layer) for layer in (1, 2)], False, datetime.now(UTC), "")
    path = tmp_path / "results.json"
    path.write_text(json.dumps(merged.to_json()))
    assert read_baseline(path, ["a"]).compare(a_run(9, layer=2)).comparison.findings["error"].before == 2


@pytest.mark.parametrize("command", [["run", RELEASED / "my_kernel.ipynb"], ["report", RELEASED]])
def test_a_report_never_replaces_the_baseline(workspace, command):
    path = Path(shutil.copy(RELEASED / "results.json", workspace.folder))
    done = workspace.labkit(*command, "--baseline", path, "--out", ".")
    assert (done.returncode, path.read_bytes()) == (2, (RELEASED / "results.json").read_bytes())
    assert "would replace the baseline" in done.stdout


@pytest.mark.parametrize(
    ("before", "now", "options", "verdict"),
    [
        (1, 1.04, LOWER, "within noise"),
        (1, 1.06, LOWER, "worse"),
        (1, 0.9, LOWER, "better"),
        (-1, -1.1, {"better": "higher"}, "worse"),
        (1, 0.9, {"at_least": 0}, "worse"),
        (1, 1.1, {**LOWER, "tolerance": 0.1}, "within noise"),
        (1, 1.001, {**LOWER, "tolerance": 0}, "worse"),
        (1, 2, {}, "not comparable"),
        (0, 2, {**LOWER, "tolerance": math.inf}, "not comparable"),
        (1, 0.5, {"tolerance": 0.1}, "worse"),
        (0, 1, {"at_most": 5}, "worse"),
        (0, 9e-9, {"at_most": 1e-5}, "within noise"),
        (1, math.nan, LOWER, "worse"),
        (1, math.inf, {"better": "higher"}, "worse"),
        (math.nan, math.nan, LOWER, "not comparable"),
        (math.nan, 1, LOWER, "not comparable"),
        (100, 105, GRAPH, "within noise"),
        (100, 120 / 1.05, GRAPH, "worse"),  # 20% slower, beside a baseline that was itself 5% slow
        (14, 14 * 1.12, GRAPH, "within noise"),
        (14, 14 * 1.2, GRAPH, "worse"),
        (100, 80, GRAPH, "better"),
        (100, 120, {**GRAPH, "spread": 8}, "within noise"),
        (100, 130, {**GRAPH, "method": "eager"}, "within noise"),
        (100, 160, {**GRAPH, "method": "eager"}, "worse"),
        (100, 300, {**GRAPH, "method": "wall-clock"}, "not comparable"),
        (100, 300, {**GRAPH, "method": "wall-clock", "tolerance": 1}, "worse"),
        (1, 1.08, {**LOWER, "unit": "ms"}, "within noise"),
        (1, 1.2, {**LOWER, "unit": "ms"}, "worse"),
    ],
)
def test_the_noise_rule(before, now, options, verdict):
    now, before = (Ledger({"m": Metric(value, **options)}, machine=H200) for value in (now, before))
    assert compare_ledgers(now, before)["m"].verdict == verdict


@pytest.mark.parametrize("machine", [{**H200, "card": "NVIDIA H100"}, {"cpu": "Xeon"}, {}])
@pytest.mark.parametrize(
    ("unit", "is_time"),
    [
        ("µs", True),
        ("us", True),
        ("tokens/s", True),
        ("ms/token", True),
        ("TFLOPS", True),
        ("msec", True),
        ("ms / token", True),
        ("tokens per second", True),
        ("TOPS", True),
        ("bits per weight", False),
        ("bits", False),
        (None, False),
    ],
)
def test_times_are_compared_only_on_the_same_kind_of_card(machine, unit, is_time):
    now = Ledger({"m": Metric(2, unit=unit, **LOWER)}, machine=machine)
    before = Ledger({"m": Metric(1, unit=unit, **LOWER)}, machine=H200)
    assert compare_ledgers(now, before)["m"].verdict == ("not comparable" if is_time else "worse")


@pytest.mark.parametrize("change", [{"unit": "ms"}, {"method": "eager"}])
def test_nor_across_units_or_methods(change):
    now, before = (Ledger({"m": each}, machine=H200) for each in (Metric(500, **GRAPH | change), Metric(1, **GRAPH)))
    assert compare_ledgers(now, before)["m"].verdict == "not comparable"


def a_run(error, notebook="a", swept=(), machine=H200, **parameters):
    ledger = Ledger({"error": Metric(error, **LOWER)}, machine=machine)
    return Run(notebook, "a.ipynb", "", parameters, Ending(Status.PASSED), ledger, None, None, 0, "", swept)


def store(path, *runs):
    update_baseline(path, Results(list(runs), False, datetime.now(UTC), ""))
    return read_baseline(path, [run.notebook for run in runs])


def test_what_changed_is_listed(tmp_path):
    baseline = store(tmp_path / "b.json", a_run(1, model="x"))
    run = baseline.compare(a_run(2, machine={**H200, "driver": "590", "torch": "2.13"}, model="y", layer=3))
    changes = ("driver: 580 → 590", "torch: 2.11 → 2.13", "model: x → y", "layer: its default → 3")
    assert (run.status, run.comparison.changes) == ("failed", changes)


@pytest.mark.parametrize("ending", [Ending(Status.PASSED), Ending(Status.SKIPPED, "no GPU")])
def test_skipping_what_the_baseline_has_is_incomplete(tmp_path, ending):
    baseline = store(tmp_path / "b.json", a_run(1))
    run = baseline.compare(replace(a_run(1), own_ending=ending, ledger=Ledger(skipped=("no GPU",))))
    assert (run.status, run.message) == ("incomplete", "the baseline has metrics that this run lacks: 'error'")


def test_each_point_of_a_sweep_has_its_own_entry_and_an_update_keeps_the_rest(tmp_path):
    path = tmp_path / "b.json"
    store(path, a_run(9, "other"), *[a_run(layer, swept=("layer",), layer=layer) for layer in (1, 2)])
    baseline = store(path, a_run(5, layer=2), a_run(7, layer=3))

    runs = [a_run(0, "other"), *[a_run(0, layer=layer) for layer in (1, 2, 3, 4)], a_run(0)]
    before = [baseline.compare(run).comparison.findings["error"].before for run in runs]
    assert repr(before) == "[9, 1, 5, 7, nan, nan]"


@pytest.mark.parametrize(
    ("run", "lack"), [(a_run(1, swept=("layer",), layer=0), "a with this layer"), (a_run(1, "other"), "other")]
)
def test_a_run_that_the_baseline_lacks_has_not_passed(tmp_path, run, lack):
    run = store(tmp_path / "b.json", a_run(1)).compare(run)
    message = f"nothing was compared with the baseline: the baseline has no run of {lack}"
    assert (run.status, run.message) == ("incomplete", message)
    assert run.comparison.summary == "1 not comparable, so nothing was compared"


def test_but_one_that_skipped_itself_is_still_skipped(tmp_path):
    skipped = replace(a_run(1, "other"), own_ending=Ending(Status.SKIPPED, "off"), ledger=Ledger(skipped=("off",)))
    assert store(tmp_path / "b.json", a_run(1)).compare(skipped).status == "skipped"


@pytest.mark.parametrize(
    ("before", "now", "card"),
    [
        (Metric(1, **GRAPH), Metric(1, **GRAPH), "NVIDIA H100"),
        (Metric(1, unit="ms"), Metric(1, unit="s"), "NVIDIA H200"),
        (Metric(1), Metric(9), "NVIDIA H200"),
        (Metric(1), Metric(1, at_most=2, tolerance=math.inf), "NVIDIA H200"),
    ],
)
def test_a_run_passes_only_if_some_metric_was_compared(tmp_path, before, now, card):
    for others, status in [({}, "incomplete"), ({"error": Metric(1)}, "passed")]:
        baseline = store(tmp_path / "b.json", replace(a_run(1), ledger=Ledger({"m": before, **others}, machine=H200)))
        run = replace(a_run(1), ledger=Ledger({"m": now, **others}, machine={"card": card}))
        assert baseline.compare(run).status == status


def test_the_command_to_repeat_a_run_gives_the_same_verdict(workspace):
    source = workspace.notebook("a", "labkit.record('e', n, better='lower')", "labkit.finish()", parameters="n = 1")
    workspace.run(source, "--baseline", "my base.json", "--update-baseline")
    assert workspace.runs["a"]["command"] == f"labkit run {source}"

    workspace.run(source, "--sweep", "n", "2", "--baseline=my base.json", "--strict", "--timeout", 120)
    [run] = workspace.results["runs"]
    assert run["command"] == f"labkit run {source} -p n 2 --baseline 'my base.json' --strict --timeout 120"
    assert run["command"] in workspace.page.select_one(".run .command").text

    shutil.copy(workspace.folder / "my base.json", workspace.folder / "other.json")
    workspace.labkit("report", workspace.out, "--baseline", "other.json", "--out", workspace.out)
    [run] = workspace.results["runs"]
    assert run["command"] == f"labkit run {source} -p n 2 --baseline other.json --strict --timeout 120"
    assert workspace.labkit(*shlex.split(run["command"])[1:]).returncode == 1
    assert workspace.runs["a"]["status"] == "failed"


def test_an_update_that_fails_midway_leaves_the_baseline_whole(tmp_path, monkeypatch):
    path = tmp_path / "b.json"
    store(path, a_run(1))
    stored = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LabkitError, match=r"cannot write .*b\.json: No space"):
        store(path, a_run(2))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], stored)


def test_format_1_of_a_baseline_opens_with_a_bom_and_crlf(tmp_path):
    entry = {
        "notebook": "a",
        "parameters": {},
        "swept": [],
        "machine": H200,
        "metrics": {"error": {"value": 1, **LOWER}},
    }
    document = {"kind": "labkit baseline", "format": 1, "runs": [entry]}
    path = tmp_path / "b.json"
    store(path, a_run(1))
    assert json.loads(path.read_text()) == document
    path.write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_baseline(path, ["a"]).compare(a_run(2)).status == "failed"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}", "", "it is not JSON"),
        ('"format": 1', '"format": 2', "has format 2, and this labkit reads format 1"),
        ('"value": 1', '"value": "one"', "could not convert"),
        ('"value": 1', f'"value": {10**400}', "too large"),
        ('"metrics"', '"metric"', "lacks the key 'metrics'"),
        ('"notebook": "a"', '"notebook": "b"', "has none of these notebooks. It has: b"),
    ],
)
def test_a_baseline_that_cannot_serve_is_named(tmp_path, old, new, cause):
    path = tmp_path / "b.json"
    store(path, a_run(1))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(LabkitError, match=rf"b\.json.*{cause}"):
        read_baseline(path, ["a"])


def test_a_results_json_of_the_first_release_opens_as_a_report(workspace):
    assert workspace.labkit("report", RELEASED, "--out", workspace.out).returncode == 1
    old, new = json.loads((RELEASED / "results.json").read_text()), workspace.results
    assert all(now.items() >= then.items() for now, then in zip(new.pop("runs"), old.pop("runs"), strict=True))
    assert new.items() >= old.items()
    assert [name.text for name in workspace.page.select("#notebooks summary b")] == ["my_kernel"]


def test_and_as_a_baseline_whose_card_is_unknown(workspace):
    path = Path(shutil.copy(RELEASED / "results.json", workspace.folder))
    done = workspace.run(RELEASED / "my_kernel.ipynb", "-p", "error", "0.003", "--baseline", path)
    findings = workspace.runs["my_kernel"]["baseline"]["metrics"]
    verdicts = {"kernel error": "worse", "latency": "not comparable", "gain": "not comparable"}
    assert (done.returncode, {name: each["verdict"] for name, each in findings.items()}) == (1, verdicts)
    assert workspace.run(RELEASED / "my_kernel.ipynb", "--baseline", path, "--update-baseline").returncode == 2


def test_a_baseline_of_format_1_opens_whole():
    entries = read_baseline(STORED / "baseline-1.json", ["mine"]).entries
    assert [entry.to_json() for entry in entries] == json.loads((STORED / "baseline-1.json").read_bytes())["runs"]


def test_a_roster_of_format_1_opens_whole(workspace):
    roster = Path(shutil.copy(STORED / "roster-1.json", workspace.folder / ".roster.json"))
    assert workspace.labkit("report", ".", "--out", workspace.out).returncode == 1
    assert workspace.results["runs"] == json.loads(roster.read_bytes())["runs"]


@pytest.mark.parametrize(("source", "cause"), [(".", "there are no runs in ."), ("gone", "cannot read gone")])
def test_a_report_needs_runs(workspace, source, cause):
    done = workspace.labkit("report", source, "--out", "out")
    assert (done.returncode, list(workspace.folder.iterdir())) == (2, [])
    assert cause in done.stdout
