"""The faults that notebook 09 plants, and their picture."""

import pytest
import torch
from matplotlib.figure import Figure

import labkit
from labkit import notebook, views
from labkit.views.plots import _draw_tokens
from tests.golden.cases import Case


@pytest.mark.parametrize("name", ["qwen3-gptq-int4-actorder", "qwen2-int4-ct"])
def test_the_integer_faults_which_the_notebooks_own_sample_cannot_have(name):
    layer = Case(name).load()
    lab = notebook.setup(name, layer, most_tokens=16)
    plants = notebook.planted_faults(lab, layer)
    faults = ["zero-point-off-by-one", *["g-idx-ignored"] * ("actorder" in name)]
    assert [labkit.diagnose(layer, lab.x, plants[fault]()).fault for fault in faults] == faults


def test_tokens_keep_their_numbers_when_others_are_left_out():
    case = Case("qwen3-bf16")
    layer, x = case.load(), case.expected()["x"][:4]
    x[1] = torch.nan
    axes = Figure().subplots()
    _draw_tokens(axes, labkit.diagnose(layer, x, layer(x)))
    assert list(axes.lines[0].get_xdata()) == [0, 2, 3]


def test_a_budget_does_not_blame_the_kernel_for_a_bad_input():
    layer = Case("qwen3-bf16").load()
    for count, message in ((0, "no data"), (2, "reference is not finite")):
        x = torch.full((count, layer.hidden_size), torch.nan)
        with pytest.raises(labkit.LabkitError, match=message):
            notebook.error_budget(layer, x, layer.route(torch.ones_like(x)))


def test_every_kind_of_verdict_can_be_drawn():
    layer = Case("qwen3-bf16").load()
    lab = notebook.setup("qwen3-bf16", layer, most_tokens=16)
    plants = notebook.planted_faults(lab, layer)
    for fault, words in (("none", "Right"), ("non-finite", "non-finite"), ("rows-dropped", "rows-dropped")):
        assert words in repr(views.evidence(labkit.diagnose(layer, lab.x, plants[fault]()), basis=""))


def test_a_readers_kernels_are_found_under_any_name():
    namespace = {}
    exec("def earlier(a, b, c, d, e): pass", namespace)
    before = dict(namespace)
    cell = """
from functools import partial
from torch import einsum
from labkit import fused_experts as imported
def helper(a, b, c, d, e): pass
def two(a, b): pass
def _mine(x, w1, w2, weights, ids, block=16): return [helper(x, w1, w2, weights, ids) for _ in x]
tuned = partial(imported, backend="torch")
"""
    exec(cell, namespace)
    assert list(notebook.new_kernels(namespace, before)) == ["imported", "_mine", "tuned"]
