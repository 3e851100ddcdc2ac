"""The output folder: writing runs to it without replacing anybody's work, and reading runs back.

While a batch runs, the folder holds its rank assignment: every run that it waits for, from one process or the ranks
of torchrun. If labkit is killed outright, its finished runs alone would read as a pass, as would an earlier batch's.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from hashlib import sha256
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Literal

import nbformat
from nbformat import NotebookNode

from ..errors import LabkitError
from ..files import make_folder, os_errors, read_model, write_json, write_whole, writing_alone
from .metrics import Stored
from .privacy import shareable
from .report import render_junit, render_report
from .results import Results, Run, join_streams, read_notebook

RESULTS, JUNIT, REPORT = SUMMARIES = ("results.json", "junit.xml", "report.html")
_ASSIGNMENT = ".roster.json"
_NOTEBOOKS = "[!.]*.[iI][pP][yY][nN][bB]"  # a copy from macOS brings a hidden ._NAME.ipynb, which is no notebook
_OPENINGS = {
    JUNIT: re.compile(rb'<\?xml [^>]*>\s*<testsuites>\s*<testsuite name="labkit" timestamp='),
    REPORT: re.compile(r"(?s)<!DOCTYPE html>.{,600}<title>(Passed|Not passed) · labkit report</title>".encode()),
}

Note = Callable[[str], None]


class _RankAssignment(Stored, frozen=True):
    format: Literal[1]
    runs: list[Run]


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
    write_json(out / _ASSIGNMENT, _RankAssignment(format=1, runs=awaited).to_json())
    for path in [*(out / name for name in SUMMARIES), *own_copies]:
        path.unlink(missing_ok=True)


def save_run(run: Run, out: Path, note: Note) -> None:
    if lexists(path := out / run.output) and not _is_untouched_copy(path):
        _move_aside(path, note)
    _write_copy(run, out)


def end_batch(results: Results, out: Path, note: Note) -> None:
    for path in _foreign_summaries(out):
        _move_aside(path, note)
    write_json(out / RESULTS, results.to_json())
    (out / _ASSIGNMENT).unlink(missing_ok=True)
    write_whole(out / JUNIT, render_junit(results))
    page = render_report(results).encode(errors="backslashreplace")
    write_whole(out / REPORT, (page + _checksum(page, out)).decode())


def place_copies(stems: list[str], out: Path, sources: list[Path]) -> list[Path]:
    """For each stem NAME.ipynb, or else NAME-2.ipynb and so on: the first that holds nobody's work."""
    places: dict[str, Path] = {}

    def is_free(path: Path) -> bool:
        if path.name.casefold() in places:
            return False
        return not lexists(path) or (_is_untouched_copy(path) and not any(map(path.samefile, sources)))

    for stem in stems:
        suffixes = chain([""], (f"-{number}" for number in count(2)))
        path = next(filter(is_free, (out / f"{stem}{suffix}.ipynb" for suffix in suffixes)))
        places[path.name.casefold()] = path
    return list(places.values())


def copy_runs(runs: list[Run], out: Path) -> list[Run]:
    """A notebook that lies in `out` already is left as it is."""
    sources = [run.folder / run.output for run in runs if run.executed.cells]
    stays = [bool(run.executed.cells) and run.folder.samefile(out) for run in runs]
    places = iter(place_copies([run.name for run, stay in zip(runs, stays, strict=True) if not stay], out, sources))
    placed = [run if stay else run.replace(output=next(places).name) for run, stay in zip(runs, stays, strict=True)]
    for run, stay in zip(placed, stays, strict=True):
        if run.executed.cells and not stay:
            _write_copy(run, out)
    return placed


def gather_runs(paths: list[Path]) -> list[Run]:
    """From executed notebooks, results.json files and folders, in the order given and each once."""
    found = {(run.folder.resolve(), run.output, run.seconds): run for path in paths for run in _read(path)}
    if not found:
        raise LabkitError(f"there are no runs in {', '.join(map(str, paths))}")
    return list(found.values())


