"""Executing one job with papermill, in a kernel of the calling interpreter that is gone when the job ends."""

import asyncio
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import cast

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner
from jupyter_core.utils import ensure_event_loop, run_sync
from nbformat import NotebookNode, ValidationError, from_dict
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from .metrics import describe_machine, visible_gpus
from .plan import Job, typed_name
from .privacy import shareable
from .results import Ending, Run, Status, join_streams

GpuSlot = dict[str, str]  # the environment variables that keep a run to its part of the machine
Interruption = Callable[[], str]  # why runs must stop now; empty for as long as they may go on
Progress = Callable[[float], None]

# The libraries log what a run's status and message already say.
_SILENT = logging.Logger("labkit.silent", logging.CRITICAL)
_LONGEST_SOCKET_PATH = 100  # the system's limit is 104 or 108 bytes, and the manager appends "-1" to "-5"


def find_slots(wanted: int) -> list[GpuSlot]:
    """Any notebook may time something, so no two share a GPU: there may be fewer slots than wanted."""
    gpus = visible_gpus()
    count = min(wanted, len(gpus) or wanted)
    if count == 1:
        return [{}]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))}
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]] or [threads] * count


def execute(job: Job, slot: GpuSlot, timeout: float | None, interruption: Interruption, on_progress: Progress) -> Run:
    """Whatever the notebook does, this returns a run with the outputs made so far."""
    if reason := interruption():
        return unstarted(job, Ending(status=Status.INCOMPLETE, message=reason))
    started = time.monotonic()
    notebook = _prepare(job)
    ending = _run_cells(notebook, job, slot, timeout, interruption, on_progress)
    return _as_run(job, notebook, ending, time.monotonic() - started)


def unstarted(job: Job, ending: Ending) -> Run:
    return _as_run(job, _prepare(job), ending, 0.0)


def awaited(job: Job) -> Run:
    """What stands for a run until it is saved. It has the title alone, which spares preparing the notebook."""
    prose = [cell for cell in job.notebook.cells if cell.cell_type == "markdown"]
    outline = from_dict({"cells": prose, "metadata": {"papermill": {"parameters": job.parameters}}})
    return _as_run(
        job, outline, Ending(status=Status.INCOMPLETE, message="labkit was stopped before this run ended"), 0.0
    )


def _as_run(job: Job, notebook: NotebookNode, ending: Ending | None, seconds: float) -> Run:
    """Secrets go first, since judging cuts long messages."""
    notebook, source = shareable([notebook, typed_name(job.source)], job.parameters)
    run = Run.of(notebook, source, ending and ending.replace(message=shareable(ending.message, job.parameters)))
    return run.replace(
        notebook=job.source.stem,
        seconds=round(seconds, 3),
        swept=job.swept,
        output=job.output.name,
        folder=job.source.parent,
        machine=run.machine or describe_machine(),  # only `finish()` says where it ran
    )


def _prepare(job: Job) -> NotebookNode:
    """A copy with the parameters injected, and with nothing left of an earlier execution."""
    notebook = deepcopy(job.notebook)
    notebook.cells = [cell for cell in notebook.cells if not _left_by_papermill(cell)]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    for key in ("papermill", "widgets", "labkit"):
        notebook.metadata.pop(key, None)
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}

    # Papermill's own check of names misreads some valid cells, and the plan has made a better one.
    logging.getLogger("papermill").setLevel(logging.ERROR)
    notebook = papermill.execute_notebook(notebook, None, job.parameters, prepare_only=True)
    notebook.metadata.papermill.update(
        input_path=job.source.name, output_path=job.output.name, parameters=job.parameters
    )
    return notebook


def _left_by_papermill(cell: NotebookNode) -> bool:
    return not {"injected-parameters", "papermill-error-cell-tag"}.isdisjoint(cell.metadata.get("tags", []))


def _run_cells(
    notebook: NotebookNode,
    job: Job,
    slot: GpuSlot,
    timeout: float | None,
    interruption: Interruption,
    on_progress: Progress,
) -> Ending | None:
    """None if the kernel lived."""
    deadline = time.monotonic() + (timeout or math.inf)

    def should_stop() -> bool:
        return bool(interruption()) or time.monotonic() > deadline

    bookkeeper = NotebookExecutionManager(notebook, progress_bar=False, autosave_cell_every=0)
    with _start_kernel(job.source.resolve().parent, slot, should_stop) as kernel:
        client = PapermillNotebookClient(
            bookkeeper,
            km=kernel.manager,
            log=_SILENT,
            raise_on_iopub_timeout=False,
            iopub_timeout=60,  # output that arrives later than this after its cell ends is lost
            store_widget_state=False,  # with the state stored, viewers prefer a dead widget to its picture
            on_cell_start=lambda cell, cell_index: on_progress(cell_index / len(notebook.cells)),
        )
        # What an Output widget would swallow, such as the plot of `interact`, goes to its cell instead.
        client.comm_open_handlers.clear()
        bookkeeper.notebook_start()
        try:
            client.execute(cleanup_kc=True)
        except RuntimeError:  # how nbclient reports a dead kernel, at its start or later
            if not kernel.was_stopped:
                return Ending(status=Status.CRASHED, message=kernel.cause_of_death())
            if reason := interruption():
                return Ending(status=Status.INCOMPLETE, message=reason)
            return Ending(status=Status.TIMED_OUT, message=f"stopped after {timeout:g} s")
        except ValidationError as error:
            return Ending(
                status=Status.FAILED, message=f"a cell's output cannot be stored in a notebook: {error.message}"
            )
        finally:
            bookkeeper.notebook_complete()
            join_streams(notebook)
    return None


@dataclass
class _Kernel:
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
def _start_kernel(import_from: Path, variables: dict[str, str], should_stop: Callable[[], bool]) -> Iterator[_Kernel]:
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


def _launch(folder: Path, import_from: Path, variables: dict[str, str]) -> _Kernel:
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
    return _Kernel(manager, cast(Popen, process), log)
