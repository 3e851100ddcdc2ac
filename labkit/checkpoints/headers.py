"""A safetensors header: which bytes of the file each tensor has. The library's own reader keeps these to itself."""

import reprlib
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ..errors import LabkitError
from .config import LARGEST_JSON, parse_config
from .refusals import TensorError
from .sources import Source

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
