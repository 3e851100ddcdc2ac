"""capture: the activations that a real model feeds to its MoE blocks, and the gradients that come back to them.

transformers runs the model, but holds one decoder layer at a time, and labkit reads the tensors and runs the experts.
"""

import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.nn.functional import linear
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.checkpoint import checkpoint

from .. import reference
from ..arguments import Experts, Projection, Routing, held_ids
from ..checkpoints import load_moe
from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import DTYPES, INDEX, Checkpoint, Matrix, Piece, prefetch
from ..checkpoints.config import printable_errors
from ..checkpoints.hub import Hub
from ..checkpoints.loading import Location, locate
from ..checkpoints.samples import Sample
from ..checkpoints.schemes import detect, read_values
from ..errors import LabkitError
from ..formats.checks import FLOATS, require_finite, require_tensor
from ..formats.integer import WORD_BITS
from ..layer import MoELayer
from .experts import run_experts_alone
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

_LAYER = re.compile(r"(?:layers|blocks)\.([0-9]+)\.")
_NOT_BEFORE_THE_LAYERS = re.compile(r"(norm|norm_f|output)\.|final|.*(head|mtp|unembed|vision|visual|audio|layers\.)")
_NOT_AFTER_THE_LAYERS = re.compile(r"mtp|vision|visual|audio|(layers|blocks)\.")
_ROUTED_EXPERTS = re.compile(r"(?<!shared_mlp)\.(experts|input_linear|output_linear)\.(?!e_score_correction_bias)")
_LEFT_OUT = re.compile(r"experts|visual|(vision|audio)_(tower|model|encoder)")
_CODES = ("weight", "weight_packed", "qweight")
_CODE_DTYPES = ("F8_E4M3", "U8", "I8", "I32")
_BESIDE_THE_MATRIX = ("bias", "e_score_correction_bias", "tid2eid", "k_scale", "v_scale")


class Captured(NamedTuple):
    x: dict[int, Tensor]  # by layer, [T, H]: what the MoE block receives
    last_residual: list[Tensor]  # the residual stream after the last of them, [T, H], if that layer was run
    tokens: Tokens


def capture(source: Location, text: str, layer: int | None = None) -> tuple[Tensor, Tensor]:
    """x [T, H] in the model's dtype and input_ids [T]: what the MoE block receives when the model reads the text.

    Only the layers up to that one are read, on the CPU, and only one is in memory at a time.
    A quantized checkpoint runs on its dequantized weights, with activations that are not quantized.
    """
    x, tokens = capture_first(source, text, layer, None)
    return x, tokens.ids


def capture_first(source: Location, text: str, layer: int | None, most: int | None) -> tuple[Tensor, Tokens]:
    """For at most `most` tokens, on which those that follow have no bearing. None is all of them, or a refusal."""
    captured = capture_layers(source, text, [layer], most, None)
    return captured.x.popitem()[1], captured.tokens


def read_captured(path: Path, hidden: int) -> tuple[Tensor, Tensor | None]:
    """x [T, H], and input_ids [T] if there are any, from the safetensors file in which a user saved them."""
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise LabkitError(f"inputs: {path} cannot be read as safetensors: {error}") from None
    if "x" not in tensors:
        raise LabkitError(f"inputs: {path} has no tensor x: it has {', '.join(sorted(tensors)[:8]) or 'none'}")
    name = f"inputs: x in {path}"
    x = require_tensor(name, tensors["x"], [*FLOATS, torch.float64])
    if x.shape[-1:] != (hidden,) or x.numel() == 0:
        raise LabkitError(f"{name} has shape {list(x.shape)}: expected [T, {hidden}] with T at least 1")
    require_finite(name, x)
    x, input_ids = x.reshape(-1, hidden), tensors.get("input_ids")
    if input_ids is not None and input_ids.numel() != len(x):
        raise LabkitError(f"inputs: {path} has {input_ids.numel()} input_ids for {len(x)} tokens: expected one each")
    return x, None if input_ids is None else input_ids.flatten()


@printable_errors()
def last_residual(
    source: Location, tokens: Tokens, layer: int, activations: str | None, on_layer: Callable[[int], object]
) -> Tensor:
    """The residual stream [T, H] after that layer. `activations` is `load_moe`'s, for the routed experts."""
    transformers = import_transformers("running a whole model")
    block = Block(Checkpoint(locate(source, torch.device("cpu"))), layer)
    with quietly(transformers):
        model = _StreamedModel(transformers, block, source, activations)
        return _Pass(model, tokens, {layer}, on_layer).run().last_residual[0]


