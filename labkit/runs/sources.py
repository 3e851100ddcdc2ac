"""Finding and reading the notebooks that a user names."""

import json
import os
import re
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from ..errors import LabkitError
from ..files import bundled, read_json


def bundled_notebooks() -> list[Path]:
    # In a checkout the folder also collects Untitled.ipynb and 02_fused_moe-Copy1.ipynb.
    return sorted(path for path in bundled("notebooks").glob("*.ipynb") if re.fullmatch(r"\d\d_\w+", path.stem))


def typed_name(source: Path) -> str:
    """What to type for it: a bundled notebook has its name on every machine."""
    return source.stem if source in bundled_notebooks() else str(source)


def find_notebooks(names: list[str]) -> list[Path]:
    """The files meant by paths, bundled names and prefixes, each once, in the order given."""
    paths = [path for name in names for path in _find(name)] if names else bundled_notebooks()
    if not paths:
        raise LabkitError(f"there are no notebooks in {bundled('notebooks')}")
    return list({path.resolve(): path for path in paths}.values())


def _find(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return [path]
    known = bundled_notebooks()
    matches = [notebook for notebook in known if name and notebook.name.startswith(name.lower())]
    if matches:
        return matches
    if path.is_dir():
        raise LabkitError(f"{name!r} is a folder; name its notebooks, as in {path / '*.ipynb'}")
    choices = suggest(name, [notebook.stem for notebook in known])
    raise LabkitError(f"{name!r} is neither a file nor a bundled notebook. {choices}")


def suggest(typed: str, names: Iterable[str]) -> str:
    names = list(names)
    nearest = get_close_matches(typed.lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."


def read_notebook(path: Path) -> NotebookNode:
    data = read_json(path, "Jupyter notebook")
    if not isinstance(data, dict) or data.get("nbformat") != 4:
        raise LabkitError(f"{path} is not a Jupyter notebook of format 4")
    try:
        with warnings.catch_warnings(action="ignore"):  # about cell ids, which nbformat repairs
            notebook = nbformat.reads(json.dumps(data), as_version=4)
    except (nbformat.ValidationError, AttributeError, KeyError, TypeError) as error:
        raise LabkitError(f"{path} is not a valid Jupyter notebook: {error}") from error
    # Editors leave harmless extra keys that fail validation, so only what running needs is required.
    if not all({"cell_type", "source"} <= cell.keys() for cell in notebook.cells):
        raise LabkitError(f"{path} is not a valid Jupyter notebook: a cell lacks its type or its source")
    return notebook


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and tag in cell.metadata.get("tags", [])]
