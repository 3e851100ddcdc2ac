"""What a checkpoint holds for one layer, from its headers alone."""

from dataclasses import dataclass

from ..formats.tensor import read_device
from .blocks import ROLES, Block
from .checkpoint import Checkpoint
from .loading import Device
from .locating import Location, locate
from .refusals import printable_errors
from .routers import detect_router
from .samples import Sample
from .schemes import detect


@dataclass(frozen=True)
class TensorDescription:
    key: str
    shard: str
    dtype: str  # as safetensors spells it, such as BF16 or F8_E4M3
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class LayerDescription:
    source: str  # a hub id, sample:NAME, or the last part of a path
    is_sample: bool
    model_type: str
    layer_index: int
    moe_layers: tuple[int, ...]
    formats: dict[str, str]  # "router", "experts" and perhaps "shared expert", each to such as "nvfp4, ModelOpt"
    tensors: tuple[TensorDescription, ...]  # the MoE block's, with experts in the order of their numbers


@printable_errors()
def describe_layer(source: Location, layer: int | None = None, *, device: Device = None) -> LayerDescription:
    """The device matters only to a sample, whose size follows it."""
    located = locate(source, read_device("cpu" if device is None else device))
    block = Block(Checkpoint(located), layer)
    detected = {
        "router": [detect_router(block)],
        "experts": [detect(block.expert(expert, role)) for expert in block.stored_experts for role in ROLES],
        "shared expert": [detect(block.shared(role)) for role in ROLES if block.has_shared_expert],
    }
    entries = map(block.checkpoint.entry, sorted(block.keys, key=_by_number))
    return LayerDescription(
        source=located.label,
        is_sample=isinstance(located, Sample),
        model_type=block.checkpoint.config.word("model_type"),
        layer_index=block.layer,
        moe_layers=tuple(block.moe_layers),
        formats={part: "; ".join(dict.fromkeys(map(str, found))) for part, found in detected.items() if found},
        tensors=tuple(TensorDescription(each.key, each.shard, each.dtype, each.shape, each.nbytes) for each in entries),
    )


def _by_number(key: str) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in key.split(".")]
