"""Executed copies of notebooks. A later run replaces one only if labkit wrote it and nobody has edited it."""

import json
from hashlib import sha256
from itertools import chain, count
from os.path import lexists
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from ..errors import LabkitError
from ..files import write_whole
from .results import Run
from .sources import read_notebook


def write_copy(run: Run, out: Path) -> None:
    """The run is kept in the copy, because cells alone cannot tell a crash from a time-out."""
    run.executed.metadata["labkit"] = {"run": run.to_json(), "fingerprint": _fingerprint(run.executed)}
    write_whole(out / run.output, nbformat.writes(run.executed))


def is_untouched(notebook: NotebookNode) -> bool:
    return notebook.metadata.get("labkit", {}).get("fingerprint") == _fingerprint(notebook)


def place_copies(stems: list[str], out: Path, sources: list[Path]) -> list[Path]:
    """For each stem NAME.ipynb, or else NAME-2.ipynb and so on: the first that holds nobody's work."""
    places: dict[str, Path] = {}

    def is_free(path: Path) -> bool:
        if path.name.casefold() in places:
            return False
        return not lexists(path) or (is_untouched_copy(path) and not any(map(path.samefile, sources)))

    for stem in stems:
        suffixes = chain([""], (f"-{number}" for number in count(2)))
        path = next(filter(is_free, (out / f"{stem}{suffix}.ipynb" for suffix in suffixes)))
        places[path.name.casefold()] = path
    return list(places.values())


def is_untouched_copy(path: Path) -> bool:
    try:
        return is_untouched(read_notebook(path))
    except LabkitError:
        return False


def _fingerprint(notebook: NotebookNode) -> str:
    return sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()
