import json
import sys

import nbformat
import pytest

from labkit import LabkitError
from labkit.runs import plan
from labkit.runs.plan import plan_jobs

BARS = "os.environ['HF_HUB_DISABLE_PROGRESS_BARS']"
FINISH = "labkit.record('error', 0); labkit.finish()"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "layr", "0"], "Did you mean 'layer'?"),
        (["-p", "layer", "x"], "-p layer expects int"),
        (["-p", "layer"], "-p takes a name and a value"),
        (["-p", "layer=0", "--strict"], "-p takes a name and a value"),
        (["missing.ipynb"], "'missing.ipynb' is neither a file nor a bundled notebook"),
        (["--timeout", "0"], "--timeout must be a positive number"),
        (["--out", "a.ipynb"], "is a file"),
        (["--stirct"], "stirct"),
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--sweep", "layer"], "--sweep takes a name and a value"),
        (["--sweep", "layr", "0..1"], "Did you mean 'layer'?"),
        (["--sweep", "layer", "0,x"], "--sweep layer expects int, got 'x'"),
        (["--sweep", "layer", ","], "has no values"),
        (["--sweep", "layer", "3..1"], "a range goes upwards"),
        (["--sweep", "layer", "0..99999999999"], "at most 10,000 values"),
        (["--sweep", "layer", "0", "--sweep", "layer", "1"], "given twice"),
        (["--sweep", "layer", "0", "-p", "layer", "1"], "both -p and --sweep"),
        (["--update-baseline"], "needs --baseline FILE"),
        (["--baseline", "b.json"], "there is no baseline at b.json"),
        (["--baseline", "a.ipynb", "--update-baseline"], "a.ipynb is not a labkit baseline"),
        (["--baseline", "a.ipynb/b.json", "--update-baseline"], "is a file"),
    ],
)
def test_bad_usage_exits_2_before_a_kernel_starts(workspace, arguments, cause):
    source = workspace.notebook("a", "open('ran', 'w')", parameters="layer = 0")
    done = workspace.run(source, *arguments)
    assert done.returncode == 2
    assert cause in done.stdout
    assert "Traceback" not in done.stdout
    assert list(workspace.folder.iterdir()) == [source]


@pytest.mark.parametrize(
    "content",
    [b"", b"print(1)", b"\xff\xfe\xfd", b"[]", b'{"nbformat": 4}', b'{"nbformat": 4, "metadata": {}, "cells": [{}]}'],
)
def test_a_file_that_is_no_notebook_is_named(tmp_path, content):
    (tmp_path / "bad.ipynb").write_bytes(content)
    with pytest.raises(LabkitError, match=r"bad\.ipynb is not a"):
        plan_jobs([str(tmp_path / "bad.ipynb")], {}, {}, tmp_path)


def test_bundled_notebooks_by_name_and_prefix(workspace, monkeypatch):
    monkeypatch.setattr(plan, "bundled", lambda name: workspace.folder)
    load, fused, *_ = map(workspace.notebook, ["01_load", "02_fused", "02_fused-Copy1", "Untitled"])
    assert plan.find_notebooks([]) == [load, fused]
    assert plan.find_notebooks(["02", "01_LOAD", "02_fused.ipynb"]) == [fused, load]
    with pytest.raises(LabkitError, match="Did you mean '02_fused'"):
        plan.find_notebooks(["fused"])


def test_a_bom_crlf_and_a_rival_kernel_change_nothing_and_download_bars_are_off(workspace, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    cells = [f"import os, sys; assert sys.executable == {sys.executable!r}", f"assert {BARS} == '1'"]
    source = workspace.notebook("a", *cells, FINISH)
    notebook = json.loads(source.read_text())
    notebook["metadata"]["kernelspec"] = {"name": "gone", "display_name": "Gone"}
    source.write_text(json.dumps(notebook, indent=1), encoding="utf-8-sig", newline="\r\n")
    rival = workspace.folder / "kernels" / "python3" / "kernel.json"
    rival.parent.mkdir(parents=True)
    rival.write_text(json.dumps({"argv": ["false"], "display_name": "Rival", "language": "python"}))

    done = workspace.run(source, JUPYTER_PATH=str(workspace.folder))
    assert done.returncode == 0, done.stdout


def test_plots_show_despite_an_output_widget_or_the_shells_backend_and_bars_if_the_user_asks(workspace):
    source = workspace.notebook(
        "a",
        f"import os, ipywidgets, matplotlib.pyplot as plt; assert {BARS} == '0'",
        ("key-plot", "plt.plot([1, 2])"),
        ("key-plot", "ipywidgets.interact(lambda top=2: plt.plot([1, top]))"),
    )
    workspace.run(source, MPLBACKEND="Agg", HF_HUB_DISABLE_PROGRESS_BARS="0")
    assert len(workspace.page.select("#key-plots img")) == 2


def test_no_source_is_overwritten(workspace):
    selected = [workspace.notebook(name, FINISH) for name in ("check", "other/check")]
    bystander = workspace.notebook("check-2", FINISH)
    before = {path: path.read_bytes() for path in [*selected, bystander]}

    assert workspace.run(*selected, "--out", ".").returncode == 0
    assert {path: path.read_bytes() for path in before} == before
    runs = json.loads((workspace.folder / "results.json").read_text())["runs"]
    assert [(run["notebook"], run["output"]) for run in runs] == [
        ("check", "check-3.ipynb"),
        ("check", "check-4.ipynb"),
    ]


def test_an_executed_copy_is_replaced_unless_it_is_run_or_edited(workspace):
    source = workspace.notebook("a", "labkit.record('x', x)", FINISH, parameters="x = 1")
    copy = workspace.out / "a.ipynb"
    workspace.run(source, "-p", "x", "2")
    assert plan_jobs([str(source)], {}, {}, workspace.out)[0].output == copy

    workspace.run(copy)
    assert workspace.runs["a-2"]["metrics"]["x"]["value"] == 1  # not the value injected before

    edited = nbformat.read(copy, 4)
    edited.cells[0].source += "  # my note"
    nbformat.write(edited, copy)
    assert plan_jobs([str(source)], {}, {}, workspace.out)[0].output == workspace.out / "a-2.ipynb"
