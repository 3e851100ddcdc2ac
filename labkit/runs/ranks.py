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
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import LabkitError
from ..files import make_folder
from .batch import Batch
from .commands import read_executed
from .execution import Interruption, unstarted
from .folder import claim
from .plan import Job
from .results import Ending, Run, Status
from .run_log import count_cards, visible_gpus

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
        place, most = int(given["LOCAL_RANK"]), len(gpus)
        if len(gpus) == 1 < int(given["LOCAL_WORLD_SIZE"]) and gpus[0].isdigit() and 0 < count_cards() <= int(gpus[0]):
            # --virtual-local-rank gives each rank LOCAL_RANK 0 and a GPU of its own, without asking if that exists.
            place, most = int(gpus[0]), count_cards()
        if place >= most:
            raise LabkitError(f"runs never share a GPU, so --nproc-per-node can be at most {most} here")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place]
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
    make_folder(batch.out)
    # No rank touches a result until all have arrived, and rank 0 arrives only once the folder is theirs.
    with claim(batch.out, batch.terminal.note) if rank.number == 0 else nullcontext():
        return _run_share(batch, rank, interruption, conclude)


def _run_share(batch: Batch, rank: Rank, interruption: Interruption, conclude: Callable[[list[Run]], bool]) -> bool:
    office = batch.out / ".ranks"
    desks = [_Desk(number, office / str(number)) for number in range(rank.world_size)]
    own = desks[rank.number]
    if own.is_alive():
        raise LabkitError(f"another torchrun is writing to {batch.out}")
    shutil.rmtree(own.folder, ignore_errors=True)
    own.folder.mkdir(parents=True)

    with (own.folder / "alive").open("w") as alive, (office / "merging").open("w") as merging:
        fcntl.flock(alive, fcntl.LOCK_EX)
        _await_arrivals(desks, interruption)

        share = replace(batch, jobs=batch.jobs[rank.number :: rank.world_size])
        share.clear(batch.jobs)
        share.run(_with_grace(interruption, desks), lambda run: own.mark(run.output).touch())
        (own.folder / "done").touch()
        while any(desk.is_working() for desk in desks):
            time.sleep(_POLL_SECONDS)

        fcntl.flock(merging, fcntl.LOCK_EX)
        if not (own.folder / "done").exists():  # the rank that merged has cleared up
            return True
        owners = (desks[index % rank.world_size] for index in range(len(batch.jobs)))
        passed = conclude([_fetch(batch, job, desk) for job, desk in zip(batch.jobs, owners, strict=True)])
        shutil.rmtree(office, ignore_errors=True)
        return passed


def _await_arrivals(desks: list[_Desk], interruption: Interruption) -> None:
    """Only a desk that was seen alive belongs to this launch. Any other may be left from one that was killed."""
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    present: set[_Desk] = set()
    while True:
        present |= {desk for desk in desks if desk.is_alive()}
        if len(present) == len(desks):
            return
        absent = min(desk.number for desk in set(desks) - present)
        if interruption():
            raise LabkitError(f"stopped before rank {absent} arrived, so nothing was run")
        if time.monotonic() > deadline:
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


def _fetch(batch: Batch, job: Job, desk: _Desk) -> Run:
    if desk.mark(job.output.name).exists():
        return replace(read_executed(job.output), folder=job.source.parent)
    return batch.keep(unstarted(job, Ending(Status.CRASHED, f"rank {desk.number} died before this run ended")))
