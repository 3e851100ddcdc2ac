"""Calls of the user's kernel, with whatever it raises kept as a result: in this process, or in another one."""

import faulthandler
import functools
import importlib
import linecache
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import psutil
import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from ..arguments import BadOutput, read_output
from ..bench import timing
from ..errors import LabkitError
from ..files import replacing
from ..formats.plain import Plain
from ..formats.tensor import as_quantized
from ..layer import MoELayer
from ..records import Timing
from ..spec import ROLES
from .cases import INVARIANTS, PLAIN_CALL, Arguments, Case, changing_inputs

TIMED_INPUTS = 256  # more than a timing has calls, so that no input comes twice

_LONGEST_MESSAGE = 300
_SIGN_OF_A_STRAY_ACCESS = "outside its tensors"
_LIBRARIES = frozenset({"labkit", "torch", "triton", "numpy", *sys.stdlib_module_names})
_SIGNS_OF_TRITON_WITHOUT_A_GPU = ("0 active drivers", "cannot be accessed from Triton")


class Outcome(NamedTuple):
    status: str = ""  # if there is no result: "raised", "refused", "crashed" or "timed-out"
    problem: str = ""
    output: Tensor | None = None
    timing: Timing | None = None
    timed_call: int = 0  # which of the `changing_inputs` gave the output
    interpreted: bool = False
    written: tuple[str, ...] = ()  # the arguments that it changed


@dataclass(frozen=True)
class Calls:
    """A function with its arguments. Running and timing take the index of a case."""

    fn: Callable[..., Any]
    w1: Any
    w2: Any
    cases: list[Case]  # whose ids count the experts in w1 and w2

    @classmethod
    def of(cls, fn: Callable[..., Any], layer: MoELayer, cases: list[Case]) -> "Calls":
        gate, up, down = (_as_given(layer, role) if role in layer.spec.roles else None for role in ROLES)
        w1 = _copied(up) if gate is None else (gate, up)
        if isinstance(gate, Tensor) and isinstance(up, Tensor) and gate.dtype == up.dtype:
            w1 = torch.cat([gate, up], 1)
        return cls(fn, w1, _copied(down), [case._replace(ids=layer._held_ids(case.ids)) for case in cases])

    @torch.no_grad()
    def run(self, index: int) -> Outcome:
        name, x, weights, ids = self.cases[index]
        invariant = INVARIANTS.get(name, PLAIN_CALL)
        given = Arguments(x, self.w1, self.w2, weights, ids)
        copies = given.with_rows(torch.clone, invariant.watched)
        launches = _interpreted_launches()
        try:
            output = invariant.call(self._checked, copies)
            _wait(x.device)
        except BadOutput as error:
            return Outcome("raised", str(error))
        except (Exception, SystemExit) as error:
            refused = invariant.may_refuse and _SIGN_OF_A_STRAY_ACCESS not in f"{error} {error.__cause__}"
            return _raised(error)._replace(status="refused" if refused else "raised")
        pairs = zip(Arguments._fields, given, copies, strict=True)
        return Outcome(
            output=output.detach().to("cpu", copy=True),  # the function may hand out the same buffer at its next call
            interpreted=_interpreted_launches() > launches,
            written=tuple(name for name, old, new in pairs if new is not old and not torch.equal(old, new)),
        )

    def time(self, index: int) -> Outcome:
        """Each call has other inputs, so that nothing can be cached. The last one's output is kept, to be judged."""
        _, x, weights, ids = self.cases[index]
        inputs, calls = changing_inputs(x, weights, ids, TIMED_INPUTS), count()
        last: list[Any] = []

        def call() -> Tensor:
            number = next(calls) % TIMED_INPUTS
            x, weights, ids = inputs[number]
            last[:] = number, self.fn(x, self.w1, self.w2, weights, ids)
            return last[1]

        try:
            timed = timing.time(call, device=x.device)
            return Outcome(output=read_output(last[1], x).to("cpu", copy=True), timing=timed, timed_call=last[0])
        except (Exception, SystemExit) as error:
            return _raised(error)

    def device_works(self) -> bool:
        """After an illegal access, a GPU fails every later call of the same process."""
        try:
            _wait(self.cases[0].x.device)
        except RuntimeError:
            return False
        return True

    def _checked(self, x: Tensor, *others: Any) -> Tensor:
        return read_output(self.fn(x, *others), x)