@printable_errors()
def capture_layers(
    source: Location, text: str, layers: Collection[Any], most: int | None, on_layer: Callable[[int], object] | None
) -> Captured:
    """Several layers in one pass. `on_layer` is told of each before it is read, and with it the last one is run too."""
    text = clean_text(text)
    located = locate(source, torch.device("cpu"))
    if isinstance(located, Sample):
        raise LabkitError(f"{located.label} is MoE layers alone and cannot read text: that takes a whole checkpoint")
    transformers = import_transformers("capturing activations")
    block = Block(Checkpoint(located), max(layers))
    block.require_declared()
    longest = block.checkpoint.config.integer("max_position_embeddings", sys.maxsize)
    with quietly(transformers):
        tokens = tokenize(transformers, located, text, min(most or longest, longest))
        if tokens.total == 0 or (most is None and tokens.total != len(tokens.ids)):
            count = f"over {longest:,}" if tokens.total is None else f"{tokens.total:,}"
            raise LabkitError(f"the text is {count} tokens long, and {located.location} reads 1 to {longest:,}")
        wanted = {block.layer if layer is None else layer for layer in layers}
        same_files = located.pinned if isinstance(located, Hub) else source
        return _Pass(_StreamedModel(transformers, block, same_files), tokens, wanted, on_layer).run()


