import math
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import labkit
from labkit import LabkitError, kernels, notebook, views
from labkit.notebook import lab as inputs
from labkit.records import Point, Sweep, Timing
from labkit.runs import metrics
from labkit.runs.metrics import Session
from tests.checkpoints.handmade import copy_of, edit_tensors
from tests.golden.cases import GOLDEN

H = 64


@pytest.fixture
def layer():
    gate, up, down = torch.randn(3, 8, H, H, generator=torch.Generator().manual_seed(0)) / 8
    return labkit.MoELayer(gate, up, down, gate[:, 0], 2, renormalize=True)


def test_seeded_tokens_repeat_and_the_first_is_massive(layer):
    x = notebook.setup("mine", layer).x
    assert torch.equal(x, notebook.setup("mine", layer, "  ").x)
    lengths = x.float().norm(dim=1)
    assert lengths[0] > 5 * lengths[1:].max()


def test_saved_tokens_may_be_batched_and_a_cut_is_owned_up_to(layer, tmp_path):
    x = torch.randn(2, 5, H).half()
    path = tmp_path / "my tokens.SafeTensors"
    save_file({"x": x, "input_ids": torch.arange(10).view(2, 5)}, path)
    lab = notebook.setup(str(tmp_path), layer, f" {path} ", most_tokens=7)
    assert torch.equal(lab.x, x.flatten(0, 1)[:7])
    assert lab.input_ids.tolist() == list(range(7))
    assert "the first 7 of 10 tokens saved in my tokens.SafeTensors" in lab.basis
    assert str(tmp_path.parent) not in lab.basis


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"hidden": torch.ones(2, H)}, "no tensor x: it has hidden"),
        ({"x": torch.ones(2, 32)}, r"expected \[T, 64\]"),
        ({"x": torch.ones(0, H)}, "T at least 1"),
        ({"x": torch.ones(2, H, dtype=torch.int64)}, "int64"),
        ({"x": torch.full((2, H), torch.nan)}, "finite"),
        ({"x": torch.ones(2, H), "input_ids": torch.arange(3)}, "3 input_ids for 2 tokens"),
    ],
)
def test_bad_saved_tokens_are_named(layer, tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "x.safetensors")
    with pytest.raises(LabkitError, match=cause):
        notebook.setup("mine", layer, str(tmp_path / "x.safetensors"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.txt", None, "no file"), ("a.safetensors", b"hello", "as safetensors"), ("a.txt", b"caf\xe9", "UTF-8")],
)
def test_unreadable_inputs_are_named(layer, tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(LabkitError, match=cause):
        notebook.setup("mine", layer, str(tmp_path / name))


def test_a_text_with_a_bom_and_crlf_reads_as_the_clean_one(layer, tmp_path, monkeypatch):
    texts = []
    captured = torch.ones(1, H), (torch.arange(1), 1)
    monkeypatch.setattr(inputs, "capture_first", lambda _, text, *rest: texts.append(text) or captured)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\nau lait")
    notebook.setup("mine", layer, str(tmp_path / "a.txt"))
    assert texts == ["café\nau lait"]


@pytest.mark.skipif(bool(kernels.why_not_triton(torch.device("cpu"))), reason="needs Triton's interpreter")
def test_the_interpreters_slice_keeps_the_busiest_experts(layer, monkeypatch, capsys, recorded):
    given = []
    monkeypatch.setattr(
        labkit.MoELayer, "routed", lambda self, x, *routing, backend: given.append(routing[1]) or torch.zeros_like(x)
    )
    ids = torch.tensor([[7, 2], [0, 1], [2, 7], [5, 7], [2, 5]])
    notebook.check_in_interpreter(notebook.setup("mine", layer, most_tokens=5), "k", layer, (torch.ones(5, 2), ids))
    assert given[0].tolist() == [[7, 2], [2, 7], [5, 7], [2, 5]]
    assert "4 of 5 tokens on 3 of 8 experts" in capsys.readouterr().out


def test_a_format_that_the_sizes_do_not_allow_is_skipped_and_a_misspelt_one_refused(capsys, recorded):
    layer = labkit.random_layer("4,2,64,40")
    assert list(notebook.in_formats(layer, ["nvfp4", " INT8", "bf16"])) == ["bf16", "int8"]
    assert "cannot be put in nvfp4" in capsys.readouterr().out
    with pytest.raises(LabkitError, match="nvpf4"):
        notebook.in_formats(layer, ["nvpf4"])


def test_a_random_layer_is_called_one_and_reads_no_text(tmp_path, recorded):
    model = " Random: 4,2,64,32"
    layer = notebook.load_layer(model, experts=range(2), activations="fp8")
    assert (len(layer.up), layer.num_experts, layer.activations) == (2, 4, "fp8")
    assert notebook.setup(model, layer).basis.startswith("Weights: random weights for 4,2,64,32, layer 0")
    (tmp_path / "a.txt").write_text("Words.")
    with pytest.raises(LabkitError, match="random layer cannot read text"):
        notebook.setup(model, layer, str(tmp_path / "a.txt"))


def test_a_lone_expert_has_the_layers_activation_biases_and_projections():
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    extras = {"latent_down": draw(32, H), "latent_up": draw(H, 32), "up_bias": draw(4, 16), "logit_bias": draw(4)}
    options = {"renormalize": True, "act_fn": "relu2", "scaling": 2.5, "extras": extras}
    layer, x = labkit.MoELayer(None, draw(4, 16, 32), draw(4, 32, 16), draw(4, H), 2, **options), draw(3, H)
    want = layer.reference.routed(x, torch.tensor([[1.0, 0.0]] * 3), torch.tensor([[0, 1]] * 3))
    assert labkit.compare(notebook.lone_expert(layer).reference(x), want).rel_l2 < 1e-6


def test_without_triton_or_transformers_those_parts_are_skipped(layer, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "find_spec", lambda _: None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    lab = notebook.setup("mine", layer)
    assert lab.kernels == "torch"
    notebook.check_in_interpreter(lab, "kernel", layer)
    assert notebook.transformers_output(lab, layer) is None
    assert notebook.time_beside_transformers(lab, {"fp32": layer}, [1]).series == ["labkit fp32"]
    labkit.finish()
    shown = capsys.readouterr().out
    assert "Triton is not installed" in shown
    assert "3 parts skipped" in shown


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(metrics, "session", session := Session())
    return lambda: session.conclude()[0].metrics


def test_a_sweeps_times_reach_a_baseline_with_their_spread_and_method(recorded):
    notebook.record_times("t", Sweep("", "", (Point("bf16", 1, 0.5, Timing(30.0, 0.4, "cuda-graph"), 10.0),)))
    time = recorded()["t, bf16, T = 1"]
    assert (time.value, time.unit, time.spread, time.method, time.better) == (30.0, "µs", 0.4, "cuda-graph", "lower")


@pytest.mark.parametrize(("activations", "tolerances"), [("none", [0.1, 0.1]), ("fp8", [math.inf, math.inf, None])])
def test_no_baseline_hangs_on_one_flipped_code(layer, recorded, activations, tolerances):
    x = torch.ones(16, H)
    notebook.record_error("e", labkit.compare(x, x), notebook.limits_of(layer.with_activations(activations), x.dtype))
    assert [metric.tolerance for metric in recorded().values()] == tolerances


@pytest.mark.parametrize(
    ("card", "hidden", "said"),
    [(90, 128, "The tuned path ran"), (80, 128, "The generic GEMM ran")],
)
def test_the_basis_says_which_path_ran(card, hidden, said, monkeypatch):
    triton = pytest.importorskip("triton")
    from tests.kernels.compiling import compiling_for

    matrices = (torch.ones(2, hidden, hidden, dtype=torch.bfloat16) for _ in range(3))
    layer = labkit.MoELayer(*matrices, torch.ones(2, hidden), 1, renormalize=False)
    assert notebook.setup("random", layer).basis.endswith("Execution: PyTorch back end on the CPU.")
    monkeypatch.setattr("labkit.notebook.lab.backend_name", lambda *_: "triton")
    with compiling_for(card):
        basis = notebook.setup("random", layer, most_tokens=4).basis
    assert f"Execution: Triton {triton.__version__} kernels on" in basis
    assert f"{said} for the stored layer at T = 4" in basis
    assert (", because " in basis) == (card == 80)


def test_the_basis_names_an_untuned_layer_once_for_all_batches(monkeypatch):
    pytest.importorskip("triton")
    from tests.kernels.compiling import compiling_for

    layer = labkit.random_layer("2,1,128,128")
    layers = {"bf16": layer, "fp32": layer.quantize("fp32")}
    monkeypatch.setattr("labkit.notebook.lab.backend_name", lambda *_: "triton")
    with compiling_for(90):
        said = inputs.describe_path(layers, [torch.ones(count, 128, dtype=torch.bfloat16) for count in (4, 64)])
    assert said.startswith("The generic GEMM ran for fp32, because ")
    assert said.endswith(". The tuned path ran for the rest.")


def test_a_notebook_follows_the_checkpoint_or_says_that_it_runs_weight_only(tmp_path, capsys, recorded):
    folder = copy_of("mixtral-fp8-static", tmp_path)
    loaded = notebook.load_layer(str(folder))
    assert "with activations in fp8 (static scales)" in notebook.setup(str(folder), loaded).basis
    assert notebook.load_layer(str(folder), activations="none").activations == "none"
    assert "Skipped" not in capsys.readouterr().out

    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.endswith("input_scale")])
    assert notebook.load_layer(str(folder), experts=iter([0, 1])).activations == "none"
    assert "weight-only" in capsys.readouterr().out
    with pytest.raises(LabkitError, match="no input scales"):
        notebook.load_layer(str(folder), activations="checkpoint")


def test_no_format_is_blamed_for_the_stored_ones_rounding_of_activations():
    folder = str(GOLDEN / "qwen3-nvfp4-modelopt")
    loaded = notebook.load_layer(folder)
    errors = notebook.weigh_formats(notebook.setup(folder, loaded, most_tokens=16), loaded, ["int8"], 1).errors
    assert errors["int8"].median_row < 0.03 < errors["nvfp4"].median_row


def test_a_checkpoints_strings_are_escaped_in_tables_and_bases(tmp_path):
    folder = copy_of("mixtral-bf16", tmp_path).rename(tmp_path / "\x1b[2J")
    edit_tensors(folder, lambda tensors: tensors.update({f"\x1b[2J.{key}": tensors.pop(key) for key in list(tensors)}))
    lab = notebook.setup(str(folder), labkit.load_moe(folder))
    assert "\x1b" not in repr(views.table(notebook.describe_files(str(folder)), basis=lab.basis))
