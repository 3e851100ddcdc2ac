import json
import math
import os
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

RELEASED = Path(__file__).parent / "released"
STORED = Path(__file__).parent / "stored"  # an earlier release wrote these too: never regenerate them
H200 = {"card": "NVIDIA H200", "cpu": "Xeon", "driver": "580", "torch": "2.11"}
LOWER = {"better": "lower"}
GRAPH = {"unit": "µs", "better": "lower", "method": "cuda-graph", "spread": 0.05}


def error(value):
    return {"error": {"value": value, **LOWER}}


def store(workspace, metrics, **others):
    entry = {"notebook": "a", "parameters": {}, "swept": [], "machine": H200, "metrics": metrics, **others}
    (path := workspace.folder / "b.json").write_text(
        json.dumps({"kind": "labkit baseline", "format": 1, "runs": [entry]})
    )
    return path


def judged(workspace, now, before, parameters=None, machine=H200, **log):
    """The entry in results.json of a run that has these metrics now, and had those before on an H200."""
    source = workspace.executed("a", now, parameters, machine=machine, **log)
    workspace.report(source, "--baseline", store(workspace, before))
    return workspace.runs["a"]


def verdicts(run):
    return {name: finding["verdict"] for name, finding in run["baseline"]["metrics"].items()}


def test_a_regression_inside_the_bounds_fails_and_is_named(workspace):
    cells = ["labkit.record('error', float(open('kernel').read()), at_most=1)", "labkit.record('gain', 1)"]
    source = workspace.notebook("a", *cells, "labkit.finish()")
    kernel, baseline = workspace.folder / "kernel", workspace.folder / "my baselines" / "b.json"

    def run(error, *options):
        kernel.write_text(str(error))
        return workspace.run(source, "--baseline", baseline, *options)

    assert run(0.1, "--update-baseline").returncode == 0
    assert workspace.runs["a"]["command"] == f"labkit run {source}"
    stored = baseline.read_bytes()
    assert workspace.report(workspace.out, "--baseline", baseline).returncode == 0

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
    baseline = store(workspace, error(1))
    for out, size, code in [("good", 1, 0), ("bad", 2, 1)]:
        source = workspace.executed("a", error(size), {"size": size})
        assert workspace.labkit("report", source, "--baseline", baseline, "--out", out).returncode == code

    assert workspace.labkit("report", "good", "bad", "--baseline", "b.json", "--out", workspace.out).returncode == 1
    judged = [(run["status"], run["swept"]) for run in workspace.results["runs"]]
    assert judged == [("passed", []), ("failed", [])]
    assert [plot["alt"] for plot in workspace.page.select(".plots img")] == ["error against size"]

    assert workspace.labkit("report", workspace.out, "--baseline", "b.json", "--out", "again").returncode == 1
    assert json.loads((workspace.folder / "again" / "results.json").read_text())["runs"] == workspace.results["runs"]


def test_merged_runs_serve_as_a_baseline_each_for_its_own_parameters(workspace):
    merged = [workspace.executed(layer, error(layer), {"layer": layer}) for layer in (1, 2)]
    workspace.labkit("report", *merged, "--out", "merged")
    workspace.report(workspace.executed("a", error(9), {"layer": 2}), "--baseline", "merged/results.json")
    assert workspace.runs["a"]["baseline"]["metrics"]["error"]["before"] == 2


@pytest.mark.parametrize("command", [["run", RELEASED / "my_kernel.ipynb"], ["report", RELEASED]])
def test_a_report_never_replaces_the_baseline(workspace, command):
    path = Path(shutil.copy(RELEASED / "results.json", workspace.folder))
    done = workspace.labkit(*command, "--baseline", path, "--out", ".")
    assert (done.returncode, path.read_bytes()) == (2, (RELEASED / "results.json").read_bytes())
    assert "would replace the baseline" in done.stdout


NOISE_RULE = [  # before, now, what else `record` was given, the verdict
    (1, 1.04, LOWER, "within noise"),
    (1, 1.06, LOWER, "worse"),
    (1, 0.9, LOWER, "better"),
    (-1, -1.1, {"better": "higher"}, "worse"),
    (1, 0.9, {"at_least": 0}, "worse"),
    (1, 1.1, {**LOWER, "tolerance": 0.1}, "within noise"),
    (1, 1.001, {**LOWER, "tolerance": 0}, "worse"),
    (1, 2, {}, "not comparable"),
    (0, 2, {**LOWER, "tolerance": "inf"}, "not comparable"),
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
]


def test_the_noise_rule(workspace):
    before, now = ({repr(case): {"value": str(case[side]), **case[2]} for case in NOISE_RULE} for side in (0, 1))
    assert verdicts(judged(workspace, now, before)) == {repr(case): case[3] for case in NOISE_RULE}


