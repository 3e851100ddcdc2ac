"""capture: the activations that a real model feeds to one of its MoE layers."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..checkpoints import load_moe
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config import printable_errors
from ..checkpoints.hub import Hub
from ..checkpoints.loading import Location, locate
from ..checkpoints.samples import Sample
from ..errors import LabkitError
from .pretrained import (
    Tokens,
    blamed_on_transformers,
    clean_text,
    comes_before,
    from_pretrained,
    import_transformers,
    quietly,
    read_dense_weights,
    refuse_missing,
    tokenize,
)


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
    weights = read_dense_weights(block)
    with blamed_on_transformers(source, "load"), register_module_module_registration_hook(_leave_out_experts):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype="auto", output_loading_info=True
        )
    refuse_missing(source, (name for name in report["missing_keys"] if comes_before(name, block.layer)))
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
