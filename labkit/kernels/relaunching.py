"""One launch, made again with other addresses. It calls the C function under Triton 3.6's launcher.

The Python above that function takes longer than the launch itself, above all in encoding TMA descriptors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import getclosurevars
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from triton.backends.nvidia.driver import make_tensordesc_arg

_STREAM = 3  # its place among the C function's arguments


class Address(NamedTuple):
    buffer: int  # which of the addresses that each repeat is given
    offset: int


Locate = Callable[[Tensor], Address]


class Relaunch:
    """Its arguments are overwritten in place, so one thread at a time may run it."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], arguments: tuple, locate: Locate) -> None:
        launcher = kernel.run
        self._launch = launcher.launch
        self._pointers: list[tuple[list, int, int, int]] = []
        self._descriptors: list[tuple[int, Callable[[int], Any], int, int]] = []
        self._arguments = [
            *(*grid, 1, 1)[:3],
            None,  # the stream
            kernel.function,
            launcher.launch_cooperative_grid,
            launcher.launch_pdl,
            *(None, None),  # scratch of Triton's own, which no kernel here asks for
            kernel.packed_metadata,
            *(None, None, None),  # a profiler's metadata, and its hooks before and after
        ]
        for argument in arguments:
            if hasattr(argument, "block_shape"):  # a TensorDescriptor, Triton's or Gluon's
                self._launch = getclosurevars(launcher.launch).nonlocals["launcher"]
                self._add_descriptor(argument, kernel.metadata.tensordesc_meta[len(self._descriptors)], locate)
            else:
                self._add(argument, self._arguments, locate)
        self._kernel = kernel  # which owns the function

    def run(self, addresses: Sequence[int], stream: int) -> None:
        for holder, place, buffer, offset in self._pointers:
            holder[place] = addresses[buffer] + offset
        for place, encode, buffer, offset in self._descriptors:
            self._arguments[place] = encode(addresses[buffer] + offset)
        self._arguments[_STREAM] = stream
        self._launch(*self._arguments)

    def _add(self, argument: Any, holder: list, locate: Locate) -> None:
        if isinstance(argument, Tensor):
            self._pointers.append((holder, len(holder), *locate(argument)))
            holder.append(None)
        elif isinstance(argument, tuple):
            holder.append([])
            for item in argument:
                self._add(item, holder[-1], locate)
        else:
            holder.append(argument)

    def _add_descriptor(self, descriptor: Any, metadata: Any, locate: Locate) -> None:
        form = {"shape": descriptor.shape, "strides": descriptor.strides, "padding": descriptor.padding}

        @lru_cache(maxsize=8)
        def encode(address: int) -> Any:
            base = SimpleNamespace(data_ptr=lambda: address)
            return make_tensordesc_arg(SimpleNamespace(base=base, **form), metadata)[0]

        self._descriptors.append((len(self._arguments), encode, *locate(descriptor.base)))
        self._arguments += make_tensordesc_arg(descriptor, metadata)