@pytest.mark.parametrize("machine", [{**H200, "card": "NVIDIA H100"}, {"cpu": "Xeon"}, {}])
def test_times_are_compared_only_on_the_same_kind_of_card(workspace, machine):
    times = ["µs", "us", "tokens/s", "ms/token", "TFLOPS", "msec", "ms / token", "tokens per second", "TOPS"]
    expected = dict.fromkeys(times, "not comparable") | dict.fromkeys(["bits per weight", "bits", ""], "worse")
    now, before = ({unit: {"value": value, "unit": unit or None, **LOWER} for unit in expected} for value in (2, 1))
    assert verdicts(judged(workspace, now, before, machine=machine)) == expected


def test_nor_across_units_or_methods(workspace):
    now = {"unit": {"value": 500, **GRAPH, "unit": "ms"}, "method": {"value": 500, **GRAPH, "method": "eager"}}
    run = judged(workspace, now, {name: {"value": 1, **GRAPH} for name in now})
    assert verdicts(run) == dict.fromkeys(now, "not comparable")


def test_what_changed_is_listed(workspace):
    now = workspace.executed(
        "a", error(2), {"layer": 3, "model": "y"}, machine=H200 | {"driver": "590", "torch": "2.13"}
    )
    workspace.report(now, "--baseline", store(workspace, error(1), parameters={"model": "x"}))
    changes = ["driver: 580 → 590", "torch: 2.11 → 2.13", "model: x → y", "layer: its default → 3"]
    assert (workspace.runs["a"]["status"], workspace.runs["a"]["baseline"]["changes"]) == ("failed", changes)


@pytest.mark.parametrize("rest", [{}, {"other": 1}])
def test_skipping_what_the_baseline_has_is_incomplete(workspace, rest):
    run = judged(workspace, rest, error(1), skipped=["no GPU"])
    assert (run["status"], run["message"]) == ("incomplete", "the baseline has metrics that this run lacks: 'error'")


def test_each_point_of_a_sweep_has_its_own_entry_and_an_update_keeps_the_rest(workspace):
    cell = "labkit.record('error', layer + shift, better='lower'); labkit.finish()"
    source = workspace.notebook("a", cell, parameters="layer = 0\nshift = 0")
    update = ["--baseline", store(workspace, error(1), parameters={"layer": 1}, swept=["layer"]), "--update-baseline"]
    stored = json.loads(update[1].read_text())
    stored["runs"] += [
        stored["runs"][0] | each for each in ({"parameters": {"layer": 2}}, {"notebook": "other", "swept": []})
    ]
    update[1].write_text(json.dumps(stored))
    workspace.run(source, "-p", "layer", 2, "-p", "shift", 3, *update)

    points = [workspace.executed(layer, error(0), {"layer": layer}) for layer in (1, 2, 3)]
    others = [workspace.executed(name, error(0), source=name) for name in ("other", "unknown")]
    off = workspace.executed("off", {}, source="off", skipped=["no GPU"])
    done = workspace.report(*points, *others, off, *update[:2])
    *runs, skipped = workspace.results["runs"]
    assert [run["baseline"]["metrics"]["error"]["before"] for run in runs] == [1, 5, "nan", 1, "nan"]

    # A run that the baseline lacks has not passed, but one that skipped itself is still skipped.
    for run, lack in [(runs[2], "a with this layer"), (runs[4], "unknown")]:
        message = f"nothing was compared with the baseline: the baseline has no run of {lack}"
        assert (run["status"], run["message"]) == ("incomplete", message)
    assert "1 not comparable, so nothing was compared" in done.stdout
    assert skipped["status"] == "skipped"


@pytest.mark.parametrize(
    ("before", "now", "card"),
    [
        (GRAPH, GRAPH, "NVIDIA H100"),
        ({"unit": "ms"}, {"unit": "s"}, "NVIDIA H200"),
        ({}, {"value": 9}, "NVIDIA H200"),
        ({}, {"at_most": 2, "tolerance": "inf"}, "NVIDIA H200"),
    ],
)
def test_a_run_passes_only_if_some_metric_was_compared(workspace, before, now, card):
    for others, status in [({}, "incomplete"), (error(1), "passed")]:
        metrics = [{"m": {"value": 1, **each}, **others} for each in (now, before)]
        assert judged(workspace, *metrics, machine={"card": card})["status"] == status


