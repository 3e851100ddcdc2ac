"""The cache of byte ranges: those parts of a remote file that have been read.

A file is cut into cells, each a folder. An entry in it is named START-STOP-CRC32 and holds just those bytes.
Entries appear in one step and never change, so readers need no lock.
"""

import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]

from ..errors import LabkitError
from .sources import os_errors
from .writers import replacing

CELL = 8 * 2**20  # bytes: the most that one request asks for, and so the most that a dropped connection wastes

_FORMAT = 2
_CONNECTIONS = 8
_BRIDGED_GAP = 256  # bytes, fewer than another request's headers
_ENTRY = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{8})")
_CHECKED_AT_ONCE = 2**18  # bytes

Download = Callable[[range], bytes]


def cache_folder(repository: str) -> Path:
    """Under the folder that huggingface_hub sets aside for other libraries."""
    return Path(constants.HF_ASSETS_CACHE, "labkit", f"ranges-{_FORMAT}", repository.replace("/", "--"))


def cache_errors(folder: Path) -> AbstractContextManager[None]:
    return os_errors(f"cannot use the cache at {folder} (HF_ASSETS_CACHE moves it)")


@dataclass(frozen=True)
class Ranges:
    """What is kept of one file."""

    folder: Path
    size: int
    _checksums: dict[tuple[Path, int, int], int] = field(default_factory=dict, compare=False, repr=False)

    def missing(self, wanted: Iterable[range]) -> list[range]:
        """The requests that would bring the rest of these bytes."""
        with cache_errors(self.folder):
            return [gap for run in _merged(wanted) for part in _by_cell(run) for gap in self._gaps(part)]

    def fill(self, gap: range, download: Download) -> None:
        cell = self._cell(gap)
        with cache_errors(self.folder):
            cell.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(cell / ".lock"):
                for rest in self._gaps(gap):  # another process may have brought it meanwhile
                    data = download(rest)
                    write_whole(cell / f"{rest.start}-{rest.stop}-{zlib.crc32(data):08x}", data)

    def read_into(self, start: int, buffer: memoryview) -> bool:
        """False if some of it is missing."""
        at = start
        with cache_errors(self.folder):
            for part in _by_cell(range(start, start + buffer.nbytes)):
                for held, path in self._entries(part):
                    if at in held:
                        with path.open("rb") as file:
                            file.seek(at - held.start)
                            at += file.readinto(buffer[at - start : part.stop - start])
        return at == start + buffer.nbytes

    def _cell(self, part: range) -> Path:
        return self.folder / str(part.start // CELL)

    def _entries(self, part: range) -> list[tuple[range, Path]]:
        """Those that overlap it, in order. One that is damaged, as by a copy to a full disk, does not count."""
        entries = []
        for path in self._cell(part).glob("*-*"):
            if match := _ENTRY.fullmatch(path.name):
                held = range(int(match[1]), int(match[2]))
                if held.start < part.stop and part.start < held.stop and self._is_whole(path, held, match[3]):
                    entries.append((held, path))
        return sorted(entries, key=lambda entry: entry[0].start)

    def _is_whole(self, path: Path, held: range, checksum: str) -> bool:
        """Wrong weights would pass for the model's own. Each entry is summed once, however many tensors lie in it."""
        status = path.stat()
        version = path, status.st_ino, status.st_mtime_ns
        if version not in self._checksums:
            self._checksums[version] = _crc32(path)
        return status.st_size == len(held) and self._checksums[version] == int(checksum, 16)

    def _gaps(self, part: range) -> list[range]:
        gaps = []
        at = part.start
        for held, _ in self._entries(part):
            gaps.append(range(at, held.start))
            at = max(at, held.stop)
        return list(filter(None, [*gaps, range(at, part.stop)]))


def fill_all(label: str, requests: Sequence[tuple[Ranges, range, Download]]) -> None:
    """Several at once, under one progress bar. What has arrived stays, whatever becomes of the rest."""
    total = sum(len(gap) for _, gap, _ in requests)
    _require_disk(label, total, requests[0][0].folder)
    hidden = True if total <= CELL else None  # None leaves it to tqdm, which keeps bars out of logs
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        pool = ThreadPoolExecutor(_CONNECTIONS)
        try:
            sizes = {pool.submit(ranges.fill, gap, download): len(gap) for ranges, gap, download in requests}
            for done in as_completed(sizes):
                done.result()
                bar.update(sizes[done])
        except BaseException as error:
            # Ctrl-C must not wait while a stalled request goes through its retries.
            pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)
            raise
        pool.shutdown()


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name without the bytes


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_CHECKED_AT_ONCE):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _require_disk(label: str, nbytes: int, folder: Path) -> None:
    with cache_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
    if nbytes > free:
        room = f"the cache at {folder} has {free / 1e6:,.1f} MB free (HF_ASSETS_CACHE moves it)"
        raise LabkitError(f"reading {label} takes {nbytes / 1e6:,.1f} MB more, and {room}")


def _merged(wanted: Iterable[range]) -> list[range]:
    runs: list[range] = []
    for each in sorted(filter(None, wanted), key=lambda each: each.start):
        if runs and each.start <= runs[-1].stop + _BRIDGED_GAP:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, each.stop))
        else:
            runs.append(each)
    return runs


def _by_cell(run: range) -> Iterator[range]:
    for start in range(run.start // CELL * CELL, run.stop, CELL):
        yield range(max(start, run.start), min(start + CELL, run.stop))
