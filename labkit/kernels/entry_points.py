"""What wraps each entry point: an op under `torch.compile`, and launch replay in an eager call.

`torch.compile` cannot trace the launches, so it gets a `torch.library` op.
An op takes only tensors, numbers and strings. So a call's arguments, layers and quantized weights among them, travel as
lists of those, with a Python literal that says how they fit together. The op then makes the eager call, and so gives
its bits and its errors. Eager calls go past the op, whose dispatch would cost the host as much as they do.
"""

from ast import literal_eval
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import lru_cache, wraps
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor

from ..errors import LabkitError
from ..formats import QuantizedTensor
from . import why_not_triton
from .config import MoEConfig

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results")

_MOST_SIGNATURES = 1024
_PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, MoEConfig)
_TENSORS = (Tensor, torch.nn.Parameter)
_ALIGNMENT = 16  # the bytes by which Triton specializes a pointer
_SCHEMA = "(Tensor[] tensors, SymInt[] integers, float[] floats, str structure) -> Tensor[]"


def entry_point(
    name: str, fake: Callable[..., Tensor | Sequence[Tensor]]
) -> Callable[[Callable[Arguments, Results]], Callable[Arguments, Results]]:
    """Adds launch replay, and the op `labkit::name`. `fake` takes the same arguments and only allocates results."""

    def decorate(operation: Callable[Arguments, Results]) -> Callable[Arguments, Results]:
        eager = replayed(operation)
        run = replayed(_on_leaves(operation))
        op = torch.library.custom_op(
            f"labkit::{name}", lambda *leaves: list(run(*leaves)), mutates_args=(), schema=_SCHEMA
        )
        op.register_fake(_on_leaves(fake))

        @wraps(operation)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
            if not torch.compiler.is_compiling():
                return eager(*arguments, **keywords)
            leaves: dict[str, list] = {"tensor": [], "integer": [], "float": []}
            structure = _flatten((arguments, keywords), leaves)
            results = op(*leaves.values(), structure)
            return results[0] if len(results) == 1 else tuple(results)

        return call

    return decorate


def like_x(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """The fake of an operation whose result has the shape and dtype of its tokens."""
    return x.new_empty(x.shape)


def routing_like(rows: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*rows.shape[:-1], top_k)
    return rows.new_empty(shape, dtype=torch.float32), rows.new_empty(shape, dtype=torch.int64)


def _on_leaves(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def call(tensors: list[Tensor], integers: list[int], floats: list[float], structure: str) -> list[Tensor]:
        leaves: dict[str, Iterator] = {"tensor": iter(tensors), "integer": iter(integers), "float": iter(floats)}
        arguments, keywords = _unflatten(_parsed(structure), leaves)
        results = function(*arguments, **keywords)
        return [results] if isinstance(results, Tensor) else list(results)

    return call


def _flatten(value: Any, leaves: dict[str, list]) -> str:
    """`torch.compile` traces this, so none of it runs at a compiled call."""
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, (Tensor, numpy.ndarray, numpy.generic)):
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value)  # which moves to the default device
        leaves["tensor"].append(tensor.detach())
        return "('tensor',)"
    if isinstance(value, (int, float)):
        kind = "integer" if isinstance(value, int) else "float"
        leaves[kind].append(value)
        return f"('{kind}',)"
    if isinstance(value, torch.dtype):
        return f"('{value}',)"
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join([_flatten(item, leaves) for item in value]) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join([f"{key!r}: {_flatten(item, leaves)}" for key, item in value.items()]) + "}"
    record = type(value)
    if not is_dataclass(record):
        raise LabkitError(f"an argument is a {record.__name__}: expected a tensor, a weight, a number or a name")
    # Whatever is read here is guarded, and layers that differ in it cannot share a graph.
    unread = getattr(record, "UNREAD_BY_CALLS", ())
    fields = {field: getattr(value, field) for field in record.__dataclass_fields__ if field not in unread}
    return f"('{record.__module__}:{record.__qualname__}', {_flatten(fields, leaves)})"


_parsed = lru_cache(maxsize=256)(literal_eval)


