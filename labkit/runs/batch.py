"""What `labkit run` and `labkit report` do: run or gather a batch, show its progress, and write its report."""

import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Lock
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..errors import LabkitError, printable
from ..files import make_folder
from .baselines import Baseline, check_update, read_baseline, update_baseline
from .execution import GpuSlot, Interruption, awaited, execute, find_slots, unstarted
from .folder import REPORT, SUMMARIES, begin_batch, claim, copy_runs, end_batch, gather_runs, read_executed, save_run
from .metrics import count_cards, visible_gpus
from .plan import Job
from .privacy import shareable
from .results import Ending, Results, Run, Status, Verdict, tally

if sys.platform != "win32":  # only the ranks of torchrun need its locks
    import fcntl

_STYLES = {Status.PASSED: "bold green", Status.SKIPPED: "bold yellow"}
_STATUS_WIDTH = max(map(len, Status)) + 2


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

    def publish(self, runs: list[Run], started: datetime, terminal: "Terminal") -> Results:
        results = Results(format=1, strict=self.strict, started=started, command=self.command, runs=runs)
        end_batch(results, self.out, terminal.note)
        terminal.conclude(results, self.out / REPORT)
        return results


def run_notebooks(
    jobs: list[Job], reporting: Reporting, at_once: int, timeout: float | None, update: Path | None
) -> bool:
    """Whether the runs passed. Under torchrun one rank says so, and the others return True."""
    rank = None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        rank = become_rank(reporting.out)
    reporting.refuse_to_replace(reporting.compare_with or update)
    notebooks = [job.source.stem for job in jobs]
    baseline = read_baseline(reporting.compare_with, notebooks) if reporting.compare_with else None
    if update:
        check_update(update, [job.source for job in jobs])

    terminal = Terminal([job.output.stem for job in jobs], bars=rank is None)
    wanted = min(at_once, len(jobs))
    batch = _Batch(jobs, reporting.out, find_slots(wanted), timeout, baseline, reporting.options(timeout), terminal)
    if len(batch.slots) < wanted:
        terminal.note(f"Running {len(batch.slots)} at a time, since runs never share a GPU.")
    started = datetime.now(UTC)

    def conclude(runs: list[Run]) -> bool:
        passed = reporting.publish(runs, started, terminal).passed
        if update and passed:
            update_baseline(update, runs)
            terminal.note(f"Baseline updated: {update}")
        elif update:
            terminal.note("The baseline is left as it was, since the runs did not pass.")
        return passed

    # No rank touches a result until all have arrived, and rank 0 arrives only once the folder is theirs.
    folder = nullcontext() if rank and rank.number else claim(reporting.out, terminal.note)
    with catch_interrupts() as interruption, folder:
        if rank is None:
            return conclude(batch.run(jobs, interruption))
        with rank.join(interruption):
            share = jobs[rank.number :: rank.world_size]
            batch.run(share, rank.with_grace(interruption), lambda run: rank.mark(run.output).touch())
            with rank.merging() as merges:
                if not merges:
                    return True
                runs = []
                for index, job in enumerate(jobs):
                    if (owner := rank.owner_of(index)).mark(job.output.name).exists():
                        runs.append(read_executed(job.output).replace(folder=job.source.parent))
                    else:
                        cause = f"rank {owner.number} died before this run ended"
                        runs.append(batch.keep(unstarted(job, Ending(status=Status.CRASHED, message=cause))))
                return conclude(runs)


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
        return reporting.publish(runs, _first_start(runs), terminal).passed


def _first_start(runs: list[Run]) -> datetime:
    """Now, if no notebook says when it ran."""
    stamps = [run.executed.metadata.get("papermill", {}).get("start_time") for run in runs]
    return min((datetime.fromisoformat(stamp).astimezone(UTC) for stamp in stamps if stamp), default=datetime.now(UTC))


@dataclass(frozen=True)
class _Batch:
    jobs: list[Job]  # of all ranks
    out: Path
    slots: list[GpuSlot]
    timeout: float | None
    baseline: Baseline | None
    options: dict[str, Any]  # what the command to repeat a run needs beside its parameters
    terminal: "Terminal"

    def run(
        self, own: list[Job], interruption: Interruption, on_kept: Callable[[Run], None] = lambda run: None
    ) -> list[Run]:
        """Each is saved as it ends. The runs come back in the order of the jobs."""
        begin_batch(
            [awaited(job).with_options(self.options) for job in self.jobs], [job.output for job in own], self.out
        )
        free: SimpleQueue[GpuSlot] = SimpleQueue()
        for slot in self.slots:
            free.put(slot)

        def work(job: Job) -> Run:
            slot = free.get()
            try:
                if not interruption():
                    self.terminal.start(job.output.stem)
                on_progress = partial(self.terminal.advance, job.output.stem)
                run = self.keep(execute(job, slot, self.timeout, interruption, on_progress))
            finally:
                free.put(slot)
            on_kept(run)
            return run

        with self.terminal, ThreadPoolExecutor(len(self.slots)) as pool:
            return list(pool.map(work, own))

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


