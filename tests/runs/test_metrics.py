import contextlib
import math
from importlib.metadata import version

import numpy as np
import papermill
import pytest
import torch

import labkit
from labkit.records import Timing


@pytest.fixture(autouse=True)
def fresh_log():
    with contextlib.suppress(labkit.LabkitError):
        labkit.finish()


@pytest.mark.parametrize(
    ("value", "bounds", "passed"),
    [
        (1, {"at_most": 1}, True),
        (1, {"at_least": 1}, True),
        (1.5, {"at_most": 1}, False),
        (-1, {"at_least": 0}, False),
        (1, {"at_most": 0}, False),
        (3, {"at_least": 1, "at_most": 2}, False),
        (math.nan, {"at_most": math.inf}, False),
        (math.nan, {"at_least": 0}, False),
        (math.inf, {"at_least": 0}, False),
        (-math.inf, {"at_most": 0}, False),
        (math.nan, {}, False),
        (1, {}, None),
    ],
)
def test_bounds(value, bounds, passed, capsys):
    labkit.record("a", value, **bounds)
    assert capsys.readouterr().out[0] == {True: "✓", False: "✗", None: "•"}[passed]


@pytest.mark.parametrize(
    "value", [np.float32(2), np.int64(2), np.array([2.0]), torch.tensor(2.0, dtype=torch.bfloat16), torch.tensor([2])]
)
def test_scalars_of_numpy_and_torch(value, capsys):
    labkit.record("two", value, at_most=value, unit="µs")
    assert "✓ two = 2 µs (at most 2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"value": "0.1"}, "value must be one real number, got '0.1'"),
        ({"value": None}, "value must be one real number"),
        ({"value": torch.zeros(2, 3)}, r"shape \[2, 3\]"),
        ({"at_most": math.nan}, "at_most must not be NaN"),
        ({"better": "less"}, "'lower' or 'higher'"),
        ({"tolerance": -1}, "tolerance must not be negative"),
        ({"unit": 3}, "unit must be a string"),
        ({"value": Timing(1, 0, "eager"), "unit": "ms"}, "a timing is kept in µs"),
        ({"name": ""}, "name must be"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(labkit.LabkitError, match=cause):
        labkit.record(**{"name": "a", "value": 1, **arguments})


def test_a_timing_keeps_its_spread_and_method_and_infinities_survive_json(workspace):
    cells = ["from labkit.records import Timing; labkit.record('t', Timing(30.0, 0.2, 'cuda-graph'))"]
    workspace.run(workspace.notebook("a", *cells, "labkit.record('a', -1e999, at_most=1e999)"))
    time, infinite = workspace.runs["a"]["metrics"].values()
    assert time.items() >= {"value": 30, "unit": "µs", "better": "lower", "spread": 0.2, "method": "cuda-graph"}.items()
    assert (infinite["value"], infinite["at_most"]) == ("-inf", "inf")


def test_finish_names_every_failure_and_then_starts_afresh():
    labkit.record("error", 1.00001, at_most=1)
    labkit.record("gain", 0.5, at_least=0.9)
    with pytest.raises(labkit.LabkitError, match=r"error is 1\.00001, expected at most 1; gain is 0\.5, expected at"):
        labkit.finish()
    with pytest.raises(labkit.LabkitError, match="no metric was recorded"):
        labkit.finish()


def test_a_loop_cannot_bury_a_failure():
    for value in (0, 5, 0):
        labkit.record("error", value, at_most=1)
    with pytest.raises(labkit.LabkitError, match="error is 5"):
        labkit.finish()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_fails_without_a_bound(value):
    labkit.record("error", value)
    labkit.record("error", 0.5)
    with pytest.raises(labkit.LabkitError, match=f"error is {value}, expected a finite number"):
        labkit.finish()


def test_plain_papermill_fails_when_a_bound_fails(workspace):
    source = workspace.notebook("a", "labkit.record('e', error, at_most=1)", "labkit.finish()", parameters="error = 0")
    options = {"kernel_name": "python3", "language": "python", "progress_bar": False}
    papermill.execute_notebook(source, workspace.folder / "1.ipynb", {"error": 0.5}, **options)
    with pytest.raises(papermill.PapermillExecutionError, match="e is 2, expected at most 1"):
        papermill.execute_notebook(source, workspace.folder / "2.ipynb", {"error": 2.0}, **options)

    # The source lies in the same folder, and is no run.
    assert workspace.report(".").returncode == 1
    runs = workspace.results["runs"]
    assert [(run["notebook"], run["status"]) for run in runs] == [("a", "passed"), ("a", "failed")]
    assert [(run["parameters"]["error"], run["metrics"]["e"]["value"]) for run in runs] == [(0.5, 0.5), (2, 2)]
    assert runs[0]["machine"]["torch"] == version("torch")


def test_summarize_takes_only_a_table_and_prints_nothing_else(capsys):
    labkit.summarize(model="a", layer=0, device="CPU")
    assert capsys.readouterr().out == ""
    with pytest.raises(labkit.LabkitError, match=r"table must come from labkit\.views\.table, got list"):
        labkit.summarize(table=[{"format": "nvfp4"}])
