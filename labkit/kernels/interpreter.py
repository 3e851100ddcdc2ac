"""Triton's interpreter, for one launch at a time and beside GPU launches in the same process."""

import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy
import triton

# Triton's first launch imports Gluon, which copies names from triton.language. It must not get the interpreter's.
import triton.experimental.gluon.language
import triton.language as tl

interpreter_lock = threading.RLock()  # the interpreter works by patching triton.language
launches = 0  # so that a caller can tell that a time it took was the interpreter's


def run_interpreted(kernel: triton.JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    global launches
    launches += 1
    with _interpreting(), numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NaN is a value like any other to a kernel
        _interpreted(kernel.fn)[grid](**arguments)


@cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Make jitted functions callable as Python, for one launch.

    TRITON_INTERPRET would do so for the whole process, and only if it were set before Triton's first import.
    """
    from triton.runtime.interpreter import InterpreterBuilder, _patch_lang, interpreter_builder

    def call(function: triton.JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with interpreter_lock, ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        # Compiled code wraps every constant. Here some stay Python integers, which need these to meet a wrapped one.
        for name, operation in (("__rmod__", operator.mod), ("__rlshift__", operator.lshift)):
            stack.enter_context(patch.object(tl.constexpr, name, _reflected(operation), create=True))
        stack.enter_context(
            patch.object(InterpreterBuilder, "create_splat", _keeping_bools(InterpreterBuilder.create_splat))
        )
        # It would repeat every integer sum in 64 bits, for an assertion that is off. That is a third of its time.
        unsanitized = replace(interpreter_builder.options, sanitize_overflow=False)
        stack.enter_context(patch.object(interpreter_builder, "options", unsanitized))
        # The launch patches the names that our kernels use. Triton's own helpers, such as this one, use others.
        stack.callback(_patch_lang(tl.zeros.fn).restore)
        yield


def _reflected(operation: Callable[[int, int], int]) -> Callable[[tl.constexpr, int], int]:
    return lambda right, left: operation(left, right.value)


def _keeping_bools(splat: Callable[..., Any]) -> Callable[..., Any]:
    """A scalar comparison is spread over a block in its operands' dtype, which Triton 3.9 then refuses as a mask."""

    def mended(builder: Any, block_type: Any, scalar: Any) -> Any:
        block = splat(builder, block_type, scalar)
        if scalar.data.dtype == bool:
            block.data = block.data.astype(bool)
        return block

    return mended