def read_executed(path: Path) -> Run:
    original = read_notebook(path)
    try:
        join_streams(original)  # a secret may lie across two pieces
        notebook = shareable(original, original.metadata.get("papermill", {}).get("parameters") or {})
        run = Run.of(notebook, notebook.metadata.get("papermill", {}).get("input_path") or path.name)
        if _is_untouched(original):
            stored = Run.model_validate(notebook.metadata.labkit.run)
            # If somebody has run the copy again, what labkit stored the first time is stale.
            if stored.to_json()["metrics"] == run.to_json()["metrics"]:
                # Jupyter sorts the keys that it saves, and the cells still have the metrics' order.
                run = stored.replace(metrics=run.metrics, skipped=run.skipped, machine=run.machine or stored.machine)
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # nbformat lets any shape through
        raise LabkitError(f"{path} is not a notebook that labkit can report on: {error}") from error
    return run.replace(output=path.name, executed=notebook, folder=path.parent)


def _read(path: Path) -> list[Run]:
    if not path.is_dir():
        return _read_results(path) if path.suffix.lower() == ".json" else [read_executed(path)]
    if (path / RESULTS).exists():
        return _read_results(path / RESULTS)
    if awaited := _read_assignment(path):
        return [read_executed(path / run.output) if (path / run.output).exists() else run for run in awaited]
    runs = map(read_executed, sorted(path.glob(_NOTEBOOKS), key=_in_counting_order))
    return [run for run in runs if _was_run(run.executed)]


def _read_results(path: Path) -> list[Run]:
    """The file's word stands, and the notebooks beside it add their pictures."""
    runs = read_model(path, Results, RESULTS).runs
    cleaned = (Run.model_validate(shareable(run.to_json(), run.parameters)) for run in runs)
    return [_with_its_copy(run.replace(folder=path.parent)) for run in cleaned]


def _read_assignment(out: Path) -> list[Run]:
    """Empty, unless a batch began there and has not ended."""
    path = out / _ASSIGNMENT
    runs = read_model(path, _RankAssignment, "rank assignment").runs if path.exists() else []
    return [run.replace(folder=out) for run in runs]


def _with_its_copy(run: Run) -> Run:
    """A results.json may be kept without its notebooks, or beside those of a later run."""
    path = run.folder / run.output
    if path.is_file() and (copy := read_executed(path)).seconds == run.seconds:
        return run.replace(executed=copy.executed)
    return run


def _was_run(notebook: NotebookNode) -> bool:
    """Sources often lie beside their outputs."""
    return "papermill" in notebook.metadata or any(cell.get("execution_count") for cell in notebook.cells)


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _write_copy(run: Run, out: Path) -> None:
    """The run is kept in the copy, because cells alone cannot tell a crash from a time-out."""
    run.executed.metadata["labkit"] = {"run": run.to_json(), "fingerprint": _fingerprint(run.executed)}
    write_whole(out / run.output, nbformat.writes(run.executed))


def _is_untouched(notebook: NotebookNode) -> bool:
    return notebook.metadata.get("labkit", {}).get("fingerprint") == _fingerprint(notebook)


def _is_untouched_copy(path: Path) -> bool:
    try:
        return _is_untouched(read_notebook(path))
    except LabkitError:
        return False


def _fingerprint(notebook: NotebookNode) -> str:
    return sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()


def _foreign_summaries(out: Path) -> list[Path]:
    return [path for name in SUMMARIES if lexists(path := out / name) and not _is_ours(path)]


def _is_ours(path: Path) -> bool:
    try:
        if path.name == RESULTS:
            return bool(read_model(path, Results, RESULTS).runs)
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
    results = read_model(out / RESULTS, Results, RESULTS) if (out / RESULTS).exists() else None
    awaited = _read_assignment(out)
    passed = results is not None and results.passed and not awaited
    names = [*SUMMARIES, _ASSIGNMENT, *(run.output for run in [*awaited, *(results.runs if results else [])])]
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
    with os_errors(f"cannot keep the earlier files of {out} in {archive}"):
        archive.mkdir(parents=True, exist_ok=True)
        yield archive
