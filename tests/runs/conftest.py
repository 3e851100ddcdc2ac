import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from labkit.cli import main

RUN_LOG = "application/vnd.labkit.ledger.v1+json"


@dataclass
class Workspace:
    """A user's folder, with tiny notebooks that import no torch."""

    folder: Path

    def notebook(self, name, *cells, parameters=None):
        """A cell is code, or (tag, code), or ("markdown", text)."""
        cells = [*([("parameters", parameters)] if parameters else []), "import labkit", *cells]
        path = self.folder / f"{name}.ipynb"
        path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(new_notebook(cells=[_cell(cell) for cell in cells]), path)
        return path

    def executed(self, name, metrics, parameters=None, *, outputs=(), source="a", **log):
        """As plain papermill leaves a notebook of one cell. A metric is its JSON, or a value that may be at most 1."""
        metrics = {
            key: each if isinstance(each, dict) else {"value": each, "at_most": 1} for key, each in metrics.items()
        }
        shown = new_output("display_data", {RUN_LOG: {"metrics": metrics, "finished": True, **log}})
        cell = new_code_cell("work()", execution_count=1, outputs=[shown, *outputs])
        papermill = {"parameters": parameters or {}, "input_path": f"{source}.ipynb"}
        nbformat.write(
            new_notebook(cells=[cell], metadata={"papermill": papermill}), path := self.folder / f"{name}.ipynb"
        )
        return path

    def report(self, *arguments):
        return self.labkit("report", *arguments, "--out", self.out)

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, "-m", "labkit", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def labkit(self, *arguments, **environment):
        """In this process, which saves importing Jupyter again."""
        with (
            pytest.MonkeyPatch.context() as patch,
            redirect_stdout(io.StringIO()) as output,
            redirect_stderr(output),
            pytest.raises(SystemExit) as exit,
        ):
            patch.chdir(self.folder)
            patch.setattr(sys, "argv", ["labkit", *map(str, arguments)])
            for name, value in environment.items():
                patch.setenv(name, value)
            main()
        return subprocess.CompletedProcess(arguments, exit.value.code, output.getvalue())

    def run(self, *arguments, **environment):
        return self.labkit("run", *arguments, **environment)

    @property
    def page(self):
        return BeautifulSoup((self.out / "report.html").read_text(), "html.parser")

    @property
    def out(self):
        return self.folder / "outputs" / "latest"

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text(), parse_constant=pytest.fail)

    @property
    def runs(self):
        return {Path(run["output"]).stem: run for run in self.results["runs"]}


def _cell(cell):
    if isinstance(cell, str):
        return new_code_cell(cell)
    tag, source = cell
    return new_markdown_cell(source) if tag == "markdown" else new_code_cell(source, metadata={"tags": [tag]})


@pytest.fixture(scope="module", autouse=True)
def quick_starts(tmp_path_factory):
    """Kernels and commands start without two optional packages, which take up to half of their time to import."""
    folder = tmp_path_factory.mktemp("absent")
    for name in ("debugpy", "rfc3987_syntax"):
        (folder / f"{name}.py").write_text("raise ImportError")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("runs"))
