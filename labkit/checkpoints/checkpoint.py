"""A checkpoint's files: where their bytes come from, which of them each tensor has, and the pieces of one matrix.

A source offers files by name, and byte ranges of them. The safetensors library keeps a tensor's offsets to itself, so
headers are parsed here.
"""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from io import FileIO, RawIOBase
from math import prod
from operator import attrgetter
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import LabkitError
from ..files import os_errors
from .config import CONFIG, LARGEST_JSON, Config, TensorError, UnknownFormat, parse_config, read_additions
from .families import language_model_config
from .quantization import SIDE_FILES, Quantization, read_quantization

INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
SHARD_SUFFIX = ".safetensors"
UNREAD_WEIGHTS = {".bin": "a pickle", ".pt": "a pickle", ".pth": "a pickle", ".gguf": "GGUF"}

_LFS_POINTER = b"version https://git-lfs"

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}

_LENGTH_BYTES = 8
_MOST_AXES = 8
_LARGEST_COUNT = 2**63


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


class Entry(NamedTuple):
    key: str
    shard: str
    dtype: str  # as the header spells it. One outside DTYPES matters only if the layer needs that tensor
    shape: tuple[int, ...]
    start: int  # in the file
    nbytes: int

    def __str__(self) -> str:
        return f"{self.key} in {self.shard}"


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]


def read_header(source: Source, shard: str) -> Header:
    where = source.where(shard)
    size = source.size(shard)
    source.refuse_lfs_pointer(shard)
    length = int.from_bytes(source.read(shard, 0, _LENGTH_BYTES), "little")
    if length > LARGEST_JSON:
        claim = f"claims a header of {length:,} bytes, over the limit of {LARGEST_JSON:,}"
        raise LabkitError(f"{where} {claim}: it is damaged or not safetensors, so download it again")
    base = _LENGTH_BYTES + length
    if base > size:
        raise LabkitError(_truncated(where, size, "its header", base))
    header = parse_config(f"the header of {where}", source.read(shard, _LENGTH_BYTES, length))
    described = header.values.items()
    entries = {key: _read_entry(where, shard, key, fields, base) for key, fields in described if key != "__metadata__"}
    end = base
    for entry in sorted(entries.values(), key=attrgetter("start", "nbytes")):
        if entry.start < end:
            overlap = f"{entry.key} overlaps the tensor before it, at byte {entry.start:,}"
            raise TensorError(f"{where} is damaged: {overlap}", entry.key)
        end = entry.start + entry.nbytes
        if end > size:
            raise TensorError(_truncated(where, size, entry.key, end), entry.key)
    source.ask_safetensors(shard, base)  # last, since the checks above name the tensor
    return Header(entries, dict(header.section("__metadata__").values))


def mentions(source: Source, shard: str, text: str) -> bool:
    """Whether a shard's header has that text, which is far quicker to tell than to parse it."""
    length = int.from_bytes(source.read(shard, 0, _LENGTH_BYTES), "little")
    return length <= LARGEST_JSON and text.encode(errors="replace") in source.read(shard, _LENGTH_BYTES, length)


def _read_entry(where: str, shard: str, key: str, fields: Any, base: int) -> Entry:
    """Kept lean, as a check-up runs it for each of a model's hundreds of thousands of tensors."""
    try:
        shape, (begin, end) = fields["shape"], fields["data_offsets"]
        layout = _layout(fields["dtype"], *shape) if type(shape) is list and len(shape) <= _MOST_AXES else None
    except (KeyError, TypeError, ValueError):
        layout = None
    if layout is None or not (type(begin) is type(end) is int and 0 <= begin <= end < _LARGEST_COUNT):
        expected = "a dtype, a shape and two data_offsets"
        raise TensorError(f"{where} is damaged: {key} is described as {reprlib.repr(fields)}: expected {expected}", key)
    dtype, sizes, nbytes = layout
    if nbytes != end - begin and dtype in DTYPES:
        claim = f"claims {dtype} {shape}, which is {nbytes:,} bytes"
        raise TensorError(f"{where} is damaged: {key} {claim}, but has {end - begin:,}. Download it again", key)
    return Entry(key, shard, dtype, sizes, base + begin, end - begin)


@lru_cache(typed=True)  # a model's many tensors have few layouts
def _layout(dtype: Any, *shape: Any) -> tuple[str, tuple[int, ...], int] | None:
    """The dtype, the shape and the bytes that they take, unless they are malformed."""
    if type(dtype) is not str or not all(type(size) is int and 0 <= size < _LARGEST_COUNT for size in shape):
        return None
    return dtype, shape, prod(shape) * DTYPES[dtype].itemsize if dtype in DTYPES else 0


