"""What `labkit run` and `labkit report` do, from their arguments to whether the runs passed."""

import os
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from ..errors import LabkitError
from ..files import parsing, read_json
from .baselines import check_update, read_baseline, update_baseline
from .batch import Batch, Terminal, catch_interrupts
from .copies import is_untouched, place_copies, write_copy
from .execution import find_seats
from .folder import REPORT, SUMMARIES, claim, end_batch, read_roster
from .outputs import join_streams
from .plan import Job
from .privacy import shareable
from .results import Results, Run, judge
from .sources import read_notebook

# MERGED Runs that were made elsewhere: by `labkit run`, by plain papermill or by hand.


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


# MERGED What `labkit run` and `labkit report` do, from their arguments to whether the runs passed.


@dataclass(frozen=True)
class Reporting:
    """The options that both commands have."""

    command: str  # as it was typed, but fit to be shared
    out: Path
    strict: bool
    compare_with: Path | None

    def refuse_to_replace(self, baseline: Path | None) -> None:
        """Or a regression would raise one alarm, and then be the baseline."""
        if baseline and baseline.resolve() in [(self.out / name).resolve() for name in SUMMARIES]:
            raise LabkitError(f"the report would replace the baseline {baseline}: copy it, or choose another --out")

    def options(self, timeout: float | None = None) -> dict[str, Any]:
        """Those that bear on a run's verdict. With --out or --update-baseline, a repeat would replace stored files."""
        options = {
            "baseline": self.compare_with and shareable(str(self.compare_with), {}),
            "strict": self.strict,
            "timeout": timeout and str(timeout).removesuffix(".0"),
        }
        return {name: value for name, value in options.items() if value}

    def publish(self, runs: list[Run], started: datetime, terminal: Terminal) -> Results:
        results = Results(runs, self.strict, started, self.command)
        end_batch(results, self.out, terminal.note)
        terminal.conclude(results, self.out / REPORT)
        return results


def run_notebooks(
    jobs: list[Job], reporting: Reporting, at_once: int, timeout: float | None, update: Path | None
) -> bool:
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun:
        from . import ranks

        rank = ranks.become_rank()
    reporting.refuse_to_replace(reporting.compare_with or update)
    notebooks = [job.source.stem for job in jobs]
    baseline = read_baseline(reporting.compare_with, notebooks) if reporting.compare_with else None
    if update:
        check_update(update, jobs)

    terminal = Terminal([job.output.stem for job in jobs], bars=not under_torchrun)
    wanted = min(at_once, len(jobs))
    batch = Batch(jobs, reporting.out, find_seats(wanted), timeout, baseline, reporting.options(timeout), terminal)
    if len(batch.seats) < wanted:
        terminal.note(f"Running {len(batch.seats)} at a time, since runs never share a GPU.")
    started = datetime.now(UTC)

    def conclude(runs: list[Run]) -> bool:
        results = reporting.publish(runs, started, terminal)
        if update and results.passed:
            update_baseline(update, results)
            terminal.note(f"Baseline updated: {update}")
        elif update:
            terminal.note("The baseline is left as it was, since the runs did not pass.")
        return results.passed

    with catch_interrupts() as interruption:
        if under_torchrun:
            return ranks.run_share(batch, rank, interruption, conclude)
        with claim(reporting.out, terminal.note):
            batch.clear(jobs)
            return conclude(batch.run(interruption))


def report_runs(paths: list[Path], reporting: Reporting) -> bool:
    reporting.refuse_to_replace(reporting.compare_with)
    runs = [run.with_options(reporting.options()) for run in gather_runs(paths)]
    if reporting.compare_with:
        baseline = read_baseline(reporting.compare_with, [run.notebook for run in runs])
        runs = [baseline.compare(run) for run in runs]

    notes: list[str] = []  # the terminal needs the runs' names, which depend on what the folder holds
    with claim(reporting.out, notes.append):
        runs = copy_runs(runs, reporting.out)
        terminal = Terminal([run.name for run in runs])
        for note in notes:
            terminal.note(note)
        for run in runs:
            terminal.finish(run)
        return reporting.publish(runs, first_start(runs), terminal).passed
