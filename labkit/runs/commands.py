"""What `labkit run` and `labkit report` do, from their arguments to whether the runs passed."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..errors import LabkitError
from .baselines import check_update, read_baseline, update_baseline
from .batch import Batch, catch_interrupts
from .folder import REPORT, SUMMARIES, claim, end_batch
from .gathering import copy_runs, first_start, gather_runs
from .plan import Job
from .privacy import shareable
from .results import Results, Run
from .seats import find_seats
from .terminal import Terminal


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
        from . import ranks  # its locks are POSIX's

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
