"""Running the jobs one after another, and writing everything that `labkit run` leaves in its folder."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import Event

from .copies import write_copy
from .execution import execute
from .junit import write_junit
from .plan import Job
from .report import write_report
from .results import Results
from .terminal import Terminal

_WRITERS = {"results.json": Results.write_json, "junit.xml": write_junit, "report.html": write_report}


def run_batch(jobs: list[Job], out: Path, terminal: Terminal, *, timeout: float | None, strict: bool) -> Results:
    # If this process is killed outright, an earlier pass must not be taken for its verdict.
    for name in _WRITERS:
        (out / name).unlink(missing_ok=True)

    started = datetime.now(UTC)
    runs = []
    with _catch_interrupts() as interrupted:
        for job in jobs:
            terminal.start(job)
            run = execute(job, timeout, interrupted, terminal.advance)
            write_copy(run.executed, run.output, run.to_json())
            terminal.finish(run)
            runs.append(run)

        results = Results(runs, strict, started)
        for name, write in _WRITERS.items():
            write(results, out / name)
    return results


@contextmanager
def _catch_interrupts() -> Iterator[Event]:
    """Ctrl-C sets an event instead of raising, so the kernel is stopped in order and the report is still written."""
    interrupted = Event()
    previous = {
        number: signal.signal(number, lambda *_: interrupted.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
