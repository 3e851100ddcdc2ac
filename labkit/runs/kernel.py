"""One Jupyter kernel of the calling interpreter, which is gone when its block ends."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import cast

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner
from jupyter_core.utils import ensure_event_loop, run_sync

_LONGEST_SOCKET_PATH = 100  # the system's limit is 104 or 108 bytes, and the manager appends "-1" to "-5"


@dataclass
class Kernel:
    manager: AsyncKernelManager
    process: Popen
    log: Path
    was_stopped: bool = False

    def kill(self) -> None:
        """The kernel leads a process group, so whatever its cells started goes with it."""
        if os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            last_words = self.log.read_text(errors="replace").strip().splitlines()[-1:] if code else []
            return ": ".join([f"the kernel exited with code {code}", *last_words])
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return f"the kernel died of signal {-code} ({signal.strsignal(-code)}){hint}"


@contextmanager
def start_kernel(import_from: Path, variables: dict[str, str], should_stop: Callable[[], bool]) -> Iterator[Kernel]:
    """Kills the kernel as soon as `should_stop()`: unlike an interrupt, that also ends a call stuck in native code."""
    # Jupyter's blocking calls make an event loop for the thread, and never close it.
    with closing(ensure_event_loop()), TemporaryDirectory(prefix="labkit-") as folder:
        kernel = _launch(Path(folder), import_from, variables)
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                if should_stop():
                    kernel.was_stopped = True
                    kernel.kill()
                    return

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield kernel
        finally:
            done.set()
            watcher.join()
            kernel.kill()
            kernel.process.wait()
            run_sync(_cancel_leftover_tasks)()


async def _cancel_leftover_tasks() -> None:
    """After an error nbclient leaves tasks polling the kernel. Closing the loop on them would print a warning."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _launch(folder: Path, import_from: Path, variables: dict[str, str]) -> Kernel:
    manager = AsyncKernelManager(
        kernel_name="python3",
        # With no folders to search, no installed "python3" can stand in for this interpreter.
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        connection_file=str(folder / "kernel.json"),
    )
    sockets = folder / "socket"
    if os.name == "posix" and len(bytes(sockets)) <= _LONGEST_SOCKET_PATH:
        # Unlike ports, these are private and cannot collide with another run's.
        manager.transport = "ipc"
        manager.ip = str(sockets)

    arguments = [
        "--HistoryManager.hist_file=:memory:",
        # As in JupyterLab, a notebook can import the modules beside it.
        f"--IPKernelApp.code_to_run=__import__('sys').path.append({str(import_from)!r})",
    ]
    # Servers often set MPLBACKEND=Agg, under which a notebook shows no plot.
    inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    # Nobody sees a download's progress bar here, and it would stand in the report at 0%.
    environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | inherited | variables
    log = folder / "kernel.log"
    with log.open("wb") as stream:
        run_sync(manager.start_kernel)(extra_arguments=arguments, env=environment, stdout=stream, stderr=stream)
    process = cast(LocalProvisioner, manager.provisioner).process
    return Kernel(manager, cast(Popen, process), log)
