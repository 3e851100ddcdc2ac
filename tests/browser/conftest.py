import shutil

import pytest

from tests.runs.conftest import quick_starts, shared_workspace  # noqa: F401


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs a browser: there is no `chromium` on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as launched:
        yield launched
