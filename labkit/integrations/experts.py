"""labkit's kernels as the experts of a transformers model: on the module's own weights, or on quantized ones.

Decoding is bound by the host, so a call does little here: a module's layout is read once, and then only checked.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch import Tensor

from ..arguments import Experts, describe_experts, read_ids, read_tokens, read_weights
from ..checkpoints.blocks import spans
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import FLOATS, as_python, dtype_name, is_integer
from ..kernels import pick_backend, should_check_ids
from ..kernels.custom_ops import entry_point, like_x
from ..reference import activate
from ..spec import MoESpec

Model = TypeVar("Model", bound=torch.nn.Module)

_LIMIT_FIELDS = ("limit", "swiglu_limit")
_FLAGS = ("has_gate", "is_concatenated", "has_post_expert_norm")
_KINDS = (("swiglu", "before"), ("swiglu", "after"), ("gpt-oss", "before"))
_PROBE_TOLERANCE = 1e-5


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="labkit"` calls. Weights and settings are used as they are at each call."""
    layout = _current_layout(module)
    return _run(hidden_states, top_k_index, top_k_weights, *_matrices_of(module), _biases_of(module), "none", *layout)


def prepare(module: Any) -> None:
    """What a first call would do, since torch.compile cannot trace it. If it is refused, that call says why."""
    with suppress(LabkitError):
        _current_layout(module)
        if not module.gate_up_proj.is_meta:
            _matrices_of(module)


def quantize_experts(
    model: Model, format: str, *, layers: Iterable[int] | None = None, activations: str = "auto", **format_options: Any
) -> Model:
    """Round the routed experts of a transformers model to a format, in place, and return the model.

    They then run on labkit's kernels, whatever the model's `experts_implementation`. The originals are freed layer by
    layer. `layers` picks some by index; `activations` and the format's options are as for a layer.
    """
    names = _choose_layers(model, layers)
    for name in names:  # so that a refusal leaves the whole model as it was
        module = model.get_submodule(name)
        if isinstance(module, QuantizedExperts):
            raise LabkitError(f"{name} is {module.down.format} already, and its original is gone: load the model again")
        _read_layout(module)
    for name in names:
        try:
            model.set_submodule(name, QuantizedExperts(model.get_submodule(name), format, activations, format_options))
        except LabkitError as error:
            state = "" if name == names[0] else ". The layers before it are quantized now"
            raise LabkitError(f"quantizing {name}: {error}{state}") from None
    return model


class QuantizedExperts(torch.nn.Module):
    """Stands in for one of transformers' experts modules. Gate and up are rounded apart, as in `MoELayer.quantize`."""

    def __init__(self, module: Any, format: str, activations: str, format_options: dict[str, Any]) -> None:
        super().__init__()
        self.layout = _read_layout(module)
        self.activations = activations
        gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
        if down.is_meta:
            raise LabkitError("its weights are offloaded or not loaded: expected them in memory")
        matrices = (*_halves(gate_up, self.layout.interleaved), down)
        self.gate, self.up, self.down = (quantize(matrix, format, **format_options) for matrix in matrices)
        self.biases = tuple(bias.detach() for bias in _biases_of(module))
        _describe(*self._description())  # refuses now what the first call would
        self.register_state_dict_pre_hook(_refuse_saving)

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.up.nbytes + self.down.nbytes

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _run(hidden_states, top_k_index, top_k_weights, *self._description())

    def extra_repr(self) -> str:
        experts, inner, hidden = self.gate.shape
        return f"{experts} experts, H {hidden}, I {inner}, {self.down.format}, {self.nbytes:,} bytes"

    def _description(self) -> tuple[Any, ...]:
        return (self.gate, self.up), self.down, self.biases, self.activations, *self.layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """How `model.to` reaches a module. The weights follow it to a device, and keep their format."""
        device = fn(torch.empty(0, device=self.down.device)).device
        self.gate, self.up, self.down = (matrix.to(device) for matrix in (self.gate, self.up, self.down))
        self.biases = tuple(map(fn, self.biases))
        return self


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module takes part in transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def find_experts(model: torch.nn.Module) -> dict[str, int]:
    """The name of each experts module, with its layer's index."""
    if not isinstance(model, torch.nn.Module):
        raise LabkitError(f"model is a {type(model).__name__}: expected a loaded transformers model")
    found = {
        name: int(match[1])
        for name, module in model.named_modules()
        if (is_experts(module) or isinstance(module, QuantizedExperts)) and (match := re.search(r"(\d+)\.", name))
    }
    if not found:
        raise LabkitError(f"{type(model).__name__} has no layers whose experts use transformers' experts interface")
    return found


