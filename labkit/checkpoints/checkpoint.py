"""A checkpoint: its config, its tensors by key, and the pieces of them that make up one matrix.

A shard is looked at only when a tensor in it is asked for.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import LabkitError
from .config import CONFIG, TensorError, UnknownFormat, read_additions
from .families import language_model_config
from .quantization import SIDE_FILES, Quantization, read_quantization
from .sources import DTYPES, INDEX, SHARD_SUFFIX, Entry, Source, Span, mentions, read_header, stays_inside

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


class Form(NamedTuple):
    """What matrices must have in common to be stacked."""

    format: str
    block: tuple[int, int] | None = None  # the rows and columns under one scale, where the format leaves that open
