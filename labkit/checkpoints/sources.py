"""Where a checkpoint's bytes come from. A source offers files by name, and byte ranges of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import SEEK_SET, FileIO, RawIOBase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..errors import LabkitError
from .config import CONFIG, LARGEST_JSON, Config, parse_config

INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
SHARD_SUFFIX = ".safetensors"
UNREAD_WEIGHTS = {".bin": "a pickle", ".pt": "a pickle", ".pth": "a pickle", ".gguf": "GGUF"}

_LFS_POINTER = b"version https://git-lfs"


class Span(NamedTuple):
    name: str  # of a file
    start: int
    stop: int


class Source(ABC):
    label: str  # for a report, so it holds no path of this machine
    location: str  # for messages: a folder's path, or a hub id with any @REVISION
    chosen_shard: str | None = None  # the file that the user gave, in place of its folder

    @abstractmethod
    def first_of(self, *names: str) -> str | None:
        """One of these files that the checkpoint has."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """The whole file on this machine, downloaded or generated if need be. `read_into` may cost far less."""

    def weight_files(self) -> list[str]:
        """The index alone, or else every shard. As in transformers, a single shard wins over an index."""
        name = self.first_of(SINGLE_SHARD) or self.first_of(INDEX)
        if name is None:
            raise LabkitError(f"{self.location} has neither {SINGLE_SHARD} nor {INDEX}: only safetensors are read")
        return [name]

    def is_at_hand(self, name: str) -> bool:
        """Whether looking at the file is cheap."""
        return False

    def prefetch(self, spans: Iterable[Span]) -> None:  # noqa: B027
        """These bytes are about to be read. A source that is far away gets them in few requests."""

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"

    def size(self, name: str) -> int:
        with os_errors(f"cannot read {self.where(name)}"):
            return self.fetch(name).stat().st_size

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        with os_errors(f"cannot read {self.where(name)}"), self.fetch(name).open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != buffer.nbytes:
                raise LabkitError(f"{self.where(name)} is truncated: it ends before byte {start + buffer.nbytes:,}")

    def open(self, name: str) -> RawIOBase:
        """For many small reads, each after a `seek` from the start."""
        return FileIO(self.fetch(name))

    def ask_safetensors(self, shard: str, header_bytes: int) -> None:
        """Every engine reads through that library, so it has the last word on whether a shard is sound."""
        require_safetensors(self.fetch(shard), self.where(shard))

    def read(self, name: str, start: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(name, start, memoryview(buffer))
        return bytes(buffer)

    def read_config(self, name: str) -> Config:
        size = self.size(name)
        if size > LARGEST_JSON:
            limit = f"over the limit of {LARGEST_JSON:,} for JSON"
            raise LabkitError(f"{self.where(name)} is {size:,} bytes, {limit}: download it again")
        self.refuse_lfs_pointer(name)
        return parse_config(self.where(name), self.read(name, 0, size))

    def refuse_lfs_pointer(self, name: str) -> None:
        if self.read(name, 0, min(self.size(name), len(_LFS_POINTER))) == _LFS_POINTER:
            raise LabkitError(f"{self.where(name)} is a Git LFS pointer, not the file itself: run `git lfs pull`")


class Window(RawIOBase):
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


class Folder(Source):
    """A checkpoint on disk, given by its folder or by one of its shards."""

    def __init__(self, folder: Path, shard: str | None = None) -> None:
        self._folder = folder
        self.chosen_shard = shard
        self.label = shard or folder.resolve().name
        self.location = str(folder)

    def first_of(self, *names: str) -> str | None:
        with os_errors(f"cannot read {self.location}"):
            return next((name for name in names if (self._folder / name).is_file()), None)

    def fetch(self, name: str) -> Path:
        path = self._folder / name
        if path.is_file():
            return path
        if path.is_symlink():
            raise LabkitError(f"{self.where(name)} is a broken link: download the file again")
        if name == CONFIG:
            self.weight_files()  # a GGUF folder has no config either, and that is the better thing to say
            raise LabkitError(f"{self.location} has no {CONFIG}: it must lie beside the weights, to say how they route")
        raise LabkitError(f"{self.where(name)} is missing")

    def weight_files(self) -> list[str]:
        if shard := self.chosen_shard:
            return [INDEX] if shard != SINGLE_SHARD and self._index_lists(shard) else [shard]
        if name := self.first_of(SINGLE_SHARD, INDEX):
            return [name]
        with os_errors(f"cannot read {self.location}"):
            files = visible_files(self._folder)
        if shards := [file.name for file in files if file.suffix.lower() == SHARD_SUFFIX]:
            return shards
        for file in files:
            refuse_unread_weights(file)
        raise LabkitError(f"{self.location} is not a checkpoint: expected {CONFIG} and {SHARD_SUFFIX} files in it")

    def is_at_hand(self, name: str) -> bool:
        return True

    def _index_lists(self, shard: str) -> bool:
        """A layer may go on in the next shard, so one shard of many stands for them all."""
        return bool(self.first_of(INDEX)) and shard in self.read_config(INDEX).section("weight_map").values.values()


def require_safetensors(file: Path, where: str) -> None:
    try:
        with os_errors(f"cannot read {where}"), safe_open(file, "numpy"):
            pass
    except SafetensorError as error:
        raise LabkitError(f"{where} is damaged: safetensors refuses it ({error}). Download it again") from None


def visible_files(folder: Path) -> list[Path]:
    """Without the hidden ones, such as the `._model.safetensors` that macOS leaves on shared drives."""
    return sorted(file for file in folder.iterdir() if not file.name.startswith("."))


def refuse_unread_weights(file: Path) -> None:
    if kind := UNREAD_WEIGHTS.get(file.suffix.lower()):
        raise LabkitError(f"{file} is {kind}, which labkit does not read: expected safetensors")


def stays_inside(name: str) -> bool:
    """Judged by the name alone, since every file in the hub's cache is a link to somewhere else."""
    paths = (PurePosixPath(name), PureWindowsPath(name))
    return name.isprintable() and all(path.parts and not path.anchor and ".." not in path.parts for path in paths)


@contextmanager
def os_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabkitError(f"{failure}: {error.strerror or error}") from error
