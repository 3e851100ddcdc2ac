"""The one way that kernels are launched: on a GPU, or in Triton's interpreter when the tensors are on the CPU."""

import ctypes
import gc
import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import torch
import triton

from ..errors import LabkitError
from .config import HOPPER, Card
from .interpreter import run_interpreted as _interpret

# The interpreter stands in for Hopper, so that CPU runs cover the tiles and loads that matter most.
INTERPRETER = Card(HOPPER, 227 * 1024, interpreted=True)

_FEW_PROGRAMS = 1024
_PREFERRED_CARVEOUT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, in percent

Watch = Callable[[tuple[Any, tuple[int, ...], tuple]], None]  # takes the compiled kernel, its grid and its arguments

_launching_on: ContextVar[Card] = ContextVar("launching_on")
_watching: ContextVar[Watch | None] = ContextVar("watching", default=None)
_only_compiling: ContextVar[bool] = ContextVar("only_compiling", default=False)


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # missing from torch's stubs
    return Card(10 * properties.major + properties.minor, shared_memory, properties.multi_processor_count)


def current_card() -> Card:
    """The card that the kernel being compiled or interpreted is for."""
    return _launching_on.get()


# Lets compile-time code call it. That is safe for Triton's cache, whose keys already include the target.
current_card.__triton_builtin__ = True  # type: ignore[attr-defined]


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    device: torch.device,
    *,
    pdl: bool = True,
    makes_room: bool = True,
    **arguments: Any,
) -> None:
    """With programmatic dependent launch (PDL) a kernel starts while the one before it ends, which saves 1 µs.

    It must then wait for that one itself. For `makes_room`, see `_keep_shared_memory`.
    """
    if 0 in grid:
        return
    card = card_of(device)
    # FP8 scales its dots by FMAs. Triton 3.9 warns that they are to be off unless asked for.
    options = {"launch_pdl": pdl and card.capability >= HOPPER, "enable_fp_fusion": True}
    token = _launching_on.set(card)
    try:
        if card.interpreted:
            _interpret(kernel, grid, arguments)
        elif _only_compiling.get():
            kernel.warmup(grid=grid, **arguments, **options)
        else:
            compiled = _run(kernel, grid, device, arguments | options)
            if compiled and makes_room and card.capability == HOPPER and math.prod(grid) <= _FEW_PROGRAMS:
                _keep_shared_memory(compiled.function)
            if watch := _watching.get():
                watch((compiled, grid, tuple(arguments[name] for name in kernel.arg_names)))
    except triton.OutOfResources as error:  # only a forced config gets this far
        raise LabkitError(
            f"config is refused: {kernel.__name__} needs {error.required:,} of {error.name}, and {error.limit:,} fit"
        ) from None
    finally:
        _launching_on.reset(token)


def _run(kernel: triton.JITFunction, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> Any:
    with torch.cuda.device(device):
        return kernel[grid](**arguments)


@cache
def _keep_shared_memory(function: int) -> None:
    """Ask the driver not to turn shared memory into L1 for this short kernel. A GEMM that starts early after it seems
    otherwise to crowd onto the other SMs: after the router's, that cost up to 5 µs.
    """
    ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(ctypes.c_void_p(function), _PREFERRED_CARVEOUT, 100)


def compile_side_by_side(call: Callable[[], None], x: torch.Tensor) -> None:
    """Compile the kernels that `call` would launch on the device of x, each in a thread, and launch none.

    A kernel that fails to compile is left to raise when it is launched.
    """

    def compile_only() -> None:
        _only_compiling.set(True)
        threads = ThreadPoolExecutor(initializer=_launching_on.set, initargs=(card_of(x.device),))
        with threads, torch.cuda.device_of(x), triton.AsyncCompileMode(threads, ignore_errors=True):
            call()

    # Triton's threads restore each other's warning filters, and would leave one behind.
    with warnings.catch_warnings(), _no_garbage_collection():
        copy_context().run(compile_only)  # in a context of its own, since an interrupt can leave Triton's mode on


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """In Python 3.11, `ast.parse` can fail if a collection lets another thread parse in the middle of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def watching_launches(watch: Watch) -> Iterator[None]:
    token = _watching.set(watch)
    try:
        yield
    finally:
        _watching.reset(token)
