import base64
import json
import os
import random
from io import BytesIO

import pytest
from matplotlib.text import Text
from nbformat.v4 import new_output
from PIL import Image

from labkit.runs import metrics, report
from labkit.runs.execution import find_slots
from labkit.runs.plan import plan_jobs
from labkit.runs.report import plots


@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        ("x = 0", "64, 1,16,", [64, 1, 16]),
        ("x: int | None = None", "-1..1,none,7 .. 7", [-1, 0, 1, None, 7]),
        ("x = 0.5", "1..2,1e-3", [1.0, 2.0, 1e-3]),
        ("x = ''", "../a,sample:qwen3,007", ["../a", "sample:qwen3", "007"]),
        ("x: list[int] = []", "[1,16],64", [[1, 16], [64]]),
        ("x = 0", "1,1", [1, 1]),
        ("x = ''", "a b\r\nc\r\n", ["a b", "c"]),
    ],
)
def test_values_take_the_declared_type_and_keep_their_order(workspace, declaration, text, expected):
    jobs = plan_jobs([str(workspace.notebook("a", parameters=declaration))], {}, {"x": text}, workspace.out)
    assert repr([job.parameters["x"] for job in jobs]) == repr(expected)
    assert {job.output.parent for job in jobs} == {workspace.out}
    assert len({job.output for job in jobs}) == len(expected)


def test_sweeps_make_a_product_of_the_parameters_that_a_notebook_has(workspace):
    declarations = {"both": "x = 0\ny = ''", "one": "y = ''", "none": "z = 0"}
    sources = [str(workspace.notebook(name, parameters=code)) for name, code in declarations.items()]
    jobs = plan_jobs(sources, {}, {"x": "9..10", "y": "b,a"}, workspace.out)
    assert [job.output.stem for job in jobs] == [
        *["both-x-9-y-b", "both-x-9-y-a", "both-x-10-y-b", "both-x-10-y-a"],
        *["one-y-b", "one-y-a", "none"],
    ]


# The first run waits for the last to start, so it ends after the second. Holding a GPU twice raises.
SHARING = """
import os, time
gpu = os.environ['CUDA_VISIBLE_DEVICES']
open(f'holds-{gpu}', 'x').close()
open(f'started-{n}', 'x').close()
while n == 0 and not os.path.exists('started-2'):
    time.sleep(0.02)
labkit.record('gpu', int(gpu))
labkit.record('square', n * n, at_most=9)
os.remove(f'holds-{gpu}')
if n == 1:
    os.kill(os.getpid(), 9)
"""


def test_runs_overlap_on_separate_gpus_and_are_listed_and_plotted_in_order(workspace):
    source = workspace.notebook("a", SHARING, "labkit.finish()", parameters="n = 0")
    done = workspace.run(source, "--sweep", "n", "0..2", "--jobs", 3, "--timeout", 200, CUDA_VISIBLE_DEVICES="4,6")

    assert "Running 2 at a time" in done.stdout
    runs = workspace.results["runs"]
    assert [(run["parameters"]["n"], run["status"]) for run in runs] == [(0, "passed"), (1, "crashed"), (2, "passed")]
    first, second, third = (run["metrics"]["gpu"]["value"] for run in runs)
    assert ({first, second}, third) == ({4, 6}, second)
    assert [plot["alt"] for plot in workspace.page.select(".plots img")] == ["gpu against n", "square against n"]


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-aa, NVIDIA H100, 580.1'\necho '1, GPU-bb, NVIDIA H200, 580.1'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    metrics._cards.cache_clear()
    yield
    metrics._cards.cache_clear()


@pytest.mark.parametrize(
    ("visible", "slots", "card"),
    [
        (None, ["0", "1"], "NVIDIA H100 and NVIDIA H200"),
        ("1", [None], "NVIDIA H200"),
        ("GPU-aa", [None], "NVIDIA H100"),
        ("", [None] * 3, None),
        ("-1", [None] * 3, None),
    ],
)
def test_slots_and_the_card_follow_the_visible_gpus(two_cards, monkeypatch, visible, slots, card):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in find_slots(3)] == slots
    assert metrics.describe_machine().get("card") == card


def test_a_long_sweep_shows_the_first_run_and_as_many_failures_as_fit_in_10_mb(workspace):
    picture = new_output("display_data", {"image/png": base64.b64encode(random.Random(0).randbytes(250_000)).decode()})
    for layer in range(48):
        workspace.executed(layer, {"gain": 1, "error": 0.5 if layer < 5 else 2}, {"layer": layer}, outputs=[picture])
    workspace.labkit("report", ".", "--out", workspace.out)

    assert 9e6 < (workspace.out / "report.html").stat().st_size < 10e6
    page = workspace.page
    assert [name.text for name in page.select("#notebooks summary b")][:3] == ["0", "5", "6"]
    assert len(page.select(".point")) == 48
    assert [plot["alt"] for plot in page.select(".plots img")] == ["error against layer", "gain against layer"]
    assert all(page.select(link) for link in {tag["href"] for tag in page.select("[href]")} - {"#verdict"})


