"""A call written down as allocations and launches, with each address reduced to the buffer that it points into.

A replay calls the C function under Triton's launcher. The Python above that function takes longer than the launch
itself, above all in encoding TMA descriptors.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations
from threading import Lock
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .launch import watching_launches
from .triton_compat import STREAM, descriptor_encoder, launcher_of

Results = Tensor | Sequence[Tensor]

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty)
_SCRATCH_ALIGNMENT = 512  # as torch's allocator gives
# A replay holds all of a call's buffers at once, which would undo the chunks of a long input. The largest is not
# counted, since any call holds that one, and working a call out takes the host longer than the GPU takes to fill it.
_MOST_EXTRA_BYTES = 2**29

_SCRATCH = -1  # the buffer that follows a call's tensors and its results


class _Address(NamedTuple):
    buffer: int  # which of the addresses that each replay is given
    offset: int


_Locate = Callable[[Tensor], _Address]


class _Launch:
    """Its arguments are overwritten in place, so one thread at a time may run it."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], arguments: tuple, locate: _Locate) -> None:
        self._kernel = kernel  # which owns the code
        self._function, self._arguments, self._own = launcher_of(kernel, grid)
        self._pointers: list[tuple[list, int, int, int]] = []
        self._descriptors: list[tuple[slice, Callable[[int], list], int, int]] = []
        for argument in arguments:
            if hasattr(argument, "block_shape"):  # a TensorDescriptor, Triton's or Gluon's
                self._add_descriptor(argument, kernel.metadata.tensordesc_meta[len(self._descriptors)], locate)
            else:
                self._add(argument, self._own, locate)

    def run(self, addresses: Sequence[int], stream: int) -> None:
        for holder, place, buffer, offset in self._pointers:
            holder[place] = addresses[buffer] + offset
        for places, encode, buffer, offset in self._descriptors:
            self._own[places] = encode(addresses[buffer] + offset)
        self._arguments[STREAM] = stream
        self._function(*self._arguments)

    def _add(self, argument: Any, holder: list, locate: _Locate) -> None:
        if isinstance(argument, Tensor):
            self._pointers.append((holder, len(holder), *locate(argument)))
            holder.append(None)
        elif isinstance(argument, tuple):
            holder.append([])
            for item in argument:
                self._add(item, holder[-1], locate)
        else:
            holder.append(argument)

    def _add_descriptor(self, descriptor: Any, metadata: Any, locate: _Locate) -> None:
        # The layers of a model share one recording, and each has weights of its own.
        encode = lru_cache(maxsize=256)(descriptor_encoder(descriptor, metadata))
        first = len(self._own)
        self._own += encode(descriptor.base.data_ptr())
        self._descriptors.append((slice(first, len(self._own)), encode, *locate(descriptor.base)))


class Recording(NamedTuple):
    launches: list[_Launch]
    results: list[tuple[torch.Size, torch.dtype]]
    gives_one_tensor: bool
    scratch_bytes: int
    # Two of the call's tensors that overlap in memory, and their distance. A launch could have meant either.
    aliases: list[tuple[int, int, int]]
    device: torch.device
    lock: Lock

    def suits(self, given: Sequence[int]) -> bool:
        return all(given[i] - given[j] == distance for i, j, distance in self.aliases)

    def replay(self, given: Sequence[int]) -> Results:
        """On the tensors at these addresses."""
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self.results]
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device)
        addresses = [*given, *map(Tensor.data_ptr, results), scratch.data_ptr()]
        stream = triton.runtime.driver.active.get_current_stream(self.device.index)
        with self.lock:
            for launch in self.launches:
                launch.run(addresses, stream)
        return results[0] if self.gives_one_tensor else tuple(results)


class _Watcher(TorchDispatchMode):
    """Sees every torch operation. A call can be replayed only if each is an allocation or a view."""

    def __init__(self) -> None:
        super().__init__()
        self.replayable = True
        self.allocations: list[Tensor] = []  # kept alive, so that no two have the same address
        self.launches: list[tuple[Any, tuple[int, ...], tuple]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _ALLOCATIONS:
            return self._allocate(func, args, kwargs or {})
        result = func(*args, **kwargs or {})
        if not (func.is_view and all(_storage(view) == _storage(args[0]) for view in _listed(result))):
            self._give_up()
        return result

    def watch(self, launch: tuple[Any, tuple[int, ...], tuple]) -> None:
        if self.replayable:
            self.launches.append(launch)

    def _allocate(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """The limit is checked first, so that the new buffer can take the memory of those that are let go."""
        sizes = [_bytes_to_allocate(args, kwargs), *(each.nbytes for each in self.allocations)]
        if sum(sizes) - max(sizes) > _MOST_EXTRA_BYTES:
            self._give_up()
        buffer = func(*args, **kwargs)
        if self.replayable:
            self.allocations.append(buffer)
        return buffer

    def _give_up(self) -> None:
        self.replayable = False
        self.allocations.clear()
        self.launches.clear()


def _bytes_to_allocate(args: Any, kwargs: Any) -> int:
    """By `empty(size)` or `tensor.new_empty(size)`."""
    *like, size = args
    dtype = kwargs.get("dtype") or (like[0].dtype if like else torch.get_default_dtype())
    return math.prod(size) * dtype.itemsize


def record(call: Callable[[], Results], tensors: Sequence[Tensor]) -> tuple[Results, Recording | None]:
    """Make the call, all of whose tensors these are. There is no recording if it did more than allocate and launch."""
    with _Watcher() as watcher, watching_launches(watcher.watch):
        returned = call()
    results = _listed(returned)
    scratch = [each for each in watcher.allocations if _storage(each) not in map(_storage, results)]
    one_allocation_each = len(scratch) + len(results) == len(watcher.allocations)
    if not (
        watcher.replayable and watcher.launches and one_allocation_each and all(map(Tensor.is_contiguous, results))
    ):
        return returned, None

    # The memory of each tensor, and where that starts in a replay.
    homes = [(_span(tensor), _Address(place, 0)) for place, tensor in enumerate([*tensors, *results])]
    aliases = [
        (i, j, first.start - second.start)
        for (first, (i, _)), (second, (j, _)) in combinations(homes[: len(tensors)], 2)
        if first.start in second or second.start in first
    ]
    scratch_bytes = 0
    for buffer in scratch:
        homes.append((_span(buffer), _Address(_SCRATCH, scratch_bytes)))
        scratch_bytes += triton.cdiv(buffer.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

    def locate(tensor: Tensor) -> _Address:
        if tensor.numel() == 0:
            return _Address(_SCRATCH, 0)
        address = tensor.data_ptr()
        span, home = next(each for each in homes if address in each[0])
        return _Address(home.buffer, home.offset + address - span.start)

    return returned, Recording(
        launches=[_Launch(kernel, grid, arguments, locate) for kernel, grid, arguments in watcher.launches],
        results=[(each.shape, each.dtype) for each in results],
        gives_one_tensor=isinstance(returned, Tensor),
        scratch_bytes=scratch_bytes,
        aliases=aliases,
        device=results[0].device,
        lock=Lock(),
    )


def _listed(results: Results) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _span(tensor: Tensor) -> range:
    """The addresses from its first value to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * (tensor.numel() > 0))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
