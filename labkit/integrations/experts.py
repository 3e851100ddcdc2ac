"""labkit's kernels as the experts of a transformers model: on the module's own weights, or on quantized ones.

Decoding is bound by the host, so a call does little here: a module's layout is read once, and then only checked.
"""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
from torch import Tensor

from ..arguments import Experts, Routing, describe_experts, read_ids, read_tokens, read_weights
from ..display import spans
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import FLOATS, as_python, dtype_name, is_integer, is_number
from ..kernels import should_check_ids
from ..kernels.entry_points import entry_point, like_x
from ..layer import _backend_engine
from ..reference import activate, add_rms_norm
from ..spec import CHOICES, GPT_OSS_ALPHA, MoESpec

Model = TypeVar("Model", bound=torch.nn.Module)

_FLAGS = ("has_gate", "is_concatenated", "has_post_expert_norm")
_LIMIT_FIELDS = ("limit", "swiglu_limit")  # tried even if the activation's code does not name them
_PROBE_TOLERANCE = 1e-5
_TOWER = re.compile(r"\b(visual|(vision|audio)_(tower|model|encoder))\.")


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="labkit"` calls. Weights and settings are used as they are at each call."""
    layout = _current_layout(module)
    weights = *_matrices_of(module), _biases_of(module), _norm_of(module, layout)
    return _run(hidden_states, top_k_index, top_k_weights, *weights, "none", *layout)


def prepare(module: Any) -> None:
    """What a first call would do, since torch.compile cannot trace it. If it is refused, that call says why."""
    with suppress(LabkitError):
        _current_layout(module)
        if not module.down_proj.is_meta:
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
        first, down = (each.mT if module.is_transposed else each for each in (_first_of(module), module.down_proj))
        if down.is_meta:
            raise LabkitError("its weights are offloaded or not loaded: expected them in memory")
        gate, up = _halves(first, self.layout.interleaved) if module.has_gate else (None, first)
        self.gate = None if gate is None else quantize(gate, format, **format_options)
        self.up, self.down = (quantize(matrix, format, **format_options) for matrix in (up, down))
        self.biases = tuple(bias.detach() for bias in _biases_of(module))
        self.norm = tuple(gains.detach() for gains in _norm_of(module, self.layout))
        _describe(*self._description())  # refuses now what the first call would
        self.register_state_dict_pre_hook(_refuse_saving)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (self.gate, self.up, self.down) if matrix is not None)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _run(hidden_states, top_k_index, top_k_weights, *self._description())

    def extra_repr(self) -> str:
        experts, inner, hidden = self.up.shape
        return f"{experts} experts, H {hidden}, I {inner}, {self.down.format}, {self.nbytes:,} bytes"

    def _description(self) -> tuple[Any, ...]:
        first = self.up if self.gate is None else (self.gate, self.up)
        return first, self.down, self.biases, self.norm, self.activations, *self.layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """How `model.to` reaches a module. The weights follow it to a device, and keep their format."""
        device = fn(torch.empty(0, device=self.down.device)).device
        self.gate = None if self.gate is None else self.gate.to(device)
        self.up, self.down = self.up.to(device), self.down.to(device)
        self.biases = tuple(map(fn, self.biases))
        self.norm = tuple(gains.to(device) for gains in self.norm)
        return self


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module takes part in transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def find_experts(model: torch.nn.Module) -> dict[str, int]:
    """The name of each experts module of the language model, with its layer's index."""
    if not isinstance(model, torch.nn.Module):
        raise LabkitError(f"model is a {type(model).__name__}: expected a loaded transformers model")
    found = {
        name: int(match[1])
        for name, module in model.named_modules()
        if (is_experts(module) or isinstance(module, QuantizedExperts))
        and not _TOWER.search(name)
        and (match := re.search(r"(\d+)\.", name))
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
    tokens = read_tokens(x, experts.up)
    ids = read_ids(top_k_index, x, experts.up.experts, check_values=False)
    weights = read_weights(top_k_weights, ids, x)
    # transformers gives another rank's expert an id past the last. The kernels on a GPU pass over those by themselves.
    if should_check_ids("auto", x.device, False):
        ids = ids.masked_fill(ids >= experts.up.experts, -1)
    return run_experts_alone(tokens, experts, (weights, ids))


def run_experts_alone(x: Tensor, experts: Experts, routing: Routing, places: Tensor | None = None) -> Tensor:
    """What transformers' interface asks of experts. The norms and projections around them are its block's."""
    engine = _backend_engine("auto", x.device)
    run = engine.run_pairs if experts.works_on_pairs else engine.run_experts
    return run(x, experts, routing, places, None, x.dtype, None)


def _describe(
    w1: Any, w2: Any, biases: tuple[Tensor, ...], norm: tuple[Tensor, ...], activations: str, *settings: Any
) -> Experts:
    """w1 is gate_up, a (gate, up) pair, or up alone. `settings` are the fields of a layout."""
    layout = _Layout(*settings)
    spec = layout.spec(activations)
    if spec.gated and layout.interleaved and isinstance(w1, Tensor):
        w1 = _halves(w1, True)
    experts = describe_experts(w1, w2, spec)
    changes: dict[str, Any] = {"norm": norm[0].detach()} if norm else {}
    if biases:
        first = _halves(biases[0], layout.interleaved) if spec.gated else biases[:1]
        for role, bias in zip(spec.roles, (*first, biases[1]), strict=True):
            changes[role] = replace(getattr(experts, role), bias=bias.detach())
    return replace(experts, **changes)


def _first_of(module: Any) -> Tensor:
    return module.gate_up_proj if module.has_gate else module.up_proj


def _matrices_of(module: Any) -> tuple[Tensor, Tensor]:
    """gate_up [E, 2I, H] or up [E, I, H], and down [E, H, I], in the module's own memory."""
    if module.is_transposed:
        return _transposed(_first_of(module)), _transposed(module.down_proj)
    return _first_of(module), module.down_proj


def _biases_of(module: Any) -> tuple[Tensor, ...]:
    """Of gate_up or up, and of down; or none."""
    if not module.has_bias:
        return ()
    return module.gate_up_proj_bias if module.has_gate else module.up_proj_bias, module.down_proj_bias


def _norm_of(module: Any, layout: "_Layout") -> tuple[Tensor, ...]:
    """The gains [E, H] of the norm on each expert's output; or none."""
    if layout.norm_offset is None:
        return ()
    gains = module.post_expert_norm.weight
    gains = gains.float() + layout.norm_offset if layout.norm_offset else gains
    return (gains.expand(len(module.down_proj), -1).contiguous(),)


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
    """Plain values, which launch replay and torch.compile can take as arguments."""

    interleaved: bool  # gate has the even rows of gate_up, and not the first half
    norm_offset: float | None = None  # added to the stored gains of the norm after each expert, if there is one
    act_fn: str = "swiglu"  # this and the rest are fields of MoESpec
    swiglu_limit: float | None = None
    clamp: str = "before"
    swiglu_alpha: float = GPT_OSS_ALPHA
    gate_softcap: float | None = None
    up_softcap: float | None = None
    expert_norm_eps: float = 1e-6
    expert_norm_gain: str = "after"

    def spec(self, activations: str = "none") -> MoESpec:
        fields: dict[str, Any] = dict(zip(self._fields[2:], self[2:], strict=True))
        return MoESpec(activations=activations, **fields)


class _Probed(NamedTuple):
    """A layout, with what the module looked like when it was read."""

    layout: _Layout
    paths: tuple[str, ...]
    read_settings: attrgetter  # of those paths
    settings: tuple[Any, ...]
    fields: int  # how many attributes it had, since a new one may hide a default


def _read_layout(module: Any) -> _Layout:
    """Refuses by name what the kernels cannot compute."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    if not hasattr(module, name):
        raise _refusal(module, f"has_gate is {module.has_gate}, but it has no {name}")
    if (dtype := _first_of(module).dtype) not in FLOATS:
        way_out = "Load them as floats (for FP8, FineGrainedFP8Config(dequantize=True)), then use quantize_experts"
        raise _refusal(module, f"{name} is {dtype_name(dtype)}. {way_out}")
    layout = _find_activation(module)
    return _with_norm(module, layout) if getattr(module, "has_post_expert_norm", False) else layout


def _current_layout(module: Any) -> _Layout:
    """`_read_layout` takes milliseconds, so it is repeated only when a setting that it depends on has changed.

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
        if _first_of(module).dtype not in FLOATS:
            return False
        if torch.compiler.is_compiling():  # which cannot follow an attrgetter
            return probed.settings == tuple(reduce(getattr, path.split("."), module) for path in probed.paths)
        return probed.fields == len(vars(module)) and probed.settings == probed.read_settings(module)
    except AttributeError:  # a setting is gone
        return False


def _setting_paths(module: Any) -> tuple[str, ...]:
    """The attributes that decide a layout, such as "limit" or "act_fn.beta"."""
    paths = [field for field in (*_FLAGS, *_LIMIT_FIELDS) if hasattr(module, field)]
    paths += _paths_behind(module, "_apply_gate", set())
    if hasattr(module, "_apply_post_expert_norm"):
        paths += _paths_behind(module, "_apply_post_expert_norm", set())
    if not module.has_gate and isinstance(module.act_fn, torch.nn.Module):
        paths += ["act_fn.__class__", *(f"act_fn.{path}" for path in _paths_behind(module.act_fn, "forward", set()))]
    return tuple(dict.fromkeys(paths))


def _constants_of(module: Any) -> list[float]:
    """The positive numbers among its settings: limits, caps and the like, under whatever names."""
    values = (as_python(attrgetter(path)(module)) for path in _setting_paths(module) if not path.endswith(".shape"))
    return [*dict.fromkeys(float(each) for each in values if is_number(each) and 0 < each < math.inf)]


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


def _find_activation(module: Any) -> _Layout:
    """By trying the module's on a grid of values, because each model writes its own."""
    sizes = torch.logspace(-2, 10, 64, dtype=torch.float32, device="cpu")  # a limit shows only if they pass it
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    plain = _Layout(interleaved=not module.is_concatenated)
    both = torch.stack([gate, up], 2).flatten(1) if plain.interleaved else torch.cat([gate, up], 1)
    name = "_apply_gate" if module.has_gate else "act_fn"
    try:
        got = module._apply_gate(both) if module.has_gate else module.act_fn(up.clone())
    except RuntimeError as error:  # it has weights or sizes of its own
        raise _refusal(module, f"its {name} is no plain function of gate and up: {error}") from error
    for layout in _candidates(plain, _constants_of(module)):
        spec = layout.spec()
        if spec.gated == module.has_gate and _agree(got, activate(gate if spec.gated else None, up, spec)):
            return layout
    function = f" with {type(module.act_fn).__name__}" if hasattr(module, "act_fn") else ""
    raise _refusal(module, f"its {name}{function} is none of labkit's activations: {', '.join(CHOICES['act_fn'])}")


def _candidates(plain: _Layout, constants: list[float]) -> Iterator[_Layout]:
    optional = [None, *constants]
    for limit, act_fn, clamp in product(optional, CHOICES["act_fn"], CHOICES["clamp"]):
        layout = plain._replace(act_fn=act_fn, swiglu_limit=limit, clamp=clamp)
        if act_fn == "gpt-oss":
            yield from (layout._replace(swiglu_alpha=alpha) for alpha in (GPT_OSS_ALPHA, *constants))
        elif act_fn == "situ":
            yield from (
                layout._replace(gate_softcap=first, up_softcap=second) for first in optional for second in optional
            )
        else:
            yield layout


def _with_norm(module: Any, layout: _Layout) -> _Layout:
    """Tried on a copy with random gains, since the module's own may not be loaded yet, or all be equal."""
    norm = getattr(module, "post_expert_norm", None)
    if norm is None or [name for name, _ in norm.named_parameters()] != ["weight"]:
        raise _refusal(module, "has_post_expert_norm is True, but it has no post_expert_norm with one weight")
    seeded, experts = torch.Generator().manual_seed(0), len(module.down_proj)
    weight = torch.rand(norm.weight.shape, generator=seeded, dtype=torch.float32, device="cpu")
    stand_in, norm = copy.copy(module), copy.copy(norm)
    norm._parameters, stand_in._modules = {"weight": weight}, module._modules | {"post_expert_norm": norm}
    ids = torch.arange(16, device="cpu") % experts
    sizes = torch.logspace(-6, 1, len(ids), dtype=torch.float32, device="cpu")  # the small ones show the epsilon
    values = sizes[:, None] * torch.randn(
        len(ids), weight.shape[-1], generator=seeded, dtype=torch.float32, device="cpu"
    )
    got = stand_in._apply_post_expert_norm(values, ids)
    for offset, eps, order in product((0.0, 1.0), _constants_of(module), CHOICES["expert_norm_gain"]):
        gains = (weight + offset).expand(experts, -1)[ids]
        before, after = (gains, 1.0) if order == "before" else (1.0, gains)
        if _agree(got, after * add_rms_norm(before * values, None, torch.ones_like(gains), eps)):
            return layout._replace(norm_offset=offset, expert_norm_eps=eps, expert_norm_gain=order)
    raise _refusal(module, f"its post_expert_norm, a {type(norm).__name__}, is no RMS norm")


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and torch.allclose(got, want, rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE)


def _refusal(module: Any, cause: str) -> LabkitError:
    return LabkitError(f"labkit cannot run {type(module).__name__}: {cause}")