def _truncated(where: str, size: int, what: str, end: int) -> str:
    return f"{where} is truncated: it has {size:,} bytes, but {what} ends at {end:,}. Download it again"


def write_shard(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # what the user's umask gives; safetensors makes its files private
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise LabkitError(f"cannot write to {path.parent}: {error}") from error
    path.chmod(mode)


# The checkpoint. A shard is looked at only when a tensor in it is asked for.

FLOAT_DTYPES = ("BF16", "F16", "F32")


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = language_model_config(source.read_config(CONFIG))
        self.additions = read_additions(self.config)
        self._headers: dict[str, dict[str, Entry]] = {}
        if self.config.has("quantization_config"):
            _ = self.quantization  # an unknown quantizer is refused before any shard is downloaded

    @cached_property
    def quantization(self) -> Quantization:
        name = None if self.config.has("quantization_config") else self.source.first_of(*SIDE_FILES)
        settings = self.source.read_config(name) if name else self.config.section("quantization_config")
        return read_quantization(settings, self.additions, SIDE_FILES.get(name or "", ""), self.expert_dtype)

    @property
    def expert_dtype(self) -> str:
        return self.config.word("expert_dtype", self.config.section("quantization_config").word("expert_dtype", ""))

    def entry(self, key: str) -> Entry:
        if key not in self.shard_of:
            raise LabkitError(f"{self.source.location} has no tensor {key}")
        shard = self.shard_of[key]
        if key not in self.header(shard):
            message = f"{self.source.where(shard)} has no tensor {key}, though {INDEX} says so"
            raise TensorError(message, key, "missing-tensor")
        return self.header(shard)[key]

    def header(self, shard: str) -> dict[str, Entry]:
        if shard not in self._headers:
            self._headers[shard] = read_header(self.source, shard).entries
        return self._headers[shard]

    @cached_property
    def weight_files(self) -> list[str]:
        """The index alone, or else every shard. As in transformers, the config may name the file."""
        named = self.config.values.get("transformers_weights")
        if named is None or self.source.chosen_shard:
            return self.source.weight_files()
        if named != INDEX and not (isinstance(named, str) and named.endswith(SHARD_SUFFIX) and stays_inside(named)):
            raise self.config.unknown("transformers_weights", f"{INDEX} or a {SHARD_SUFFIX} file in this folder")
        return [named]

    def unindexed(self, shard: str) -> Iterator[TensorError]:
        """transformers takes every tensor of each shard that the index names, wherever the index puts that tensor."""
        for key in self.header(shard) if self.weight_files == [INDEX] else ():
            if (home := self.shard_of.get(key)) != shard:
                claim = f"puts it in {home}" if home else "does not list it"
                yield TensorError(f"{self.source.where(shard)} holds {key}, but {INDEX} {claim}", key, "stale-index")

    def require_indexed(self, prefix: str, keys: Iterable[str]) -> None:
        """`keys` are those that the index lists below the prefix."""
        needed = {self.shard_of[key] for key in keys}
        for shard in sorted(set(self.shard_of.values())) if self.weight_files == [INDEX] else ():
            if shard not in needed and not self.source.is_at_hand(shard):
                continue
            strays = []
            with suppress(LabkitError):  # a damaged shard is refused when a tensor in it is asked for
                if shard in needed or mentions(self.source, shard, f"{prefix}."):
                    strays = [stray for stray in self.unindexed(shard) if stray.key.startswith(f"{prefix}.")]
            if strays:
                raise strays[0]

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """Each key's shard."""
        files = self.weight_files
        if files == [INDEX]:
            return self._follow_index()
        shard_of: dict[str, str] = {}
        for shard in files:
            # Files of inputs or outputs may lie about, and have no layers in them.
            for key in filter(lambda key: "layers." in key or "blocks." in key, self.header(shard)):
                if shard_of.setdefault(key, shard) != shard:
                    both = f"both {shard_of[key]} and {shard} hold {key}"
                    raise LabkitError(f"{self.source.location} has no {INDEX}, and {both}: give the file that you mean")
        return shard_of

    def _follow_index(self) -> dict[str, str]:
        index = self.source.read_config(INDEX)
        if not index.has("weight_map"):
            raise index.refusal("weight_map", "each tensor's shard")
        weight_map = index.section("weight_map")
        checked: set[str] = set()
        for key, shard in weight_map.values.items():
            if not isinstance(shard, str) or not (shard in checked or stays_inside(shard)):
                raise weight_map.refusal(key, "the name of a file inside the checkpoint's folder")
            checked.add(shard)
        return dict(weight_map.values)


@dataclass(eq=False, slots=True)  # not frozen, which would triple the cost of making one
class Piece:
    """A tensor on disk, or the share of a fused one that belongs to one matrix."""

    source: Source
    entry: Entry
    expert: int | None = None  # along the first axis
    transposed: bool = False
    rows: slice | None = None  # after transposing

    def __str__(self) -> str:
        return str(self.entry)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.expert is None and self.rows is None and not self.transposed:
            return self.entry.shape
        shape = self._uncut_shape[::-1] if self.transposed else self._uncut_shape
        return shape if self.rows is None else (len(range(shape[0])[self.rows]), *shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.entry.dtype]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def extent(self) -> range:
        """The elements of the tensor on disk that hold it. Where gate and up are interleaved, those of both."""
        if self.expert is None and self.rows is None:
            return range(prod(self.entry.shape))
        size = prod(self._uncut_shape)
        start = (self.expert or 0) * size
        if self.rows is None or self.rows.step or self.transposed:
            return range(start, start + size)
        row = prod(self._uncut_shape[1:])
        return range(start + self.rows.start * row, start + self.rows.stop * row)

    @property
    def span(self) -> Span:
        """The bytes of its extent."""
        start, stop = (self.entry.start + at * self.dtype.itemsize for at in (self.extent.start, self.extent.stop))
        return Span(self.entry.shard, start, stop)

    def expect(self, dtypes: Collection[str], *shapes: Sequence[int]) -> "Piece":
        if self.entry.dtype not in dtypes:
            message = f"{self} has dtype {self.entry.dtype}: expected {' or '.join(dtypes)}"
            raise UnknownFormat(message, self.entry.key, "unknown-format")
        if shapes and self.shape not in map(tuple, shapes):
            raise self.wrong_shape(" or ".join(str(list(shape)) for shape in shapes))
        return self

    def wrong_shape(self, expected: str) -> LabkitError:
        share = "" if self.shape == self.entry.shape else f", which leaves {list(self.shape)} for one matrix"
        message = f"{self} has shape {list(self.entry.shape)}{share}: expected {expected}"
        return TensorError(message, self.entry.key, "config-mismatch")

    def read(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(out)
        return out

    def read_checked(self, check: Callable[[str, Tensor], object]) -> Tensor:
        values = self.read()
        try:
            check(str(self), values)
        except LabkitError:
            check(str(self), Piece(self.source, self.entry).read())  # so that the position is the file's
            raise
        return values

    def read_into(self, out: Tensor) -> None:
        """`out` is contiguous. Rows that follow each other on disk go straight into it."""
        rows = self.rows or slice(None)
        if self.transposed or rows.step:
            uncut = Piece(self.source, self.entry, self.expert).read()
            out.copy_((uncut.T if self.transposed else uncut)[rows])
        elif out.numel():
            self.source.read_into(self.entry.shard, self.span.start, out.view(-1).view(torch.uint8).numpy().data)

    @property
    def _uncut_shape(self) -> tuple[int, ...]:
        return self.entry.shape if self.expert is None else self.entry.shape[1:]


def prefetch(pieces: Iterable[Piece]) -> None:
    """Tell their one source that these are about to be read."""
    known = [piece for piece in pieces if piece.entry.dtype in DTYPES]  # any other is refused when its turn comes
    if known:
        known[0].source.prefetch(piece.span for piece in known)


@dataclass(eq=False, slots=True)
class Matrix:
    checkpoint: Checkpoint
    module: str  # such as model.layers.0.mlp.experts.3.up_proj
    pieces: Mapping[str, Piece]  # by what follows the module in the key, such as weight_scale
    rows: int  # N and K, as the rest of the layer needs them to be
    columns: int
    expert: int | None = None  # None outside the routed experts

    @property
    def owner(self) -> str:
        return "the shared expert" if self.expert is None else f"expert {self.expert}"

    def __getitem__(self, suffix: str) -> Piece:
        return self.pieces[suffix]

    def any_of(self, *suffixes: str) -> Piece | None:
        for suffix in suffixes:  # a generator would show in the time of a check-up
            if suffix in self.pieces:
                return self.pieces[suffix]
        return None
