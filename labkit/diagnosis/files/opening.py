"""The loader's checkpoint and block, made to note what is broken and go on."""

from functools import cached_property

from ...checkpoints.blocks import Block, Blocks
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.headers import Entry
from ...checkpoints.matrices import Piece
from ...checkpoints.sources import INDEX, Source
from ...errors import LabkitError
from .findings import Findings, InBrokenShard


class TolerantCheckpoint(Checkpoint):
    def __init__(self, source: Source, findings: Findings) -> None:
        super().__init__(source)
        self.broken: set[str] = set()  # files
        self._findings = findings

    def header(self, shard: str) -> dict[str, Entry]:
        try:
            return super().header(shard)
        except LabkitError as error:
            first = next((key for key, home in self._findings.shard_of.items() if home == shard), "")
            self._findings.refused(error, "broken-file", first, shard=shard)
            self.broken.add(shard)
            return self._headers.setdefault(shard, {})

    def entry(self, key: str) -> Entry:
        shard = self.shard_of[key]
        if entry := (self._headers.get(shard) or self.header(shard)).get(key):
            return entry
        if shard in self.broken:
            raise InBrokenShard(shard)
        return super().entry(key)

    @cached_property
    def shard_of(self) -> dict[str, str]:
        """Unlike the loader's, also the keys outside the layers."""
        files = self.source.weight_files()
        if files != [INDEX]:
            outside = {key: shard for shard in files for key in self.header(shard)} if len(files) == 1 else {}
            return outside | super().shard_of
        with self._findings.catching("broken-file", "", shard=INDEX):
            return super().shard_of
        self.broken.add(INDEX)
        return {}


class TolerantBlock(Block):
    def __init__(self, checkpoint: TolerantCheckpoint, layer: int, blocks: Blocks, findings: Findings) -> None:
        self._findings = findings
        super().__init__(checkpoint, layer, blocks)

    def _sort(self, key: str) -> None:
        try:
            super()._sort(key)
        except LabkitError as error:
            self._findings.refused(error, "unknown-tensor", key)

    def _piece(self, key: str) -> Piece:
        """Without the loader's search for the layers that are intact."""
        return Piece(self.checkpoint.source, self.checkpoint.entry(key))