class Terminal:
    """A live bar on a terminal, and plain lines everywhere."""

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
        facts = f"{run.name:<{self._name_width}}  {run.seconds:5.1f} s  {run.tally}"
        with self._lock:
            self._line(run.status, _STYLES.get(run.status, "bold red"), facts)
            for detail in _details(run):
                self._line("", "", detail)

    def note(self, text: str) -> None:
        self._console.print(_printable(text))

    def conclude(self, results: Results, report: Path) -> None:
        verdict = ("Passed", "bold green") if results.passed else ("Not passed", "bold red")
        self._console.print(Text.assemble("\n", verdict, f": {results.tally}"))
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
    for reason in run.skipped:
        yield f"skipped: {reason}"
    if run.baseline and run.baseline.metrics:
        if run.baseline.changes:
            yield f"changed: {'; '.join(run.baseline.changes)}"
        yield f"against the baseline: {run.baseline.tally}"
        for name, finding in run.baseline.named(Verdict.BETTER).items():
            yield f"better: {name} is {run.metrics[name].value_text} ({finding.detail})"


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


# Sharing a batch among the ranks of torchrun, through the output folder, which all of them must see.
#
# A collective would fail along with any rank. Here each rank holds a lock on a file for as long as it lives, and leaves
# a mark for each run that it has saved. Once all are done or dead, whichever comes first merges the runs.

_ARRIVAL_SECONDS = 120
# When a rank dies, torchrun kills the others 30 s after asking them to stop, and merging takes time.
_GRACE_SECONDS = 15
_POLL_SECONDS = 0.05

# Left in place, they would make a notebook take itself for a rank.
_TORCHRUN_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
)


@dataclass(frozen=True)
class Rank:
    """One rank, and the files through which it shows the others how far it is."""

    number: int
    world_size: int
    out: Path

    @contextmanager
    def join(self, interruption: Interruption) -> Iterator[None]:
        """Begins once all ranks have arrived. Within the block this one counts as alive."""
        make_folder(self.out)
        if self._is_alive():
            raise LabkitError(f"another torchrun is writing to {self.out}")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        with (self._folder / "alive").open("w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            self._await_arrivals(interruption)
            yield

    def owner_of(self, index: int) -> "Rank":
        return Rank(index % self.world_size, self.world_size, self.out)

    def mark(self, output: str) -> Path:
        """Exists once this rank has saved that run."""
        return self._folder / f"{output}.saved"

    @contextmanager
    def merging(self) -> Iterator[bool]:
        """Waits until all ranks are done or dead, and gives True to one of them."""
        with (self._folder.parent / "merging").open("w") as lock:
            (self._folder / "done").touch()
            while any(rank._is_alive() and not (rank._folder / "done").exists() for rank in self._all):
                time.sleep(_POLL_SECONDS)
            fcntl.flock(lock, fcntl.LOCK_EX)
            is_first = (self._folder / "done").exists()  # the rank that merges clears up
            yield is_first
            if is_first:
                shutil.rmtree(self._folder.parent, ignore_errors=True)

    def with_grace(self, interruption: Interruption) -> Interruption:
        """Ctrl-C stops a rank at once. If the signal came because another rank died, it uses the time that is left."""
        reason, deadline = "", math.inf

        def check() -> str:
            nonlocal reason, deadline
            if not reason and interruption():
                dead = [rank.number for rank in self._all if not rank._is_alive()]
                deadline = time.monotonic() + (_GRACE_SECONDS if dead else 0)
                reason = f"torchrun stopped this rank, because rank {dead[0]} died" if dead else interruption()
            return reason if time.monotonic() >= deadline else ""

        return check

    @property
    def _all(self) -> list["Rank"]:
        return [self.owner_of(number) for number in range(self.world_size)]

    @property
    def _folder(self) -> Path:
        return self.out / ".ranks" / str(self.number)

    def _is_alive(self) -> bool:
        try:
            with (self._folder / "alive").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _await_arrivals(self, interruption: Interruption) -> None:
        """Only a rank that was seen alive belongs to this launch. Other files may be left from one that was killed."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        absent = self._all
        while absent := [rank for rank in absent if not rank._is_alive()]:
            late = f"rank {absent[0].number}"
            if interruption():
                raise LabkitError(f"stopped before {late} arrived, so nothing was run")
            if time.monotonic() > deadline:
                raise LabkitError(f"{late} did not arrive. --out must be one folder that all ranks can see and lock")
            time.sleep(_POLL_SECONDS)


def become_rank(out: Path) -> Rank:
    """From here on, this process and its kernels see one GPU, and nothing of torchrun."""
    given = {name: os.environ.pop(name) for name in _TORCHRUN_VARIABLES}
    if gpus := visible_gpus():
        place, most = int(given["LOCAL_RANK"]), len(gpus)
        if len(gpus) == 1 < int(given["LOCAL_WORLD_SIZE"]) and gpus[0].isdigit() and 0 < count_cards() <= int(gpus[0]):
            # --virtual-local-rank gives each rank LOCAL_RANK 0 and a GPU of its own, without asking if that exists.
            place, most = int(gpus[0]), count_cards()
        if place >= most:
            raise LabkitError(f"runs never share a GPU, so --nproc-per-node can be at most {most} here")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place]
    return Rank(int(given["RANK"]), int(given["WORLD_SIZE"]), out)
