import json
import os
import re
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from labkit import LabkitError
from labkit.runs import workbench


@pytest.fixture
def originals(tmp_path, monkeypatch):
    folder = tmp_path / "package" / "notebooks"
    folder.mkdir(parents=True)
    for name in ("01_a.ipynb", "02_b.ipynb"):
        (folder / name).write_text("original")
        (folder / name).chmod(0o444)
    monkeypatch.setattr(workbench, "bundled", lambda name: folder)
    monkeypatch.chdir(tmp_path)
    return folder


def test_the_copy_is_writable_and_keeps_edits(originals, tmp_path):
    folder = workbench.prepare_folder(Path("labkit-notebooks"))
    assert folder == tmp_path / "labkit-notebooks"
    assert (folder / "01_a.ipynb").stat().st_mode & 0o200
    (folder / "01_a.ipynb").write_text("edited")
    (folder / "02_b.ipynb").unlink()

    workbench.prepare_folder(folder)
    assert [path.read_text() for path in sorted(folder.iterdir())] == ["edited", "original"]


def test_a_checkout_opens_a_copy_too(originals, workspace, monkeypatch):
    (originals.parent / "pyproject.toml").touch()
    opened = []
    monkeypatch.setattr(workbench, "open_lab", lambda folder, options: opened.append(folder))
    workspace.labkit("lab", "--no-browser")
    assert opened == [workspace.folder / "labkit-notebooks"]


def test_a_file_is_no_folder(originals):
    with pytest.raises(LabkitError, match="is a file"):
        workbench.prepare_folder(originals / "01_a.ipynb")


def test_jupyterlab_serves_the_folder_and_starts_this_environments_kernel_in_the_shells_folder(workspace):
    workspace.notebook("my lab/mine")
    rival = workspace.folder / "jupyter" / "kernels" / "python3" / "kernel.json"
    rival.parent.mkdir(parents=True)
    rival.write_text(json.dumps({"argv": ["false"], "display_name": "Rival", "language": "python"}))
    private = dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_PATH"], str(rival.parents[2]))
    options = ["--no-browser", "--allow-root", "--ip", "127.0.0.1", "--port", "0", "--IdentityProvider.token=secret"]
    server = workspace.start("lab", "my lab", *options, PATH=os.defpath, **private)

    def get(path, body=None):
        for _ in range(600):  # the server prints its address before it listens
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            with closing(connection), suppress(ConnectionRefusedError):
                connection.request("POST" if body else "GET", f"/api/{path}?token=secret", body and json.dumps(body))
                return json.load(connection.getresponse())
            time.sleep(0.1)
        pytest.fail("JupyterLab does not listen")

    try:
        port = next(int(found[1]) for line in server.stdout if (found := re.search(r"127\.0\.0\.1:([1-9]\d*)/", line)))
        assert "mine.ipynb" in [entry["name"] for entry in get("contents")["content"]]
        assert "ipykernel_launcher" in get("kernelspecs/python3")["spec"]["argv"]

        get("sessions", {"path": "mine.ipynb", "name": "mine.ipynb", "type": "notebook", "kernel": {"name": "python3"}})
        # As it starts, the server also runs short-lived programs of its own.
        running = psutil.process_iter(["ppid", "cmdline"], ad_value=[])
        children = [each for each in running if each.info["ppid"] == server.pid]
        [kernel] = [each for each in children if "ipykernel_launcher" in each.info["cmdline"]]
        assert kernel.cwd() == str(workspace.folder)
        assert kernel.environ()["PYTHONPATH"].endswith(str(workspace.folder / "my lab"))
    finally:
        server.terminate()
        server.communicate(timeout=60)
