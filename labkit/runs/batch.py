"""Running jobs, one to a seat, and saving each as it ends."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Lock
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..errors import printable
from .baselines import Baseline
from .execution import Interruption, Seat, awaited, execute
from .folder import begin_batch, save_run
from .plan import Job
from .results import Results, Run, Status, Verdict, tally

# MERGED What `labkit run` prints: a live bar on a terminal, and plain lines everywhere.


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


# MERGED Running jobs, one to a seat, and saving each as it ends.


@dataclass(frozen=True)
class Batch:
    jobs: list[Job]
    out: Path
    seats: list[Seat]
    timeout: float | None
    baseline: Baseline | None
    options: dict[str, Any]  # what the command to repeat a run needs beside its parameters
    terminal: Terminal

    def clear(self, all_jobs: list[Job]) -> None:
        """If this process is killed outright, an earlier pass must not be taken for its verdict.

        Under torchrun, `all_jobs` has the other ranks' too.
        """
        roster = [awaited(job).with_options(self.options) for job in all_jobs]
        begin_batch(roster, [job.output for job in self.jobs], self.out)

    def run(self, interruption: Interruption, on_kept: Callable[[Run], None] = lambda run: None) -> list[Run]:
        """The runs come back in the order of the jobs, whichever ends first."""
        free: SimpleQueue[Seat] = SimpleQueue()
        for seat in self.seats:
            free.put(seat)

        def work(job: Job) -> Run:
            seat = free.get()
            try:
                if not interruption():
                    self.terminal.start(job.output.stem)
                on_progress = partial(self.terminal.advance, job.output.stem)
                run = self.keep(execute(job, seat, self.timeout, interruption, on_progress))
            finally:
                free.put(seat)
            on_kept(run)
            return run

        with self.terminal, ThreadPoolExecutor(len(self.seats)) as pool:
            return list(pool.map(work, self.jobs))

    def keep(self, run: Run) -> Run:
        run = run.with_options(self.options)
        if self.baseline:
            run = self.baseline.compare(run)
        save_run(run, self.out, self.terminal.note)
        self.terminal.finish(run)
        return run


@contextmanager
def catch_interrupts() -> Iterator[Interruption]:
    """Ctrl-C sets an event instead of raising, so kernels are stopped in order and the report is still written."""
    interrupted = Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield lambda: "interrupted" if interrupted.is_set() else ""
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
