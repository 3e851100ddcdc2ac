"""Files of inputs and outputs: those saved from an engine, and the replay that a failed check leaves."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..checkpoints.config import printable_errors
from ..checkpoints.loading import read_path
from ..errors import LabkitError, printable
from ..files import replacing
from ..layer import MoELayer, Routing
from .cases import Case
from .findings import STAGES

_HEADER = "labkit_replay"  # its value is JSON
_FORMAT = 1
_OTHER_NAMES = {"x": ("hidden_states", "input"), "output": ("y", "out")}
_NAMES = ("x", "output", "topk_weights", "topk_ids", "input_ids", *STAGES)
_MOST_LISTED = 8


class Saved(NamedTuple):
    path: Path
    tensors: Mapping[str, Tensor]
    routing: Routing | None
    is_replay: bool  # then the output is of the routed experts alone

    def get(self, name: str) -> Tensor | None:
        key = self._key_of(name)
        return None if key is None else self.tensors[key]

    def need(self, name: str) -> Tensor:
        if (tensor := self.get(name)) is None:
            names = " or ".join(_spellings(name))
            raise LabkitError(f"{self.path} has no tensor named {names}: it has {_listed(self.tensors) or 'none'}")
        return tensor

    def describe(self) -> str:
        """A tensor that is passed over, or taken for another, would otherwise look like a fault of the engine."""
        read = {key: name for name in _NAMES if (key := self._key_of(name))}
        words = f"Read: {', '.join(key if key == name else f'{key} as {name}' for key, name in read.items())}."
        unread = _listed(self.tensors.keys() - read.keys())
        return f"{words} Not read: {unread}." if unread else words

    def _key_of(self, name: str) -> str | None:
        return next((key for key in _spellings(name) if key in self.tensors), None)

    @property
    def stages(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in STAGES if name in self.tensors}


def _spellings(name: str) -> tuple[str, ...]:
    return name, *_OTHER_NAMES.get(name, ())


def _listed(keys: Collection[str]) -> str:
    rest = len(keys) - _MOST_LISTED
    return printable(", ".join(sorted(keys)[:_MOST_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")


@printable_errors()
def read_saved(name: str, location: str | os.PathLike[str], layer: MoELayer | None = None) -> Saved:
    path = read_path(name, location)
    if not path.is_file():
        raise LabkitError(f"{name}: there is no file {path}: expected a .safetensors file")
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_HEADER)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
    except (SafetensorError, OSError) as error:
        raise LabkitError(f"{name}: {path} cannot be read as safetensors: {error}") from None
    if header is not None and layer is not None:
        _check_header(path, header, layer)
    saved = Saved(path, tensors, None, header is not None)
    if "topk_weights" in tensors or "topk_ids" in tensors:
        return saved._replace(routing=(saved.need("topk_weights"), saved.need("topk_ids")))
    return saved


def write_replay(folder: Path, layer: MoELayer, case: Case, output: Tensor | None, verdict: str) -> Path:
    """It holds no weights. Its name comes from its contents, so it replaces nothing but its own twin."""
    tensors = {"x": case.x, "topk_weights": case.weights, "topk_ids": case.ids, "output": output}
    header = {"format": _FORMAT, "case": case.name, "verdict": verdict, "layer": _facts_of(layer)}
    kept = {name: tensor.cpu().contiguous() for name, tensor in tensors.items() if tensor is not None}
    data = save(kept, {_HEADER: json.dumps(header)})
    path = folder / f"replay-{hashlib.sha256(data).hexdigest()[:8]}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as new:
        new.write_bytes(data)
    return path


def _facts_of(layer: MoELayer) -> dict[str, Any]:
    return {
        "shape": list(layer.up.shape),
        "formats": layer._formats,
        "activations": layer._experts().up.act_quant.format,
        "swiglu_limit": layer.swiglu_limit,
        "clamp": layer.clamp,
        "index": layer._origin.layer_index,
    }


def _check_header(path: Path, text: str, layer: MoELayer) -> None:
    try:
        header = json.loads(text)
        if header["format"] != _FORMAT:
            raise LabkitError(f"{path} is a replay of format {header['format']!r}: upgrade labkit to read it")
        theirs = {name: header["layer"][name] for name in _facts_of(layer)}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LabkitError(f"{path} has a damaged replay header: {error!r}") from None
    for name, ours in _facts_of(layer).items():
        if theirs[name] != ours:
            raise LabkitError(f"{path} was made with a layer whose {name} is {theirs[name]!r}: this one has {ours!r}")
