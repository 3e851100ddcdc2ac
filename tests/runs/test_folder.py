"""What `--out` may replace. `labkit report` takes the same way as `labkit run`, and needs no kernel."""

import json
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from labkit.runs.folder import claim

RELEASED = Path(__file__).parent / "released"
EXAMPLE = Path(__file__).parents[2] / "outputs" / "example"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("command", ["run", "report"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results.json", '{"accuracy": 0.93}'),
        ("results.json", '{"format": 1, "passed": true, "runs": []}'),
        ("results.json", "[" * 5000),
        ("report.html", "<!DOCTYPE html><title>My notes on a labkit report</title>"),
        ("junit.xml", '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'),
        (".roster.json", "[]"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_labkit_did_not_write_is_refused_and_left(workspace, command, name, text):
    workspace.out.mkdir(parents=True)
    (workspace.out / name).write_text(text)
    done = workspace.labkit(command, workspace.executed("a", {"error": 0}), "--out", workspace.out)
    assert (done.returncode, contents(workspace.out)) == (2, {name: text.encode()})
    assert name in done.stdout


def test_a_file_that_comes_during_the_run_is_moved_aside(workspace):
    write = "for name in ('results.json', 'a.ipynb'): open(f'outputs/latest/{name}', 'w').write('mine')"
    done = workspace.run(workspace.notebook("a", write, "labkit.record('e', 0)", "labkit.finish()"))
    assert (done.returncode, workspace.runs["a"]["status"]) == (0, "passed")
    kept = {path.name: path.read_text() for path in workspace.out.glob("earlier/*/*")}
    assert kept == {"results.json": "mine", "a.ipynb": "mine"}


def test_a_pass_is_replaced_and_a_failure_is_kept_whole(workspace):
    for _ in range(2):
        assert workspace.report(workspace.executed("a", {"error": 0})).returncode == 0
    assert workspace.report(workspace.executed("a", {"error": 2})).returncode == 1
    assert not (workspace.out / "earlier").exists()
    failure = contents(workspace.out)

    done = workspace.run(workspace.notebook("a", "labkit.record('e', 0)", "labkit.finish()"))
    [kept] = (workspace.out / "earlier").iterdir()
    assert (done.returncode, workspace.results["passed"], contents(kept)) == (0, True, failure)
    assert f"did not pass, so it is kept in {kept.relative_to(workspace.folder)}" in done.stdout


@pytest.mark.parametrize("name", ["results.json", "junit.xml", "report.html"])
def test_a_pass_that_was_edited_is_kept(workspace, name):
    workspace.report(source := workspace.executed("a", {"error": 0}))
    (workspace.out / name).write_text(edited := (workspace.out / name).read_text().replace("error", "my note"))
    assert workspace.report(source).returncode == 0
    assert [path.read_text() for path in workspace.out.glob(f"earlier/*/{name}")] == [edited]


@pytest.mark.parametrize("stored", [RELEASED, EXAMPLE])
def test_a_folder_of_an_earlier_release_is_known_as_labkits(workspace, stored):
    shutil.copytree(stored, workspace.out)
    assert workspace.report(workspace.executed("a", {"error": 0})).returncode == 0


@pytest.mark.parametrize("command", ["run", "report"])
def test_a_folder_in_use_is_refused(workspace, command):
    source = workspace.executed("a", {"error": 0})
    with claim(workspace.out, print):
        done = workspace.labkit(command, source, "--out", workspace.out)
    assert (done.returncode, contents(workspace.out)) == (2, {})
    assert "another labkit is writing to" in done.stdout


@pytest.mark.parametrize("depth", [400, 100_000])
@pytest.mark.parametrize("name", ["results.json", ".roster.json", "a.ipynb", "baseline"])
def test_deeply_nested_json_is_named(workspace, name, depth):
    text = (RELEASED / ("my_kernel.ipynb" if name == "a.ipynb" else "results.json")).read_text()
    deep = text.replace('"parameters": {', f'"parameters": {{"x": {"[" * depth}{"]" * depth}}}, "rest": {{')
    (workspace.folder / name).write_text(deep)
    done = workspace.report(*([RELEASED, "--baseline", name] if name == "baseline" else ["."]))
    assert done.returncode == 2
    assert name in done.stdout and "nested more than 100 levels deep" in done.stdout


@pytest.mark.parametrize(("metrics", "cause"), [({}, "no metric"), ({"error": {"value": "nan"}}, "error is nan")])
def test_a_stored_pass_that_checked_nothing_is_no_pass(workspace, metrics, cause):
    workspace.report(workspace.executed("a", {"error": 0}))
    stored = workspace.results
    stored["runs"][0]["metrics"] = metrics
    (workspace.folder / "old.json").write_text(json.dumps(stored))
    assert workspace.report("old.json").returncode == 1
    assert f"stored as passed, but {cause}" in workspace.page.select_one(".objection").text


@pytest.mark.parametrize(("count", "cause"), [(None, "was never run: load()"), (2, "was not run before")])
def test_a_saved_verdict_covers_only_the_cells_that_ran_before_it(workspace, count, cause):
    notebook = nbformat.read(path := workspace.executed("a", {"error": 0}), 4)
    notebook.cells.insert(0, new_code_cell("load()", execution_count=count))
    nbformat.write(notebook, path)
    done = workspace.report(path)
    assert (done.returncode, workspace.runs["a"]["status"]) == (1, "incomplete")
    assert cause in done.stdout
