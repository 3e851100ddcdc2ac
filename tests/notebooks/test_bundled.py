import json
import re
import sys
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
import torch
from typer.testing import CliRunner

import labkit
from labkit.bench.recording import bundled_recordings
from labkit.cli import app
from labkit.records import Timing
from labkit.runs import metrics
from tests.checkpoints.handmade import copy_of

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
NUMBER = re.compile(r"(?<![\w.-])(\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?)(%?)(?![\w-]|\.\d)")  # not in fp8, 4-bit or 3.6.0
BASELINE = ROOT / "data/baseline.json"
# A GPU gets larger samples, and only Linux has Triton's interpreter.
BASELINE_APPLIES = sys.platform == "linux" and not torch.cuda.is_available()


@pytest.fixture(autouse=True)
def fresh_session(monkeypatch):
    monkeypatch.setattr(metrics, "session", metrics.Session())


def run(out, *arguments):
    """The command in this process, and each notebook in a kernel."""
    done = CliRunner().invoke(app, ["run", *arguments, "--out", str(out)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads((out / "results.json").read_text(encoding="utf-8"))["runs"]


def execute(name, names, self_tests=True, **parameters):
    """Without a kernel, whose start and imports cost more than a small model's whole run."""
    (path,) = ROOT.glob(f"notebooks/{name}*")
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code" and (self_tests or "self-test" not in cell.metadata.get("tags", [])):
            exec(cell.source, names)
            names |= parameters if "parameters" in cell.metadata.get("tags", []) else {}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_passes_and_gives_the_report_what_it_needs(name, tmp_path):
    arguments, weights = [], "synthetic sample:"
    if name == "10_real_model":
        from tests.integrations.tiny_models import save_model, tiny_model

        model = save_model(tiny_model(), tmp_path / "tiny")
        arguments, weights = ["-p", "enabled", "true", "-p", "model", str(model), "-p", "formats", "int8"], "tiny,"
        arguments += ["-p", "most_tokens", "64"]
    elif BASELINE_APPLIES:
        arguments = ["--baseline", str(BASELINE)]
    (result,) = run(tmp_path, name, *arguments)
    assert result["status"] == "passed"
    if "--baseline" in arguments:
        findings = result["baseline"]["metrics"].items()
        new = [metric for metric, finding in findings if finding["detail"] == "not in the baseline"]
        assert not new, "run `make baseline`"
    assert any(metric["passed"] for metric in result["metrics"].values())

    planted = [metric for label, metric in result["metrics"].items() if label.startswith("planted")]
    assert all(metric["self_test"] for metric in planted)

    (executed,) = tmp_path.glob("*.ipynb")
    cells = [cell for cell in nbformat.read(executed, 4).cells if cell.cell_type == "code"]

    def outputs(tag=None):
        return [output for cell in cells if tag in [None, *cell.metadata.get("tags", [])] for output in cell.outputs]

    if name != "09_debug_a_kernel":  # whose plots are of planted faults, which are not for the report's top
        assert any("image/png" in output.get("data", {}) for output in outputs("key-plot"))
    # A saved notebook keeps no widgets, so a control's picture is an output of its own.
    below_controls = [after.data for before, after in pairwise(outputs()) if WIDGET in before.get("data", {})]
    assert below_controls and all("image/png" in data and WIDGET not in data for data in below_controls)
    assert outputs("basis")[0].text.startswith(f"Weights: {weights}")
    assert outputs("conclusion")
    assert weights.split()[-1].rstrip(",") in result["summary"]["model"]
    assert result["summary"]["device"]
    if name == "03_error_histograms":
        assert {"nvfp4", "int8"} < {row[0] for row in result["summary"]["table"]["rows"]}
    if name != "09_debug_a_kernel":
        assert unrecorded_numbers(result) == []
    elif BASELINE_APPLIES:  # also those faults that the stored layer's tokens cannot show
        assert "of 15 planted faults" in result["conclusion"]


def unrecorded_numbers(result):
    """Those of the conclusion that are no metric's value, to the digits shown. Whole ones may be in a name instead."""
    values = [metric["value"] for metric in result["metrics"].values()]
    named = {text for text, _ in NUMBER.findall(" ".join(result["metrics"]))}
    conclusion = re.sub(r"[Ll]ayers? \d+((\.\.|, )\d+)*", "", result["conclusion"])  # these name, and do not measure

    def is_recorded(text, percent):
        half_a_digit = 0.501 * 10.0 ** Decimal(text.replace(",", "")).as_tuple().exponent
        shown = float(text.replace(",", ""))
        return any(abs(value * (100 if percent else 1) - shown) <= half_a_digit for value in values)

    return [each for each in NUMBER.findall(conclusion) if not (each[0] in named or is_recorded(*each))]


def test_the_check_up_comes_before_a_broken_file_stops_notebook_01(tmp_path):
    folder = copy_of("qwen3-nvfp4-modelopt", tmp_path)
    shard = max(folder.glob("model-*.safetensors"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-100])
    names = {}
    with pytest.raises(labkit.LabkitError, match=shard.name):
        execute("01", names, model=str(folder))
    assert shard.name in {finding.shard for finding in names["report"].findings}
    with pytest.raises(labkit.LabkitError, match="findings that would break a run"):
        labkit.finish()


def test_the_baseline_holds_ci_to_no_time():
    """A time that is recorded as a plain number would be compared whenever CI has the same kind of CPU."""
    metrics = [metric for run in json.loads(BASELINE.read_text())["runs"] for metric in run["metrics"].values()]
    assert {metric.get("method") for metric in metrics if metric.get("unit") == "µs"} == {"wall-clock"}


def test_the_whole_model_is_skipped_unless_it_is_asked_for(capsys):
    execute("10", {})
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines] == ["Skipped", "Skipped"]  # the reason, and the verdict
    assert "labkit run 10 -p enabled true" in lines[0]


@pytest.mark.parametrize("name", ["02", "03", "08"])
def test_a_quantized_hash_layer_with_a_shared_expert_and_saved_tokens(name, capsys):
    case = ROOT / "tests/golden/deepseek-v4-mxfp4-hash"
    execute(name, {}, model=str(case), inputs=str(case / "expected.safetensors"), depth=2, tokens=[4])
    assert "Passed" in capsys.readouterr().out.splitlines()[-1]


@pytest.fixture
def passes_on_random(tmp_path, capsys, monkeypatch):
    """Runs a notebook on a config's random layer, without what is slow and the same for every model."""
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)
    monkeypatch.setattr("labkit.bench.roofline.time", lambda *_, **__: Timing(1.0, 0.0, "wall-clock"))
    monkeypatch.setattr("labkit.notebook.checks.why_not_triton", lambda _: "it is slow")

    def passes(name, config):
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "num_experts_per_tok": 1}))
        execute(name, {}, self_tests=False, model=f"random:{tmp_path}", tokens=[4], block=16, depth=1)
        return "Passed" in capsys.readouterr().out.splitlines()[-1]

    return passes