def _unflatten(node: Any, leaves: dict[str, Iterator]) -> Any:
    match node:
        case list():
            return tuple(_unflatten(item, leaves) for item in node)
        case dict():
            return {key: _unflatten(item, leaves) for key, item in node.items()}
        case (str() as kind,):
            return next(leaves[kind]) if kind in leaves else getattr(torch, kind.removeprefix("torch."))
        case (str() as name, fields):
            record = object.__new__(resolve_name(name))  # it was checked when it was first made
            vars(record).update(_unflatten(fields, leaves))
            return record
    return node


# Launch replay: repeat a call's launches without working them out again.
#
# Checking the arguments, choosing tiles and Triton's own dispatch cost the host far more than a few tokens cost the
# GPU. None of that depends on what the tensors hold. So the second call with the same shapes and options is recorded,
# and later ones only allocate and launch. Unlike a CUDA graph, that leaves each call its own scratch and stream, and
# lets it bring other weights. So for a new number of tokens, a model's first layers do the work for the rest.

_recordings: dict[Hashable, Any] = {}  # None after a first call; False if the second did more than allocate and launch
_fixed_signatures: WeakKeyDictionary[object, tuple[str, list[Tensor]]] = WeakKeyDictionary()


class _NoSignature(Exception):
    """An argument is of a kind that might not mean the same next time."""


def replayed(operation: Callable[Arguments, Results]) -> Callable[Arguments, Results]:
    """For an operation whose launches depend only on its arguments, and never on a tensor's values or address.

    An argument may also be an object that lists what never changes in `_fixed()`, and the rest in `_editable()`.
    """

    @wraps(operation)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        tensors: list[Tensor] = []
        try:
            signature = _signature(arguments, tensors), tuple(keywords), _signature(keywords.values(), tensors)
        except _NoSignature:
            return operation(*arguments, **keywords)
        if not tensors or not _can_replay_on(tensors[0].device):
            return operation(*arguments, **keywords)

        addresses = list(map(Tensor.data_ptr, tensors))
        # Gate and up take other launches if they share an order of columns. `suits` then checks which addresses repeat.
        key = operation, signature, len(set(addresses))
        recording = _recordings.get(key)
        if recording and recording.suits(addresses):
            return recording.replay(addresses)
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():  # where native FP4 cannot check itself
            return operation(*arguments, **keywords)
        if recording is not False and key in _recordings and not why_not_triton(tensors[0].device):
            from .replay import record

            results, recording = record(lambda: operation(*arguments, **keywords), tensors)  # type: ignore[arg-type, return-value]
            _recordings[key] = recording or False
            return results
        if len(_recordings) >= _MOST_SIGNATURES:
            _recordings.clear()
        results = operation(*arguments, **keywords)  # type: ignore[assignment]
        _recordings.setdefault(key)
        return results

    return call


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """All that launches can depend on. It keeps no tensor alive, and adds those that it meets to `tensors`."""
    signature: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _TENSORS and value.layout == torch.strided:
            tensors.append(value)
            signature.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % _ALIGNMENT))
        elif kind in _PLAIN_VALUES:
            signature.append((kind, value))  # or True would pass for 1
        elif kind is QuantizedTensor:
            signature.append(_fixed_signature(value, tensors))
        elif kind is tuple or kind is list:
            signature.append(_signature(value, tensors))
        elif hasattr(kind, "_editable"):
            signature.append((_fixed_signature(value, tensors), _signature(value._editable(), tensors)))
        else:
            raise _NoSignature
    return tuple(signature)


def _fixed_signature(owner: Any, tensors: list[Tensor]) -> str:
    """Likewise for what never changes. It is worked out once, and is a string since that remembers its hash."""
    if (known := _fixed_signatures.get(owner)) is None:
        leaves: dict[str, list] = {"tensor": [], "integer": [], "float": []}
        structure = _flatten(owner if type(owner) is QuantizedTensor else owner._fixed(), leaves)
        signature = repr((structure, leaves["integer"], leaves["float"], _signature(leaves["tensor"], [])))
        known = _fixed_signatures[owner] = signature, leaves["tensor"]
    tensors += known[1]
    return known[0]


def _can_replay_on(device: torch.device) -> bool:
    return device.type == "cuda" and device.index == torch.cuda.current_device()
