"""The output folder: which of its files are labkit's to replace, and what must be kept of an earlier batch.

The roster lists the runs that the folder is waiting for. If labkit is killed outright, its finished runs alone would
read as a pass, and so would those of an earlier batch.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from itertools import count
from os.path import lexists
from pathlib import Path

from ..errors import LabkitError
from ..files import make_folder, parsing, read_json, require_format, write_json, write_whole, writing_alone
from .copies import is_untouched_copy, write_copy
from .report import render_report
from .results import Results, Run, render_junit

RESULTS, JUNIT, REPORT = SUMMARIES = ("results.json", "junit.xml", "report.html")

_ROSTER, _ROSTER_FORMAT, _ROSTER_KIND = ".roster.json", 1, "list of planned runs"
_OPENINGS = {
    JUNIT: re.compile(rb'<\?xml [^>]*>\s*<testsuites>\s*<testsuite name="labkit" timestamp='),
    REPORT: re.compile(r"(?s)<!DOCTYPE html>.{,600}<title>(Passed|Not passed) · labkit report</title>".encode()),
}

Note = Callable[[str], None]


@contextmanager
def claim(out: Path, note: Note) -> Iterator[None]:
    """Within the block nobody else writes to the folder, and its summaries can be replaced without loss."""
    make_folder(out)
    with writing_alone(out, out / ".labkit.lock"):
        if foreign := _foreign_summaries(out):
            raise LabkitError(f"{foreign[0]} was not written by labkit: move it, or choose another --out")
        _keep_earlier_batch(out, note)
        yield


def begin_batch(awaited: list[Run], own_copies: list[Path], out: Path) -> None:
    """Under torchrun, `awaited` has the other ranks' runs too."""
    write_json(out / _ROSTER, {"format": _ROSTER_FORMAT, "runs": [run.to_json() for run in awaited]})
    for path in [*(out / name for name in SUMMARIES), *own_copies]:
        path.unlink(missing_ok=True)


def save_run(run: Run, out: Path, note: Note) -> None:
    if lexists(path := out / run.output) and not is_untouched_copy(path):
        _move_aside(path, note)
    write_copy(run, out)


def end_batch(results: Results, out: Path, note: Note) -> None:
    for path in _foreign_summaries(out):
        _move_aside(path, note)
    write_json(out / RESULTS, results.to_json())
    (out / _ROSTER).unlink(missing_ok=True)
    write_whole(out / JUNIT, render_junit(results))
    page = render_report(results).encode(errors="backslashreplace")
    write_whole(out / REPORT, (page + _checksum(page, out)).decode())


def read_roster(out: Path) -> list[Run]:
    """Empty, unless a batch began there and has not ended."""
    path = out / _ROSTER
    if not path.exists():
        return []
    document = read_json(path, _ROSTER_KIND)
    with parsing(path, _ROSTER_KIND):
        require_format(path, document, _ROSTER_FORMAT)
        return [replace(Run.from_json(run), folder=out) for run in document["runs"]]


def _read_results(path: Path) -> Results:
    with parsing(path, RESULTS):
        return Results.from_json(read_json(path, RESULTS), path)


def _foreign_summaries(out: Path) -> list[Path]:
    return [path for name in SUMMARIES if lexists(path := out / name) and not _is_ours(path)]


def _is_ours(path: Path) -> bool:
    try:
        if path.name == RESULTS:
            return bool(_read_results(path).runs)
        with path.open("rb") as stream:
            return bool(_OPENINGS[path.name].match(stream.read(1000)))
    except (LabkitError, OSError):
        return False


def _checksum(page: bytes, out: Path) -> bytes:
    """The report's last line, by which an edit to any summary shows."""
    digest = sha256(page + (out / RESULTS).read_bytes() + (out / JUNIT).read_bytes()).hexdigest()
    return f"\n<!-- sha256 {digest} -->".encode()


def _is_as_written(out: Path) -> bool:
    if not all((out / name).exists() for name in SUMMARIES):
        return False
    page, newline, last_line = (out / REPORT).read_bytes().rpartition(b"\n")
    return newline + last_line == _checksum(page, out)


def _keep_earlier_batch(out: Path, note: Note) -> None:
    """Only a pass that nobody has edited may be replaced. The rest is copied, since it may be this batch's source."""
    results = _read_results(out / RESULTS) if (out / RESULTS).exists() else None
    roster = read_roster(out)
    passed = results is not None and results.passed and not roster
    names = [*SUMMARIES, _ROSTER, *(run.output for run in [*roster, *(results.runs if results else [])])]
    files = [out / name for name in dict.fromkeys(names) if (out / name).is_file()]
    if not files or (passed and _is_as_written(out)):
        return
    with _new_archive(out) as archive:
        for file in files:
            shutil.copy2(file, archive)
    note(f"The earlier report {'may have been edited' if passed else 'did not pass'}, so it is kept in {archive}")


def _move_aside(path: Path, note: Note) -> None:
    """For a file that came while the batch ran, when refusing would cost the runs."""
    with _new_archive(path.parent) as archive:
        path.rename(archive / path.name)
    note(f"{path} was not written by labkit, and is moved to {archive}")


@contextmanager
def _new_archive(out: Path) -> Iterator[Path]:
    stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    candidates = (out / "earlier" / (stamp if number == 1 else f"{stamp}-{number}") for number in count(1))
    archive = next(path for path in candidates if not lexists(path))
    try:
        archive.mkdir(parents=True, exist_ok=True)
        yield archive
    except OSError as error:
        raise LabkitError(f"cannot keep the earlier files of {out} in {archive}: {error.strerror}") from error
