"""Launch replay: repeat a call's launches without working them out again.

Checking the arguments, choosing tiles and Triton's own dispatch cost the host far more than a few tokens cost the
GPU. None of that depends on what the tensors hold. So the second call with the same shapes and options is recorded,
and later ones only allocate and launch. Unlike a CUDA graph, that leaves each call its own scratch and stream.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..formats import QuantizedTensor
from . import why_not_triton

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results")

_MOST_SIGNATURES = 1024
_PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype)
_TENSORS = (Tensor, torch.nn.Parameter)
_ALIGNMENT = 16  # the bytes by which Triton specializes a pointer


class _NoSignature(Exception):
    """An argument is of a kind that might not mean the same next time."""


def replayed(operation: Callable[Arguments, Results]) -> Callable[Arguments, Results]:
    """For an operation whose launches depend only on its arguments, and never on a tensor's values or address.

    An argument may also be an object that never changes, but for the tensors that its `_editable()` lists.
    """
    # None after a first call; False if the second did more than allocate and launch.
    recordings: dict[Hashable, Any] = {}

    @wraps(operation)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        tensors: list[Tensor] = []
        try:
            key = _signature(arguments, tensors), tuple(keywords), _signature(keywords.values(), tensors)
        except _NoSignature:
            return operation(*arguments, **keywords)
        if not tensors or not _can_replay_on(tensors[0].device):
            return operation(*arguments, **keywords)

        recording = recordings.get(key)
        if recording and recording.suits(tensors):
            return recording.replay(tensors)
        if recording is not False and key in recordings and not why_not_triton(tensors[0].device):
            from .recording import record

            results, recording = record(lambda: operation(*arguments, **keywords), tensors)  # type: ignore[arg-type, return-value]
            recordings[key] = recording or False
            return results
        if len(recordings) >= _MOST_SIGNATURES:
            recordings.clear()
        results = operation(*arguments, **keywords)  # type: ignore[assignment]
        recordings.setdefault(key)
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
            signature.append(weakref.ref(value))
        elif kind is tuple or kind is list:
            signature.append(_signature(value, tensors))
        elif hasattr(kind, "_editable"):
            signature.append((weakref.ref(value), _signature(value._editable(), tensors)))
        else:
            raise _NoSignature
    return tuple(signature)


def _can_replay_on(device: torch.device) -> bool:
    return device.type == "cuda" and device.index == torch.cuda.current_device()
