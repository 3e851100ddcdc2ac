import shutil

import pytest
from bs4 import BeautifulSoup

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
    assert [section["id"] for section in page.select("main > section")] == ["verdict", "key-plots", "notebooks"]
    assert [title.text for title in page.select("#verdict h3")] == ["Is it right?", "second"]
    assert [picture["alt"] for picture in page.select("#key-plots img")] == [f'">{SCRIPT}']
    assert len(page.select("#notebooks > details")) == 2
    assert page.select_one("#notebooks strong").text == "prose"


def test_a_users_strings_stay_text(page):
    assert not page.select("script")
    for part in (".facts code", ".objection", ".conclusion", ".basis", ".skip", ".metrics td", ".error", ".stdout"):
        assert SCRIPT in page.select_one(part).text
    assert page.select_one(".notebook summary b").text == "<b>first"


def test_nothing_refers_outside_the_file(page):
    assert "default-src 'none'" in page.select_one("meta[http-equiv=Content-Security-Policy]")["content"]
    assert [tag["src"][:5] for tag in page.select("[src]")] == ["data:"] * 4
    assert all(page.select(tag["href"]) for tag in page.select("[href]"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_every_picture_without_a_request(report):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        requests = []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(report.as_uri())
        assert tab.title() == "Not passed · labkit report"
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [1, 1, 1, 5]
        assert requests == [report.as_uri()]
