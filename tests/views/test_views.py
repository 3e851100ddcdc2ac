import math
from base64 import b64decode

import matplotlib
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg as Canvas
from matplotlib.text import Text

from labkit import LabkitError, notebook, views
from labkit.records import Point, Sweep, Timing

LABELS = {"title": "A title", "basis": "What it rests on."}
PNG = b"\x89PNG"

pytestmark = pytest.mark.filterwarnings("error")


def line(values, name="a", **options):
    return views.lines({name: values}, xlabel="x", ylabel="y", **LABELS, **options)


def test_a_picture_is_a_png_with_its_title_and_basis_as_text():
    data, _ = line(torch.tensor([1, 2], dtype=torch.bfloat16))._repr_mimebundle_()
    assert b64decode(data["image/png"]).startswith(PNG)
    assert data["text/plain"] == "A title. What it rests on."


def test_a_users_label_is_not_read_as_tex():
    assert line([1, 2], name=r"$\nosuchcommand{$", log="xy", x=[1, 10]).png.startswith(PNG)


def test_the_users_own_style_neither_leaks_in_nor_is_changed():
    plain = line([1, 2]).png
    with matplotlib.rc_context({"axes.facecolor": "black", "font.size": 30}):
        assert line([1, 2]).png == plain
        assert matplotlib.rcParams["font.size"] == 30


@pytest.mark.parametrize("values", [[0.0, 0.0], [math.nan, math.inf], [1.0], []])
def test_values_that_cannot_be_drawn_leave_an_empty_plot(values):
    histogram = notebook.histogram(torch.tensor(values))
    pictures = [
        line(values),
        line(values, log="y"),
        views.bars({"": dict(zip("ab", values, strict=False))}, xlabel="x", **LABELS),
        views.histograms({"a": histogram}, xlabel="x", of="tokens", **LABELS),
    ]
    assert all(picture.png.startswith(PNG) for picture in pictures)


@pytest.mark.parametrize("counts", [[16], [1, 16, 256]])
def test_latency_names_its_method_and_what_was_not_timed(counts):
    points = [Point("good", count, 0.5, Timing(10.0 + count, 1, "cuda-graph"), count) for count in counts]
    points += [Point("bad", count, 9, None, count) for count in counts]
    text = repr(views.latency(Sweep("Latency", "Basis.", tuple(points))))
    assert "CUDA graph" in text
    assert f"not timed: bad at {counts[0]}" in text


def test_a_users_text_stays_text_in_a_table():
    html = views.table([{"<b>": "<script>", "bytes": 1234567}], basis="<i>")._repr_html_()
    assert not any(tag in html for tag in ("<script>", "<b>", "<i>"))
    assert "&lt;script&gt;" in html
    assert "1,234,567" in html


def test_a_control_redraws_a_picture_that_is_an_output_of_its_own(monkeypatch):
    def draw(slope, name):
        if slope == 3:
            raise LabkitError("<too steep>")
        return line([0, slope], name)

    shown = []
    for place in ("labkit.views.style.display", "IPython.core.display_functions.display"):
        monkeypatch.setattr(place, lambda content, **options: shown.append((content, options)))
    explorer = views.explore(draw, slope=[1, 2, 3], name=["a", "b"], start={"name": "b"})
    explorer._ipython_display_()
    explorer.controls["slope"].value = 2
    explorer.controls["slope"].value = 3
    (controls, _), (first, place), (second, same_place) = shown
    assert "application/vnd.jupyter.widget-view+json" in controls
    assert (first, second) == (draw(1, "b"), draw(2, "b"))
    assert same_place == place | {"update": True}
    assert explorer._problem.value == "&lt;too steep&gt;"


@pytest.fixture
def figures(monkeypatch):
    """Those that are drawn from here on."""
    drawn = []
    monkeypatch.setattr("labkit.views.style.FigureCanvasAgg", lambda figure: drawn.append(figure) or Canvas(figure))
    return drawn


def test_all_text_can_be_read_on_a_phone_and_stays_in_the_picture(figures):
    long = "WWW in capitals, and " * 5
    series = {f"int4, groups of {size}, act-order": [1, size] for size in (32, 64, 128)}
    views.lines(series, title=long, basis=4 * long, xlabel="x", ylabel="y", levels={"limit": 3})
    (figure,) = figures
    smallest = min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text())
    assert smallest / 72 * 358 / figure.get_figwidth() >= 9  # pixels, in a picture 358 wide
    title, basis = (text.get_window_extent() for text in figure.texts)
    axes, legend = figure.axes[0].get_tightbbox(), figure.legends[0].get_window_extent()
    assert (
        0 <= basis.y0 < basis.y1 <= legend.y0 < legend.y1 <= axes.y0 < axes.y1 <= title.y0 < title.y1 <= figure.bbox.y1
    )
    assert all(0 <= box.x0 < box.x1 <= figure.bbox.x1 for box in (title, basis, axes, legend))


def test_noise_is_stated_and_is_not_stretched_into_a_trend(figures):
    points = [Point("a", count, 0.5, Timing(100 + count, 5.05, "cuda-graph"), 99) for count in (1, 2, 3)]
    assert "The widest is 5% of its median" in repr(views.latency(Sweep("Latency", "", tuple(points))))
    line([0.100, 0.101, 0.102], log="y")
    assert [high / low for low, high in (figure.axes[0].get_ylim() for figure in figures)] == pytest.approx([10, 10])


def test_formats_within_the_noise_of_each_other_tie():
    times = {
        "slow": Timing(13, 2, "eager"),
        "close": Timing(11, 2, "eager"),
        "best": Timing(10, 1, "eager"),
        "bad": None,
    }
    sweep = Sweep("", "", tuple(Point(name, 1, 0, timing, 1) for name, timing in times.items()))
    assert sweep.fastest(1) == ["best", "close"]