@pytest.fixture
def drawn(monkeypatch):
    """The axes of the report's plots."""
    found, annotate = [], plots._annotate
    monkeypatch.setattr(plots, "_annotate", lambda axes, *rest: (found.append(axes), annotate(axes, *rest)))
    return found


@pytest.mark.parametrize("bound", [None, 0.006, 1])
def test_a_plot_shows_bound_and_noise_and_makes_no_trend_of_the_noise(workspace, drawn, bound):
    values = [0.00200, 0.00201, 0.00202]
    for layer, value in enumerate(values):
        workspace.executed(layer, {"error": {"value": value, "at_most": bound}}, {"layer": layer})
    workspace.report(".")

    [axes] = drawn
    to_height = axes.transScale + axes.transLimits
    low, high, limit = (to_height.transform((1, value))[1] for value in (values[0], values[-1], bound or values[0]))
    assert 0 < high - low < 0.02 and 0 < limit < 1
    assert ("bound" in [line.get_label() for line in axes.lines]) == bool(bound)
    assert axes.collections[0].get_segments()[0][:, 1].tolist() == pytest.approx([0.0019, 0.0021])
    sizes = [text.get_fontsize() for text in axes.figure.findobj(Text) if text.get_text()]
    assert min(sizes) / 72 / axes.figure.get_figwidth() * 358 >= 9  # pixels, on a phone


def test_a_plot_has_a_line_for_each_value_of_the_other_parameter(workspace, drawn):
    points = {(256, "a"): 0.3, (1, "a"): 0.1, (16, "a"): 0.2, (1, "$b"): 0.4, (16, "$b"): 2, (256, "$b"): "nan"}
    for number, ((tokens, format), value) in enumerate(points.items()):
        workspace.executed(number, {"error": value}, {"format": format, "tokens": tokens})
    workspace.labkit("report", ".", "--out", workspace.out)

    [axes] = drawn
    lines = {line.get_label(): json.dumps(line.get_xydata().tolist()) for line in axes.lines}
    assert lines["format = a"] == "[[1.0, 0.1], [16.0, 0.2], [256.0, 0.3]]"
    assert lines["format = $b"] == "[[1.0, 0.4], [16.0, 2.0], [256.0, NaN]]"
    assert lines["failed"] == "[[16.0, 2.0]]"
    assert {"no value", "bound"} < lines.keys()
    assert (axes.get_xlabel(), axes.get_xscale()) == ("tokens", "log")
    Image.open(BytesIO(base64.b64decode(workspace.page.select_one(".plots img")["src"].partition(",")[2]))).verify()


@pytest.mark.parametrize(
    "labels",
    [
        {"~/models/Qwen3-30B-A3B-FP8": "…s/Qwen3-30B-A3B-FP8", "bf16": "bf16"},
        {"~/gptq/final/model.safetensors": "~/gptq/…", "~/awq/final/model.safetensors": "~/awq/…"},
        {
            "a/final/model.safetensors": "1: …l/model.safetensors",
            "b/final/model.safetensors": "2: …l/model.safetensors",
            "c": "3: c",
        },
    ],
)
def test_long_values_keep_labels_and_so_lines_of_their_own(labels):
    assert plots._labels(labels) == labels


def test_many_metrics_and_long_texts_leave_the_failures_in_a_report_of_limited_size(workspace, monkeypatch):
    monkeypatch.setattr(report, "_MOST_PLOTS", 1)
    for limit in ("_MOST_BYTES", "_MOST_VERDICT_BYTES"):  # at a tenth of the size
        monkeypatch.setattr(report, limit, getattr(report, limit) // 10)
    long = "x" * 10**5
    outputs = [new_output("stream", name="stdout", text=long), new_output("error", ename="E", evalue=long)]
    workspace.labkit("report", workspace.executed("a", {"bad": 0}, outputs=outputs), "--out", ".")
    results = json.loads((workspace.folder / "results.json").read_text())
    [first] = results["runs"]
    metrics = {f"{long[:4000]} {expert}": {"value": 0} for expert in range(40)}
    for layer in range(1, 6):
        bad = {"bad": {"value": layer, "at_most": 4}}
        own = {"output": f"{layer}.ipynb", "parameters": {"layer": layer}, "metrics": metrics | bad}
        results["runs"].append(first | own | {"conclusion": long, "basis": long})
    (workspace.folder / "results.json").write_text(json.dumps(results))
    workspace.report(".")

    page = workspace.page
    assert (workspace.out / "report.html").stat().st_size < 1e6
    assert [row.td.text for row in page.select(".metrics tbody tr")] == ["bad"]
    assert "60,000 characters left out" in page.select_one("#notebooks .stdout").text
    assert "98,003 characters left out" in first["message"]


def test_a_folder_stands_for_its_notebooks_in_any_letter_case(workspace):
    workspace.executed("good", {"error": 0.5})
    workspace.executed("BAD", {"error": 2}).rename(workspace.folder / "BAD.IPYNB")
    (workspace.folder / "._good.ipynb").write_bytes(b"\0\5\26\7")
    assert workspace.labkit("report", ".", "--out", workspace.out).returncode == 1
    assert {name: run["status"] for name, run in workspace.runs.items()} == {"BAD": "failed", "good": "passed"}
