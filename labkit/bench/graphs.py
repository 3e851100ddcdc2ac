"""Capturing a call in a CUDA graph, and leaving the GPU usable when that fails."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

# After a capture breaks, torch 2.11's pinned allocator still points at its graph, so that must outlive it.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class NotCapturable(Exception):
    """The message says why."""


class NoGpuWork(Exception):
    """The call launched nothing."""


def rehearse(fn: Callable[[], object]) -> None:
    """Run fn on the capturing stream, so that libraries set up their workspaces there, and watch for host syncs.

    Finding a sync this way is free, where finding it during a capture breaks the capture.
    """
    torch.cuda.synchronize()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"), torch.cuda.stream(_stream(torch.cuda.current_device())):
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn()
        except RuntimeError as error:
            raise NotCapturable(_first_line(error)) from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()


def capture(fn: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this restores the stream, the allocator and the random generator after a failure."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a capture cannot reuse or free what is cached
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        torch.cuda.stream(_stream(torch.cuda.current_device())),
    ):
        graph.capture_begin(pool=pool)
        try:
            try:
                fn()
            finally:
                _end_capture(graph, pool)
        except Exception as error:
            raise NotCapturable(_first_line(error.__context__ or error)) from None
    if any("is empty" in str(warning.message) for warning in caught):
        raise NoGpuWork
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _broken_graphs.append(graph)
        with suppress(RuntimeError):  # newer releases of torch have done this already
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # The random generator refuses to work until it has seen a capture end well.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        torch.zeros(1, device="cuda")
        empty.capture_end()
        raise


@cache
def _stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
