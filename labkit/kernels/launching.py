"""The one way that kernels are launched: on a GPU, or in Triton's interpreter when the tensors are on the CPU."""

import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy
import torch
import triton
import triton.language as tl

HOPPER = 90


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    shared_memory: int  # the bytes that one program may use
    interpreted: bool = False


# The interpreter stands in for Hopper, so that CPU runs cover the tiles and loads that matter most.
INTERPRETER = Card(HOPPER, 227 * 1024, interpreted=True)

_launching_on: ContextVar[Card] = ContextVar("launching_on")


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # missing from torch's stubs
    return Card(10 * properties.major + properties.minor, shared_memory)


def current_card() -> Card:
    """The card that the kernel being compiled or interpreted is for."""
    return _launching_on.get()


# Lets compile-time code call it. That is safe for Triton's cache, whose keys already include the target.
current_card.__triton_builtin__ = True  # type: ignore[attr-defined]


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    if 0 in grid:
        return
    card = card_of(device)
    token = _launching_on.set(card)
    try:
        if card.interpreted:
            _interpret(kernel, grid, arguments)
        else:
            # A dependent launch starts while the kernel before it drains, which saves a microsecond or two.
            _run(kernel, grid, device, {**arguments, "launch_pdl": card.capability >= HOPPER})
    finally:
        _launching_on.reset(token)


def _run(kernel: triton.JITFunction, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> None:
    with torch.cuda.device(device):
        kernel[grid](**arguments)


def _interpret(kernel: triton.JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    with _interpreting(), numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NaN is a value like any other to a kernel
        _interpreted(kernel.fn)[grid](**arguments)


@cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


_interpreter_lock = threading.RLock()  # the interpreter works by patching triton.language


@contextmanager
def _interpreting() -> Iterator[None]:
    """Make jitted functions callable as Python, for one launch.

    TRITON_INTERPRET would do so for the whole process, and only if it were set before Triton's first import.
    """
    from triton.runtime.interpreter import _patch_lang

    def call(function: triton.JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with _interpreter_lock, ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        # Compiled code wraps every constant. Here some stay Python integers, which need these to meet a wrapped one.
        for name, operation in (("__rmod__", operator.mod), ("__rlshift__", operator.lshift)):
            stack.enter_context(patch.object(tl.constexpr, name, _reflected(operation), create=True))
        # The launch patches the names that our kernels use. Triton's own helpers, such as this one, use others.
        stack.callback(_patch_lang(tl.zeros.fn).restore)
        yield


def _reflected(operation: Callable[[int, int], int]) -> Callable[[tl.constexpr, int], int]:
    return lambda right, left: operation(left, right.value)