def _choose_layers(model: torch.nn.Module, layers: Any) -> list[str]:
    found = find_experts(model)
    if layers is None:
        return list(found)
    if isinstance(layers, str) or not isinstance(layers, Iterable) or getattr(layers, "ndim", 1) == 0:
        raise LabkitError(f"layers is {layers!r}: expected layer numbers, such as range(4) or [5]")
    wanted = [as_python(layer) for layer in layers]
    for layer in wanted:
        if not is_integer(layer) or layer not in found.values():
            raise LabkitError(f"layers has {layer!r}: expected MoE layers, which are {spans(set(found.values()))}")
    return [name for name, layer in found.items() if layer in wanted]


def _refuse_saving(*_: object) -> NoReturn:
    """Or `save_pretrained` would quietly write a model without experts."""
    raise LabkitError("a model with labkit's quantized experts has no state_dict: save the original, and quantize it")


# One call.


def _run(x: Tensor, *arguments: Any) -> Tensor:
    """x [T, H], ids and weights [T, k], and then the arguments of `_describe`."""
    out = _launch(x, *arguments)
    if not torch.is_grad_enabled():
        return out
    return _WithoutGradient.apply(out, x, *(each for each in arguments if isinstance(each, Tensor)))


@entry_point("transformers_experts", like_x)
def _launch(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *description: Any) -> Tensor:
    experts = _describe(*description)
    tokens = read_tokens(x, experts.gate)
    ids = read_ids(top_k_index, x, experts.gate.experts, check_values=False)
    weights = read_weights(top_k_weights, ids, x)
    # transformers gives another rank's expert an id past the last. The kernels on a GPU pass over those by themselves.
    if should_check_ids("auto", x.device, False):
        ids = ids.masked_fill(ids >= experts.gate.experts, -1)
    return pick_backend("auto", x.device).run_experts(tokens, experts, (weights, ids)).to(x.dtype)


def _describe(
    w1: Any,
    w2: Any,
    biases: tuple[Tensor, ...],
    activations: str,
    interleaved: bool,
    act_fn: str,
    clamp: str,
    limit: float,
) -> Experts:
    """`fused_experts` has neither biases nor gpt-oss's activation. w1 is gate_up, or a (gate, up) pair."""
    if interleaved and isinstance(w1, Tensor):
        w1 = _halves(w1, interleaved)
    spec = MoESpec(act_fn=act_fn, clamp=clamp, swiglu_limit=limit, activations=activations)
    experts = describe_experts(w1, w2, spec)
    projections = [experts.gate, experts.up, experts.down]
    if biases:
        each_bias = (*_halves(biases[0], interleaved), biases[1])
        projections = [replace(each, bias=bias.detach()) for each, bias in zip(projections, each_bias, strict=True)]
    gate, up, down = projections
    return Experts(gate, up, down, spec)


def _matrices_of(module: Any) -> tuple[Tensor, Tensor]:
    """gate_up [E, 2I, H] and down [E, H, I], in the module's own memory."""
    if module.is_transposed:
        return _transposed(module.gate_up_proj), _transposed(module.down_proj)
    return module.gate_up_proj, module.down_proj


