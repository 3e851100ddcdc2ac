"""What save_moe may replace: its own earlier save of the same layer, and nothing else."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from ..errors import LabkitError
from ..formats import QuantizedTensor
from ..formats.tensor import as_quantized, view_parts
from ..layer import MoELayer
from .blocks import ROLES, spans
from .config import ADDITIONS, CONFIG, read_additions
from .headers import read_header
from .loading import load_moe
from .quantization import SIDE_FILES
from .sources import INDEX, SHARD_SUFFIX, SINGLE_SHARD, UNREAD_WEIGHTS, Folder, visible_files

_LOCK = ".save_moe.lock"
_LAYER_KEY = re.compile(r"model\.layers\.[0-9]{1,6}\.\w+\.")

# The relative L2 by which rounding may move a matrix, with room for heavy tails. Unrelated matrices are 1.4 apart.
_ROUNDING = {"fp8": 0.05, "int8": 0.05, "int4": 0.3, "nvfp4": 0.15, "mxfp4": 0.2}
_ROUNDING_OF_FLOATS = 0.005


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Ranks that save at the same moment would each find the folder empty."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def refuse_another_layer(folder: Path, layer: MoELayer) -> None:
    advice = "give each layer a folder of its own, or pass overwrite=True"
    try:
        saved = load_moe(folder, activations="none")
    except LabkitError as error:
        raise LabkitError(f"{folder} holds a save that cannot be read ({error}): {advice}") from None
    if saved._traits.layer_index != layer._traits.layer_index or not _places(saved).keys() <= _places(layer).keys():
        held = f"layer {saved._traits.layer_index} with experts {spans(_places(saved))}"
    elif not _has_weights_of(layer, saved):
        held = "a layer with other weights"
    else:
        return
    raise LabkitError(f"{folder} holds {held}, which this save would replace: {advice}")


def _places(layer: MoELayer) -> dict[int, int]:
    """Each expert's place in the layer's matrices."""
    held = layer._traits.held
    return {expert: place for place, expert in enumerate(range(layer.num_experts) if held is None else held)}


def _has_weights_of(layer: MoELayer | None, saved: MoELayer | None) -> bool:
    """Layers may share a router, or have none, so only the experts tell them apart."""
    if layer is None or saved is None:
        return saved is None
    places = _places(layer)
    pairs = (
        (as_quantized(role, getattr(layer, role))[places[expert]], as_quantized(role, getattr(saved, role))[place])
        for expert, place in _places(saved).items()
        for role in ROLES
    )
    return (
        torch.equal(layer.router.cpu().float(), saved.router.float())
        and all(_is_same_matrix(*pair) for pair in pairs)
        and _has_weights_of(layer.shared_expert, saved.shared_expert)
    )


def _is_same_matrix(new: QuantizedTensor, old: QuantizedTensor) -> bool:
    """Equal, or if they are stored in different ways, no further apart than their rounding explains."""
    if new.shape != old.shape:
        return False
    ours, theirs = new.dequantize().cpu(), old.dequantize()
    if _storage(new) == _storage(old):
        return torch.equal(ours.nan_to_num(), theirs.nan_to_num())
    allowed = sum(_ROUNDING.get(each.format.partition("-")[0], _ROUNDING_OF_FLOATS) for each in (new, old))
    return bool((ours - theirs).norm() <= allowed * theirs.norm())


def _storage(matrix: QuantizedTensor) -> tuple[str, dict[str, torch.Size]]:
    """The parts' shapes tell groups and blocks of different sizes apart."""
    return matrix.format, {name: part.shape for name, part in view_parts(matrix).items() if torch.is_tensor(part)}


def refuse_foreign_files(folder: Path) -> None:
    for file in visible_files(folder):
        if _is_foreign(Folder(folder), file):
            raise LabkitError(f"{folder} holds {file.name}, which save_moe did not write: choose another folder")


def _is_foreign(source: Folder, file: Path) -> bool:
    """Whether the file is part of some other checkpoint. Notes and files of inputs are not."""
    try:
        if file.name.lower() == CONFIG:
            return not read_additions(source.read_config(file.name)).has("matrices")
        if file.name.lower() == SINGLE_SHARD:
            entries, metadata = read_header(source, file.name)
            return ADDITIONS not in metadata or not all(map(_LAYER_KEY.match, entries))
        if file.suffix.lower() == SHARD_SUFFIX:
            return any("layers." in key for key in read_header(source, file.name).entries)
    except LabkitError:
        return True
    is_weights = file.suffix.lower() in UNREAD_WEIGHTS and file.suffix.lower() != ".pt"  # which is as often inputs
    return is_weights or file.name in (INDEX, *SIDE_FILES)
