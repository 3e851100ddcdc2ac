"""A bundled notebook in JupyterLab, in a real browser. tests/runs/test_report.py opens the report in one."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest

CHROMIUM = shutil.which("chromium")
PATIENCE_MS = 180_000
TOKEN = "for-this-test"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs a browser: there is no `chromium` on PATH")


@pytest.fixture
def address(tmp_path):
    """Of `labkit lab` on its own copy of the notebooks, with none of the user's settings."""
    private = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_CACHE_HOME"]
    environment = os.environ | {name: str(tmp_path / name) for name in private} | {"CUDA_VISIBLE_DEVICES": ""}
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
    command = [sys.executable, "-m", "labkit", "lab", tmp_path / "notebooks", *options]
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            yield f"http://127.0.0.1:{port_once_listening(server, log)}"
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


def test_run_a_notebook_move_a_control_and_see_the_figure_change(address):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.set_default_timeout(PATIENCE_MS)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{address}/lab/tree/01_load_weights.ipynb?token={TOKEN}")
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

        explorers = page.locator(".widget-vbox")
        assert_redraws(explorers.first, lambda blocks: blocks.locator(".noUi-handle").first.press("ArrowRight"))
        assert_redraws(explorers.last, lambda grid: grid.locator("select").last.select_option(index=1))
        assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []

        # A cell that fails takes the verdict back, and `finish()` does not give it again.
        verdicts, cells = page.locator(".jp-OutputArea b"), page.locator(".jp-CodeCell .cm-content")
        verdicts.get_by_text("Passed").wait_for()
        cells.first.fill("1 / 0")
        cells.first.press("Control+Enter")
        verdicts.get_by_text("Out of date").wait_for()
        cells.last.press("Control+Enter")
        verdicts.get_by_text("Not passed").wait_for()
