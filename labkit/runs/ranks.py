"""Sharing a batch among the ranks of torchrun, through the output folder, which all of them must see.

A collective would fail along with any rank. Here each rank holds a lock on a file for as long as it lives, and leaves a
mark for each run that it has saved. Once all are done or dead, whichever comes first merges the runs.
"""

import fcntl
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import LabkitError
from .batch import Batch
from .execution import Interruption, unstarted
from .gathering import read_executed
from .machine import visible_gpus
from .plan import Job
from .results import Ending, Run, Status

_ARRIVAL_SECONDS = 120
# When a rank dies, torchrun kills the others 30 s after asking them to stop, and merging takes time.
_GRACE_SECONDS = 15
_POLL_SECONDS = 0.05

# Left in place, they would make a notebook take itself for a rank.
_VARIABLES = (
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
    number: int
    world_size: int


def become_rank() -> Rank:
    """From here on, this process and its kernels see one GPU, and nothing of torchrun."""
    given = {name: os.environ.pop(name) for name in _VARIABLES}
    if gpus := visible_gpus():
        if int(given["LOCAL_WORLD_SIZE"]) > len(gpus):
            raise LabkitError(f"runs never share a GPU, so --nproc-per-node can be at most {len(gpus)} here")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(given["LOCAL_RANK"])]
    return Rank(int(given["RANK"]), int(given["WORLD_SIZE"]))


@dataclass(frozen=True)
class _Desk:
    """What one rank shows the others."""

    number: int
    folder: Path

    def is_alive(self) -> bool:
        try:
            with (self.folder / "alive").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def is_working(self) -> bool:
        return self.is_alive() and not (self.folder / "done").exists()

    def mark(self, output: str) -> Path:
        return self.folder / f"{output}.saved"


def run_share(batch: Batch, rank: Rank, interruption: Interruption, conclude: Callable[[list[Run]], bool]) -> bool:
    """One rank gives all the runs to `conclude` and returns its verdict. The others return True."""
    office = batch.out / ".ranks"
    desks = [_Desk(number, office / str(number)) for number in range(rank.world_size)]
    own = desks[rank.number]
    if own.is_alive():
        raise LabkitError(f"another torchrun is writing to {batch.out}")
    shutil.rmtree(own.folder, ignore_errors=True)
    own.folder.mkdir(parents=True)

    with (own.folder / "alive").open("w") as alive, (office / "merging").open("w") as merging:
        fcntl.flock(alive, fcntl.LOCK_EX)
        present = _await_arrivals(desks, interruption)

        share = replace(batch, jobs=batch.jobs[rank.number :: rank.world_size])
        share.clear(batch.jobs)
        share.run(_with_grace(interruption, desks), lambda run: own.mark(run.output).touch())
        (own.folder / "done").touch()
        while any(desk.is_working() for desk in present):
            time.sleep(_POLL_SECONDS)

        fcntl.flock(merging, fcntl.LOCK_EX)
        if not (own.folder / "done").exists():  # the rank that merged has cleared up
            return True
        owners = (desks[index % rank.world_size] for index in range(len(batch.jobs)))
        passed = conclude([_fetch(batch, job, desk, present) for job, desk in zip(batch.jobs, owners, strict=True)])
        shutil.rmtree(office, ignore_errors=True)
        return passed


def _await_arrivals(desks: list[_Desk], interruption: Interruption) -> set[_Desk]:
    """Only a desk that was seen alive belongs to this launch. Any other may be left from one that was killed."""
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    present: set[_Desk] = set()
    while True:
        present |= {desk for desk in desks if desk.is_alive()}
        if len(present) == len(desks) or interruption():
            return present
        if time.monotonic() > deadline:
            absent = min(desk.number for desk in set(desks) - present)
            raise LabkitError(f"rank {absent} did not arrive. --out must be one folder that all ranks can see and lock")
        time.sleep(_POLL_SECONDS)


def _with_grace(interruption: Interruption, desks: list[_Desk]) -> Interruption:
    """Ctrl-C stops a rank at once. If the signal came because another rank died, it uses the time that it has left."""
    reason, deadline = "", math.inf

    def check() -> str:
        nonlocal reason, deadline
        if not reason and interruption():
            dead = [desk.number for desk in desks if not desk.is_alive()]
            deadline = time.monotonic() + (_GRACE_SECONDS if dead else 0)
            reason = f"torchrun stopped this rank, because rank {dead[0]} died" if dead else interruption()
        return reason if time.monotonic() >= deadline else ""

    return check


def _fetch(batch: Batch, job: Job, desk: _Desk, present: set[_Desk]) -> Run:
    if desk in present and desk.mark(job.output.name).exists():
        return replace(read_executed(job.output), folder=job.source.parent)
    return batch.keep(unstarted(job, Ending(Status.CRASHED, f"rank {desk.number} died before this run ended")))