@pytest.mark.parametrize("name", ["01", "05", "06", "07"])  # those that take a layer apart
def test_a_layer_with_no_gate_and_latent_projections(name, passes_on_random):
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "E", "mlp_hidden_act": "relu2", "hidden_size": 64}
    sizes = {"moe_latent_size": 32, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 16}
    assert passes_on_random(name, config | sizes | {"n_routed_experts": 2})


@pytest.mark.parametrize("name", ["07", "08"])
def test_clamped_values_on_a_tie_raise_no_alarm(name, passes_on_random):
    """The massive token takes gpt-oss's experts to 56 and -42, and 42 / 56 of 448 lies midway between two scales."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 2}
    assert passes_on_random(name, {"model_type": "gpt_oss", **sizes})


def test_every_gpu_curve_that_a_notebook_draws_is_recorded_with_right_outputs():
    sources = "".join(cell.source for path in ROOT.glob("notebooks/*.ipynb") for cell in nbformat.read(path, 4).cells)
    wanted = set(re.findall(r'recorded\(lab, "([^"]+)"\)', sources))
    recordings = bundled_recordings()
    assert wanted and recordings
    for recording in recordings:
        assert wanted == recording.sweeps.keys()
        assert all(point.timing for sweep in recording.sweeps.values() for point in sweep.points)
