"""`finish()` in an editor, on a real kernel that is sent what JupyterLab sends."""

import pytest
from jupyter_client.manager import start_new_kernel

NOTEBOOK = {
    "parameters": "size = 1",
    "imports": "import labkit",
    "load": "error = 0.5 / size",
    "check": "labkit.record('error', error, at_most=1)",
    "other": "labkit.record('other', 1)",
    "finish": "labkit.finish()",
}


class Editor:
    def __init__(self, client):
        self.client, self.used, self.shown = client, set(), []

    def run(self, cell, code=None, deleted=()):
        """Returns the error. `shown` gets what was displayed, or displayed anew."""
        self.used.add(cell)
        content = {"code": code or NOTEBOOK[cell], "silent": False, "stop_on_error": False}
        metadata = {"cellId": cell, "deletedCells": list(deleted)} if cell else {}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        error, self.shown = None, []
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") != request["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                return error
            error = message["content"].get("evalue", error)
            if message["msg_type"].endswith("display_data"):
                self.shown.append(message["content"]["data"]["text/plain"])

    def run_all(self, cells=NOTEBOOK):
        return [self.run(*each) for each in cells.items()][-1]


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(kernel_name="python3")
    editor = Editor(client)
    # What only a fresh kernel shows: cells that ran before labkit was imported.
    editor.run("early", "scale = missing")
    editor.run("mended", "other = {}['key']")
    editor.run("mended", "other = 1")
    editor.run("parameters")
    editor.run("setup", "1 / 0")
    editor.run_all({name: NOTEBOOK[name] for name in ("imports", "load", "check")})
    editor.first_verdicts = [editor.run("finish")]
    editor.run("early", "scale = 1")
    editor.run_all({name: NOTEBOOK[name] for name in ("load", "check")})
    editor.first_verdicts.append(editor.run("finish", deleted=["setup"]))
    editor.run("parameters", "size = 0.1")
    editor.first_verdicts.append(editor.run("finish"))
    yield editor
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def editor(kernel):
    """After one pass that passed."""
    kernel.run("parameters", deleted=kernel.used - {None})
    assert kernel.run_all() is None
    assert kernel.shown == ["✓ Passed (2 metrics, 1 of 1 bound held)"]
    return kernel


def test_cells_above_the_import_count_too(kernel):
    failed, mended, outdated = kernel.first_verdicts
    assert "cell [5] raised ZeroDivisionError" in failed
    assert "cell [1] raised NameError" in failed
    assert "KeyError" not in failed
    assert mended is None
    assert "left from an earlier pass: 'error'" in outdated


@pytest.mark.parametrize("code", ["1 / 0", "error = = 1", "raise KeyboardInterrupt", "%no_such_magic"])
def test_no_pass_after_a_cell_has_failed_until_it_has_run_well(editor, code):
    editor.run("load", code)
    assert editor.shown[-1].startswith("○ Out of date")
    editor.run("check")
    editor.run("other")
    for _ in range(2):
        assert "raised" in editor.run("finish")
        assert editor.shown[0].startswith("✗ Not passed")
    assert editor.run_all() is None


def test_deleting_a_cell_withdraws_its_error_and_its_metrics(editor):
    editor.run("scratch", "undefined")
    editor.run("bad", "labkit.record('bad', 2, at_most=1)")
    assert editor.run("finish").startswith("bad is 2, expected at most 1; cell [")
    assert editor.run("finish", deleted=["scratch"]) == "bad is 2, expected at most 1"
    assert editor.run("finish", deleted=["bad"]) is None


@pytest.mark.parametrize(
    ("cells", "stale"),
    [
        (["parameters"], "'error', 'other'"),
        (["parameters", "load", "check"], "'other'"),
        (["parameters", "check", "other"], "'error'"),  # from the variable that `load` left
        (["parameters", "check", "other", "load"], "'error'"),
    ],
)
def test_no_pass_on_metrics_of_an_earlier_pass(editor, cells, stale):
    for cell in cells:
        editor.run(cell)
    assert editor.run("finish") == f"left from an earlier pass: {stale} (run all cells again)"
    assert editor.run_all() is None


def test_a_cell_that_only_records_can_be_run_again_alone(editor):
    editor.run("check", "labkit.record('error', error, at_most=0)")
    assert editor.run("finish") == "error is 0.5, expected at most 0"
    editor.run("check")
    assert editor.run("finish") is None


def test_a_new_cell_in_the_middle_raises_no_false_alarm(editor):
    cells = list(NOTEBOOK.items())
    cells.insert(2, ("new", "double = 2 * size\nlabkit.record('double', double)"))
    editor.run(*cells[2])
    assert editor.run("finish") is None
    assert [editor.run_all(dict(cells)) for _ in range(2)] == [None, None]


def test_a_client_that_names_no_cells_gets_no_pass_after_an_error_either(editor):
    editor.run(None, "1 / 0")
    assert "raised ZeroDivisionError" in editor.run(None, "labkit.finish()")
    assert editor.run(None, "labkit.finish()") is None
