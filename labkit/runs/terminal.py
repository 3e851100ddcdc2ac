"""What `labkit run` prints: a live bar on a terminal, and plain lines everywhere."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from threading import Lock
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..errors import printable
from .comparison import Verdict, tally
from .results import Results, Run, Status

_STYLES = {Status.PASSED: "bold green", Status.SKIPPED: "bold yellow"}
_STATUS_WIDTH = max(map(len, Status)) + 2


class _Outlet:
    """Standard output, whose faults must not cost the runs: a closed pipe or terminal, or a narrow encoding."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:  # Python flushes once more as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())


class Terminal:
    def __init__(self, names: list[str], *, bars: bool = True) -> None:
        outlet = cast(TextIO, _Outlet(sys.stdout))
        # Without wrapping or markup, paths and messages can be copied as they are.
        self._console = Console(file=outlet, soft_wrap=True, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,  # drawing competes with the notebooks that measure time
            disable=not (bars and self._console.is_interactive),
        )
        self._tasks: dict[str, TaskID] = {}
        self._positions = {name: f"{number}/{len(names)}" for number, name in enumerate(names, 1)}
        self._name_width = max(map(len, names))
        self._lock = Lock()  # runs that end together must not mix their lines

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def start(self, name: str) -> None:
        description = f"{name} ({self._positions[name]})"
        self._tasks[name] = self._progress.add_task(description, total=1)
        if self._progress.disable:
            with self._lock:
                self._line("running", "dim", description)

    def advance(self, name: str, share_done: float) -> None:
        self._progress.update(self._tasks[name], completed=share_done)

    def finish(self, run: Run) -> None:
        if run.name in self._tasks:
            self._progress.remove_task(self._tasks.pop(run.name))
        facts = f"{run.name:<{self._name_width}}  {run.seconds:5.1f} s  {run.ledger.summary}"
        with self._lock:
            self._line(run.status, _STYLES.get(run.status, "bold red"), facts)
            for detail in _details(run):
                self._line("", "", detail)

    def note(self, text: str) -> None:
        self._console.print(_printable(text))

    def conclude(self, results: Results, report: Path) -> None:
        verdict = ("Passed", "bold green") if results.passed else ("Not passed", "bold red")
        self._console.print(Text.assemble("\n", verdict, f": {results.summary}"))
        if results.comparisons:
            self.note(f"Against the baseline: {tally(results.comparisons)}")
        self.note(f"Report: {report.resolve()}")

    def _line(self, status: str, style: str, text: str) -> None:
        self._console.print(Text.assemble((f"{status:<{_STATUS_WIDTH}}", style), _printable(text)))


def _printable(text: str) -> str:
    """A message may quote a checkpoint, whose control characters must not drive the terminal."""
    return "\n".join(map(printable, text.split("\n")))


def _details(run: Run) -> Iterator[str]:
    if run.message and run.status != Status.SKIPPED:
        yield run.message
    for reason in run.ledger.skipped:
        yield f"skipped: {reason}"
    if run.comparison and run.comparison.findings:
        if run.comparison.changes:
            yield f"changed: {'; '.join(run.comparison.changes)}"
        yield f"against the baseline: {run.comparison.summary}"
        for name, finding in run.comparison.named(Verdict.BETTER).items():
            yield f"better: {name} is {run.ledger.metrics[name].value_text} ({finding.detail})"
