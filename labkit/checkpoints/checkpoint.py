"""A checkpoint: its config, and its tensors by key. A shard is looked at only when a tensor in it is asked for."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from ..errors import LabkitError
from .config import CONFIG, read_additions
from .families import language_model_config
from .headers import Entry, mentions, read_header
from .quantization import SIDE_FILES, Quantization, read_quantization
from .refusals import TensorError
from .sources import INDEX, SHARD_SUFFIX, Source, stays_inside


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
        if name is None:
            return read_quantization(self.config.section("quantization_config"), self.additions)
        return read_quantization(self.source.read_config(name), self.additions, SIDE_FILES[name])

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
            for key in filter(lambda key: "layers." in key, self.header(shard)):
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
