"""Calls in a separate process, which is started again after a crash or a hang.

multiprocessing would not do: a fork cannot use CUDA, and a spawn runs the user's script a second time.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ...errors import LabkitError
from . import shipping, worker
from .calling import Calls, Outcome, shortened
from .interpreting import is_interpreting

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
        (self._folder / worker.ANSWER).unlink(missing_ok=True)  # one that came too late must not pass for the next

    def _ask(self, request: str, seconds: float) -> Outcome:
        process = self._process or self._start()
        assert process.stdin is not None
        self._log.write_bytes(b"")
        with suppress(OSError):  # if it has died, waiting will say how
            process.stdin.write(f"{request}\n".encode())
        return _with_advice(self._wait(process, seconds))

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-u", "-m", worker.__name__, str(self._folder)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with self._log.open("ab") as log:
            process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
        self._process = process
        if failure := self._wait(process, _START_SECONDS):
            problem = _with_advice(failure).problem
            raise LabkitError(f"isolate=True: fn could not be loaded in another process: {problem}")
        return process

    def _wait(self, process: "subprocess.Popen[bytes]", seconds: float) -> Outcome:
        answer = self._folder / worker.ANSWER
        deadline = time.monotonic() + seconds
        while not answer.exists():
            if (code := process.poll()) is not None:
                self.stop()
                return Outcome("crashed", shortened(f"{_describe_exit(code)} {self._last_words()}"))
            if time.monotonic() > deadline:
                self.stop()
                return Outcome("timed-out", f"no result within {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        outcome, device_works = shipping.read(answer)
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


@contextmanager
def isolated(calls: Calls, timeout: float) -> Iterator[_InAnotherProcess]:
    with TemporaryDirectory(prefix="labkit-") as name:
        folder = Path(name)
        try:
            shipping.write((calls, is_interpreting()), folder / worker.JOB)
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