class _Pass:
    """One forward pass, up to the block. With `on_layer` it goes on to the end of that block's layer."""

    def __init__(
        self, model: "_StreamedModel", tokens: Tokens, wanted: set[int], on_layer: Callable[[int], object] | None
    ) -> None:
        self._model, self._block, self._wanted, self._on_layer = model, model.block, wanted, on_layer
        self._captured = Captured({}, [], tokens)

    @torch.no_grad()
    def run(self) -> Captured:
        source = self._model.source
        language_model, missing = self._model.load(self._run_layer)
        with blamed_on_transformers(source, "run"), suppress(_Arrived):
            language_model(input_ids=self._captured.tokens.ids[None], use_cache=False)
        if self._captured.x.keys() != self._wanted:
            raise LabkitError(f"transformers does not run layer {self._block.layer} of {source.location}")
        if not all(x.isfinite().all() for x in self._captured.x.values()):
            refuse_missing(source, (name for name in missing if "embed" in name))
            raise LabkitError(f"{source.location} gives NaN or infinity on this text: try `labkit inspect` on it")
        return self._captured

    def _run_layer(self, index: int, *arguments: Any, **keywords: Any) -> Any:
        if self._on_layer:
            self._on_layer(index)
        layer = self._model.read_layer(index)
        if index in self._wanted:
            _ends_of_block(layer, index)[0].register_forward_pre_hook(partial(self._record, index), with_kwargs=True)
        output = layer(*arguments, **keywords)
        if index == self._block.layer:
            residual = output[0] if isinstance(output, tuple) else output
            self._captured.last_residual.append(residual.reshape(len(self._captured.tokens.ids), -1))
            raise _Arrived
        return output

    def _record(self, index: int, block: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        x = arguments[0] if arguments else keywords["hidden_states"]
        self._captured.x[index] = x.reshape(-1, self._block.hidden_size).clone()
        if index == self._block.layer and not self._on_layer:
            raise _Arrived


class _Arrived(BaseException):
    """Ends the pass. It is no error, so nothing on its way may take it for one."""


class _StreamedModel:
    """A checkpoint as transformers' modules, of which each decoder layer is read when it is needed."""

    def __init__(self, transformers: Any, block: Block, files: Location, activations: str | None = "none") -> None:
        self.block, self.source = block, block.checkpoint.source
        self._transformers, self._files, self._activations = transformers, files, activations
        self._weights = _DenseWeights(block)
        with blamed_on_transformers(self.source, "load"):
            self._config = from_pretrained(transformers.AutoConfig, self.source)
            self._text_config = self._config.get_text_config()
            for config in (self._config, self._text_config):
                vars(config).pop("quantization_config", None)  # labkit dequantizes, so no quantizer is needed
            # The whole model's class, since that is where transformers keeps its renamings of a checkpoint's keys.
            self._model_class = transformers.MODEL_MAPPING[type(self._config)]

    def load(self, run_layer: Callable[..., Any], with_head: bool = False) -> tuple[Module, list[str]]:
        """The language model, which calls `run_layer(index, ...)` in each layer's place; and what has no tensor."""
        model, language_model, layers, missing = self._build(None, with_head)
        for index, layer in enumerate(layers):
            layer.forward = partial(run_layer, index)
        return model if with_head else language_model, missing

    def read_layer(self, index: int, run_experts: Callable[..., Tensor] = run_experts_alone) -> Module:
        _, _, layers, missing = self._build(index)
        refuse_missing(self.source, filter(_LAYER.search, missing))
        for module in layers[index].modules():
            if type(module).__name__ == "DeepseekV4RMSNorm":
                module.register_forward_hook(_keep_dtype)
        if index in self.block.moe_layers:
            load = partial(load_moe, self._files, index, activations=self._activations)
            _find_block(layers[index], index).experts = _ExpertsOnDisk(load, self.block.num_experts, run_experts)
        return layers[index]

    def _build(self, index: int | None, with_head: bool = False) -> tuple[Module, Module, ModuleList, list[str]]:
        """With only that decoder layer: the model, its language model, its layers, and what has no tensor."""
        stacks: list[tuple[Module, ModuleList]] = []

        def leave_out(parent: Module, name: str, child: Module) -> Any:
            """Called as the model is put together, before its weights have any memory."""
            if _LEFT_OUT.fullmatch(name) or (name == "lm_head" and not with_head):
                return torch.nn.Identity()
            if name not in ("layers", "blocks") or type(getattr(parent, "config", None)) is not type(self._text_config):
                return child
            layers = ModuleList(each if at == index else _LayerOnDisk(each) for at, each in enumerate(child.children()))
            stacks.append((parent, layers))
            return layers

        model_class = self._class_with_head() if with_head else self._model_class
        weights = self._weights.read(index) | (self._weights.read_head() if with_head else {})
        with blamed_on_transformers(self.source, "load"), register_module_module_registration_hook(leave_out):
            model, report = model_class.from_pretrained(
                None, config=self._config, state_dict=weights, dtype="auto", output_loading_info=True
            )
        if len(stacks) != 1:
            raise LabkitError(f"{self.source.location} has {len(stacks)} stacks of decoder layers: expected one")
        # transformers made up what was not read. Should a pass use any of it, that shows.
        for name, tensor in model.state_dict().items():
            if name in report["missing_keys"] and tensor.is_floating_point():
                tensor.fill_(math.nan)
        return model.requires_grad_(False), *stacks[0], list(report["missing_keys"])

    def _class_with_head(self) -> Any:
        transformers, kind = self._transformers, type(self._config)
        for classes in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
            if kind in classes:
                return classes[kind]
        raise LabkitError(f"transformers has no class that predicts tokens for {self.source.location}")


class _LayerOnDisk(Module):
    """Stands in for a decoder layer that has not been read. The model may ask it for the layer's settings."""

    def __init__(self, empty: Module) -> None:
        super().__init__()
        vars(self).update(empty=empty)  # not as a submodule, whose weights transformers would look for

    def __getattr__(self, name: str) -> Any:
        return getattr(self.empty, name)


class _ExpertsOnDisk(Module):
    """Reads the experts that the tokens choose when they arrive, and keeps none."""

    def __init__(self, load: Callable[..., MoELayer], count: int, run: Callable[..., Tensor]) -> None:
        super().__init__()
        self.load, self.count, self.run = load, count, run

    def forward(self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if ids is None or weights is None:  # Llama 4 gives each expert every token, times its weight or times zero
            ids = torch.arange(self.count).repeat_interleave(len(x) // self.count).where(x.any(1), -1)[:, None]
            weights = torch.ones(ids.shape)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*shards do not add up")  # the norm after the sum is transformers' here
            chosen = self.load(experts=ids[ids >= 0].unique().tolist())
        return self.run(x, chosen._experts(), (weights, ids), chosen._places)


def _find_block(layer: Module, index: int) -> Module:
    """By what it holds, since transformers' name for the block need not be the checkpoint's."""
    for name, module in layer.named_modules():
        if hasattr(module, "experts") and "attention" not in name:
            return module
    raise LabkitError(
        f"transformers has no experts module in layer {index} of this model, for labkit's to stand in for"
    )


def _ends_of_block(layer: Module, index: int) -> tuple[Module, Module]:
    """What takes the block's input, and what gives the routed experts' share of its output."""
    block = _find_block(layer, index)
    if block is layer:  # Gemma's decoder layer holds the experts itself, between these norms
        return layer.get_submodule("pre_feedforward_layernorm"), layer.get_submodule("post_feedforward_layernorm_2")
    return block, block


def _keep_dtype(norm: Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """In transformers 5.17 this norm's float32 weight makes its output float32, which the next 16-bit layer refuses."""
    return output.to(inputs[0].dtype)


class _DenseWeights:
    """The tensors outside the routed experts, as plain ones for transformers."""

    def __init__(self, block: Block) -> None:
        self._checkpoint = checkpoint = block.checkpoint
        self._prefix = _LAYER.split(f"{block.prefix}.")[0]
        self._keys: dict[int | None, list[tuple[str, str]]] = defaultdict(list)  # None is before the layers
        self._head: list[tuple[str, str]] = []
        for key, shard in _all_keys(checkpoint).items():
            name = key.removeprefix(self._prefix)
            match = _LAYER.match(name)
            if key.startswith(self._prefix) and not (
                _ROUTED_EXPERTS.search(name) if match else _NOT_BEFORE_THE_LAYERS.match(name)
            ):
                self._keys[int(match[1]) if match else None].append((key, shard))
            elif not _NOT_AFTER_THE_LAYERS.search(key):
                self._head.append((key, shard))
        modules = self._modules(self._keys[None])
        matrices = [piece for pieces in modules.values() for piece in pieces.values() if len(piece.shape) == 2]
        if not matrices:
            location = checkpoint.source.location
            raise LabkitError(f"{location} has no {self._prefix}embed_tokens: reading text takes a whole model")
        embedding = max(matrices, key=lambda piece: piece.nbytes)
        self._dtype = embedding.dtype if embedding.dtype.itemsize > 1 else torch.bfloat16
        self._embedding = self._read(modules)

    def read(self, layer: int | None) -> dict[str, Tensor]:
        """The embedding and that layer. Quantized matrices take the embedding's dtype."""
        return self._embedding | ({} if layer is None else self._read(self._modules(self._keys[layer])))

    def read_head(self) -> dict[str, Tensor]:
        """What lies between the last layer and the logits."""
        return self._read(self._modules(self._head))

    def _modules(self, keys: Iterable[tuple[str, str]]) -> dict[str, dict[str, Piece]]:
        checkpoint = self._checkpoint
        modules: dict[str, dict[str, Piece]] = defaultdict(dict)
        for key, shard in keys:
            module, _, suffix = key.rpartition(".")
            entry = checkpoint.entry(key) if key in checkpoint.shard_of else checkpoint.header(shard)[key]
            modules[module][suffix] = Piece(checkpoint.source, entry).expect(DTYPES)
        return modules

    def _read(self, modules: dict[str, dict[str, Piece]]) -> dict[str, Tensor]:
        prefetch(piece for pieces in modules.values() for piece in pieces.values())
        return {
            f"{module}.{suffix}".lstrip("."): tensor
            for module, pieces in modules.items()
            for suffix, tensor in _read_module(self._checkpoint, module, pieces, self._dtype).items()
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
    if (dtype := parts[codes].entry.dtype) != "I32":
        one_to_a_byte = dtype == "F8_E4M3" or (dtype == "I8" and "weight_scale" in parts)
        return first, second if one_to_a_byte else 2 * second
    if "weight_shape" in parts:
        rows, columns = parts["weight_shape"].expect(["I32", "I64"], [2]).read().tolist()
        return rows, columns
    rules = checkpoint.quantization.groups_for(module, "int")
    per_word = WORD_BITS // (rules[0].bits if rules else 4)
    if codes == "weight_packed":
        return first, second * per_word
    if checkpoint.quantization.packing == "awq":
        return second * per_word, first
    return second, first * per_word  # GPTQ


# How much each MoE block's output matters to the model's predictions.
#
# This is gradient checkpointing by hand, since torch's would read and run each layer again for every probe.
# It runs in float32: on a CPU with only AVX2, torch takes 180 times as long for a 16-bit matrix's backward product.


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
        tape = _Tape(_StreamedModel(transformers, block, source), probes, on_layer)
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

    def __init__(self, model: _StreamedModel, probes: int, on_layer: Callable[[int], object]) -> None:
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
            _ends_of_block(layer, call.layer)[1].register_forward_hook(add_change)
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
