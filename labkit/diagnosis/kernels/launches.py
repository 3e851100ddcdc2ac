"""Sends launches on CPU tensors to the interpreter, and keeps them inside their arguments."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy
import triton
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder

from ...kernels.interpreter import interpreter_lock, run_interpreted
from .mends import mended

_MASK_POSITIONS = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


@contextmanager
def redirected() -> Iterator[None]:
    launch, tune = triton.JITFunction.run, Autotuner.run

    def run(kernel: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _on_cpu(args, kwargs):
            return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            _interpret(kernel, grid, args, kwargs)
        return None

    def run_untuned(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        if _on_cpu(args, kwargs):
            tuner = copy.copy(tuner)  # so that a later launch on a GPU is still tuned
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            tuner.configs = list(tuner.prune_configs(kwargs))[:1]
        return tune(tuner, *args, **kwargs)

    with patch.object(triton.JITFunction, "run", run), patch.object(Autotuner, "run", run_untuned):
        yield


def _interpret(kernel: triton.JITFunction, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # The other keywords, such as num_warps, are for the compiler.
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    sizes = tuple(map(int, grid(arguments) if callable(grid) else grid))
    with interpreter_lock, mended(), _fenced(list(_tensors(list(arguments.values())))):
        run_interpreted(kernel, sizes, arguments)


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _tensors(item)
    tensor = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)  # a descriptor's
    if isinstance(tensor, Tensor):
        yield tensor


def _on_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return {tensor.device.type for tensor in _tensors([*args, *kwargs.values()])} == {"cpu"}


@contextmanager
def _fenced(tensors: list[Tensor]) -> Iterator[None]:
    """The interpreter follows raw pointers, so a stray one would corrupt or end the user's process."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def checking(access: Callable[..., Any], pointers: int, mask: int) -> Callable[..., Any]:
        def checked(builder: InterpreterBuilder, *args: Any, **kwargs: Any) -> Any:
            stray = args[pointers].data[numpy.broadcast_to(args[mask].data, args[pointers].data.shape).astype(bool)]
            for start, end in spans:
                stray = stray[(stray < start) | (stray >= end)]
            if stray.size:
                raise IndexError(f"program {builder.grid_idx} reaches outside its tensors: is a mask missing?")
            return access(builder, *args, **kwargs)

        return checked

    from_integer = InterpreterBuilder.create_int_to_ptr

    def unfenced(*args: Any) -> Any:
        spans.append((1, 2**63))  # a table of addresses may point at any tensor
        return from_integer(*args)

    with ExitStack() as stack:
        stack.enter_context(patch.object(InterpreterBuilder, "create_int_to_ptr", unfenced))
        for name, positions in _MASK_POSITIONS.items():
            access = checking(getattr(InterpreterBuilder, name), *positions)
            stack.enter_context(patch.object(InterpreterBuilder, name, access))
        yield
