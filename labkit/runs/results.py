"""What each run came to: read from its executed notebook, and stored in results.json, which docs/running.md defines."""

import json
import math
import re
import shlex
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from itertools import groupby
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_notebook, new_output
from pydantic import AfterValidator, Field, InstanceOf

from ..errors import LabkitError
from ..files import read_json
from .metrics import MIME_TYPE, NO_METRIC, PACKAGES, SELF_TEST, Number, Recorded, RunLog, Stored, json_safe

LONGEST_MESSAGE = 2000  # characters. The executed notebook has all of them


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed-out"
    INCOMPLETE = "incomplete"
    SKIPPED = "skipped"


class Verdict(StrEnum):
    WORSE = "worse"
    MISSING = "missing"
    BETTER = "better"
    WITHIN_NOISE = "within noise"
    NOT_COMPARABLE = "not comparable"


class Ending(Stored, frozen=True):
    status: Status
    message: str | None = None  # the cause in one line, unless it is a pass

    @property
    def gave_no_verdict(self) -> bool:
        return self.status in (Status.CRASHED, Status.TIMED_OUT, Status.INCOMPLETE)


class Finding(Stored, frozen=True):
    verdict: Verdict
    detail: str  # the change and the noise allowed, or why there is no verdict
    before: Number = math.nan


class Comparison(Stored, frozen=True):
    """One run against its baseline."""

    changes: tuple[str, ...]  # in the machine and the parameters
    metrics: dict[str, Finding]
    without: Ending  # how the run would have ended without a baseline

    def named(self, verdict: Verdict) -> dict[str, Finding]:
        return {name: finding for name, finding in self.metrics.items() if finding.verdict == verdict}

    @property
    def tally(self) -> str:
        return tally([self])


def tally(comparisons: list[Comparison]) -> str:
    counts = Counter(finding.verdict for comparison in comparisons for finding in comparison.metrics.values())
    words = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]) or "no metrics"
    return f"{words}, so nothing was compared" if set(counts) == {Verdict.NOT_COMPARABLE} else words


class Identity(Stored, frozen=True):
    """What tells a run from the others, in results.json and in a baseline."""

    notebook: str  # the source's stem
    parameters: dict[str, Any]
    swept: tuple[str, ...] = ()


class Run(Recorded, Ending, Identity, frozen=True):
    title: str
    basis: str | None
    conclusion: str | None
    seconds: float
    output: Annotated[str, AfterValidator(lambda path: Path(path).name)]  # the executed copy, never outside the folder
    command: str = ""
    options: dict[str, Any] = Field(default={}, exclude_if=not_)  # those that bear on the verdict, and so end `command`
    baseline: Comparison | None = Field(default=None, exclude_if=not_)
    executed: InstanceOf[NotebookNode] = Field(default_factory=new_notebook, exclude=True)  # no cells if it is lost
    folder: InstanceOf[Path] = Field(default=Path(), exclude=True)  # where the pictures of its Markdown cells lie

    @classmethod
    def of(cls, executed: NotebookNode, source: str, ending: Ending | None = None) -> "Run":
        """From what papermill and the cells have left in the notebook. Without an ending, the cells decide."""
        papermill = executed.metadata.get("papermill", {})
        parameters = json_safe(papermill.get("parameters") or {})
        settings = [word for name, value in parameters.items() for word in ("-p", name, str(value))]
        log = _read_log(executed)
        return cls(
            **dict(log),
            **dict(ending or _judge(executed, log)),
            notebook=Path(source).stem,
            parameters=parameters,
            title=_title(executed) or Path(source).stem,
            basis=_text(executed, "basis"),
            conclusion=_text(executed, "conclusion"),
            seconds=round(papermill.get("duration") or 0.0, 3),
            output=source,
            command=shlex.join(["labkit", "run", source, *settings]),
            executed=executed,
        )

    @property
    def name(self) -> str:
        return Path(self.output).stem

    @property
    def own_ending(self) -> Ending:
        return self.baseline.without if self.baseline else Ending(status=self.status, message=self.message)

    @property
    def is_unfounded_pass(self) -> bool:
        """A stored status stands, and older files give this one to a run with no metric, or with a NaN."""
        return self.status == Status.PASSED and (not self.metrics or self.failure is not None)

    def fails_on(self, metric: str) -> bool:
        """By its bound or by the baseline."""
        finding = self.baseline.metrics.get(metric) if self.baseline else None
        if finding and finding.verdict == Verdict.WORSE:
            return True
        return metric in self.metrics and self.metrics[metric].failed

    @property
    def faulty_metrics(self) -> list[str]:
        """Those that it fails on, then those that only its baseline has."""
        missing = self.baseline.named(Verdict.MISSING) if self.baseline else {}
        return [*filter(self.fails_on, self.metrics), *missing]

    def with_options(self, options: dict[str, Any]) -> "Run":
        """Each takes the place of an earlier one of its name."""
        merged = self.options | options
        return self.replace(options=merged, command=self.command.removesuffix(_spell(self.options)) + _spell(merged))


