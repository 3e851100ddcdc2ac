"""Reading floats at the speed of memory: as integers, whose order is that of the magnitudes, in one small buffer."""

import struct
from collections.abc import Callable, Iterator
from io import RawIOBase
from typing import NamedTuple

import numpy as np
import torch

from ...checkpoints.headers import DTYPES, Entry
from ...checkpoints.sources import Source, os_errors
from ...errors import LabkitError

_BUFFER_BYTES = 2**18  # stays in a core's own cache between the read and the two passes over it
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()


class Element(NamedTuple):
    """A float type, by its bit patterns."""

    sign: int  # the sign bit, or 0 if it has none
    nonfinite: int  # the smallest pattern that is NaN or infinite
    normal: int  # the smallest pattern that is not subnormal
    value: Callable[[int], float]

    def magnitudes(self, patterns: np.ndarray) -> np.ndarray:
        return patterns & (self.sign - 1) if self.sign else patterns


def _ieee(letter: str, shift: int = 0) -> Callable[[int], float]:
    layout = struct.Struct(f"<{letter}")
    return lambda pattern: layout.unpack((pattern << shift).to_bytes(layout.size, "little"))[0]


ELEMENTS = {
    "F32": Element(1 << 31, 0x7F80_0000, 0x0080_0000, _ieee("f")),
    "F16": Element(1 << 15, 0x7C00, 0x0400, _ieee("e")),
    "BF16": Element(1 << 15, 0x7F80, 0x0080, _ieee("f", 16)),
    "F8_E4M3": Element(1 << 7, 0x7F, 0x08, _E4M3_VALUES.__getitem__),
    "F8_E8M0": Element(0, 0xFF, 0, lambda pattern: 2.0 ** (pattern - 127) if pattern < 0xFF else float("nan")),
}
_SIGNED = {size: np.dtype(f"<i{size}") for size in (1, 2, 4)}


class Reader:
    """Keeps the last shard open: opening it for each tensor would take longer than reading most of them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._shard = ""
        self._file: RawIOBase | None = None
        buffer = np.empty(_BUFFER_BYTES, np.uint8)
        self._buffers = {name: buffer.view(f"<u{dtype.itemsize}") for name, dtype in DTYPES.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def chunks(self, entry: Entry, extent: range) -> Iterator[np.ndarray]:
        """Those elements as unsigned integers. Each chunk overwrites the one before."""
        buffer = self._buffers[entry.dtype]
        for start in extent[:: len(buffer)]:
            chunk = buffer[: extent.stop - start]
            if self._at(entry, start).readinto(chunk) != chunk.nbytes:  # type: ignore[arg-type]
                raise LabkitError(f"{self._source.where(entry.shard)} ended inside {entry.key} while it was read")
            yield chunk

    def pattern(self, entry: Entry, index: int) -> int:
        """One element. Most scale tensors are no more, and numpy would cost more than reading it."""
        return int.from_bytes(self._at(entry, index).read(DTYPES[entry.dtype].itemsize), "little")

    def find(self, entry: Entry, extent: range, test: Callable[[np.ndarray], np.ndarray]) -> "Found | None":
        """Where the test holds. This is the slow pass, for a tensor that is known to have something to find."""
        found = None
        start = extent.start
        for chunk in self.chunks(entry, extent):
            hits = test(chunk)
            if count := int(np.count_nonzero(hits)):
                at = int(hits.argmax())
                found = found or Found(position_of(entry, start + at), int(chunk[at]), 0)
                found = found._replace(total=found.total + count)
            start += len(chunk)
        return found

    def _at(self, entry: Entry, index: int) -> RawIOBase:
        if self._file is None or entry.shard != self._shard:
            self.close()
            with os_errors(f"cannot read {self._source.where(entry.shard)}"):
                self._file = self._source.open(entry.shard)
            self._shard = entry.shard
        self._file.seek(entry.start + index * DTYPES[entry.dtype].itemsize)
        return self._file


class Found(NamedTuple):
    position: tuple[int, ...]  # of the first
    pattern: int
    total: int


def position_of(entry: Entry, index: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, entry.shape)))


def largest_magnitude(patterns: np.ndarray, element: Element) -> int:
    """Read as unsigned, the largest is a negative number if there is one; read as signed, a positive one."""
    top = int(np.maximum.reduce(patterns))
    if not element.sign or top < element.sign:
        return top
    return max(top - element.sign, int(np.maximum.reduce(patterns.view(_SIGNED[patterns.itemsize]))))