def _interpreted_launches() -> int:
    """labkit's own included. If that grows during a call, its time means nothing. Asking must not import Triton."""
    return getattr(sys.modules.get("labkit.kernels.interpreter"), "launches", 0)


class _InThisProcess(NamedTuple):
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


def _shortened(message: str) -> str:
    """Both ends are kept, since a compiler quotes the source first and gives its reason last."""
    line = " ".join(message.split())
    half = _LONGEST_MESSAGE // 2
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:half]} ... {line[-half:]}"


def _copied(weight: Any) -> Any:
    """So that a kernel that writes to its weights cannot move the reference."""
    return weight.clone(memory_format=torch.contiguous_format) if isinstance(weight, Tensor) else weight


def _as_given(layer: MoELayer, role: str) -> Any:
    """Weights that have no scales reach the function as plain tensors."""
    weight = as_quantized(role, getattr(layer, role))
    return weight._encoding.codes if isinstance(weight._encoding, Plain) else weight


def _raised(error: BaseException) -> Outcome:
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    problem = _shortened(message)
    if place := _users_line(error):
        problem += f" ({_shortened(place)})"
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


# `isolate=True`: a separate process, which is started again after a crash or a hang. multiprocessing would not do: a
# fork cannot use CUDA, and a spawn runs the user's script a second time.


_START_SECONDS = 300  # for imports and weights, which the kernel's own time limit should not pay for
_POLL_SECONDS = 0.01
_TIMING_CALLS = 10  # a slow call is made about this often in order to time it
_SIGN_OF_AN_UNREGISTERED_OPERATOR = "'_OpNamespace'"
_FOLDERS = re.compile(r'(?<=^File ").*[/\\]')


class _InAnotherProcess:
    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._log = folder / "log"
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, index: int) -> Outcome:
        return self._ask(f"run {index}", self._timeout)

    def time(self, index: int) -> Outcome:
        return self._ask(f"time {index}", _TIMING_CALLS * self._timeout)

    def stop(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        if process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        process.kill()
        process.communicate()
        (self._folder / _ANSWER).unlink(missing_ok=True)  # one that came too late must not pass for the next

    def _ask(self, request: str, seconds: float) -> Outcome:
        process = self._process or self._start()
        assert process.stdin is not None
        self._log.write_bytes(b"")
        with suppress(OSError):  # if it has died, waiting will say how
            process.stdin.write(f"{request}\n".encode())
        return _with_advice(self._wait(process, seconds))

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-u", "-m", __name__, str(self._folder)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with self._log.open("ab") as log:
            process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
        self._process = process
        if failure := self._wait(process, _START_SECONDS):
            problem = _with_advice(failure).problem
            raise LabkitError(f"isolate=True: fn could not be loaded in another process: {problem}")
        return process

    def _wait(self, process: "subprocess.Popen[bytes]", seconds: float) -> Outcome:
        answer = self._folder / _ANSWER
        deadline = time.monotonic() + seconds
        while not answer.exists():
            if (code := process.poll()) is not None:
                self.stop()
                return Outcome("crashed", _shortened(f"{_describe_exit(code)} {self._last_words()}"))
            if time.monotonic() > deadline:
                self.stop()
                return Outcome("timed-out", f"no result within {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        outcome, device_works = _read(answer)
        answer.unlink()
        if device_works:
            return outcome
        self.stop()
        return outcome._replace(status="crashed")

    def _last_words(self) -> str:
        """The innermost frame of a fatal signal's traceback, or else the last line that it printed."""
        lines = [line.strip() for line in self._log.read_text(errors="replace").splitlines() if line.strip()]
        for header, frame in pairwise(lines):
            if header.startswith("Current thread"):
                return _FOLDERS.sub("", frame)  # it goes into a summary that is made to be shared
        return lines[-1] if lines else ""


Caller = _InThisProcess | _InAnotherProcess


@contextmanager
def calling(calls: Calls, timeout: float | None) -> Iterator[Caller]:
    """Only another process can be held to a timeout."""
    if timeout is None:
        yield _InThisProcess(calls)
        return
    with TemporaryDirectory(prefix="labkit-") as name:
        folder = Path(name)
        try:
            _write((calls, getattr(sys.modules.get(_INTERPRETER), "depth", 0)), folder / _JOB)
        except Exception as error:  # pickling runs the user's own code, which may raise anything
            advice = "create what it cannot take along inside fn"
            raise LabkitError(f"isolate=True: fn cannot be sent to another process ({error}): {advice}") from None
        caller = _InAnotherProcess(folder, timeout)
        try:
            yield caller
        finally:
            caller.stop()


def _with_advice(outcome: Outcome) -> Outcome:
    if _SIGN_OF_AN_UNREGISTERED_OPERATOR not in outcome.problem:
        return outcome
    advice = "The other process has only what fn refers to: inside fn, import or load what registers that operator."
    return outcome._replace(problem=f"{outcome.problem}. {advice}")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code}."
    return f"the process died: {signal.strsignal(-code) or f'signal {-code}'}."


# The other process. It takes a request from each line of its input, and answers in a file.


_INTERPRETER = "labkit.diagnosis.interpreter"  # which imports Triton
_JOB = "job"
_ANSWER = "answer"


def _listen(requests: "SimpleQueue[str]", descriptor: int) -> None:
    """The input ends when the parent does, however that died. A hung kernel must not outlive it."""
    for line in os.fdopen(descriptor):
        requests.put(line)
    os._exit(0)


def _serve(folder: Path) -> None:
    faulthandler.enable()
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, os.dup(sys.stdin.fileno())), daemon=True).start()
    calls, interpreting = _read(folder / _JOB)
    _write((None, True), folder / _ANSWER)
    with importlib.import_module(_INTERPRETER).interpret() if interpreting else nullcontext():
        while True:
            action, index = requests.get().split()
            outcome = getattr(calls, action)(int(index))
            _write((outcome, calls.device_works()), folder / _ANSWER)