def _spell(options: dict[str, Any]) -> str:
    """As they end a command. A flag has the value True."""
    pairs = ([f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in options.items())
    return "".join(f" {shlex.join(pair)}" for pair in pairs)


class Results(Stored, frozen=True):
    format: Literal[1]  # rises only when a key is removed or changes its meaning
    strict: bool
    started: datetime
    command: str = ""
    runs: list[Run]

    def objection(self, run: Run) -> str | None:
        """Why this run counts against the verdict, if it does."""
        if run.status not in (Status.PASSED, Status.SKIPPED):
            return run.message or run.status
        if run.is_unfounded_pass:
            return f"stored as passed, but {run.failure or NO_METRIC}"
        if self.strict and run.skipped:
            return f"--strict allows no skip: {'; '.join(run.skipped)}"
        return None

    @property
    def passed(self) -> bool:
        any_passed = any(run.status == Status.PASSED for run in self.runs)
        return any_passed and all(self.objection(run) is None for run in self.runs)

    @property
    def tally(self) -> str:
        counts = Counter(run.status for run in self.runs)
        words = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
        if self.passed or set(counts) - {Status.PASSED, Status.SKIPPED}:
            return words
        if unfounded := sum(run.is_unfounded_pass for run in self.runs):
            return f"{words}, but {unfounded} with no metric or with one that is not finite"
        return f"{words}, but --strict allows no skip" if counts[Status.PASSED] else f"{words}, so nothing was checked"

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @property
    def comparisons(self) -> list[Comparison]:
        return [run.baseline for run in self.runs if run.baseline]

    @property
    def machine(self) -> dict[str, str]:
        """Where the runs differ, each of their values."""
        machines = [run.machine for run in self.runs]
        names = dict.fromkeys(name for machine in machines for name in machine)
        return {name: ", ".join({each[name]: None for each in machines if name in each}) for name in names}

    def to_json(self, **options: Any) -> dict[str, Any]:
        machine = self.machine
        return {
            "format": self.format,
            "passed": self.passed,
            "strict": self.strict,
            "started": self.started.isoformat(timespec="seconds"),
            "platform": machine.get("platform", ""),
            "versions": {name: machine[name] for name in ("python", *PACKAGES) if name in machine},
            "command": self.command,
            "runs": [run.to_json(**options) for run in self.runs],
        }


def as_sweeps(runs: list[Run]) -> list[Run]:
    """Runs of one notebook, as a sweep of whatever differs among them, however they were started.

    This is never stored, or a run's entry in a baseline would depend on what it was once merged with.
    """
    firsts: dict[str, dict[str, Any]] = {}
    differing: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        own, first = run.parameters, firsts.setdefault(run.notebook, run.parameters)
        differing[run.notebook] |= dict.fromkeys(name for name in first | own if first.get(name) != own.get(name))
    return [run.replace(swept=tuple(dict.fromkeys(run.swept) | differing[run.notebook])) for run in runs]


def read_notebook(path: Path) -> NotebookNode:
    data = read_json(path, "Jupyter notebook")
    if not isinstance(data, dict) or data.get("nbformat") != 4:
        raise LabkitError(f"{path} is not a Jupyter notebook of format 4")
    try:
        with warnings.catch_warnings(action="ignore"):  # about cell ids, which nbformat repairs
            notebook = nbformat.reads(json.dumps(data), as_version=4)
    except (nbformat.ValidationError, AttributeError, KeyError, TypeError) as error:
        raise LabkitError(f"{path} is not a valid Jupyter notebook: {error}") from error
    # Editors leave harmless extra keys that fail validation, so only what running needs is required.
    if not all({"cell_type", "source"} <= cell.keys() for cell in notebook.cells):
        raise LabkitError(f"{path} is not a valid Jupyter notebook: a cell lacks its type or its source")
    return notebook


def tagged(notebook: NotebookNode, tag: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and tag in cell.metadata.get("tags", [])]


def cell_logs(cell: NotebookNode) -> list[RunLog]:
    outputs = cell.get("outputs", [])
    return [RunLog.model_validate(output.data[MIME_TYPE]) for output in outputs if MIME_TYPE in output.get("data", {})]


def is_self_test(cell: NotebookNode) -> bool:
    return "self-test" in cell.metadata.get("tags", [])


def _read_log(notebook: NotebookNode) -> RunLog:
    """A kernel never sees tags, so self-tests are marked here. A name that another cell records too is not one."""
    logs = [(log, is_self_test(cell)) for cell in notebook.cells for log in cell_logs(cell)]
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for log, in_self_test in logs:
        names[in_self_test].update(() if log.is_verdict else log.metrics)
    whole, self_tests = RunLog.merge(log for log, _ in logs), names[True] - names[False]
    return whole.replace(
        metrics={name: each.replace(self_test=name in self_tests) for name, each in whole.metrics.items()}
    )


def _judge(notebook: NotebookNode, log: RunLog) -> Ending:
    """The ending of a notebook whose kernel lived."""
    error = next(filter(None, map(cell_error, notebook.cells)), None)
    raised = error and abridge(error, LONGEST_MESSAGE)
    if causes := list(filter(None, [raised, log.failure])):
        return Ending(status=Status.FAILED, message="; ".join(causes))
    if not log.finished:
        return Ending(status=Status.INCOMPLETE, message="the notebook ended without reaching labkit.finish()")
    if unjudged := _unjudged_cell(notebook):
        return Ending(status=Status.INCOMPLETE, message=unjudged)
    if log.metrics:
        return Ending(status=Status.PASSED)
    return Ending(
        status=Status.SKIPPED if log.skipped else Status.INCOMPLETE, message="; ".join(log.skipped) or NO_METRIC
    )


def cell_error(cell: NotebookNode) -> str | None:
    """One line on the exception that it raised. `sys.exit(0)` is none, nor is `finish()` repeating its own log."""
    errors = [output for output in cell.get("outputs", []) if output.output_type == "error"]
    # Papermill knows an error that was raised from one that was only shown. A notebook run by hand does not.
    if not cell.metadata.get("papermill", {"exception": errors}).get("exception"):
        return None
    if not errors:
        # IPython only prints some errors, such as an unknown magic.
        return _one_line(" ".join(output.get("text", "") for output in cell.outputs[-1:])) or "a cell failed"
    name, message = errors[-1].ename, _one_line(errors[-1].evalue)
    if name == "SystemExit" and message in ("", "0", "None"):
        return None
    if any(message in (_one_line(log.failure or ""), NO_METRIC) for log in cell_logs(cell) if log.finished and message):
        return None
    return SELF_TEST * is_self_test(cell) + (
        message if name == "LabkitError" else f"{name}: {message}".removesuffix(": ")
    )


def _unjudged_cell(notebook: NotebookNode) -> str | None:
    """One line on a cell above `finish()` that its verdict does not cover, in a notebook that was run by hand."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    ends = [index for index, cell in enumerate(cells) if any(log.finished for log in cell_logs(cell))]
    if not ends or not (finished := cells[ends[-1]].get("execution_count")):
        return None
    for cell in cells[: ends[-1]]:
        count = cell.get("execution_count")
        if count and count > finished:
            return f"cell [{count}] was not run before labkit.finish(), which is [{finished}]"
        if not count and "skip-execution" not in cell.metadata.get("tags", []):
            return f"a cell above labkit.finish() was never run: {abridge(_one_line(cell.source), 80)}"
    return None


def _title(notebook: NotebookNode) -> str | None:
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^#{1,6} +(.+)", markdown, re.MULTILINE)
    return heading[1].strip() if heading else None


def _text(notebook: NotebookNode, tag: str) -> str | None:
    """What the cells with this tag printed or displayed."""
    outputs = [output for cell in tagged(notebook, tag) for output in cell.outputs]
    bundles = [{"text/plain": each.text} if each.get("name") == "stdout" else each.get("data", {}) for each in outputs]
    return (
        "\n".join(each["text/plain"].strip() for each in bundles if each.get("text/plain") and MIME_TYPE not in each)
        or None
    )


def join_streams(notebook: NotebookNode) -> None:
    """Printed text, which a kernel sends in pieces, becomes what a terminal would have shown.

    nbclient's `coalesce_streams` takes time quadratic in a line's length, during which no timeout or Ctrl-C is seen.
    It also moves a cell's later prints above its pictures.
    """
    for cell in notebook.cells:
        if cell.cell_type == "code":
            stretches = groupby(cell.outputs, lambda output: output.output_type == "stream")
            cell.outputs = [each for printed, outputs in stretches for each in (_join(outputs) if printed else outputs)]


def _join(outputs: Iterable[NotebookNode]) -> list[NotebookNode]:
    pieces = defaultdict(list)
    for output in outputs:
        pieces[output.name].append(output.text)
    return [new_output("stream", name=name, text=_overwritten("".join(texts))) for name, texts in pieces.items()]


def _overwritten(text: str) -> str:
    """A progress bar leaves only its last state."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def abridge(text: str, longest: int) -> str:
    """Both ends stay, since either may hold the point."""
    kept = longest // 2
    return (
        text if len(text) <= longest else f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())
