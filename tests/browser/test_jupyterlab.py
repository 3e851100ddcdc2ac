"""`labkit lab`: its server, and a bundled notebook in a real browser."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import psutil
import pytest

PATIENCE_MS = 180_000
TOKEN = "for-this-test"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`labkit lab` on its own copy of the notebooks, with none of the user's settings, and a rival kernel."""
    tmp_path = tmp_path_factory.mktemp("lab")
    rival = tmp_path / "JUPYTER_DATA_DIR/kernels/python3/kernel.json"
    rival.parent.mkdir(parents=True)
    rival.write_text(json.dumps({"argv": ["false"], "display_name": "Rival", "language": "python"}))
    private = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(tmp_path / name) for name in private} | {"CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PATH": os.defpath, "JUPYTER_PATH": environment["JUPYTER_DATA_DIR"]}
    settings = tmp_path / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')  # draw cells out of view too
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={TOKEN}",
        # Or the server itself would call out.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "labkit", "lab", "my lab", *options]
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            address = f"http://127.0.0.1:{port_once_listening(server, log)}"
            yield SimpleNamespace(address=address, pid=server.pid, folder=tmp_path)
        finally:
            server.terminate()


def port_once_listening(server, log):
    for _ in range(PATIENCE_MS // 100):
        if found := re.search(r"127\.0\.0\.1:([1-9]\d*)/", log.read_text()):
            with socket.socket() as probe:  # the server prints its address before it listens
                if probe.connect_ex(("127.0.0.1", int(found[1]))) == 0:
                    return found[1]
        if server.poll() is not None:
            break
        time.sleep(0.1)
    pytest.fail(f"JupyterLab did not start:\n{log.read_text()}")


def test_kernels_are_this_environments_and_start_in_the_shells_folder(lab):
    def ask(path, body=None):
        with closing(HTTPConnection(lab.address.removeprefix("http://"), timeout=60)) as connection:
            connection.request("POST" if body else "GET", f"/api/{path}?token={TOKEN}", body and json.dumps(body))
            return json.load(connection.getresponse())

    assert "01_load_weights.ipynb" in [entry["name"] for entry in ask("contents")["content"]]
    assert "ipykernel_launcher" in ask("kernelspecs/python3")["spec"]["argv"]
    name = "mine.ipynb"
    session = ask("sessions", {"path": name, "name": name, "type": "notebook", "kernel": {"name": "python3"}})
    # As it starts, the server also runs short-lived programs of its own.
    children = [each for each in psutil.process_iter(["ppid", "cmdline"], ad_value=[]) if each.info["ppid"] == lab.pid]
    [kernel] = [each for each in children if session["kernel"]["id"] in " ".join(each.info["cmdline"])]
    assert kernel.cwd() == str(lab.folder)
    assert kernel.environ()["PYTHONPATH"].endswith(str(lab.folder / "my lab"))


def test_run_a_notebook_move_a_control_and_see_the_figure_change(lab, browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{lab.address}/?token={TOKEN}")
        page.get_by_role("heading", name="Start here").wait_for()
        page.get_by_role("link", name="01 What is in it?").click()
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()

        failure = page.locator(".jp-OutputArea").get_by_text("Traceback")
        conclusion = page.locator(".jp-OutputArea").get_by_text("The check-up found")
        conclusion.or_(failure).first.wait_for()
        assert failure.count() == 0

        def assert_redraws(explorer, move):
            figure = explorer.locator("img")
            expect(figure).not_to_have_js_property("naturalWidth", 0)
            before, source = figure.screenshot(), figure.get_attribute("src")
            move(explorer)
            expect(figure).not_to_have_attribute("src", source)
            figure.evaluate("image => image.decode()")
            assert figure.screenshot() != before

        explorers = page.locator(".jp-OutputArea:has(.widget-vbox)")
        assert_redraws(explorers.nth(1), lambda blocks: blocks.locator(".noUi-handle").first.press("ArrowRight"))
        assert_redraws(explorers.last, lambda grid: grid.locator("select").last.select_option(index=1))
        assert [url for url in requests if not url.startswith((lab.address, "blob:", "data:"))] == []

        # Without their state, the controls of a reopened notebook would say "model not found".
        with page.expect_response(lambda answer: answer.request.method == "PUT" and "/api/contents/" in answer.url):
            page.keyboard.press("Control+s")
        assert "widgets" in json.loads((lab.folder / "my lab/01_load_weights.ipynb").read_bytes())["metadata"]

        # A cell that fails takes the verdict back, and `finish()` does not give it again.
        verdicts, cells = page.locator(".jp-OutputArea b"), page.locator(".jp-CodeCell .cm-content")
        verdicts.get_by_text("Passed").wait_for()
        cells.first.fill("1 / 0")
        cells.first.press("Control+Enter")
        verdicts.get_by_text("Out of date").wait_for()
        cells.last.press("Control+Enter")
        verdicts.get_by_text("Not passed").wait_for()
