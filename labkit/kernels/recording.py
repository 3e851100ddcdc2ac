"""A call written down as allocations and launches, with each address reduced to the buffer that it points into."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.tools.tensor_descriptor import TensorDescriptor

from .launching import watching_launches

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty)
_SCRATCH_ALIGNMENT = 512  # as torch's allocator gives
# A repeat holds all its scratch at once. Past this much, the GPU takes longer than the host anyway.
_MOST_SCRATCH_BYTES = 2**29

# From the addresses of a call's tensors, then its result's and its scratch's, to an argument of a launch.
Filler = Callable[[Sequence[int]], Any]
_RESULT, _SCRATCH = -2, -1


class _Launch(NamedTuple):
    kernel: Any  # compiled
    grid: tuple[int, int, int]
    arguments: Filler


class Recording(NamedTuple):
    launches: list[_Launch]
    scratch_bytes: int
    result_shape: torch.Size
    result_dtype: torch.dtype
    device: torch.device

    def repeat(self, tensors: Sequence[Tensor]) -> Tensor:
        result = torch.empty(self.result_shape, dtype=self.result_dtype, device=self.device)
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
        addresses = [tensor.data_ptr() for tensor in (*tensors, result, scratch)]
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        no_profiler = (None, None, None)  # the launch's metadata, and the hooks before and after it
        for kernel, grid, arguments in self.launches:
            kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, *no_profiler, *arguments(addresses))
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

    launches = []
    for kernel, grid, arguments in watcher.launches:
        x, y, z = (*grid, 1, 1)[:3]
        launches.append(_Launch(kernel, (x, y, z), _as_filler(_template(arguments, bases))))
    return result, Recording(launches, scratch_bytes, result.shape, result.dtype, result.device)


class _Changing(NamedTuple):
    fill: Filler


class _Descriptor(NamedTuple):
    """What Triton's launcher reads of a TensorDescriptor, without holding on to the tensor."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    padding: str

    @property
    def base(self) -> "_Descriptor":
        return self

    def data_ptr(self) -> int:
        return self.address


def _template(argument: Any, bases: dict[int, tuple[int, int]]) -> Any:
    """The argument with addresses for tensors; or `_Changing`, if one of those differs from call to call."""
    if isinstance(argument, Tensor):
        if _storage(argument) not in bases:  # a part of a quantized weight, which the call's signature pins down
            return argument.data_ptr()
        place, replaced = bases[_storage(argument)]
        offset = argument.data_ptr() - replaced
        return _Changing(lambda addresses: addresses[place] + offset)
    if isinstance(argument, TensorDescriptor):
        address = _as_filler(_template(argument.base, bases))
        rest = (argument.shape, argument.strides, argument.padding)
        return _Changing(lambda addresses: _Descriptor(address(addresses), *rest))
    if not isinstance(argument, tuple):
        return argument
    items = [_template(item, bases) for item in argument]
    changing = [(place, item.fill) for place, item in enumerate(items) if isinstance(item, _Changing)]

    def fill(addresses: Sequence[int]) -> tuple:
        filled = items.copy()
        for place, fill_item in changing:
            filled[place] = fill_item(addresses)
        return tuple(filled)

    return _Changing(fill) if changing else tuple(items)


def _as_filler(template: Any) -> Filler:
    return template.fill if isinstance(template, _Changing) else lambda addresses: template


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
