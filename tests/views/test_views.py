import math
from base64 import b64decode

import matplotlib
import pytest
import torch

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


def test_a_control_redraws_and_shows_as_a_picture_too():
    def draw(slope, name):
        if slope == 3:
            raise LabkitError("<too steep>")
        return line([0, slope], name)

    explorer = views.explore(draw, slope=[1, 2, 3], name=["a", "b"], start={"name": "b"})
    data, _ = explorer._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    assert b64decode(data["image/png"]) == draw(1, "b").png
    _, problem, image = explorer.children
    explorer.controls["slope"].value = 2
    assert bytes(image.value) == draw(2, "b").png
    explorer.controls["slope"].value = 3
    assert problem.value == "&lt;too steep&gt;"
