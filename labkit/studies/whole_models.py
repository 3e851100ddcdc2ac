"""Loading a whole model, and the text that it is to read."""

from pathlib import Path
from typing import Any

import torch

from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.locating import locate
from ..checkpoints.refusals import printable_errors
from ..checkpoints.samples import Sample
from ..checkpoints.sources import Source
from ..errors import LabkitError, printable
from ..formats.checks import dtype_name, is_integer
from ..integrations.extra import import_transformers, quietly
from ..integrations.pretrained import blamed_on_transformers, clean_text, from_pretrained, refuse_missing, tokenize
from ..kernels import backend_name
from .inputs import counted, read_text
from .lab import name_of_device
from .reading import Reading

_FEWEST_TOKENS = 2  # one to read and one to predict


class NoOriginal(LabkitError):
    """There is nothing wrong with the checkpoint, but it is not a whole model in its original weights."""


@printable_errors()
def start_reading(model: str, device: torch.device, inputs: str, text: str, most_tokens: int) -> Reading:
    """`inputs` is a text file, or empty for `text`."""
    if not is_integer(most_tokens) or most_tokens < _FEWEST_TOKENS:
        raise LabkitError(f"most_tokens is {most_tokens!r}: expected an integer of at least {_FEWEST_TOKENS}")
    path = Path(inputs.strip()).expanduser()
    text, is_whole = read_text(path, most_tokens) if inputs.strip() else (text, True)
    origin = path.name if inputs.strip() else "the notebook's own text"
    text = clean_text(text)
    source = _locate_original(model)
    transformers = import_transformers("running a whole model")
    with quietly(transformers):
        input_ids, total = tokenize(transformers, source, text, most_tokens)
        if len(input_ids) < _FEWEST_TOKENS:
            raise LabkitError(f"{origin} is too short to predict anything: expected {_FEWEST_TOKENS} tokens or more")
        loaded = _load(transformers, source)
    used = min(len(input_ids), loaded.config.get_text_config().max_position_embeddings)
    count = counted(used, total if is_whole else None)
    engine = "Triton kernels" if backend_name("auto", device) == "triton" else "PyTorch back end"
    basis = (
        f"Weights: {source.label}, stored in {dtype_name(loaded.dtype)}. Inputs: {count} tokens of {origin}. "
        f"Execution: transformers in float32, with labkit's {engine} on {name_of_device(device)} for the experts."
    )
    return Reading(loaded.to(device), input_ids[:used].to(device), printable(basis))


def _locate_original(model: str) -> Source:
    """Before the weights are downloaded."""
    source = locate(model, torch.device("cpu"))
    if isinstance(source, Sample):
        raise NoOriginal(f"{source.label} is MoE layers alone, and cannot read text.")
    if Block(Checkpoint(source), None).checkpoint.quantization.method:
        raise NoOriginal(f"{source.label} comes quantized, so there is no original to compare with.")
    return source


def _load(transformers: Any, source: Source) -> Any:
    with blamed_on_transformers(source, "load"):
        model, report = from_pretrained(
            transformers.AutoModelForCausalLM,
            source,
            dtype="auto",
            use_safetensors=True,
            experts_implementation="eager",  # takes any size, on any CPU
            output_loading_info=True,
        )
    refuse_missing(source, report["missing_keys"])
    return model
