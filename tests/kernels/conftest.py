"""Make the kernels' silent faults loud: scratch starts as poison, and the interpreter checks every address."""

import numpy
import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from labkit.kernels import entry_points, launch, replay

with torch.device("meta"):  # torch lists its tensor factories at their first such use, and must see the real ones
    torch.empty(0)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    entry_points._recordings.clear()  # which other weights would replay, past whatever a test has patched
    yield
    torch.cuda.empty_cache()  # parallel workers share the card


@pytest.fixture(autouse=True)
def _poisoned_scratch(monkeypatch, request):
    if request.node.get_closest_marker("clean_scratch"):
        return

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                return tensor.fill_(torch.nan)
            return tensor if tensor.dtype == torch.bool else tensor.fill_(torch.iinfo(tensor.dtype).max)

        return poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))


def _spans(argument):
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _spans(item)
    tensor = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    if isinstance(tensor, torch.Tensor) and tensor.numel():
        span = replay._span(tensor)
        yield span.start, span.stop - tensor.itemsize


@pytest.fixture(autouse=True)
def _checked_addresses(monkeypatch):
    spans = []
    interpret = launch._interpret

    def remembering(kernel, grid, arguments):
        spans[:] = _spans(list(arguments.values()))
        interpret(kernel, grid, arguments)

    def checking(access, mask_position):
        def checked(builder, *args, **kwargs):
            addresses = args[0].data[numpy.asarray(args[mask_position].data, bool)]
            inside = numpy.zeros(addresses.shape, bool)
            for first, last in spans:
                inside |= (addresses >= first) & (addresses <= last)
            assert inside.all(), "a kernel reached outside its arguments"
            return access(builder, *args, **kwargs)

        return checked

    monkeypatch.setattr(launch, "_interpret", remembering)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checking(InterpreterBuilder.create_masked_load, 1))
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checking(InterpreterBuilder.create_masked_store, 2))
