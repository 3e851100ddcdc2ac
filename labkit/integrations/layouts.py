"""How one of transformers' experts modules lays out its weights, and what activation lies between them."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats.checks import FLOATS, dtype_name
from ..reference._experts import activate
from ..specs.experts import Activation

_LIMIT_FIELDS = ("limit", "swiglu_limit")
_FLAGS = ("has_gate", "is_concatenated", "has_post_expert_norm")
_KINDS = ("before", "after", "gpt-oss")
_PROBE_TOLERANCE = 1e-5


class Layout(NamedTuple):
    interleaved: bool  # gate has the even rows of gate_up, and not the first half
    kind: str  # with the limit, an Activation
    limit: float


class _Probed(NamedTuple):
    """A layout, with what the module looked like when it was read."""

    layout: Layout
    paths: tuple[str, ...]
    read_settings: attrgetter  # of those paths
    settings: tuple[Any, ...]
    fields: int  # how many attributes it had, since a new one may hide a default


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module takes part in transformers' experts interface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def read_layout(module: Any) -> Layout:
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
    return Layout(interleaved, activation.kind, activation.limit)


def current_layout(module: Any) -> Layout:
    """`read_layout` takes up to a millisecond, so it is repeated only when a setting that it depends on has changed.

    torch.compile guards each value that is compared here, and breaks its graph only to read a layout again.
    """
    probed = getattr(module, "_labkit_probed", None)
    if probed is not None and _is_unchanged(module, probed):
        return probed.layout
    return torch.compiler.disable(_probe)(module) if torch.compiler.is_compiling() else _probe(module)


def matrices_of(module: Any) -> tuple[Tensor, Tensor]:
    """gate_up [E, 2I, H] and down [E, H, I], in the module's own memory."""
    if module.is_transposed:
        return _transposed(module.gate_up_proj), _transposed(module.down_proj)
    return module.gate_up_proj, module.down_proj


def biases_of(module: Any) -> tuple[Tensor, ...]:
    """Of gate_up [E, 2I] and down [E, H]; or none."""
    return (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()


def halves(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Gate's and up's rows, as views."""
    return (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)


def _transposed(parameter: Tensor) -> Tensor:
    """The kernels read rows, so the parameter's memory is reordered, once. Its shape and values stay."""
    if parameter.stride(1) != 1:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.mT.contiguous().mT
    return parameter.mT


def _probe(module: Any) -> Layout:
    layout, paths = read_layout(module), _setting_paths(module)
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


def _find_activation(module: Any, interleaved: bool) -> Activation:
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
    for activation in (Activation(kind, limit) for limit in (math.inf, *limits) for kind in _KINDS):
        if torch.allclose(got, activate(gate, up, activation), rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE):
            return activation
    function = f" with {type(module.act_fn).__name__}" if hasattr(module, "act_fn") else ""
    raise _refusal(module, f"its _apply_gate{function} is neither SwiGLU, clamped SwiGLU nor gpt-oss's activation")


def _refusal(module: Any, cause: str) -> LabkitError:
    return LabkitError(f"labkit cannot run {type(module).__name__}: {cause}")
