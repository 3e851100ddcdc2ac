"""Compile the kernels that a call would launch on some card, with no GPU."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from labkit.kernels import launch, native_fp4

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


@contextmanager
def compiling_for(capability, sms=132):
    """Calls on CPU tensors compile their kernels into the list that this yields, and run nothing."""
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, grid, device, arguments):
        warmed = kernel.warmup(grid=grid, **arguments)
        # A launch waits for a kernel that another thread was given, and so raises if that one failed.
        compiled.append(warmed.result() if hasattr(warmed, "result") else warmed)

    launch.card_of.cache_clear()
    with ExitStack() as stack:
        card = launch.Card(capability, SHARED_MEMORY_KIB[capability] * 1024, sms)
        stack.enter_context(patch.object(launch, "INTERPRETER", card))
        stack.enter_context(patch.object(launch, "_run", compile_only))
        stack.enter_context(patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(patch.object(native_fp4, "_trusted", {torch.device("cpu"): True}))
        stack.callback(launch.card_of.cache_clear)
        yield compiled
