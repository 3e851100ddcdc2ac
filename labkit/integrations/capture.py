"""capture: the activations that a real model feeds to one of its MoE layers."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..checkpoints import load_moe
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint, Matrix, Piece, prefetch
from ..checkpoints.config import printable_errors
from ..checkpoints.hub import Hub
from ..checkpoints.loading import Location, locate
from ..checkpoints.samples import Sample
from ..checkpoints.schemes import detect, read_values
from ..checkpoints.sources import DTYPES, INDEX
from ..errors import LabkitError
from ..formats.integer import WORD_BITS
from .pretrained import (
    Tokens,
    blamed_on_transformers,
    clean_text,
    from_pretrained,
    import_transformers,
    quietly,
    refuse_missing,
    tokenize,
)

_EMBEDDING_OR_LAYER = re.compile(r"embed\w*\.|layers\.(?P<layer>[0-9]+)\.")
_ROUTED_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")
_CODES = ("weight", "weight_packed", "qweight")
_CODE_DTYPES = ("F8_E4M3", "U8", "I8", "I32")
_BESIDE_THE_MATRIX = ("bias", "e_score_correction_bias", "tid2eid", "k_scale", "v_scale")


def capture(source: Location, text: str, layer: int | None = None) -> tuple[Tensor, Tensor]:
    """x [T, H] in the model's dtype and input_ids [T]: what the MoE block receives when the model reads the text.

    Only the layers up to that one are read, on the CPU, and only one layer's experts are in memory at a time.
    A quantized checkpoint runs on its decoded weights, with activations that are not rounded.
    """
    x, tokens = capture_first(source, text, layer, None)
    return x, tokens.ids


@printable_errors()
def capture_first(source: Location, text: str, layer: int | None, most: int | None) -> tuple[Tensor, Tokens]:
    """For at most `most` tokens, on which those that follow have no bearing. None is all of them, or a refusal."""
    text = clean_text(text)
    located = locate(source, torch.device("cpu"))
    if isinstance(located, Sample):
        raise LabkitError(f"{located.label} is MoE layers alone and cannot read text: that takes a whole checkpoint")
    transformers = import_transformers("capturing activations")
    block = Block(Checkpoint(located), layer)
    block.require_declared()
    same_files = located.pinned if isinstance(located, Hub) else source
    longest = block.checkpoint.config.integer("max_position_embeddings", sys.maxsize)
    with quietly(transformers):
        tokens = tokenize(transformers, located, text, min(most or longest, longest))
        if tokens.total == 0 or (most is None and tokens.total != len(tokens.ids)):
            count = f"over {longest:,}" if tokens.total is None else f"{tokens.total:,}"
            raise LabkitError(f"the text is {count} tokens long, and {located.location} reads 1 to {longest:,}")
        model = _load_without_experts(transformers, block)
        for earlier in block.moe_layers[: block.moe_layers.index(block.layer)]:
            _find_block(model, earlier).experts = _ExpertsOnDisk(same_files, earlier)
        with blamed_on_transformers(located, "run"):
            return _inputs_of(_find_block(model, block.layer), model, tokens.ids), tokens


class _Arrived(Exception):
    """Ends the forward pass at the block's door."""


class _ExpertsOnDisk(torch.nn.Module):
    """Reads the experts that the tokens choose when they arrive, and keeps none."""

    def __init__(self, source: Location, layer: int) -> None:
        super().__init__()
        self.source = source
        self.layer = layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = load_moe(self.source, self.layer, experts=top_k_index.unique().tolist(), activations="none")
        return chosen.routed(hidden_states, top_k_weights, top_k_index)


def _load_without_experts(transformers: Any, block: Block) -> Any:
    """The language model up to the block's layer. We read the tensors, so transformers needs no quantizer."""
    source = block.checkpoint.source
    with blamed_on_transformers(source, "load"):
        config = from_pretrained(transformers.AutoConfig, source).get_text_config()
        config.num_hidden_layers = block.layer + 1
        for field in ("layer_types", "mlp_layer_types"):
            if vars(config).get(field):
                setattr(config, field, getattr(config, field)[: block.layer + 1])
        vars(config).pop("quantization_config", None)
        model_class = transformers.MODEL_MAPPING[type(config)]
    weights = _read_dense_weights(block)
    with blamed_on_transformers(source, "load"), register_module_module_registration_hook(_leave_out_experts):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype="auto", output_loading_info=True
        )
    refuse_missing(source, (name for name in report["missing_keys"] if _comes_before(name, block.layer)))
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(_keep_dtype)
    return model


def _keep_dtype(norm: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """In transformers 5.17 this norm's float32 weight makes its output float32, which the next 16-bit layer refuses."""
    return output.to(inputs[0].dtype)


def _leave_out_experts(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> Any:
    """Called as a model is put together, before its weights have any memory."""
    return torch.nn.Identity() if name == "experts" else child


def _find_block(model: Any, layer: int) -> torch.nn.Module:
    """By what it holds, since transformers' name for the block need not be the checkpoint's."""
    for module in model.layers[layer].modules():
        if hasattr(module, "experts"):
            return module
    raise LabkitError(f"transformers builds layer {layer} of this model without experts")


def _inputs_of(module: torch.nn.Module, model: Any, input_ids: Tensor) -> Tensor:
    received = []

    def stop(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        received.append(arguments[0] if arguments else keywords["hidden_states"])
        raise _Arrived

    module.register_forward_pre_hook(stop, with_kwargs=True)
    with torch.no_grad(), suppress(_Arrived):
        model(input_ids=input_ids[None].to(model.device), use_cache=False)
    return received[0].reshape(len(input_ids), -1).cpu()


# The tensors outside the routed experts, as plain ones that transformers can load on any device.


def _read_dense_weights(block: Block) -> dict[str, Tensor]:
    """Up to the block's layer, named from the language model down. Quantized matrices take the embedding's dtype."""
    checkpoint = block.checkpoint
    prefix = block.prefix.rpartition("layers.")[0]
    modules: dict[str, dict[str, Piece]] = defaultdict(dict)
    for key, shard in _all_keys(checkpoint).items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and _comes_before(name, block.layer) and not _ROUTED_EXPERTS.search(name):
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


def _comes_before(name: str, layer: int) -> bool:
    """Whether a tensor, named from the language model down, is the embedding or is in a layer up to that one."""
    match = _EMBEDDING_OR_LAYER.match(name)
    return match is not None and int(match["layer"] or 0) <= layer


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
    rules = checkpoint.quantization.groups_for(module, "int")
    per_word = WORD_BITS // (rules[0].bits if rules else 4)
    if codes == "weight_packed":
        return first, second * per_word
    if checkpoint.quantization.method == "awq":
        return second * per_word, first
    return second, first * per_word  # GPTQ
