import contextlib
import math
import subprocess
import sys
from importlib.metadata import version

import numpy as np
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


@pytest.mark.parametrize(("error", "code"), [("0.5", 0), ("2.0", 1)])
def test_plain_papermill_fails_when_a_bound_fails(workspace, error, code):
    source = workspace.notebook("a", "labkit.record('e', error, at_most=1)", "labkit.finish()", parameters="error = 0")
    command = [
        "papermill",
        source,
        workspace.folder / "out.ipynb",
        "-k",
        "python3",
        "-l",
        "python",
        "-p",
        "error",
        error,
    ]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == code
    assert ("e is 2, expected at most 1" in done.stderr) == bool(code)

    # The source lies in the same folder, and is no run.
    assert workspace.labkit("report", ".", "--out", workspace.out).returncode == code
    [run] = workspace.results["runs"]
    assert (run["notebook"], run["status"]) == ("a", "failed" if code else "passed")
    assert (run["parameters"], run["metrics"]["e"]["value"]) == ({"error": float(error)}, float(error))
    assert run["machine"]["torch"] == version("torch")
