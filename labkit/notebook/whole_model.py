"""A whole model reading one text, with its experts as stored and in other formats."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..analysis import Comparison, bits_per_weight, compare
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint, Source
from ..checkpoints.config import printable_errors
from ..checkpoints.loading import locate
from ..checkpoints.samples import Sample
from ..errors import LabkitError, printable
from ..formats.checks import dtype_name, is_integer
from ..formats.tensor import pick_device
from ..integrations import experts
from ..integrations.experts import QuantizedExperts, find_experts
from ..integrations.pretrained import (
    blamed_on_transformers,
    clean_text,
    from_pretrained,
    import_transformers,
    quietly,
    read_text,
    refuse_missing,
    tokenize,
)
from ..kernels import backend_name
from ..layer import MoELayer, Routing
from ..runs.metrics import skip
from .lab import drawn_from, first_of, introduce, name_of_device

Run = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer's index, x, ids and weights to its experts' output

_FEWEST_TOKENS = 2  # one to read and one to predict


@printable_errors()
def read_with_model(model: str, device: str, inputs: str, text: str, *, most_tokens: int = 512) -> "Reading | None":
    """Load the whole model and have it read the text file `inputs`, or `text` if that is empty.

    A sample or a quantized checkpoint has no original to compare with, which is noted as a skip.
    """
    if not is_integer(most_tokens) or most_tokens < _FEWEST_TOKENS:
        raise LabkitError(f"most_tokens is {most_tokens!r}: expected an integer of at least {_FEWEST_TOKENS}")
    target, file = pick_device(device), str(inputs or "").strip()
    text, is_whole = read_text(Path(file).expanduser(), most_tokens) if file else (text, True)
    origin = Path(file).name or "the notebook's own text"
    text = clean_text(text)
    introduce(model, "all", target)
    if (source := _locate_original(model)) is None:
        return None
    transformers = import_transformers("running a whole model")
    with quietly(transformers):
        input_ids, total = tokenize(transformers, source, text, most_tokens)
        if len(input_ids) < _FEWEST_TOKENS:
            raise LabkitError(f"{origin} is too short to predict anything: expected {_FEWEST_TOKENS} tokens or more")
        loaded = _load(transformers, source)
    used = min(len(input_ids), loaded.config.get_text_config().max_position_embeddings)
    count = first_of(used, total if is_whole else None)
    engine = "Triton kernels" if backend_name("auto", target) == "triton" else "PyTorch back end"
    basis = (
        f"Weights: {source.label}, stored in {dtype_name(loaded.dtype)}. Inputs: {count} tokens of {origin}. "
        f"Execution: transformers in float32, with labkit's {engine} on {name_of_device(target)} for the experts."
    )
    return Reading(loaded.to(target), input_ids[:used].to(target), printable(basis))


def _locate_original(model: str) -> Source | None:
    """Before the weights are downloaded."""
    if drawn_from(model) is not None or isinstance(source := locate(model, torch.device("cpu")), Sample):
        skip("This model is synthetic MoE layers alone, and cannot read text.")
    elif Block(Checkpoint(source), None).checkpoint.quantization.method:
        skip(f"{printable(source.label)} comes quantized, so there is no original to compare with.")
    else:
        return source
    return None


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


@dataclass(frozen=True, eq=False)
class Predictions:
    perplexity: float  # of the text: exp of the mean negative log-probability of each next token
    kl_by_token: Tensor  # [T], KL(original ‖ this) in nats
    top1_agreement: float  # the share of tokens after which both find the same one likeliest

    @property
    def kl(self) -> float:
        return self.kl_by_token.mean().item()


class _Visit(NamedTuple):
    """What the original model's experts took and gave in one layer."""

    arguments: tuple[Tensor, Tensor, Tensor]  # x, ids and weights
    output: Tensor


