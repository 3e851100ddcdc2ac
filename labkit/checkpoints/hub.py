"""A checkpoint on the Hugging Face hub. Small files come whole, and shards by the byte ranges that are read.

`Hub` is the source, `_Remote` makes every request, and `Ranges` keeps what came. It cuts a file into cells, each a
folder, in which an entry is named START-STOP-CRC32 and holds just those bytes. Entries appear in one step and never
change, so readers need no lock.
"""

import hashlib
import json
import os
import re
import shutil
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from http import HTTPStatus
from io import SEEK_SET, RawIOBase
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from huggingface_hub import (
    HfFileMetadata,
    HfFileSystem,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm  # type: ignore[attr-defined]

from ..errors import LabkitError, printable
from ..files import os_errors, write_bytes
from .checkpoint import INDEX, SHARD_SUFFIX, Source, Span, require_safetensors
from .config import CONFIG

# A reader that comes back this often without a prefetch is walking through the model, and is given whole cells.
_MOST_EXACT_READS = 16
_SOUND = "sound"  # beside a shard's ranges, once safetensors has accepted it

CELL = 8 * 2**20  # bytes: the most that one request asks for, and so the most that a dropped connection wastes

_FORMAT = 2
_CONNECTIONS = 8
_BRIDGED_GAP = 256  # bytes, fewer than another request's headers
_ENTRY = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{8})")
_CHECKED_AT_ONCE = 2**18  # bytes

_Download = Callable[[range], bytes]


class Hub(Source):
    def __init__(self, repository: str, revision: str = "main") -> None:
        self.label = self.location = repository if revision == "main" else f"{repository}@{revision}"
        self._remote = _Remote(repository, revision, self.location)
        self.pinned = f"{repository}@{self._remote.commit}"  # names these files even after the branch has moved
        # huggingface_hub sets this folder aside for other libraries.
        self._folder = Path(constants.HF_ASSETS_CACHE, "labkit", f"ranges-{_FORMAT}", repository.replace("/", "--"))
        self._stores: dict[str, Path | Ranges] = {}
        self._probed: set[str] = set()
        self._misses: Counter[str] = Counter()

    def first_of(self, *names: str) -> str | None:
        for name in sorted(names, key=self.is_at_hand, reverse=True):
            with suppress(_NoSuchFile):
                self._store(name)
                return name
        return None

    def weight_files(self) -> list[str]:
        try:
            return super().weight_files()
        except Unreachable:
            if self.is_at_hand(INDEX):  # as in transformers, which then goes by what the cache holds
                return [INDEX]
            raise

    def fetch(self, name: str) -> Path:
        store = self._stores.get(name)
        if not isinstance(store, Path):
            store = self._stores[name] = self._in_hub_cache(name) or self._remote.download(name)
        return store

    def is_at_hand(self, name: str) -> bool:
        return os.path.isfile(self._remote.snapshot / name) or os.path.isfile(self._record(name))

    def size(self, name: str) -> int:
        store = self._store(name)
        return store.size if isinstance(store, Ranges) else super().size(name)

    def open(self, name: str) -> RawIOBase:
        return _Window(self, name) if isinstance(self._store(name), Ranges) else super().open(name)

    def ask_safetensors(self, shard: str, header_bytes: int) -> None:
        """Of a shard that comes in ranges it is shown a sparse file, in which the tensors are a hole."""
        store = self._store(shard)
        if not isinstance(store, Ranges):
            return super().ask_safetensors(shard, header_bytes)
        if os.path.isfile(store.folder / _SOUND):
            return
        with os_errors(f"cannot check {self.where(shard)} in a temporary file"), NamedTemporaryFile() as outline:
            outline.write(self.read(shard, 0, header_bytes))
            outline.truncate(store.size)
            outline.flush()
            require_safetensors(Path(outline.name), self.where(shard))
        _remember(store.folder / _SOUND)

    def prefetch(self, spans: Iterable[Span]) -> None:
        wanted = defaultdict(list)
        for name, start, stop in spans:
            wanted[name].append(range(start, stop))
        requests = []
        for name, ranges in wanted.items():
            store = self._store(name)
            if isinstance(store, Ranges) and (gaps := store.missing(ranges)) and self._comes_in_ranges(name):
                requests += [(store, gap, partial(self._remote.read, name)) for gap in gaps]
        if requests:
            fill_all(self.label, requests)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        if self._read_kept(name, start, buffer):
            return
        stop = start + buffer.nbytes
        size = self.size(name)
        if stop > size:
            raise LabkitError(f"{self.where(name)} is truncated: it ends before byte {stop:,}")
        self._misses[name] += 1
        step = CELL if self._misses[name] > _MOST_EXACT_READS else 1
        self.prefetch([Span(name, start - start % step, min(stop + -stop % step, size))])
        if not self._read_kept(name, start, buffer):
            raise LabkitError(f"the cache at {self._folder} was emptied while {self.where(name)} was read: try again")

    def _read_kept(self, name: str, start: int, buffer: memoryview) -> bool:
        store = self._store(name)
        if isinstance(store, Ranges):
            return store.read_into(start, buffer)
        super().read_into(name, start, buffer)
        return True

    def _store(self, name: str) -> "Path | Ranges":
        """Where the file's bytes are kept. The hub's own cache comes first."""
        if name not in self._stores:
            whole = not name.endswith(SHARD_SUFFIX) or self._in_hub_cache(name)
            self._stores[name] = self.fetch(name) if whole else self._open_shard(name)
        return self._stores[name]

    def _in_hub_cache(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self._remote.repository, name, revision=self._remote.commit)
        if cached is not None and not isinstance(cached, str):  # the cache also remembers what does not exist
            raise _no_such_file(self.location, name)
        return Path(cached) if cached else None

    def _open_shard(self, name: str) -> "Path | Ranges":
        """Bytes are kept under the file's ETag, so a commit that leaves it alone costs no download."""
        record = self._record(name)
        absent = record.with_suffix(".absent")
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # absent or damaged, it is made again
            known = json.loads(record.read_bytes())
            return Ranges(self._folder / _digest(known["etag"], known["size"]), int(known["size"]))
        if os.path.isfile(absent):
            raise _no_such_file(self.location, name)
        try:
            described = self._remote.describe(name)
        except _NoSuchFile:
            _remember(absent)
            raise
        if not described.etag or not described.size:
            return self.fetch(name)
        if os.path.isfile(self._remote.snapshot.parents[1] / "blobs" / described.etag):
            return self.fetch(name)  # downloaded for another commit, so it is only linked
        with _cache_errors(self._folder):
            record.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(record, json.dumps({"etag": described.etag, "size": described.size}).encode())
        return Ranges(self._folder / _digest(described.etag, described.size), described.size)

    def _record(self, name: str) -> Path:
        """What the hub said of a shard at this commit, for use offline."""
        return self._folder / "commits" / self._remote.commit / f"{name}.json"

    def _comes_in_ranges(self, name: str) -> bool:
        """If not, the whole file is here once this returns."""
        if name not in self._probed:
            if not self._remote.serves_ranges(name):
                message = f"the server does not send byte ranges, so all of {self.where(name)} is downloaded"
                warnings.warn(printable(message), stacklevel=2)
                self.fetch(name)
            self._probed.add(name)
        return isinstance(self._stores[name], Ranges)


