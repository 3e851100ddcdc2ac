import json
import math
import subprocess
import sys

import pytest
import torch
from bs4 import BeautifulSoup
from typer.testing import CliRunner

import labkit
from labkit import notebook, views
from labkit.cli import app
from tests.checkpoints.handmade import copy_of, edit_json, edit_tensors
from tests.diagnosis.files.planting import damaged, errors, setting
from tests.golden.cases import GOLDEN

INDEX = "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\n"


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(LFS), "Git LFS"),
        (lambda path: path.write_bytes(b"\xff" * 64), "damaged"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_broken_shard_hides_nothing_in_the_others(harm, words, tmp_path):
    ending = "layers.1.mlp.experts.5.up_proj.weight"
    folder, key, shard = damaged("qwen3-bf16", tmp_path, ending, setting((1, 2), math.nan))
    other = json.loads((folder / INDEX).read_text())["weight_map"]["model.layers.0.mlp.experts.0.up_proj.weight"]
    harm(folder / other)
    result = labkit.checkup(folder)
    assert [(f.kind, f.shard) for f in result.findings] == [("broken-file", other), ("nan-weight", shard)]
    assert words in result.findings[0].message
    assert result.findings[1].tensor == key
    assert f"everything in {other}" in result.not_read


@pytest.mark.parametrize(
    ("name", "file"), [("qwen3-bf16", INDEX), ("qwen3-bf16", "config.json"), ("mixtral-bf16", "model.safetensors")]
)
def test_a_broken_file_that_everything_needs_is_still_a_finding(name, file, tmp_path):
    folder = copy_of(name, tmp_path)
    (folder / file).write_bytes((folder / file).read_bytes()[:200])
    result = labkit.checkup(folder)
    assert [(f.kind, f.shard) for f in result.findings] == [("broken-file", file)]
    assert "This would break a run" in str(result)
    assert views.explore_checkup(result).picture.png


@pytest.mark.parametrize("layers", [1, [1], range(2), "1", " 0 .. 1 ", "0-1", "0, 1", torch.arange(2)])
def test_layers_as_people_type_them_may_take_in_a_dense_one(layers):
    assert labkit.checkup(GOLDEN / "deepseek-v3-bf16", layers=layers).layers == (1,)


@pytest.mark.parametrize("layers", [0, "1..2", -1, "", "3..1", "one", [], 1.5])
def test_other_layers_are_refused(layers):
    with pytest.raises(labkit.LabkitError, match=r"MoE layers are 1$|expected layer numbers"):
        labkit.checkup(GOLDEN / "deepseek-v3-bf16", layers=layers)


def test_layers_that_are_left_out_are_not_read_and_it_says_so(tmp_path):
    folder, _, _ = damaged("qwen3-bf16", tmp_path, "layers.1.mlp.experts.5.up_proj.weight", setting((1, 2), math.nan))
    done = inspect(folder, "--layers", "0")
    assert done.exit_code == 0
    assert "MoE layers 1, which were not asked for" in done.stdout
    assert inspect(folder, "--layers", "0..1").exit_code == 1


def test_json_format_1(tmp_path):
    folder, key, shard = damaged("qwen3-fp8-block", tmp_path, "1.up_proj.weight_scale_inv", setting((0, 1), math.nan))
    done = inspect(folder, "--original", GOLDEN / "qwen3-fp8-block", "--json")
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.exit_code, result["format"], result["ok"]) == (1, 1, False)
    lists = {"layers", "findings", "not_checked", "not_read", "not_ruled_out", "experts"}
    assert result.keys() == {"format", "ok", "source", "original", "detected", *lists}
    (finding,) = result["findings"]
    assert "nan" in finding.pop("message")
    place = {"tensor": key, "shard": shard, "position": [0, 1], "layer": 0, "expert": 1}
    assert finding == {"severity": "error", "kind": "nan-scale", **place}
    assert list(result["experts"][0]) == [
        "layer",
        "expert",
        "largest_weight",
        "gate_up_ratio",
        "input_scale",
        "distance",
    ]


def test_a_source_that_is_not_there_exits_2_without_a_traceback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "labkit", "inspect", tmp_path / "nowhere"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "does not exist" in done.stderr


def test_a_checkpoints_strings_stay_text(tmp_path):
    key = "model.layers.0.block_sparse_moe.<script>\x1b[2J"
    folder = copy_of("mixtral-bf16", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({key: torch.ones(1)}))
    result = labkit.checkup(folder)
    page = BeautifulSoup(result._repr_html_(), "html.parser")
    assert not page.select("script")
    assert key in page.text
    assert "<script>\\x1b[2J" in str(result)


def test_a_finding_in_every_matrix_does_not_flood_the_terminal(tmp_path):
    folder = copy_of("qwen3-awq-int4", tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(group_size=16))
    assert len(errors(folder)) == 12
    assert "and 9 more config-mismatch" in inspect(folder).stdout


def test_the_damaged_sample_and_its_grid(tmp_path):
    planted = notebook.damaged_sample(tmp_path)
    result = labkit.checkup(tmp_path, "sample:qwen3")
    assert planted.items() <= {(finding.tensor, finding.kind) for finding in result.findings}
    with pytest.raises(labkit.LabkitError, match="not empty"):
        notebook.damaged_sample(tmp_path)

    explorer = views.explore_checkup(result)
    pictures = {explorer.picture.png}
    for control in explorer.controls.values():
        control.index = 1
        pictures.add(explorer.picture.png)
    assert len(pictures) == 3
    assert result.findings[1].tensor in explorer.picture.description


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_and_not_in_a_log(terminal, capsys, monkeypatch):
    monkeypatch.setattr("labkit.diagnosis.checkup._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    labkit.checkup(GOLDEN / "qwen3-bf16")
    assert ("MoE layers" in capsys.readouterr().err) == terminal
