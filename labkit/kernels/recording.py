"""A call written down as allocations and launches, with each address reduced to the buffer that it points into."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .launching import watching_launches
from .relaunching import Address, Relaunch

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty)
_SCRATCH_ALIGNMENT = 512  # as torch's allocator gives
# A repeat holds all its scratch at once. Past this much, the GPU takes longer than the host anyway.
_MOST_SCRATCH_BYTES = 2**29

# The buffers that follow a call's own tensors. Quantized weights lie where the call's signature pins them down.
_RESULT, _SCRATCH, _FROM_ZERO = -3, -2, -1


class Recording(NamedTuple):
    launches: list[Relaunch]
    scratch_bytes: int
    result_shape: torch.Size
    result_dtype: torch.dtype
    device: torch.device
    lock: Lock

    def repeat(self, tensors: Sequence[Tensor]) -> Tensor:
        result = torch.empty(self.result_shape, dtype=self.result_dtype, device=self.device)
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
        addresses = [*map(Tensor.data_ptr, tensors), result.data_ptr(), scratch.data_ptr(), 0]
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        with self.lock:
            for launch in self.launches:
                launch.run(addresses, stream)
        return result


class _Watcher(TorchDispatchMode):
    """Sees every torch operation. A call can be repeated only if each is an allocation or a view."""

    def __init__(self) -> None:
        super().__init__()
        self.repeatable = True
        self.allocations: list[Tensor] = []  # kept alive, so that no two have the same address
        self.launches: list[tuple[Any, tuple[int, ...], tuple]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _ALLOCATIONS:
            self.allocations.append(result)
        elif not (func.is_view and isinstance(result, Tensor) and _storage(result) == _storage(args[0])):
            self.repeatable = False
        if not self.repeatable or sum(each.nbytes for each in self.allocations) > _MOST_SCRATCH_BYTES:
            self.repeatable = False
            self.allocations.clear()
            self.launches.clear()
        return result


def record(call: Callable[[], Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, Recording | None]:
    """Make the call, whose tensors these are. There is no recording if it did more than allocate and launch."""
    with _Watcher() as watcher, watching_launches(watcher.launches.append):
        result = call()
    scratch = [each for each in watcher.allocations if _storage(each) != _storage(result)]
    result_is_one_allocation = len(scratch) == len(watcher.allocations) - 1 and result.is_contiguous()
    if not (watcher.repeatable and watcher.launches and result_is_one_allocation):
        return result, None

    # For each storage: which of a repeat's addresses stands in for it, and the address that that one replaces.
    bases = {_storage(tensor): (place, tensor.data_ptr()) for place, tensor in enumerate(tensors)}
    bases[_storage(result)] = (_RESULT, result.data_ptr())
    scratch_bytes = 0
    for buffer in scratch:
        bases[_storage(buffer)] = (_SCRATCH, buffer.data_ptr() - scratch_bytes)
        scratch_bytes += triton.cdiv(buffer.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

    def locate(tensor: Tensor) -> Address:
        buffer, replaced = bases.get(_storage(tensor), (_FROM_ZERO, 0))
        return Address(buffer, tensor.data_ptr() - replaced)

    launches = [Relaunch(kernel, grid, arguments, locate) for kernel, grid, arguments in watcher.launches]
    return result, Recording(launches, scratch_bytes, result.shape, result.dtype, result.device, Lock())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
