import re
from pathlib import Path

import pytest

from labkit import LabkitError
from labkit.runs import workbench
from labkit.runs.plan import bundled_notebooks


@pytest.fixture
def originals(tmp_path, monkeypatch):
    folder = tmp_path / "package" / "notebooks"
    folder.mkdir(parents=True)
    for name in ("01_a.ipynb", "02_b.ipynb"):
        (folder / name).write_text("original")
        (folder / name).chmod(0o444)
    monkeypatch.setattr(workbench, "bundled", lambda name: folder)
    monkeypatch.chdir(tmp_path)
    return folder


def test_the_copy_is_writable_and_keeps_edits(originals, tmp_path):
    folder = workbench.prepare_folder(Path("labkit-notebooks"))
    assert folder == tmp_path / "labkit-notebooks"
    assert (folder / "01_a.ipynb").stat().st_mode & 0o200
    (folder / "01_a.ipynb").write_text("edited")
    (folder / "02_b.ipynb").unlink()

    workbench.prepare_folder(folder)
    assert [path.read_text() for path in sorted(folder.iterdir())] == ["edited", "original"]


def test_a_checkout_opens_a_copy_too(originals, workspace, monkeypatch):
    (originals.parent / "pyproject.toml").touch()
    opened = []
    monkeypatch.setattr(workbench, "open_lab", lambda folder, options: opened.append(folder))
    workspace.labkit("lab", "--no-browser")
    assert opened == [workspace.folder / "labkit-notebooks"]


def test_a_file_is_no_folder(originals):
    with pytest.raises(LabkitError, match="is a file"):
        workbench.prepare_folder(originals / "01_a.ipynb")


def test_the_start_page_links_to_every_notebook():
    page = (Path(__file__).parents[2] / "notebooks/00_start_here.md").read_text()
    assert set(re.findall(r"\]\((.+?)\)", page)) == {path.name for path in bundled_notebooks()}
