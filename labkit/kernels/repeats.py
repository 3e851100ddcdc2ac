"""Repeat a call's launches without working them out again.

Checking the arguments, choosing tiles and Triton's own dispatch cost the host far more than a few tokens cost the
GPU. None of that depends on what the tensors hold. So the second call with the same shapes and options is recorded,
and later ones only allocate and launch. Unlike a CUDA graph, that leaves each call its own scratch and stream.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import torch
from torch import Tensor

from ..formats import QuantizedTensor
from .releases import triton_was_tried

if TYPE_CHECKING:
    from .recording import Recording

Arguments = ParamSpec("Arguments")

_MOST_SIGNATURES = 1024
_PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, weakref.ref)
_TENSORS = (Tensor, torch.nn.Parameter)
_ALIGNMENT = 16  # the bytes by which Triton specializes a pointer


class _NoSignature(Exception):
    """An argument is of a kind that might not mean the same next time."""


def repeatable(operation: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """For an operation whose launches depend only on its arguments, and never on a tensor's values or address.

    An object that never changes may be passed as a weak reference to it.
    """
    # None after a first call; False if the second did more than allocate and launch.
    recordings: dict[Hashable, Recording | bool | None] = {}

    @wraps(operation)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Tensor:
        tensors: list[Tensor] = []
        try:
            key = _signature(arguments, tensors), tuple(keywords), _signature(keywords.values(), tensors)
        except _NoSignature:
            return operation(*arguments, **keywords)
        if not tensors or not _can_repeat_on(tensors[0].device):
            return operation(*arguments, **keywords)

        recording = recordings.get(key)
        if recording:
            return recording.repeat(tensors)  # type: ignore[union-attr]
        if recording is None and key in recordings and not _overlap(tensors):
            from .recording import record

            result, recording = record(lambda: operation(*arguments, **keywords), tensors)
            recordings[key] = recording or False
            return result
        if len(recordings) >= _MOST_SIGNATURES:
            recordings.clear()
        result = operation(*arguments, **keywords)
        recordings.setdefault(key)
        return result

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
        else:
            raise _NoSignature
    return tuple(signature)


def _overlap(tensors: list[Tensor]) -> bool:
    """Then a recording could not tell which of them a launch meant."""
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors)


def _can_repeat_on(device: torch.device) -> bool:
    return device.type == "cuda" and triton_was_tried() and device.index == torch.cuda.current_device()
