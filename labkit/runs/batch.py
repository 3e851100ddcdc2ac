"""Running jobs, one to a seat, and saving each as it ends."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any

from .baselines import Baseline
from .execution import Interruption, awaited, execute
from .folder import begin_batch, save_run
from .plan import Job
from .results import Run
from .seats import Seat
from .terminal import Terminal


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