def _remember(marker: Path) -> None:
    with suppress(OSError):  # it only spares work, and a read-only cache must go on serving
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _digest(etag: str, size: int) -> str:
    """A server's words are no name for a folder."""
    return hashlib.sha256(f"{etag} {size}".encode()).hexdigest()[:32]


class _Window(RawIOBase):
    """A file of a source that does not have it whole."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._name = name
        self._at = 0

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        self._at = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._source.read_into(self._name, self._at, view)
        self._at += view.nbytes
        return view.nbytes


class _NoSuchFile(LabkitError):
    """The model is there, but without this file."""


class Unreachable(LabkitError):
    """The hub gave no answer, or offline mode kept it from being asked."""


class _Remote:
    """A repository at the commit that its revision names now, so that files of two commits never mix."""

    def __init__(self, repository: str, revision: str, location: str) -> None:
        self.repository = repository
        self._location = location
        self._failures: dict[str, LabkitError] = {}
        try:
            self.snapshot = Path(hf_hub_download(repository, CONFIG, revision=revision)).parent
        except Exception as error:  # the HTTP client's errors share no base with the hub's or the disk's
            not_local = f"It was taken for a hub id because there is no folder {os.path.abspath(repository)}"
            raise self._refusal(CONFIG, f"{_cause(error)}. {not_local}") from error
        self.commit = self.snapshot.name

    def download(self, name: str) -> Path:
        """The whole file, into the hub's own cache."""
        with self._explained(name):
            return Path(hf_hub_download(self.repository, name, revision=self.commit))

    def describe(self, name: str) -> HfFileMetadata:
        with self._explained(name):
            return get_hf_file_metadata(self._url(name), retry_on_errors=True)

    def serves_ranges(self, name: str) -> bool:
        """Told by the status alone. The file system would first take all of the wrong answer into memory."""
        headers = build_hf_headers(headers={"Range": "bytes=0-0"})
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self._explained(name):
            with http_stream_backoff("GET", self._url(name), headers=headers, timeout=timeout) as answer:
                hf_raise_for_status(answer)
            return answer.status_code == HTTPStatus.PARTIAL_CONTENT and self._is_listed(name)

    def read(self, name: str, wanted: range) -> bytes:
        with self._explained(name):
            data: bytes = self._files.cat_file(self._path(name), wanted.start, wanted.stop, cache_type="none")
        if len(data) != len(wanted):
            raise self._refusal(name, f"the server sent {len(data):,} bytes for a range of {len(wanted):,}. Try again")
        return data

    @cached_property
    def _files(self) -> HfFileSystem:
        return HfFileSystem(skip_instance_cache=True)  # a shared one would remember a refusal past a login

    def _url(self, name: str) -> str:
        return hf_hub_url(self.repository, name, revision=self.commit)

    def _path(self, name: str) -> str:
        return f"{self.repository}@{self.commit}/{name}"

    def _is_listed(self, name: str) -> bool:
        """A mirror may serve files without the listings that the file system needs, and keeps for later."""
        try:
            self._files.info(self._path(name))
        except Exception as error:
            if _status(error) in (401, 403, 404):
                return False
            raise
        return True

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        if name in self._failures:  # a check-up asks again for each tensor, and would sit through the retries each time
            raise self._failures[name].with_traceback(None)
        try:
            yield
        except Exception as error:
            # A mirror may not say what it did not find, but once the config has come it cannot be the model.
            if _status(error) == HTTPStatus.NOT_FOUND:
                self._failures[name] = _no_such_file(self._location, name)
            else:
                kind = Unreachable if _status(error) is None else LabkitError
                self._failures[name] = kind(str(self._refusal(name, _cause(error))))
            raise self._failures[name] from error

    def _refusal(self, name: str, cause: str) -> LabkitError:
        return LabkitError(f"cannot get {name} of {self._location} from the hub: {cause}")


