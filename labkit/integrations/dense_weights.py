"""A checkpoint's tensors outside the routed experts, as plain tensors that transformers can load on any device."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.headers import DTYPES
from ..checkpoints.matrices import Matrix, Piece, prefetch
from ..checkpoints.schemes import detect
from ..checkpoints.sources import INDEX
from ..checkpoints.stacks import read_values
from ..errors import LabkitError
from ..formats.integer import WORD_BITS

_EMBEDDING_OR_LAYER = re.compile(r"embed\w*\.|layers\.(?P<layer>[0-9]+)\.")
_ROUTED_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")
_CODES = ("weight", "weight_packed", "qweight")
_CODE_DTYPES = ("F8_E4M3", "U8", "I8", "I32")
_BESIDE_THE_MATRIX = ("bias", "e_score_correction_bias", "tid2eid", "k_scale", "v_scale")


def comes_before(name: str, layer: int) -> bool:
    """Whether a tensor, named from the language model down, is the embedding or is in a layer up to that one."""
    match = _EMBEDDING_OR_LAYER.match(name)
    return match is not None and int(match["layer"] or 0) <= layer


def read_dense_weights(block: Block) -> dict[str, Tensor]:
    """Up to the block's layer, named from the language model down. Quantized matrices take the embedding's dtype."""
    checkpoint = block.checkpoint
    prefix = block.prefix.rpartition("layers.")[0]
    modules: dict[str, dict[str, Piece]] = defaultdict(dict)
    for key, shard in _all_keys(checkpoint).items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and comes_before(name, block.layer) and not _ROUTED_EXPERTS.search(name):
            module, _, suffix = name.rpartition(".")
            entry = checkpoint.entry(key) if key in checkpoint.shard_of else checkpoint.header(shard)[key]
            modules[module][suffix] = Piece(checkpoint.source, entry).expect(DTYPES)
    embeddings = [pieces["weight"] for module, pieces in modules.items() if module.startswith("embed")]
    if not embeddings:
        raise LabkitError(f"{checkpoint.source.location} has no {prefix}embed_tokens: reading text takes a whole model")
    prefetch(piece for pieces in modules.values() for piece in pieces.values())
    dtype = embeddings[0].dtype if embeddings[0].dtype.itemsize > 1 else torch.bfloat16
    return {
        f"{module}.{suffix}": tensor
        for module, pieces in modules.items()
        for suffix, tensor in _read_module(checkpoint, prefix + module, pieces, dtype).items()
    }


def _all_keys(checkpoint: Checkpoint) -> Mapping[str, str]:
    """With their shards. Without an index, the checkpoint lists only the layers' keys."""
    files = checkpoint.weight_files
    if files == [INDEX]:
        return checkpoint.shard_of
    return {key: shard for shard in files for key in checkpoint.header(shard)}


def _read_module(
    checkpoint: Checkpoint, module: str, pieces: dict[str, Piece], dtype: torch.dtype
) -> dict[str, Tensor]:
    codes = next((suffix for suffix in _CODES if suffix in pieces), "")
    if not codes or pieces[codes].entry.dtype not in _CODE_DTYPES:
        return {suffix: piece.read() for suffix, piece in pieces.items()}
    parts = {suffix: piece for suffix, piece in pieces.items() if suffix not in _BESIDE_THE_MATRIX}
    matrix = Matrix(checkpoint, module, parts, *_shape_of(checkpoint, module, parts, codes))
    others = {suffix: piece.read() for suffix, piece in pieces.items() if suffix not in parts}
    return {"weight": read_values(detect(matrix)).to(dtype), **others}


def _shape_of(checkpoint: Checkpoint, module: str, parts: dict[str, Piece], codes: str) -> tuple[int, int]:
    """[N, K]. The config gives it only for experts; `detect` then holds each part to it."""
    if len(parts[codes].shape) != 2:
        raise parts[codes].wrong_shape("a matrix")
    first, second = parts[codes].shape
    if parts[codes].entry.dtype != "I32":
        return first, second if parts[codes].entry.dtype == "F8_E4M3" else 2 * second
    if "weight_shape" in parts:
        rows, columns = parts["weight_shape"].expect(["I32", "I64"], [2]).read().tolist()
        return rows, columns
    rules = checkpoint.quantization.rules_for(module, "int")
    per_word = WORD_BITS // (rules[0].bits if rules else 4)
    if codes == "weight_packed":
        return first, second * per_word
    if checkpoint.quantization.method == "awq":
        return second * per_word, first
    return second, first * per_word  # GPTQ
