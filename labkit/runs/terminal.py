"""What `labkit run` prints: a live bar on a terminal, and plain lines everywhere."""

from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from .plan import Job
from .results import Results, Run, Status

_STYLES = {Status.PASSED: "bold green", Status.SKIPPED: "bold yellow"}
_STATUS_WIDTH = max(map(len, Status)) + 2


class Terminal:
    def __init__(self, jobs: list[Job]) -> None:
        # Without wrapping or markup, paths and messages can be copied as they are.
        self._console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,  # drawing competes with the notebooks that measure time
            disable=not self._console.is_interactive,
        )
        self._task = self._progress.add_task("", total=1)
        self._positions = {job.output: f"{number}/{len(jobs)}" for number, job in enumerate(jobs, 1)}
        self._name_width = max(len(job.output.stem) for job in jobs)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def start(self, job: Job) -> None:
        description = f"{job.output.stem} ({self._positions[job.output]})"
        self._progress.reset(self._task, description=description)
        if self._progress.disable:
            self._line("running", "dim", description)

    def advance(self, share_done: float) -> None:
        self._progress.update(self._task, completed=share_done)

    def finish(self, run: Run) -> None:
        facts = f"{run.name:<{self._name_width}}  {run.seconds:5.1f} s  {run.ledger.summary}"
        self._line(run.status, _STYLES.get(run.status, "bold red"), facts)
        if run.message and run.status != Status.SKIPPED:
            self._line("", "", run.message)
        for reason in run.ledger.skipped:
            self._line("", "", f"skipped: {reason}")

    def conclude(self, results: Results, report: Path) -> None:
        verdict = ("Passed", "bold green") if results.passed else ("Not passed", "bold red")
        self._console.print(Text.assemble("\n", verdict, f": {results.summary}"))
        self._console.print(f"Report: {report.resolve()}")

    def _line(self, status: str, style: str, text: str) -> None:
        self._console.print(Text.assemble((f"{status:<{_STATUS_WIDTH}}", style), text))
