"""The report of a regression in a real browser: on a phone, on a desk and on paper."""

import json
import re

import pytest

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>'
METRIC = "kernel error of the routed experts, median row"
LONG = "print('a line\\n' * 200)"
TABLE = """
from labkit.display import Table
rows = [[f"format-{n}", "14.5%", "4.50", "1,234 µs"] for n in range(8)]
labkit.summarize(table=Table(["format", "median error", "bits per weight", "time, T = 16"], rows, "Sample weights."))
"""


@pytest.fixture(scope="module")
def report(shared_workspace):
    source = shared_workspace.notebook(
        "a",
        ("markdown", "# Is it right?\n[Jupyter's](#The-end,-at-last), [GitHub's](#the-end-at-last), [gone](b.ipynb)"),
        "labkit.summarize(model='Qwen3-30B-A3B', layer=5, device='NVIDIA H100'); labkit.summarize(model='helper')",
        TABLE,
        ("key-plot", f"display({{'image/png': {PIXEL!r}}}, metadata={{'image/png': {{'width': 760}}}}, raw=True)"),
        f"display({{'image/svg+xml': {SVG!r}}}, raw=True); labkit.record('gain', 1, at_least=1); {LONG}",
        f"labkit.record({METRIC!r}, 0.002, at_most=1)",
        ("self-test", "print('Wrong: gate and up are swapped'); labkit.record('missed', 0, at_most=0)"),
        ("markdown", "## The end, at last"),
        ("conclusion", "print('Take nvfp4.\\nMore words.')"),
        LONG,
        "labkit.finish()",
    )
    shared_workspace.run(source, "--baseline", "b.json", "--update-baseline", "--out", "first")
    baseline = json.loads((path := shared_workspace.folder / "b.json").read_text())
    baseline["runs"][0]["metrics"][METRIC]["value"] = 0.001
    path.write_text(json.dumps(baseline))
    shared_workspace.report("first", "--baseline", path)
    return shared_workspace.out / "report.html"


@pytest.fixture(params=[(390, 844), (1280, 720)], ids=["phone", "desk"], scope="module")
def tab(browser, request):
    with browser.new_page(offline=True, viewport=dict(zip(["width", "height"], request.param, strict=True))) as page:
        yield page


@pytest.fixture
def page(tab, report):
    tab.goto(report.as_uri())
    return tab


def on_screen(part):
    box, size = part.bounding_box(), part.page.viewport_size
    return 0 <= box["y"] <= size["height"] - box["height"] and 0 <= box["x"] <= size["width"] - box["width"]


def test_the_first_screen_has_the_answer(page):
    texts = {
        "header h1": "Not passed",
        ".subject": "Qwen3-30B-A3B, layer 5 · NVIDIA H100",
        ".failures": "worse than the baseline",
        ".answer .conclusion": "Take nvfp4.",
        ".answer table": "format-7",
    }
    for selector, text in texts.items():
        assert text in page.inner_text(selector) and on_screen(page.locator(selector)), selector
    assert "More words" not in page.inner_text(".answer")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("link", [".failures a", ".broken a"])
def test_a_failure_leads_to_its_cell_which_alone_is_marked_and_not_green(page, link):
    page.click(link)
    cell = page.locator(".failing")
    assert on_screen(cell) and f"labkit.record({METRIC!r}" in cell.inner_text()
    assert "✓" not in cell.inner_text()
    assert cell.evaluate("cell => getComputedStyle(cell).borderTopColor") == "rgb(180, 35, 42)"
    assert "✗ Not passed" in page.locator(".cell").last.inner_text()


def test_links_to_headings_work_and_none_is_dead(page):
    for name in ("Jupyter's", "GitHub's"):
        page.get_by_role("link", name=name).click()
        assert on_screen(page.get_by_role("heading", name="The end, at last"))
    assert page.evaluate("[...document.links].every(link => document.getElementById(link.hash.slice(1)))")


def test_a_planted_fault_is_folded_under_its_label(page):
    planted = page.locator(".output", has_text="Wrong: gate and up")
    assert planted.is_hidden()
    page.get_by_text("any fault here is planted on purpose").click()
    assert planted.is_visible()


def test_every_picture_shows_without_a_request_and_a_wide_one_stays_readable(page, report):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.reload()
    assert requests == [report.as_uri()]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1, 1, 5]
    assert page.locator("#key-plots img").bounding_box()["width"] >= 640


def test_in_print_the_summary_is_one_page_and_no_column_is_cut(browser, report):
    with browser.new_page(viewport={"width": 703, "height": 1000}) as page:  # A4 within its margins
        page.goto(report.as_uri())
        page.emulate_media(media="print")
        cells = page.locator("td:visible")
        assert cells.count() == 8 * 4 + 3
        assert cells.evaluate_all("cells => cells.every(cell => cell.getBoundingClientRect().right <= innerWidth)")
        assert re.search(rb"/Count (\d+)", page.pdf(format="A4"))[1] == b"1"
