import pkgutil
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

import labkit

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "triton", "transformers", "matplotlib", "IPython", "ipywidgets", "jupyter_core", "nbformat"}


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True)


def packages_imported(*arguments):
    log = python("-X", "importtime", *arguments).stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "labkit" in packages
    return packages


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import labkit"],
        ["-c", "import labkit; labkit.record('a', 1); labkit.finish()"],
        ["-m", "labkit", "--help"],
        ["-m", "labkit", "run", "--help"],
    ],
)
def test_nothing_heavy_loads_until_it_is_needed(arguments):
    assert not packages_imported(*arguments) & HEAVY


@pytest.mark.parametrize("first", ["labkit", "transformers.integrations.moe"])
def test_transformers_learns_of_our_experts_whichever_is_imported_first(first, tmp_path):
    """On a stand-in with the real one's names, which would take seconds to import."""
    (tmp_path / "transformers/integrations").mkdir(parents=True)
    (tmp_path / "transformers/__init__.py").touch()
    registry = "class ExpertsInterface:\n    register = lambda name, function: print(name)"
    (tmp_path / "transformers/integrations/moe.py").write_text(registry)
    assert python("-c", f"import {first}, labkit, transformers.integrations.moe", cwd=tmp_path).stdout == "labkit\n"


def test_version():
    assert python("-m", "labkit", "--version").stdout == f"labkit {version('labkit')}\n"


@pytest.mark.parametrize("name", labkit.__all__)
def test_every_public_name_resolves(name):
    assert getattr(labkit, name).__doc__


def test_public_submodules_need_no_import_of_their_own():
    code = "import labkit; print(labkit.reference.__name__, labkit.views.__name__, labkit.notebook.__name__)"
    assert python("-c", code).stdout == "labkit.reference labkit.views labkit.notebook\n"


def test_no_module_shares_its_name_with_a_public_function():
    """Importing such a module would replace the function."""
    modules = {module.name for module in pkgutil.iter_modules(labkit.__path__)}
    assert modules & set(labkit.__all__) == {"reference"}


def test_the_wheel_holds_the_code_notebooks_and_data_and_nothing_else(tmp_path):
    folders = {"labkit": "labkit", "notebooks": "labkit/notebooks", "data": "labkit/data"}
    expected = set()
    for folder, place in folders.items():
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        files = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        expected |= {f"{place}/{path.relative_to(tmp_path / folder)}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    litter = tmp_path / "notebooks" / ".ipynb_checkpoints" / "01-checkpoint.ipynb"
    litter.parent.mkdir()
    litter.touch()

    python("-m", "hatchling", "build", "--target", "wheel", cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    first = "from labkit.runs.plan import bundled_notebooks; print(bundled_notebooks()[0].parent)"
    assert python("-c", first, cwd=tmp_path / "site").stdout.strip() == str(tmp_path / "site/labkit/notebooks")
    cards = "from labkit.bench.recording import bundled_recordings; print([each.card for each in bundled_recordings()])"
    assert "H200" in python("-c", cards, cwd=tmp_path / "site").stdout
