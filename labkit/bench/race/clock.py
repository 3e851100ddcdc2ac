"""The race's two clocks: GPU time from a CUDA graph, and wall time without one."""

from collections.abc import Callable
from time import sleep
from typing import Protocol

import torch
from torch import Tensor

from ..graphs import NotCapturable, capture, rehearse
from ..timing import wall_us

_REST_S = 0.02  # so that every contender starts from the same power state


class Clock(Protocol):
    """For one contender's calls on one shape."""

    output: Tensor  # of the calls as they are timed
    captured: bool

    def gpu_us(self) -> float: ...
    def eager_us(self) -> float: ...


class CudaClock:
    def __init__(self, calls: Callable[[], Tensor]) -> None:
        self._calls = calls
        self._call()  # compiles and tunes, which a capture would not allow
        try:
            rehearse(self._call)
            self._timed = capture(self._call).replay
            self.captured = True
        except NotCapturable:
            self._timed = self._call
            self.captured = False
        self._timed()

    def _call(self) -> None:
        self.output = self._calls()

    def gpu_us(self) -> float:
        sleep(_REST_S)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if self.captured:
            self._timed()  # keeps the card busy while the timed replay is queued
        start.record()
        self._timed()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def eager_us(self) -> float:
        sleep(_REST_S)
        return wall_us(self._calls, self.output.device)
