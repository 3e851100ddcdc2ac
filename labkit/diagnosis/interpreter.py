"""`interpret`: the user's own Triton kernels on CPU tensors. Triton is imported only once it is entered."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import LabkitError
from ..kernels import why_not_triton

_depth = 0


@contextmanager
def interpret() -> Iterator[None]:
    """Within this context, a `@triton.jit` kernel that is launched on CPU tensors runs in Triton's interpreter.

    bfloat16 and FP8 compute and round as on a GPU, and a load or store outside the arguments raises. An autotuned
    kernel takes its first configuration. Launches on GPU tensors are left alone.
    """
    global _depth
    if obstacle := why_not_triton(torch.device("cpu")):
        raise LabkitError(f"interpret() cannot run here: {obstacle}")
    from .triton_patches import redirected

    with redirected():
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1


def is_interpreting() -> bool:
    return _depth > 0


def interpreted_launches() -> int:
    """How many there have been, labkit's own included. If that grows during a call, its time means nothing."""
    interpreter = sys.modules.get("labkit.kernels.interpreter")
    return 0 if interpreter is None else interpreter.launches
