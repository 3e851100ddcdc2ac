"""Sharing a batch among the ranks of torchrun, through the output folder, which all of them must see.

A collective would fail along with any rank. Here each rank holds a lock on a file for as long as it lives, and leaves a
mark for each run that it has saved. Once all are done or dead, whichever comes first merges the runs.
"""

import fcntl
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import LabkitError
from ..files import make_folder
from .execution import Interruption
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
    given = {name: os.environ.pop(name) for name in _VARIABLES}
    if gpus := visible_gpus():
        place, most = int(given["LOCAL_RANK"]), len(gpus)
        if len(gpus) == 1 < int(given["LOCAL_WORLD_SIZE"]) and gpus[0].isdigit() and 0 < count_cards() <= int(gpus[0]):
            # --virtual-local-rank gives each rank LOCAL_RANK 0 and a GPU of its own, without asking if that exists.
            place, most = int(gpus[0]), count_cards()
        if place >= most:
            raise LabkitError(f"runs never share a GPU, so --nproc-per-node can be at most {most} here")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place]
    return Rank(int(given["RANK"]), int(given["WORLD_SIZE"]), out)