class _Detour(torch.nn.Module):
    def __init__(self, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._run(hidden_states, top_k_index, top_k_weights)


class Reading:
    """Everything but the experts' weights is float32, so that a difference is the format's and not 16-bit noise.

    Only the last format that was asked for is kept in memory.
    """

    def __init__(self, model: Any, input_ids: Tensor, basis: str) -> None:
        """It takes the model apart, which is then of no use to the caller."""
        self.input_ids = input_ids
        self.basis = basis
        self._names = {layer: name for name, layer in find_experts(model).items()}
        self.layers = list(self._names)
        self._stored = {layer: model.get_submodule(name) for layer, name in self._names.items()}
        self._model = model
        self._detour(self._run_stored)
        model.float()
        self._format = ""
        self._quantized: dict[int, QuantizedExperts] = {}
        self._visits: dict[int, _Visit] = {}
        self._original_logits = self._logits(self._visit)
        self.original = self._judge(self._original_logits)

    def beside_transformers(self) -> Comparison:
        """The original's logits, which come through labkit's experts, against those through transformers' own."""

        def run(layer: int, *arguments: Tensor) -> Tensor:
            module = self._stored[layer]
            widened = {name: parameter.float() for name, parameter in module.named_parameters()}
            return torch.func.functional_call(module, widened, arguments)

        return compare(self._original_logits, self._logits(run))

    def received_by(self, layer: int) -> tuple[Tensor, Routing]:
        """x and the routing of that layer's experts in the original."""
        x, ids, weights = self._visits[layer].arguments
        return x, (weights, ids)

    def kernel_error(self, layer: MoELayer) -> Comparison:
        """A layer of this model against its reference, on what its experts took in the original."""
        x, routing = self.received_by(layer._origin.layer_index)
        # x has been through the norms and projections that come before the experts.
        extras = {name: each for name, each in layer.extras.items() if name == "expert_norm" or "bias" in name}
        bare = layer.replace(router=layer.router[:, : x.shape[1]], extras=extras, shared_expert=None)
        return compare(bare.routed(x, *routing), bare.reference.routed(x, *routing))

    def in_format(self, format: str, spared: Collection[int] = ()) -> Predictions:
        """With the experts of every layer in that format, but for the layers that are `spared`."""

        def run(layer: int, *arguments: Tensor) -> Tensor:
            return self._run_stored(layer, *arguments) if layer in spared else self._in(format, layer)(*arguments)

        return self._judge(self._logits(run))

    def alone_in_format(self, format: str, chosen: int) -> Predictions:
        """With only one layer's experts in that format."""

        def run(layer: int, *arguments: Tensor) -> Tensor:
            if layer < chosen:
                return self._visits[layer].output.clone()  # nothing has changed yet
            return self._in(format, layer)(*arguments) if layer == chosen else self._run_stored(layer, *arguments)

        return self._judge(self._logits(run))

    @torch.no_grad()
    def layer_errors(self, format: str) -> dict[int, Comparison]:
        """Each layer's experts in that format against the stored ones, both on the original's x and routing."""
        visits = self._visits.items()
        return {layer: compare(self._in(format, layer)(*visit.arguments), visit.output) for layer, visit in visits}

    def bits_per_weight(self, format: str) -> float:
        """Of the experts, with their scales."""
        modules = [self._in(format, layer) for layer in self.layers]
        matrices = [matrix for each in modules for matrix in (each.gate, each.up, each.down) if matrix is not None]
        return bits_per_weight(matrices)

    def _in(self, format: str, layer: int) -> QuantizedExperts:
        if format != self._format:
            self._format, self._quantized = format, {}
        if layer not in self._quantized:
            self._quantized[layer] = QuantizedExperts(self._stored[layer], format, "auto", {})
        return self._quantized[layer]

    def _run_stored(self, layer: int, *arguments: Tensor) -> Tensor:
        return experts.forward(self._stored[layer], *arguments)

    def _visit(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._visits[layer] = _Visit((x, ids, weights), self._run_stored(layer, x, ids, weights))
        return self._visits[layer].output.clone()  # a model may add its shared expert in place

    def _detour(self, run: Run) -> None:
        for layer, name in self._names.items():
            self._model.set_submodule(name, _Detour(partial(run, layer)))

    @torch.no_grad()
    def _logits(self, run: Run) -> Tensor:
        self._detour(run)
        return self._model(input_ids=self.input_ids[None], use_cache=False).logits[0]

    def _judge(self, logits: Tensor) -> Predictions:
        # In float64, because an 8-bit format's KL is a small difference of large sums.
        got, want = logits.cpu().double().log_softmax(1), self._original_logits.cpu().double().log_softmax(1)
        next_tokens = got[:-1].gather(1, self.input_ids[1:, None].cpu())
        return Predictions(
            perplexity=(-next_tokens.mean()).exp().item(),
            kl_by_token=(want.exp() * (want - got)).sum(1),
            top1_agreement=(got.argmax(1) == want.argmax(1)).double().mean().item(),
        )
