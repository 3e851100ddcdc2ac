"""capture: the activations that a real model feeds to one of its MoE layers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.locating import Location, locate
from ..checkpoints.samples import Sample
from ..checkpoints.sources import Source
from ..errors import LabkitError
from .extra import import_transformers, quietly

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class _Arrived(Exception):
    """Ends the forward pass at the block's door."""


def capture(source: Location, text: str, layer: int | None = None) -> tuple[Tensor, Tensor]:
    """x [T, H] in the model's dtype and input_ids [T]: what the MoE block receives when the model reads the text.

    Only the layers up to that one are built, on the CPU.
    """
    if not isinstance(text, str):
        raise LabkitError(f"text is a {type(text).__name__}: expected a string, such as a file's contents")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")  # how the file was saved is no part of what it says
    if not text.strip():
        raise LabkitError("the text is empty: the model needs something to read")
    located = locate(source, torch.device("cpu"))
    if isinstance(located, Sample):
        raise LabkitError(f"{located.label} is MoE layers alone and cannot read text: that takes a whole checkpoint")
    transformers = import_transformers("capturing activations")
    block = Block(Checkpoint(located), layer)
    with quietly(transformers):
        input_ids = _tokenize(transformers, block, text)
        model = _load_up_to(transformers, block)
        with _blamed_on_transformers(located, "run"):
            return _inputs_of(_find_module(model, block.layer), model, input_ids), input_ids


def _tokenize(transformers: Any, block: Block, text: str) -> Tensor:
    source = block.checkpoint.source
    # Without these files transformers makes up a tokenizer that knows no words.
    if source.first_of(*_TOKENIZER_FILES) is None:
        raise LabkitError(f"{source.location} has no tokenizer to read text with: expected {_TOKENIZER_FILES[0]} in it")
    with _blamed_on_transformers(source, "load the tokenizer of"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=False)
        input_ids = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    longest = block.checkpoint.config.integer("max_position_embeddings", len(input_ids))
    if not 0 < len(input_ids) <= longest:
        raise LabkitError(f"the text is {len(input_ids):,} tokens long, and {source.location} reads 1 to {longest:,}")
    return input_ids


def _load_up_to(transformers: Any, block: Block) -> Any:
    source = block.checkpoint.source
    with _blamed_on_transformers(source, "load"):
        config = transformers.AutoConfig.from_pretrained(source.location, trust_remote_code=False)
        text_config = config.get_text_config()
        text_config.num_hidden_layers = block.layer + 1
        for field in ("layer_types", "mlp_layer_types"):
            if vars(text_config).get(field):
                setattr(text_config, field, getattr(text_config, field)[: block.layer + 1])
        model, report = transformers.AutoModel.from_pretrained(
            source.location,
            config=config,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=False,
            experts_implementation="eager",  # takes any size, on any CPU
            output_loading_info=True,
        )
    # transformers fills what it does not find with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise LabkitError(f"transformers found no {missing[0]} in {source.location}: reading text takes a whole model")
    return model


def _find_module(model: Any, layer: int) -> torch.nn.Module:
    """By what it holds, since transformers' name for the block need not be the checkpoint's."""
    for name, module in model.named_modules():
        if f".layers.{layer}." in f".{name}" and hasattr(module, "experts"):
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


@contextmanager
def _blamed_on_transformers(source: Source, verb: str) -> Iterator[None]:
    try:
        yield
    except LabkitError:
        raise
    except Exception as error:  # it has no error class of its own
        raise LabkitError(f"transformers cannot {verb} {source.location}: {type(error).__name__}: {error}") from error