# Sending a function and its tensors there, also if it was defined in a notebook.


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_kernel(obj):
            return _reduce_kernel(obj)
        if isinstance(obj, OpOverload | OpOverloadPacket):
            return _find_operator, (str(obj),)
        if isinstance(obj, type(torch.ops.aten)):
            return _find_operator, (obj.name,)
        # cloudpickle knows only plain modules, and torch.ops and torch.backends are of subclasses.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)
        # It would be looked up by name, and the other process has not run the notebook.
        if isinstance(obj, functools._lru_cache_wrapper) and obj.__module__ == "__main__":
            return _cache_again, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _find_operator(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _cache_again(function: FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _is_kernel(obj: object) -> bool:
    triton = sys.modules.get("triton")
    return triton is not None and isinstance(obj, triton.runtime.jit.JITCallable)


def _reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    """A kernel holds locks and compiled code, so it is imported there, or else made again from its source."""
    function = kernel.fn
    module = sys.modules.get(function.__module__)
    if function.__module__ != "__main__" and getattr(module, function.__name__, None) is kernel:
        return getattr, (module, function.__name__)
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {name: getattr(kernel, name) for name in names if hasattr(kernel, name)}
    return _jit_again, (type(kernel), function, linecache.getlines(function.__code__.co_filename), options)


def _jit_again(kind: type, function: FunctionType, source: list[str], options: dict[str, Any]) -> Any:
    """Triton reads a kernel's source, and a notebook's cell is in no file."""
    filename = function.__code__.co_filename
    linecache.cache[filename] = (sum(map(len, source)), None, source, filename)
    return kind(function, **options)


def _write(value: object, path: Path) -> None:
    """Through torch, since plain pickle cannot load FP8 tensors. The file appears whole, or not at all."""
    pickler: Any = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler, dump=pickle.dump)
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(value, file, pickle_module=pickler, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _read(path: Path) -> Any:
    """Only for what `_write` has just put in a private folder."""
    return torch.load(path, weights_only=False)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
