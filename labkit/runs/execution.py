"""Executing one job with papermill."""

import logging
import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import papermill
from nbformat import NotebookNode, ValidationError, from_dict
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from .kernel import start_kernel
from .machine import describe_machine
from .plan import Job
from .privacy import shareable
from .results import Ending, Run, Status, judge
from .seats import Seat
from .sources import typed_name
from .streams import join_streams

Interruption = Callable[[], str]  # why runs must stop now; empty for as long as they may go on
Progress = Callable[[float], None]

# The libraries log what a run's status and message already say.
_SILENT = logging.Logger("labkit.silent", logging.CRITICAL)


def execute(job: Job, seat: Seat, timeout: float | None, interruption: Interruption, on_progress: Progress) -> Run:
    """Whatever the notebook does, this returns a run with the outputs made so far."""
    if reason := interruption():
        return unstarted(job, Ending(Status.INCOMPLETE, reason))
    started = time.monotonic()
    notebook = _prepare(job)
    ending = _run_cells(notebook, job, seat, timeout, interruption, on_progress)
    return _as_run(job, notebook, ending, time.monotonic() - started)


def unstarted(job: Job, ending: Ending) -> Run:
    return _as_run(job, _prepare(job), ending, 0.0)


def awaited(job: Job) -> Run:
    """What stands for a run until it is saved. It has the title alone, which spares preparing the notebook."""
    prose = [cell for cell in job.notebook.cells if cell.cell_type == "markdown"]
    outline = from_dict({"cells": prose, "metadata": {"papermill": {"parameters": job.parameters}}})
    return _as_run(job, outline, Ending(Status.INCOMPLETE, "labkit was stopped before this run ended"), 0.0)


def _as_run(job: Job, notebook: NotebookNode, ending: Ending | None, seconds: float) -> Run:
    """Without an ending, the cells decide. Secrets go first, since judging cuts long messages."""
    notebook, source = shareable([notebook, typed_name(job.source)], job.parameters)
    ending = replace(ending, message=shareable(ending.message, job.parameters)) if ending else judge(notebook)
    run = Run.of(notebook, source, ending).on_machine(describe_machine())
    return replace(
        run,
        notebook=job.source.stem,
        seconds=seconds,
        swept=job.swept,
        output=job.output.name,
        folder=job.source.parent,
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
    seat: Seat,
    timeout: float | None,
    interruption: Interruption,
    on_progress: Progress,
) -> Ending | None:
    """None if the kernel lived."""
    deadline = time.monotonic() + (timeout or math.inf)

    def should_stop() -> bool:
        return bool(interruption()) or time.monotonic() > deadline

    bookkeeper = NotebookExecutionManager(notebook, progress_bar=False, autosave_cell_every=0)
    with start_kernel(job.source.resolve().parent, seat, should_stop) as kernel:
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
                return Ending(Status.CRASHED, kernel.cause_of_death())
            if reason := interruption():
                return Ending(Status.INCOMPLETE, reason)
            return Ending(Status.TIMED_OUT, f"stopped after {timeout:g} s")
        except ValidationError as error:
            return Ending(Status.FAILED, f"a cell's output cannot be stored in a notebook: {error.message}")
        finally:
            bookkeeper.notebook_complete()
            join_streams(notebook)
    return None
