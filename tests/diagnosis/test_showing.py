"""The faults that notebook 09 plants, and their picture."""

import pytest

import labkit
from labkit import notebook, views
from tests.golden.cases import Case


@pytest.mark.parametrize("name", ["qwen3-gptq-int4-actorder", "qwen2-int4-ct"])
def test_the_integer_faults_which_the_notebooks_own_sample_cannot_have(name):
    layer = Case(name).load()
    lab = notebook.setup(name, layer, most_tokens=16)
    plants = notebook.planted_faults(lab, layer)
    faults = ["zero-point-off-by-one", *["g-idx-ignored"] * ("actorder" in name)]
    assert [labkit.diagnose(layer, lab.x, plants[fault]()).fault for fault in faults] == faults


def test_every_kind_of_verdict_can_be_drawn():
    layer = Case("qwen3-bf16").load()
    lab = notebook.setup("qwen3-bf16", layer, most_tokens=16)
    plants = notebook.planted_faults(lab, layer)
    for fault, words in (("none", "Right"), ("non-finite", "non-finite"), ("rows-dropped", "rows-dropped")):
        assert words in repr(views.evidence(labkit.diagnose(layer, lab.x, plants[fault]()), basis=""))
