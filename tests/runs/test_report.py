import json
import shutil
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_output

SCRIPT = "<script>document.title='ran'</script>"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
WIDGET = f"""
import ipywidgets
class Explorer(ipywidgets.VBox):
    def _repr_mimebundle_(self, **options):
        return {{**super()._repr_mimebundle_(**options), 'image/png': {PIXEL!r}, 'text/plain': '">' + label}}
Explorer([ipywidgets.IntSlider()])
"""
RAW_HTML = f'</div></details></main>{SCRIPT}<img src="http://127.0.0.1:9/a.png" alt="remote"><table><tr><td>open'


@pytest.fixture(scope="module")
def report(shared_workspace):
    first = shared_workspace.notebook(
        "<b>first",
        ("markdown", "# Is it right?\n\nSome **prose**."),
        ("markdown", "![gone](attachment:gone.png)"),
        ("basis", "print('basis', label)"),
        ("key-plot", WIDGET),
        f"display({{'image/png': {PIXEL!r}, 'text/plain': 'ordinary plot'}}, raw=True)",
        'display({\'image/svg+xml\': \'<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>\'}, raw=True)',
        f"display({{'text/html': {RAW_HTML!r}}}, raw=True)",
        "labkit.record(label, 1, at_most=2, unit=label); labkit.skip(label)",
        "from labkit.display import Table; labkit.summarize(model=label, table=Table([label], [[label]], label))",
        ("conclusion", "print('conclusion', label)"),
        "raise ValueError(label)",
        parameters="label = ''",
    )
    second = shared_workspace.notebook("second", "labkit.finish()")
    shared_workspace.run(first, second, "-p", "label", SCRIPT)
    return shared_workspace.out / "report.html"


@pytest.fixture(scope="module")
def page(report):
    return BeautifulSoup(report.read_text(), "html.parser")


def test_the_verdict_comes_first_then_key_plots_then_notebooks(page):
    assert "Not passed" in page.h1.text
    assert [section["id"] for section in page.select("main > section")] == [
        "answer",
        "verdict",
        "key-plots",
        "notebooks",
    ]
    assert [title.text for title in page.select("#verdict h3")] == ["Is it right?", "second"]
    assert [picture["alt"] for picture in page.select("#key-plots img")] == [f'">{SCRIPT}']
    assert len(page.select("#notebooks > details")) == 2
    assert page.select_one("#notebooks strong").text == "prose"


def test_a_users_strings_stay_text(page):
    assert not page.select("script")
    for part in (
        ".facts code",
        ".objection",
        ".conclusion",
        ".run .basis",
        ".skip",
        ".metrics td",
        ".error",
        ".stdout",
    ):
        assert SCRIPT in page.select_one(part).text
    for part in (".subject", ".failures", ".table th", ".table td", ".table p", ".failing .cause"):
        assert SCRIPT in page.select_one(part).text
    assert page.select_one(".notebook summary b").text == "<b>first"


def test_nothing_refers_outside_the_file(page):
    assert "default-src 'none'" in page.select_one("meta[http-equiv=Content-Security-Policy]")["content"]
    assert [tag["src"][:5] for tag in page.select("[src]")] == ["data:"] * 4
    assert all(page.select(tag["href"]) for tag in page.select("[href]"))


def test_a_labkit_error_is_its_message_and_the_users_lines(page):
    shown = page.select("#run-2 .error")[0].text.splitlines()
    assert shown == ["LabkitError: no metric was recorded, so nothing was checked", "  line 1: labkit.finish()"]


def test_a_report_of_an_earlier_release_names_its_model_layer_and_card(workspace):
    workspace.report(shutil.copy(Path(__file__).parent / "released/results.json", workspace.folder))
    assert workspace.page.select_one(".subject").text == "layer 3 · CPU"
    stored = workspace.results
    stored["runs"][0] |= {"basis": "Weights: my, model, layer 5, stored as bf16.", "machine": {"card": "NVIDIA H100"}}
    del stored["runs"][1]
    (workspace.folder / "results.json").write_text(json.dumps(stored))
    workspace.report("results.json")
    assert workspace.page.select_one(".subject").text == "my, model, layer 5 · NVIDIA H100"


def test_a_model_is_named_once_however_its_runs_call_it(workspace):
    workspace.executed("a", {"error": 0}, summary={"model": "synthetic sample:qwen3", "layer": "0"})
    table = {"header": ["format"], "rows": [["bf16"]]}
    workspace.executed("b", {"error": 0}, source="b", summary={"model": "sample:qwen3", "layer": "0..3"})
    workspace.executed("c", {"error": 0}, source="c", summary={"model": "Granite", "layer": "all", "table": table})
    workspace.report(".")
    assert workspace.page.select_one(".subject").text == "Granite, all layers · synthetic sample:qwen3, layer 0"


def with_self_test(workspace, value, model_metrics, error=None):
    """A notebook whose first cell is a self-test, and whose second is the verdict on both."""
    own = nbformat.read(workspace.executed("a", {"missed": value}, finished=False), 4).cells[0]
    own.metadata["tags"] = ["self-test"]
    own.outputs += [new_output("error", ename=error, evalue="")] if error else []
    notebook = nbformat.read(path := workspace.executed("a", {"missed": value, **model_metrics}), 4)
    notebook.cells.insert(0, own)
    nbformat.write(notebook, path)
    return workspace.report(path).returncode, " ".join(workspace.page.select_one(".tally").text.split())


def test_self_tests_are_counted_apart_from_the_model(workspace):
    assert with_self_test(workspace, 0, {"error": 0}) == (0, "Runs: 1 passed. Bounds held: 1 of 1.")
    assert [each.get("self_test") for each in workspace.runs["a"]["metrics"].values()] == [True, None]
    assert "says nothing about a model" in with_self_test(workspace, 0, {})[1]


@pytest.mark.parametrize(("value", "error", "cause"), [(2, None, "missed is 2, expected at most 1"), (0, "E", "E")])
def test_a_self_test_that_fails_is_labkits_failure_and_hides_none_of_the_models(workspace, value, error, cause):
    code, tally = with_self_test(workspace, value, {"error": 0}, error)
    assert (code, workspace.runs["a"]["message"]) == (1, f"labkit's self-test: {cause}")
    assert tally.startswith("The failure is labkit's own")
    assert workspace.page.select(".failing .self-test[open]")

    stored = workspace.results  # without its notebook, only the message tells of an exception
    stored["runs"][0]["message"] = f"ValueError; {stored['runs'][0]['message']}"
    (workspace.folder / "alone.json").write_text(
        json.dumps(stored | {"runs": [stored["runs"][0] | {"output": "gone"}]})
    )
    workspace.report("alone.json")
    assert "labkit's own" not in workspace.page.select_one(".tally").text

    assert "labkit's own" not in with_self_test(workspace, value, {"error": 2}, error)[1]
    assert workspace.page.select_one(".failures a").text == "error is 2, expected at most 1"
