"""A checkpoint on the Hugging Face hub. Small files come whole, and shards by the byte ranges that are read."""

import hashlib
import json
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from io import RawIOBase
from pathlib import Path
from tempfile import NamedTemporaryFile

from huggingface_hub import try_to_load_from_cache

from ..errors import LabkitError, printable
from .ranges import CELL, Ranges, cache_errors, cache_folder, fill_all, write_whole
from .remote import NoSuchFile, Remote, Unreachable
from .sources import INDEX, SHARD_SUFFIX, Source, Span, Window, os_errors, require_safetensors

# A reader that comes back this often without a prefetch is walking through the model, and is given whole cells.
_MOST_EXACT_READS = 16
_SOUND = "sound"  # beside a shard's ranges, once safetensors has accepted it


class Hub(Source):
    def __init__(self, repository: str, revision: str = "main") -> None:
        self.label = self.location = repository if revision == "main" else f"{repository}@{revision}"
        self._remote = Remote(repository, revision, self.location)
        self.pinned = f"{repository}@{self._remote.commit}"  # names these files even after the branch has moved
        self._folder = cache_folder(repository)
        self._stores: dict[str, Path | Ranges] = {}
        self._probed: set[str] = set()
        self._misses: Counter[str] = Counter()

    def first_of(self, *names: str) -> str | None:
        for name in sorted(names, key=self.is_at_hand, reverse=True):
            with suppress(NoSuchFile):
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
        return Window(self, name) if isinstance(self._store(name), Ranges) else super().open(name)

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

    def _store(self, name: str) -> Path | Ranges:
        """Where the file's bytes are kept. The hub's own cache comes first."""
        if name not in self._stores:
            whole = not name.endswith(SHARD_SUFFIX) or self._in_hub_cache(name)
            self._stores[name] = self.fetch(name) if whole else self._open_shard(name)
        return self._stores[name]

    def _in_hub_cache(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self._remote.repository, name, revision=self._remote.commit)
        if cached is not None and not isinstance(cached, str):  # the cache also remembers what does not exist
            raise NoSuchFile.of(self.location, name)
        return Path(cached) if cached else None

    def _open_shard(self, name: str) -> Path | Ranges:
        """Bytes are kept under the file's ETag, so a commit that leaves it alone costs no download."""
        record = self._record(name)
        absent = record.with_suffix(".absent")
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # absent or damaged, it is made again
            known = json.loads(record.read_bytes())
            return Ranges(self._folder / _digest(known["etag"], known["size"]), int(known["size"]))
        if os.path.isfile(absent):
            raise NoSuchFile.of(self.location, name)
        try:
            described = self._remote.describe(name)
        except NoSuchFile:
            _remember(absent)
            raise
        if not described.etag or not described.size:
            return self.fetch(name)
        if os.path.isfile(self._remote.snapshot.parents[1] / "blobs" / described.etag):
            return self.fetch(name)  # downloaded for another commit, so it is only linked
        with cache_errors(self._folder):
            record.parent.mkdir(parents=True, exist_ok=True)
            write_whole(record, json.dumps({"etag": described.etag, "size": described.size}).encode())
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
