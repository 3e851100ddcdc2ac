"""Runs that were made elsewhere: by `labkit run`, by plain papermill or by hand."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from nbformat import NotebookNode

from ..errors import LabkitError
from .copies import is_untouched, place_copies, write_copy
from .files import parsing, read_json
from .folder import read_roster
from .privacy import shareable
from .results import Results, Run, judge
from .sources import read_notebook
from .streams import join_streams

_NOTEBOOKS = "[!.]*.[iI][pP][yY][nN][bB]"  # a copy from macOS brings a hidden ._NAME.ipynb, which is no notebook


def gather_runs(paths: list[Path]) -> list[Run]:
    """From executed notebooks, results.json files and folders, in the order given and each once."""
    found = {(run.folder.resolve(), run.output, run.seconds): run for path in paths for run in _read(path)}
    if not found:
        raise LabkitError(f"there are no runs in {', '.join(map(str, paths))}")
    return list(found.values())


def first_start(runs: list[Run]) -> datetime:
    """Now, if no notebook says when it ran."""
    stamps = [run.executed.metadata.get("papermill", {}).get("start_time") for run in runs]
    return min((datetime.fromisoformat(stamp).astimezone(UTC) for stamp in stamps if stamp), default=datetime.now(UTC))


def copy_runs(runs: list[Run], out: Path) -> list[Run]:
    """A notebook that lies in `out` already is left as it is."""
    sources = [run.folder / run.output for run in runs if run.executed.cells]
    stays = [bool(run.executed.cells) and run.folder.samefile(out) for run in runs]
    places = iter(place_copies([run.name for run, stay in zip(runs, stays, strict=True) if not stay], out, sources))
    placed = [run if stay else replace(run, output=next(places).name) for run, stay in zip(runs, stays, strict=True)]
    for run, stay in zip(placed, stays, strict=True):
        if run.executed.cells and not stay:
            write_copy(run, out)
    return placed


def read_executed(path: Path) -> Run:
    original = read_notebook(path)
    with parsing(path, "notebook that labkit can report on"):
        join_streams(original)  # a secret may lie across two pieces
        notebook = shareable(original, original.metadata.get("papermill", {}).get("parameters") or {})
        source = notebook.metadata.get("papermill", {}).get("input_path") or path.name
        run = Run.of(notebook, source, judge(notebook))
        if is_untouched(original):
            stored = Run.from_json(notebook.metadata.labkit.run)
            # If somebody has run the copy again, what labkit stored the first time is stale.
            if stored.ledger.to_json()["metrics"] == run.ledger.to_json()["metrics"]:
                # Jupyter sorts the keys that it saves, and the cells still have the metrics' order.
                run = replace(stored, ledger=run.ledger).on_machine(stored.ledger.machine)
    return replace(run, output=path.name, executed=notebook, folder=path.parent)


def _read(path: Path) -> list[Run]:
    if not path.is_dir():
        return _read_results(path) if path.suffix.lower() == ".json" else [read_executed(path)]
    if (path / "results.json").exists():
        return _read_results(path / "results.json")
    if roster := read_roster(path):
        return [read_executed(path / run.output) if (path / run.output).exists() else run for run in roster]
    runs = map(read_executed, sorted(path.glob(_NOTEBOOKS), key=_in_counting_order))
    return [run for run in runs if _was_run(run.executed)]


def _read_results(path: Path) -> list[Run]:
    """The file's word stands, and the notebooks beside it add their pictures."""
    with parsing(path, "results.json"):
        document = read_json(path, "results.json")
        document["runs"] = [shareable(run, run["parameters"]) for run in document["runs"]]
        runs = [replace(run, folder=path.parent) for run in Results.from_json(document, path).runs]
    return [_with_its_copy(run) for run in runs]


def _with_its_copy(run: Run) -> Run:
    """A results.json may be kept without its notebooks, or beside those of a later run."""
    path = run.folder / run.output
    if path.is_file() and (copy := read_executed(path)).seconds == run.seconds:
        return replace(run, executed=copy.executed)
    return run


def _was_run(notebook: NotebookNode) -> bool:
    """Sources often lie beside their outputs."""
    return "papermill" in notebook.metadata or any(cell.get("execution_count") for cell in notebook.cells)


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
