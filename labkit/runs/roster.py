"""The runs that an output folder is waiting for.

If labkit is killed outright, its finished runs alone would read as a pass, and so would those of an earlier batch.
"""

from dataclasses import replace
from pathlib import Path

from .files import parsing, read_json, require_format, write_json
from .results import Run

_FORMAT = 1
_NAME = ".roster.json"
_KIND = "list of planned runs"


def write_roster(runs: list[Run], out: Path) -> None:
    write_json(out / _NAME, {"format": _FORMAT, "runs": [run.to_json() for run in runs]})


def read_roster(out: Path) -> list[Run]:
    """Empty, unless a batch began there and has not ended."""
    path = out / _NAME
    if not path.exists():
        return []
    document = read_json(path, _KIND)
    with parsing(path, _KIND):
        require_format(path, document, _FORMAT)
        return [replace(Run.from_json(run), folder=out) for run in document["runs"]]


def remove_roster(out: Path) -> None:
    (out / _NAME).unlink(missing_ok=True)
