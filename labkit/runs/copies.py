"""Executed copies of notebooks. A later run replaces one only if labkit wrote it and nobody has edited it."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from ..errors import LabkitError
from .sources import read_notebook


def write_copy(notebook: NotebookNode, path: Path, run: dict[str, Any]) -> None:
    """`run` is kept in the copy, because cells alone cannot tell a crash from a time-out."""
    notebook.metadata["labkit"] = {"run": run, "fingerprint": _fingerprint(notebook)}
    path.write_text(nbformat.writes(notebook), encoding="utf-8", errors="backslashreplace")


def is_untouched_copy(path: Path) -> bool:
    try:
        notebook = read_notebook(path)
    except LabkitError:
        return False
    return notebook.metadata.get("labkit", {}).get("fingerprint") == _fingerprint(notebook)


def _fingerprint(notebook: NotebookNode) -> str:
    return sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()
