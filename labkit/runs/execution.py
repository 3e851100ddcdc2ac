"""Executing one job with papermill."""

import logging
import math
import time
from collections.abc import Callable
from copy import deepcopy
from threading import Event

import papermill
from nbformat import NotebookNode, ValidationError
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from .kernel import start_kernel
from .plan import Job
from .results import Ending, Run, Status, judge

_INTERRUPTED = Ending(Status.INCOMPLETE, "interrupted")

# The libraries log what a run's status and message already say.
_SILENT = logging.Logger("labkit.silent", logging.CRITICAL)


def execute(job: Job, timeout: float | None, interrupted: Event, on_progress: Callable[[float], None]) -> Run:
    """Whatever the notebook does, this returns a run with the outputs made so far."""
    started = time.monotonic()
    notebook = _prepare(job)
    ending = _INTERRUPTED if interrupted.is_set() else _run_cells(notebook, job, timeout, interrupted, on_progress)
    seconds = time.monotonic() - started
    return Run(job.source, job.output, job.parameters, notebook, ending.status, ending.message, seconds)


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
    notebook.metadata.papermill.update(input_path=job.source.name, output_path=job.output.name)
    return notebook


def _left_by_papermill(cell: NotebookNode) -> bool:
    return not {"injected-parameters", "papermill-error-cell-tag"}.isdisjoint(cell.metadata.get("tags", []))


def _run_cells(
    notebook: NotebookNode, job: Job, timeout: float | None, interrupted: Event, on_progress: Callable[[float], None]
) -> Ending:
    deadline = time.monotonic() + (timeout or math.inf)

    def should_stop() -> bool:
        return interrupted.is_set() or time.monotonic() > deadline

    bookkeeper = NotebookExecutionManager(notebook, progress_bar=False, autosave_cell_every=0)
    with start_kernel(job.source.resolve().parent, should_stop) as kernel:
        client = PapermillNotebookClient(
            bookkeeper,
            km=kernel.manager,
            log=_SILENT,
            raise_on_iopub_timeout=False,
            iopub_timeout=60,  # output that arrives later than this after its cell ends is lost
            store_widget_state=False,  # with the state stored, viewers prefer a dead widget to its picture
            coalesce_streams=True,
            on_cell_start=lambda cell, cell_index: on_progress(cell_index / len(notebook.cells)),
        )
        # What an Output widget would swallow, such as the plot of `interact`, goes to its cell instead.
        client.comm_open_handlers.clear()
        bookkeeper.notebook_start()
        try:
            client.execute(cleanup_kc=True)
        except RuntimeError:  # how nbclient reports a dead kernel, at its start or later
            if not kernel.was_stopped:
                return Ending(Status.CRASHED, kernel.cause_of_death())
            if interrupted.is_set():
                return _INTERRUPTED
            return Ending(Status.TIMED_OUT, f"stopped after {timeout:g} s")
        except ValidationError as error:
            return Ending(Status.FAILED, f"a cell's output cannot be stored in a notebook: {error.message}")
        finally:
            bookkeeper.notebook_complete()
    return judge(notebook)
