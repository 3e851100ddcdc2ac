"""Calls of the user's function, with whatever it raises kept as a result."""

import linecache
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...bench.timing import time
from ...errors import LabkitError
from ...formats.checks import FLOATS
from ...formats.plain import Plain
from ...formats.tensor import as_quantized
from ...layer import MoELayer
from ...records import Timing
from .cases import Case
from .interpreting import interpreted_launches

_LONGEST_MESSAGE = 300
_LIBRARIES = frozenset({"labkit", "torch", "triton", "numpy", *sys.stdlib_module_names})
_SIGNS_OF_TRITON_WITHOUT_A_GPU = ("0 active drivers", "cannot be accessed from Triton")


class Outcome(NamedTuple):
    status: str = ""  # if there is no result: "raised", "crashed" or "timed-out"
    problem: str = ""
    output: Tensor | None = None
    timing: Timing | None = None
    interpreted: bool = False


class Caller(Protocol):
    def run(self, index: int) -> Outcome: ...
    def time(self, index: int) -> Outcome: ...


@dataclass(frozen=True)
class Calls:
    """A function with its arguments. Running and timing take the index of a case."""

    fn: Callable[..., Any]
    w1: Any
    w2: Any
    inputs: list[tuple[Tensor, Tensor, Tensor]]  # x, topk_weights, topk_ids

    @classmethod
    def of(cls, fn: Callable[..., Any], layer: MoELayer, cases: list[Case]) -> "Calls":
        gate, up, down = (_as_given(layer, role) for role in ("gate", "up", "down"))
        joined = isinstance(gate, Tensor) and isinstance(up, Tensor) and gate.dtype == up.dtype
        w1 = torch.cat([gate, up], 1) if joined else (gate, up)
        # A copy, like the joined w1, so that a kernel that writes to its weights cannot move the reference.
        w2 = down.clone(memory_format=torch.contiguous_format) if isinstance(down, Tensor) else down
        return cls(fn, w1, w2, [(case.x, case.weights, layer._held_ids(case.ids)) for case in cases])

    def run(self, index: int) -> Outcome:
        x = self.inputs[index][0]
        launches = interpreted_launches()
        try:
            output = self._call(index)()
            _wait(x.device)
        except (Exception, SystemExit) as error:
            return _raised(error)
        if not isinstance(output, Tensor) or output.dtype not in (*FLOATS, torch.float64) or output.shape != x.shape:
            got = f"{output.dtype} of {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            return Outcome("raised", f"it returned {got}: expected a float tensor of {list(x.shape)}")
        if output.is_meta or output.layout != torch.strided:
            return Outcome("raised", "it returned a meta or sparse tensor: expected a dense one that holds values")
        # A copy, because the function may hand out the same buffer at its next call.
        return Outcome(output=output.detach().to("cpu", copy=True), interpreted=interpreted_launches() > launches)

    def time(self, index: int) -> Outcome:
        try:
            return Outcome(timing=time(self._call(index), device=self.inputs[index][0].device))
        except (Exception, SystemExit) as error:
            return _raised(error)

    def device_works(self) -> bool:
        """After an illegal access, a GPU fails every later call of the same process."""
        try:
            _wait(self.inputs[0][0].device)
        except RuntimeError:
            return False
        return True

    def _call(self, index: int) -> Callable[[], Any]:
        x, weights, ids = (each.clone() for each in self.inputs[index])  # some kernels work in place
        return torch.no_grad()(lambda: self.fn(x, self.w1, self.w2, weights, ids))


class InThisProcess(NamedTuple):
    calls: Calls

    def run(self, index: int) -> Outcome:
        return self._survived(self.calls.run(index))

    def time(self, index: int) -> Outcome:
        return self._survived(self.calls.time(index))

    def _survived(self, outcome: Outcome) -> Outcome:
        if outcome.status and not self.calls.device_works():
            raise LabkitError(
                f"fn left the GPU unusable in this process ({outcome.problem}): restart it, and pass isolate=True"
            )
        return outcome


def shortened(message: str) -> str:
    """Both ends are kept, since a compiler quotes the source first and gives its reason last."""
    line = " ".join(message.split())
    half = _LONGEST_MESSAGE // 2
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:half]} ... {line[-half:]}"


def _as_given(layer: MoELayer, role: str) -> Any:
    """Weights that have no scales reach the function as plain tensors."""
    weight = as_quantized(role, getattr(layer, role))
    return weight._encoding.codes if isinstance(weight._encoding, Plain) else weight


def _raised(error: BaseException) -> Outcome:
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    problem = shortened(message)
    if place := _users_line(error):
        problem += f" ({shortened(place)})"
    if any(sign in message for sign in _SIGNS_OF_TRITON_WITHOUT_A_GPU):
        problem += ". To run Triton kernels on CPU tensors, check them inside `with labkit.interpret():`."
    return Outcome("raised", problem)


def _users_line(error: BaseException) -> str:
    """The innermost one outside the libraries. Triton's interpreter keeps a kernel's own frames in the cause."""
    place = ""
    for each in filter(None, (error, error.__cause__)):
        for frame, line in traceback.walk_tb(each.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                source = linecache.getline(frame.f_code.co_filename, line).strip()
                place = f"in {frame.f_code.co_name}, line {line}: {source}".removesuffix(": ")
    return place


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