def test_the_command_to_repeat_a_run_gives_the_same_verdict(workspace):
    source = workspace.notebook("a", "labkit.record('e', n, better='lower')", "labkit.finish()", parameters="n = 1")
    store(workspace, {"e": {"value": 1}}).rename(workspace.folder / "my base.json")
    workspace.run(source, "--sweep", "n", "2", "--baseline=my base.json", "--strict", "--timeout", 120)
    [run] = workspace.results["runs"]
    assert workspace.results["strict"]
    assert run["command"] == f"labkit run {source} -p n 2 --baseline 'my base.json' --strict --timeout 120"
    assert run["command"] in workspace.page.select_one(".run .command").text

    shutil.copy(workspace.folder / "my base.json", workspace.folder / "other.json")
    workspace.labkit("report", workspace.out, "--baseline", "other.json", "--out", workspace.out)
    [run] = workspace.results["runs"]
    assert run["command"] == f"labkit run {source} -p n 2 --baseline other.json --strict --timeout 120"
    assert workspace.labkit(*shlex.split(run["command"])[1:]).returncode == 1
    assert workspace.runs["a"]["status"] == "failed"


def test_an_update_that_fails_midway_leaves_the_baseline_whole(workspace, monkeypatch):
    path, sync = store(workspace, error(1)), os.fsync
    stored = path.read_bytes()

    def full(descriptor):
        if (workspace.out / "report.html").exists():  # the baseline is written after it
            raise OSError(28, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    source = workspace.notebook("a", "labkit.record('error', 2); labkit.finish()")
    assert "b.json: No space" in workspace.run(source, "--baseline", path, "--update-baseline").stdout
    assert (list(workspace.folder.glob(".*")), path.read_bytes()) == ([], stored)


def test_a_baseline_opens_with_a_bom_and_crlf(workspace):
    path = store(workspace, error(1))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    workspace.report(workspace.executed("a", error(2)), "--baseline", path)
    assert verdicts(workspace.runs["a"]) == {"error": "worse"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}", "", "it is not JSON"),
        ('"format": 1', '"format": 2', "has format 2, and this labkit reads format 1"),
        ('"value": 1', '"value": "one"', "runs.0.metrics.error.value: Input should be a valid number"),
        ('"value": 1', f'"value": {10**400}', "value: Input should be a valid number"),
        ('"metrics"', '"metric"', "runs.0.metrics: Field required"),
        ('"notebook": "a"', '"notebook": "b"', "has none of these notebooks. It has: b"),
    ],
    ids=lambda text: text[:20],
)
def test_a_baseline_that_cannot_serve_is_named(workspace, old, new, cause):
    path = store(workspace, error(1))
    path.write_text(path.read_text().replace(old, new))
    done = workspace.report(workspace.executed("a", error(1)), "--baseline", path)
    assert done.returncode == 2
    assert "b.json" in done.stdout and cause in done.stdout


def test_a_results_json_of_format_1_opens_whole(workspace):
    assert workspace.labkit("report", RELEASED, "--out", workspace.out).returncode == 1
    old, new = json.loads((RELEASED / "results.json").read_text()), workspace.results
    assert new["runs"] == old["runs"]
    assert [new[key] for key in ("platform", "versions")] == [old["platform"], old["versions"]]
    assert [name.text for name in workspace.page.select("#notebooks summary b")] == ["my_kernel"]


def test_and_serves_as_a_baseline_that_is_never_updated(workspace):
    path = Path(shutil.copy(RELEASED / "results.json", workspace.folder))
    workspace.report(workspace.executed("a", {"kernel error": 0.003}, source="my_kernel"), "--baseline", path)
    assert verdicts(workspace.runs["a"]) == {"kernel error": "worse", "latency": "missing", "gain": "missing"}
    assert workspace.run(RELEASED / "my_kernel.ipynb", "--baseline", path, "--update-baseline").returncode == 2


def test_a_baseline_of_format_1_stays_whole_through_an_update(workspace):
    path = Path(shutil.copy(STORED / "baseline-1.json", workspace.folder))
    source = workspace.notebook("a", "labkit.record('error', 1, better='lower'); labkit.finish()")
    workspace.run(source, "--baseline", path, "--update-baseline")
    updated = json.loads(path.read_text())
    added = {"notebook": "a", "parameters": {}, "swept": [], "machine": workspace.runs["a"]["machine"]}
    assert updated["runs"].pop() == {**added, "metrics": error(1)}
    assert updated == json.loads((STORED / "baseline-1.json").read_bytes())


def test_a_rank_assignment_of_format_1_opens_whole(workspace):
    stored = Path(shutil.copy(STORED / "roster-1.json", workspace.folder / ".roster.json"))
    assert workspace.labkit("report", ".", "--out", workspace.out).returncode == 1
    assert workspace.results["runs"] == json.loads(stored.read_bytes())["runs"]


@pytest.mark.parametrize(("source", "cause"), [(".", "there are no runs in ."), ("gone", "cannot read gone")])
def test_a_report_needs_runs(workspace, source, cause):
    done = workspace.labkit("report", source, "--out", "out")
    assert (done.returncode, list(workspace.folder.iterdir())) == (2, [])
    assert cause in done.stdout
