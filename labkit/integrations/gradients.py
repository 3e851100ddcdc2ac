"""fisher_gradients: how much each MoE block's output matters to a model's predictions, with one layer in memory.

This is gradient checkpointing by hand, since torch's would read and run each layer again for every probe.
It runs in float32: on a CPU with only AVX2, torch takes 180 times as long for a 16-bit matrix's backward product.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from .. import reference
from ..arguments import Experts, Projection, Routing, held_ids
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import Location, locate
from ..errors import LabkitError
from .capture import StreamedModel, ends_of_block
from .pretrained import blamed_on_transformers, import_transformers, quietly


@torch.inference_mode(False)
@torch.enable_grad()
def fisher_gradients(
    source: Location, input_ids: Tensor, probes: int, on_layer: Callable[[int], object]
) -> Iterator[tuple[int, Tensor]]:
    """For each MoE layer, the last first, the gradients g [probes, T, H] at its block's output.

    A small change d of that output moves the predictions by a KL divergence, summed over the text, of E[(g . d)^2] / 2.
    `on_layer` is told of each layer of the forward pass.
    """
    transformers = import_transformers("running a whole model")
    block = Block(Checkpoint(locate(source, torch.device("cpu"))), None)
    with quietly(transformers), blamed_on_transformers(block.checkpoint.source, "differentiate"):
        tape = _Tape(StreamedModel(transformers, block, source), probes, on_layer)
        tape.forward(input_ids)
        while tape.calls and (index := tape.calls[-1].layer) >= min(block.moe_layers):
            if found := tape.backward_one_layer():
                gradients = torch.stack(found).reshape(probes, -1, block.hidden_size)
                if not gradients.isfinite().all():
                    raise LabkitError(f"the gradient in layer {index} is not finite")
                yield index, gradients


def fisher_probes(logits: Tensor) -> Iterator[Tensor]:
    """Seeded gradients of the logits whose covariance is the Fisher information, diag(p) - p p^T, at each position.

    The log-likelihood of sampled labels has the same, but where a model is sure, rare draws would carry all the weight.
    """
    root_p, seeded = logits.softmax(-1).sqrt_(), torch.Generator().manual_seed(0)
    while True:
        signs = torch.empty_like(root_p).bernoulli_(generator=seeded).mul_(2).sub_(1)
        along = torch.einsum("...v,...v->...", signs, root_p)[..., None]
        yield signs.addcmul_(root_p, along, value=-1).mul_(root_p)  # in place, since V is large


class _Call(NamedTuple):
    layer: int
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[Tensor]  # as leaves, at which the graph of what follows begins


class _Tape:
    """What each decoder layer took and gave, and for each probe the gradients that have reached those outputs."""

    def __init__(self, model: StreamedModel, probes: int, on_layer: Callable[[int], object]) -> None:
        self._model, self._on_layer = model, on_layer
        self.calls: list[_Call] = []
        self._gradients: list[dict[Tensor, Tensor]] = [{} for _ in range(probes)]

    def forward(self, input_ids: Tensor) -> None:
        """To the logits, and from there back to the last layer."""
        model, missing = self._model.load(self._record, with_head=True)
        if any("lm_head" in name for name in missing):
            raise LabkitError(f"{self._model.source.location} has no lm_head")
        logits = model.float()(input_ids=input_ids[None].clone(), use_cache=False).logits
        for gradients, probe in zip(self._gradients, fisher_probes(logits.detach()), strict=False):
            self._pull_back([(logits, probe)], gradients)

    def backward_one_layer(self) -> list[Tensor]:
        """Runs the last call again, and drops it. Gives each probe's gradient at its MoE block's output, if any."""
        call, changes = self.calls.pop(), []

        def add_change(block: Module, arguments: Any, output: Any) -> Any:
            first, *others = _parts(output)
            changes.append(torch.zeros_like(first, requires_grad=True))
            return (first + changes[-1], *others) if isinstance(output, tuple) else first + changes[-1]

        layer = self._model.read_layer(call.layer, _differentiable_experts).float()
        if call.layer in self._model.block.moe_layers:
            ends_of_block(layer, call.layer)[1].register_forward_hook(add_change)
        outputs = list(filter(_is_float, _parts(layer(*call.arguments, **call.keywords))))
        for gradients in self._gradients:
            pairs = zip(outputs, call.outputs, strict=True)
            self._pull_back([(new, gradients.pop(old)) for new, old in pairs if old in gradients], gradients, *changes)
        return [gradients.pop(change) for gradients in self._gradients for change in changes]

    def _record(self, index: int, *arguments: Any, **keywords: Any) -> Any:
        self._on_layer(index)
        with torch.no_grad():
            output = self._model.read_layer(index).float()(*arguments, **keywords)
        # A layer may hand on a tensor that it was given, which then needs an identity of its own.
        parts = [each.detach().requires_grad_() if _is_float(each) else each for each in _parts(output)]
        self.calls.append(_Call(index, arguments, keywords, list(filter(_is_float, parts))))
        return tuple(parts) if isinstance(output, tuple) else parts[0]

    def _pull_back(
        self, given: Iterable[tuple[Tensor, Tensor]], gradients: dict[Tensor, Tensor], *also: Tensor
    ) -> None:
        """From tensors with their gradients, to the outputs of any earlier layer: not all go through the next one."""
        leaves = [*also, *(each for call in self.calls for each in call.outputs)]
        outputs, theirs = zip(*(pair for pair in given if pair[0].requires_grad), strict=True)
        found = torch.autograd.grad(outputs, leaves, theirs, retain_graph=True, allow_unused=True)
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                gradients[leaf] = gradients.get(leaf, 0) + gradient


def _parts(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _differentiable_experts(x: Tensor, experts: Experts, routing: Routing, places: Tensor | None) -> Tensor:
    """The reference's experts, weight-only, for autograd to follow."""
    weights, ids = routing[0], held_ids(routing[1], places)
    tokens, slots = torch.where(ids >= 0)
    chosen, order = ids[tokens, slots].sort()
    tokens, weight = tokens[order], weights[tokens, slots][order, None]
    before, after = (weight, 1.0) if experts.spec.weight_on_input else (1.0, weight)
    in_use, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    outputs = []
    for expert, rows in zip(in_use, (before * x[tokens]).split(counts), strict=True):
        gate = _linear(rows, experts.gate, expert) if experts.gate else None
        inner = reference.activate(gate, _linear(rows, experts.up, expert), experts.spec)
        outputs.append(reference.expert_norm(_linear(inner, experts.down, expert), experts, expert))
    return torch.zeros_like(x).index_add(0, tokens, after * torch.cat(outputs))


def _linear(rows: Tensor, projection: Projection, expert: int) -> Tensor:
    """Dequantizes its matrix again for the gradient. Otherwise the graph would hold the whole layer in float32."""
    product = checkpoint(lambda rows: linear(rows, projection.matrix(expert)), rows, use_reentrant=False)
    return product if projection.bias is None else product + projection.bias[expert]