def _no_such_file(location: str, name: str) -> _NoSuchFile:
    return _NoSuchFile(f"{location} on the hub has no file {name} (HTTP 404)")


def _root(error: BaseException) -> BaseException:
    """The hub's client reports a refusal as a file not found locally, which reads like another fault."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    error = _root(error)
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    error = _root(error)
    status = _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on (HF_HUB_OFFLINE) and the cache does not hold it"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot use the cache at {constants.HF_HUB_CACHE} (HF_HUB_CACHE moves it): {error.strerror}"
    if status is None:
        return f"the connection or the download failed ({type(error).__name__}: {error})"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated (HTTP {status}). Accept its terms on its page, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"there is no such revision (HTTP {status}): expected a branch, a tag or a commit after the @"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the repository has no such file (HTTP {status}). labkit reads safetensors with a {CONFIG}, not GGUF"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        advice = "Check the spelling, also of any revision, or run `hf auth login` if it is private"
        return f"there is no such model (HTTP {status}). {advice}"
    if status in (401, 403):
        return f"access was refused (HTTP {status}). Check the spelling, your token's permissions and any proxy"
    return f"the server answered HTTP {status}"


def _cache_errors(folder: Path) -> AbstractContextManager[None]:
    return os_errors(f"cannot use the cache at {folder} (HF_ASSETS_CACHE moves it)")


@dataclass(frozen=True)
class Ranges:
    """What is kept of one file."""

    folder: Path
    size: int
    _checksums: dict[tuple[Path, int, int], int] = field(default_factory=dict, compare=False, repr=False)

    def missing(self, wanted: Iterable[range]) -> list[range]:
        """The requests that would bring the rest of these bytes."""
        with _cache_errors(self.folder):
            return [gap for run in _merged(wanted) for part in _by_cell(run) for gap in self._gaps(part)]

    def fill(self, gap: range, download: _Download) -> None:
        cell = self._cell(gap)
        with _cache_errors(self.folder):
            cell.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(cell / ".lock"):
                for rest in self._gaps(gap):  # another process may have brought it meanwhile
                    data = download(rest)
                    write_bytes(cell / f"{rest.start}-{rest.stop}-{zlib.crc32(data):08x}", data)

    def read_into(self, start: int, buffer: memoryview) -> bool:
        """False if some of it is missing."""
        at = start
        with _cache_errors(self.folder):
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


def fill_all(label: str, requests: Sequence[tuple[Ranges, range, _Download]]) -> None:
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


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_CHECKED_AT_ONCE):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _require_disk(label: str, nbytes: int, folder: Path) -> None:
    with _cache_errors(folder):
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
