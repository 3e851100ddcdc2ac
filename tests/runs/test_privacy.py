import shlex

import pytest

from labkit.runs.privacy import shareable

HUB_TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in /users/ann/model and '/users/ann'.", "in ~/model and '~'."),
        ("\x1b[32m/users/ann/a.py", "\x1b[32m~/a.py"),
        ("file:///home/bob/a /Users/eve.x/b", "file://~/a ~/b"),
        ("/users/anna /data/users/ann /mnt/home/x", "/users/anna /data/users/ann /mnt/home/x"),
        (f"Bearer {HUB_TOKEN}", "Bearer [hidden]"),
        ("https://ann:pw@host/a", "https://[hidden]@host/a"),
        ("from-the-shell, false", "[hidden], false"),
    ],
)
def test_what_is_hidden(monkeypatch, text, expected):
    for name, value in {"HOME": "/users/ann/", "CI_JOB_TOKEN": "from-the-shell", "USE_TOKEN": "false"}.items():
        monkeypatch.setenv(name, value)
    assert shareable({text: [text], "image/png": text}, {}) == {expected: [expected], "image/png": text}


def test_nothing_that_is_written_holds_a_token_or_the_home_folder_and_the_command_runs_again(workspace):
    home = workspace.folder / "ann smith"
    workspace.notebook(
        "ann smith/a",
        ("basis", "import os; print(model, api_key, os.environ['HF_TOKEN'])"),
        "import traceback; traceback.print_stack(limit=1); labkit.skip(model)",
        "labkit.record(model, os.path.exists(model), at_least=1)",
        "labkit.finish()",
        parameters="model = ''\napi_key = ''\nseed = 7",
    )
    (home / "it's").touch()
    environment = {"HOME": str(home), "HF_TOKEN": "an-old-style-token"}
    settings = ["--sweep", "model", f"{home}/it's", "-p", "api_key", "typed-secret"]
    options = ["--baseline", workspace.out / "b.json", "--update-baseline"]
    assert workspace.run(home / "a.ipynb", *settings, *options, **environment).returncode == 0

    written = {path.name: path.read_text() for path in workspace.out.iterdir()}
    assert len(written) == 5
    for private in ("ann smith", "an-old-style-token", "typed-secret"):
        assert [name for name, text in written.items() if private in name + text] == []

    [run] = workspace.results["runs"]
    assert run["seeds"] == {"seed": 7}
    assert run["command"] in workspace.page.select_one(".run .command").text
    assert workspace.labkit(*shlex.split(run["command"])[1:], **environment).returncode == 0
    assert workspace.results["runs"][0]["metrics"] == run["metrics"]
