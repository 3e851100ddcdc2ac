import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook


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

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, "-m", "labkit", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, **environment):
        process = self.start("run", *arguments, **environment)
        output, _ = process.communicate(timeout=300)
        return subprocess.CompletedProcess(arguments, process.returncode, output)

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


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("runs"))
