"""The loader's checkpoint and block, made to note what is broken and go on."""

from functools import cached_property

from ...checkpoints.blocks import Block, Blocks
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.config import CONFIG, Config
from ...checkpoints.headers import Entry
from ...checkpoints.matrices import Piece
from ...checkpoints.quantization import Quantization, read_quantization
from ...checkpoints.refusals import TensorError
from ...checkpoints.sources import INDEX, Source
from ...errors import LabkitError
from .findings import Findings, InBrokenShard

_NEVER_IN_AWQ = (".g_idx", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_NIBBLES_IN_A_WORD = 8


class TolerantCheckpoint(Checkpoint):
    def __init__(self, source: Source, findings: Findings) -> None:
        self.broken: set[str] = set()  # files
        self._findings = findings
        super().__init__(source)

    @cached_property
    def quantization(self) -> Quantization:
        """A kind of AWQ that labkit does not read is a refusal, unless the tensors show that the config is wrong."""
        try:
            return super().quantization
        except LabkitError:
            settings = self.config.section("quantization_config")
            contradiction = self._against_awq(settings) if settings.word("quant_method", "") == "awq" else None
            if contradiction is None:
                raise
        key, message = contradiction
        self._findings.add("config-mismatch", key, message, shard=self.shard_of[key])
        return read_quantization(Config(CONFIG, {}), self.additions)

    def _against_awq(self, settings: Config) -> tuple[str, str] | None:
        keys = [key for key in self.shard_of if ".experts." in key]
        if foreign := next((key for key in keys if key.endswith(_NEVER_IN_AWQ)), None):
            return foreign, f"{CONFIG} declares awq, which has no such tensor."
        codes = next((key for key in keys if key.endswith(".qweight")), None)
        bits = settings.integer("bits", 4)
        if codes is None or bits == 4:
            return None
        words, scales = self.entry(codes), self.entry(f"{codes.removesuffix('qweight')}scales")
        holds_four_bits = [size * _NIBBLES_IN_A_WORD for size in words.shape[-1:]] == list(scales.shape[-1:])
        return (codes, f"It holds codes of 4 bits, but {CONFIG} gives {bits} bits.") if holds_four_bits else None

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
        files = self.weight_files
        if files != [INDEX]:
            outside = {key: shard for shard in files for key in self.header(shard)} if len(files) == 1 else {}
            return outside | super().shard_of
        with self._findings.catching("broken-file", "", shard=INDEX):
            return super().shard_of
        self.broken.add(INDEX)
        return {}


class TolerantBlock(Block):
    def __init__(self, checkpoint: TolerantCheckpoint, layer: int, blocks: Blocks, findings: Findings) -> None:
        self._unsorted: list[tuple[str, LabkitError]] = []
        super().__init__(checkpoint, layer, blocks)
        strange = [key for key, error in self._unsorted if ".experts." in key and not isinstance(error, TensorError)]
        has_experts = any(isinstance(part, int) or part == "fused" for part, _ in self._modules)
        self.is_unknown = bool(strange) and not has_experts
        if self.is_unknown:
            findings.not_checked.append(f"layer {layer}: labkit does not know the layout of {strange[0]}")
        for key, error in () if self.is_unknown else self._unsorted:
            findings.refused(error, "unknown-tensor", key)

    def _sort(self, key: str) -> None:
        try:
            super()._sort(key)
        except LabkitError as error:
            self._unsorted.append((key, error))

    def _piece(self, key: str) -> Piece:
        """Without the loader's search for the layers that are intact."""
        return Piece(self.checkpoint.source, self.checkpoint.entry(key))