def _biases_of(module: Any) -> tuple[Tensor, ...]:
    """Of gate_up [E, 2I] and down [E, H]; or none."""
    return (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()


def _halves(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Gate's and up's rows, as views."""
    return (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


def _transposed(parameter: Tensor) -> Tensor:
    """The kernels read rows, so the parameter's memory is reordered, once. Its shape and values stay."""
    if parameter.stride(1) != 1:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.mT.contiguous().mT
    return parameter.mT


@torch.library.custom_op("labkit::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    """An op, so that it raises when a backward pass runs, and not when `torch.compile` traces one."""
    raise LabkitError("labkit's experts are for inference only: train with another experts_implementation")


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _WithoutGradient(torch.autograd.Function):
    """A model is often called with gradients on and never asked for one. If it is, none is better than a wrong one."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        context.shapes = [each.shape for each in inputs]
        context.mark_dirty(out)  # or it would come back as a view, which may not be added to in place
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_gradient(gradient)
        return None, *(refusal.expand(shape) for shape in context.shapes)


# How a module lays out its weights, and what activation lies between them.


class _Layout(NamedTuple):
    interleaved: bool  # gate has the even rows of gate_up, and not the first half
    act_fn: str  # this and the rest are fields of MoESpec
    clamp: str
    limit: float


class _Probed(NamedTuple):
    """A layout, with what the module looked like when it was read."""

    layout: _Layout
    paths: tuple[str, ...]
    read_settings: attrgetter  # of those paths
    settings: tuple[Any, ...]
    fields: int  # how many attributes it had, since a new one may hide a default


def _read_layout(module: Any) -> _Layout:
    """Refuses by name what the kernels cannot compute."""
    if not module.has_gate:
        raise _refusal(module, "has_gate is False, and labkit's experts are gated")
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "has_post_expert_norm is True, and labkit has no norm after an expert")
    if (dtype := module.gate_up_proj.dtype) not in FLOATS:
        way_out = "Load them as floats (for FP8, FineGrainedFP8Config(dequantize=True)), then use quantize_experts"
        raise _refusal(module, f"gate_up_proj is {dtype_name(dtype)}. {way_out}")
    interleaved = not module.is_concatenated
    activation = _find_activation(module, interleaved)
    return _Layout(interleaved, activation.act_fn, activation.clamp, activation.limit)


def _current_layout(module: Any) -> _Layout:
    """`_read_layout` takes up to a millisecond, so it is repeated only when a setting that it depends on has changed.

    torch.compile guards each value that is compared here, and breaks its graph only to read a layout again.
    """
    probed = getattr(module, "_labkit_probed", None)
    if probed is not None and _is_unchanged(module, probed):
        return probed.layout
    return torch.compiler.disable(_probe)(module) if torch.compiler.is_compiling() else _probe(module)


def _probe(module: Any) -> _Layout:
    layout, paths = _read_layout(module), _setting_paths(module)
    read = attrgetter(*paths)
    settings = tuple(each.detach().clone() if isinstance(each, Tensor) else each for each in read(module))
    module._labkit_probed = _Probed(layout, paths, read, settings, len({*vars(module), "_labkit_probed"}))
    return layout


def _is_unchanged(module: Any, probed: _Probed) -> bool:
    try:
        if module.gate_up_proj.dtype not in FLOATS:
            return False
        if torch.compiler.is_compiling():  # which cannot follow an attrgetter
            return probed.settings == tuple(reduce(getattr, path.split("."), module) for path in probed.paths)
        return probed.fields == len(vars(module)) and probed.settings == probed.read_settings(module)
    except AttributeError:  # a setting is gone
        return False


def _setting_paths(module: Any) -> tuple[str, ...]:
    """The attributes that decide a layout, such as "limit" or "act_fn.beta"."""
    fields = [field for field in (*_FLAGS, *_LIMIT_FIELDS) if hasattr(module, field)]
    return tuple(dict.fromkeys([*fields, *_paths_behind(module, "_apply_gate", set())]))


def _paths_behind(owner: Any, method: str, seen: set[tuple[int, str]]) -> Iterator[str]:
    """A method, and each attribute of its owner that its code names, through the methods and modules that it calls."""
    if (id(owner), method) in seen:
        return
    seen.add((id(owner), method))
    function = getattr(owner, method)
    # A bound method would tie the module to itself, and keep its weights alive until a garbage collection.
    yield f"{method}.__func__" if isinstance(function, MethodType) else method
    code = getattr(function, "__code__", None)
    names = [] if code is None else [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    for name in (name for name in names if hasattr(owner, name) and not hasattr(torch.nn.Module, name)):
        value = getattr(owner, name)
        if isinstance(value, torch.nn.Module):
            yield f"{name}.__class__"
            yield from (f"{name}.{path}" for path in _paths_behind(value, "forward", seen))
        elif callable(value):
            yield from _paths_behind(owner, name, seen)
        elif name == "config":
            yield from (f"config.{field}" for field in names if hasattr(value, field))
        elif isinstance(value, Tensor) and value.numel() > 1:  # such as a matrix, which is named for its shape
            yield f"{name}.shape"
        else:
            yield name


def _find_activation(module: Any, interleaved: bool) -> MoESpec:
    """By trying `_apply_gate` on a grid of values, because each model writes its own."""
    sizes = torch.logspace(-2, 10, 64, dtype=torch.float32, device="cpu")  # a limit shows only if they pass it
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    both = torch.stack([gate, up], 2).flatten(1) if interleaved else torch.cat([gate, up], 1)
    try:
        got = module._apply_gate(both)
    except RuntimeError as error:  # it has weights or sizes of its own
        raise _refusal(module, f"its _apply_gate is no plain function of gate and up: {error}") from error
    limits = [float(limit) for field in _LIMIT_FIELDS if (limit := getattr(module, field, None))]
    for activation in (
        MoESpec(act_fn=act_fn, clamp=clamp, swiglu_limit=limit)
        for limit in (math.inf, *limits)
        for act_fn, clamp in _KINDS
    ):
        if torch.allclose(got, activate(gate, up, activation), rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE):
            return activation
    function = f" with {type(module.act_fn).__name__}" if hasattr(module, "act_fn") else ""
    raise _refusal(module, f"its _apply_gate{function} is neither SwiGLU, clamped SwiGLU nor gpt-oss's activation")


def _refusal(module: Any, cause: str) -> LabkitError:
    return LabkitError(f"labkit cannot run {type(module).__name__}: {cause}")
