"""The runs that an output folder is waiting for.

If labkit is killed outright, its finished runs alone would read as a pass, and so would those of an earlier batch.
"""

from dataclasses import replace
from pathlib import Path

from .files import parsing, read_json, write_json
from .results import Run

_NAME = ".roster.json"
_KIND = "list of planned runs"


def write_roster(runs: list[Run], out: Path) -> None:
    write_json(out / _NAME, {"runs": [run.to_json() for run in runs]})


def read_roster(out: Path) -> list[Run]:
    """Empty, unless a batch began there and has not ended."""
    path = out / _NAME
    if not path.exists():
        return []
    with parsing(path, _KIND):
        return [replace(Run.from_json(run), folder=out) for run in read_json(path, _KIND)["runs"]]


def remove_roster(out: Path) -> None:
    (out / _NAME).unlink(missing_ok=True)
