"""The separate process of `isolate=True`. It takes a request from each line of its input, and answers in a file."""

import faulthandler
import os
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from queue import SimpleQueue

from . import shipping
from .interpreting import interpret

JOB = "job"
ANSWER = "answer"


def _listen(requests: "SimpleQueue[str]", descriptor: int) -> None:
    """The input ends when the parent does, however that died. A hung kernel must not outlive it."""
    for line in os.fdopen(descriptor):
        requests.put(line)
    os._exit(0)


def _serve(folder: Path) -> None:
    faulthandler.enable()
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, os.dup(sys.stdin.fileno())), daemon=True).start()
    calls, interpreting = shipping.read(folder / JOB)
    shipping.write((None, True), folder / ANSWER)
    with interpret() if interpreting else nullcontext():
        while True:
            action, index = requests.get().split()
            outcome = getattr(calls, action)(int(index))
            shipping.write((outcome, calls.device_works()), folder / ANSWER)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
